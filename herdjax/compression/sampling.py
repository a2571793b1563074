"""A weighted sample of distinct rows that misses no far cluster.

Rows race with exponential clocks, and the earliest arrivals are the sample. Copies of a row race as one row with the
sum of their rates. Given the time τ of the first arrival left out, a row of rate p is in with probability
1 − exp(−pτ), and its mass divided by that is an unbiased weight (Cohen and Kaplan, "Summarizing data using
bottom-k sketches", 2007).

The earliest arrivals are found through hash tables, since a scatter on sharded rows is a local scatter and one
reduction, whereas a sort or a cumulative sum gathers the rows.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, UInt64

from herdjax.compression.hashing import exponentials, fingerprints, scramble
from herdjax.compression.scaling import Scaling
from herdjax.numerics.arrays import (
    like_rows,
    map_over_rows,
    namespace,
    scan,
    segment_min,
    segment_sum,
    sort_by,
    take_rows,
)
from herdjax.numerics.tiles import tile_count

ANCHOR_ROUNDS, ANCHORS_PER_ROUND = 4, 8  # each round is a pass over the rows, and k-means|| needs only a few
# With a slot for each row sought, the share of them that collisions have kept out goes 0.37, 0.06, 2e-3, 2e-6, 1e-12.
TABLES = 5
LEAST_SLOTS = 1024  # in a smaller table, chance could keep out far more than those shares
SORTED_ROWS = 2048  # place a quantile to about 1%; the share beyond it is then counted over all the rows
_NEVER = np.uint64(2**64 - 1)


class Sample(NamedTuple):
    """Distinct rows in order of arrival. Slots past the last distinct row repeat the first, with no mass."""

    indices: Int[Array, " size"]
    mass: Float[Array, " size"]  # the row's exact share of the data, its copies included
    weights: Float[Array, " size"]  # with these the sample stands for all the rows; they sum to 1


def covering_rates(
    rows: Float[Array, "rows dim"], scaling: Scaling, weights: Float[Array, " rows"], seed: UInt64[Array, ""]
) -> Float[Array, " rows"]:
    """Sampling rates: half by weight, and half by weight times squared distance from the rows drawn so far.

    This is k-means|| seeding (Bahmani and others, "Scalable k-means++", 2012), averaged over its rounds. A cluster that
    no anchor has reached ends with a large share, and one that an anchor did reach had a large share in that round.
    """
    xp = namespace(rows)
    slots = xp.arange(len(weights)) % ANCHORS_PER_ROUND

    def norms_of(scaling: Scaling, rows: Array, weights: Array) -> Array:
        return scaling.apply(rows, weights) ** 2 @ np.ones(rows.shape[1])

    def nearest(shared: tuple[Scaling, Array], rows: Array, weights: Array) -> Array:
        """The least squared distance from an anchor, less the row's own squared norm."""
        scaling, anchors = shared
        beyond = xp.sum(anchors**2, axis=1)[:, None] - (2 * anchors) @ scaling.apply(rows, weights).T
        return functools.reduce(xp.minimum, beyond)

    def share(distances: Array) -> Array:
        return weights * distances / (weights @ distances + 1e-12)

    def add_anchors(state: tuple[Array, Array], turn: Array) -> tuple[tuple[Array, Array], None]:
        distances, shares = state
        arrivals = _arrivals(share(distances), scramble(seed, turn))
        winners = _row(segment_min(arrivals, slots, ANCHORS_PER_ROUND))
        anchors = scaling.apply(take_rows(rows, winners), take_rows(weights, winners))
        distances = xp.clip(norms + map_over_rows(nearest, (scaling, anchors), (rows, weights)), 0, distances)
        return (distances, shares + share(distances)), None

    norms = map_over_rows(norms_of, scaling, (rows, weights))
    (_, shares), _ = scan(add_anchors, (norms, share(norms)), xp.arange(ANCHOR_ROUNDS))
    return weights + shares / (ANCHOR_ROUNDS + 1)


def sample_distinct(
    rows: Float[Array, "rows dim"],
    weights: Float[Array, " rows"],
    rates: Float[Array, " rows"],
    size: int,
    seed: UInt64[Array, ""],
    tags: Array | None = None,
) -> Sample:
    """Up to `size` distinct rows. If there are no more than that, these are all of them, with exact weights."""
    xp, slots = namespace(rows, seed), max(size, LEAST_SLOTS)
    identities, arrivals = fingerprints(rows, tags), _arrivals(rates, seed)
    unseated = TABLES * slots

    def fill_table(seats: Array, table: Array) -> tuple[Array, Array]:
        slot = ((scramble(identities, table) >> 32) * slots >> 32).astype(np.int32)
        waiting = seats == unseated
        winners = segment_min(xp.where(waiting, arrivals, _NEVER), slot, slots)
        seated = waiting & (identities == take_rows(identities, _row(winners))[slot])
        return xp.where(seated, table * slots + slot, seats), winners

    seats = like_rows(xp.full(len(rows), unseated, np.int32), rows)
    seats, winners = scan(fill_table, seats, xp.arange(TABLES, dtype=np.int32))
    earliest = xp.sort(winners.ravel(), stable=False)[: size + 1]
    cutoff = xp.minimum(earliest[size], xp.min(xp.where(seats == unseated, arrivals, _NEVER)))
    present = earliest[:size] < cutoff
    indices = _row(xp.where(present, earliest[:size], earliest[0]))
    taken = take_rows(seats, indices)
    mass, rate = (segment_sum(x, seats, unseated)[taken] for x in (weights, rates))
    inclusion = xp.where(cutoff == _NEVER, 1.0, -xp.expm1(-rate * _time(cutoff)))
    unbiased = xp.where(present, mass / inclusion, 0.0)
    return Sample(indices, xp.where(present, mass, 0.0), unbiased / unbiased.sum())


def sample_quantiles(rows: Float[Array, "rows dim"], sample: Sample, levels: Any) -> Float[Array, "levels dim"]:
    """The least value in each column with `level` of the weight at or below it, judged by part of the sample."""
    xp, some = namespace(rows), slice(None, None, tile_count(len(sample.indices), SORTED_ROWS))
    columns, weights = take_rows(rows, sample.indices[some]).T, sample.weights[some]
    values, ordered = sort_by(columns, xp.broadcast_to(weights[None], columns.shape), stable=False)
    below = xp.cumsum(ordered, axis=1) / weights.sum()
    # The margin keeps rounding from deciding where a level falls exactly on a row.
    _, places = scan(lambda _, level: (None, xp.sum(below < level - 1e-12, axis=1)), None, xp.asarray(levels))
    return xp.take_along_axis(values.T, places, axis=0)


def _arrivals(rates: Array, seed: Array) -> Array:
    """Each row's arrival time above its index, in one integer that orders by time: a minimum then names its row."""
    xp = namespace(rates, seed)
    times = xp.minimum(exponentials(seed, len(rates)) / rates, np.finfo(np.float32).max).astype(np.float32)
    high = times.view(np.uint32).astype(np.uint64)
    return xp.where(rates > 0, high << 32 | xp.arange(len(rates), dtype=np.uint64), _NEVER)


def _row(arrival: Array) -> Array:
    return namespace(arrival).where(arrival == _NEVER, 0, arrival.astype(np.uint32)).astype(np.int64)


def _time(arrival: Array) -> Array:
    return (arrival >> 32).astype(np.uint32).view(np.float32).astype(np.float64)
