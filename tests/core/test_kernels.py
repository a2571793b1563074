import jax
import mpmath
import numpy as np
import pytest
from references import rbf

import herdjax as hj

pytestmark = pytest.mark.usefixtures("wide")
rng = np.random.default_rng(1)
KERNELS = [
    hj.RBF([0.5, 1, 2]),
    hj.Matern(0.5),
    hj.Matern(1.5),
    hj.Matern(0.8),
    hj.ProductMatern(2.5, [0.5, 1, 2]),
    hj.RationalQuadratic(0.7),
    hj.IMQ(),
    hj.Brownian(),
    hj.PeriodicSobolev(2),
    hj.RBF() + 2.0 * hj.Brownian(),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_gram_is_positive_semidefinite_and_matches_the_scalar_form(kernel):
    grid = np.stack(np.meshgrid(*[np.arange(5) / 2 - 0.5] * 2, [0.3]), -1).reshape(-1, 3)
    points = np.vstack([grid, rng.normal(size=(35, 3))])
    gram = np.asarray(kernel.gram(points))
    assert np.linalg.eigvalsh(gram)[0] > -1e-13 * gram.max() * len(gram)
    one_by_one = jax.jit(lambda kernel, xs: jax.vmap(lambda x: kernel.evaluate(x, xs[30]))(xs))(kernel, points)
    np.testing.assert_allclose(gram[:, 30], one_by_one, atol=1e-13, equal_nan=False)


@pytest.mark.parametrize("nu", [0.1, 0.5, 1.0, 2.5, 3.3, 40.0])
def test_matern_against_bessel_functions(nu):
    distances = np.array([1e-4, 0.01, 0.3, 1, 3, 10])
    expected = [
        float(2 * (z / 2) ** nu * mpmath.besselk(nu, z) / mpmath.gamma(nu)) for z in (2 * nu) ** 0.5 * distances
    ]
    np.testing.assert_allclose(hj.Matern(nu).gram([0.0], distances)[0], expected, atol=1e-12)


def test_closed_forms():
    x, y = np.array([0.2, 0.9]), np.array([0.7, 0.1])
    squared = ((x - y) ** 2 / [1, 4]).sum()
    assert hj.RBF([1, 2], 3)(x, y) == pytest.approx(3 * np.exp(-squared / 2))
    assert hj.RationalQuadratic(1.5, [1, 2], 3)(x, y) == pytest.approx(3 * (1 + squared / 3) ** -1.5)
    assert hj.IMQ([1, 2], 3, 0.7)(x, y) == pytest.approx(3 * (1 + squared) ** -0.7)
    assert (np.float64(2) * hj.Brownian(3))(x, y) == pytest.approx(6 * 0.2 * 0.1)
    z = 3**0.5 * np.abs(x - y) / [1, 2]
    assert hj.ProductMatern(1.5, [1, 2], 3)(x, y) == pytest.approx(3 * ((1 + z) * np.exp(-z)).prod())
    m = np.arange(1, 2000.0)[:, None]
    assert hj.PeriodicSobolev(3)(x, y) == pytest.approx(
        (1 + 2 * (np.cos(2 * np.pi * m * (x - y)) / m**6).sum(0)).prod()
    )


def test_many_dimensions():
    xs = rng.normal(size=(4, 21))
    z = 3**0.5 * np.abs(xs[:, None] - xs) / 9
    np.testing.assert_allclose(hj.RBF(3.0).gram(xs), rbf(xs, xs, 3.0), rtol=1e-13)
    np.testing.assert_allclose(hj.ProductMatern(1.5, 9.0).gram(xs), ((1 + z) * np.exp(-z)).prod(2), rtol=1e-13)


@pytest.mark.parametrize("family", [hj.Matern, hj.ProductMatern])
def test_matern_derivatives_where_the_points_meet(family):
    assert jax.grad(family(2.5))(0.3, 0.3) == 0
    assert jax.grad(jax.grad(family(2.5)))(0.3, 0.3) == pytest.approx(-5 / 3)
    assert jax.grad(jax.grad(family(1.5)), argnums=1)(0.3, 0.3) == pytest.approx(3)
