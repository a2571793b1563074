import jax
import numpy as np
import pytest
from scipy import optimize, special

from herdjax.numerics.calibration import calibrate

DISTANCES = {"chi2": lambda w, d: np.sum((w - d) ** 2 / d) / 2, "entropy": lambda w, d: special.rel_entr(w, d).sum()}


def rows(count=25):
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.full(count, 5.0)), rng.normal(size=(count, 3)) + 2, np.array([2.3, 1.8, 2.1])


@pytest.mark.parametrize("distance", DISTANCES)
def test_the_weights_are_those_of_a_general_optimiser(distance):
    (given, values, means), ridge = rows(), np.array([0.01, 0.3, 2.0])
    best = optimize.minimize(
        lambda w: DISTANCES[distance](w, given) + np.sum((w @ values - means) ** 2 / ridge) / 2,
        given,
        bounds=[(1e-9, 1)] * len(given),
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-14,
    )
    np.testing.assert_allclose(calibrate(7 * given, values, means, ridge, distance), best.x, atol=1e-6)


@pytest.mark.parametrize("distance", DISTANCES)
def test_a_small_ridge_meets_the_means_of_many_rows_with_repeated_and_constant_columns(distance):
    given, values, means = rows(100_000)
    values, means = np.column_stack([values, values[:, 0], np.ones(len(values))]), np.r_[means, means[0], 1]
    weights = calibrate(given, values, means, 1e-10, distance)
    np.testing.assert_allclose(weights @ values, means, atol=1e-7)


def test_tilting_a_normal_shifts_it():
    x = np.linspace(-12, 12, 2001)
    weights = calibrate(np.exp(-(x**2) / 2), x[:, None], 4.0, 1e-12, "entropy")
    np.testing.assert_allclose(weights, special.softmax(-((x - 4) ** 2) / 2), atol=1e-9)


def test_a_mean_out_of_reach_gives_the_weight_to_the_nearest_row():
    weights = calibrate(np.ones(5), np.arange(5.0)[:, None], 10.0, 1e-3, "entropy")
    np.testing.assert_allclose(weights, [0, 0, 0, 0, 1], atol=1e-9)


def test_several_ridges_at_once_and_jax_give_the_same_weights(wide):
    (given, values, means), ridges = rows(), np.array([[1e-6], [1.0]])
    compiled = jax.jit(calibrate, static_argnames="distance")
    singly = [compiled(given, values, means, ridge, distance="chi2") for ridge in ridges[:, 0]]
    np.testing.assert_allclose(calibrate(given, values, means, ridges, "chi2"), singly, atol=1e-13)
