"""A fast quantile function for a continuous distribution that has only a distribution function.

SciPy would search for each quantile, at about a millisecond apiece. Here a monotone cubic runs through the normal
deviates of some points, and more points are added wherever it mispredicts one between two.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

FARTHEST_DEVIATE = 30.0  # a little further out, the probability underflows
_STRIDE, _GROWTH = 0.25, 1.25  # of the walk out into a tail
_SPLIT_AT_ONCE, _MOST_ROUNDS = 32, 32  # which bound the calls, since a distribution function may take milliseconds
_TOLERANCE, _LOOSEST = 1e-6, 1e-4  # in normal deviates; the second is for tails, where a distribution function is noisy
_NOISE = 1e-13  # of a probability
_SPLIT = 0.4  # of a cell: at its middle, the errors from wrong slopes at its two ends would cancel
_TILT = 1e-11  # makes the deviates rise across a gap in the support too


class QuantileTable:
    """Maps normal deviates to points. `quartiles` are the three, and `ends` those of the support."""

    def __init__(self, below: Callable[[Any], Any], above: Callable[[Any], Any], quartiles: Any, ends: Any) -> None:
        from scipy.interpolate import PchipInterpolator  # slow to import

        self._below, self._above, self._ends = below, above, ends
        self._median, self._width = quartiles[1], (quartiles[2] - quartiles[0]) / 2
        t, z = np.transpose(self._walk(-1)[:0:-1] + self._walk(1))
        excess = np.full(len(t) - 1, np.inf)  # each cell's error, as last seen, over its tolerance
        for _ in range(_MOST_ROUNDS):
            worst = np.argsort(-excess)[:_SPLIT_AT_ONCE]
            if not len(cells := np.sort(worst[excess[worst] > 1])):
                break
            new_t = t[cells] + _SPLIT * np.diff(t)[cells]
            new_z = self._deviates(new_t)
            tolerance = np.minimum(_TOLERANCE + _NOISE / special.ndtr(-np.abs(new_z)), _LOOSEST)
            is_between = (z[cells] < new_z) & (new_z < z[cells + 1])
            errors = np.abs(PchipInterpolator(t, z)(new_t) - new_z) / tolerance
            excess[cells] = errors = np.where(is_between, errors, 0)
            t, z, excess = (
                np.insert(old, cells[is_between] + 1, new[is_between])
                for old, new in ((t, new_t), (z, new_z), (excess, errors))
            )
        self.deviates, self._curve = z, PchipInterpolator(z, t)

    def __call__(self, deviates: Any) -> Any:
        return self._points(self._curve(np.clip(deviates, self.deviates[0], self.deviates[-1])))

    def _points(self, t: Any) -> Any:
        """From a scale on which the support is the whole line, the median is 0, and tails are short."""
        (low, high), median, t = self._ends, self._median, np.sinh(t)
        if np.isfinite(low) and np.isfinite(high):
            unit = min(self._width / (median - low) + self._width / (high - median), 1)
            return low + (high - low) * special.expit(special.logit((median - low) / (high - low)) + unit * t)
        if np.isinf(low) and np.isinf(high):
            return median + self._width * t
        end = low if np.isfinite(low) else high
        return end + (median - end) * np.exp(np.clip(self._width / (median - end), -1, 1) * t)

    def _deviates(self, t: np.ndarray) -> np.ndarray:
        """NaN where the tail's probability has few digits left, as when SciPy gets it by subtracting from 1."""
        with np.errstate(all="ignore"):
            x, tails = self._points(t), np.empty(len(t))
            tails[t <= 0], tails[t > 0] = self._below(x[t <= 0]), self._above(x[t > 0])
        is_rounded = (tails < _NOISE) & (1 - (1 - tails) == tails)
        return np.where(is_rounded, np.nan, np.where(t > 0, -1, 1) * special.ndtri(tails) + _TILT * t)

    def _walk(self, sign: int) -> list[tuple[float, float]]:
        """Points and their deviates from the median outwards, for as long as the deviates keep growing."""
        found, stride = [(0.0, self._deviates(np.zeros(1))[0])], _STRIDE
        # Where the function gives out, it is closed in on until the stride is small beside the mass that is left.
        while (
            abs(z := found[-1][1]) < FARTHEST_DEVIATE and stride * special.ndtr(-abs(z)) > _NOISE / 100 or stride > 0.1
        ):
            t = found[-1][0] + sign * stride
            if 0 < sign * ((ahead := self._deviates(np.array([t]))[0]) - z) < np.inf and abs(z) < FARTHEST_DEVIATE:
                found.append((t, ahead))
                stride *= _GROWTH
            else:
                stride /= 2
        return found
