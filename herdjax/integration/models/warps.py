"""The scales on which values are modelled: their own, or one that suits products, heavy tails, peaks or a jump.

A warped Gaussian process (Snelson, Rasmussen and Ghahramani, "Warped Gaussian processes", 2003) models g, where the
values are y = h(g) for a fixed monotone h. Values of one sign take h(g) = unit · exp(g), and any with far
outliers take origin + unit · sinh(g). Values that fall into two groups take a straight h with a step between them, so
that g has no jump where a smooth quantity passes a threshold. The evidence is that of g less Σ log |h′(gᵢ)|, and so can
be compared with a plain model's.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from herdjax.gp.conditioning import TINY

_UNDERFLOW = 1e-20  # zeros among values that already reach down this far, relative to the largest, have underflowed
_OUTLIER = 25.0  # typical deviations from the median: well past the 6 to 12 at which a light tail's probe lies
_GAP, _NEIGHBOURS = 12.0, 3  # a gap between sorted values is a jump if it is so much wider than those on either side
_STEP_DOUBT = 0.1  # in units, of which the values span 4: about the distance between two of 64, where a step may lie
BLIND_ERROR = 0.1  # of the values' spread: a model that misses so much among them says nothing beyond them
_LARGEST_EXPONENT = -np.log(TINY) / 2  # its exponential can still be squared


class Range(NamedTuple):
    """The ends of some values, and how little a model of them is believed beyond those: from 1 on, not at all."""

    low: Any
    high: Any
    doubt: Any

    @classmethod
    def of(cls, values: np.ndarray, squared_errors: np.ndarray) -> Self:
        """For rows of values, given the share of each one's variance that leave-one-out predictions miss."""
        return cls(*np.array([values.min(1), values.max(1), squared_errors / BLIND_ERROR**2])[..., None])

    def drawn_back(self, predictions: Any, more_doubt: Any = 0.0) -> Any:
        beyond = predictions - predictions.clip(self.low, self.high)
        return predictions - beyond * (self.doubt + more_doubt).clip(max=1)


class Scale(NamedTuple):
    """From a model's standardised *levels* to the user's values. Its arrays are columns, of NumPy or of JAX."""

    centre: Any
    spread: Any
    unit: Any = None  # of a warp
    origin: Any = None  # of a sinh or a step
    step: Any = None  # half its height, in units

    @property
    def is_warped(self) -> bool:
        return self.unit is not None

    def values(self, levels: Any) -> Any:
        if not self.is_warped:
            return self.centre + self.spread * levels
        return self.unit * self.in_units(levels) + (0.0 if self.origin is None else self.origin)

    def in_units(self, levels: Any) -> Any:
        """A warp's values, from its origin."""
        xp, warped = levels.__array_namespace__(), (self.centre + self.spread * levels).clip(max=_LARGEST_EXPONENT)
        if self.step is not None:
            return warped + self.step * xp.sign(warped)
        return xp.exp(warped) if self.origin is None else xp.sinh(warped.clip(-_LARGEST_EXPONENT))

    def log_slopes(self, levels: np.ndarray) -> np.ndarray:
        """log h′ of a warp, in multiples of its unit. A step counts for nothing, since no value lies on it."""
        warped = self.centre + self.spread * levels
        if self.step is not None:
            return np.zeros_like(warped)
        return (warped if self.origin is None else np.logaddexp(warped, -warped) - np.log(2)).clip(
            max=_LARGEST_EXPONENT
        )

    def believed(self, levels: Any, variances: Any, seen: Range) -> Any:
        """A warp would blow up an unsure prediction beyond the values, so that is drawn back towards their range."""
        return seen.drawn_back(levels, self.spread**2 * variances) if self.is_warped else levels

    def deviations(self, levels: Any, deviations: Any) -> Any:
        """Of the values, on their longer side."""
        if not self.is_warped:
            return self.spread * deviations
        if self.step is not None:  # the point may lie on its other side, with a chance that falls as Student's does
            width = (2 * self.spread * deviations) ** 2 + _STEP_DOUBT**2
            across = self.step * width / (width + (self.centre + self.spread * levels) ** 2)
            return self.unit * (self.spread * deviations + across)
        middle, up, down = (self.values(levels + side * deviations) for side in (0, 1, -1))
        return levels.__array_namespace__().maximum(abs(up - middle), abs(down - middle))


def has_underflowed(values: np.ndarray) -> np.ndarray:
    """Whether each output keeps one sign, and reaches down so far that any zeros are only too small to hold."""
    sizes = np.abs(values)
    smallest = np.where(sizes > 0, sizes, np.inf).min(0)
    keeps_sign = (values >= 0).all(0) | (values <= 0).all(0)
    return keeps_sign & ((smallest < _UNDERFLOW * sizes.max(0)) | ((smallest < TINY**0.25) & (sizes == 0).any(0)))


class Warped(NamedTuple):
    """One output's values under a warp."""

    usable: np.ndarray  # the runs that the warp can take
    values: np.ndarray
    unit: float
    origin: float | None = None
    step: float | None = None


def warps_for(runs: np.ndarray) -> Iterator[Warped]:
    """Those worth trying on one output. The logarithm leaves out zeros that have underflowed."""
    largest, is_peak = runs[np.abs(runs).argmax()], has_underflowed(runs)
    usable = (np.abs(runs) > TINY) & (runs / largest > TINY)
    if usable.all() or is_peak:
        yield Warped(usable, np.log(runs[usable] / largest), largest)
    offsets = runs - np.median(runs)
    typical = np.median(np.abs(offsets[offsets != 0]))
    if np.abs(offsets).max() > _OUTLIER * typical and not is_peak:
        yield Warped(np.ones_like(usable), np.arcsinh(offsets / typical), typical, np.median(runs))
    if not is_peak:
        yield from _without_jump(runs)


def _without_jump(runs: np.ndarray) -> Iterator[Warped]:
    """A wide gap in the sorted values, with two or more on each side, is narrowed to twice its neighbours' width.

    Twice, since the gap that happens to hold a given threshold is on average that much wider than the others.
    """
    places, counts = np.unique(runs, return_counts=True)
    if len(gaps := np.diff(places)) < 2 * _NEIGHBOURS + 1:
        return
    beside = np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1) != 0
    usual = np.convolve(gaps, beside, "same") / np.convolve(np.ones_like(gaps), beside, "same")
    is_jump = (gaps > _GAP * usual) & (np.minimum(below := counts.cumsum()[:-1], len(runs) - below) > 1)
    if is_jump.any():
        at = np.argmax(gaps * is_jump)
        origin, step = places[at] + gaps[at] / 2, gaps[at] / 2 - usual[at]
        unit = np.ptp(closed := runs - origin - step * np.sign(runs - origin)) / 4
        yield Warped(np.ones(len(runs), bool), closed / unit, unit, origin, step / unit)
