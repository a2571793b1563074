"""Sums of a kernel over many rows, one tile at a time, so that neither they nor their gradients store a matrix."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.numerics.device import on_cpu
from herdjax.numerics.footprint import measured
from herdjax.numerics.interrupt import polled_scan
from herdjax.numerics.memory import tile_floats
from herdjax.numerics.sharding import on_each_device, row_mesh

_FEW_PAIRS = 2**13  # these fit whatever the kernel, which is then not asked
_LIGHT_PAIR = 8  # floats: the compiler fuses a formula this short, so that a whole matrix needs no scratch
_RUN = 32  # rows that are added in turn in float32: the root of a tile's side, which makes the error least


class Tileable(Protocol):
    def pair_floats(self, dim: int) -> float: ...

    def by_fastest_formula(self, compute: Callable[[Any], Any], xs: Array, ys: Array) -> Any: ...

    def reduce_tile(self, xs: Array, ys: Array, reduce: Callable[[Array], Any]) -> Any: ...

    def row_sums(self, xs: Array, ys: Array, weights: Array) -> Array: ...


def tile_side() -> int:
    """The longest side. A CPU wants tiles near its cache's size; an accelerator wants few, large launches."""
    return 1024 if on_cpu() else 8192


def side_for(kernel: Tileable, xs: Array, ys: Array, stretch: float = 1) -> int:
    """The longest side that fits in memory, up to `stretch` times the usual one."""
    if len(xs) * len(ys) <= _FEW_PAIRS:
        return tile_side()
    return min(int(stretch * tile_side()), max(1, math.isqrt(int(tile_floats() / kernel.pair_floats(xs.shape[1])))))


def floats_per_entry(function: Callable[..., Array], *shapes: tuple[int, ...]) -> float:
    """The footprint of `function` on arrays of these shapes, for each entry of its result."""
    examples = [jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in shapes]
    traced, footprint = measured(function, *examples)
    return 1 + footprint.floats / jax.eval_shape(traced, *examples).size


def split_rows(rows: Array, count: int, *, weightless: bool = False) -> Array:
    """Reshape to `count` equal tiles, padding with zeros or copies of the last row."""
    padding = [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding, mode="constant" if weightless else "edge").reshape(count, -1, *rows.shape[1:])


def map_tiles(function: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """`function(rows)`, for a function that treats each row alone, on about `size` rows at a time. Takes pytrees."""
    total = len(jax.tree.leaves(rows)[0])
    if total <= size:
        return function(rows)
    results = _map_in_turn(function, jax.tree.map(lambda leaf: split_rows(leaf, tile_count(total, size)), rows))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:total], results)


def map_within(floats: int, function: Callable[[Any], Any], items: Any) -> Any:
    """`jax.vmap(function)(items)`, on as many items at a time as fit in `floats` numbers."""
    function, footprint = measured(function, jax.tree.map(lambda leaf: leaf[0], items))
    return map_tiles(jax.vmap(function), items, max(1, int(floats / (footprint.floats + 1))))


def in_tiles(pairwise: Callable[[Any, Array, Array], Array]) -> Callable[[Any, Array, Array], Array]:
    """Decorate a kernel's `pairwise`, so that a long formula fills its matrix a few rows at a time."""

    @functools.wraps(pairwise)
    def tiled(kernel: Tileable, xs: Array, ys: Array) -> Array:
        if len(xs) * len(ys) <= _FEW_PAIRS or (floats := kernel.pair_floats(xs.shape[1])) <= _LIGHT_PAIR:
            return pairwise(kernel, xs, ys)
        return map_tiles(lambda some: pairwise(kernel, some, ys), xs, max(1, int(tile_floats() / (floats * len(ys)))))

    return tiled


def _map_in_turn(function: Callable[[Any], Any], items: Any) -> Any:
    return polled_scan(lambda _, item: (None, function(item)), None, items)[1]


def _sum_in_turn(function: Callable[[Any], Array], zero: Array, items: Any) -> Array:
    return polled_scan(lambda total, item: (total + function(item), None), zero, items)[0]


def tile_count(total: int, size: int) -> int:
    return -(-total // size)


def overlapping_tile(arrays: Any, count: int, number: Any) -> tuple[Any, Any, Any]:
    """One of `count` tiles, read in place by NumPy or JAX: where it starts, its rows, and which of them are its own.

    The last tile overlaps the one before, to be as long.
    """
    xp, total = jnp if isinstance(number, Array) else np, len(jax.tree.leaves(arrays)[0])
    length = tile_count(total, count)
    start = xp.minimum(number * length, total - length)

    def cut(rows: Any) -> Any:
        return rows[start : start + length] if xp is np else lax.dynamic_slice_in_dim(rows, start, length)

    return start, jax.tree.map(cut, arrays), start + xp.arange(length, dtype=np.int32) >= number * length


def weighted_sums(kernel: Tileable, xs: Array, ys: Array, weights: Array) -> Array:
    """Σⱼ weightsⱼ k(xᵢ, yⱼ) for every i. Each device sums its own rows of `ys`."""
    return on_each_device(
        lambda rows, shared: _local_sums(*shared, *rows), row_mesh(ys), (ys, weights), (kernel, xs), returns_rows=False
    )


def _local_sums(kernel: Tileable, xs: Array, ys: Array, weights: Array) -> Array:
    side = side_for(kernel, xs, ys)
    count = tile_count(len(ys), side * max(1, side // len(xs) // 8))

    if count == 1:
        return map_tiles(lambda xs: kernel.row_sums(xs, ys, weights), xs, side)
    tiles = _tiles(ys, weights, count)

    def over_all_tiles(xs: Array) -> Array:
        start = jnp.zeros(len(xs), weights.dtype)
        return _sum_in_turn(lambda tile: kernel.row_sums(xs, *tile), start, tiles)

    return map_tiles(over_all_tiles, xs, side)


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
    side = side_for(kernel, rows, rows)
    if len(rows) <= 2 * side:
        return _local_sums(kernel, rows, rows, weights)
    # With an odd count, pairing each tile with the next count // 2, cyclically, meets every pair once.
    count = tile_count(len(rows), side) | 1
    tiles, tile_weights = _tiles(rows, weights, count)

    def both_ways(pair: tuple[Array, Array, Array, Array]) -> tuple[Array, Array]:
        xs, x_weights, ys, y_weights = pair
        return kernel.reduce_tile(xs, ys, lambda values: _weighted_both_ways(values, x_weights, y_weights))

    def at_offset(offset: Array) -> Array:
        pairs = tiles, tile_weights, jnp.roll(tiles, -offset, 0), jnp.roll(tile_weights, -offset, 0)
        forward, backward = _map_in_turn(both_ways, pairs)
        return forward + jnp.where(offset > 0, jnp.roll(backward, offset, 0), 0)

    totals = _sum_in_turn(at_offset, jnp.zeros_like(tile_weights), jnp.arange(count // 2 + 1))
    return totals.reshape(-1)[: len(rows)]


def _weighted_both_ways(values: Array, x_weights: Array, y_weights: Array) -> tuple[Array, Array]:
    """Weighted sums along the rows and down the columns."""
    times = functools.partial(jnp.matmul, precision="highest")
    x_weights, y_weights = x_weights.astype(values.dtype), y_weights.astype(values.dtype)
    if values.dtype != jnp.float32:
        return times(values, y_weights), times(x_weights, values)
    # A product adds down a column one term at a time. Short runs lose a tenth as much, and take no longer.
    runs = times(x_weights.reshape(-1, 1, _RUN), values.reshape(-1, _RUN, len(y_weights)))
    return times(values, y_weights), runs.sum((0, 1))


def _tiles(rows: Array, weights: Array, count: int) -> tuple[Array, Array]:
    """`count` equal tiles, which in float32 are whole runs."""
    parts = count * (_RUN if rows.dtype == jnp.float32 else 1)
    padded = split_rows(rows, parts), split_rows(weights, parts, weightless=True)
    return padded[0].reshape(count, -1, rows.shape[1]), padded[1].reshape(count, -1)
