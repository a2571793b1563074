"""The maps from the user's inputs to a kernel's sites, as pytrees that JAX can trace and differentiate.

SciPy's distribution functions cannot be traced, so each is replaced by a cubic spline through its quantiles.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

from herdjax.integration.models.model import Candidate
from herdjax.integration.spaces import IndependentSpace, Space
from herdjax.integration.spaces.base import LAST_SCORE
from herdjax.integration.spaces.coordinates import Box
from herdjax.integration.spaces.marginal import Marginal
from herdjax.integration.spaces.polynomials import Polynomials, by_recurrence
from herdjax.integration.spaces.rows import RowSpace, log_tails
from herdjax.integration.spaces.scored import DensitySpace

_SCORES = np.linspace(-LAST_SCORE, LAST_SCORE, 513)  # a smooth distribution's spline on these is good to 1e-8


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

    @classmethod
    def of(cls, space: Space) -> Self:
        curves, matrices = [], []
        for block in space.inputs.blocks:
            matrices.append(getattr(block, "whiten", np.eye(block.dim)))
            if isinstance(block, Marginal):
                grid = _SCORES if block.is_normal else np.linspace(0, 1, len(_SCORES))
                points = block.to_user(grid) if block.levels is None else block.levels
                curves.append(_through(points, block.from_user, is_smooth=block.levels is None))
            elif isinstance(block, Box):
                curves += [_line(low, 1 / (high - low)) for low, high in zip(block.low, block.high, strict=True)]
            elif hasattr(block, "marginals"):
                curves += [_through(each.at_scores(_SCORES), each.to_scores) for each in block.marginals]
            else:
                curves += [_line(mean, 1.0) for mean in block.mean]
        return cls(Splines.of(curves), linalg.block_diag(*matrices))

    def __call__(self, rows: Array) -> Array:
        return self.splines(rows) @ self.whiten


class _Reordered(NamedTuple):
    order: Any

    def __call__(self, coordinates: Array) -> Array:
        return coordinates[:, self.order]


class _Tamed(NamedTuple):
    origins: Any
    units: Any

    def __call__(self, coordinates: Array) -> Array:
        return log_tails(coordinates, *self)


class _Scored(NamedTuple):
    density: Any

    def __call__(self, coordinates: Array) -> Array:
        return jnp.hstack([coordinates, jax.vmap(self.density.score)(coordinates)])


class _Polynomials(NamedTuple):
    mixing: Any
    variables: Splines
    recurrences: Any  # (degrees, 3, 1, coordinates)

    def __call__(self, coordinates: Array) -> Array:
        x = self.variables(coordinates @ self.mixing)
        return jnp.stack(by_recurrence(x, self.recurrences), axis=2).reshape(len(x), -1)


def to_sites(space: Space, candidate: Candidate) -> Any:
    """`candidate.sites`, for JAX."""
    if isinstance(sites := candidate.sites, Polynomials):
        variables = [_line(0.0, 1.0) if axis.variable is np.positive else axis.variable for axis in sites.axes]
        return _Polynomials(sites.mixing, Splines.of(variables), np.transpose(sites.recurrences, (1, 2, 0))[:, :, None])
    if isinstance(space, DensitySpace):
        return _Scored(space.given)
    if isinstance(space, RowSpace) and sites == space.tamed:
        return _Tamed(*space.tail_scales)
    return _Reordered(space.order if isinstance(space, IndependentSpace) else np.arange(space.dim))


def _line(zero: float, slope: float) -> Any:
    from scipy.interpolate import PPoly  # slow to import

    return PPoly([[slope], [0.0]], [zero, zero + 1 + abs(zero)])


def _through(points: np.ndarray, function: Any, *, is_smooth: bool = True) -> Any:
    """A curve through the function's values at some points, which runs on in a straight line past both ends."""
    from scipy.interpolate import CubicSpline, PPoly  # slow to import

    x = np.unique(points[np.isfinite(points)])
    if len(x) < 2:
        return _line(x[0], 0.0)
    y, gaps = function(x), np.diff(x)
    pieces = CubicSpline(x, y).c if is_smooth else np.array([0 * gaps, 0 * gaps, np.diff(y) / gaps, y[:-1]])
    (low, high), width = PPoly(pieces, x)(x[[0, -1]], 1), x[-1] - x[0]
    pieces = np.column_stack([[0, 0, low, y[0] - low * width], pieces, [0, 0, high, y[-1]]])
    return PPoly(pieces, np.concatenate([[x[0] - width], x, [x[-1] + width]]))
