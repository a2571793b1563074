import jax
import numpy as np
import pytest
from scipy import linalg

from herdjax.numerics.whitening import PrincipalAxes, correlations


def roots(covariance):
    matrix, units = correlations(covariance)
    axes = PrincipalAxes.of(matrix)
    return axes.root(), axes.inverse_root(), units


@pytest.fixture(params=["NumPy", "JAX"])
def roots_of(request):
    with jax.enable_x64(True):
        yield roots if request.param == "NumPy" else lambda covariance: jax.device_get(jax.jit(roots)(covariance))


def test_the_root_is_scipys_whatever_the_units(roots_of):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 4)) @ rng.normal(size=(4, 4)) * [1e-9, 1, 1e3, 1e9]
    root, inverse, units = roots_of(np.cov(x.T))
    np.testing.assert_allclose(root, linalg.sqrtm(np.corrcoef(x.T)), atol=1e-10)
    np.testing.assert_allclose(np.cov((x / units @ inverse).T), np.eye(4), atol=1e-10)


def test_a_singular_covariance_gets_the_pseudo_inverse(roots_of):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(50, 2)) @ rng.normal(size=(2, 4)), np.zeros(50)])
    root, inverse, units = roots_of(np.cov(x.T))
    np.testing.assert_allclose((root * units).T @ (root * units), np.cov(x.T), atol=1e-12)
    np.testing.assert_allclose(inverse, linalg.pinv(root, rtol=1e-9), atol=1e-10)
    assert np.linalg.matrix_rank(inverse, rtol=1e-9) == 2
