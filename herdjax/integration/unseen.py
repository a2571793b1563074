"""The error owed to what no run has seen, which no model of the runs can know."""

from functools import cached_property
from itertools import chain

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.integration.models.model import FEWEST_VALUES
from herdjax.integration.models.warps import has_underflowed
from herdjax.integration.spaces import Space
from herdjax.measures.charts import EDGE

_REGION_DEVIATIONS = 0.4  # where f was not seen, its mean may be off by its standard deviation, one time in a hundred
_CHANCE_GAP = 4.0  # n random points leave more than this over n beyond them at an end less than one time in fifty
_EVENT_VALUES = 3  # an output with no more distinct values than this counts events

# A value that the others did not predict may hold over any mass up to a run's share, 1/n, of which this is the
# standard deviation. But it holds over no more than a few times the mass that is nearest to it.
_MISSED_SHARE, _MISSED_CELLS = 12**-0.5, 3.0

_BAND = 0.3  # standard deviations: the half-width of a band that holds a quarter of the mass
_SHUFFLES, _SIGNIFICANCE = 500, 0.02


class Unseen:
    """What the points of some results leave out. `missing` are sets of points without one: first, those that failed."""

    def __init__(self, space: Space, coordinates: np.ndarray, missing: list[np.ndarray]) -> None:
        self.space, self.coordinates, self.missing = space, coordinates, missing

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

    @property
    def missed_mass(self) -> float:
        """The standard deviation of the mass that all the runs missed, under Jeffreys' prior."""
        return 0.5**0.5 / len(self.coordinates)

    def constant_std(self, values: np.ndarray) -> np.ndarray:
        """For outputs that have had one value: the mass where they may differ, times their size or else 1."""
        mass = np.hypot(self.missed_mass, self._untried + self._region_mass / 2)
        return mass * np.where(values == 0, 1, np.abs(values))

    def std(self, values: np.ndarray, is_modelled: np.ndarray) -> np.ndarray:
        """For outputs that vary: from levels never tried, regions without a result, and the edges of events."""
        count, sizes = len(values), np.abs(values).max(0)
        # An event's edge lies somewhere between the runs, so its probability is unsure by half a run's share.
        std = np.hypot(self._untried * sizes, (is_modelled & is_event(values)) * np.ptp(values, axis=0) / (2 * count))
        # Too few values from the foot of a peak say no more of its height than zeros do.
        is_peak = has_underflowed(values)
        is_unresolved = is_peak & (np.count_nonzero(values, axis=0) < FEWEST_VALUES)
        std = np.hypot(std, is_unresolved * self.constant_std(np.maximum(sizes, 1)))
        if self._region_mass:
            scaled = values / sizes
            deviations = sizes * np.sqrt(self.cells @ (scaled - self.cells @ scaled) ** 2)
            if not len(self.failed):  # points that close in on a peak leave its far slopes, which hold little
                deviations[is_peak] = np.minimum(deviations, np.abs(self.cells @ values))[is_peak] / count
            std = np.hypot(std, _REGION_DEVIATIONS * self._region_mass * deviations)
        return std

    def missed_region_variance(self, loo_residuals: np.ndarray) -> np.ndarray:
        """The integral's variance from regions that only one run has touched, such as a steep rise in a tail.

        A model gives a point in a tail little weight, but a surprising value there may hold over much more mass.
        """
        masses = np.minimum(_MISSED_SHARE / len(self.coordinates), _MISSED_CELLS * (self.cells + EDGE))
        terms = (masses[:, None] * loo_residuals) ** 2
        # Where it stands alone the model gives it next to no weight, so the mean of that mass is missing too.
        second, first = np.partition(terms, -2, axis=0)[-2:]
        return terms.sum(0) + 2 * (first - second)

    @cached_property
    def _beyond(self) -> np.ndarray:
        return self.space.beyond(self.coordinates)

    @cached_property
    def _untried(self) -> float:
        return self.space.untried(self.coordinates)

    @cached_property
    def cells(self) -> np.ndarray:
        """The mass that each result stands for."""
        return self._nearest_masses(self.coordinates)

    @cached_property
    def _region_mass(self) -> float:
        """Of the ends that the points keep further from than chance would have it, or of where runs fail."""
        gaps = self._beyond[self._beyond > (_CHANCE_GAP + np.log(self.space.dim)) / len(self.coordinates)].sum()
        return max(gaps, *self._failing_masses)

    @cached_property
    def _failing_masses(self) -> list[float]:
        return [self._failing_mass(failed) if len(failed) else 0.0 for failed in self.missing]

    def _failing_mass(self, failed: np.ndarray) -> float:
        points = np.vstack([self.coordinates, failed])
        has_failed = np.arange(len(points)) >= len(self.coordinates)
        return _depends_on_place(points / self.space.spread, has_failed) * (self._nearest_masses(points) @ has_failed)

    def _nearest_masses(self, points: np.ndarray) -> np.ndarray:
        """The mass that is nearer to each point than to any other."""
        (sample, masses), spread = self.space.sample, self.space.spread
        return np.bincount(cdist(sample / spread, points / spread).argmin(1), masses, len(points))


def is_event(values: np.ndarray) -> np.ndarray:
    return (np.diff(np.sort(values, axis=0), axis=0) > 0).sum(0) < min(_EVENT_VALUES, len(values) / 4)


def _depends_on_place(points: np.ndarray, has_failed: np.ndarray) -> bool:
    """A permutation test. The energy distance sees failures to one side, and each input's kernel sees a band."""
    rng = np.random.default_rng(0)
    labels = np.array([has_failed, *(rng.permutation(has_failed) for _ in range(_SHUFFLES))]) - has_failed.mean()
    kernels = (np.exp(-np.abs(column[:, None] - column) / _BAND) for column in points.T)
    statistics = np.array([((labels @ kernel) * labels).sum(1) for kernel in chain([-cdist(points, points)], kernels)])
    statistics = ((statistics - statistics.mean(1, keepdims=True)) / (statistics.std(1, keepdims=True) + 1e-300)).max(0)
    # A lone failure can do no more than be the most extreme of the points.
    return bool(np.mean(statistics[1:] > statistics[0] + 1e-9) <= _SIGNIFICANCE)
