"""Scores become weights on the draws, after which the draws are compressed like any others."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from herdjax.compression.table import Table
from herdjax.numerics.checks import is_traced
from herdjax.numerics.memory import require_memory
from herdjax.numerics.sharding import with_automatic_axes
from herdjax.numerics.transforms import frozen
from herdjax.numerics.unstable import eager_float64
from herdjax.stein import stein_tilt

# A draw with less of its own weight left is dropped, or the search could give a far outlier weight to move a moment.
_NEGLIGIBLE = 1e-6
_TILT_COPIES = 8  # four of the draws and four of their scores, in float64


def without_scores(table: Table) -> Table:
    """The table with weights under which its draws agree with its scores. Under a trace, a refusal makes them NaN."""
    if table.score_blocks is None:
        return table
    rows, dim = table.shape
    require_memory(
        _TILT_COPIES * rows * dim, f"Tilting {rows} draws of {dim} columns by their scores", "Thin them first"
    )
    parts = table.blocks, table.score_blocks, table.weights
    if is_traced(parts):
        return Table(table.blocks, table.importance, _traced_weights(parts, rows), None, table.marks)
    with eager_float64():
        weights = _tilted_weights(*jax.tree.map(_whole, parts))
    return Table(table.blocks, table.importance, table.weights if weights is None else weights, None, table.marks)


def effective_share(given: Table, tilted: Table) -> float:
    """The share of the draws that the tilted ones are worth: 1 / (1 + χ²), between the two sets of weights."""
    with eager_float64():
        before, after = (np.ones(t.shape[0]) if t.weights is None else _whole(t.weights) for t in (given, tilted))
    before, after = (weights[before > 0] / weights.max() for weights in (before, after))
    return float(after.sum() ** 2 / before.sum() / np.sum(after**2 / before))


def _tilted_weights(blocks: list[Any], score_blocks: list[Any], given: Any) -> np.ndarray | None:
    """None if the given weights stand."""
    weights, _, tilted = stein_tilt(np.hstack(blocks), np.hstack(score_blocks), given)
    if not tilted:
        return None
    given = np.ones(len(weights)) if given is None else given / given.max()
    return np.where(weights > _NEGLIGIBLE * given / given.sum(), weights, 0.0)


def _whole(values: Any) -> np.ndarray:
    """On this host, even if other hosts hold some of the rows."""
    if isinstance(values, Array) and not values.is_fully_addressable:
        values = jax.device_put(values, NamedSharding(values.sharding.mesh, P()))  # type: ignore[attr-defined]
    return np.asarray(values, np.float64)


def _traced_weights(parts: Any, rows: int) -> Array:
    leaves, structure = jax.tree.flatten(frozen(parts))
    result = jax.ShapeDtypeStruct((rows,), jnp.result_type(float))
    known = [None if is_traced(leaf) else leaf for leaf in leaves]  # passed to the callback, they might be rounded

    def on_host(*arrays: Any) -> np.ndarray:
        supply = iter(arrays)
        values = [np.asarray(next(supply) if leaf is None else leaf, np.float64) for leaf in known]
        blocks, score_blocks, given = jax.tree.unflatten(structure, values)
        given, refused = np.ones(rows) if given is None else given, np.full(rows, np.nan, result.dtype)
        if not all(np.isfinite(value).all() for value in values) or given.min() < 0 or not given.any():
            return refused
        try:
            weights = _tilted_weights(blocks, score_blocks, given)
        except ValueError:
            return refused
        return (given if weights is None else weights).astype(result.dtype)

    callback = with_automatic_axes(
        lambda *arrays: jax.pure_callback(on_host, result, *arrays, vmap_method="sequential")
    )
    return callback(*filter(is_traced, leaves))
