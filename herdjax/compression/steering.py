"""How `strata`, `keep` and `focus` steer the pool and the search, in NumPy or JAX.

Focus reweights the data: the search matches weight × focus, and each row's weight has its focus divided out again.
Strata and kept rows are demands on the choice. A steep term in the kernel holds each stratum's weight at its share.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from herdjax.compression.hashing import exponentials
from herdjax.compression.sampling import Sample, sample_quantiles
from herdjax.compression.scaling import Scaling
from herdjax.compression.steered_kernel import Targets
from herdjax.compression.table import Marks
from herdjax.numerics.arrays import like_rows, namespace, scan, segment_sum, sum_over_rows, take_rows
from herdjax.numerics.calibration import calibrate
from herdjax.selection.demands import Demands

LEAST_DENSITY = 0.2  # of the rows that a region would get with no focus; fewer did worse than random rows
# With a focus, the shares beyond these quantiles cost this much beside the means. Without them those shares were worse
# than random rows' in a wide table; at eight times the cost, a CVaR portfolio's regret was a third higher.
QUANTILES, QUANTILE_COST = np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97]), 0.004
_SURE = 1e20  # a sampling rate at which a row is certain to be in the pool
_EVEN_RATE = 0.5  # is shared evenly among the strata, beside the rate of about 2 that goes by weight and distance
_MARGIN = 1e-9  # keeps rounding from deciding a whole number of rows


def tags_of(marks: Marks | None) -> Any:
    """What tells equal rows apart: their strata, their focus, and being kept."""
    if marks is None:
        return None
    xp, (strata, kept, focus) = namespace(marks), marks
    places = None if kept is None else xp.where(kept, xp.arange(len(kept)), -1)
    return xp.stack([tag.astype(np.float64) for tag in (strata, places, focus) if tag is not None], axis=1)


def steered_width(marks: Marks | None, dim: int) -> int:
    """About how many numbers the keywords add to the description of a row of the pool."""
    if marks is None:
        return 0
    return dim * ((marks.strata is not None) + (marks.focus is not None) * (1 + len(QUANTILES)))


def densities(focus: Any, masses: Any) -> Any:
    """How many rows to spend for each unit of weight. Their mean is 1."""
    xp = namespace(focus, masses)
    focus = xp.where(masses != 0, focus, 0.0)
    focus = focus / focus.max()
    floored = xp.maximum(focus, LEAST_DENSITY * (masses @ focus))
    return floored / (masses @ floored)


def apportion(ideal: Any, least: Any, total: Any) -> Any:
    """The whole numbers nearest to `ideal`, in squares, that have the same `total` and are none below `least`."""
    xp = namespace(ideal, least, total)
    spare = -xp.sort(least - ideal)
    cut = xp.max((xp.cumsum(spare) + least.sum() - total) / xp.arange(1, len(ideal) + 1))
    exact = xp.maximum(ideal - cut, least)
    whole = xp.floor(exact + _MARGIN)
    ranks = xp.argsort(xp.argsort(whole - exact, stable=True))
    return (whole + (ranks < total - whole.sum())).astype(np.int32)


class Steering(NamedTuple):
    """Of all the rows, or of each stratum. Without strata, all rows are in the first."""

    marks: Marks
    masses: Array
    strata: Array
    kept: Array
    density: Array
    shares: Array
    least: Array  # how many rows each stratum must get
    feasible: Array  # which only a trace leaves in doubt
    has_free_rows: Array  # besides those that are kept or that a label needs

    @classmethod
    def of(cls, marks: Marks, masses: Array, n: Array, capacity: int, equal: bool) -> "Steering":
        xp, counted = namespace(masses), masses > 0
        strata = like_rows(xp.zeros(len(masses), np.int32) if marks.strata is None else marks.strata, masses)
        kept = like_rows(xp.zeros(len(masses), bool) if marks.kept is None else marks.kept, masses)
        density = xp.ones_like(masses) if marks.focus is None else densities(marks.focus, masses)
        feasible = xp.all(xp.where(counted, strata < capacity, ~kept))
        strata = xp.minimum(strata, capacity - 1)
        shares = segment_sum(masses, strata, capacity)
        least = xp.maximum(segment_sum(kept.astype(float), strata, capacity), (shares > 0) & (marks.strata is not None))
        feasible, has_free_rows = feasible & (least.sum() <= n), least.sum() < n
        if equal and marks.strata is not None:
            least = apportion(n * shares, least, n)
        return cls(marks, masses, strata, kept, density, shares, least.astype(np.int32), feasible, has_free_rows)

    def rates(self, rates: Array, seed: Array) -> Array:
        """Sampling rates that put the kept rows in the pool, and enough of each stratum to choose from."""
        xp, sure = namespace(rates), self.kept
        if self.marks.strata is not None:
            within = self.masses / xp.where(self.shares > 0, self.shares, 1)[self.strata]
            rates = rates + _EVEN_RATE * within / xp.sum(self.shares > 0)
            # A race within each stratum, in one sort. Times are below a half, with the kept rows first.
            times = 0.5 / (1 + within / exponentials(seed, len(rates)))
            order = xp.where(self.masses > 0, self.strata + xp.where(self.kept, 0.0, times), np.inf)
            ordered = xp.sort(order)
            lasts = xp.searchsorted(ordered, xp.arange(len(self.least), dtype=float)) + self.least - 1
            sure = (order <= ordered[xp.clip(lasts, 0, len(order) - 1)][self.strata]) & (self.masses > 0)
        return xp.where(sure, _SURE, rates)

    def demands(self, pool: Sample) -> Demands | None:
        if self.marks.strata is None and self.marks.kept is None:
            return None
        strata, kept = (take_rows(values.astype(np.int32), pool.indices) for values in (self.strata, self.kept))
        return Demands(strata, (kept > 0) & (pool.mass > 0), self.least)

    def own_masses(self, pool: Sample) -> Array:
        """The pool's shares of the data as it is."""
        return pool.mass / take_rows(self.density, pool.indices)

    def targets(self, rows: Array, scaling: Scaling, importance: Array, pool: Sample) -> Targets:
        """What optimal weights are to match besides the data as focus reweights it."""
        xp, count, dim = namespace(rows), len(self.shares), rows.shape[1]
        scale = (importance / xp.sqrt(xp.sum(importance**2)))[None]
        kept = take_rows(self.kept.astype(np.int32), pool.indices) > 0
        own = xp.where(kept, self.own_masses(pool), 0.0)
        density, strata, pooled = (take_rows(x, pool.indices) for x in (self.density, self.strata, rows))
        pooled, focus, stratified = scaling.apply(pooled), None, None
        if self.marks.focus is not None:
            spread = xp.sqrt(self.masses @ (self.density - 1) ** 2 + _MARGIN)
            centred = xp.hstack([pooled * scale, (density[:, None] - 1) / spread])
            unfocused = calibrate(pool.weights / density, centred, 0.0, _MARGIN, "chi2")
            beyond = self._beyond_quantiles(rows, pool._replace(weights=pool.weights / density), scale)
            focus = density, xp.hstack([centred, beyond]), unfocused
        if self.marks.strata is not None:
            shares = xp.where(self.shares > 0, self.shares, 1.0)

            def totals(scaling: Scaling, rows: Array, strata: Array, masses: Array) -> Array:
                return segment_sum(masses[:, None] * scaling.apply(rows, masses), strata, count)

            centres = sum_over_rows(totals, scaling, (rows, self.strata), self.masses, dim) / shares[:, None]
            stratified = strata, shares[strata], (pooled - centres[strata]) * scale
        first = xp.argsort(~kept, stable=True)[:count]
        floors = None if self.marks.kept is None else (first, own[first])
        return Targets(pool.weights, focus, stratified, floors)

    def _beyond_quantiles(self, rows: Array, pool: Sample, scale: Array) -> Array:
        """For the pool's rows, whether each column is past each quantile, less the share of the data that is."""
        xp, knots = namespace(rows), sample_quantiles(rows, pool, QUANTILES)

        def tile_shares(knots: Array, rows: Array, masses: Array) -> Array:
            return scan(lambda _, knot: (None, masses @ (rows > knot[None]).astype(float)), None, knots)[1]

        shares = sum_over_rows(tile_shares, knots, (rows,), self.masses, rows.shape[1])
        beyond = (take_rows(rows, pool.indices)[None] > knots[:, None]) - shares[:, None]
        gains = (QUANTILE_COST / len(QUANTILES) / (QUANTILES * (1 - QUANTILES))) ** 0.5
        return xp.hstack(list(beyond * gains[:, None, None] * scale[None]))

    def weights(self, found: Array, slots: Array, live: Array, pool: Sample) -> Array:
        """The search's weights, with the kept rows' own put back, and each stratum's made exactly its share."""
        xp, rows = namespace(found), pool.indices[slots]
        own = xp.where(live & (take_rows(self.kept.astype(np.int32), rows) > 0), self.own_masses(pool)[slots], 0.0)
        found = found * xp.maximum(1 - own.sum(), 0)
        if self.marks.strata is None:
            return own + found
        strata, count = take_rows(self.strata, rows), len(self.shares)
        left = xp.maximum(self.shares - segment_sum(own, strata, count), 0)
        sizes = xp.where(live, abs(found) + 1e-200, 0.0)
        parts = sizes / xp.maximum(segment_sum(sizes, strata, count), 1e-300)[strata]
        # For weights of one sign this rescales them, with no cancellation.
        signed = xp.where(found < 0, 2 * found, 0.0)
        return own + signed + parts * (left - segment_sum(signed, strata, count))[strata]
