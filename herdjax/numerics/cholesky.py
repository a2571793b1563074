"""A Cholesky factor in a fixed-size buffer, which gains or loses one row in O(n²)."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

EPSILON = 2.0**-52


def nugget(diagonal: Array, size: int) -> Array:
    """What to add to the diagonal of a Gram matrix of this size, for rounding to leave it positive definite."""
    # The floor is for a point where the kernel vanishes, as the Brownian one does at the origin.
    return 1e-13 * max(1.0, (size / 500) ** 0.5) * diagonal + 1e-150


class Cholesky(NamedTuple):
    """L with L Lᵀ = K on the first `count` rows and the identity beyond, and L⁻¹B for a few fixed columns B.

    Vectors are rows here, and L is stored transposed: that is LAPACK's layout, so solving copies nothing.
    """

    upper: Array  # Lᵀ
    whitened: Array  # (L⁻¹B)ᵀ, zero beyond `count`
    products: Array  # BᵀK⁻¹B
    count: Array  # type: ignore[assignment]

    @classmethod
    def empty(cls, capacity: int, columns: int) -> Self:
        return cls(jnp.eye(capacity), jnp.zeros((columns, capacity)), jnp.zeros((columns, columns)), jnp.int32(0))

    @classmethod
    def of(cls, matrix: Array, columns: Array) -> Self:
        lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
        whitened = lax.linalg.triangular_solve(lower, columns.T, left_side=True, lower=True).T
        return cls(lower.T, whitened, whitened @ whitened.T, jnp.int32(len(matrix)))

    @property
    def live(self) -> Array:
        return jnp.arange(len(self.upper)) < self.count

    def forward(self, rows: Array) -> Array:
        """L⁻¹ times each row, whose entries beyond `count` are ignored."""
        rows = jnp.where(self.live[None], rows, 0)
        return lax.linalg.triangular_solve(self.upper.T, rows.T, left_side=True, lower=True).T

    def backward(self, rows: Array) -> Array:
        """L⁻ᵀ times each row."""
        return lax.linalg.triangular_solve(self.upper.T, rows.T, left_side=True, lower=True, transpose_a=True).T

    def append(self, cross: Array, diagonal: Array, ridge: Array, entries: Array) -> Self:
        """Add a row and column of K: `cross` off the diagonal and `diagonal + ridge` on it. B gains `entries`."""
        row = self.forward(cross[None])
        explained = jnp.vstack([row, self.whitened]) @ row[0]
        pivot = jnp.sqrt(jnp.maximum(diagonal - explained[0], 0) + ridge)
        last = jnp.arange(len(cross)) == self.count
        entries = (entries - explained[1:]) / pivot
        return type(self)(
            lax.dynamic_update_index_in_dim(self.upper, jnp.where(last, pivot, row[0]), self.count, 1),
            jnp.where(last[None], entries[:, None], self.whitened),
            self.products + jnp.outer(entries, entries),
            self.count + 1,
        )

    def dual(self, position: Array) -> Array:
        """The unit vector orthogonal to every row of L but this one."""
        direction = self.forward((jnp.arange(len(self.upper)) == position).astype(float)[None])[0]
        return direction / jnp.linalg.norm(direction)

    def remove(self, position: Array) -> Self:
        """Delete a row and column of K. Later ones move up."""
        index = jnp.arange(len(self.upper))
        dual = self.dual(position)
        # The Givens rotations that restore the triangle, in closed form: a running sum replaces their recurrence.
        norms = jnp.sqrt(_running_sums(dual[:, None] ** 2))[:, 0]
        moves = (index >= position) & (index < self.count - 1)
        this, following = jnp.where(moves, norms, 1), jnp.where(moves, jnp.roll(norms, -1), 1)
        keep, mix = this / following, jnp.roll(dual, -1) / (this * following)

        def rotate(columns: Array) -> Array:
            rotated = keep[:, None] * jnp.roll(columns, -1, 0) - mix[:, None] * _running_sums(dual[:, None] * columns)
            return jnp.where(moves[:, None], rotated, columns)

        live = index < self.count - 1
        upper = rotate(jnp.where((index >= position)[None], jnp.roll(self.upper, -1, 1), self.upper))
        upper = jnp.where(live[None] & (index[:, None] <= index[None]), upper, index[:, None] == index[None])
        whitened = jnp.where(live[None], rotate(self.whitened.T).T, 0)
        return type(self)(upper, whitened, whitened @ whitened.T, self.count - 1)


def _running_sums(rows: Array) -> Array:
    def row_by_row(rows: Array) -> Array:  # three times faster than cumsum on a CPU
        return lax.scan(lambda total, row: (total + row, total + row), jnp.zeros_like(rows[0]), rows)[1]

    return lax.platform_dependent(rows, cpu=row_by_row, default=lambda rows: jnp.cumsum(rows, axis=0))
