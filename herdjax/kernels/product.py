"""Kernels that are a product of one function per coordinate."""

import abc
import functools
import math
import operator
from fractions import Fraction
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike

from herdjax.kernels import matern
from herdjax.kernels.base import Kernel, as_lengthscale
from herdjax.kernels.radial import as_smoothness
from herdjax.numerics.checks import as_count, as_scalar
from herdjax.numerics.pairs import UNROLL_LIMIT, total
from herdjax.numerics.tiles import floats_per_entry, in_tiles

_BLOCK = 8  # coordinates that share one exponential
_FARTHEST = 800  # a factor is zero by then, and a block's polynomials must not overflow


class Product(Kernel):
    """variance · Πᵢ kᵢ(xᵢ, yᵢ)."""

    @abc.abstractmethod
    def along(self, x: Array, y: Array, lengthscale: Array) -> tuple[Array, Array | None]:
        """One coordinate's factor, elementwise, as a · exp(−b): the pair (a, b), or (a, None)."""

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]

    def diagonal(self, xs: Array) -> Array:
        return self._product(xs.T, xs.T)

    def pair_floats(self, dim: int) -> float:
        return dim * (1 + floats_per_entry(lambda x: self.along(x, x, x)[0], (1,)))

    @in_tiles
    def pairwise(self, xs: Array, ys: Array) -> Array:
        return self._product(xs.T[:, :, None], ys.T[:, None, :])

    def _product(self, xs: Array, ys: Array) -> Array:
        """Over the leading axis, in blocks of coordinates that each need one exponential."""

        def times_block(product: Array, block: Any) -> tuple[Array, None]:
            factors, decays = zip(*map(self.along, *map(jnp.unstack, block)), strict=True)
            product = functools.reduce(operator.mul, factors, product)
            return product if decays[0] is None else product * jnp.exp(-total(decays)), None

        dim = len(xs)
        coordinates = xs, ys, jnp.broadcast_to(self.reach(), (dim,))
        product = jnp.full(jnp.broadcast_shapes(xs.shape, ys.shape)[1:], getattr(self, "variance", 1.0), xs.dtype)
        looped = 0 if dim <= UNROLL_LIMIT else dim - dim % _BLOCK
        if looped:
            blocks = [part[:looped].reshape(-1, _BLOCK, *part.shape[1:]) for part in coordinates]
            product = lax.scan(times_block, product, blocks)[0]
        return times_block(product, [part[looped:] for part in coordinates])[0] if looped < dim else product


class ProductMatern(Product):
    """variance · Πᵢ Matérn(abs(xᵢ − yᵢ) / lengthscaleᵢ): a one-dimensional Matérn kernel for each coordinate.

    Args:
        nu: The smoothness: 0.5, 1.5, 2.5 or 3.5.
        lengthscale: One positive number, or one per dimension.
        variance: k(x, x).

    Examples:
        >>> print(f"{hj.ProductMatern(0.5)([0.0, 0.0], [1.0, 1.0]):.3f}")  # exp(−1) · exp(−1)
        0.135
    """

    must_be_positive = ("lengthscale", "variance")
    ranks = {"variance": 0}
    nu: float = eqx.field(static=True)
    lengthscale: Array
    variance: Array

    def __init__(self, nu: float, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        self.nu = as_smoothness(nu)
        if self.nu not in (0.5, 1.5, 2.5, 3.5):
            raise ValueError(f"ProductMatern takes nu of 0.5, 1.5, 2.5 or 3.5, not {nu}. hj.Matern takes any.")
        self.lengthscale = as_lengthscale(lengthscale)
        self.variance = as_scalar(variance, "variance")

    def along(self, x: Array, y: Array, lengthscale: Array) -> tuple[Array, Array]:
        z = magnitude(x - y) * (math.sqrt(2 * self.nu) / lengthscale)
        z = jnp.where(z > _FARTHEST, _FARTHEST, z)
        return matern.horner(matern.polynomial(self.nu), z), z

    @property
    def smoothness(self) -> float:
        return self.nu

    def factor(self, start: int, stop: int) -> "ProductMatern":
        lengthscale = self.lengthscale[start:stop] if self.lengthscale.ndim else self.lengthscale
        return ProductMatern(self.nu, lengthscale, self.variance if start == 0 else 1.0)


def magnitude(x: Array) -> Array:
    """|x|, with slope 1 at zero: a smooth even function of it then keeps its second derivative there."""
    return jnp.where(x >= 0, x, -x)


class Brownian(Product):
    """variance · Πᵢ min(xᵢ, yᵢ). Below zero it is an independent Brownian motion run backwards.

    Args:
        variance: k(1, 1).

    Examples:
        >>> print(hj.Brownian()(0.25, 0.75))
        0.25
    """

    must_be_positive = ("variance",)
    ranks = {"variance": 0}
    variance: Array

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self.variance = as_scalar(variance, "variance")

    def along(self, x: Array, y: Array, lengthscale: Array) -> tuple[Array, None]:
        return (magnitude(x) + magnitude(y) - jnp.where(x == y, 0, magnitude(x - y))) / 2, None

    @property
    def smoothness(self) -> float:
        return 0.5

    def factor(self, start: int, stop: int) -> "Brownian":
        return Brownian(self.variance if start == 0 else 1.0)


class PeriodicSobolev(Product):
    """Πᵢ (1 + 2 Σₘ cos(2πm (xᵢ − yᵢ)) / m^(2·order)): the kernel for functions of period 1.

    Args:
        order: How many derivatives the functions have, from 1 up.

    Examples:
        >>> print(hj.kernel_mean(hj.PeriodicSobolev(2), hj.Uniform(0.0, 1.0), [0.1, 0.7]).round(3))
        [1. 1.]
    """

    order: int = eqx.field(static=True)

    def __init__(self, order: int) -> None:
        self.order = as_count(order, "order")

    def along(self, x: Array, y: Array, lengthscale: Array) -> tuple[Array, None]:
        return 1 + self.series(x - y), None

    def series(self, t: Array, integrals: int = 0) -> Array:
        """The cosine series, or its periodic antiderivative taken `integrals` times: a Bernoulli polynomial."""
        degree = 2 * self.order + integrals
        scale = (-1) ** (self.order + 1) * (2 * math.pi) ** (2 * self.order)
        centred = t - jnp.floor(t) - 0.5
        coefficients = [scale * float(c) for c in _centred_bernoulli(degree)[degree % 2 :: 2]]
        return matern.horner(coefficients, centred**2) * centred ** (degree % 2)

    @property
    def smoothness(self) -> float:
        return self.order - 0.5

    def factor(self, start: int, stop: int) -> "PeriodicSobolev":
        return self


@functools.cache
def _centred_bernoulli(degree: int) -> list[Fraction]:
    """Coefficients of Bₙ(t + ½) / n!: each is the antiderivative of the one before that has mean zero."""
    if degree == 0:
        return [Fraction(1)]
    powers = {k + 1: c / (k + 1) for k, c in enumerate(_centred_bernoulli(degree - 1))}
    mean = sum((c / (k + 1) / 2**k for k, c in powers.items() if k % 2 == 0), Fraction(0))
    return [-mean, *powers.values()]
