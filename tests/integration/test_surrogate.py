"""The model's likelihood, slopes and leave-one-out errors against dense NumPy."""

import jax
import numpy as np
import pytest

import herdjax as hj
from herdjax.integration.posterior import opinion_of
from herdjax.integration.spaces import space_for
from herdjax.integration.surrogate import Surrogate

SQUARE = hj.Uniform([0, 0], 1)
POINTS = np.random.default_rng(0).uniform(size=(20, 2))
VALUES = np.abs(POINTS - 0.4).sum(1) + 0.03 * np.random.default_rng(1).normal(size=20)
VALUES = (VALUES - VALUES.mean()) / VALUES.std()


@pytest.fixture(params=[None, "fit", np.array([0.02])], ids=["exact", "fitted noise", "known noise"])
def surrogate(request):
    with jax.enable_x64(True):
        yield Surrogate(space_for(SQUARE), POINTS, VALUES[:, None], request.param)


def covariance(surrogate, logs):
    lengthscales, noise = surrogate.unpack(logs)
    z = 3**0.5 * np.abs(POINTS[:, None] - POINTS) / lengthscales
    return ((1 + z) * np.exp(-z)).prod(2) + noise * np.eye(20)


def dense_loss(surrogate, logs):
    """Minus the log density of the differences between values, which do not see the constant mean."""
    contrasts = np.diff(np.eye(20), axis=0)
    matrix, differences = contrasts @ covariance(surrogate, logs) @ contrasts.T, contrasts @ VALUES
    squares = differences @ np.linalg.solve(matrix, differences)
    amplitude = squares / 19 if surrogate.known_noise is None else 0.02 / np.exp(logs[-1])
    centre, precision = surrogate._prior(0)
    return (
        np.linalg.slogdet(amplitude * matrix)[1] + squares / amplitude + (logs - centre) @ precision @ (logs - centre)
    ) / 2


def test_the_fit_ends_at_the_mode_and_has_the_right_gradient(surrogate):
    model = surrogate.models[1]
    steps = np.eye(len(model.logs))
    away = model.logs - 0.4
    slopes = [(dense_loss(surrogate, away + h) - dense_loss(surrogate, away - h)) / 2e-4 for h in 1e-4 * steps]
    np.testing.assert_allclose(
        surrogate._trial(model.family, 0, away, *surrogate._prior(0)).gradient, slopes, atol=1e-4
    )
    assert dense_loss(surrogate, model.logs) < min(dense_loss(surrogate, model.logs + h) for h in [*steps, *-steps])


def test_misses_are_those_of_refitting_without_each_point(surrogate):
    model = surrogate.models[1]
    matrix = covariance(surrogate, model.logs)
    for left_out in (0, 7, 19):
        rest = np.arange(20) != left_out
        bordered = np.block([[matrix[rest][:, rest], np.ones((19, 1))], [np.ones((1, 19)), 0]])
        weights = np.linalg.solve(bordered, np.append(matrix[left_out, rest], 1))[:19]
        assert model.misses[left_out, 0] == pytest.approx(VALUES[left_out] - weights @ VALUES[rest], abs=1e-6)


def test_padding_has_no_weight(surrogate):
    model = surrogate.models[1]
    nodes, masses = np.polynomial.legendre.leggauss(400)
    z = 3**0.5 * np.abs(POINTS[..., None] - (nodes + 1) / 2) / np.exp(model.logs[:2, None])
    means = (((1 + z) * np.exp(-z)) @ masses / 2).prod(1)
    bordered = np.block([[covariance(surrogate, model.logs), np.ones((20, 1))], [np.ones((1, 20)), 0]])
    expected = np.linalg.solve(bordered, np.append(means, 1))[:20] @ VALUES
    assert opinion_of(surrogate, model).mean[0] == pytest.approx(expected, abs=1e-6)
