"""A one-dimensional SciPy distribution as a block."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from herdjax.integration.spaces.base import EDGE
from herdjax.integration.spaces.coordinates import Block
from herdjax.integration.spaces.scipy_inputs import functions_of

_FARTHEST = 8.0  # normal coordinates beyond this have no probability left in float64
_STEEPEST_END = 20.0  # a quantile function steeper than this at an end is smoother in normal coordinates
_MOST_LEVELS = 256  # an input with more is modelled as a continuous one
_RAREST_LEVEL = 1e-12
_HEAVY_LUMP = 0.002  # a lighter one moves the mean by less than the error of a rule on lumps
_LEVEL_ROUNDING = 1e-3  # of the step between two levels: a number nearer than this to one is that level, rounded
_LARGEST = 1e300  # half of invgamma(0.001) lies past the largest float, and points must leave room to be added
_END = 1e-4  # the mass at each end over which the quantile function's slope is taken


class Marginal(Block):
    """A one-dimensional SciPy distribution, through its quantile function, or by the index of its `levels`."""

    dim = 1

    def __init__(self, distribution: Any, label: str) -> None:
        if (functions := functions_of(distribution)) is None:
            raise TypeError(
                f"{label} must be a one-dimensional SciPy distribution, such as scipy.stats.norm(0, 1), or a number, "
                f"not {distribution!r:.80}. Outside a Copula it may also be a multivariate_normal, a gaussian_kde or a "
                "herdjax measure: wrap draws as hj.Empirical(draws), and a fixed vector as hj.Dirac(vector)."
            )
        self.distribution, is_newer = distribution, hasattr(distribution, "icdf")
        self.below, self.above, self.quantile, self.upper_quantile = functions
        try:
            median = self.quantile(0.5)
        except TypeError:
            raise TypeError(f"{label} lacks its parameters. Give them, as in scipy.stats.gamma(2.0).") from None
        if np.ndim(median):
            raise ValueError(f"{label} has array parameters. Give one distribution for each input.")
        if not np.isfinite(median):
            raise ValueError(f"{label} has invalid parameters: its median is {median}. For a constant, give a number.")
        # All the newer distributions have a pmf, but a continuous one's may never return.
        self.is_discrete = hasattr(distribution, "pmf") and not (is_newer and np.isfinite(distribution.pdf(median)))
        self.mass = distribution.pmf if self.is_discrete else np.zeros_like
        self.low, near_low, near_high, self.high = self.quantile(np.array([0, _END, 1 - _END, 1]))
        steepness = max(near_low - self.low - bool(self.mass(near_low)), self.high - near_high) / _END
        width = self.high - self.low
        self.is_normal = not (np.isfinite(width) and steepness <= _STEEPEST_END * width)
        self.levels = self._find_levels(median) if self.is_discrete else None
        self.is_listed_whole = self.levels is not None and self.mass(self.levels[[0, -1]] + [-1, 1]).sum() == 0
        self.is_integer = self.is_discrete and not np.mod(median if self.levels is None else self.levels, 1).any()
        # Outside a bounded support, the quantile function runs on in a straight line.
        self._slopes = np.maximum([near_low - self.low, self.high - near_high], _END * width / _STEEPEST_END) / _END
        self._runs_on = not (self.is_normal or self.is_discrete)

    def at_quantiles(self, coordinates: np.ndarray) -> np.ndarray:
        """From uniform or normal coordinates."""
        return self._from_tails(coordinates) if self.is_normal else self.quantile(coordinates)

    def at_scores(self, scores: np.ndarray) -> np.ndarray:
        """From normal scores, whatever its own coordinate is."""
        return self._inside(self._from_tails(scores.clip(-_FARTHEST, _FARTHEST)))

    def to_scores(self, points: np.ndarray, farthest: float = _FARTHEST) -> np.ndarray:
        # Each level stands for the middle of its step.
        half = self.mass(points) / 2
        below, above = self.below(points) - half, self.above(points) + half
        return np.where(below < above, special.ndtri(below), -special.ndtri(above)).clip(-farthest, farthest)

    def snapped(self, scores: np.ndarray) -> np.ndarray:
        """`to_scores(at_scores(scores))`, for so many that a quantile of each would be slow."""
        if self.levels is None:
            return self.to_scores(self.at_scores(scores))
        return self.to_scores(self.levels)[np.searchsorted(self.below(self.levels[:-1]), special.ndtr(scores))]

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        if self.levels is not None:
            return _along(coordinates, np.arange(len(self.levels)), self.levels)
        points = self._inside(self.at_quantiles(inner := self.project(coordinates)))
        return points + (coordinates - inner) * self._slopes[(inner > 0).astype(int)] if self._runs_on else points

    def from_user(self, points: np.ndarray) -> np.ndarray:
        if self.levels is not None:
            places = _along(points, self.levels, np.arange(len(self.levels)))
            return np.where(np.abs(places - places.round()) < _LEVEL_ROUNDING, places.round() + 0.0, places)
        if self.is_normal:
            return self.to_scores(points)
        inner, below = points.clip(self.low, self.high), self.below(points) - self.mass(points) / 2
        return below + (points - inner) / self._slopes[(inner > self.low).astype(int)] if self._runs_on else below

    def project(self, coordinates: np.ndarray) -> np.ndarray:
        if self.levels is not None:
            return coordinates.round().clip(0, len(self.levels) - 1)
        return coordinates if self.is_normal else coordinates.clip(0, 1)

    @cached_property
    def is_lumpy(self) -> bool:
        """Whether some value holds much of its mass."""
        return self.levels is not None or self.lumps() is not None

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        variance = self.distribution.variance if hasattr(self.distribution, "icdf") else self.distribution.var
        return np.reshape(self.distribution.mean(), 1), np.reshape(variance(), (1, 1))

    def lumps(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Coordinates and masses that stand for an input without `levels`, if one value holds much of its mass.

        That value has one coordinate, so a continuous measure would put mass where no point can go.
        """
        scores = np.linspace(special.ndtri(EDGE), -special.ndtri(EDGE), _MOST_LEVELS)
        grid = scores if self.is_normal else special.ndtr(scores)
        ends = self.to_user(grid[[0, -1]])
        if not self.is_discrete and self.below(ends[0]) + self.above(ends[1]) < _HEAVY_LUMP:
            return None
        points = np.unique(self.to_user(grid))
        if self.is_discrete and self.mass(points).max() < _HEAVY_LUMP:
            return None
        cuts = np.concatenate([[0], self.below(points[:-1]), [1]])
        middles, masses = (cuts[1:] + cuts[:-1]) / 2, np.diff(cuts)
        coordinates = special.ndtri(middles) if self.is_normal else middles
        if not self.is_discrete:
            coordinates[[0, -1]] = self.from_user(ends)
        return coordinates[masses > 0], masses[masses > 0]

    def _from_tails(self, scores: np.ndarray) -> np.ndarray:
        tail = special.ndtr(-np.abs(scores))
        return np.where(scores < 0, self.quantile(tail), self.upper_quantile(tail))

    def _inside(self, points: np.ndarray) -> np.ndarray:
        ends = np.nextafter([self.low, self.high], [self.high, self.low]).clip(-_LARGEST, _LARGEST)
        return points if self.is_discrete else points.clip(*ends)

    def _find_levels(self, median: float) -> np.ndarray | None:
        if not np.isfinite(self.high - self.low):  # some quantile functions never return from far in a tail
            levels = median + np.arange(-_MOST_LEVELS, _MOST_LEVELS + 1)
            levels = levels[self.mass(levels) >= _RAREST_LEVEL]
            is_whole = self.mass(levels).sum() > 1 - _MOST_LEVELS * _RAREST_LEVEL
            return levels if is_whole and len(levels) <= _MOST_LEVELS else None
        levels, count = np.unique(self.quantile(np.linspace(_RAREST_LEVEL, 1 - _RAREST_LEVEL, 2 * _MOST_LEVELS))), 0
        while count < len(levels) <= _MOST_LEVELS:
            count = len(levels)
            following = self.quantile(np.minimum(self.below(levels) + _RAREST_LEVEL / 10, 1 - _RAREST_LEVEL))
            levels = np.union1d(levels, following)
        return levels if len(levels) <= _MOST_LEVELS else None


def _along(x: np.ndarray, knots: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The broken line through some points, which runs on past both ends."""
    if len(knots) == 1:
        return np.full(x.shape, heights[0], float)
    slopes, beyond = np.diff(heights) / np.diff(knots), x - x.clip(knots[0], knots[-1])
    return np.interp(x, knots, heights) + beyond * np.where(beyond < 0, slopes[0], slopes[-1])
