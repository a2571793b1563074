"""A quantile function as a cubic spline in the normal deviate. Its knots are even, so compiled code needs no search."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

_CELLS = 2048
_TOLERANCE = 1e-8  # of probability: less than the step between uniform float32 draws

Quantiles = Callable[[np.ndarray], np.ndarray]  # from normal deviates to points


class QuantileSpline(NamedTuple):
    coefficients: Any  # (cells, 4), from the cube down
    last: Any  # the deviate beyond which it is constant
    ends: Any  # its values there

    @classmethod
    def of(cls, quantiles: Quantiles, last: float) -> Self:
        from scipy.interpolate import CubicSpline  # slow to import

        points = quantiles(np.linspace(-last, last, _CELLS + 1))
        return cls(CubicSpline(np.arange(_CELLS + 1), points).c.T, last, points[[0, -1]])

    def __call__(self, deviates: Array) -> Array:
        place = (deviates.clip(-self.last, self.last) / self.last + 1) * (_CELLS / 2)
        cell = jnp.minimum(place.astype(int), _CELLS - 1)
        points = _cubic(jnp.unstack(jnp.asarray(self.coefficients)[cell], axis=-1), place - cell)
        return points.clip(*self.ends)  # rounding must not take a point out of the support

    def is_accurate(self, quantiles: Quantiles) -> bool:
        """Whether each cell gives the quantile of nearly the right probability. One at a kink or a gap does not."""
        offset = 0.4  # at the middle, the errors from the slopes at the two ends could cancel
        deviates = ((np.arange(_CELLS) + offset) / (_CELLS / 2) - 1) * self.last
        errors = np.abs(_cubic(self.coefficients.T, offset) - (points := quantiles(deviates)))
        masses = np.diff(special.ndtr(np.linspace(-self.last, self.last, _CELLS + 1)))
        widths = self.coefficients[:, :3].sum(1)
        return bool((errors <= _TOLERANCE * widths / masses + 4 * np.spacing(np.abs(points))).all())


def _cubic(coefficients: Any, x: Any) -> Any:
    a, b, c, d = coefficients
    return ((a * x + b) * x + c) * x + d
