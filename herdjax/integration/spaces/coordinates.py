"""Maps between the user's inputs and standard coordinates, which are uniform, standard normal or a level's index."""

from typing import Any, Protocol

import numpy as np
from scipy import special

from herdjax.integration.spaces.base import EDGE
from herdjax.measures import Gaussian, Independent, Measure, Uniform

_FARTHEST = 8.0  # normal coordinates beyond this have no probability left in float64
_STEEPEST_END = 20.0  # a quantile function steeper than this at an end is smoother in normal coordinates
_MOST_LEVELS = 256  # an input with more is modelled as a continuous one
_RAREST_LEVEL = 1e-12
_HEAVY_LUMP = 0.002  # a lighter one moves the mean by less than the error of a rule on lumps


class Block(Protocol):
    """Some inputs that are independent of the rest. Both maps take and return (n, dim) arrays."""

    dim: int
    is_normal: bool

    def to_user(self, coordinates: np.ndarray) -> np.ndarray: ...

    def from_user(self, points: np.ndarray) -> np.ndarray: ...

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance matrix, in the user's units."""


class Box:
    is_normal = False

    def __init__(self, measure: Uniform) -> None:
        self.dim = measure.dim
        self.low, self.high = np.asarray(measure.low, float), np.asarray(measure.high, float)

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.low + coordinates * (self.high - self.low)

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return ((points - self.low) / (self.high - self.low)).clip(0, 1)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return (self.low + self.high) / 2, np.diag((self.high - self.low) ** 2 / 12)


class Normal:
    """A Gaussian, through the symmetric root of its correlations, which keeps each coordinate nearest to its input."""

    is_normal = True

    def __init__(self, measure: Gaussian) -> None:
        self.dim = measure.dim
        self.mean, cov = np.asarray(measure.mean, float), np.asarray(measure.cov, float)
        cov = np.diag(cov) if cov.ndim == 1 else cov
        deviations = np.sqrt(cov.diagonal())
        units = np.where(deviations > 0, deviations, 1)
        values, vectors = np.linalg.eigh(cov / np.outer(units, units))
        vectors, roots = vectors[:, values > 1e-12], np.sqrt(values[values > 1e-12])
        self.symmetric_root, self.rank = (vectors * roots) @ vectors.T * deviations, len(roots)
        # A singular one has only its principal axes to move along. Its other coordinates stay at zero.
        turn = vectors if self.rank == self.dim else np.eye(self.dim, self.rank)
        self.colour = (turn * roots) @ vectors.T * deviations
        self.whiten = (vectors / roots) @ turn.T / units[:, None]

    def at_quantiles(self, coordinates: np.ndarray) -> np.ndarray:
        return self.mean + coordinates @ self.symmetric_root

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.mean + coordinates @ self.colour

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return (points - self.mean) @ self.whiten

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.mean, self.colour.T @ self.colour


class Marginal:
    """A one-dimensional SciPy distribution, through its quantile function, or by the index of its `levels`."""

    dim = 1

    def __init__(self, distribution: Any, label: str) -> None:
        is_newer = hasattr(distribution, "icdf")
        names = ("cdf", "ccdf", "icdf", "iccdf") if is_newer else ("cdf", "sf", "ppf", "isf")
        if not all(hasattr(distribution, name) for name in names):
            raise TypeError(
                f"{label} must be a one-dimensional SciPy distribution, such as scipy.stats.norm(0, 1), not "
                f"{distribution!r}. Join herdjax measures with hj.Independent, and wrap draws as hj.Empirical(draws)."
            )
        self.distribution = distribution
        self.below, self.above, self.quantile, self.upper_quantile = (getattr(distribution, name) for name in names)
        try:
            median = self.quantile(0.5)
        except TypeError:
            raise TypeError(f"{label} lacks its parameters. Give them, as in scipy.stats.gamma(2.0).") from None
        if np.ndim(median):
            raise ValueError(f"{label} has array parameters. Give one distribution for each input.")
        if not np.isfinite(median):
            raise ValueError(f"{label} has invalid parameters: its median is {median}.")
        # All the newer distributions have a pmf, but a continuous one's may never return.
        self.is_discrete = hasattr(distribution, "pmf") and not (is_newer and np.isfinite(distribution.pdf(median)))
        self.mass = distribution.pmf if self.is_discrete else np.zeros_like
        self.low, near_low, near_high, self.high = self.quantile(np.array([0, 1e-4, 1 - 1e-4, 1]))
        steepness = max(near_low - self.low - bool(self.mass(near_low)), self.high - near_high) / 1e-4
        width = self.high - self.low
        self.is_normal = not (np.isfinite(width) and steepness <= _STEEPEST_END * width)
        self.levels = self._find_levels(median) if self.is_discrete else None
        self.is_listed_whole = self.levels is not None and self.mass(self.levels[[0, -1]] + [-1, 1]).sum() == 0

    def at_quantiles(self, coordinates: np.ndarray) -> np.ndarray:
        """From uniform or normal coordinates."""
        if not self.is_normal:
            return self.quantile(coordinates)
        tail = special.ndtr(-np.abs(coordinates))
        return np.where(coordinates < 0, self.quantile(tail), self.upper_quantile(tail))

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        if self.levels is not None:
            return self.levels[coordinates.astype(int)]
        points = self.at_quantiles(coordinates)
        inside = np.nextafter([self.low, self.high], [self.high, self.low])
        return points if self.is_discrete else points.clip(*inside)

    def from_user(self, points: np.ndarray) -> np.ndarray:
        if self.levels is not None:
            return np.searchsorted((self.levels[1:] + self.levels[:-1]) / 2, points).astype(float)
        # Among many levels, each stands for the middle of its step.
        half = self.mass(points) / 2
        below, above = self.below(points) - half, self.above(points) + half
        if not self.is_normal:
            return below
        return np.where(below < above, special.ndtri(below), -special.ndtri(above)).clip(-_FARTHEST, _FARTHEST)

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


def blocks_of(measure: Measure) -> list[Block] | None:
    """The measure's independent blocks, if all of them are boxes and Gaussians."""
    parts = [part for part in measure.parts() if type(part) is not Independent]
    if not all(type(part) in (Uniform, Gaussian) for part in parts):
        return None
    return [Box(part) if isinstance(part, Uniform) else Normal(part) for part in parts]  # type: ignore[arg-type]
