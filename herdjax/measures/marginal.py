"""The chart of a one-dimensional SciPy distribution."""

from typing import Any

import numpy as np
from scipy import special

from herdjax.measures.charts import EDGE, KNOTS, LAST_UNIFORM_DEVIATE, Chart, Curve
from herdjax.measures.scipy_functions import functions_of
from herdjax.measures.tails import TRUSTED_DEVIATE, Tail, tail_of
from herdjax.numerics.moments import Sample
from herdjax.numerics.quantile_table import FARTHEST_DEVIATE

_STEEPEST_END = 20.0  # a quantile function steeper than this at an end is smoother in normal coordinates
_MOST_LEVELS = 256  # an input with more is modelled as a continuous one
_RAREST_LEVEL = 1e-12
_RARE_LEVEL = 1e-6  # a likelier last level is no tail, and what was cut beside it is never run
_HEAVY_LUMP = 0.002  # a lighter one moves the mean by less than the error of a rule on lumps
_BINNING_ERROR = 3e-4  # of f's standard deviation: that of a midpoint rule on 256 bins
_LEVEL_ROUNDING = 1e-3  # of the step between two levels: a number nearer than this to one is that level, rounded
_LARGEST = 1e300  # half of invgamma(0.001) lies past the largest float, and points must leave room to be added
_END = 1e-4  # the mass at each end over which the quantile function's slope is taken
_UNSEEN_SHARE = 1e-6  # of a moment, in the last cell of a table: with more, the moment counts as unknown


class Marginal(Chart):
    """Through its quantile function, or by the index among its `values` if it has few."""

    def __init__(self, distribution: Any, name: str) -> None:
        self.distribution, self.functions = distribution, functions_of(distribution, name)
        self.below, self.above, self.quantile, _, self.mass, *_ = self.functions
        self._tails: dict[int, Tail] = {}
        self.is_discrete = self.mass is not np.zeros_like
        self.low, self.high = distribution.support()
        # A discrete distribution's first quantile is one below its support, and a mixture's ends can be anything.
        first, near_low, median, near_high, last = self.quantile(np.array([0, _END, 0.5, 1 - _END, 1]))
        steepness, width = max(near_low - first - bool(self.mass(near_low)), last - near_high) / _END, last - first
        self._is_steep = not (np.isfinite(width) and steepness <= _STEEPEST_END * width)
        self.is_bounded = bool(np.isfinite(self.high - self.low))
        self.is_normal = self._is_steep or not self.is_bounded
        # Outside a bounded support, the quantile function runs on in a straight line.
        self._slopes = np.maximum([near_low - first, last - near_high], _END * width / _STEEPEST_END) / _END
        self._extends_linearly = not (self.is_normal or self.is_discrete)
        self.values = self._find_values(median) if self.is_discrete else None
        self.is_listed_whole = self.values is not None and self.mass(self.values[[0, -1]] + [-1, 1]).sum() == 0
        self.is_integer = self.is_discrete and not np.mod(median if self.values is None else self.values, 1).any()
        if self.values is not None:
            masses = self.mass(self.values)
            self.levels = {0: Sample(np.arange(len(masses), dtype=float)[:, None], masses / masses.sum())}
        elif lumps := self._bins():
            self.levels, self.precision = {0: lumps}, _BINNING_ERROR

    def at_deviates(self, deviates: np.ndarray) -> np.ndarray:
        """Whatever its own coordinate is."""
        points, is_near = np.empty(deviates.shape), np.ones(deviates.shape, bool)
        for sign, tail in self._tails_for(deviates):
            deviates = sign * np.minimum(sign * deviates, tail.reach)
            if (is_far := sign * deviates > tail.start).any():
                points[is_far] = sign * np.interp(sign * deviates[is_far], tail.deviates, tail.points)
                is_near &= ~is_far
        points[is_near] = self.functions.at_deviates(deviates[is_near])
        return self._inside(points)

    def quantiles(self, deviates: np.ndarray) -> np.ndarray:
        """The same, but quick for an input with few `values`."""
        if self.values is None:
            return self.at_deviates(deviates)
        return self.values[np.searchsorted(self.levels[0].masses.cumsum()[:-1], special.ndtr(deviates))].astype(float)

    def to_deviates(self, points: np.ndarray) -> np.ndarray:
        return self.to_normal(points).clip(-LAST_UNIFORM_DEVIATE, LAST_UNIFORM_DEVIATE)

    def to_normal(self, points: np.ndarray) -> np.ndarray:
        # Each level stands for the middle of its step.
        half = self.mass(points) / 2
        below, above = self.below(points) - half, self.above(points) + half
        deviates = np.where(below < above, special.ndtri(below.clip(0)), -special.ndtri(above.clip(0)))
        for sign, tail in self._tails_for(deviates):
            if len(tail.points):
                far = sign * np.interp(sign * points, tail.points, tail.deviates)
                deviates = np.where(sign * points > tail.points[0], far, deviates)
        return deviates.clip(-FARTHEST_DEVIATE, FARTHEST_DEVIATE)

    def snapped(self, deviates: np.ndarray) -> np.ndarray:
        """`to_deviates(at_deviates(deviates))`, for so many that a quantile of each would be slow."""
        if self.values is None:
            return self.to_deviates(self.at_deviates(deviates)) if self.levels else deviates
        return self.to_deviates(self.values)[np.searchsorted(self.below(self.values[:-1]), special.ndtr(deviates))]

    def is_past_reach(self, deviates: np.ndarray) -> np.ndarray:
        is_past = np.zeros(deviates.shape, bool)
        for sign, tail in self._tails_for(deviates):
            is_past |= sign * deviates > tail.reach - 0.5
        return is_past

    def is_at_end(self, coordinates: np.ndarray) -> np.ndarray:
        if self.values is None:
            return self.is_past_reach(coordinates[:, 0])
        ends = self.values[[0, -1]]
        is_cut = (ends != [self.low, self.high]) & (self.mass(ends) < _RARE_LEVEL)
        return np.isin(coordinates[:, 0].round(), np.array([0, len(self.values) - 1])[is_cut])

    def curves(self) -> list[Curve]:
        grid = KNOTS if self.is_normal else np.linspace(0, 1, len(KNOTS))
        points = self.to_user(grid) if self.values is None else self.values
        return [Curve(points, self.from_user(points), is_smooth=self.values is None)]

    @property
    def has_normal_probes(self) -> bool:
        return self._is_steep

    def at_probes(self, probes: np.ndarray) -> np.ndarray:
        unmended = functions_of(self.distribution, "", mended=False)
        return unmended.at_deviates(probes) if self._is_steep else unmended.quantile(probes)

    def at_normal_probes(self, probes: np.ndarray) -> np.ndarray:
        return self._inside(functions_of(self.distribution, "", mended=False).at_deviates(probes))

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        if self.values is not None:
            return _along(coordinates, np.arange(len(self.values)), self.values)
        if self.is_normal:
            return self.at_deviates(coordinates)
        inner, table = self.project(coordinates), self.functions.table
        points = self._inside(table(special.ndtri(inner)) if table else self.quantile(inner))
        return (
            points + (coordinates - inner) * self._slopes[(inner > 0).astype(int)] if self._extends_linearly else points
        )

    def from_user(self, points: np.ndarray) -> np.ndarray:
        if self.values is not None:
            places = _along(points, self.values, np.arange(len(self.values)))
            return np.where(np.abs(places - places.round()) < _LEVEL_ROUNDING, places.round() + 0.0, places)
        if self.is_normal:
            return self.to_deviates(points)
        inner, below = points.clip(self.low, self.high), self.below(points) - self.mass(points) / 2
        return (
            below + (points - inner) / self._slopes[(inner > self.low).astype(int)] if self._extends_linearly else below
        )

    def project(self, coordinates: np.ndarray) -> np.ndarray:
        if self.values is not None:
            return coordinates.round().clip(0, len(self.values) - 1)
        return super().project(coordinates)

    def moments(self) -> tuple[float, float]:
        """The mean and the variance."""
        if self.functions.has_moments:
            variance = self.distribution.variance if hasattr(self.distribution, "icdf") else self.distribution.var
            return self.distribution.mean(), variance()
        low, high = self.functions.table.deviates[[0, -1]].clip(-9, 9)  # type: ignore[union-attr]
        deviates = np.linspace(low, high, 4096)
        points, masses = self.at_deviates(deviates), special.softmax(-(deviates**2) / 2)
        squares = masses * (points - masses @ points) ** 2
        is_known = squares[[0, -1]].sum() < _UNSEEN_SHARE * squares.sum()
        return (masses @ points, squares.sum()) if is_known else (np.nan, np.nan)

    def _tails_for(self, deviates: np.ndarray) -> list[tuple[int, Tail]]:
        """The sign and the tail of each side on which some lie far out. Each is worked out when first needed."""
        return [(sign, self._tail(sign)) for sign in (-1, 1) if (sign * deviates > TRUSTED_DEVIATE).any()]

    def _tail(self, sign: int) -> Tail:
        if sign not in self._tails:
            log_density = None if self.is_discrete else lambda x: self.distribution.logpdf(sign * x)
            end = self.high if sign > 0 else -self.low
            with np.errstate(all="ignore"):
                self._tails[sign] = tail_of(lambda z: sign * self.functions.at_deviates(sign * z), log_density, end)
        return self._tails[sign]

    def _bins(self) -> Sample | None:
        """Coordinates and masses that stand for an input without `values`, if one value holds much of its mass.

        That value has one coordinate, so a continuous measure would put mass where no point can go.
        """
        deviates = np.linspace(special.ndtri(EDGE), -special.ndtri(EDGE), _MOST_LEVELS)
        grid = deviates if self.is_normal else special.ndtr(deviates)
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
        return Sample(coordinates[masses > 0, None], masses[masses > 0])

    def _inside(self, points: np.ndarray) -> np.ndarray:
        ends = np.nextafter([self.low, self.high], [self.high, self.low]).clip(-_LARGEST, _LARGEST)
        return points.clip(self.low, self.high) if self.is_discrete else points.clip(*ends)

    def _find_values(self, median: float) -> np.ndarray | None:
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


class MixedMarginal(Marginal):
    """Of the mixture of continuous distributions that have these charts."""

    def __init__(self, shares: np.ndarray, charts: list[Chart]) -> None:
        from scipy import stats  # slow to import

        def tail(sign: int, x: np.ndarray) -> np.ndarray:
            deviates = [chart.to_normal(np.reshape(x, (-1, 1))).reshape(np.shape(x)) for chart in charts]
            return np.tensordot(shares, special.ndtr(sign * np.array(deviates)), 1)

        class Mixed(stats.rv_continuous):
            def _cdf(self, x: np.ndarray) -> np.ndarray:
                return tail(1, x)

            def _sf(self, x: np.ndarray) -> np.ndarray:
                return tail(-1, x)

        self._arguments = shares, charts
        super().__init__(Mixed(), "The mixture")

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedMarginal, self._arguments


def _along(x: np.ndarray, knots: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The broken line through some points, which runs on past both ends."""
    if len(knots) == 1:
        return np.full(x.shape, heights[0], float)
    slopes, beyond = np.diff(heights) / np.diff(knots), x - x.clip(knots[0], knots[-1])
    return np.interp(x, knots, heights) + beyond * np.where(beyond < 0, slopes[0], slopes[-1])
