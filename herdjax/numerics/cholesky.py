"""A Cholesky factor in a fixed-size buffer, which gains a block of rows, or loses a row, in O(n²) for each."""

import itertools
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from herdjax.numerics import linalg
from herdjax.numerics.padding import write_block

EPSILON = 2.0**-52
_RIDGE_FACTORS = 1.0, 1e3, 1e6  # a kernel that is itself computed by quadrature can be indefinite beyond one nugget
_INVERSE_BLOCKS, _LARGEST_WHOLE = 4, 512  # a smaller matrix would not repay the compiling of the blocks


def nugget(diagonal: Array, size: int) -> Array:
    """What to add to the diagonal of a Gram matrix of this size, for rounding to leave it positive definite."""
    # The floor is for a point where the kernel vanishes, as the Brownian one does at the origin.
    return 1e-13 * max(1.0, (size / 500) ** 0.5) * diagonal + 1e-150


def factor_cost(size: int) -> float:
    """How many RBF values take as long as a factorisation."""
    return size**3 / 100


def inverse_factor(matrix: Array) -> tuple[Array, Array]:
    """L⁻ᵀ and the diagonal of L, where LLᵀ is the matrix."""
    n, lower = len(matrix), linalg.cholesky(matrix.T, symmetrize_input=False)
    # A column of L⁻¹ is zero above the diagonal. Skipping that, a block of columns at a time, halves the work.
    count = _INVERSE_BLOCKS if n > _LARGEST_WHOLE else 1
    blocks = [
        jnp.pad(
            linalg.triangular_solve(lower[start:, start:], jnp.eye(n - start, stop - start)).T, [(0, 0), (start, 0)]
        )
        for start, stop in itertools.pairwise(n * index // count for index in range(count + 1))
    ]
    return jnp.vstack(blocks), jnp.diagonal(lower)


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
        lower = linalg.cholesky(matrix.T, symmetrize_input=False)
        whitened = linalg.triangular_solve(lower, columns.T).T
        return cls(lower.T, whitened, whitened @ whitened.T, jnp.int32(len(matrix)))

    @property
    def live(self) -> Array:
        return jnp.arange(len(self.upper)) < self.count

    def forward(self, rows: Array) -> Array:
        """L⁻¹ times each row, whose entries beyond `count` are ignored."""
        rows = jnp.where(self.live[None], rows, 0)
        return linalg.triangular_solve(self.upper.T, rows.T).T

    def backward(self, rows: Array) -> Array:
        """L⁻ᵀ times each row."""
        return linalg.triangular_solve(self.upper.T, rows.T, transpose_a=True).T

    def append(self, cross: Array, own: Array, ridge: Array, entries: Array, size: Array | int) -> Self:
        """Add the first `size` of a block of points. K gains `cross` beside `own + diag(ridge)`, and B `entries`."""
        rows = self.forward(cross)
        explained = jnp.vstack([rows, self.whitened]) @ rows.T
        root, entries = block_root(own - explained[: -len(entries)], ridge, entries - explained[-len(entries) :], size)
        rows = write_block(rows, root, self.count, size, axis=1)
        return type(self)(
            write_block(self.upper, rows.T, self.count, size, axis=1),
            write_block(self.whitened, entries, self.count, size, axis=1),
            self.products + entries @ entries.T,
            self.count + size,
        )

    def unit_rows(self, positions: Array) -> Array:
        return (jnp.arange(len(self.upper))[None] == positions[:, None]).astype(float)

    def duals(self, positions: Array, size: Array | int) -> Array:
        """An orthonormal basis of what is orthogonal to every row of L but those at the first `size` positions."""
        directions = self.forward(self.unit_rows(positions))
        if len(positions) == 1:
            basis = directions / (jnp.linalg.norm(directions) + 1e-300)
        else:
            basis = linalg.qr(directions.T)[0].T
        return jnp.where(jnp.arange(len(positions))[:, None] < size, basis, 0)

    def remove(self, position: Array) -> Self:
        """Delete a row and column of K. Later ones move up."""
        index = jnp.arange(len(self.upper))
        dual = self.duals(position[None], 1)[0]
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


def block_root(matrix: Array, ridge: Array, columns: Array, size: Array | int) -> tuple[Array, Array]:
    """L for the first `size` rows of `matrix + diag(ridge)`, and L⁻¹ times each of the `columns`, zero beyond."""
    live = jnp.arange(len(matrix)) < size
    columns = jnp.where(live[None], columns, 0)
    if len(matrix) == 1:
        root = jnp.sqrt(jnp.maximum(matrix, 0) + ridge[None])
        return root, columns / root
    ridges = jnp.array(_RIDGE_FACTORS)[:, None, None] * jnp.diag(ridge)[None]
    tries = jnp.where((live[:, None] & live[None])[None], matrix[None] + ridges, jnp.eye(len(matrix))[None])
    roots = linalg.cholesky(tries, symmetrize_input=False)
    root = roots[jnp.argmax(jnp.isfinite(roots[:, -1, -1]))]
    return root, linalg.triangular_solve(root, columns.T).T


def _running_sums(rows: Array) -> Array:
    def row_by_row(rows: Array) -> Array:  # three times faster than cumsum on a CPU
        return lax.scan(lambda total, row: (total + row, total + row), jnp.zeros_like(rows[0]), rows)[1]

    return lax.platform_dependent(rows, cpu=row_by_row, default=lambda rows: jnp.cumsum(rows, axis=0))
