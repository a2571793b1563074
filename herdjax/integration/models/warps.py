"""The scales on which values are modelled: their own, or for products, heavy tails and peaks, a logarithmic one.

A warped Gaussian process (Snelson, Rasmussen and Ghahramani, "Warped Gaussian processes", 2003) models g, where the
values are y = h(g) for a fixed monotone h. Here h(g) = unit · exp(g). Its evidence is that of g less Σ log |h′(gᵢ)|,
and so can be compared with a plain model's.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from herdjax.gp.conditioning import TINY

_UNDERFLOW = 1e-20  # zeros among values that already reach down this far, relative to the largest, have underflowed
_BLIND_ERROR = 0.2  # of the values' spread: a model that misses so much among them says nothing beyond them
_LARGEST_EXPONENT = -np.log(TINY) / 2  # its exponential can still be squared


class Range(NamedTuple):
    """The ends of some values, and how little a model of them is believed beyond those: from 1 on, not at all."""

    low: Any
    high: Any
    doubt: Any

    @classmethod
    def of(cls, values: np.ndarray, squared_errors: np.ndarray) -> Self:
        """For rows of values, given the share of each one's variance that leave-one-out predictions miss."""
        return cls(*np.array([values.min(1), values.max(1), squared_errors / _BLIND_ERROR**2])[..., None])

    def drawn_back(self, predictions: Any, more_doubt: Any = 0.0) -> Any:
        beyond = predictions - predictions.clip(self.low, self.high)
        return predictions - beyond * (self.doubt + more_doubt).clip(max=1)


class Scale(NamedTuple):
    """From a model's standardised *levels* to the user's values. Its arrays are columns, of NumPy or of JAX."""

    centre: Any
    spread: Any
    unit: Any  # of a warp, or None

    @property
    def is_warped(self) -> bool:
        return self.unit is not None

    def logs(self, levels: Any) -> Any:
        """Of a warp's values over its unit."""
        return (self.centre + self.spread * levels).clip(max=_LARGEST_EXPONENT)

    def values(self, levels: Any) -> Any:
        if self.is_warped:
            return self.unit * levels.__array_namespace__().exp(self.logs(levels))
        return self.centre + self.spread * levels

    def believed(self, levels: Any, variances: Any, seen: Range) -> Any:
        """A warp would blow up an unsure prediction beyond the values, so that is drawn back towards their range."""
        return seen.drawn_back(levels, self.spread**2 * variances) if self.is_warped else levels

    def deviations(self, levels: Any, deviations: Any) -> Any:
        """Of the values, on their longer side."""
        return (
            abs(self.values(levels + deviations) - self.values(levels)) if self.is_warped else self.spread * deviations
        )


def has_underflowed(values: np.ndarray) -> np.ndarray:
    """Whether each output keeps one sign, and reaches down so far that any zeros are only too small to hold."""
    sizes = np.abs(values)
    smallest = np.where(sizes > 0, sizes, np.inf).min(0)
    keeps_sign = (values >= 0).all(0) | (values <= 0).all(0)
    return keeps_sign & ((smallest < _UNDERFLOW * sizes.max(0)) | ((smallest < TINY**0.25) & (sizes == 0).any(0)))


def largest(values: np.ndarray) -> np.ndarray:
    """In size, of each row, as a column. It is a warp's unit."""
    return np.take_along_axis(values, np.abs(values).argmax(1, keepdims=True), axis=1)


def warpable(runs: np.ndarray) -> np.ndarray:
    """Which of each output's runs a warp can take: none, unless the others have underflowed."""
    is_usable = (np.abs(runs) > TINY) & (runs / largest(runs) > TINY)
    return is_usable & (is_usable.all(1) | has_underflowed(runs.T))[:, None]
