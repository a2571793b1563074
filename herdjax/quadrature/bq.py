"""Bayesian quadrature on given points."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from herdjax.embeddings import Target, checked_target
from herdjax.gp.system import GramSystem
from herdjax.gp.weights import Weighting, check_weighting
from herdjax.kernels import Kernel
from herdjax.numerics.checks import as_floats, is_traced, require_finite
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.memory import require_memory, solve_floats
from herdjax.quadrature.discrepancy import require_scores
from herdjax.quadrature.estimate import Estimate
from herdjax.quadrature.rule import Rule, points_for, weighted_total
from herdjax.tables.labels import beside


def bq_weights(
    kernel: Kernel | None,
    measure: Any,
    points: ArrayLike | Rule,
    *,
    weighting: Weighting = "sum_to_one",
    noise: ArrayLike = 0.0,
) -> Float[Array, " n"]:
    """The weights that minimise MMD² + Σ noiseᵢ wᵢ² on these points. Free ones are (K + noise)⁻¹μ.

    `noise` is the variance of the error in each value: one number, or one per point.
    """
    problem = _checked(kernel, measure, points, weighting, noise)
    return require_scores(problem[0].measure, _bq_weights(*problem))


def bq(
    kernel: Kernel | None,
    measure: Any,
    points: ArrayLike | Rule,
    values: Any,
    *,
    weighting: Weighting = "sum_to_one",
    noise: ArrayLike = 0.0,
) -> Estimate:
    """The posterior of E f given valuesᵢ = f(pointsᵢ) + noise, under a Gaussian process prior with this kernel.

    `values` is an array with one row per point, or a pytree of them. The variance is MMD² + Σ noiseᵢ wᵢ² whatever
    the values, so it means something only for a kernel on their scale: see `fit`.
    """
    problem = _checked(kernel, measure, points, weighting, noise)
    estimate = _bq(*problem, values=as_values(beside(values, points, "values"), len(problem[1])))
    require_scores(problem[0].measure, jax.tree.leaves(estimate.std)[0])
    return estimate


def _checked(
    kernel: Kernel | None, measure: Any, points: Any, weighting: Weighting, noise: Any
) -> tuple[Target, Any, Any, Weighting, Any]:
    target = checked_target(kernel, measure)
    array, indices = points_for(target, points)
    check_weighting(weighting, target.measure)
    require_gram_memory(len(array), weighting)
    return target, array, indices, weighting, as_noise(beside(noise, points, "noise"), len(array))


def require_gram_memory(n: int, weighting: Weighting, copies: int = 0) -> None:
    """Refuse a solve, by a caller that holds `copies` matrices at once if that is more than the solve's own."""
    floats = solve_floats(n, simplex=weighting == "simplex", copies=copies)
    require_memory(floats, f"Solving for the weights of {n} points", "Use fewer points: see hj.compress")


def as_noise_setting(noise: Any) -> Any:
    """One variance as a float, or "fit"."""
    if isinstance(noise, str) and noise != "fit":
        raise ValueError(f"noise must be a variance or 'fit', not {noise!r}.")
    return noise if isinstance(noise, str) else float(as_noise(noise))


def as_noise(noise: Any, count: int | None = None) -> Any:
    variance = as_floats(noise, "noise")
    if variance.shape not in ((), (count,)):
        each = "" if count is None else f" or one per point, {count} in all"
        raise ValueError(f"noise must be one variance{each}, not an array of shape {variance.shape}.")
    if is_traced(variance):
        return jnp.where(variance >= 0, variance, jnp.nan)
    if not (np.isfinite(variance) & (np.asarray(variance) >= 0)).all():
        raise ValueError("noise is a variance, so it must be finite and not negative.")
    return variance


def as_values(values: Any, count: int) -> Any:
    """Arrays with one row per point. A list is such an array; dicts and tuples of arrays are pytrees."""

    def is_array(node: Any) -> bool:
        return isinstance(node, list) or (
            isinstance(node, tuple) and all(np.ndim(x) == 0 and not isinstance(x, Mapping) for x in node)
        )

    def checked(path: Any, leaf: Any) -> Any:
        name = "values" + jax.tree_util.keystr(path)
        array = as_floats(leaf, name)
        if array.shape[:1] != (count,):
            raise ValueError(f"{name} must have one row for each of the {count} points, not shape {array.shape}.")
        require_finite(array, name)
        return array

    arrays = jax.tree.map_with_path(checked, values, is_leaf=is_array)
    if not jax.tree.leaves(arrays):
        raise ValueError("values is empty: give the function's value at each point.")
    return arrays


@in_float64
def _bq_weights(target: Target, points: Array, indices: Array | None, weighting: Weighting, noise: Array) -> Array:
    return GramSystem.at(target, target.sites(points, indices)).weights(noise, weighting)


@in_float64
def _bq(
    target: Target, points: Array, indices: Array | None, weighting: Weighting, noise: Array, values: Any
) -> Estimate:
    system = GramSystem.at(target, target.sites(points, indices))
    weights = system.weights(noise, weighting)
    stand_in = target.error**2 * jnp.diagonal(system.gram).mean()
    std = jnp.sqrt(system.variance(target.squared_norm(), weights, noise) + stand_in)
    mean = weighted_total(weights, values)
    return Estimate(mean, jax.tree.map(lambda leaf: jnp.broadcast_to(std, leaf.shape), mean))
