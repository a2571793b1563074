"""What SBQ's criterion keeps, on the whole pool and on a shortlist."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from herdjax.gp.active_set import ActiveSet
from herdjax.selection.criterion import Picks


class VarianceState(NamedTuple):
    picks: Picks
    active: ActiveSet
    inverse: Array | None  # L⁻¹, while no point may leave
    columns: Array  # k(chosen, pool), by slot
    unexplained: Array  # (3, pool): what the active points leave unexplained of μ, of the constant 1, and of k(x, x)
    kept: Array  # for simplex weights: slots that stay held even at weight zero
    tries: Array  # for simplex weights: how many points have been offered

    # A product is several times faster than a triangular solve on a GPU. Each row of L⁻¹ comes from a solve, and the
    # factor never grows from L⁻¹, so errors do not build up.
    def forward(self, rows: Array) -> Array:
        """L⁻¹ times each row of kernel values with the slots."""
        if self.inverse is None:
            return self.active.factor.forward(self.active.in_order(rows, 1))
        return rows @ self.inverse.T

    def backward(self, rows: Array) -> Array:
        """L⁻ᵀ times each row, by slot."""
        return self.active.by_slot(self.active.factor.backward(rows)) if self.inverse is None else rows @ self.inverse


class VarianceShortlist(NamedTuple):
    """A pivoted Cholesky factorisation of the posterior covariance."""

    rows: Array
    moments: Array  # (3, shortlist): the residual mean, the variance and the ridge
    cap: Array  # a point's gain is discounted if its weight would be over this

    def gains(self, step: Array) -> Array:
        residual, variance, ridge = self.moments
        variance = jnp.maximum(variance, 0) + ridge
        return jnp.minimum(self._signed(residual) * residual / variance, variance * self.cap**2)

    def _signed(self, residual: Array) -> Array:
        return residual

    def add(self, pairs: Array, member: Array, step: Array) -> Self:
        residual, variance, ridge = self.moments[:, member]
        inverse_pivot = lax.rsqrt(jnp.maximum(variance, 0) + ridge)
        row = (pairs[member] - self.rows[:, member] @ self.rows) * inverse_pivot
        explained = jnp.stack([residual * inverse_pivot * row, row**2, jnp.zeros_like(row)])
        return type(self)(lax.dynamic_update_index_in_dim(self.rows, row, step, 0), self.moments - explained, self.cap)
