"""Sums of a kernel over many rows, one tile at a time, so that neither they nor their gradients store a matrix."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array, lax

from herdjax.numerics.device import on_cpu
from herdjax.numerics.interrupt import polled_scan
from herdjax.numerics.sharding import on_each_device, row_mesh


class Tileable(Protocol):
    def reduce_tile(self, xs: Array, ys: Array, reduce: Callable[[Array], Any]) -> Any: ...

    def row_sums(self, xs: Array, ys: Array, weights: Array) -> Array: ...


def tile_side() -> int:
    """A CPU wants tiles near its cache's size; an accelerator wants few, large launches."""
    return 1024 if on_cpu() else 8192


def split_rows(rows: Array, count: int, *, weightless: bool = False) -> Array:
    """Reshape to `count` equal tiles, padding with zeros or copies of the last row."""
    padding = [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding, mode="constant" if weightless else "edge").reshape(count, -1, *rows.shape[1:])


def map_tiles(function: Callable[[Array], Array], rows: Array, size: int, work: float = 0) -> Array:
    """`function(rows)`, for a function that treats each row alone, on about `size` rows at a time.

    `work` is the whole cost in RBF values, for `poll`.
    """
    if len(rows) <= size:
        return function(rows)
    results = _polled_map(function, split_rows(rows, tile_count(len(rows), size)), work)
    return results.reshape(-1, *results.shape[2:])[: len(rows)]


def _polled_map(function: Callable[[Any], Any], items: Any, work: float) -> Any:
    return polled_scan(lambda _, item: (None, function(item)), None, items, work)[1]


def _polled_sum(function: Callable[[Any], Array], zero: Array, items: Any, work: float) -> Array:
    return polled_scan(lambda total, item: (total + function(item), None), zero, items, work)[0]


def tile_count(total: int, size: int) -> int:
    return -(-total // size)


def weighted_sums(kernel: Tileable, xs: Array, ys: Array, weights: Array) -> Array:
    """Σⱼ weightsⱼ k(xᵢ, yⱼ) for every i. Each device sums its own rows of `ys`."""
    return on_each_device(
        lambda rows, shared: _local_sums(*shared, *rows), row_mesh(ys), (ys, weights), (kernel, xs), returns_rows=False
    )


def _local_sums(kernel: Tileable, xs: Array, ys: Array, weights: Array) -> Array:
    side, work = tile_side(), len(xs) * len(ys)
    count = tile_count(len(ys), side * max(1, side // len(xs) // 8))

    if count == 1:
        return map_tiles(lambda xs: kernel.row_sums(xs, ys, weights), xs, side, work)
    tiles = split_rows(ys, count), split_rows(weights, count, weightless=True)

    def over_all_tiles(xs: Array) -> Array:
        start = jnp.zeros(len(xs), weights.dtype)
        return _polled_sum(lambda tile: kernel.row_sums(xs, *tile), start, tiles, len(xs) * len(ys))

    return map_tiles(over_all_tiles, xs, side, work)


def weighted_self_sums(kernel: Tileable, rows: Array, weights: Array) -> Array:
    """Σⱼ weightsⱼ k(rowᵢ, rowⱼ) for every i. Blocks of sharded rows pass round a ring of the devices."""
    mesh = row_mesh(rows)
    if mesh is None:
        return _symmetric_sums(kernel, rows, weights)
    ring = [(device, (device + 1) % mesh.size) for device in range(mesh.size)]

    def own_sums(own: tuple[Array, Array], kernel: Tileable) -> Array:
        def visit(state: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], None]:
            total, visitor = state
            visitor = lax.ppermute(visitor, mesh.axis_names, ring)
            return (total + _local_sums(kernel, own[0], *visitor), visitor), None

        return lax.scan(visit, (_symmetric_sums(kernel, *own), own), length=mesh.size - 1)[0][0]

    return on_each_device(own_sums, mesh, (rows, weights), kernel, returns_rows=True)


def _symmetric_sums(kernel: Tileable, rows: Array, weights: Array) -> Array:
    if len(rows) <= 2 * tile_side():
        return _local_sums(kernel, rows, rows, weights)
    # With an odd count, pairing each tile with the next count // 2, cyclically, meets every pair once.
    count = tile_count(len(rows), tile_side()) | 1
    tiles, tile_weights = split_rows(rows, count), split_rows(weights, count, weightless=True)

    def both_ways(pair: tuple[Array, Array, Array, Array]) -> tuple[Array, Array]:
        xs, x_weights, ys, y_weights = pair
        times = functools.partial(jnp.matmul, precision="highest")
        return kernel.reduce_tile(xs, ys, lambda values: (times(values, y_weights), times(x_weights, values)))

    def at_offset(offset: Array) -> Array:
        pairs = tiles, tile_weights, jnp.roll(tiles, -offset, 0), jnp.roll(tile_weights, -offset, 0)
        forward, backward = _polled_map(both_ways, pairs, len(rows) ** 2 / count)
        return forward + jnp.where(offset > 0, jnp.roll(backward, offset, 0), 0)

    totals = _polled_sum(at_offset, jnp.zeros_like(tile_weights), jnp.arange(count // 2 + 1), len(rows) ** 2 / 2)
    return totals.reshape(-1)[: len(rows)]
