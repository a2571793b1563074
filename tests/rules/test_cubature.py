import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import linalg, stats

import herdjax as hj
from herdjax.rules.standard import standard_rule

MEAN, COV = np.array([1.0, -200.0, 3e-3]), np.array([[4, 19, 0], [19, 100, 1e-3], [0, 1e-3, 1e-6]])
MEANS, COVS = np.array([[0.0, 0], [6, 1], [-3, 4]]), np.array([[[1, 0.5], [0.5, 1]], np.eye(2) / 9, [[2, -1], [-1, 1]]])
SHARES = np.array([0.7, 0.29, 0.01])
MIXTURE = hj.GaussianMixture(SHARES, MEANS, COVS)
MIXED = SHARES @ MEANS, np.cov(MEANS.T, aweights=SHARES, ddof=0) + np.tensordot(SHARES, COVS, 1)
Z = np.random.default_rng(0).normal(size=(500, 2))
BANANA = np.column_stack([Z[:, 0], Z[:, 0] ** 2 - 1 + 0.3 * Z[:, 1]])


def banana(x):
    return -(x[0] ** 2) / 2 - (x[1] - x[0] ** 2 + 1) ** 2 / 0.18


class Exponential(hj.Measure):
    rate: jax.Array

    @property
    def dim(self):
        return 1

    def from_uniform(self, u):
        return -jnp.log1p(-u) / self.rate


def assert_moments(rule, mean, cov, tolerance=1e-9):
    x, w = np.asarray(rule.points, float), np.asarray(rule.weights, float)
    units = np.sqrt(np.where(np.diag(cov) > 0, np.diag(cov), 1))
    z = (x - mean) / units
    assert w.min() >= 0
    np.testing.assert_allclose([w.sum() - 1, *w @ z], 0, atol=tolerance)
    known = ~np.isnan(cov)
    np.testing.assert_allclose((z.T * w @ z)[known], (cov / np.outer(units, units))[known], atol=tolerance)


@pytest.mark.parametrize("n", [4, 6, 7, 20])
def test_a_correlated_gaussian_in_any_units(n):
    assert_moments(hj.cubature(hj.Gaussian(MEAN, COV), n), MEAN, COV)


def test_one_point_is_the_mean():
    np.testing.assert_array_equal(hj.cubature(hj.Gaussian(MEAN, COV), 1).points, MEAN[None])
    np.testing.assert_allclose(hj.cubature([stats.gamma(4), 3], 1).points, [[4, 3]])


def test_a_singular_gaussian_needs_points_only_for_its_subspace():
    line = np.array([1.0, -2.0, 0.0])
    rule = hj.cubature(hj.Gaussian(MEAN, np.outer(line, line)), 2)
    assert_moments(rule, MEAN, np.outer(line, line))
    np.testing.assert_allclose(np.cross(rule.points - MEAN, line), 0, atol=1e-9)


def test_a_box_beside_a_gaussian_and_a_constant():
    measure = hj.Independent(hj.Uniform([0.0, 10.0], [1.0, 16.0]), hj.Gaussian(MEAN, COV), hj.Dirac(np.array([7.0])))
    rule = hj.cubature(measure, 24)
    assert_moments(rule, np.array([0.5, 13, *MEAN, 7]), linalg.block_diag(1 / 12, 3, COV, 0))
    assert (np.abs(rule.points[:, :2] - [0.5, 13]) < [0.5, 3]).all()


def test_changing_a_rule_does_not_change_the_next():
    hj.cubature(hj.Gaussian(MEAN, COV), 6).weights[:] = 0
    assert_moments(hj.cubature(hj.Gaussian(MEAN, COV), 6), MEAN, COV)


def test_nearby_sizes_compile_nothing(compilations):
    hj.cubature(hj.Gaussian(MEAN, COV), 8)
    compilations.clear()
    for n in (9, 10, 11):
        hj.cubature(hj.Gaussian(MEAN, COV), n)
    assert not compilations


def test_a_scan_builds_the_standard_rule_once_and_traces_once():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(cov):
        def step(cov, _):
            moved = hj.cubature(hj.Gaussian(jnp.zeros(2), cov), 14).integrate(lambda x: jnp.outer(x, x) / 2)
            return moved + jnp.eye(2), None

        return jax.lax.scan(step, cov, length=30)[0]

    standard_rule.cache_clear()
    for cov in COVS:
        np.testing.assert_allclose(run(cov), 2 * np.eye(2), atol=1e-5)
    assert standard_rule.cache_info().misses == 1


def test_gradients_under_vmap_match_the_closed_form(x64):
    a = np.array([0.3, -0.2])

    def estimate(mean, root):
        return hj.cubature(hj.Gaussian(mean, root @ root.T), 40).integrate(lambda x: jnp.exp(x @ a))

    def truth(mean, root):
        return jnp.exp(mean @ a + ((a @ root) ** 2).sum() / 2)

    found = (jax.jit(jax.vmap(jax.grad(f, (0, 1))))(MEANS, np.linalg.cholesky(COVS)) for f in (estimate, truth))
    chex.assert_trees_all_close(*found, rtol=2e-3, atol=1e-4)


def test_gradients_by_the_bounds_of_a_box(wide):
    def cube(high):
        return hj.cubature(hj.Uniform(0.0, high), 4).integrate(lambda x: x[0] ** 3)

    assert jax.grad(cube)(2.0) == pytest.approx(3.0)
    check_grads(jax.jit(cube), (2.0,), order=2)


def test_a_traced_covariance_may_be_singular_and_a_bad_one_gives_nan():
    rule_for = jax.jit(lambda cov: hj.cubature(hj.Gaussian(0.0, cov), 4))
    for singular in (np.outer([0.1, 0.7], [0.1, 0.7]), np.diag([0.0, 2.0])):
        assert_moments(rule_for(singular), np.zeros(2), singular, tolerance=1e-5)
    for bad in ([[1.0, 2], [2, 1]], [[1.0, 0.5], [0, 1]]):
        assert np.isnan(rule_for(np.array(bad)).points).all()


@pytest.mark.parametrize("n", [7, 9, 41])
def test_a_gaussian_mixture(n):
    rule = hj.cubature(MIXTURE, n)
    assert len(rule.points) == n
    assert_moments(rule, *MIXED)


def test_the_derivative_by_a_share_of_zero_is_exact():
    def second_moment(p):
        return hj.cubature(hj.GaussianMixture(jnp.array([1 - p, p]), [0.0, 6.0], 1.0), 30).integrate(lambda x: x @ x)

    assert jax.jit(jax.grad(second_moment))(0.0) == pytest.approx(36, rel=1e-5)


def test_a_mixture_spends_one_point_on_a_point_mass_and_none_on_a_share_of_zero():
    parts = [hj.Dirac([5.0]), hj.Uniform(0.0, 1.0), hj.Gaussian(-50.0, 1.0)]
    rule = hj.cubature(hj.Mixture([0.5, 0.5, 0.0], parts), 9)
    assert_moments(rule, np.array([2.75]), np.array([[12.5 + 1 / 6 - 2.75**2]]))
    assert (rule.points == 5).sum() == 1
    assert ((rule.points > 0) & (rule.points < 1)).sum() == 8


def test_a_product_with_a_mixture():
    rule = hj.cubature(hj.Independent(hj.Uniform(0.0, 6.0), MIXTURE), 18)
    assert_moments(rule, np.array([3, *MIXED[0]]), linalg.block_diag(3, MIXED[1]))


def test_a_light_component_that_is_itself_a_mixture_gets_points_for_all_its_parts():
    first, second = hj.GaussianMixture([0.99, 0.01], [0.0, 30.0], 1.0), hj.GaussianMixture(SHARES, [0.0, 6, -20], 1.0)
    mean = np.array([0.3, 1.54])
    assert_moments(hj.cubature(hj.Independent(first, second), 24), mean, np.diag([10, 15.44] - mean**2))


@pytest.mark.parametrize("measure", [hj.Dirac(MEAN), hj.Gaussian(MEAN, 0.0)])
def test_a_point_mass_gets_one_point(measure):
    np.testing.assert_array_equal(hj.cubature(measure, 5).points, MEAN[None])


def test_a_concrete_key_stays_concrete_inside_jit():
    key = jax.random.key(1)
    inside = jax.jit(lambda: hj.cubature([stats.gamma(4), stats.expon()], 8, key=key).points)()
    np.testing.assert_allclose(inside, hj.cubature([stats.gamma(4), stats.expon()], 8, key=key).points, rtol=1e-6)


def test_rows_are_reweighted_to_their_exact_moments():
    rows = np.random.default_rng(0).gamma(2, size=(500, 2)) @ [[1, 0.9], [0, 0.1]]
    rule = hj.cubature(hj.Empirical(rows), 20)
    np.testing.assert_array_equal(rule.points, rows[rule.indices])
    assert_moments(rule, rows.mean(0), np.cov(rows.T, ddof=0))


def test_a_measure_of_ones_own_needs_only_its_draws():
    measure = Exponential(np.array(2.0))
    rule = hj.cubature(measure, 16)
    assert rule.points.min() > 0
    assert_moments(rule, np.array([0.5]), np.array([[0.25]]), tolerance=2e-3)
    traced = jax.jit(lambda rate: hj.cubature(Exponential(rate), 16).integrate(jnp.sum))
    assert traced(2.0) == pytest.approx(0.5, rel=0.01)
    with pytest.raises(TypeError, match="cannot follow its parameters"):
        jax.grad(traced)(2.0)


def test_a_dict_of_inputs_gives_columns_in_its_order_and_units():
    inputs = {"load": stats.lognorm(0.5, scale=1e5), "g": 9.81, "k": stats.poisson(3), "share": stats.beta(2, 0.5)}
    rule = hj.cubature(inputs | {"xy": hj.Gaussian(MEANS[1], COVS[0])}, 48)
    means, variances = zip(*((9.81, 0) if name == "g" else each.stats() for name, each in inputs.items()), strict=True)
    assert_moments(rule, np.array([*means, *MEANS[1]]), linalg.block_diag(*variances, COVS[0]))
    _, g, k, share, *_ = rule.points.T
    assert (g == 9.81).all()
    assert (k == k.round()).all()
    assert 0 < share.min() < share.max() < 1


def test_a_function_of_a_dict_is_told_that_a_rule_has_no_names():
    with pytest.raises(TypeError, match="A Rule has no names"):
        hj.cubature({"a": hj.Gaussian(), "b": 1.0}, 4).integrate(lambda x: x["a"])


def test_a_copula_keeps_its_dependence():
    rule = hj.cubature(hj.Copula([stats.lognorm(0.5), stats.lognorm(0.3)], 0.8), 32)
    mean = np.exp(np.array([0.25, 0.09]) / 2)
    cov = np.outer(mean, mean) * np.expm1([[0.25, 0.12], [0.12, 0.09]])
    assert_moments(rule, mean, cov, tolerance=0.01)
    assert_moments(rule, mean, np.where(np.eye(2), cov, np.nan))


def test_an_input_without_moments_does_not_cost_the_others_theirs():
    rule = hj.cubature([stats.cauchy(), stats.expon()], 32)
    assert_moments(hj.Rule(rule.points[:, 1], rule.weights), np.ones(1), np.ones((1, 1)))
    assert rule.weights @ (1 / (1 + rule.points[:, 0] ** 2)) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("rare", [stats.bernoulli(1e-3), stats.bernoulli(1 - 1e-6), stats.poisson(0.01)])
@pytest.mark.parametrize("n", [8, 33])
def test_rare_levels_get_points(rare, n):
    rule = hj.cubature([rare, stats.norm()], n)
    assert len(rule.points) <= n
    assert_moments(rule, np.array([rare.mean(), 0]), np.diag([rare.var(), 1]), tolerance=1e-8)


@pytest.mark.parametrize("light", [1e-6, 1.0])
@pytest.mark.slow
def test_there_is_no_cliff_where_each_component_could_have_a_simplex(light):
    shares, waves = np.r_[1, np.full(20, light)] / (1 + 20 * light), Z[-50:].T / 2**0.5
    rule = hj.cubature(hj.GaussianMixture(shares, Z[:21], 1.0), 63)
    truth = shares @ np.cos(Z[:21] @ waves + 1) * np.exp(-(waves**2).sum(0) / 2)
    assert np.linalg.norm(rule.weights @ np.cos(rule.points @ waves + 1) - truth) / 50**0.5 < 3e-3
    assert_moments(rule, shares @ Z[:21], np.cov(Z[:21].T, aweights=shares, ddof=0) + np.eye(2))


@pytest.mark.slow
def test_many_light_components_do_not_starve_a_heavy_one():
    rng, shares = np.random.default_rng(0), np.r_[1, np.full(20, 1e-4)] / 1.002
    means, waves = rng.normal(size=(21, 12)), rng.normal(size=(12, 100)) / 12**0.5
    rule = hj.cubature(hj.GaussianMixture(shares, means, 1.0), 300)
    truth = shares @ np.cos(means @ waves + 1) * np.exp(-(waves**2).sum(0) / 2)
    assert np.linalg.norm(rule.weights @ np.cos(rule.points @ waves + 1) - truth) / 10 < 0.004  # a rule each has 0.02


def test_a_density_keeps_the_spread_of_its_draws():
    rule = hj.cubature(hj.Density(banana, BANANA), 20)
    np.testing.assert_allclose(np.cov(rule.points.T, aweights=rule.weights, ddof=0).diagonal(), BANANA.var(0), rtol=0.1)


@pytest.mark.parametrize("cov", [np.ones(2), COVS[0]], ids=["diagonal", "correlated"])
def test_a_traced_spread_that_float32_cannot_hold_gives_nan(cov):
    with jax.enable_x64(False):
        points = jax.jit(lambda mean: hj.cubature(hj.Gaussian(mean, cov), 4).points)(np.array([1e8, 1e4]))
    assert np.isnan(points[:, 0]).all()
    assert np.isfinite(points[:, 1]).all()


def test_a_small_support_is_listed():
    rule = hj.cubature([stats.bernoulli(0.01), stats.randint(1, 3)], 10)
    found = dict(zip(map(tuple, rule.points), rule.weights, strict=True))
    assert found == pytest.approx({(0, 1): 0.495, (0, 2): 0.495, (1, 1): 0.005, (1, 2): 0.005})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hj.cubature(hj.RBF(), MIXTURE), "takes no kernel"),
        (lambda: hj.cubature(MIXTURE, 0), "at least 1"),
        (lambda: hj.cubature(np.ones((5, 2)), 3), "hj.Empirical"),
        (lambda: hj.cubature(hj.Gaussian(MEAN, COV), 10**9), "memory limit"),
        (lambda: hj.cubature(hj.Gaussian(MEAN, COV), 10**12), "memory limit"),
        (lambda: hj.cubature(hj.Density(banana, BANANA[:50]), 8), "50 distinct"),
        (lambda: hj.cubature(hj.Density(banana, BANANA * [0.8, 1]), 8), "scores"),
        (lambda: hj.cubature(MIXTURE, 10**12), "memory limit"),
        (lambda: jax.jit(lambda n: hj.cubature(MIXTURE, n))(8), "cannot be traced"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
