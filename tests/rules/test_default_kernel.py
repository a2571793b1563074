import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import herdjax as hj
from herdjax.embeddings import checked_target
from herdjax.embeddings.lengthscale_check import warn_if_misscaled
from herdjax.embeddings.widths import widths

COV = np.array([[1.0, 0.999], [0.999, 1.0]])
RNG = np.random.default_rng(0)


def product_rule(mean, cov):
    nodes, masses = special.roots_hermitenorm(48)
    grid = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2)
    return mean + grid @ np.linalg.cholesky(cov).T, np.outer(masses, masses).ravel() / masses.sum() ** 2


@pytest.mark.parametrize("cov", [COV, np.array([4.0, 0.01])], ids=["correlated", "diagonal"])
def test_the_embeddings_match_quadrature_for_another_gaussian_too(wide, cov):
    kernel = checked_target(None, hj.Gaussian(np.ones(2), cov)).kernel
    x, w = product_rule(np.full(2, 1.01), 0.8 * (cov if cov.ndim == 2 else np.diag(cov)))
    other, gram = hj.Gaussian(np.full(2, 1.01), 0.8 * cov), np.asarray(kernel.gram(x))
    some = np.argsort(-w)[:200:40]
    expected = w @ gram @ w - 2 * (gram @ w)[some].mean() + gram[np.ix_(some, some)].mean()
    assert hj.mmd(kernel, other, x[some]) ** 2 == pytest.approx(expected, rel=1e-4)


def test_the_mmd_is_free_of_units_and_of_constant_columns(wide):
    rows = np.column_stack([RNG.gamma(2, size=(60, 2)) @ COV, np.full(60, 0.1)])
    scaled = rows * [1e6, 1e-4, 7] + [5e8, 0, 1e9]
    assert hj.mmd(None, hj.Empirical(scaled), scaled[:9]) == pytest.approx(hj.mmd(None, hj.Empirical(rows), rows[:9]))


def test_moments_of_nested_measures_match_draws():
    mixture = hj.GaussianMixture([1, 3], [[0.0, 1], [2, -1]], np.array([COV, np.eye(2)]))
    measure = hj.Independent(hj.Mixture([1, 1], [mixture, hj.Uniform(np.zeros(2), 3.0)]), hj.Empirical([0, 1], [1, 4]))
    draws, (mean, cov) = np.asarray(measure.sample(50_000)), measure.moments(full=True, xp=np)
    np.testing.assert_allclose(np.vstack([mean, cov]), np.vstack([draws.mean(0), np.cov(draws.T)]), atol=0.03)
    np.testing.assert_allclose(measure.moments(xp=np).spread, cov.diagonal())


def test_sbq_keeps_the_variance_in_fifty_dimensions():
    deviations = np.geomspace(1e-3, 1e3, 50)
    rule = hj.sbq(None, hj.Gaussian(np.zeros(50), deviations**2), 128)
    z = np.asarray(rule.points) / deviations
    assert (np.asarray(rule.weights) @ z**2).mean() == pytest.approx(1, abs=0.05)
    assert np.abs(z).max() < 6


@pytest.mark.slow
def test_sbq_resolves_the_narrow_component_that_holds_the_mass():
    rule = hj.sbq(None, hj.GaussianMixture([0.99, 0.01], np.zeros((2, 2)), np.array([1, 1e4])), 64)
    assert rule.integrate(lambda x: jnp.exp(-x @ x)) == pytest.approx(0.33, abs=0.03)  # random points: ±0.037


def test_widths_follow_the_mass_and_not_the_tails(wide):
    rows = np.random.default_rng(1).normal(size=(4000, 2))
    rows[:4, 0], rows[:3000, 1] = 1e9, 7.0
    mixture = hj.GaussianMixture([0.2, 0.79, 0.01, 0], np.zeros(4), np.array([1, 9, 1e6, 1e-6]))
    found = jax.jit(widths)(hj.Independent(mixture, hj.Empirical(rows)))
    np.testing.assert_allclose(found, [[1, 1, 0], [3, 1, 0], [3, 1, 0]], rtol=0.1)


def test_a_search_stays_out_of_the_gaps_of_a_mixture(wide):
    target = checked_target(None, hj.GaussianMixture([9, 1, 0], [[0, 0], [1e3, 0], [300, 0]], 1.0))
    projected = jax.jit(jax.vmap(lambda x, target: target.project(x), (0, None)))
    points = np.array([[300.0, 1], [900, -9], [-2, 3]])
    np.testing.assert_allclose(projected(points, target), [[5, 1], [995, -5], [-2, 3]])


def test_none_gives_a_mixture_the_mmd_of_the_same_kernel_passed_explicitly(wide):
    mixture, points = hj.GaussianMixture([1, 3], [[0.0, 1], [20, -1]], 1.0), RNG.normal(size=(5, 2))
    explicit = hj.mmd(checked_target(None, mixture).kernel, mixture, points)
    assert hj.mmd(None, mixture, points) == pytest.approx(float(explicit), rel=1e-7)


def test_the_kernel_of_a_traced_measure_has_no_gradient():
    points, fixed = RNG.normal(size=(5, 1)), checked_target(None, hj.Gaussian(0.0, 2.0)).kernel
    given, chosen = (
        jax.jit(jax.grad(lambda v, k=k: hj.mmd(k, hj.Gaussian(0.0, v), points)))(2.0) for k in (fixed, None)
    )
    assert chosen == pytest.approx(float(given), rel=1e-5)


def test_the_stein_discrepancy_is_that_of_the_whitened_density_even_from_one_seed(wide):
    root, z = np.array([[100.0, 0], [0.01, 0.002]]), RNG.normal(size=(9, 2))
    density = hj.Density(lambda x: -(jnp.linalg.solve(root, x) ** 2).sum() / 2, np.zeros((1, 2)))
    standard = hj.Density(lambda x: -(x**2).sum() / 2, z)
    assert float(hj.mmd(None, density, z @ root.T)) == pytest.approx(float(hj.mmd(hj.IMQ(2**0.5), standard, z)), 1e-3)


WIDE, DRAWS = hj.Gaussian(np.zeros(2), [25.0, 1e4]), RNG.normal(size=(30, 2)) * [5, 100]


@pytest.mark.parametrize(
    ("kernel", "measure", "points", "message"),
    [
        (hj.RBF(), WIDE, DRAWS / 9, r"too short .* variance .* lengthscale=\[7.07, 141\]"),
        (2 * hj.Matern(1.5, 1e5), WIDE, DRAWS / 9, "too long"),
        (hj.RBF(1e-4), WIDE, DRAWS, "no two candidates see each other"),
        (hj.IMQ(1e-4), hj.Scored(DRAWS, -DRAWS), DRAWS[:5].astype("float32"), "no two candidates see each other"),
    ],
)
def test_a_lengthscale_that_did_harm_is_named(compilations, kernel, measure, points, message):
    with pytest.warns(UserWarning, match=message):
        warn_if_misscaled(kernel, measure, points, np.full(len(points), 1 / len(points)))
    assert not compilations


@pytest.mark.parametrize(
    ("kernel", "points"),
    [(hj.RBF([1, 20]), DRAWS), (hj.RBF([7, 140]), DRAWS / 9), (hj.RBF(), DRAWS[:1] * 0), (None, DRAWS / 9)],
    ids=["no harm", "not the lengthscale's fault", "one point", "none"],
)
def test_no_word_otherwise(recwarn, kernel, points):
    warn_if_misscaled(kernel, WIDE, points, np.full(len(points), 1 / len(points)))
    assert not recwarn.list
