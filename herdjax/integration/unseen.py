"""The error owed to what no run has seen, which no model of the runs can know."""

from functools import cached_property
from itertools import chain

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.gp.conditioning import TINY
from herdjax.integration.budget import ROUNDING
from herdjax.integration.ensemble import Ensemble
from herdjax.integration.models.model import FEWEST_VALUES
from herdjax.integration.models.warps import has_underflowed
from herdjax.integration.spaces import Space
from herdjax.integration.weighting import nearest_masses

_REGION_DEVIATIONS = 0.4  # where f was not seen, its mean may be off by its standard deviation, one time in a hundred
_EVENT_VALUES = 3  # an output with no more distinct values than this counts events
_BAND = 0.3  # standard deviations: the half-width of a band that holds a quarter of the mass
_THINNEST = 3  # a wide design leaves the middle of an input so many times thinner than random points do
_SHUFFLES, _SIGNIFICANCE = 500, 0.02


class Unseen:
    """What the points of some results leave out. `missing` are sets of points without one: first, those that failed."""

    def __init__(self, space: Space, coordinates: np.ndarray, missing: list[np.ndarray]) -> None:
        self.space, self.coordinates, self.missing = space, coordinates, missing
        # The standard deviation of the mass that all the runs missed, under Jeffreys' prior.
        self.missed_mass = 0.5**0.5 / len(coordinates)

    @property
    def failed(self) -> np.ndarray:
        """The set that marks the largest region, or else the first."""
        return self.missing[np.argmax(self._failing_masses)]

    @cached_property
    def unprobed_mass(self) -> float:
        """Of the levels never tried, and beyond the outermost points as far as a design may go."""
        return float(self._beyond.sum()) + self._untried

    @cached_property
    def doubtful_mass(self) -> float:
        """The standard deviation of the mass that a model may put on the wrong side of any threshold unawares."""
        return float(np.hypot(self._untried, _REGION_DEVIATIONS * self._region_mass))

    def edge_masses(self, runs: np.ndarray) -> np.ndarray:
        """An event's edge lies somewhere between the runs, so its probability is unsure by half a run's share."""
        return (is_event(runs.T) & (np.ptp(runs, axis=1) > 0)) / (2 * len(self.coordinates))

    def error(self, ensemble: Ensemble, runs: np.ndarray, is_exact: np.ndarray) -> np.ndarray:
        """In each output's mean: from levels never tried, regions without a result, and the edges of events."""
        count, spreads = len(self.coordinates), ensemble.spreads
        sizes, is_peak = np.abs(runs).max(1), has_underflowed(runs.T)
        if not len(self.failed):  # points that close in on a peak leave its far slopes, which hold little
            spreads = np.where(is_peak, np.minimum(spreads, np.abs(ensemble.runs @ ensemble.cells)) / count, spreads)
        edge = ~is_exact * self.edge_masses(runs) * np.ptp(runs, axis=1)
        # An output that has had one value may differ from it by its size, if it has one. A few values from
        # the foot of a peak say little of its height.
        is_unresolved = is_peak & (np.count_nonzero(runs, axis=1) < FEWEST_VALUES)
        size = np.where(
            np.ptp(runs, axis=1) > 0, is_unresolved * sizes.clip(1), np.where(ensemble.has_size, ensemble.sizes, np.inf)
        )
        blind = size * np.hypot(self.missed_mass, self.doubtful_mass)
        untried = self._untried + ~is_exact * self.space.too_rare_to_try
        return np.hypot.reduce([untried * sizes, _REGION_DEVIATIONS * self._region_mass * spreads, edge, blind])

    @cached_property
    def _untried(self) -> float:
        return self.space.untried(self.coordinates)

    @cached_property
    def _region_mass(self) -> float:
        return max(self._gaps(), *self._failing_masses)

    def _gaps(self) -> float:
        """The mass of the stretches of each coordinate that hold no run, and are wider than chance would leave.

        Among n random points in d coordinates, some gap passes g with a probability of about n·d·(1 − g)ⁿ. A design
        that leans to the tails has fewer points than that between its outermost ones.
        """
        (count, dim), (sample, masses) = self.coordinates.shape, self.space.sample
        at_end, within = 1 - (_SIGNIFICANCE / (count * dim)) ** (np.array([1, _THINNEST]) / count)
        total = self._beyond[self._beyond > at_end].sum()
        for column, draws in zip(
            *(each.T[~self.space.is_discrete] for each in (self.coordinates, sample)), strict=True
        ):
            gaps = np.bincount(np.searchsorted(np.sort(column), draws), masses * ~np.isin(draws, column))[1:count]
            total += gaps[gaps > within].sum()
        return total

    @cached_property
    def _beyond(self) -> np.ndarray:
        return self.space.beyond(self.coordinates)

    @cached_property
    def _failing_masses(self) -> list[float]:
        return [self._failing_mass(failed) if len(failed) else 0.0 for failed in self.missing]

    def _failing_mass(self, failed: np.ndarray) -> float:
        points = np.vstack([self.coordinates, failed])
        has_failed = np.arange(len(points)) >= len(self.coordinates)
        is_region = _depends_on_place(points / self.space.spread, has_failed)
        return is_region * (nearest_masses(self.space, points, self.space.sample) @ has_failed)


def is_event(values: np.ndarray) -> np.ndarray:
    return (np.diff(np.sort(values, axis=0), axis=0) > 0).sum(0) < min(_EVENT_VALUES, len(values) / FEWEST_VALUES)


def _depends_on_place(points: np.ndarray, has_failed: np.ndarray) -> bool:
    """A permutation test. The energy distance sees failures to one side, and each input's kernel sees a band."""
    rng = np.random.default_rng(0)
    labels = np.array([has_failed, *(rng.permutation(has_failed) for _ in range(_SHUFFLES))]) - has_failed.mean()
    kernels = (np.exp(-np.abs(column[:, None] - column) / _BAND) for column in points.T)
    statistics = np.array([((labels @ kernel) * labels).sum(1) for kernel in chain([-cdist(points, points)], kernels)])
    statistics = ((statistics - statistics.mean(1, keepdims=True)) / (statistics.std(1, keepdims=True) + TINY)).max(0)
    # A lone failure can do no more than be the most extreme of the points.
    return bool(np.mean(statistics[1:] > statistics[0] + ROUNDING) <= _SIGNIFICANCE)
