"""The map from a measure's rows to its coordinates, as a pytree that JAX can trace and differentiate.

SciPy's distribution functions cannot be traced, so each is replaced by a cubic spline through its quantiles.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

from herdjax.measures.charts import Curve
from herdjax.measures.coordinates import Coordinates


class Splines(NamedTuple):
    """A piecewise cubic for each column."""

    starts: Any  # (columns, pieces), padded with starts that no number reaches
    coefficients: Any  # (columns, pieces, 4), from the cube down

    @classmethod
    def of(cls, curves: list[Any]) -> Self:
        """From SciPy's `PPoly`s."""
        most = max(len(curve.x) for curve in curves) - 1
        spare = [(0, most + 1 - len(curve.x)) for curve in curves]
        starts = [np.pad(c.x[:-1], pad, constant_values=1e308) for c, pad in zip(curves, spare, strict=True)]
        pieces = [np.pad(c.c.T, (pad, (4 - len(c.c), 0))) for c, pad in zip(curves, spare, strict=True)]
        return cls(np.array(starts), np.array(pieces))

    def __call__(self, rows: Array) -> Array:
        def along(starts: Array, coefficients: Array, x: Array) -> Array:
            piece = (jnp.searchsorted(starts, x, side="right") - 1).clip(0)
            offset, (a, b, c, d) = x - starts[piece], coefficients[piece].T
            return ((a * offset + b) * offset + c) * offset + d

        return jax.vmap(along, (0, 0, 1), 1)(self.starts, self.coefficients, rows)


class ToCoordinates(NamedTuple):
    splines: Splines
    whiten: Any
    others: list[tuple[Any, Any]]  # the columns that a chart maps by a function of its own, and that function

    @classmethod
    def of(cls, space: Coordinates) -> Self:
        splines = Splines.of([spline_through(curve) for chart in space.charts for curve in chart.curves()])
        maps = [(np.arange(space.dim)[own], chart.traced_from_user) for chart, own in space.each()]
        whiten = linalg.block_diag(*(chart.whiten for chart in space.charts))
        return cls(splines, whiten, [pair for pair in maps if pair[1]])

    def __call__(self, rows: Array) -> Array:
        coordinates = self.splines(rows) @ self.whiten
        for columns, function in self.others:
            coordinates = coordinates.at[:, columns].set(function(rows[:, columns]))
        return coordinates


def spline_through(curve: Curve) -> Any:
    """It runs on in a straight line past both ends."""
    from scipy.interpolate import CubicSpline, PPoly  # slow to import

    x, first = np.unique(curve.x[is_finite := np.isfinite(curve.x)], return_index=True)
    if len(x) < 2:
        return PPoly([[0.0], [0.0]], [0, 1])
    y, gaps = curve.y[is_finite][first], np.diff(x)
    pieces = CubicSpline(x, y).c if curve.is_smooth else np.array([0 * gaps, 0 * gaps, np.diff(y) / gaps, y[:-1]])
    (low, high), width = PPoly(pieces, x)(x[[0, -1]], 1), x[-1] - x[0]
    pieces = np.column_stack([[0, 0, low, y[0] - low * width], pieces, [0, 0, high, y[-1]]])
    return PPoly(pieces, np.concatenate([[x[0] - width], x, [x[-1] + width]]))
