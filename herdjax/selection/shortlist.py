"""The next block from a pool: exact greedy steps on a shortlist of it.

An exact step updates the gain of every candidate. So for a block, the steps are taken among a few: the best of each
part of the pool, and some from all over it. The whole pool is then updated once, by a matrix product.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.numerics.device import on_cpu
from herdjax.numerics.sharding import row_mesh, rows_at_quantiles, take_rows
from herdjax.selection.criterion import Criterion
from herdjax.selection.schedule import Pace

Limit = int | Array | Callable[[Any], Array]  # on how many times each candidate is held, perhaps by the state
_UNROLL = 4  # steps to a turn on an accelerator, where counting the turns takes a quarter of the launches
GOLDEN = 0.6180339887498949  # its multiples, modulo 1, are as evenly spread as any number's
# Gains that rank below any real one. They are finite, so that they can carry an index.
_LAST_RESORT, _NEVER = -1e299, -1e300


def best_block(
    criterion: Criterion,
    state: Any,
    block: int,
    pace: Pace,
    limit: Limit | None = None,
    bonus: Array | None = None,
    also: Array | None = None,
) -> Array:
    """Positions in the pool, in greedy order by gain plus bonus. The shortlist includes `also`."""
    room = room_in(criterion, state, limit)
    gains = allowed(criterion.pool_gains(state) + (0 if bonus is None else bonus), room)
    if block == 1:
        return first_largest(gains)[None]
    count = pace.spread * block
    quantiles = (jnp.arange(count) + (state.picks.count + 1) * GOLDEN % 1) / count  # other ones for each block
    if limit is None:
        spread = (quantiles * len(gains)).astype(jnp.int32)
    else:  # by their room, so that they can fill a block if the pool can
        spread = rows_at_quantiles(jnp.clip(room, 0, count).astype(float), quantiles)
    winners = pace.winners_for(len(gains), criterion.n, block)
    members = [best_of_parts(gains, winners * block), spread]
    positions = jnp.concatenate(members if also is None else [*members, also])
    shortlist, pairs = criterion.shortlist(state, positions, block)
    bonuses = 0 if bonus is None else take_rows(bonus, positions)
    room = take_rows(room, positions)
    return greedy_steps(shortlist, pairs, positions, room, block, lambda step: bonuses, is_limited=limit is not None)


def greedy_steps(
    shortlist: Any,
    pairs: Array,
    positions: Array,
    room: Array,
    block: int,
    bonus: Callable[[Array], Array | float],
    *,
    is_limited: bool = True,
    swaps: bool = False,
) -> Array:
    """The positions that `block` steps choose. With `swaps`, step i first drops member i."""

    def advance(loop: tuple[Any, Array], step: Array) -> tuple[tuple[Any, Array], Array]:
        shortlist, room = loop
        if swaps:
            shortlist, room = shortlist.drop(pairs, step), room + (positions == positions[step])
        member = first_largest(allowed(shortlist.gains(step) + bonus(step), room))
        if is_limited:
            room -= (positions == positions[member]) & (room > 0)  # a candidate may be on the list twice
        return (shortlist.add(pairs, member, step), room), member

    steps = jnp.arange(block, dtype=jnp.int32)
    return positions[lax.scan(advance, (shortlist, room), steps, unroll=1 if on_cpu() else _UNROLL)[1]]


def room_in(criterion: Criterion, state: Any, limit: Limit | None) -> Array:
    """How many more times each candidate may be chosen, or −1 for one that never may."""
    limit = limit(state) if callable(limit) else limit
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
