"""The Stein kernel, whose mean under the density that gave the scores is zero.

The source is Oates, Girolami and Chopin, "Control functionals for Monte Carlo integration" (2017). For a base kernel k
and the score s = ∇log p,

    kₚ(x, y) = ∇ₓ·∇ᵧk + s(x)·∇ᵧk + s(y)·∇ₓk + s(x)·s(y) k.

Integration by parts gives E kₚ(x, Y) = 0 for Y ~ p, whatever p's normalising constant.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from herdjax.embeddings.scale_free import Centred
from herdjax.kernels import Kernel, Radial
from herdjax.kernels.base import Combination, Formula
from herdjax.numerics.pairs import Differences, by_subtraction, for_columns, inner_products, with_fastest_differences
from herdjax.numerics.tiles import in_tiles

_RADIAL_TERMS = 4  # a radial base's Stein kernel takes about as much as this many of the base


class Stein(Kernel):
    """∇ₓ·∇ᵧk + s(x)·∇ᵧk + s(y)·∇ₓk + s(x)·s(y) k, on vectors that hold a point followed by its score s."""

    base: Kernel

    def evaluate(self, x: Array, y: Array) -> Array:
        (x, x_score), (y, y_score) = jnp.split(x, 2), jnp.split(y, 2)

        def applied_to_x(y: Array) -> Array:
            value, slope = jax.value_and_grad(self.base.evaluate)(x, y)
            return slope + value * x_score

        return jnp.trace(jax.jacfwd(applied_to_x)(y)) + applied_to_x(y) @ y_score

    def pair_floats(self, dim: int) -> float:
        if isinstance(self.base, Combination):
            return sum(Stein(term).pair_floats(dim) for _, term in self.base.terms())
        if isinstance(self.base, Radial):
            return _RADIAL_TERMS * self.base.pair_floats(dim // 2)
        return super().pair_floats(dim)

    def pairwise(self, xs: Array, ys: Array) -> Array:
        if isinstance(self.base, Combination):
            return self.base.combine(lambda term: Stein(term).pairwise(xs, ys))
        if isinstance(self.base, Radial):
            return self._radial_pairwise(xs, ys)
        return super().pairwise(xs, ys)

    @in_tiles
    def _radial_pairwise(self, xs: Array, ys: Array) -> Array:
        assert isinstance(self.base, Radial)
        return _radial(self.base, xs, ys, by_subtraction)

    def column(self, x: Array, ys: Array) -> Array:
        if not isinstance(self.base, Radial):
            return super().column(x, ys)
        return _radial(self.base, x[None], ys, for_columns(jnp.split(ys, 2, axis=1)[0], self.base.lengthscale))[0]

    def diagonal(self, xs: Array) -> Array:
        if not isinstance(self.base, Radial):
            return super().diagonal(xs)
        scores = jnp.split(xs, 2, axis=1)[1]
        # It is ∇ₓ·∇ᵧk + k |s|², and the first term is the same everywhere.
        origin = jnp.zeros((1, xs.shape[1]), xs.dtype)
        return self.pairwise(origin, origin)[0, 0] + self.base.variance * (scores**2).sum(1)

    def by_fastest_formula(self, compute: Callable[[Formula], Any], xs: Array, ys: Array) -> Any:
        if not isinstance(self.base, Radial):
            return super().by_fastest_formula(compute, xs, ys)

        def by_route(differences: Differences) -> Any:
            return compute(lambda kernel, xs, ys: _radial(kernel.base, xs, ys, differences))

        x, y = (jnp.split(rows, 2, axis=1)[0] for rows in (xs, ys))
        return with_fastest_differences(by_route, x, y, self.base.lengthscale)

    def reach(self) -> Array:
        return self.base.reach()

    @property
    def smoothness(self) -> float:
        return self.base.smoothness - 1


class SteinPolynomials(Centred):
    """The Stein kernel of a + b x·y, on standardised sites. It spans the control variates sᵢ and xᵢsⱼ + δᵢⱼ."""

    variances: Array  # a and b
    rank: Array  # how many coordinates vary

    def pairwise(self, xs: Array, ys: Array) -> Array:
        (x, x_score), (y, y_score) = (jnp.split(self.standardised(rows), 2, axis=1) for rows in (xs, ys))
        scores = x_score @ y_score.T
        divergences = self.rank + (x * x_score).sum(1)[:, None] + (y * y_score).sum(1)[None]
        return self.variances[0] * scores + self.variances[1] * (divergences + (x @ y.T) * scores)


def _radial(base: Radial, xs: Array, ys: Array, differences: Differences) -> Array:
    """The Stein kernel at all pairs, for a base φ(r²). With δ = x − y and P = diag(ℓ⁻²), it is the variance times

    φ s(x)·s(y) − 2φ′ (δᵀP(s(x) − s(y)) + tr P) − 4φ″ |Pδ|².
    """
    (x, x_score), (y, y_score) = jnp.split(xs, 2, axis=1), jnp.split(ys, 2, axis=1)
    precision = jnp.broadcast_to(base.lengthscale**-2, x.shape[1:])
    squared = base.squared_distances(x, y, differences)
    value, slope, curvature = base.profile_derivatives(squared)
    drift = differences(x, y, x_score, y_score, precision) + precision.sum()
    stretched = differences(x, y, x, y, precision**2) if base.lengthscale.ndim else squared * precision[0]
    return base.variance * (value * inner_products(x_score, y_score) - 2 * slope * drift - 4 * curvature * stretched)
