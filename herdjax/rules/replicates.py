"""The mean and the error bar from the values of a few independent unbiased rules.

The *sampling* error is the standard error of the rules' means, times Student's factor. That is not enough where f
jumps: an even rule puts nearly the same number of points on each side every time, so a few of them can agree exactly
and all be wrong. The *resolution* error is the height of such a jump times the mass that may hide between points.
"""

import functools
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from scipy import special

from herdjax.numerics.transforms import tangent_only
from herdjax.quadrature.estimate import Estimate

_LEVEL = 0.975  # the upper end of the 95% interval, where the normal factor is made to match Student's
_HIDDEN_MASS = 3 / NormalDist().inv_cdf(_LEVEL)  # in points: by the rule of three, a larger mass is hit 95% of the time


def estimate_from(structure: Any, has_net: bool, weights: Array, *leaves: Array) -> Estimate:
    """For weights of shape (rules, size), and the leaves of the values at all those points. One rule is exact."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        means, errors = zip(*map(functools.partial(_averaged, weights, has_net), leaves), strict=True)
        parts = {name: structure.unflatten([each[name] for each in errors]) for name in errors[0]}
        return Estimate.from_errors(structure.unflatten(means), parts)


def _averaged(weights: Array, has_net: bool, leaf: Array) -> tuple[Array, dict[str, Array]]:
    count, size = weights.shape
    values = leaf.astype(jnp.result_type(weights, leaf)).reshape(count, size, *leaf.shape[1:])
    weights = weights.reshape(count, size, *(1,) * (leaf.ndim - 1))
    means = (weights * values).sum(1)
    if count == 1:
        return means[0], dict.fromkeys(("sampling", "resolution"), jnp.zeros_like(means[0].real))
    held = jax.lax.stop_gradient(jnp.where(jnp.isfinite(means), means, 0))
    centre = held.mean(0)  # spares the digits of values far from zero
    means = centre + (weights * (values - centre)).sum(1)
    # A gradient in probabilities is less noisy if f is measured from a baseline, and unbiased if that is independent.
    means -= tangent_only(weights.sum(1)) * (jnp.roll(held, 1, axis=0) - centre)
    mean, student = means.mean(0), float(special.stdtrit(count - 1, _LEVEL)) / NormalDist().inv_cdf(_LEVEL)
    sampling = student * _norm(means - mean, 2) / (count * (count - 1)) ** 0.5
    offsets = (values - mean).reshape(count * size, *mean.shape)
    resolution = _HIDDEN_MASS * _largest_gap(offsets, jnp.abs(weights).ravel() / count)
    if has_net:
        resolution = jnp.maximum(resolution, _height(offsets) / len(offsets))
    resolution = jnp.where((leaf == leaf[0]).all(0), _unseen_height(leaf) * _HIDDEN_MASS / len(leaf), resolution)
    return mean, {"sampling": sampling, "resolution": resolution}


def _unseen_height(leaf: Array) -> Array | float:
    """The height of a jump that no point has seen: the size of the array's values. Zeros alone set it no bound."""
    if leaf.dtype == bool:
        return 1.0
    size = jnp.abs(jax.lax.stop_gradient(leaf)).max(initial=0)
    return jnp.where(size > 0, size, jnp.inf)


def _largest_gap(values: Array, masses: Array) -> Array:
    """The largest step between sorted values, times the mass of a point, or that beyond the step if it is less."""
    order = jnp.argsort(jax.lax.stop_gradient(values), axis=0)
    below = masses[order].cumsum(0)
    beyond = jnp.minimum(below, below[-1] - below)[:-1]
    steps = jnp.abs(jnp.diff(jnp.take_along_axis(values, order, 0), axis=0))
    return (steps * jnp.minimum(beyond, 1 / len(values))).max(0)


def _height(offsets: Array) -> Array:
    """√(Σx⁴ / Σx²), which for a step is about its height, however rare it is.

    Nets need it: they agree about a jump in one input even when smooth terms in the others hide it from the gaps.
    """
    spread, peak = _norm(offsets, 2), _norm(offsets, 4)
    return peak * (peak / jnp.where(spread > 0, spread, 1))


def _norm(rows: Array, order: int) -> Array:
    """Over the first axis, without overflow, and with a derivative of zero at zero."""
    unit = jax.lax.stop_gradient(jnp.abs(rows).max(0))
    scaled = jnp.where(unit == 0, 1, rows / jnp.where(unit == 0, 1, unit))
    return unit * (jnp.abs(scaled) ** order).sum(0) ** (1 / order)
