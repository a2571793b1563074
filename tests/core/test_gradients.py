import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from references import directional_difference

import herdjax as hj
from benchmarks.pipelines import particle_filter

rng = np.random.default_rng(7)
POINTS = rng.uniform(0.1, 0.9, size=(5, 2))


def as_cov(root):
    return root @ root.T


# name: parameters, and the kernel, measure and weighting that they make
PROBLEMS = {
    "rbf, mixture": (
        {
            "scale": [0.5, 0.8],
            "variance": 2.0,
            "weights": [1.0, 2.0],
            "means": POINTS[:2] + 0.1,
            "roots": rng.normal(size=(2, 2, 2)),
        },
        lambda p: (
            hj.RBF(p["scale"], p["variance"]),
            hj.GaussianMixture(p["weights"], p["means"], jax.vmap(as_cov)(p["roots"])),
            "sum_to_one",
        ),
    ),
    "matern, identity": (
        {"scale": 0.6, "mean": [0.2, 0.1], "root": np.eye(2)},
        lambda p: (hj.Matern(1.5, p["scale"]), hj.Gaussian(p["mean"], as_cov(p["root"])), "free"),
    ),
    "rational, box and rows": (
        {
            "alpha": 1.3,
            "exponent": 0.6,
            "multiple": 0.5,
            "high": 0.6,
            "rows": [0.2, 0.5, 0.6],
            "masses": [1.0, 2.0, 3.0],
        },
        lambda p: (
            hj.RationalQuadratic(p["alpha"]) + p["multiple"] * hj.IMQ(exponent=p["exponent"]),
            hj.Independent(hj.Uniform(0.3, p["high"]), hj.Empirical(p["rows"], p["masses"])),
            "simplex",
        ),
    ),
    "product, boxes": (
        {"scale": [0.5, 0.8], "low": [0.0, 0.3], "variance": 0.7},
        lambda p: (
            hj.ProductMatern(2.5, p["scale"]) + hj.Brownian(p["variance"]) + hj.PeriodicSobolev(2),
            hj.Uniform(p["low"], 0.95),
            "sum_to_one",
        ),
    ),
}


def flat_objective(name):
    """Everything differentiable as one function of one vector, with that vector in float32-exact numbers."""
    parameters, build = PROBLEMS[name]
    with jax.enable_x64(True):
        parameters = {
            key: jnp.array(value)
            for key, value in {**parameters, "points": POINTS, "values": POINTS[:, 0] ** 2}.items()
        }
        vector, unravel = ravel_pytree(parameters)

    def objective(vector):
        p = unravel(vector)
        kernel, measure, weighting = build(p)
        estimate = hj.bq(kernel, measure, p["points"], p["values"], weighting=weighting, noise=1e-3)
        return estimate.mean + estimate.std

    return objective, np.asarray(vector, np.float32).astype(float)


@pytest.mark.parametrize("name", PROBLEMS)
def test_gradient_matches_finite_differences_with_x64_off(name):
    objective, vector = flat_objective(name)
    with jax.enable_x64(True):
        compiled = jax.jit(objective)
        expected = [directional_difference(compiled, vector, direction) for direction in np.eye(len(vector))]
    np.testing.assert_allclose(jax.jit(jax.grad(objective))(vector), expected, rtol=2e-4, atol=2e-6, equal_nan=False)


def test_second_order_and_forward_mode(x64):
    def objective(vector):
        points, kernel, measure = vector[:4], hj.Matern(2.5, vector[4]), hj.Gaussian(vector[5], 0.3)
        weights = hj.bq_weights(kernel, measure, points, weighting="simplex")
        return weights @ hj.kernel_mean(kernel, measure, points) + hj.mmd(kernel, measure, points, weights)

    vector, direction = np.array([0, 0.5, 1.0, 1.125, 2, 0.25]), np.array([1, -1, 0.5, 0.25, 1, -0.5])
    with jax.enable_x64(True):
        compiled = jax.jit(objective)
        first = lambda at: directional_difference(compiled, at, direction, 1e-3)  # noqa: E731
        expected = first(vector), directional_difference(first, vector, direction, 1e-3)
    slope, curvature = jax.jit(lambda at: jax.jvp(jax.grad(objective), (at,), (jnp.array(direction),)))(vector)
    np.testing.assert_allclose(
        [slope @ direction, curvature @ direction], expected, rtol=1e-6 if x64 else 1e-4, equal_nan=False
    )


@pytest.mark.parametrize("kernel", [hj.RBF(), hj.Matern(0.5)], ids=["rbf", "kinked"])
def test_gradient_is_finite_at_repeated_points(kernel):
    def objective(points):
        estimate = hj.bq(kernel, hj.Gaussian(0.0, 1.0), points, jnp.sin(points))
        return estimate.mean + estimate.std

    assert np.abs(jax.grad(objective)(jnp.array([0.0, 0.0, 1.0]))).max() < 10


@pytest.mark.parametrize(("method", "dim"), [(hj.sbq, 10), (hj.herd, 2)])
def test_gradient_through_selection_estimates_the_true_one(method, dim):
    a = np.full(dim, dim**-0.5)

    def estimate(mean, variance, lengthscale):
        rule = method(hj.RBF(lengthscale), hj.Gaussian(mean, variance), 100)
        return rule.integrate(lambda x: jnp.cos(a @ x))

    both = jax.jit(jax.value_and_grad(estimate, argnums=(0, 1)))
    truth = np.exp(-0.5) * np.array([np.cos(0.8), np.sin(0.8)])
    for lengthscale in (1.0, dim**0.5):
        value, (by_mean, by_variance) = both(0.8 * a, 1.0, lengthscale)
        error = np.linalg.norm(by_mean + truth[1] * a) / truth[1]
        assert error < 0.05 + 1.5 * abs(value / truth[0] - 1)
    assert error < 0.15
    assert by_variance == pytest.approx(-truth[0] / 2, rel=0.3)


@pytest.mark.parametrize("method", [hj.sbq, hj.herd])
def test_gradient_follows_mixing_weights_and_bounds(method):
    def measure(share, high):
        return hj.Mixture([share, 1 - share], [hj.Gaussian(-3.0, 1.0), hj.Uniform(1.0, high)])

    gradient = jax.grad(lambda *p: method(hj.RBF(), measure(*p), 30).integrate(jnp.sum), argnums=(0, 1))(0.3, 3.0)
    np.testing.assert_allclose(gradient, [-5, 0.35], rtol=0.05)


def test_gradient_follows_rows_and_their_weights():
    rows = rng.normal(size=500)

    def estimate(shift, tilt):
        return hj.herd(hj.RBF(), hj.Empirical(rows + shift, jnp.exp(tilt * rows)), 50).integrate(jnp.sum)

    np.testing.assert_allclose(jax.grad(estimate, argnums=(0, 1))(0.0, 0.0), [1, rows.var()], rtol=0.1)


@pytest.mark.parametrize("kind", ["components", "rows"])
def test_gradient_in_a_weight_that_no_point_covers_is_right_or_nan(kind):
    rows = np.random.default_rng(0).normal(size=200)
    rows = (rows - rows.mean()) / rows.std()

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradient(share, centre):
        if kind == "rows":
            measure = hj.Empirical(jnp.r_[rows, rows + centre], jnp.repeat(jnp.array([1 - share, share]), 200))
        else:
            measure = hj.GaussianMixture([1 - share, share], [0, centre], 1.0)
        return hj.sbq(hj.RBF(), measure, 30).integrate(lambda x: x[0] ** 2)

    for share in (0.0, 1e-12, 1e-8, 1e-6, 1e-4):
        by_share, by_centre = gradient(share, 6.0)
        assert np.isnan(by_share) or by_share == pytest.approx(36, rel=0.05)
        assert by_centre == pytest.approx(0, abs=0.01)
    assert gradient(0.01, 6.0)[0] == pytest.approx(36, rel=0.01)
    assert gradient(0.0, 0.5)[0] == pytest.approx(0.25, rel=0.05)


def test_a_cloud_has_a_gradient_but_a_member_apart_from_it_has_none():
    cloud, far = np.random.default_rng(1).normal(size=(40, 2)), np.array([[8.0, 0.0]])
    ring = 20 * np.stack([np.cos(np.arange(41) * 2 * np.pi / 41), np.sin(np.arange(41) * 2 * np.pi / 41)], 1)
    kernel = hj.RBF(0.7)

    @jax.jit
    @jax.grad
    def gradient(weights, means):
        mixture = hj.GaussianMixture(weights, means, 0.3)
        return hj.herd(kernel, mixture, 64, search=hj.Pool(1000)).integrate(lambda x: x[0])

    def tilted(means, sharpness):
        return jax.nn.softmax(-sharpness * ((means - np.array([[0.5, 0.0]])) ** 2).sum(1))

    means = np.r_[cloud, [[0.0, 0.0]]]
    for sharpness in (1.0, 30.0, 1e4):  # at the last, all the weights but one underflow
        weights, pull_back = jax.vjp(functools.partial(tilted, means), sharpness)
        (found,), (exact,) = pull_back(gradient(weights, means)), pull_back(jnp.array(means[:, 0]))
        np.testing.assert_allclose(found, exact, atol=0.05 / sharpness, equal_nan=False)
    assert np.isfinite(gradient(1.0 * (np.arange(41) % 4 > 0), means * np.array([[1, 0]]))).all()  # simplex zeros
    for share in (0.0, 1e-6, 1e-3):
        beside_a_cloud = gradient(jnp.append(tilted(cloud, 1.0), share), np.r_[cloud, far])
        assert np.isnan(beside_a_cloud).tolist() == [False] * 40 + [True]
        among_others = gradient(jnp.append(jnp.ones(40), share), ring)
        assert np.isnan(among_others).tolist() == [False] * 40 + [True]


@pytest.mark.parametrize("kind", ["components", "rows"])
def test_importance_weights_have_a_gradient_however_far_they_lie(kind):
    rows = np.random.default_rng(0).normal(size=20)

    def estimate(logit):
        shares = jax.nn.softmax(jnp.array([0, logit]))
        if kind == "rows":
            measure = hj.Empirical(np.r_[rows, rows + 9], jnp.repeat(shares, 20), importance=True)
        else:
            measure = hj.GaussianMixture(shares, [0.0, 9.0], 1.0, importance=True)
        return hj.herd(hj.RBF(), measure, 30, search=hj.Pool(500)).integrate(jnp.sum)

    logits = jnp.array([-800.0, -85.0, -10.0, 0.0])
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(estimate)))(logits), [0, 0, 0, 9 / 4], rtol=0.05, atol=0.01)


def test_a_second_source_of_rows_is_told_from_importance_weights():
    rows = np.random.default_rng(0).normal(size=200)

    @jax.jit
    @jax.grad
    def gradient(share, sharpness):
        weights = jnp.append(jax.nn.softmax(-sharpness * rows**2), jnp.full(200, share / 200))
        return hj.herd(hj.RBF(), hj.Empirical(np.r_[rows, rows + 6], weights), 30).integrate(jnp.sum)

    assert np.isnan([gradient(share, 1.0) for share in (0.0, 1e-8)]).all()


@pytest.mark.parametrize(("method", "peer", "dim"), [("herd", "systematic", 2), ("rows: herd", "rows: systematic", 5)])
@pytest.mark.slow
def test_a_particle_filters_gradient_is_closer_to_kalmans_than_with_resampling(method, peer, dim):
    model = particle_filter.linear(dim)
    ours, *theirs = (
        np.linalg.norm(
            particle_filter.errors(model, particle_filter.methods(model, importance="rows" in method)[name], range(10))[
                0
            ]
        )
        for name in (method, peer, f"{peer}, corrected")
    )
    assert ours < min(theirs)


@pytest.mark.slow
def test_informative_observations_do_not_blow_up_a_filters_gradient():
    model = particle_filter.linear(1, noise=0.1)
    methods = particle_filter.methods(model, importance=True)
    ours, theirs = (particle_filter.errors(model, methods[name], range(6))[0] for name in ("herd", "systematic"))
    assert np.linalg.norm(ours) < np.linalg.norm(theirs) / 3


def test_points_move_with_as_many_components_as_there_are_points():
    def centre(shift):
        mixture = hj.GaussianMixture(np.ones(16), np.linspace(-1, 1, 16) + shift, 1.0)
        return hj.herd(hj.RBF(), mixture, 16, search=hj.Pool(500)).points.mean()

    assert jax.grad(centre)(0.0) == pytest.approx(1, rel=1e-5)


def test_points_still_move_with_components_too_narrow_for_likelihood_ratios():
    means = np.random.default_rng(0).normal(size=(32, 2))

    @jax.jit
    @jax.grad
    def gradient(shift, variances):
        mixture = hj.GaussianMixture(np.ones(32), means + shift, jnp.tile(variances, (32, 1)), importance=True)
        return hj.herd(hj.RBF(), mixture, 32, search=hj.Pool(500)).integrate(jnp.sum)

    for variances in ([0.0, 0.0], [1e-6, 1e-6], [1.0, 0.0], [1.0, 1e-4]):
        assert gradient(0.0, jnp.array(variances)) == pytest.approx(2, rel=1e-3)


def test_light_components_that_overlap_only_each_other_have_no_gradient():
    means = np.r_[np.linspace(5, 6, 7), -np.linspace(5, 6, 6), 5.5, 0.1, 0.0]

    def estimate(share):
        mixture = hj.GaussianMixture(jnp.r_[jnp.ones(13) * (1 - share) / 13, 0, 0, share], means, 0.25)
        return hj.herd(hj.RBF(), mixture, 64, search=hj.Pool(500)).integrate(lambda x: jnp.exp(-x @ x / 2))

    assert np.isnan(jax.grad(estimate)(0.0))


def test_only_chosen_rows_have_a_gradient_without_importance_weights():
    def estimate(rows):
        return hj.herd(hj.RBF(), hj.Empirical(rows), 8).integrate(lambda x: x @ x)

    assert np.count_nonzero(jax.grad(estimate)(np.random.default_rng(0).normal(size=100))) <= 8


@pytest.mark.parametrize("measure", [hj.Empirical(POINTS), hj.GaussianMixture(np.ones(5), POINTS, 1.0)])
def test_a_pickle_without_importance_has_the_usual_structure(measure):
    old = pickle.loads(pickle.dumps(measure))
    del vars(old)["importance"]
    assert jax.tree.structure(pickle.loads(pickle.dumps(old))) == jax.tree.structure(measure)


def test_equal_weights_follow_a_weightless_component_by_its_density():
    def estimate(share):
        measure = hj.Independent(hj.Uniform(), hj.GaussianMixture([1 - share, share], [0, 0.3], 1.0))
        return hj.herd(hj.RBF(), measure, 100, search=hj.Pool(2000)).integrate(lambda x: x[1])

    assert jax.jit(jax.grad(estimate))(0.0) == pytest.approx(0.3, rel=0.15)


def test_gradients_that_would_be_wrong_are_refused():
    normal = hj.Gaussian(0.0, 1.0)
    with pytest.raises(TypeError, match="mmd_history records the search"):
        jax.make_jaxpr(jax.grad(lambda scale: hj.herd(hj.RBF(scale), normal, 3).mmd_history[-1]))(1.0)
    with pytest.raises(TypeError, match="fit is not differentiable"):
        jax.make_jaxpr(jax.grad(lambda values: hj.fit(hj.RBF(), POINTS, values).variance))(POINTS[:, 0])
    measures = [
        lambda shift: hj.Scored(POINTS, shift - POINTS),
        lambda shift: hj.Density(lambda x: -((x - shift) ** 2).sum(), POINTS),
        lambda shift: hj.Mixture([1, 1], [hj.Empirical(POINTS[:, 0] + shift), normal]),
    ]
    for measure in measures:
        with pytest.raises(TypeError, match="cannot follow its parameters"):
            jax.make_jaxpr(jax.grad(lambda shift, measure=measure: hj.herd(hj.RBF(), measure(shift), 3).points.sum()))(
                0.0
            )


def nested(outer, inner):
    return hj.Mixture([1 - outer, outer], [hj.Gaussian(), hj.GaussianMixture([1 - inner, inner], [0.5, 6.0], 1.0)])


def second_moment(measure, method=hj.herd):
    return method(hj.RBF(), measure, 40).integrate(lambda x: x @ x)


# name: a function of two numbers, whose mixed derivative the rule does not follow
CURVED = {
    "nested weights": lambda p, q: second_moment(nested(p, q), hj.sbq),
    "a component's mean": lambda p, q: second_moment(hj.GaussianMixture([1, 1], [0.0, p + q], 1.0)),
    "cubature's points for a whole mixture": lambda p, q: hj.cubature(nested(p, q), 2).integrate(lambda x: x @ x),
}


@pytest.mark.parametrize("name", CURVED)
def test_second_derivatives_that_would_be_wrong_are_refused(name, x64):
    differentiate = jax.jacfwd if x64 else jax.grad
    with pytest.raises(TypeError, match="first order only"):
        jax.eval_shape(differentiate(jax.jit(differentiate(CURVED[name], 0)), 1), 0.0, 0.0)


def test_first_derivatives_in_a_batch_of_mixtures_are_not_refused():
    def estimate(mean):
        return second_moment(hj.GaussianMixture([1, 1], [-3.0, mean], 1.0))

    means = jnp.array([2.0, 4.0])
    np.testing.assert_allclose(jax.jit(jax.grad(lambda means: jax.vmap(estimate)(means).sum()))(means), means, rtol=0.1)
    assert jax.eval_shape(jax.vmap(jax.grad(estimate)), means).shape == (2,)


def test_a_second_derivative_in_one_mixtures_weights_is_right():
    def estimate(logit):
        return second_moment(hj.GaussianMixture([1, jnp.exp(logit)], [0.0, 6.0], 1.0))

    share = 1 / (1 + np.e)
    assert jax.jit(jax.hessian(estimate))(-1.0) == pytest.approx(36 * share * (1 - share) * (1 - 2 * share), rel=0.1)


def test_cubature_for_a_whole_mixture_has_no_gradient_in_a_weight_that_it_misses():
    def estimate(share):
        return hj.cubature(hj.Mixture([1 - share, share], [hj.Gaussian(), hj.Gaussian(6.0)]), 3).integrate(jnp.sum)

    assert np.isnan(jax.jit(jax.grad(estimate))(1e-6))


def test_optimising_a_measure_through_the_weights_of_fixed_evaluations():
    points = np.stack(np.meshgrid(*[np.linspace(-3, 3, 13)] * 2), -1).reshape(-1, 2)
    values = -np.exp(-((points - [0.7, -0.4]) ** 2).sum(1) / 2)
    optimizer = optax.adam(0.05)

    def step(state, _):
        mean, memory = state
        gradient = jax.grad(lambda mean: hj.bq(hj.RBF(), hj.Gaussian(mean, 0.2), points, values).mean)(mean)
        updates, memory = optimizer.update(gradient, memory)
        return (mean + updates, memory), None

    (mean, _), _ = jax.lax.scan(step, (jnp.zeros(2), optimizer.init(jnp.zeros(2))), length=200)
    np.testing.assert_allclose(mean, [0.7, -0.4], atol=1e-3)
