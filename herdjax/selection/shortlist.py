"""The next block from a pool: exact greedy steps on a shortlist, which is the best of each of many parts of the pool."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.numerics.sharding import row_mesh, rows_at_quantiles, take_rows
from herdjax.selection.criterion import Criterion

# Gains that rank below any real one. They are finite, so that they can carry an index.
_LAST_RESORT, _NEVER = -1e299, -1e300
_SPREAD = 3
_GOLDEN = 0.6180339887498949


def best_block(
    criterion: Criterion,
    state: Any,
    block: int,
    parts: int,
    limit: int | Array | None = None,
    bonus: Array | None = None,
    also: Array | None = None,
) -> Array:
    """Positions in the pool, best first. The shortlist has `parts` members for each of them, and those in `also`."""
    room = room_in(criterion, state, limit)
    gains = allowed(criterion.pool_gains(state) + (0 if bonus is None else bonus), room)
    if block == 1:
        return first_largest(gains)[None], None
    winners = best_of_parts(gains, parts[0] * block)
    positions = jnp.concatenate([winners, _spread(room, parts[1] * block, state.picks.count), *([] if also is None else [also])])
    shortlist, pairs = criterion.shortlist(state, positions, block)
    bonuses = 0 if bonus is None else take_rows(bonus, positions)
    return greedy_steps(shortlist, pairs, positions, take_rows(room, positions), block, lambda step: bonuses)


def _spread(room: Array, count: int, turn: Array) -> Array:
    """Candidates from all over the pool, other ones at each turn, with room for a third of `count` if the pool has."""
    places = jnp.arange(count) + turn * _GOLDEN % 1
    return rows_at_quantiles(jnp.clip(room, 0, count).astype(float), places / count)


def greedy_steps(
    shortlist: Any,
    pairs: Array,
    positions: Array,
    room: Array,
    block: int,
    bonus: Callable[[Array], Array | float],
    *,
    swaps: bool = False,
) -> Array:
    """The positions that `block` steps choose. With `swaps`, each step first drops the member of its own number."""

    def advance(loop: tuple[Any, Array], step: Array) -> tuple[tuple[Any, Array], Array]:
        shortlist, room = loop
        if swaps:
            shortlist, room = shortlist.drop(pairs, step), room + (positions == positions[step])
        gains = shortlist.gains(step)
        member = first_largest(allowed(gains + bonus(step), room))
        return (shortlist.add(pairs, member, step), room - ((positions == positions[member]) & (room > 0))), (member, gains[member])

    m, g = lax.scan(advance, (shortlist, room), jnp.arange(block, dtype=jnp.int32))[1]
    return positions[m], g


def room_in(criterion: Criterion, state: Any, limit: int | Array | None) -> Array:
    """How many more times each candidate may be chosen, or −1 for one that never may."""
    room = 2**30 if limit is None else jnp.maximum(limit - state.picks.uses, 0)
    return jnp.where(criterion.pool.eligible, room, -1).astype(jnp.int32)


def allowed(gains: Array, room: Array) -> Array:
    return jnp.where(room > 0, gains, jnp.where(room == 0, _LAST_RESORT, _NEVER))


def first_largest(values: Array) -> Array:
    """`argmax` of a vector. On a CPU it is two plain reductions, which XLA vectorises. NaN gives a valid index."""

    def in_two_passes(values: Array) -> Array:
        return jnp.where(values == values.max(), jnp.arange(len(values), dtype=jnp.int32), len(values) - 1).min()

    return lax.platform_dependent(values, cpu=in_two_passes, default=lambda values: lax.argmax(values, 0, jnp.int32))


def best_of_parts(gains: Array, parts: int) -> Array:
    """Along the last axis, the best position among those that are equal modulo `parts`."""
    length = gains.shape[-1]
    parts, index_bits = min(parts, length), (1 << length.bit_length()) - 1
    # Each gain carries its position in its last bits, so that a plain maximum is an argmax.
    index = lax.broadcasted_iota(jnp.int64, gains.shape, gains.ndim - 1)
    keys = lax.bitcast_convert_type(lax.bitcast_convert_type(gains, jnp.int64) & ~index_bits | index, jnp.float64)
    if gains.ndim == 1 and row_mesh(gains) is not None:  # reshaping would gather the rows
        best = jax.ops.segment_max(keys, index % parts, parts)
    else:
        padding = [(0, 0)] * (gains.ndim - 1) + [(0, -length % parts)]
        best = jnp.pad(keys, padding, constant_values=-jnp.inf).reshape(*gains.shape[:-1], -1, parts).max(-2)
    return jnp.minimum(lax.bitcast_convert_type(best, jnp.int64) & index_bits, length - 1).astype(jnp.int32)
