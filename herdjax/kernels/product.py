"""Kernels that are a product of one function per coordinate."""

import abc
import functools
import math
import operator
from collections.abc import Iterator
from fractions import Fraction

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike

from herdjax.kernels import matern
from herdjax.kernels.base import Kernel, as_lengthscale, positive
from herdjax.kernels.radial import as_smoothness
from herdjax.numerics.checks import Fault, as_count, as_scalar
from herdjax.numerics.pairs import UNROLL_LIMIT


class Product(Kernel):
    """variance · Πᵢ along(xᵢ, yᵢ, lengthscaleᵢ)."""

    @abc.abstractmethod
    def along(self, x: Array, y: Array, lengthscale: Array) -> Array:
        """One coordinate's factor, elementwise."""

    def evaluate(self, x: Array, y: Array) -> Array:
        return getattr(self, "variance", 1.0) * self.along(x, y, self.reach()).prod()

    def pairwise(self, xs: Array, ys: Array) -> Array:
        def factor(x: Array, y: Array, lengthscale: Array) -> Array:
            return self.along(x[:, None], y[None, :], lengthscale)

        coordinates = xs.T, ys.T, jnp.broadcast_to(self.reach(), xs.shape[1:])
        start = jnp.full((len(xs), len(ys)), getattr(self, "variance", 1.0), xs.dtype)
        if xs.shape[1] > UNROLL_LIMIT:
            return lax.scan(lambda product, at: (product * factor(*at), None), start, coordinates, unroll=4)[0]
        return functools.reduce(operator.mul, map(factor, *map(jnp.unstack, coordinates)), start)


class ProductMatern(Product):
    """variance · Πᵢ Matérn(|xᵢ − yᵢ| / lengthscaleᵢ), for ν of 1/2, 3/2, 5/2 or 7/2."""

    nu: float = eqx.field(static=True)
    lengthscale: Array
    variance: Array

    def __init__(self, nu: float, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        self.nu = as_smoothness(nu)
        if self.nu not in (0.5, 1.5, 2.5, 3.5):
            raise ValueError(f"ProductMatern takes nu of 0.5, 1.5, 2.5 or 3.5, not {nu}. hj.Matern takes any.")
        self.lengthscale = as_lengthscale(lengthscale)
        self.variance = as_scalar(variance, "variance")

    def faults(self) -> Iterator[Fault]:
        return positive(lengthscale=self.lengthscale, variance=self.variance)

    def along(self, x: Array, y: Array, lengthscale: Array) -> Array:
        z = magnitude(x - y) * (math.sqrt(2 * self.nu) / lengthscale)
        return matern.horner(matern.polynomial(self.nu), z) * jnp.exp(-z)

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
    """variance · Πᵢ min(xᵢ, yᵢ). Below zero it is an independent Brownian motion run backwards."""

    variance: Array

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self.variance = as_scalar(variance, "variance")

    def faults(self) -> Iterator[Fault]:
        return positive(variance=self.variance)

    def along(self, x: Array, y: Array, lengthscale: Array) -> Array:
        return jnp.maximum(jnp.minimum(x, y), 0) - jnp.minimum(jnp.maximum(x, y), 0)

    @property
    def smoothness(self) -> float:
        return 0.5

    def factor(self, start: int, stop: int) -> "Brownian":
        return Brownian(self.variance if start == 0 else 1.0)


class PeriodicSobolev(Product):
    """Πᵢ (1 + 2 Σₘ cos(2πm (xᵢ − yᵢ)) / m^(2·order)): functions of period 1 with `order` derivatives."""

    order: int = eqx.field(static=True)

    def __init__(self, order: int) -> None:
        self.order = as_count(order, "order")

    def along(self, x: Array, y: Array, lengthscale: Array) -> Array:
        return 1 + self.series(x - y)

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
