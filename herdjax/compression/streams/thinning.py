"""Many weighted rows, cut down to a sample with the same moments. It is all NumPy, so no size needs compiling.

A row is kept with probability min(1, its rate), and its weight is divided by that. So a row that an earlier round made
heavy stays until the rest have caught up, and many rounds add no more variance than one. The draw is systematic along
a curve through the rows, which in few dimensions is far more even than a random one.

The weights are Horvitz and Thompson's, and are then calibrated. `compression/sampling.py` draws the pool by another
method, because it must also run under `jit` on sharded rows, where nothing can be sorted.

Source: Horvitz and Thompson, "A generalization of sampling without replacement from a finite universe" (1952).
"""

from typing import Any, NamedTuple

import numpy as np

from herdjax.compression.hashing import fingerprints
from herdjax.compression.scaling import Scaling, principal_axes
from herdjax.compression.streams.calibration import ROWS_PER_TERM, calibrated
from herdjax.numerics.sampling import resampled
from herdjax.numerics.whitening import SINGULAR

ORDERED_AXES = 8  # a sample's rows are too few to be spread evenly along more
_PLACE_BITS, _MOST_AXIS_BITS = 32, 20  # of a row's sort key; its fingerprint fills the rest
_REACH = 2.0  # standard deviations of a column, within which the curve has half of its cells along each axis
_TILE = 2**15  # values; NumPy's temporaries then stay in the cache

# Half the rates follow the weights, which bounds the variance. The rest go to what a summary must not miss.
_FAR_SHARE = 0.35  # by Mahalanobis' distance, which also finds rare labels and rows that break a relation
_CELL_SHARE, _ROWS_PER_CELL = 0.15, 16  # evenly to the occupied cells, for a rare cluster among the others
_STRATA_SHARE = 0.2  # of all that, evenly to the strata
ROWS_PER_STRATUM = 8  # in a sample, at least: that share then gives each stratum over one row


class Thinned(NamedTuple):
    indices: np.ndarray  # ascending
    masses: np.ndarray  # with the same total as before, in each stratum


@np.errstate(all="ignore")  # hashes overflow, and unused strata have no total
def thin(
    rows: np.ndarray,
    masses: np.ndarray,
    strata: np.ndarray,
    focus: np.ndarray,
    size: int,
    copies: int,
    rng: np.random.Generator,
) -> Thinned:
    """A weighted sample of `size` distinct rows. If there are no more than that, their masses are exact.

    Args:
        rows: Of shape (N, d).
        masses: A positive weight for each row.
        strata: A code from zero for each row. Rows in different strata are distinct.
        focus: A positive factor on each row's chance of being drawn. Its mass makes up for that.
        size: How many distinct rows to keep.
        copies: A row with a share w of the mass keeps ⌈w · copies⌉ of its copies, and at least one. A summary with
            equal weights uses a heavy row several times, and needs another copy for each use.
        rng: The source of the draw.
    """
    total = np.sum(masses / (unit := masses.max()))
    shares = np.maximum(masses / unit / total, np.finfo(float).tiny)
    standardized, identities = _by_columns(rows, strata)
    for column in standardized.T:  # one at a time, since fresh memory for whole tables would cost more than the work
        column[:] = Scaling.of(column[:, None], shares).apply(column[:, None])[:, 0]
    whitened, spreads = _on_axes(standardized, shares, size)
    points = standardized if whitened is None else whitened

    places = _places(points, spreads)
    order = np.argsort(places | identities & np.uint64(2**_PLACE_BITS - 1))  # copies come side by side
    if strata.any():  # NumPy sorts short integers in linear time
        order = order[np.argsort(strata.astype(np.min_scalar_type(strata.max()))[order], stable=True)]
    starts = np.flatnonzero(np.r_[True, np.diff(identities[order]) != 0])
    firsts, drawn = order[starts], np.arange(len(starts))
    weights = own = np.add.reduceat(shares[order], starts)
    if len(starts) > size:
        aims = own if np.ptp(focus) == 0 else np.add.reduceat((shares * (focus / focus.max()))[order], starts)
        distances = np.einsum("ij,ij->i", points, points)[firsts]
        chances = _chances(_rates(aims, distances, places[firsts], strata[firsts], size), size)
        drawn = _systematic(chances, rng)
        sample, totals = firsts[drawn], np.bincount(strata, shares)
        weights = _with_totals(own[drawn] / chances[drawn], strata[sample], totals)
        if whitened is not None:
            weights = calibrated(standardized, whitened, shares, sample, weights, strata[sample])
            weights = _with_totals(weights, strata[sample], totals)  # mends only rounding

    lengths = np.diff(starts, append=len(rows))[drawn]
    counts = np.clip(np.ceil(weights * copies), 1, lengths)
    members, owners = _some_copies(order, starts[drawn], lengths, counts, shares, rng)
    return Thinned(members, (weights / counts * total * unit)[owners])


def _some_copies(
    order: Any, starts: Any, lengths: Any, counts: Any, shares: Any, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """`counts` rows from each of these runs of `order`, ascending, and the run of each.

    Copies may differ in columns that are not matched, so they race by weight.
    """
    owners = np.repeat(np.arange(len(starts)), lengths)
    ranks = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
    members = order[starts[owners] + ranks]
    parts = shares[members] / np.bincount(owners, shares[members])[owners]
    times, won = rng.exponential(size=len(members)), ranks < counts[owners]
    members = members[np.argsort(2.0 * owners + times / (times + parts))][won]  # by run, and then by times / parts
    return np.sort(members), owners[won][np.argsort(members)]


def _on_axes(standardized: Any, shares: Any, size: int) -> tuple[Any, np.ndarray]:
    """The rows in standard units along their principal axes, and those units.

    The rows are None, so that the sample is not calibrated, if all are equal or it is too small to match the mean of
    every column.
    """
    if ROWS_PER_TERM * standardized.shape[1] > size or not standardized.any():
        return None, np.ones(standardized.shape[1])
    variances, directions = principal_axes((standardized.T * shares) @ standardized)
    spreads = np.sqrt(variances[variances > SINGULAR])
    return ((directions[:, : len(spreads)] / spreads).T @ standardized.T).T, spreads


def _by_columns(rows: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A copy in which NumPy's inner loops run along the long axis, and numbers that are equal for copies of a row."""
    copy: Any = np.empty(rows.shape, order="F")
    identities, step = strata.astype(np.uint64), max(_TILE // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        some = slice(start, start + step)
        copy[some] = rows[some]
        identities[some] += fingerprints(copy[some])
    return copy, identities


def _places(points: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Places along Morton's curve, in the leading bits: those of the first few coordinates, interleaved."""
    axes = min(points.shape[1], ORDERED_AXES)
    bits = min(_PLACE_BITS // axes, _MOST_AXIS_BITS)
    spaced, places = np.zeros(1, np.uint64), np.zeros(len(points), np.uint64)
    for bit in range(bits):
        spaced = np.r_[spaced, spaced | np.uint64(1 << (64 - axes * (bits - bit)))]
    for axis in range(axes):
        squashed = points[:, axis] / (np.abs(points[:, axis]) + _REACH / units[axis])
        places |= (spaced << (axes - 1 - axis)).take(((squashed + 1) * 2 ** (bits - 1)).astype(int), mode="clip")
    return places


def _rates(weights: np.ndarray, distances: np.ndarray, places: np.ndarray, strata: np.ndarray, size: int) -> np.ndarray:
    """How much each row should be drawn, as shares that sum to 1. The rows are distinct, and in the curve's order.

    `distances` are squared ones from the centre, and `places` are the rows' Morton codes.
    """
    # Neighbours whose codes differ in a high bit lie across a coarse border, so the largest XORs cut the cells.
    jumps, count = places[1:] ^ places[:-1], size // _ROWS_PER_CELL
    cells = np.r_[0, np.cumsum(jumps > np.partition(jumps, -count)[-count])]
    rates = (1 - _FAR_SHARE - _CELL_SHARE) * weights / weights.sum() + _CELL_SHARE * _evened(weights, cells)
    rates += _FAR_SHARE * weights * distances / (weights @ distances + np.finfo(float).tiny)
    return (1 - _STRATA_SHARE) * rates + _STRATA_SHARE * _evened(rates, strata)


def _evened(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Scaled to a total of 1, of which each group has the same."""
    totals = np.bincount(groups, weights)
    return weights / (totals * np.count_nonzero(totals))[groups]


def _with_totals(weights: np.ndarray, strata: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return weights / np.bincount(strata, weights)[strata] * totals[strata]


def _chances(rates: np.ndarray, size: int) -> np.ndarray:
    """min(1, c · rates), with the c at which they add up to `size`."""
    parted = np.partition(rates, -size)
    top = np.sort(parted[-size:])
    scales = np.arange(1, size + 1) / (parted[:-size].sum() + np.cumsum(top))  # if all above that row are certain
    return np.minimum(scales[np.flatnonzero(scales * top <= 1)[-1]] * rates, 1)


def _systematic(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    unsure, drawn = np.where(chances < 1, chances, 0), chances >= 1
    drawn[resampled(unsure, round(unsure.sum()), 1 - rng.random())] = True
    return np.flatnonzero(drawn)
