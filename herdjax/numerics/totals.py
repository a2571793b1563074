"""The weighted total of a kernel over all pairs of rows, whose gradient is added up in the same pass over the tiles.

The loop reads its tiles from the rows in place, and adds to their gradient in place, so it copies neither. That suits a
loop that carries its own gradient. The sums in `tiles.py` are differentiated by JAX, for which they must stack tiles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.numerics.gradients import Gradients, Wanted, value_and_gradients, with_gradients
from herdjax.numerics.interrupt import polled_scan
from herdjax.numerics.sharding import row_mesh
from herdjax.numerics.tiles import Tileable, overlapping_tile, side_for, tile_count, weighted_self_sums

_LONE_TILE = 1.25  # of the usual side: one such tile is faster than four short ones and their loop


class Side(NamedTuple):
    """Rows with their weights, or with None for ones. Boolean weights say which slots of a buffer are in use."""

    rows: Array
    weights: Array | None = None


def cross_total(kernel: Tileable, xs: Side, ys: Side) -> Array:
    """Σᵢⱼ vᵢ wⱼ k(xᵢ, yⱼ), for weights v and w."""
    return with_gradients(lambda *args: _cross(_none(args), *args)[0], _cross, kernel, xs, ys)


def own_total(kernel: Tileable, side: Side) -> Array:
    """Σᵢⱼ wᵢ wⱼ k(rowᵢ, rowⱼ). Weighted rows may be sharded."""
    if side.weights is not None and row_mesh(side.rows) is not None:
        return side.weights @ weighted_self_sums(kernel, side.rows, side.weights)
    return with_gradients(lambda *args: _own(_none(args), *args)[0], _own, kernel, side)


def _none(args: Any) -> Wanted:
    return (False,) * len(jax.tree.leaves(args))


def _cross(wanted: Wanted, kernel: Tileable, xs: Side, ys: Side) -> tuple[Array, Gradients]:
    counts = _tile_counts(kernel, xs.rows, ys.rows)
    return _over_tiles(wanted, kernel, xs, ys, counts, np.indices(counts).reshape(2, -1))


def _own(wanted: Wanted, kernel: Tileable, side: Side) -> tuple[Array, Gradients]:
    """By symmetry, tiles above the diagonal count twice, and those on it have the same gradient in either side."""
    counts, first, last = _tile_counts(kernel, side.rows, side.rows), len(_none(kernel)), len(wanted)
    on, above = np.diag_indices(counts[0]), np.triu_indices(counts[0], 1)
    total, found = _over_tiles(wanted + _none(side), kernel, side, side, counts, on)
    in_kernel, in_side = found[:first], found[first:last]
    if counts[0] > 1:
        more, found = _over_tiles(wanted + wanted[first:], kernel, side, side, counts, above)
        total, in_kernel = jax.tree.map(lambda a, b: a + 2 * b, (total, in_kernel), (more, found[:first]))
        in_side = jax.tree.map(lambda a, b, c: a + b + c, in_side, found[first:last], found[last:])
    return total, in_kernel + jax.tree.map(lambda half: 2 * half, in_side)


def _tile_counts(kernel: Tileable, xs: Array, ys: Array) -> tuple[int, int]:
    if max(len(xs), len(ys)) <= side_for(kernel, xs, ys, _LONE_TILE):
        return 1, 1
    side = side_for(kernel, xs, ys)
    return tile_count(len(xs), side), tile_count(len(ys), side)


def _over_tiles(
    wanted: Wanted, kernel: Tileable, xs: Side, ys: Side, counts: tuple[int, int], pairs: Any
) -> tuple[Array, Gradients]:
    """The total over some tiles. `pairs` holds their numbers among the `counts` parts of `xs`, and of `ys`."""
    if counts == (1, 1):
        return _of_tile(wanted, kernel, xs, ys, *(jnp.ones(len(side.rows), bool) for side in (xs, ys)))

    def add_tile(gradients: Gradients, pair: Array) -> tuple[Gradients, Array]:
        x_start, some_xs, x_mask = overlapping_tile(xs, counts[0], pair[0])
        y_start, some_ys, y_mask = overlapping_tile(ys, counts[1], pair[1])
        total, found = _unless_empty(lambda: _of_tile(wanted, kernel, some_xs, some_ys, x_mask, y_mask), some_ys)
        starts = [None] * len(_none(kernel)) + [x_start] * len(_none(xs)) + [y_start] * len(_none(ys))
        return list(map(_added, gradients, found, starts)), total

    leaves = zip(jax.tree.leaves((kernel, xs, ys)), wanted, strict=True)
    zeros = [jnp.zeros_like(leaf, float) if is_wanted else None for leaf, is_wanted in leaves]
    gradients, totals = polled_scan(add_tile, zeros, jnp.asarray(np.stack(pairs, 1), jnp.int32))
    return totals.sum(), gradients  # a running total would lose more digits


def _unless_empty(compute: Callable[[], Any], side: Side) -> Any:
    """Zeros, at no cost, for a part of a buffer that is not in use."""
    if side.weights is None or side.weights.dtype != bool:
        return compute()
    return lax.cond(side.weights.any(), compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute)))


def _added(whole: Any, part: Any, start: Array | None) -> Any:
    if whole is None or start is None:
        return jax.tree.map(jnp.add, whole, part)
    return lax.dynamic_update_slice_in_dim(whole, lax.dynamic_slice_in_dim(whole, start, len(part)) + part, start, 0)


def _of_tile(
    wanted: Wanted, kernel: Tileable, xs: Side, ys: Side, x_mask: Array, y_mask: Array
) -> tuple[Array, Gradients]:
    # The gradient is taken inside the choice of formula, since from outside it would compute the values again.
    def by(formula: Any) -> tuple[Array, Gradients]:
        def total(kernel: Tileable, xs: Side, ys: Side) -> Array:
            values = formula(kernel, xs.rows, ys.rows)
            left, right = _counted(xs, x_mask, values.dtype), _counted(ys, y_mask, values.dtype)
            # A sum has the faster value if there are no weights to read, and in float32 it loses fewer digits.
            is_weighted = ys.weights is not None and ys.weights.dtype != bool
            if values.dtype == jnp.float64 and (any(wanted) or is_weighted):
                return left @ (values @ right)
            return ((values * right[None]).sum(1) * left).sum()

        return value_and_gradients(total, wanted, kernel, xs, ys)

    return kernel.by_fastest_formula(by, xs.rows, ys.rows)


def _counted(side: Side, is_own: Array, dtype: Any) -> Array:
    return is_own.astype(dtype) * (1 if side.weights is None else side.weights.astype(dtype))
