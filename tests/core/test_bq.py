"""`bq`'s error bars, the kernel that it fits, and its control variates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from scipy import signal, special, stats

import herdjax as hj
from herdjax.gp.residuals import leave_one_out_shifts
from herdjax.numerics.cholesky import inverse_factor
from herdjax.numerics.jackknife import jackknife_variance

PLANE = hj.Gaussian(np.zeros(2), 1.0)
POINTS = np.random.default_rng(0).normal(size=(64, 2))
NODES, MASSES = np.polynomial.hermite_e.hermegauss(150)
MASSES /= MASSES.sum()


def coverage(estimate, truth):
    low, high = estimate.interval()
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("weighting", ["free", "sum_to_one", "simplex", "equal"])
def test_shifts_are_those_of_solving_again_without_each_point_and_its_copies(weighting):
    groups, noise = np.r_[:11, 2, 2], 1e-3
    x = 0.7 * POINTS[groups]
    gram, means = references.rbf(x, x) + noise * np.eye(13), references.normal_means(x)
    values = np.c_[np.cos(x[:, 0]), x[:, 1] > 0] + 0.03 * POINTS[-13:]
    with jax.enable_x64(True):
        weights = np.asarray(hj.bq_weights(hj.RBF(), PLANE, x, weighting=weighting, noise=noise))
        shifts = jax.jit(leave_one_out_shifts, static_argnums=4)(
            references.rbf(x, x), noise, weights, values, weighting
        )
    assert weighting != "simplex" or (weights == 0).any()
    expected = np.zeros((13, 2))
    for group in range(11):
        kept = (groups != group) & (weights != 0)
        again = references.best_weights(gram[kept][:, kept], means[kept], weighting.replace("simplex", "sum_to_one"))
        expected[group] = weights @ values - again @ values[kept]
    np.testing.assert_allclose(shifts, expected, atol=1e-8)


def test_the_jackknife_has_students_factor_and_the_bias():
    shifts = np.c_[np.resize([1.0, -1.0], 16), np.ones(16), np.r_[1, -1, np.zeros(14)], np.zeros(16)]
    factors = stats.t.ppf(0.975, [15, 15, 4, 1]) / stats.norm.ppf(0.975)
    np.testing.assert_allclose(np.sqrt(jax.jit(jackknife_variance)(shifts)), factors * np.sqrt([16, 272, 2, 0]), 0.02)


def test_a_large_factor_is_inverted_in_blocks():
    matrix = 1 + np.eye(515)
    with jax.enable_x64(True):
        inverse = jax.jit(inverse_factor)(matrix)[0]
    np.testing.assert_allclose(inverse, np.linalg.inv(np.linalg.cholesky(matrix)).T, atol=1e-12)


def test_each_output_has_its_own_residual_and_known_noise_counts_once():
    noisy = np.random.default_rng(1).normal(size=(64, 200))
    estimate = hj.bq(hj.RBF(3.0, 1e-6), PLANE, POINTS, {"flat": np.ones(64), "noisy": (noisy, 1e3 * noisy)}, noise=1.0)
    model, residual = estimate.errors["model"], estimate.errors["residual"]
    assert model["flat"] == pytest.approx(1 / 8, rel=1e-3)
    assert residual["flat"] == 0
    np.testing.assert_allclose(np.median(estimate.std["noisy"], axis=1), [1 / 8, 1e3 / 8], rtol=0.06)


def test_intervals_hold_under_jit_after_fit():
    normal, rng = hj.Gaussian(np.zeros(8), 1.0), np.random.default_rng(0)
    points, directions, shifts = (
        hj.cubature(normal, 64).points,
        rng.normal(size=(40, 8)),
        0.7 * rng.normal(size=(40, 1)),
    )
    values = np.logaddexp(0, 2 * (directions / np.linalg.norm(directions, axis=1)[:, None] @ points.T + shifts))
    found = jax.lax.map(lambda y: hj.bq(hj.fit(hj.RBF(), points, y), normal, points, y), values)
    truth = np.logaddexp(0, 2 * (NODES + shifts)) @ MASSES
    assert coverage(found, truth) >= 0.9 > coverage(hj.Estimate(found.mean, found.errors["model"]), truth)


def test_intervals_hold_over_a_thousand_measures_that_share_the_runs():
    def f(t):
        return {"smooth": np.logaddexp(0, 2 * t), "kink": np.abs(t - 0.3)}

    shifts = np.linspace(-1, 1, 1000)
    found = jax.vmap(
        lambda m: hj.bq(None, hj.Gaussian(m * jnp.array([0.6, 0.8]), 0.5), POINTS, f(POINTS @ [0.6, 0.8]))
    )(shifts)
    for name, values in f(shifts[:, None] + 0.5**0.5 * stats.norm.ppf(np.arange(0.5, 4000) / 4000)).items():
        assert coverage(hj.Estimate(found.mean[name], found.std[name]), values.mean(1)) >= 0.9
        assert np.median(found.std[name] / values.std(1)) < 0.5 / 8


def fitted(values, points=POINTS, noise=0.0):
    """Calls of one shape share a program."""
    return hj.bq(None, PLANE, points, np.broadcast_to(values.T, (3, 64)).T, noise=noise)


def test_a_fitted_kernel_follows_the_scale_of_each_column():
    y = np.cos(POINTS[:, 0])
    found = fitted(np.c_[1e-20 * y, 1e20 * y, np.full(64, 3.0)])
    np.testing.assert_allclose(found.mean, [1e-20 * np.exp(-0.5), 1e20 * np.exp(-0.5), 3], rtol=1e-3)
    for part in found.errors.values():
        np.testing.assert_allclose(float(part[0]), 1e-40 * float(part[1]), rtol=1e-3)
    np.testing.assert_array_equal(np.isinf(found.std), [False, False, True])


def test_an_event_that_no_point_hit_is_not_ruled_out():
    missed = fitted(POINTS[:, 0] > 4)
    np.testing.assert_array_equal([missed.mean, missed.std], [[0] * 3, [np.inf] * 3])
    assert 0.1 / 8 <= fitted(np.zeros(64), noise=0.01).std[0] < 0.1


def test_a_fitted_kernel_beats_monte_carlo_on_kinks_steps_and_noise():
    t, errors = POINTS[:, 0], 0.1 * np.random.default_rng(2).normal(size=64)
    for values, truth, noise, gain in [
        (np.abs(t), (2 / np.pi) ** 0.5, 0.0, 8),
        (1.0 * (POINTS.sum(1) > 0), 0.5, 0.0, 1.5),
        (t**2 + errors, 1, 0.01, 4),
        (t**2 + errors, 1, 0.0, 4),
    ]:
        found = fitted(values, noise=noise)
        assert coverage(found, truth) == 1
        assert found.std[0] < values.std() / 8 / gain


@pytest.mark.slow
def test_points_that_the_fit_never_saw_do_not_make_an_event_wild():
    for seed in range(5, 9):
        x = np.random.default_rng(seed).normal(size=(600, 2))
        event = hj.bq(None, PLANE, x, 1.0 * (x[:, 0] > stats.norm.isf(0.03)))
        assert abs(event.mean - 0.03) < 2 * event.std < 0.03  # the plain mean has a standard error of 0.007
    assert hj.bq(None, PLANE, x, np.cos(x.sum(1))).mean == pytest.approx(np.exp(-1), abs=2e-4)
    # Equal weights have a small jackknife error here too, but give 0.69.
    assert hj.bq(None, PLANE, x + 1, 1.0 * (x[:, 0] + 1 > 0.5)).mean == pytest.approx(stats.norm.sf(0.5), abs=0.03)


@pytest.mark.slow
def test_a_chosen_ridge_is_held_fixed_under_grad():
    x = np.random.default_rng(7).normal(size=(300, 2))
    values = np.float32(x[:, 0] > 1.5)
    mean, slopes = jax.value_and_grad(lambda y: hj.bq(None, PLANE, x, y, weighting="simplex").mean)(values)
    np.testing.assert_allclose([slopes.sum(), slopes @ values], [1, mean], rtol=1e-3)


def test_copies_of_points_do_not_shrink_the_error_bar():
    points = POINTS[np.arange(64) % 16]
    found = fitted(np.abs(points[:, 0]), points)
    assert coverage(found, (2 / np.pi) ** 0.5) == 1
    assert found.errors["residual"][0] > 1e-3
    points = POINTS[np.arange(64) % 3]
    assert np.isinf(fitted(points[:, 0], points).std).all()


def test_a_fitted_kernel_is_held_fixed_under_grad():
    def estimate(mean, values):
        found = hj.bq(None, hj.Gaussian(mean, 0.5), POINTS, values)
        return jnp.stack([found.mean, found.std])

    values = np.sin(POINTS[:, 0]).astype("float32")
    by_mean, by_values = jax.jit(jax.jacrev(estimate, (0, 1)))(jnp.array([0.3, 0.0]), values)
    np.testing.assert_allclose(by_mean[0], [np.cos(0.3) * np.exp(-0.25), 0], atol=1e-3)
    # The mean is then linear in the values, with the weights as its slopes.
    np.testing.assert_allclose([by_values[0].sum(), by_values[0] @ values], [1, np.sin(0.3) * np.exp(-0.25)], 1e-3)
    assert np.isfinite(by_mean).all() & np.isfinite(by_values).all()


def chain(seed, n=240):
    """Sticky draws of a normal, a logistic and a constant, with their scores."""
    rng = np.random.default_rng(seed)
    z = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(n + 30, 2)), axis=0)[30:][np.sort(rng.integers(n, size=n))]
    x = np.c_[100 + 0.01 * z[:, 0], special.logit(special.ndtr(z[:, 1])), np.ones(n)]
    return x, np.c_[-100 * z[:, 0], -np.tanh(x[:, 1] / 2), np.ones(n)]


def outputs(x):
    return {"smooth": np.c_[(100 * (x[:, 0] - 100)) ** 2, special.expit(x[:, 1])], "event": np.c_[x[:, :2] > [100, 0]]}


TRUTH = {"smooth": np.array([1, 0.5]), "event": np.array([0.5, 0.5])}


@pytest.mark.slow
def test_control_variates_sharpen_a_sticky_chain_and_their_intervals_hold():
    errors, plain, stds = [], [], []
    for x, scores in map(chain, range(8)):
        found = hj.bq(None, hj.Scored(x, scores), x, values := outputs(x))
        errors.append([found.mean[name] - TRUTH[name] for name in TRUTH])
        plain.append([values[name].mean(0) - TRUTH[name] for name in TRUTH])
        stds.append([found.std[name] for name in TRUTH])
    assert (np.linalg.norm(errors, axis=0) * [[10], [1]] < np.linalg.norm(plain, axis=0)).all()
    assert np.mean(np.abs(errors) <= 1.96 * np.array(stds)) >= 0.9


def test_values_that_the_scores_cannot_explain_get_the_error_bar_of_a_chain():
    x, scores = chain(0)
    series = signal.lfilter([0.6], [1, -0.8], np.random.default_rng(1).normal(size=(20, 270, 2)), axis=1)[:, 30:]
    stds = [hj.bq(None, hj.Scored(x, scores), x, each).std for each in series[:4]]
    assert np.median(stds) == pytest.approx(3 / 240**0.5, rel=0.35)  # the autocorrelation time is 9


@pytest.mark.slow
def test_control_variates_do_not_lose_to_the_plain_mean_on_separate_modes():
    errors, mode = [], 3
    for rng in map(np.random.default_rng, range(3, 9)):
        x = rng.normal(size=1000) + mode * np.where(rng.random(1000) < 0.3, 1, -1)
        found = hj.bq(None, hj.Scored(x, mode * np.tanh(mode * x + np.log(3 / 7) / 2) - x), x, x)
        errors.append(np.array([found.mean, x.mean()]) + 0.4 * mode)
        assert found.std < 2.5 * x.std() / 1000**0.5
    ours, plain = np.linalg.norm(errors, axis=0)
    assert ours < 1.3 * plain


def test_scored_says_how_to_pass_a_samplers_draws():
    chains = POINTS.reshape(4, 16, 2)
    with pytest.raises(ValueError, match=r"end to end: points.reshape\(-1, 2\)"):
        hj.Scored(chains, -chains)
    with pytest.raises(TypeError, match=r"scores must be one array .* not a dict"):
        hj.Scored(POINTS, {"a": -POINTS[:, 0], "b": -POINTS[:, 1]})


def test_wrong_scores_are_refused_or_else_widen_the_error_bar():
    x = np.random.default_rng(0).normal(size=(200, 1))
    with pytest.raises(ValueError, match="wrong sign"):
        hj.bq(None, hj.Scored(x, x), x, x**2)
    traced = jax.jit(lambda scores, points: hj.bq(None, hj.Scored(x, scores), points, x[:, 0] ** 2))
    right, wrong = traced(-x, x), traced(-x / 4, x)
    assert (right.mean, right.errors["mismatch"]) == (pytest.approx(1, abs=1e-4), 0)
    assert wrong.mean == pytest.approx(4, abs=0.01)
    assert coverage(wrong, 1) == 1
    assert np.isnan(traced(-x, x[::-1]).mean)


def test_many_draws_need_a_fitted_kernel_and_little_memory():
    def estimate(kernel, x):
        return hj.bq(kernel, hj.Scored(x, -x), x, x)

    draws = jax.ShapeDtypeStruct((100_000, 10), "float32")
    previous = hj.set_memory_limit(2**28)
    try:
        assert jax.eval_shape(estimate, None, draws).std.shape == (10,)
        with pytest.raises(ValueError, match="Pass None for the kernel"):
            jax.eval_shape(estimate, hj.RBF(), draws)
    finally:
        hj.set_memory_limit(previous)


@pytest.mark.slow
def test_more_draws_than_landmarks_with_heavy_tails_on_several_devices():
    x = stats.t.ppf(np.random.default_rng(0).permutation(np.arange(0.5, 2000)) / 2000, 8)
    measure = hj.Scored(x, -9 * x / (8 + x**2)).shard(jax.make_mesh((jax.device_count(),), ("rows",)))
    found = hj.bq(None, measure, x, x**2)
    assert abs(found.mean - 4 / 3) < 2 * found.std < 0.02  # the plain mean has a standard error of 0.056


def test_mmd_takes_an_array_as_a_sample():
    assert hj.mmd(hj.RBF(), POINTS[:9], POINTS[9:]) == hj.mmd(hj.RBF(), hj.Empirical(POINTS[:9]), POINTS[9:])
