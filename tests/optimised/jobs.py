"""What an optimiser could break: cancelling sums, pairs of casts, and products with zero or NaN."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import herdjax as hj


def test_the_compiler_has_its_defaults():
    assert "XLA_FLAGS" not in os.environ


def test_a_variance_near_the_rounding_floor():
    estimate = hj.bq(hj.RBF(), hj.Gaussian(), np.linspace(-4, 4, 20), np.zeros(20), weighting="free")
    assert float(estimate.std) ** 2 == pytest.approx(5.7464e-13, abs=3e-15)


def test_sbq_under_jit_and_grad_rounds_into_the_support_and_gives_nan_for_bad_input():
    @jax.jit
    def solve(lengthscale):
        def mean(high):  # the lower bound is no float32, and a long kernel drives a point on to it
            rule = hj.sbq(hj.RBF(lengthscale), hj.Uniform(0.7, high), 8)
            return rule.integrate(lambda x: jnp.exp(x[0])), rule.points

        return jax.value_and_grad(mean, has_aux=True)(1.5)

    (mean, points), slope = solve(2.0)
    truth = (np.exp(1.5) - np.exp(0.7)) / 0.8
    np.testing.assert_allclose([mean, slope], [truth, (np.exp(1.5) - truth) / 0.8], rtol=1e-4)
    assert 0.7 <= float(points.min()) < 0.7 + 1e-7
    assert np.isnan(solve(-2.0)[0][0])


def test_wild_rows_leave_the_gradient_in_the_rows_as_it_is():
    rows, target = np.split(np.random.default_rng(0).normal(size=(50, 3)), [30])
    rows[[0, 7, 15, 29]] = [[-3e19], [1e20], [2e20], [3e20]]

    def pulls(others):
        differences = (others[None] - rows[:, None]) / 1.3
        return np.einsum("ij,ijk->ik", np.exp(-(differences**2).sum(-1) / 2), differences) / 1.3 / len(others)

    value, found = jax.value_and_grad(lambda rows: hj.mmd(hj.RBF(1.3), hj.Empirical(target), rows))(rows)
    np.testing.assert_allclose(value * found, (pulls(rows) - pulls(target)) / 30, atol=1e-6)


def test_compress_keeps_the_moments():
    rows = np.random.default_rng(0).gamma(2.0, size=(3000, 3)) + 1e9
    summary, values = hj.compress(rows, 32), np.hstack([rows - 1e9, (rows - 1e9) ** 2])
    errors = summary.weights @ values[summary.indices] - values.mean(0)
    assert (np.abs(errors) < 0.1 * values.std(0) / 32**0.5).all()


def test_integrate_and_its_surrogate():
    estimate = hj.integrate(lambda x: np.exp(x[0]) * np.cos(2 * x[1]), [stats.uniform()] * 2, 32)
    assert abs(estimate.mean - (np.e - 1) * np.sin(2) / 2) < 3 * estimate.std < 1e-3
    prediction = estimate.integrator.surrogate().predict([0.5, 0.5])
    assert abs(prediction.mean - np.exp(0.5) * np.cos(1)) < 3 * prediction.std < 1e-2


def test_evidence():
    result = hj.evidence(lambda x: stats.norm.logpdf(x, 0.5, 0.2).sum(), [stats.norm()] * 2, 100)
    assert result.converged
    assert result.log_evidence.mean == pytest.approx(2 * stats.norm.logpdf(0.5, 0, np.hypot(1, 0.2)), abs=0.02)
