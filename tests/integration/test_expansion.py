"""Sums of kernels: their grids, their paths and their variances, against brute force."""

import itertools

import numpy as np
import pytest
from numpy.polynomial import legendre
from scipy import stats

import herdjax as hj
from herdjax.integration.models.anova import variances
from herdjax.integration.models.expansion import interpolant, posterior_errors
from herdjax.integration.models.fits import Fits, standardised
from herdjax.integration.models.model import Model
from herdjax.integration.spaces import space_for
from herdjax.measures import as_measure

pytestmark = pytest.mark.usefixtures("wide")

POINTS = np.random.default_rng(0).uniform(size=(512, 3))
VALUES = standardised(np.sin(4 * POINTS[:40].prod(1) + POINTS[:40, 0])[:, None]).values
MODEL_SEQUENCES = space_for(hj.Uniform([0, 0, 0], 1)).model_sequences


@pytest.fixture(params=[0, 1], ids=["RBF", "polynomials"])
def model(request, wide):
    return Model(MODEL_SEQUENCES[request.param][0], POINTS[:40], VALUES, 0, None)


def test_a_grid_holds_the_predictions_at_mixed_rows(model):
    grids = interpolant(model, [0]).on_grids(POINTS, np.array([1]), np.array([2, 0]), 16).reshape(32, 16, 16)
    mixed = np.where([False, True, False], POINTS[48:64, None], POINTS[None, 48:64]).reshape(-1, 3)
    np.testing.assert_allclose(grids[3].ravel(), model.predict(mixed, [0])[0][0], atol=1e-8, equal_nan=False)


def test_the_variances_are_those_of_a_product_rule(model):
    nodes, masses = legendre.leggauss(16)
    nodes, masses = (nodes + 1) / 2, masses / 2
    table = model.predict(np.array(list(itertools.product(nodes, repeat=3))), [0])[0][0].reshape(16, 16, 16)
    table -= table @ masses @ masses @ masses
    whole, pair = table**2 @ masses @ masses @ masses, (table @ masses) ** 2 @ masses @ masses
    last = (masses @ (masses @ table)) ** 2 @ masses
    found = variances(interpolant(model, [0]), *(np.tile(each, (3, 1)).T for each in (nodes, masses)), [[0, 1], [2]])
    np.testing.assert_allclose(found.whole, whole, rtol=1e-7)
    np.testing.assert_allclose(found.first[:, 0], [pair, last], rtol=1e-7)
    np.testing.assert_allclose(found.total[:, 0], [whole - last, whole - pair], rtol=1e-7)


def test_the_polynomials_that_a_switch_lacks_add_no_variance():
    (candidate,) = space_for(as_measure([stats.bernoulli(0.2), stats.uniform(), stats.uniform()])).model_sequences[1]
    points = np.column_stack([POINTS[:40, 0] < 0.5, POINTS[:40, 1:]])
    values = standardised(points[:, :1] + (points[:, 1:2] - 0.5) ** 2)
    found = variances(interpolant(Model(candidate, points, values.values, 0, None), [0]), None, None, [[0], [1, 2]])
    np.testing.assert_allclose(found.total[:, 0] * values.scale**2, [0.16, 1 / 180], rtol=1e-4)


def test_paths_vanish_at_the_runs_and_have_the_posteriors_covariance(model):
    errors = posterior_errors(model, POINTS[256:], POINTS[40:256])
    sites, draws = model.candidate.sites(POINTS[40:104]), errors(POINTS[40:104])
    covariance = model.conditioned.covariance(model.cross(POINTS[40:104]), model.kernel_matrix(sites, sites))
    assert np.abs(errors(POINTS[:40])).max() < 1e-3 * draws.std()
    assert np.linalg.norm(draws.T @ draws / len(draws) - covariance) < 0.4 * np.linalg.norm(covariance)


def test_a_like_problem_fits_no_polynomials_until_they_are_asked_for():
    values = standardised(np.exp(POINTS[:40].sum(1, keepdims=True))).values
    plain = Fits(MODEL_SEQUENCES, POINTS[:40], values, None)
    like = Fits(MODEL_SEQUENCES, POINTS[:40], VALUES, None, like=plain)
    assert like.first
    assert "models" not in vars(plain)
    assert len(like.models) > len(like.first)
