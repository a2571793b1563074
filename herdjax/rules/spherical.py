"""A random rule for N(0, I) that is unbiased for every function, and exact up to degree 3 on every draw.

It is a stochastic spherical–radial rule, after Genz and Monahan (1998), "Stochastic Integration Rules for Infinite
Regions". The standard rule's pairs ±x give lines through the origin, and shares cᵢ = wᵢ|xᵢ|² / d of the variance.
One random rotation turns all the lines. On line i a pair is put at a squared radius s, with weight cᵢ d / s, so the
covariance is I whatever s is. That weight undoes a draw of s from χ²(d + 2), within a stratum of mass cᵢ.

The weights must also sum to 1, and d / s has no bound in the innermost stratum. So that line has two pairs, at squared
radii a < b, and their weights are solved from the weight that is left and the line's share of the variance. They
are unbiased because any distribution is a mixture of two-point ones that have its mean, from which (a, b) is drawn.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from herdjax.measures.parametric import standard_normal
from herdjax.numerics import linalg
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.noise import in_opposite_pairs, random_noise, to_unit
from herdjax.numerics.quantile_spline import QuantileSpline
from herdjax.rules.axes import Axes
from herdjax.rules.standard import standard_rule

_LAST_DEVIATE = 8.0  # a probability that is nearer to 1 rounds to it
_LAST_INNER_DEVIATE = 5.0  # the radius that would move beyond it has under 1e-12 of the mass
_LEAST_FIRST_SHARE = 0.1  # of the mean share: after a thinner innermost stratum, the next one's d / s could be large


def least_exact_size(dim: int) -> int:
    """The fewest points that have the exact covariance: a pair on each of d lines, and one more."""
    return 2 * dim + 2


@in_float64
def spherical_rules(key: Any, count: int, n: int, dim: int) -> tuple[Array, Array]:
    """Points of shape (count, n, dim) and their weights, for independent rules. An odd n has one point twice."""
    is_exact = n >= least_exact_size(dim)
    lines = n // 2 - is_exact
    rank = min(lines, dim)
    radial, angular = jnp.split(random_noise(key, (count, 1 + lines + dim * rank)), [1 + lines], axis=1)
    directions = _orthonormal_rows(standard_normal(to_unit(angular)).reshape(count, dim, rank))
    if is_exact:
        fixed, shares = _lines(dim, lines)
        squares, weights = _exact_radii(dim, shares, radial)
        directions = np.vstack([fixed[:1], fixed])[None] @ directions
    else:
        shares = np.full(lines, 1 / lines)
        squares, weights = _stratified(dim, shares, radial), jnp.tile(shares, (count, 1))
    half = jnp.sqrt(squares)[..., None] * directions
    copies = np.bincount(places := np.arange(n) % (n - n % 2))[places]
    return (
        jnp.concatenate([half, -half, half[:, : n % 2]], axis=1),
        jnp.concatenate([weights, weights, weights[:, : n % 2]], axis=1) / (2 * copies[None]),
    )


def _orthonormal_rows(normals: Array) -> Array:
    """Uniformly distributed. Without the signs, they would lean the way of LAPACK's convention."""
    q, r = linalg.qr(normals)
    return q.mT * jnp.where(jnp.diagonal(r, axis1=1, axis2=2) < 0, -1, 1)[..., None]


def _lines(dim: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The directions of the standard rule's pairs and their shares of the variance, from the innermost outwards."""
    x, w = (each[:count] for each in standard_rule(Axes(dim, 0), 2 * count))
    radii = np.linalg.norm(x, axis=1)
    shares = 2 * w * radii**2 / dim
    first = np.where(shares * count > _LEAST_FIRST_SHARE, radii, np.inf).argmin()
    order = np.lexsort([radii, np.arange(count) != first])
    return (x / radii[:, None])[order], shares[order]


def _exact_radii(dim: int, shares: np.ndarray, noise: Array) -> tuple[Array, Array]:
    """Squared radii and weights: two on the first line, and one on each of the others."""
    outer = _stratified(dim + 2, shares[1:], noise[:, 1:])
    weights = dim * shares[None, 1:] / outer
    left, variance = 1 - weights.sum(1, keepdims=True), dim * shares[0]
    a, b = (jnp.exp(spline(standard_normal(to_unit(noise[:, :1])))) for spline in _two_point_splines(dim, shares[0]))
    inner = (left * b - variance) / (b - a)
    return jnp.hstack([a, b, outer]), jnp.hstack([inner, left - inner, weights])


def _stratified(freedom: int, masses: np.ndarray, noise: Array) -> Array:
    """A draw from each of the last strata of χ², which have these masses."""
    starts, offsets = 1 - masses[::-1].cumsum()[::-1], to_unit(in_opposite_pairs(noise, len(masses)))
    probabilities = (starts[None] + masses[None] * offsets).clip(0, 1)
    return jnp.exp(_chi_squared_spline(freedom)(standard_normal(probabilities)))


@functools.lru_cache(maxsize=128)
def _chi_squared_spline(freedom: int) -> QuantileSpline:
    """Of the log. Inverting χ² in compiled code would cost more than all the rest."""

    def log_quantiles(z: np.ndarray) -> np.ndarray:
        tail = special.ndtr(-np.abs(z))
        return np.log(np.where(z < 0, _chi_squared_quantile(freedom, tail), special.chdtri(freedom, tail)))

    return QuantileSpline.of(log_quantiles, _LAST_DEVIATE)


@functools.lru_cache(maxsize=128)
def _two_point_splines(dim: int, share: float) -> list[QuantileSpline]:
    """Of log a and log b, in the innermost stratum of χ²(d), which has this share of the variance.

    a lies below the stratum's mean m and b above it. They rise together, each through equal parts of its side's
    E|s − m|, so that every pair balances at m. b leaves m as a leaves 0, so they stay apart and the weights bounded.
    """
    from scipy.interpolate import CubicSpline  # slow to import

    mass = special.chdtr(dim, _chi_squared_quantile(dim + 2, min(share, 1)))
    mean = dim * share / mass
    below = special.chdtr(dim, mean)
    grid, log_odds = np.linspace(-8.5, 8.5, 2**12), np.linspace(-32, 32, 2**9)  # both reach past the last deviate

    def probabilities(start: float, stop: float) -> np.ndarray:
        """Where one side's E|s − m| is divided at each of the odds."""
        squares = _chi_squared_quantile(dim, (start + (stop - start) * special.ndtr(grid)).clip(max=1 - 1e-16))
        cells = np.abs(squares - mean) * np.exp(-(grid**2) / 2) + 1e-300
        before, after = cells.cumsum() - cells / 2, cells[::-1].cumsum()[::-1] - cells / 2
        return start + (stop - start) * special.ndtr(np.interp(log_odds, np.log(before / after), grid))

    sides = np.column_stack([probabilities(0, below), probabilities(below, mass)])
    deviates, first = np.unique(special.ndtri((sides.sum(1) - below) / mass), return_index=True)
    kept = np.abs(deviates) < _LAST_INNER_DEVIATE + 0.1
    logs = np.log(_chi_squared_quantile(dim, sides[first[kept]]))
    return [QuantileSpline.of(CubicSpline(deviates[kept], each), _LAST_INNER_DEVIATE) for each in logs.T]


def _chi_squared_quantile(freedom: int, probabilities: Any) -> Any:
    return 2 * special.gammaincinv(freedom / 2, probabilities)
