import numpy as np
import pytest
from scipy import signal, special

from herdjax.stein import stein_tilt

MEAN_COSINE = np.exp(-0.5)  # under N(0, 1)


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def funnel(rng):
    v = 3 * rng.normal(size=(2000, 1))
    x = np.exp(v / 2) * rng.normal(size=(2000, 4))
    return np.c_[v, x], np.c_[-v / 9 - 2 + (x**2).sum(1, keepdims=True) * np.exp(-v) / 2, -x * np.exp(-v)]


def two_modes(rng, shift=0.0, width=1.0):
    """Draws near 0.9 N(−5, 1) + 0.1 N(5, 1), with its scores."""
    x = np.where(rng.random((1000, 1)) < 0.1, 5, -5) + shift + width * rng.normal(size=(1000, 1))
    return x, 5 * (2 * special.expit(10 * x - np.log(9)) - 1) - x


def metropolis(rng):
    rows = [rng.normal(size=2)]
    for step, threshold in zip(0.7 * rng.normal(size=(2000, 2)), np.log(rng.random(2000)), strict=True):
        here, there = rows[-1], rows[-1] + step
        rows.append(there if threshold < (here @ here - there @ there) / 2 else here)
    return np.array(rows), -np.array(rows)


def correlated(rng):
    cov = np.array([[1, 0.999], [0.999, 1]])
    x = rng.multivariate_normal([0, 0], cov, 1000)
    return x, -x @ np.linalg.inv(cov)


def cauchy(rng):
    x = rng.standard_cauchy((1000, 2))
    return x, -2 * x / (1 + x**2)


def autoregression(rng, n, first):
    """A chain whose stationary density is N(0, 1), with a correlation time of 19."""
    shocks = np.r_[first, 0.19**0.5 * rng.normal(size=n - 1)]
    return signal.lfilter([1], [1, -0.9], shocks)[:, None]


@pytest.mark.parametrize("draw", [funnel, two_modes, metropolis, correlated, cauchy])
def test_draws_that_agree_with_their_scores_keep_their_masses(draw, rng):
    points, scores = draw(rng)
    weights, _, tilted = stein_tilt(points, scores)
    assert not tilted
    np.testing.assert_allclose(weights, 1 / len(points))


def test_importance_weights_are_kept(rng):
    x = 1.5 * rng.normal(size=(1000, 1))
    masses = np.exp(x[:, 0] ** 2 * (1 / 4.5 - 1 / 2))
    weights, effective, tilted = stein_tilt(x, -x, 1e300 * masses)
    assert not tilted
    np.testing.assert_allclose(weights, masses / masses.sum())
    assert effective == pytest.approx(1 / (weights @ weights))


def test_effective_size_allows_for_autocorrelation_and_copies(rng):
    chain = autoregression(rng, 20_000, 0.0)
    assert stein_tilt(chain, -chain).effective == pytest.approx(20_000 / 19, rel=0.3)
    copies = rng.permutation(np.repeat(rng.normal(size=(200, 1)), 10, axis=0))
    assert stein_tilt(copies, -copies)[1:] == (pytest.approx(200), False)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (1e9, 1e3), (0, 1e-12)])
def test_biased_draws_are_tilted_to_the_density(origin, unit, rng):
    x = 1 + 1.5 * rng.normal(size=(300, 1))
    weights, effective, tilted = stein_tilt(origin + unit * x, -x / unit)
    assert tilted
    assert weights.sum() == pytest.approx(1)
    assert weights @ np.cos(x[:, 0]) == pytest.approx(MEAN_COSINE, abs=0.003)
    assert 120 < effective < 240  # exact importance weights would leave 188


def test_a_grid_is_not_taken_for_a_slow_chain():
    x = np.linspace(-4, 6, 200)[:, None]
    assert stein_tilt(x, -x).weights @ np.cos(x[:, 0]) == pytest.approx(MEAN_COSINE, abs=0.003)


def test_a_missing_correlation_is_restored(rng):
    x = 0.8 * rng.normal(size=(2000, 2))  # the best mean-field fit, which meets each coordinate's own identities
    weights = stein_tilt(x, -x @ np.linalg.inv([[1, 0.6], [0.6, 1]])).weights
    assert weights @ x.prod(1) == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize("others", [0, 8])
def test_a_thin_curved_ridge_keeps_its_ends(others, rng):
    x = rng.normal(size=(4000, others + 2))
    x[:, -1] = x[:, -2] ** 2 + 0.05 * x[:, -1]
    x *= 1.02
    across = (x[:, -1] - x[:, -2] ** 2) / 0.05**2
    weights = stein_tilt(x, np.c_[-x[:, :-2], 2 * x[:, -2] * across - x[:, -2], -across]).weights
    along, up = np.cov(x[:, -2:].T, aweights=weights).diagonal()
    assert along == pytest.approx(1, abs=0.07)
    assert 1.4 < up < 2.2  # it is 2, but past three deviations no draw is on the ridge


@pytest.mark.parametrize("first", [10.0, 1000.0])
def test_burn_in_goes(first, rng):
    x = autoregression(rng, 2000, first)
    weights, _, tilted = stein_tilt(x, -x)
    assert tilted
    assert not weights[:5].any()
    np.testing.assert_allclose([weights @ x[:, 0], weights @ x[:, 0] ** 2], [0, 1], atol=0.01)


@pytest.mark.parametrize("firsts", [(30.0, -20.0), (0.0, 1000.0, 500.0, -800.0)])
def test_every_chains_burn_in_goes(firsts, rng):
    x = np.vstack([autoregression(rng, 1000, first) for first in firsts])
    weights = stein_tilt(x, -x).weights
    assert not weights[1000:1005].any()
    np.testing.assert_allclose([weights @ x[:, 0], weights @ x[:, 0] ** 2], [0, 1], atol=0.01)


def test_a_far_clump_that_is_no_mode_goes(rng):
    x = rng.normal(size=(1000, 1)) + 10 * (rng.random((1000, 1)) < 0.2)
    assert stein_tilt(x, -x).weights @ (x[:, 0] > 5) < 1e-4


def test_modes_are_mended_within_the_shares_that_the_draws_give(rng):
    points, scores = two_modes(rng, shift=0.5, width=1.3)
    x, weights = points[:, 0], stein_tilt(points, scores).weights
    assert weights @ (x > 0) == pytest.approx(np.mean(x > 0), abs=0.003)
    assert np.average(x[x < 0], weights=weights[x < 0]) == pytest.approx(-5, abs=0.01)


@pytest.mark.parametrize("fault", ["sign", "wider", "distant", "half-normal", "exponential", "uniform"])
def test_scores_that_cannot_describe_the_draws_are_refused(fault, rng):
    x = rng.normal(size=(500, 1))
    points, scores = {
        "sign": (x, x),
        "wider": (x, -0.01 * x),
        "distant": (x, 8 - x),
        "half-normal": (abs(x), -abs(x)),
        "exponential": (rng.exponential(size=x.shape), -np.ones_like(x)),
        "uniform": (rng.random(x.shape), np.zeros_like(x)),
    }[fault]
    with pytest.raises(ValueError, match="negative.*wider.*bounded"):
        stein_tilt(points, scores)


@pytest.mark.parametrize("n", [1, 2, 3, 5, 10, 30])
@pytest.mark.parametrize("dim", [1, 40])
def test_a_handful_of_draws_is_never_refused(n, dim, rng):
    for x in rng.normal(size=(20, n, dim)):
        weights, effective, _ = stein_tilt(x, -x)
        assert weights.sum() == pytest.approx(1)
        assert 1 <= effective <= n + 1e-9


def test_constant_columns_and_weightless_rows_play_no_part(rng):
    x = 1 + 1.5 * rng.normal(size=(300, 1))
    padded = np.c_[np.r_[1e6 + x[:50], x], np.full(350, 0.1)]
    weights = stein_tilt(padded, -padded, np.arange(350) >= 50).weights
    assert not weights[:50].any()
    np.testing.assert_allclose(weights[50:], stein_tilt(x, -x).weights, rtol=1e-6)


def test_many_columns(rng):
    x = 0.3 + 1.2 * rng.normal(size=(10_000, 10))
    np.testing.assert_allclose(stein_tilt(x, -x).weights @ np.cos(x), MEAN_COSINE, atol=0.003)
