import jax
import jax.numpy as jnp
import numpy as np
import pytest

import herdjax as hj

KERNEL, PLANE = hj.RBF(), hj.Gaussian(np.zeros(2), 1.0)
POINTS = np.arange(8.0).reshape(4, 2) / 4
SPOILED = np.where(POINTS == 1.25, np.nan, POINTS)
SCORED = hj.Scored(POINTS, -POINTS)
WHERE = "row 2, column 1"

TAKES_POINTS = {
    "kernel_mean": hj.kernel_mean,
    "mmd": hj.mmd,
    "bq_weights": hj.bq_weights,
    "bq": lambda kernel, measure, points: hj.bq(kernel, measure, points, np.zeros(len(points))),
    "herd": lambda kernel, measure, points: hj.herd(kernel, measure, 9, start=points),
    "sbq": lambda kernel, measure, points: hj.sbq(kernel, measure, 9, start=points),
    "refine": lambda kernel, measure, points: hj.refine(kernel, measure, hj.Rule(points)),
}
BAD_PROBLEMS = [
    ((KERNEL, PLANE, SPOILED), WHERE),
    ((KERNEL, PLANE, jnp.asarray(SPOILED)), WHERE),
    ((KERNEL, PLANE, np.ma.masked_equal(POINTS, 1.25)), WHERE),
    ((KERNEL, PLANE, np.empty((0, 2))), "empty"),
    ((KERNEL, PLANE, np.zeros((4, 3))), "dimension 3 but the measure has dimension 2"),
    ((KERNEL, PLANE, np.zeros((4, 2, 2))), r"shape \(n, d\)"),
    ((KERNEL, PLANE, [[0, 1], [2]]), "rectangular"),
    ((KERNEL, PLANE, POINTS + 1j), "real numbers"),
    ((hj.RBF([1, 2, 3]), PLANE, POINTS), "one per dimension"),
    ((PLANE, KERNEL, POINTS), "swapped"),
    ((jax.tree.map(np.negative, KERNEL), PLANE, POINTS), "lengthscale must be positive"),
    ((jax.tree.map(lambda leaf: np.stack([leaf, leaf]), KERNEL), PLANE, POINTS), "is a batch"),
    ((KERNEL, jax.tree.map(lambda leaf: np.stack([leaf, leaf]), PLANE), POINTS), "is a batch"),
    ((KERNEL, POINTS, POINTS), "hj.Empirical"),
    ((KERNEL, hj.Dirac(POINTS), POINTS), "A Dirac is one point"),
    ((KERNEL, SCORED, POINTS[::-1]), "must be a Rule"),
    ((KERNEL, SCORED, POINTS[:2]), "must be a Rule"),
    ((hj.Matern(0.5), SCORED, POINTS), "differentiable base kernel"),
]


@pytest.mark.parametrize("name", TAKES_POINTS)
def test_every_entry_point_names_the_cause(name):
    for problem, message in BAD_PROBLEMS:
        if (name, message) == ("mmd", "hj.Empirical"):  # it takes an array as a sample
            continue
        with pytest.raises((ValueError, TypeError), match=message):
            TAKES_POINTS[name](*problem)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hj.RBF(0.0), "lengthscale must be positive"),
        (lambda: hj.Matern(1.5, [1, -1]), r"lengthscale must be positive \(row 1\)"),
        (lambda: hj.IMQ(np.inf), "lengthscale must be finite"),
        (lambda: hj.Matern(0), "nu must be positive"),
        (lambda: hj.ProductMatern(2), "hj.Matern takes any"),
        (lambda: -1 * KERNEL, "multiple must be positive"),
        (lambda: KERNEL(POINTS, POINTS), "kernel.gram"),
        (lambda: hj.Gaussian([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: hj.Gaussian([0, 0], [[1, 2], [2, 1]]), "positive semidefinite"),
        (lambda: hj.Gaussian([0, 0], [1, -1]), "must not be negative"),
        (lambda: hj.Gaussian([0, 0], np.eye(3)), r"\(d,\) and \(d, d\)"),
        (lambda: hj.GaussianMixture([1, 1], POINTS[:2], [np.eye(2), 3 - 2 * np.eye(2)]), r"semidefinite \(row 1\)"),
        (lambda: hj.GaussianMixture([1, 1], POINTS[:2], np.eye(2)), "one matrix per component"),
        (lambda: jax.vmap(hj.Rule)(jnp.eye(3)).integrate(jnp.sum), "is a batch"),
        (lambda: hj.Density(lambda x: np.sin(x).sum(), POINTS), "able to trace"),
        (lambda: hj.Uniform([0, 1], [1, 0]), "low must not be above high"),
        (lambda: hj.Uniform([0, 0], [1, 1, 1]), "one length"),
        (lambda: hj.Empirical(SPOILED), WHERE),
        (lambda: hj.Empirical([]), "empty"),
        (lambda: hj.Empirical(POINTS, [1, -1, 1, 1]), r"negative \(row 1\)"),
        (lambda: hj.Empirical(POINTS, np.zeros(4)), "all zero"),
        (lambda: hj.Empirical(POINTS, SPOILED[:, 1]), "row 2"),
        (lambda: hj.Scored(POINTS, SPOILED), f"scores.*{WHERE}"),
        (lambda: hj.Mixture([1, 1], [PLANE, hj.Uniform()]), "one dimension"),
        (lambda: hj.Independent(PLANE, SCORED), "other than Scored"),
        (lambda: hj.mmd(KERNEL, PLANE, POINTS, SPOILED[:, 1]), "row 2"),
        (lambda: hj.mmd(KERNEL, hj.Density(lambda x: jnp.sqrt(x).sum(), POINTS), POINTS), "gradient of log_prob"),
        (lambda: hj.bq(KERNEL, PLANE, POINTS, {"f": SPOILED}), rf"values\['f'\].*{WHERE}"),
        (lambda: hj.bq(KERNEL, PLANE, POINTS, [1, 2]), "one row for each"),
        (lambda: hj.bq_weights(KERNEL, PLANE, POINTS, noise=-1), "not negative"),
        (lambda: hj.bq_weights(KERNEL, PLANE, POINTS, weighting="best"), "weighting must be one of"),
        (lambda: hj.bq_weights(KERNEL, PLANE, np.zeros((50_000, 2))), "55.9 GiB.*set_memory_limit"),
        (lambda: hj.sbq(KERNEL, PLANE, 10**5), "GiB.*fewer points"),
        (lambda: hj.herd(KERNEL, PLANE, 10**10), "GiB"),
        (lambda: hj.sbq(KERNEL, SCORED, 2, weighting="free"), "free weights would all be zero"),
        (lambda: hj.herd(KERNEL, PLANE, 0), "at least 1"),
        (lambda: hj.herd(KERNEL, PLANE, 2.0), "must be an integer"),
        (lambda: hj.herd(KERNEL, PLANE, True), "must be an integer"),
        (lambda: jax.jit(lambda n: hj.herd(KERNEL, PLANE, n))(3), "static"),
        (lambda: hj.herd(KERNEL, PLANE, 3, key=0.5), "jax.random.key"),
        (lambda: hj.herd(KERNEL, PLANE, 3, start=POINTS), "points of start"),
        (lambda: hj.herd(KERNEL, SCORED, 3, search=hj.Ascent()), "hj.Pool"),
        (lambda: hj.herd(KERNEL, SCORED, 5, search=hj.Pool(unique=True)), "cannot give 5 unique"),
        (lambda: hj.herd(KERNEL, hj.Empirical(POINTS, [1, 1, 0, 0]), 3, search=hj.Pool(unique=True)), "fewer than 3"),
        (lambda: hj.fit(KERNEL, POINTS, np.ones(4)), "all the same"),
        (lambda: hj.fit(KERNEL, SPOILED, POINTS), WHERE),
        (lambda: hj.Estimate(0.0, 1.0).interval(95), "between 0 and 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_memory_limit_can_be_changed():
    previous = hj.set_memory_limit(100)
    try:
        with pytest.raises(ValueError, match="memory limit"):
            hj.bq_weights(KERNEL, PLANE, POINTS)
    finally:
        hj.set_memory_limit(previous)
    assert hj.bq_weights(KERNEL, PLANE, POINTS).sum() == pytest.approx(1)


def test_bad_values_under_a_trace_give_nan():
    @jax.jit
    def results(lengthscale, correlation, high, mass, noise):
        kernel, cov = hj.RBF(lengthscale), jnp.eye(2) + correlation * (1 - jnp.eye(2))
        return jnp.stack(
            [
                hj.bq_weights(kernel, hj.Gaussian(0.0, cov), POINTS, noise=noise)[0],
                hj.kernel_mean(kernel, hj.Uniform(np.zeros(2), high), POINTS)[0],
                hj.herd(kernel, hj.Empirical(POINTS, [1, 1, 1, mass]), 2).weights[0],
            ]
        )

    good = {"lengthscale": 3.0, "correlation": 0.5, "high": 1.0, "mass": 1.0, "noise": 0.0}
    assert np.isfinite(results(**good)).all()
    for name, bad, spoiled in [
        ("lengthscale", -3.0, [0, 1, 2]),
        ("correlation", 1.5, [0]),
        ("noise", -1e-9, [0]),
        ("high", -1.0, [1]),
        ("mass", -0.5, [2]),
        ("mass", np.inf, [2]),
    ]:
        assert np.flatnonzero(np.isnan(results(**{**good, name: bad}))).tolist() == spoiled


def test_a_traced_start_from_other_rows_gives_nan():
    begun = hj.Rule(POINTS[:1], indices=[0])
    continued = jax.jit(lambda rows: hj.herd(KERNEL, hj.Empirical(rows), 2, start=begun).points)
    np.testing.assert_array_equal(continued(POINTS)[0], POINTS[0])
    assert np.isnan(continued(POINTS + 1)).all()


def test_reprs():
    assert repr(hj.Matern(1.5, [1, 2])) == "Matern(lengthscale=[1, 2], variance=1, nu=1.5)"
    assert repr(hj.Empirical(np.zeros((100, 3)))) == "Empirical(points=float64[100, 3])"
    assert repr(hj.Estimate(1.5, 0.25)) == "Estimate(mean=1.5, std=0.25)"
    assert repr(hj.Rule(np.zeros((20, 2)))) == "Rule(points=float64[20, 2], weighting='equal')"
