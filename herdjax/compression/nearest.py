"""The nearest of a summary's rows to each of many, a tile at a time."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from herdjax.compression.table import join_blocks
from herdjax.kernels import Kernel
from herdjax.numerics.arrays import map_over_rows
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.sharding import take_rows


class Centres(NamedTuple):
    """A summary's rows, and how far anything is from them."""

    own: list[Any]
    labels: Any
    weights: Any
    indices: Any  # of the summary's rows in the data, or −1
    units: Any  # of the columns that `compress` saw
    places: Any  # of each column among those, or −1
    importance: Any
    kernel: Kernel | None


def distances(centres: Centres, points: Any) -> Array:
    """Squared, from each point to each of the summary's rows, less a term that is the same for all of those."""
    if centres.kernel is None:
        return _euclidean(centres, points)
    own = join_blocks(centres.own)
    diagonal = centres.kernel.diagonal(own)  # without its common part, which would round away a far row's values
    return (diagonal - diagonal.min())[None] - 2 * centres.kernel.pairwise(points, own)


def _euclidean(centres: Centres, points: Any) -> Array:
    own = join_blocks(centres.own)
    units = jnp.where(centres.places >= 0, centres.units[centres.places], own.std(0) / centres.importance)
    if centres.kernel is not None:
        lengthscales = jnp.broadcast_to(centres.kernel.reach(), units.shape)
        units = jnp.where(jnp.isfinite(lengthscales), lengthscales, units)
    # A column in which the summary's rows are all alike is equally far from each of them.
    units = jnp.where((own != own[:1]).any(0) & (units > 0), units, jnp.inf)[None]
    own, points = (own - own[:1]) / units, (points - own[:1]) / units
    return (own**2).sum(1)[None] - 2 * points @ own.T


@functools.partial(in_float64, keeps_tables=True)
def nearest(centres: Centres, blocks: list[Array], labels: Array) -> tuple[Array, Array]:
    """Positions in the summary, and which of its rows are in the data where they were."""

    def on_tile(centres: Centres, *tile: Array) -> Array:
        points, theirs, ours = join_blocks(list(tile[:-1])), tile[-1][:, None], centres.labels[None]
        alike = (theirs == ours) | ((theirs != theirs) & (ours != ours))
        # A label that the summary lacks may go to any row. A row of no weight stands for no other.
        allowed = (alike | ~alike.any(1, keepdims=True)) & (centres.weights != 0)[None]
        found = distances(centres, points)
        if centres.kernel is not None:  # far enough out, it is zero for all of them
            found = jnp.where((allowed & (found != 0)).any(1, keepdims=True), found, _euclidean(centres, points))
        return jnp.argmin(jnp.where(allowed, found, jnp.inf), axis=1)

    count = len(centres.weights)
    found = map_over_rows(on_tile, centres, (*blocks, labels), count)
    places = jnp.maximum(centres.indices, 0)
    there, ours = take_rows(labels.astype(float), places), centres.labels.astype(float)
    is_own = (centres.indices >= 0) & ((there == ours) | (there != there))
    # The summary may hold its rows in float32.
    is_own &= jnp.isclose(
        join_blocks([take_rows(block, places) for block in blocks]), join_blocks(centres.own), rtol=1e-7, atol=0
    ).all(1)
    is_own &= jnp.diff(centres.indices, prepend=-1) != 0
    return found.at[jnp.where(is_own, places, len(found))].set(jnp.arange(count), mode="drop"), is_own
