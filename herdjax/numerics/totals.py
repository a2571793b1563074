"""The total of a kernel over all pairs of rows, whose gradient is added up in the same pass over the tiles.

The loop reads its tiles from the rows in place, and adds to their gradient in place, so it copies neither. That suits a
loop that carries its own gradient. The sums in `tiles.py` are differentiated by JAX, for which they must stack tiles.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.numerics.gradients import Gradients, Wanted, value_and_gradients, with_gradients
from herdjax.numerics.interrupt import polled_scan
from herdjax.numerics.tiles import Tileable, side_for, tile_count

_LONE_TILE = 1.25  # of the usual side: one such tile is faster than four short ones and their loop


def cross_total(kernel: Tileable, xs: Array, ys: Array) -> Array:
    """Σᵢⱼ k(xᵢ, yⱼ)."""
    return with_gradients(lambda *args: _cross(_none(args), *args)[0], _cross, kernel, xs, ys)


def own_total(kernel: Tileable, rows: Array) -> Array:
    """Σᵢⱼ k(rowᵢ, rowⱼ)."""
    return with_gradients(lambda *args: _own(_none(args), *args)[0], _own, kernel, rows)


def _none(args: Any) -> Wanted:
    return (False,) * len(jax.tree.leaves(args))


def _cross(wanted: Wanted, kernel: Tileable, xs: Array, ys: Array) -> tuple[Array, Gradients]:
    counts = _tile_counts(kernel, xs, ys)
    return _over_tiles(wanted, kernel, xs, ys, counts, np.indices(counts).reshape(2, -1))


def _own(wanted: Wanted, kernel: Tileable, rows: Array) -> tuple[Array, Gradients]:
    """By symmetry, tiles above the diagonal count twice, and those on it have the same gradient in either side."""
    counts = _tile_counts(kernel, rows, rows)
    on, above = np.diag_indices(counts[0]), np.triu_indices(counts[0], 1)
    total, (*in_kernel, in_rows, _) = _over_tiles((*wanted, False), kernel, rows, rows, counts, on)
    if counts[0] > 1:
        more, (*more_in_kernel, left, right) = _over_tiles((*wanted, wanted[-1]), kernel, rows, rows, counts, above)
        total, in_kernel = jax.tree.map(lambda a, b: a + 2 * b, (total, in_kernel), (more, more_in_kernel))
        in_rows = in_rows + left + right if wanted[-1] else None
    return total, [*in_kernel, 2 * in_rows if wanted[-1] else None]


def _tile_counts(kernel: Tileable, xs: Array, ys: Array) -> tuple[int, int]:
    if max(len(xs), len(ys)) <= side_for(kernel, xs, ys, _LONE_TILE):
        return 1, 1
    side = side_for(kernel, xs, ys)
    return tile_count(len(xs), side), tile_count(len(ys), side)


def _over_tiles(
    wanted: Wanted, kernel: Tileable, xs: Array, ys: Array, counts: tuple[int, int], pairs: Any
) -> tuple[Array, Gradients]:
    """The total over some tiles. `pairs` holds their numbers among the `counts` parts of `xs`, and of `ys`."""
    if counts == (1, 1):
        return _of_tile(wanted, kernel, xs, ys, jnp.ones(len(xs), xs.dtype), jnp.ones(len(ys), ys.dtype))

    def add_tile(gradients: Gradients, pair: Array) -> tuple[Gradients, Array]:
        x_start, some_xs, x_mask = _part(xs, counts[0], pair[0])
        y_start, some_ys, y_mask = _part(ys, counts[1], pair[1])
        total, (*in_kernel, in_xs, in_ys) = _of_tile(wanted, kernel, some_xs, some_ys, x_mask, y_mask)
        in_kernel = jax.tree.map(jnp.add, gradients[:-2], in_kernel)
        return [*in_kernel, _added(gradients[-2], in_xs, x_start), _added(gradients[-1], in_ys, y_start)], total

    leaves = zip(jax.tree.leaves((kernel, xs, ys)), wanted, strict=True)
    zeros = [jnp.zeros_like(leaf, float) if is_wanted else None for leaf, is_wanted in leaves]
    gradients, totals = polled_scan(add_tile, zeros, jnp.asarray(np.stack(pairs, 1), jnp.int32))
    return totals.sum(), gradients  # a running total would lose more digits


def _part(rows: Array, count: int, number: Array) -> tuple[Array, Array, Array]:
    """Where it starts, its rows, and which of them count. The last part overlaps the one before, to be as long."""
    length = tile_count(len(rows), count)
    start = jnp.minimum(number * length, len(rows) - length)
    is_own = start + jnp.arange(length, dtype=jnp.int32) >= number * length
    return start, lax.dynamic_slice_in_dim(rows, start, length), is_own.astype(rows.dtype)


def _added(rows: Any, part: Any, start: Array) -> Any:
    if rows is None:
        return None
    return lax.dynamic_update_slice_in_dim(rows, lax.dynamic_slice_in_dim(rows, start, len(part)) + part, start, 0)


def _of_tile(
    wanted: Wanted, kernel: Tileable, xs: Array, ys: Array, x_mask: Array, y_mask: Array
) -> tuple[Array, Gradients]:
    # The gradient is taken inside the choice of formula, since from outside it would compute the values again.
    def by(formula: Any) -> tuple[Array, Gradients]:
        def total(kernel: Tileable, xs: Array, ys: Array) -> Array:
            return ((formula(kernel, xs, ys) * y_mask[None]).sum(1) * x_mask).sum()

        return value_and_gradients(total, wanted, kernel, xs, ys)

    return kernel.by_fastest_formula(by, xs, ys)
