"""The far tail of a SciPy distribution, where its quantile function gives out but its density does not.

SciPy often finds an upper quantile from 1 − q, which rounds to 1 beyond eight standard deviations. The data of a
likelihood can pull a posterior further than that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from herdjax.numerics.quantile_table import FARTHEST_DEVIATE

TRUSTED_DEVIATE = 5.5  # as far out as every quantile function is taken to hold
_TESTED = 6.0, 7.0, 8.0, 10.0, 13.0, 17.0, 22.0, FARTHEST_DEVIATE
_STEP, _SLOPE_ERROR = 0.01, 0.1  # of a finite difference in deviates, and the error that its log may have
_MASS_ERROR = 0.01  # between the integral of the density and the mass that the tail should have
_LENGTHS = 2.0 ** np.arange(1, 10)  # of the table, on a scale that is logarithmic far from its start
_CELLS = 1024
_AT_THE_END = 1e-30  # of the median: nearer to an end of zero than this, SciPy's beta quantiles begin to warn


class Tail(NamedTuple):
    """An upper tail. A lower one is that of the distribution's mirror image."""

    start: float  # the deviate beyond which the quantile function is not used
    deviates: np.ndarray  # from there on, with their points; empty if the tail is cut off there
    points: np.ndarray

    @property
    def reach(self) -> float:
        return self.deviates.max(initial=self.start)


def tail_of(quantile: Callable[[Any], Any], log_density: Callable[[Any], Any] | None, end: float) -> Tail:
    """`quantile` takes deviates, and `end` is that of the support. A discrete distribution has no density."""
    start, nothing = TRUSTED_DEVIATE, np.empty(0)
    for deviate in _TESTED:
        try:
            before, at, after = quantile(deviate + np.array([-_STEP, 0, _STEP]))
        except OverflowError:
            break
        if np.isfinite(end) and np.isclose(at, end, rtol=1e-9, atol=_AT_THE_END * abs(quantile(np.zeros(1))[0])):
            return Tail(FARTHEST_DEVIATE, nothing, nothing)
        implied = -(deviate**2 + np.log(2 * np.pi)) / 2 - np.log((after - before) / (2 * _STEP))
        if not (abs(log_density(at) - implied) < _SLOPE_ERROR if log_density else np.isfinite(at)):
            break
        start = deviate
    if start == FARTHEST_DEVIATE or np.isfinite(end) or log_density is None:
        return Tail(start, nothing, nothing)
    return _integrated(quantile(np.array([TRUSTED_DEVIATE]))[0], log_density) or Tail(start, nothing, nothing)


def _integrated(first: float, log_density: Callable[[Any], Any]) -> Tail | None:
    """The density is taken to fall exponentially across each cell. None if that does not give the tail's mass."""
    log_mass = special.log_ndtr(-TRUSTED_DEVIATE)
    unit = np.exp(log_mass - log_density(first))

    def logs_at(t: np.ndarray) -> np.ndarray:
        return log_density(first + unit * np.sinh(t)) + np.log(unit * np.cosh(t))

    length = next((each for each in _LENGTHS if not logs_at(each) > -(FARTHEST_DEVIATE**2) / 2), _LENGTHS[-1])
    logs = logs_at(t := length * np.linspace(0, 1, _CELLS + 1) ** 2)
    count = np.isfinite(logs).cumprod().sum()
    cells = logs[:count][:-1] + np.log(np.diff(t[:count]) * special.exprel(np.diff(logs[:count])))
    beyond = np.logaddexp.accumulate(cells[::-1])[::-1]
    if not (len(beyond) and abs(beyond[0] - log_mass) < _MASS_ERROR):
        return None
    deviates = -special.ndtri_exp(beyond - beyond[0] + log_mass)
    # Near its end the table lacks the mass beyond that.
    is_kept = (deviates < FARTHEST_DEVIATE) & (beyond > logs[count - 1] - np.log(_MASS_ERROR))
    return Tail(TRUSTED_DEVIATE, deviates[is_kept], (first + unit * np.sinh(t[: len(beyond)]))[is_kept])
