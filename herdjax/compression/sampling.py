"""A weighted sample of distinct rows that misses no far cluster.

Rows race with exponential clocks, and the earliest arrivals are the sample. Copies of a row race as one row with the
sum of their rates. Given the time τ of the first arrival left out, a row of rate p is in with probability
1 − exp(−pτ), and its mass divided by that is an unbiased weight (a bottom-k sketch).

The earliest arrivals are found through hash tables, since a scatter on sharded rows is a local scatter and one
reduction, whereas a sort or a cumulative sum gathers the rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt64

from herdjax.compression.hashing import exponentials, fingerprints, scramble
from herdjax.numerics.sharding import like_rows, take_rows

ANCHOR_ROUNDS, ANCHORS_PER_ROUND = 4, 8
# With a slot for each row sought, the share of them that collisions have kept out goes 0.37, 0.06, 2e-3, 2e-6, 1e-12.
TABLES = 5
SORTED_ROWS = 2048
_NEVER = np.uint64(2**64 - 1)


class Sample(NamedTuple):
    """Distinct rows in order of arrival. Slots past the last distinct row repeat the first, with no mass."""

    indices: Int[Array, " size"]
    mass: Float[Array, " size"]  # the row's exact share of the data, its copies included
    weights: Float[Array, " size"]  # with these the sample stands for all the rows; they sum to 1


def covering_rates(
    standardized: Float[Array, "rows dim"], weights: Float[Array, " rows"], seed: UInt64[Array, ""]
) -> Float[Array, " rows"]:
    """Sampling rates: half by weight, and half by weight times squared distance from the rows drawn so far.

    This is k-means|| seeding, averaged over its rounds. A cluster that no anchor has reached ends with a large share,
    and one that an anchor did reach had a large share in that round.
    """
    norms = jnp.sum(standardized**2, axis=1)
    slots = jnp.arange(len(weights)) % ANCHORS_PER_ROUND

    def share(distances: Array) -> Array:
        return weights * distances / (weights @ distances + 1e-12)

    def add_anchors(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        distances, shares = state
        arrivals = _arrivals(share(distances), scramble(seed, turn))
        anchors = take_rows(standardized, _row(jax.ops.segment_min(arrivals, slots, ANCHORS_PER_ROUND)))
        nearest = norms + jnp.min(jnp.sum(anchors**2, axis=1)[None] - standardized @ (2 * anchors.T), axis=1)
        distances = jnp.clip(nearest, 0, distances)
        return distances, shares + share(distances)

    _, shares = jax.lax.fori_loop(0, ANCHOR_ROUNDS, add_anchors, (norms, share(norms)))
    return weights + shares / (ANCHOR_ROUNDS + 1)


def sample_distinct(
    rows: Float[Array, "rows dim"],
    weights: Float[Array, " rows"],
    rates: Float[Array, " rows"],
    size: int,
    seed: UInt64[Array, ""],
) -> Sample:
    """Up to `size` distinct rows. If there are no more than that, these are all of them, with exact weights."""
    slots = max(size, 1024)
    identities, arrivals = fingerprints(rows), _arrivals(rates, seed)
    unseated = TABLES * slots

    def fill_table(seats: Array, table: Array) -> tuple[Array, Array]:
        slot = ((scramble(identities, table) >> 32) * slots >> 32).astype(jnp.int32)
        waiting = seats == unseated
        winners = jax.ops.segment_min(jnp.where(waiting, arrivals, _NEVER), slot, slots)
        seated = waiting & (identities == take_rows(identities, _row(winners))[slot])
        return jnp.where(seated, table * slots + slot, seats), winners

    seats = like_rows(jnp.full(len(rows), unseated, jnp.int32), rows)
    seats, winners = jax.lax.scan(fill_table, seats, jnp.arange(TABLES, dtype=jnp.int32))
    earliest = jax.lax.sort(winners.ravel(), is_stable=False)[: size + 1]
    cutoff = jnp.minimum(earliest[size], jnp.min(jnp.where(seats == unseated, arrivals, _NEVER)))
    present = earliest[:size] < cutoff
    indices = _row(jnp.where(present, earliest[:size], earliest[0]))
    taken = take_rows(seats, indices)
    mass, rate = (jax.ops.segment_sum(x, seats, unseated)[taken] for x in (weights, rates))
    inclusion = jnp.where(cutoff == _NEVER, 1.0, -jnp.expm1(-rate * _time(cutoff)))
    unbiased = jnp.where(present, mass / inclusion, 0.0)
    return Sample(indices, jnp.where(present, mass, 0.0), unbiased / unbiased.sum())


def sample_quantiles(rows: Float[Array, "rows dim"], sample: Sample, levels: np.ndarray) -> Float[Array, "levels dim"]:
    """The least value in each column with `level` of the weight at or below it, judged by part of the sample."""
    some = slice(None, None, -(-len(sample.indices) // SORTED_ROWS))
    columns, weights = take_rows(rows, sample.indices[some]).T, sample.weights[some]
    values, ordered = jax.lax.sort((columns, jnp.broadcast_to(weights, columns.shape)), num_keys=1, is_stable=False)
    below = jnp.cumsum(ordered, axis=1) / weights.sum()
    # The margin keeps rounding from deciding where a level falls exactly on a row.
    places = jnp.sum(below[:, None, :] < levels[None, :, None] - 1e-12, axis=2)
    return jnp.take_along_axis(values, places, axis=1).T


def _arrivals(rates: Array, seed: Array) -> Array:
    """Each row's arrival time above its index, in one integer that orders by time: a minimum then names its row."""
    times = jnp.minimum(exponentials(seed, len(rates)) / rates, np.finfo(np.float32).max).astype(jnp.float32)
    high = jax.lax.bitcast_convert_type(times, jnp.uint32).astype(jnp.uint64)
    return jnp.where(rates > 0, high << 32 | jnp.arange(len(rates), dtype=jnp.uint64), _NEVER)


def _row(arrival: Array) -> Array:
    return jnp.where(arrival == _NEVER, 0, arrival.astype(jnp.uint32)).astype(jnp.int64)


def _time(arrival: Array) -> Array:
    return jax.lax.bitcast_convert_type((arrival >> 32).astype(jnp.uint32), jnp.float32).astype(jnp.float64)
