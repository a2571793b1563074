import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from herdjax.rules import standard
from herdjax.rules.axes import Axes
from herdjax.rules.energy import energy


@given(st.integers(0, 4), st.integers(0, 4), st.integers(1, 24))
def test_moments_are_as_exact_as_the_size_allows(normal, uniform, n):
    axes = Axes(normal + (not uniform), uniform)
    x, w = standard.standard_rule(axes, n)
    assert x.shape == (n, axes.dim)
    assert w.min() > 0
    assert (np.abs(x) <= axes.bounds).all()
    np.testing.assert_allclose(w @ np.column_stack([np.ones(n), x]), np.eye(axes.dim + 1)[0], atol=1e-13)
    np.testing.assert_allclose(w @ x**2, n > 1, atol=1e-13)
    if n > axes.dim:
        np.testing.assert_allclose(x.T * w @ x, np.eye(axes.dim), atol=1e-13)
    if n >= 2 * axes.dim:
        assert abs(w @ np.sin(x.sum(1) + x[:, 0] ** 3)) < 1e-13


@pytest.mark.parametrize("n", [7, 11, 12, 13])
def test_a_box_that_clipping_cannot_fit_still_gets_its_moments(monkeypatch, n):
    monkeypatch.setattr(standard, "_MOST_CLIPS", 0)
    x, w = standard.standard_rule.__wrapped__(Axes(0, 6), n)
    assert np.abs(x).max() < 3**0.5
    np.testing.assert_allclose(np.vstack([w @ x, x.T * w @ x]), np.eye(7, 6, -1), atol=1e-13)


@pytest.mark.parametrize("axes", [Axes(3, 0), Axes(1, 2)])
@pytest.mark.parametrize(("rows", "mirrored"), [(3, False), (5, False), (5, True)])
def test_the_gradient_of_the_energy_matches_finite_differences(axes, rows, mirrored):
    def both(flat):
        y, w = flat[rows:].reshape(rows, 3), special.softmax(flat[:rows])
        x, pull_back = standard._whitened(y, w, mirrored)
        value, by_x, by_w = energy(axes, x / 2, w, mirrored)
        by_y, more = pull_back(by_x / 2)
        return value, np.append(w * (by_w + more - w @ (by_w + more)), by_y)

    flat = np.random.default_rng(0).normal(size=4 * rows) / 2
    np.testing.assert_allclose(both(flat)[1], optimize.approx_fprime(flat, lambda f: both(f)[0], 1e-7), atol=2e-6)


@pytest.mark.parametrize(("dim", "n"), [(4, 32), (3, 8192)], ids=["moved", "calibrated"])
def test_ridge_functions_have_a_third_of_the_error_of_whitened_sobol_points(dim, n):
    directions = stats.uniform_direction(dim).rvs(64, random_state=0).T

    def error(x, w):
        return np.mean((w @ np.cos(x @ directions) - np.exp(-0.5)) ** 2)

    peers = []
    for seed in range(4):
        half = special.ndtri(stats.qmc.Sobol(dim, rng=seed).random(n // 2) + 2.0**-31)
        peers.append(
            error(half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T, np.full(n // 2, 2 / n))
        )
    assert error(*standard.standard_rule(Axes(dim, 0), n)) < np.mean(peers) / 9
