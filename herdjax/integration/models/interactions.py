"""Kernels on independent coordinates that learn how much the coordinates interact.

Both are ANOVA kernels. A product Πᵢ (1 + kᵢ) of one kernel kᵢ for each coordinate expands into main effects, terms in
pairs, and terms of higher order. A parameter sets how fast their variance falls with the order.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.kernels import RBF, Kernel, ProductMatern

_SHARED = 0.5  # the variance that the coordinates' terms of an even degree have in common, over each one's own
_CACHED_ROWS = 32  # their factors stay in the processor's cache: one fused pass over those is worth its compiling


def product_kernel(nu: float, lengthscale: Array) -> Kernel:
    return RBF(lengthscale) if nu == math.inf else ProductMatern(nu, lengthscale)


def in_cached_rows(function: Callable[[Array], Any], chunk: Array) -> Any:
    """`function` of a chunk, a few rows at a time, since allocating buffers for all of them is slow."""
    tiles = jax.lax.map(function, chunk.reshape(-1, _CACHED_ROWS, chunk.shape[1]))
    return jax.tree.map(lambda each: each.reshape(len(chunk), *each.shape[2:]), tiles)


class Orders(NamedTuple):
    """The terms of Π(1 + factor) with one factor, two, and more. Subtracting them from that product would cancel."""

    singles: Any
    pairs: Any = 0.0
    others: Any = 0.0

    @property
    def total(self) -> Any:
        return self.singles + self.pairs + self.others

    def others_with(self, rest: Self) -> Any:
        """Of the terms of three or more factors in the product with `rest`, those that have one of these."""
        return self.others + self.singles * (rest.pairs + rest.others) + (self.pairs + self.others) * rest.total

    def times(self, rest: Self) -> Self:
        pairs = self.pairs + rest.pairs + self.singles * rest.singles
        return type(self)(self.singles + rest.singles, pairs, self.others_with(rest) + rest.others)


class Halves(NamedTuple):
    """A kernel at a point with the left coordinates of row r and the right ones of row c, against site j.

    It is Σₜ left[r, t, j] · right[c, t, j] + left_alone[r, j] + right_alone[c, j].
    """

    left: Any
    right: Any
    left_alone: Any = None
    right_alone: Any = None


class Interacting(Kernel):
    """Πᵢ (1 − s + s·kᵢ) for Matérn kernels kᵢ: their product at strength s = 1, and additive as s falls to 0."""

    full: Kernel  # that product
    strength: Array

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]

    def diagonal(self, xs: Array) -> Array:
        return jnp.ones(len(xs))

    def pairwise(self, xs: Array, ys: Array) -> Array:
        return self.joined(self.factors(xs, ys))

    def factors(self, xs: Array, ys: Array, chosen: Any = ...) -> Array:
        """Each kᵢ, or those of the `chosen` coordinates, in shape (coordinates, xs, ys)."""

        def factor(lengthscale: Array, x: Array, y: Array) -> Array:
            return product_kernel(self.smoothness, lengthscale).pairwise(x[:, None], y[:, None])

        return jax.vmap(factor)(self.reach()[chosen], xs.T[chosen], ys.T[chosen])

    def halves(self, xs: Array, ys: Array, left: Array, right: Array) -> Halves:
        return Halves(*(self.joined(self.factors(xs, ys, half))[:, None] for half in (left, right)))

    def joined(self, factors: Array) -> Array:
        return _product(1 - self.strength + self.strength * factors)

    def reach(self) -> Array:
        return self.full.reach()

    @property
    def smoothness(self) -> float:
        return self.full.smoothness


class Polynomial(Kernel):
    """A sum over products of orthonormal polynomials, on sites that hold each coordinate's polynomials in turn.

    The variance of a term in one coordinate is its entry of `alone`, of shape (d, degrees). That of any other is the
    product of its factors' `variances`, times `higher` if it has three or more. All are over `unit`. No term is
    constant, so each has mean zero.
    """

    variances: Array
    alone: Array
    higher: Array
    unit: Array

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]

    def pairwise(self, xs: Array, ys: Array) -> Array:
        _, pairs, others = self._orders(xs, ys)
        return (self.single_terms(xs).reshape(len(xs), -1) @ ys.T + pairs + self.higher * others) / self.unit

    def single_terms(self, xs: Any) -> Any:
        """`unit` times the coefficient of each polynomial on its own in k(x, ·), in shape (xs, d, degrees)."""
        # Curvatures tend to share a sign, and then add up over the inputs where independent ones would cancel.
        roots, is_even = self.alone[None] ** 0.5, (np.arange(self.alone.shape[1]) % 2.0)[None, None]
        scaled = xs.reshape(len(xs), *self.alone.shape) * roots
        return (scaled + _SHARED * is_even * scaled.sum(1, keepdims=True)) * roots

    def halves(self, xs: Array, ys: Array, left: Array, right: Array) -> Halves:
        def alone(half: Array, orders: Orders) -> Array:
            own = xs.reshape(len(xs), *self.alone.shape)[:, half]
            singles = jnp.einsum("nip,mip->nm", own, self.single_terms(ys)[:, half])
            return (singles + orders.pairs + self.higher * orders.others) / self.unit

        a, b = self._orders(xs, ys, left), self._orders(xs, ys, right)
        matched = [b.singles + self.higher * (b.pairs + b.others), self.higher * b.total]
        across = jnp.stack([a.singles, a.pairs + a.others], 1), jnp.stack(matched, 1) / self.unit
        return Halves(*across, alone(left, a), alone(right, b))

    def _orders(self, xs: Array, ys: Array, chosen: Any = slice(None)) -> Orders:
        xs, ys = (sites.reshape(len(sites), *self.variances.shape)[:, chosen] for sites in (xs, ys))
        factors = jnp.einsum("nip,mip->inm", xs * self.variances[chosen][None], ys)

        def join(sums: Orders, factor: Array) -> tuple[Orders, None]:
            singles, pairs, others = sums
            return Orders(singles + factor, pairs + factor * singles, others + factor * (pairs + others)), None

        return jax.lax.scan(join, Orders(*(jnp.zeros_like(factors[0]),) * 3), factors, unroll=len(xs) == _CACHED_ROWS)[
            0
        ]


@jax.custom_jvp
def _product(factors: Array) -> Array:
    return factors.prod(0)


@_product.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule is a tree of pairwise products, which is slow to compile and to run.
    (factors,), product = primals, _product(*primals)
    return product, (product[None] / jnp.where(factors == 0, 1, factors) * tangents[0]).sum(0)
