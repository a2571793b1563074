"""The few operations that NumPy and JAX spell differently, for code that is written once for both.

`compress` takes a few hundred different steps before its search. On a small table, NumPy has done them all before XLA
would have compiled ten.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.numerics import linalg, sharding
from herdjax.numerics.interrupt import polled_scan
from herdjax.numerics.tiles import overlapping_tile, tile_count, tile_side

_LEAST_TILE = 64  # rows; with fewer, a matrix product runs below its full speed
_TILE_SHARE = 8  # a tile has this many times fewer values than a square one, since several are alive at once
_LARGEST_NARROWED = 1e12


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any of the values is JAX's, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(values)) else np


def take_rows(rows: Any, indices: Any) -> Any:
    return rows[indices] if namespace(rows, indices) is np else sharding.take_rows(jnp.asarray(rows), indices)


def like_rows(values: Any, rows: Any) -> Any:
    """One value for each row, sharded as the rows are."""
    return values if namespace(rows) is np else sharding.like_rows(values, rows)


def segment_sum(values: Any, segments: Any, count: int) -> Any:
    """Segments from `count` on are left out."""
    if namespace(values, segments) is jnp:
        return jax.ops.segment_sum(values, segments, count)
    if values.ndim == 2:
        return np.column_stack([segment_sum(column, segments, count) for column in values.T])
    return np.bincount(segments, values, count)[:count]


def segment_min(values: Any, segments: Any, count: int) -> Any:
    """The least integer in each segment, or the dtype's maximum if it is empty."""
    if namespace(values, segments) is jnp:
        return jax.ops.segment_min(values, segments, count)
    least = np.full(count, np.iinfo(values.dtype).max, values.dtype)
    np.minimum.at(least, segments, values)
    return least


def sort_by(keys: Any, *others: Any, stable: bool = True) -> tuple[Any, ...]:
    """The keys and the others, in the keys' order along the last axis."""
    if namespace(keys, others) is jnp:
        return tuple(lax.sort((keys, *others), num_keys=1, is_stable=stable))
    order = np.argsort(keys, stable=stable)
    return tuple(np.take_along_axis(values, order, -1) for values in (keys, *others))


def scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, items: Any) -> tuple[Any, Any]:
    if namespace(state, items) is jnp:
        return lax.scan(step, state, items)
    results = []
    for item in items:
        state, result = step(state, item)
        results.append(result)
    return state, np.array(results)


def linear_algebra(*values: Any) -> Any:
    """`numpy.linalg`, or for JAX's arrays our own `linalg`, which is safe under `vmap`."""
    return np.linalg if namespace(values) is np else linalg


def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if namespace(condition) is jnp:
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def product(left: Any, right: Any, dtype: Any) -> Any:
    """A matrix product that is computed in `dtype`, and returned in float64."""
    operands = narrowed(left, dtype), narrowed(right, dtype)
    return (np.matmul(*operands) if namespace(operands) is np else jnp.matmul(*operands, precision="highest")).astype(
        np.float64
    )


def narrowed(values: Any, dtype: Any) -> Any:
    """Values of about unit size in `dtype`. The rare huge one is capped, so that sums of their squares stay finite."""
    return values if values.dtype == dtype else values.clip(-_LARGEST_NARROWED, _LARGEST_NARROWED).astype(dtype)


def sum_over_rows(sums: Callable[..., Any], shared: Any, rows: tuple[Any, ...], masses: Any, width: int) -> Any:
    """`sums(shared, *rows, masses)`, a sum over the rows that leaves out those of no mass.

    It needs `width` numbers for each row, and sees a tile of them at a time. They are not copied, and each device sums
    its own.
    """
    xp = namespace(shared, rows, masses)

    def own_sums(own: tuple[Any, ...], shared: Any) -> Any:
        count = _tile_count(own[0], width)

        def add_tile(totals: Any, number: Any) -> tuple[Any, None]:
            _, (*tile, weights), is_own = overlapping_tile(own, count, number)
            found = sums(shared, *tile, xp.where(is_own, weights, 0.0))
            return jax.tree.map(xp.add, totals, found), None

        if count == 1:
            return sums(shared, *own)
        zeros = jax.tree.map(xp.zeros_like, sums(shared, *(values[:1] for values in own)))
        return (scan if xp is np else polled_scan)(add_tile, zeros, xp.arange(count))[0]

    mesh = None if xp is np else sharding.row_mesh(rows[0])
    return sharding.on_each_device(own_sums, mesh, (*rows, masses), shared, returns_rows=False)


def map_over_rows(function: Callable[..., Any], shared: Any, rows: tuple[Any, ...], width: int = 1) -> Any:
    """`function(shared, *rows)`, which gives one number for each row, in tiles as for `sum_over_rows`."""
    xp = namespace(shared, rows)

    def own_values(own: tuple[Any, ...], shared: Any) -> Any:
        count = _tile_count(own[0], max(width, own[0].shape[1]))
        if count == 1:
            return function(shared, *own)

        def of_tile(_: None, number: Any) -> tuple[None, Any]:
            return None, function(shared, *overlapping_tile(own, count, number)[1])

        found = scan(of_tile, None, xp.arange(count))[1]
        # The last tile overlaps the one before, so its repeated rows are dropped.
        return xp.concatenate([found[:-1].ravel(), found[-1, found.size - len(own[0]) :]])

    mesh = None if xp is np else sharding.row_mesh(rows[0])
    return sharding.on_each_device(own_values, mesh, rows, shared, returns_rows=True)


def _tile_count(rows: Any, width: int) -> int:
    # A wide table's sums may be a square matrix, which is not worth adding to for fewer rows than it has.
    return tile_count(len(rows), max(tile_side() ** 2 // _TILE_SHARE // width, _LEAST_TILE, rows.shape[1]))
