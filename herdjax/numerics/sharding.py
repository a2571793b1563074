"""Operations on rows that may be spread over devices. None of them gathers the rows on one."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def with_automatic_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let the compiler partition `function`, even where its arguments live on a mesh with explicit axes."""

    def wrapper(*arrays: Array) -> Any:
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*arrays)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=P())(*arrays)

    return wrapper


def row_mesh(rows: Array) -> Any:
    """The mesh whose devices share out the rows, or None if there is one device or they do not divide evenly."""
    mesh = jax.typeof(rows).sharding.mesh
    if mesh.empty or mesh.size == 1 or mesh.manual_axes or len(rows) % mesh.size:
        return None
    return mesh


def on_each_device(function: Callable[..., Any], mesh: Any, rows: Any, shared: Any, *, returns_rows: bool) -> Any:
    """`function(own rows, shared)` on each device. The results are joined as rows, or else summed."""
    if mesh is None:
        return function(rows, shared)
    axes = mesh.axis_names

    def local(rows: Any, shared: Any) -> Any:
        result = function(rows, shared)
        return result if returns_rows else lax.psum(result, axes)

    out_specs = P(axes) if returns_rows else P()
    return jax.shard_map(local, mesh=mesh, in_specs=(P(axes), P()), out_specs=out_specs, check_vma=False)(rows, shared)


def like_rows(values: Array, rows: Array) -> Array:
    """One value per row, kept on the same devices as the rows. Left alone, a constant would be replicated."""
    mesh = row_mesh(rows)
    return values if mesh is None else lax.with_sharding_constraint(values, NamedSharding(mesh, P(mesh.axis_names)))


def take_rows(rows: Array, indices: Array) -> Array:
    """`rows[indices]`, each device giving those it holds."""
    mesh = row_mesh(rows)
    if mesh is None:
        return rows[indices]

    def own(block: Array, indices: Array) -> Array:
        local = indices - lax.axis_index(mesh.axis_names) * len(block)
        held = jnp.expand_dims((local >= 0) & (local < len(block)), range(indices.ndim, indices.ndim + block.ndim - 1))
        return jnp.where(held, block[jnp.clip(local, 0, len(block) - 1)], 0)

    return on_each_device(own, mesh, rows, indices, returns_rows=False)


def rows_at_quantiles(weights: Array, quantiles: Array) -> Array:
    """The row that holds each quantile, in [0, 1), of the total weight. It never has weight zero."""
    mesh = row_mesh(weights)

    def own(block: Array, quantiles: Array) -> Array:
        # Whole numbers add up the same in any order, so the answer does not depend on the devices.
        running = jnp.cumsum(jnp.ceil(block).astype(jnp.int64))
        device = 0 if mesh is None else lax.axis_index(mesh.axis_names)
        totals = running[-1:] if mesh is None else lax.all_gather(running[-1], mesh.axis_names)
        before = jnp.where(jnp.arange(len(totals)) < device, totals, 0).sum()
        ranks = jnp.minimum((quantiles * totals.sum()).astype(jnp.int64), totals.sum() - 1) - before
        found = jnp.searchsorted(running, ranks, side="right") + device * len(block)
        return jnp.where((ranks >= 0) & (ranks < running[-1]), found, 0).astype(jnp.int32)

    counts = lax.stop_gradient(weights * (2.0**30 / weights.max()))
    return on_each_device(own, mesh, counts, quantiles, returns_rows=False)


def spread_rows(rows: Any, mesh: Mesh, *, weightless: bool = False) -> Array:
    """Pad the rows to a multiple of the device count, with zeros or copies of the last row, and shard them."""
    xp: Any = np if isinstance(rows, np.ndarray) else jnp
    padding = [(0, -len(rows) % math.prod(mesh.axis_sizes))] + [(0, 0)] * (rows.ndim - 1)
    with jax.enable_x64(True):  # float64 host data stays float64
        padded = xp.pad(rows, padding, mode="constant" if weightless else "edge")
        return jax.device_put(padded, NamedSharding(mesh, P(mesh.axis_names)))
