"""`cubature` with a key."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats

import herdjax as hj
from benchmarks.pipelines import training, unbiased

MEAN, COV = np.array([1.0, -200.0, 3e-3]), np.array([[4, 19, 0], [19, 100, 1e-3], [0, 1e-3, 1e-6]])
BIAS_CASES = {f"{name}, n = {n}": case for name, *case in unbiased.bias_cases() for n in case[1:2]}


def assert_moments(points, weights, mean, cov, tolerance):
    units = np.sqrt(np.where(np.diag(cov) > 0, np.diag(cov), 1))
    z = np.insert((np.asarray(points, float) - mean) / units, 0, 1, axis=-1)
    expected = np.pad(cov / np.outer(units, units), (1, 0))
    expected[0, 0] = 1
    assert np.abs(np.einsum("...n,...ni,...nj->...ij", weights, z, z) - expected).max() < tolerance


@pytest.mark.parametrize("name", BIAS_CASES)
def test_thin_shells_slabs_tails_and_levels_get_their_mass(name, wide):
    measure, n, events = BIAS_CASES[name]
    x, w = unbiased.rules(measure, n, 40_000)
    for event, (indicator, truth) in events.items():
        estimates = (w * indicator(x)).sum(1)
        assert abs(estimates.mean() - truth) < 4 * stats.sem(estimates) < 2 * truth, event


@pytest.mark.parametrize(("dim", "n"), [(1, 4), (1, 12), (2, 30), (4, 11)])
def test_every_draw_has_the_moments_and_bounded_weights(dim, n):
    """At d = 2 and n = 30 the standard rule has a pair almost at the centre, which must not be the first stratum."""
    x, w = unbiased.rules(hj.Gaussian(np.zeros(dim), 1.0), n, 20_000)
    assert x.shape == (20_000, n, dim)
    assert_moments(x, w, np.zeros(dim), np.eye(dim), 1e-6)
    assert np.abs(np.einsum("kn,kni->ki", w, x**3)).max() < 1e-5
    assert np.abs(w).sum(1).max() < 3


def test_the_fourth_moment_is_unbiased_to_four_digits(wide):
    x, w = unbiased.rules(hj.Gaussian(0.0, 1.0), 256, 4000)
    estimates = (w * x[..., 0] ** 4).sum(1)
    assert abs(estimates.mean() - 3) < 4 * stats.sem(estimates) < 1e-3


@hypothesis.given(st.integers(0, 2**40), st.floats(1e-6, 1e6))
def test_a_correlated_gaussian_has_its_moments_for_any_seed_and_units(seed, unit):
    rule = hj.cubature(hj.Gaussian(unit * MEAN, unit**2 * COV), 8, key=seed)
    assert_moments(rule.points, rule.weights, unit * MEAN, unit**2 * COV, 1e-9)


def test_constants_and_singular_directions_need_no_points():
    line = np.array([1.0, -2.0, 0.0])
    rule = hj.cubature([hj.Gaussian(MEAN, np.outer(line, line)), 7.0], 4, key=0)
    assert_moments(rule.points, rule.weights, np.append(MEAN, 7), np.pad(np.outer(line, line), (0, 1)), 1e-9)
    np.testing.assert_array_equal(hj.cubature(hj.Gaussian(MEAN, 0.0), 5, key=0).points, MEAN[None])


@pytest.mark.parametrize(
    "measure",
    [hj.Gaussian(MEAN, COV), {"box": hj.Uniform([0.0, 10.0], [1.0, 16.0]), "k": stats.poisson(3), "g": 9.81}],
    ids=["gaussian", "dict"],
)
def test_a_key_gives_one_rule_however_it_is_passed(measure, x64):
    rule, other = (hj.cubature(measure, 8, key=seed) for seed in (3, 4))
    traced = jax.jit(lambda key: hj.cubature(measure, 8, key=key))(jax.random.key(3))
    np.testing.assert_allclose(traced.points, rule.points, rtol=1e-6)
    np.testing.assert_array_equal(hj.cubature(measure, 8, key=jax.random.PRNGKey(3)).points, rule.points)
    assert not np.allclose(rule.points, other.points)


def test_a_net_has_one_point_in_each_cell():
    u = hj.cubature(hj.Uniform(np.zeros(6), 1.0), 64, key=0).points
    np.testing.assert_array_equal(np.sort(np.floor(64 * u), axis=0).T, np.tile(np.arange(64), (6, 1)))
    assert len(np.unique(np.floor(4 * u[:, :3]), axis=0)) == 64
    np.testing.assert_array_equal(np.floor(37 * hj.cubature(hj.Uniform(), 37, key=0).points[:, 0]), np.arange(37))


def test_a_uniform_point_never_rounds_to_its_upper_end():
    with jax.enable_x64(False):
        points = jax.jit(lambda noise: hj.Uniform().from_noise(noise).points)(np.uint32([[0], [2**32 - 1]]))
    assert 0 < points.min() < points.max() < 1


def test_a_copula_with_levels_keeps_its_dependence():
    rule = hj.cubature(hj.Copula([stats.bernoulli(0.5), 2.0, stats.expon()], {(0, 2): 0.6}), 4096, key=0)
    both = (rule.points[:, 0] == 1) & (rule.points[:, 2] > np.log(2))
    assert rule.weights @ both == pytest.approx(0.25 + np.arcsin(0.6) / (2 * np.pi), abs=0.002)
    assert (rule.points[:, 1] == 2).all()


def test_rows_are_spread_out_whatever_their_order():
    rows = np.random.default_rng(0).normal(size=(4000, 2)) * [1, 1000]
    rules = [hj.cubature(hj.Empirical(rows), 64, key=seed) for seed in range(20)]
    np.testing.assert_array_equal(rules[0].points, rows[rules[0].indices])
    errors = [(rule.weights @ rule.points - rows.mean(0)) / rows.std(0) for rule in rules]
    assert (np.std(errors, axis=0) < 0.5 / 64**0.5).all()


def test_sharded_rows_give_the_rule_of_unsharded_ones():
    rng, mesh = np.random.default_rng(0), jax.make_mesh((jax.device_count(),), ("rows",))
    table = hj.Empirical(rng.normal(size=(101, 2)), rng.random(101))
    choose = jax.jit(lambda table: hj.cubature(table, 8, key=0))
    np.testing.assert_allclose(choose(table.shard(mesh)).points, choose(table).points)


def test_a_mixture_with_a_rule_for_each_component_has_exact_derivatives_in_its_shares():
    def second_moment(p):
        mixture = hj.Mixture(jnp.array([1 - p, p]), [hj.Dirac([2.0]), stats.norm(6, 1)])
        return hj.cubature(mixture, 5, key=0).integrate(lambda x: x @ x)

    assert jax.jit(jax.grad(second_moment))(0.0) == pytest.approx(37 - 4, rel=1e-5)


def test_draws_with_scores_may_stand_in_a_dict():
    draws = np.random.default_rng(0).normal(size=(200, 1))
    assert hj.cubature({"a": hj.Scored(draws, -draws), "g": 9.81}, 8, key=0).points.shape == (8, 2)


def test_scipy_draws_are_exact_under_a_traced_key():
    draws = jax.jit(lambda key: hj.Independent(stats.gamma(2)).sample(20_000, key))(jax.random.key(0))
    assert len(np.unique(draws)) > 19_900
    assert stats.kstest(draws[:, 0], stats.gamma(2).cdf).pvalue > 0.001


@pytest.mark.slow
def test_a_flow_trains_to_a_lower_divergence_than_on_random_draws():
    task = training.flow(2, 16)
    methods = training.methods(task)
    ours, plain = (
        task.excess(training.trainer(task, methods[name])(jax.random.key(0), 0.02, 1500))
        for name in ("cubature", "random")
    )
    assert ours < plain / 5


@pytest.mark.parametrize(
    ("distribution", "calls_back"),
    [
        (stats.gamma(0.3, scale=2), False),
        (stats.weibull_max(2), False),
        (stats.beta(2, 5, scale=3), False),
        (stats.t(3), False),
        (stats.poisson(3), False),
        (stats.triang(0.3), True),
        (stats.poisson(1e4), True),
        (stats.rv_histogram(([1, 0, 1], [0.0, 1, 2, 3])), True),
    ],
)
def test_traced_quantiles_are_scipys_and_stay_on_the_device_if_smooth(distribution, calls_back, wide):
    noise = np.sort(np.random.default_rng(0).integers(2**32, size=(2000, 1), dtype=np.uint32), axis=0)
    draw = jax.jit(lambda noise: hj.Independent(distribution).from_noise(noise).points)
    expected = distribution.cdf(distribution.ppf((noise + 0.5) / 2**32))
    np.testing.assert_allclose(distribution.cdf(draw(noise)), expected, atol=2e-8)
    assert ("callback" in draw.lower(noise).as_text()) == calls_back
