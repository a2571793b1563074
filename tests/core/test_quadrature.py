import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from scipy import optimize

import herdjax as hj

KERNEL, NORMAL = hj.RBF(1.0), hj.Gaussian(0.0, 1.0)
PLANE = hj.Gaussian(np.zeros(2), 1.0)
rng = np.random.default_rng(2)
POINTS = rng.normal(size=(12, 2))


def variance(points, weighting="free"):
    return float(hj.bq(KERNEL, NORMAL, points, np.zeros(len(points)), weighting=weighting).errors["model"]) ** 2


def test_variances_near_the_rounding_floor(x64):
    assert variance(np.linspace(-4, 4, 12)) == pytest.approx(2.3995327e-11, abs=3e-15)
    assert variance(np.linspace(-4, 4, 12), "sum_to_one") == pytest.approx(2.4848766e-11, abs=3e-15)
    assert variance(np.linspace(-4, 4, 20)) == pytest.approx(5.7464e-13, abs=3e-15)
    for n in (30, 500):
        assert 0 < variance(np.linspace(-4, 4, n)) < 1e-12
    assert np.abs(hj.bq_weights(KERNEL, NORMAL, np.linspace(-4, 4, 500), weighting="free")).sum() < 2


def test_float32_points(x64):
    assert variance(jnp.linspace(-4, 4, 20, dtype=jnp.float32)) == pytest.approx(5.7464e-13, abs=3e-15)


@pytest.mark.parametrize(
    ("weighting", "expected", "at_zero", "at_one"),
    [("free", 0.053876111, 0.5902247, 0.1927059), ("sum_to_one", 0.091725253, 0.6987594, 0.3012406)],
)
def test_repeated_points(weighting, expected, at_zero, at_one, x64):
    estimate = hj.bq(KERNEL, NORMAL, [0, 0, 1], [[1, 0], [1, 0], [0, 1]], weighting=weighting)
    np.testing.assert_allclose(estimate.mean, [at_zero, at_one], rtol=1e-6)
    np.testing.assert_allclose(estimate.errors["model"] ** 2, expected, rtol=1e-6)


@pytest.mark.parametrize("weighting", ["free", "sum_to_one", "equal"])
def test_posterior_against_numpy(weighting, wide):
    gram, means = references.rbf(POINTS, POINTS), references.normal_means(POINTS)
    values = {"vector": np.cos(POINTS), "scalar": POINTS[:, 0].tolist()}
    for noise in (0.0, 0.1):
        weights = references.best_weights(gram + noise * np.eye(12), means, weighting)
        estimate = hj.bq(KERNEL, PLANE, POINTS, values, weighting=weighting, noise=noise)
        np.testing.assert_allclose(estimate.mean["vector"], weights @ values["vector"], rtol=1e-7)
        squared_mmd = references.squared_mmd(POINTS, weights)
        assert estimate.errors["model"]["scalar"] ** 2 == pytest.approx(
            squared_mmd + noise * weights @ weights, rel=1e-9
        )
        assert hj.mmd(KERNEL, PLANE, POINTS, weights) ** 2 == pytest.approx(squared_mmd, rel=1e-9)
    low, high = estimate.interval(0.9)
    assert high["scalar"] - low["scalar"] == pytest.approx(2 * 1.6448536 * estimate.std["scalar"])


def test_a_set_against_its_own_permutation(x64):
    value, gradient = jax.value_and_grad(lambda x: hj.mmd(KERNEL, hj.Empirical(POINTS), x))(POINTS[::-1])
    assert value < 2e-7
    assert hj.mmd(KERNEL, hj.Empirical([0, 3], [9, 1]), hj.Empirical([3, 0], [2, 18])) < 2e-7
    assert np.isfinite(gradient).all()


def test_weights_recover_a_sample(x64):
    def weights(masses):
        return hj.bq_weights(KERNEL, hj.Empirical([0, 3], masses), [0, 3], weighting="free")

    masses = jnp.array([0.9, 0.1])
    np.testing.assert_allclose(weights(masses), masses, rtol=1e-6)
    np.testing.assert_allclose(jax.jacrev(weights)(masses), [[0.1, -0.9], [-0.1, 0.9]], rtol=1e-5)


def test_a_far_too_long_lengthscale_is_no_worse_than_equal_weights(x64):
    kernel = hj.RBF(100.0)
    equal = hj.mmd(kernel, PLANE, POINTS, np.full(12, 1 / 12))
    for weighting in ("free", "sum_to_one"):
        assert hj.mmd(kernel, PLANE, POINTS, hj.bq_weights(kernel, PLANE, POINTS, weighting=weighting)) <= equal


@pytest.mark.parametrize("lengthscale", [0.3, 1.0, 5.0, 100.0])
def test_simplex_weights_meet_their_optimality_conditions(lengthscale, wide):
    points = np.vstack([POINTS, POINTS + 1e-9, 2 * rng.normal(size=(100, 2))])
    kernel = hj.RBF(lengthscale)
    weights = np.asarray(hj.bq_weights(kernel, PLANE, points, weighting="simplex"))
    slopes = references.rbf(points, points, lengthscale) @ weights - hj.kernel_mean(kernel, PLANE, points)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1, abs=1e-12)
    assert slopes[weights > 0].max() - slopes.min() < 1e-11


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(bool),
        lambda x: x.astype(np.float32),
        lambda x: x.tolist(),
        np.asfortranarray,
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: jnp.asarray(x, jnp.int32),
    ],
)
def test_data_in_other_forms(form):
    rows = np.array([[0, 1], [1, 1], [1, 0], [0, 0.0]])

    def estimate(form):
        return hj.bq(KERNEL, hj.Empirical(form(rows), form(rows[:, 0])), form(rows[1:]), form(rows[1:])).mean

    assert estimate(form).tolist() == estimate(np.array).tolist()


def test_new_hyperparameters_do_not_compile(compilations):
    hj.bq_weights(hj.RBF(0.1), hj.Gaussian(0.5, 2), np.arange(7))
    assert len(compilations) == 1
    for lengthscale in (0.5, 1, np.float32(2), 3.0, 4, 5, 6, 7, 8, 9):
        hj.bq_weights(hj.RBF(lengthscale), hj.Gaussian(lengthscale, 1.0), np.arange(7))
    assert len(compilations) == 1


def test_rule_integrates_any_pytree():
    rule = hj.Rule(POINTS, np.arange(12) / 66)
    result = rule.integrate(lambda x: {"outer": jnp.outer(x, x), "positive": x[0] > 0})
    np.testing.assert_allclose(result["outer"], (POINTS.T * rule.weights) @ POINTS, rtol=1e-5)
    assert result["positive"] == pytest.approx(rule.weights[POINTS[:, 0] > 0].sum())
    with pytest.raises(TypeError, match="cannot trace"):
        rule.integrate(lambda x: float(x[0]))


@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_fit_maximises_the_marginal_likelihood(noise, wide):
    units = np.array([1e-3, 1e3])
    points = np.random.default_rng(3).uniform(size=(40, 2))

    def covariance(logs):
        z = 3**0.5 * np.linalg.norm((points[:, None] - points[None]) / np.exp(logs[:2]), axis=2)
        return np.exp(logs[2]) * (1 + z) * np.exp(-z) + noise * np.eye(40)

    values = np.linalg.cholesky(covariance(np.log([0.3, 1.5, 4]))) @ np.random.default_rng(4).normal(size=40)

    def loss(logs):
        inverse = np.linalg.inv(covariance(logs))
        centred = values - inverse.sum(0) @ values / inverse.sum()
        return centred @ inverse @ centred - np.linalg.slogdet(inverse)[1] + np.log(inverse.sum())

    best = optimize.minimize(loss, np.log([0.3, 1.5, 4]), method="Nelder-Mead")
    fitted = hj.fit(hj.Matern(1.5), points * units, values + 1e6, noise=noise)
    np.testing.assert_allclose(np.append(fitted.lengthscale / units, fitted.variance), np.exp(best.x), rtol=0.01)


def test_fit_follows_the_scale_of_the_values():
    points = np.linspace(0, 0.9, 10)
    usual, tiny = (
        hj.fit(1.0 * hj.PeriodicSobolev(2), points, size * np.sin(2 * np.pi * points)) for size in (1, 1e-24)
    )
    assert tiny.multiple / 1e-48 == pytest.approx(usual.multiple, rel=1e-3)


def test_rule_calls_f_afresh():
    factors, rule = [1.0], hj.Rule([1e9, 1e9 + 3])

    def f(x):
        return factors[-1] * (x[0] - 1e9)

    assert rule.integrate(f) == 1.5
    factors.append(10.0)
    assert rule.integrate(f) == 15


def test_fit_handles_sums_and_an_idle_input():
    points = np.random.default_rng(5).uniform(size=(30, 2))
    fitted = hj.fit(hj.RBF() + 0.1 * hj.IMQ(), points, np.sin(4 * points[:, 0]))
    estimate = hj.bq(fitted, hj.Uniform(np.zeros(2), 1), points, np.sin(4 * points[:, 0]))
    assert estimate.mean == pytest.approx((1 - np.cos(4)) / 4, abs=1e-4)
    assert fitted.left.lengthscale[1] > 10 * fitted.left.lengthscale[0]
