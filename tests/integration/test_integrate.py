"""Accuracy and error bars. Most cases share the unit square, so that they share its compiled programs."""

import jax
import numpy as np
import pytest
from scipy import stats

import herdjax as hj
from benchmarks.integrate.integrands import genz, simulator

SQUARE = [stats.uniform(), stats.uniform()]
SMOOTH_MEAN = (np.e - 1) * np.sin(2) / 2


def smooth(x):
    return np.exp(x[0]) * np.cos(2 * x[1])


def errors_and_stds(problems, n):
    estimates = [hj.integrate(p.f, p.inputs, n, key=jax.random.key(seed)) for seed, p in enumerate(problems)]
    return np.array([(e.mean - p.mean, e.std) for e, p in zip(estimates, problems, strict=True)]).T


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def test_borehole_is_accurate_and_its_interval_honest():
    errors, stds = errors_and_stds([simulator("borehole")] * 12, 64)
    assert rms(errors) < 0.01
    assert np.mean(np.abs(errors) < 1.96 * stds) >= 0.8
    assert np.median(stds) < 5 * rms(errors)


@pytest.mark.parametrize("family", ["kinked", "discontinuous"])
@pytest.mark.slow
def test_rough_integrands_are_no_worse_than_sobol(family):
    problems = [genz(family, 2, seed) for seed in range(12)]
    errors, stds = errors_and_stds(problems, 64)
    sobol = [p.f(stats.qmc.Sobol(2, rng=seed).random(64).T).mean() - p.mean for seed, p in enumerate(problems)]
    assert rms(errors) < 1.5 * rms(sobol)
    assert np.mean(np.abs(errors) < 1.96 * stds) >= 0.8
    assert rms(stds) < 5 * rms(sobol)


@pytest.mark.parametrize("n", [1, 3, 5, 37])
def test_f_is_called_n_times_with_float64_points_inside_the_support(n):
    seen = []
    estimate = hj.integrate(lambda x: seen.append(x) or smooth(x), SQUARE, n)
    assert len(seen) == len(np.unique(seen, axis=0)) == n
    assert all(type(x) is np.ndarray and x.dtype == np.float64 and (x > 0).all() and (x < 1).all() for x in seen)
    assert type(estimate.mean) is type(estimate.std) is np.float64
    if n < 4:
        assert (estimate.mean, estimate.std) == (pytest.approx(np.mean(list(map(smooth, seen)))), np.inf)
    else:
        assert abs(estimate.mean - SMOOTH_MEAN) < 3 * estimate.std < 10 / n**1.5


def test_the_callers_x64_setting_reaches_f_and_changes_no_result():
    results = []
    for x64 in (False, True):
        with jax.enable_x64(x64):
            results.append(hj.integrate(lambda x: [smooth(x), jax.enable_x64.value], SQUARE, 16).mean)
    assert results[0][0] == results[1][0]
    assert [result[1] for result in results] == [0, 1]


def test_the_key_sets_the_design():
    means = [hj.integrate(smooth, SQUARE, 8, key=key).mean for key in (None, None, jax.random.key(1))]
    assert means[0] == means[1] != means[2]


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-12), (0, 1e12), (1e8, 1), (0, 1e-200), (0, 1e200)])
def test_values_of_any_size(offset, scale):
    estimate = hj.integrate(lambda x: offset + scale * smooth(x), SQUARE, 32)
    assert abs(estimate.mean - offset - scale * SMOOTH_MEAN) < 3 * estimate.std < 1e-3 * scale


def test_inputs_of_any_size_and_name():
    inputs = {"time": stats.uniform(1e9, 1), "width": stats.uniform(0, 1e-6)}
    estimate = hj.integrate(lambda x: smooth([x["time"] - 1e9, x["width"] * 1e6]), inputs, 32)
    assert abs(estimate.mean - SMOOTH_MEAN) < 3 * estimate.std < 1e-3


def test_f_may_overwrite_its_point():
    def vandal(x):
        value, x[:] = smooth(x), 0
        return value

    assert hj.integrate(vandal, SQUARE, 16).mean == hj.integrate(smooth, SQUARE, 16).mean


def test_each_output_of_a_pytree_has_its_own_std():
    def f(x):
        return {"smooth": 1e-12 * smooth(x), "jump": x[0] + x[1] > 1.2, "rest": (np.array([[0.1, 1e12 * x[0]]]), None)}

    estimate = hj.integrate(f, SQUARE, 64)
    mean, std = estimate.mean, estimate.std
    assert abs(mean["smooth"] - 1e-12 * SMOOTH_MEAN) < 3 * std["smooth"] < 1e-16
    assert abs(mean["jump"] - 0.32) < 3 * std["jump"] < 0.15
    assert mean["rest"][0][0, 0] == 0.1
    assert abs(mean["rest"][0][0, 1] - 5e11) < 3 * std["rest"][0][0, 1] < 1e8


def test_many_outputs_borrow_the_models_of_a_few():
    rates = np.linspace(0.5, 3, 200)
    estimate = hj.integrate(lambda x: np.exp(rates * x[0]) + x[1], SQUARE, 32)
    errors = np.abs(estimate.mean - np.expm1(rates) / rates - 0.5)
    assert np.mean(errors < 1.96 * estimate.std) > 0.8
    assert estimate.std.max() < 1e-2


def test_a_constant():
    assert hj.integrate(lambda x: 0.1, SQUARE, 20).mean == 0.1
    assert hj.integrate(lambda x: 0.1, SQUARE, 16, noise=4.0).std == pytest.approx(0.5)


@pytest.mark.parametrize("noise", [0.05**2, "fit"])
def test_noise_gives_the_standard_error_of_a_mean(noise):
    rng = np.random.default_rng(0)
    estimates = [
        hj.integrate(lambda x: smooth(x) + rng.normal(0, 0.05), SQUARE, 64, noise=noise, key=jax.random.key(seed))
        for seed in range(8)
    ]
    assert rms([estimate.mean - SMOOTH_MEAN for estimate in estimates]) < 2 * 0.05 / 8
    assert 0.8 < np.median([estimate.std for estimate in estimates]) / (0.05 / 8) < 2


def test_progress_bar(capsys):
    hj.integrate(smooth, SQUARE, 8)
    assert not capsys.readouterr().err
    estimate = hj.integrate(smooth, SQUARE, 16, progress=True)
    shown = capsys.readouterr().err
    assert "16/16" in shown
    assert f"{estimate.mean:.6g} ±" in shown


def never(x):
    raise AssertionError("f must not be called")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"n": 0}, ValueError, "at least 1"),
        ({"n": 2.5}, TypeError, "integer"),
        ({"n": 10**6}, ValueError, "memory limit"),
        ({"f": SQUARE}, TypeError, "function of one point"),
        ({"key": 0.5}, TypeError, "random key"),
        ({"noise": -1.0}, ValueError, "not negative"),
        ({"noise": "learn"}, ValueError, "'fit'"),
        ({"measure": []}, ValueError, "empty"),
        ({"measure": np.zeros((5, 2))}, TypeError, "Empirical"),
        ({"measure": {"a": "steel"}}, TypeError, r"measure\['a'\]"),
        ({"measure": [stats.gamma]}, TypeError, "parameters"),
        ({"measure": [stats.norm([0, 1])]}, ValueError, "array parameters"),
        ({"measure": [stats.norm(0, -1)]}, ValueError, "invalid parameters"),
        ({"measure": [stats.multivariate_t([0, 0])]}, TypeError, "multivariate_t"),
    ],
)
def test_bad_input_is_refused_before_any_evaluation(changes, error, message):
    with pytest.raises(error, match=message):
        hj.integrate(**{"f": never, "measure": SQUARE, "n": 8} | changes)


def test_tracing_is_refused():
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.grad(lambda mean: hj.integrate(never, hj.Gaussian(mean, 1.0), 8).mean)(0.0)
