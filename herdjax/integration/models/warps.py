"""Scales on which values may be easier to model than on their own.

A warped Gaussian process (Snelson, Rasmussen and Ghahramani, "Warped Gaussian processes", NIPS 2003) models g, where
the values are y = h(g) for a fixed monotone h. Its evidence is that of g less Σ log |h′(gᵢ)|, and so can be compared
with a plain model's. Here `forward` takes y to g, `inverse` is h, and `log_slope` is log h′.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from herdjax.integration.budget import TINY

_UNDERFLOW = 1e-20  # zeros among values that already reach down this far, relative to the largest, have underflowed
_OUTLIER = 25.0  # typical deviations from the median: well past the 6 to 12 at which a light tail's probe lies
_BLIND_ERROR = 0.2  # of the values' spread: a model that misses so much among them says nothing beyond them
_LARGEST_EXPONENT = 300.0  # its square must not overflow


@dataclass(frozen=True)
class Log:
    """y = unit · exp(g), for products and peaks."""

    unit: float
    origin = 0.0

    def forward(self, values: np.ndarray) -> np.ndarray:
        return np.log(values / self.unit)

    @staticmethod
    def inverse(warped: Any) -> Any:
        """In multiples of `unit` from `origin`, as is the slope. Both take NumPy and JAX arrays."""
        return warped.__array_namespace__().exp(Log.log_slope(warped))

    @staticmethod
    def log_slope(warped: Any) -> Any:
        return warped.clip(max=_LARGEST_EXPONENT)


@dataclass(frozen=True)
class Asinh:
    """y = origin + unit · sinh(g), for heavy tails of either sign."""

    origin: float
    unit: float

    def forward(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - self.origin) / self.unit)

    @staticmethod
    def inverse(warped: Any) -> Any:
        return warped.__array_namespace__().sinh(warped.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))

    @staticmethod
    def log_slope(warped: Any) -> Any:
        xp = warped.__array_namespace__()
        return xp.log(xp.hypot(1.0, Asinh.inverse(warped)))


Warp = Log | Asinh


class Range(NamedTuple):
    """The ends of some values, and how little a model of them is believed beyond those, from 0 to 1."""

    low: Any
    high: Any
    doubt: Any

    @classmethod
    def of(cls, values: np.ndarray, squared_errors: np.ndarray) -> Self:
        """For rows of values, given the share of each one's variance that leave-one-out predictions miss."""
        return cls(*np.array([values.min(1), values.max(1), squared_errors / _BLIND_ERROR**2])[..., None])

    def drawn_back(self, predictions: Any, more_doubt: Any = 0.0) -> Any:
        return predictions + (predictions.clip(self.low, self.high) - predictions) * (self.doubt + more_doubt).clip(max=1)


class Scale(NamedTuple):
    """From a model's standardised *levels* to the user's values. Its arrays are columns, of NumPy or of JAX."""

    centre: Any
    spread: Any
    origin: Any
    unit: Any
    warp: Any = None  # its class. A value is then origin + unit · warp.inverse(centre + spread · level).

    def values(self, levels: Any) -> Any:
        levels = self.centre + self.spread * levels
        return levels if self.warp is None else self.origin + self.unit * self.warp.inverse(levels)

    def log_slopes(self, levels: Any) -> Any:
        """Of a warp, less a constant."""
        return self.warp.log_slope(self.centre + self.spread * levels)

    def believed(self, levels: Any, variances: Any, seen: Range) -> Any:
        """A warp would blow up an unsure prediction beyond the values, so that is drawn back towards their range."""
        return levels if self.warp is None else seen.drawn_back(levels, self.spread**2 * variances)

    def deviations(self, levels: Any, deviations: Any) -> Any:
        """Of the values, on their longer side."""
        if self.warp is None:
            return self.spread * deviations
        middle, up, down = (self.values(levels + side * deviations) for side in (0, 1, -1))
        return levels.__array_namespace__().maximum(abs(up - middle), abs(down - middle))


def has_underflowed(values: np.ndarray) -> np.ndarray:
    """Whether each output keeps one sign, and reaches down so far that any zeros are only too small to hold."""
    sizes = np.abs(values)
    smallest = np.where(sizes > 0, sizes, np.inf).min(0)
    keeps_sign = (values >= 0).all(0) | (values <= 0).all(0)
    return keeps_sign & ((smallest < _UNDERFLOW * sizes.max(0)) | ((smallest < TINY**0.25) & (sizes == 0).any(0)))


def warps_for(values: np.ndarray) -> list[tuple[Warp, np.ndarray]]:
    """The warps worth trying on one output, each with a mask of the values that it can take."""
    warps: list[tuple[Warp, np.ndarray]] = []
    largest = values[np.abs(values).argmax()]
    ratios = values / largest
    usable = (np.abs(values) > TINY) & (ratios > TINY)
    is_peak = has_underflowed(values)
    if usable.all() or is_peak:
        warps.append((Log(largest), usable))
    deviations = np.abs(values - np.median(values))
    typical = np.median(deviations[deviations > 0])
    if deviations.max() > _OUTLIER * typical and not is_peak:
        warps.append((Asinh(np.median(values), typical), np.ones(len(values), bool)))
    return warps
