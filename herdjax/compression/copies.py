"""Rows that are equal. The search sees them as one; here they are told apart again."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.compression.hashing import exponentials, fingerprints, scramble, seed_of
from herdjax.compression.steering import tags_of
from herdjax.compression.table import Table
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.sharding import like_rows, on_each_device, row_mesh, take_rows
from herdjax.numerics.transforms import frozen, with_derivatives_of
from herdjax.numerics.unstable import is_float, is_traced

_SALT = 100  # past those of the search, so that the draws here are independent of its own


@functools.partial(in_float64, keeps_tables=True)
def spread_over_copies(
    table: Table, indices: Array, weights: Array, filled: Array, n: Array, key: Array
) -> tuple[Array, Array, Array]:
    """An equally weighted choice of `filled` rows, in which each repeat becomes another copy while there are any.

    Copies are drawn by weight without replacement. A choice that stopped short of n, since it had every distinct row,
    is lengthened as far as the copies go.
    """
    capacity, slots = len(indices), jnp.arange(len(indices))
    identities, masses = _identities(table)
    seed = seed_of(key, _SALT)

    def spread() -> tuple[Array, Array, Array]:
        chosen = take_rows(identities, jnp.where(slots < filled, indices, indices[0]))
        groups, own = _groups(identities, masses, chosen)
        copies = jax.ops.segment_sum(jnp.ones_like(groups), groups, capacity)
        count = jnp.minimum(n, filled * copies[own].min()).astype(filled.dtype)
        # In a shuffled order, since the first rows get one use more than the others.
        order = jnp.argsort(jnp.where(slots < filled, exponentials(scramble(seed, 0), capacity), jnp.inf))
        wanted = jnp.sort(jnp.where(slots < count, own[order[slots % filled]], capacity))
        times = exponentials(scramble(seed, 1), len(masses)) / masses
        racers = groups, like_rows(times, masses), like_rows(jnp.arange(len(masses)), masses)
        if (mesh := row_mesh(masses)) is not None:  # only each device's own winners leave it
            racers = on_each_device(_earliest, mesh, racers, wanted, returns_rows=True)
        winners = _earliest(racers, wanted)[2]
        first = jnp.searchsorted(wanted, wanted)
        picked = winners[first + (slots - first) % jnp.maximum(copies[jnp.minimum(wanted, capacity - 1)], 1)]
        picked = jnp.sort(jnp.where(slots < count, picked, len(masses))).astype(indices.dtype)
        # The sum is 1, or NaN where the data was bad.
        equal = jnp.where(slots < count, 1 / count.astype(float), 0.0) + 0 * weights.sum()
        return jnp.where(slots < count, picked, picked[0]), equal, count

    return lax.cond(has_repeats(indices, filled, n), spread, lambda: (indices, weights, filled))


def has_repeats(indices: Any, filled: Any, n: Any) -> Any:
    """Whether the first `filled` indices, which ascend, have fewer than n distinct values."""
    return (filled < n) | ((indices[1:] == indices[:-1]) & (np.arange(1, len(indices)) < filled)).any()


def with_gradients_of_copies(rows: Any, leaves: list[Any], axes: int, table: Table, indices: Array) -> Any:
    """`rows`, taken from `leaves`, each differentiated as the mean of the copies that it stands for.

    Rows that are equal need not move together: at zero weights, every scenario of a portfolio has the same return.
    """
    taken, structure = jax.tree.flatten(rows)
    moving = [place for place, leaf in enumerate(leaves) if is_traced(leaf) and is_float(leaf)]
    means = _means_of_copies([leaves[place] for place in moving], axes, frozen(table), indices) if moving else []
    for place, mean in zip(moving, means, strict=True):
        taken[place] = with_derivatives_of(taken[place], mean.astype(taken[place].dtype))
    return jax.tree.unflatten(structure, taken)


@functools.partial(in_float64, keeps_tables=True)
def _means_of_copies(leaves: list[Array], axes: int, table: Table, indices: Array) -> list[Array]:
    (identities, masses), n = _identities(table), len(indices)
    groups, own = _groups(identities, masses, take_rows(identities, indices))
    totals = jax.ops.segment_sum(masses, groups, n)[own]

    def mean(leaf: Array) -> Array:
        sums = jax.ops.segment_sum(masses[:, None] * leaf.reshape(len(masses), -1), groups, n)
        return (sums[own] / totals[:, None]).reshape(n, *leaf.shape[axes:])

    return [mean(leaf) for leaf in leaves]


def _identities(table: Table) -> tuple[Array, Array]:
    """For each row, a number that it shares only with its copies, and its mass."""
    return fingerprints(table.rows(), tags_of(table.marks)), table.masses()


def _groups(identities: Array, masses: Array, chosen: Array) -> tuple[Array, Array]:
    """A number below n that a chosen row shares with its copies: for all rows (n for the rest), and for the chosen."""
    known = jnp.sort(chosen)
    places = jnp.searchsorted(known, identities)
    is_copy = (known[jnp.minimum(places, len(known) - 1)] == identities) & (masses > 0)
    return jnp.where(is_copy, places, len(known)), jnp.searchsorted(known, chosen)


def _earliest(racers: tuple[Array, Array, Array], wanted: Array) -> tuple[Array, Array, Array]:
    """Of (group, time, row), the kth to arrive in each group at that group's kth place in the ascending `wanted`."""
    groups, times, rows = lax.sort(racers, num_keys=2)
    places = jnp.searchsorted(groups, wanted) + jnp.arange(len(wanted)) - jnp.searchsorted(wanted, wanted)
    held = jnp.minimum(places, len(groups) - 1)
    found = (places < len(groups)) & (groups[held] == wanted)
    return jnp.where(found, wanted, len(wanted)), times[held], rows[held]
