"""Kernel hyperparameters by marginal likelihood."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import ArrayLike

from herdjax.gp.fitting import Prior, fit_log_params
from herdjax.kernels import Kernel
from herdjax.numerics.checks import as_points, is_traced, require_finite, require_valid
from herdjax.numerics.cholesky import nugget
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.memory import fit_floats, require_memory
from herdjax.numerics.transforms import refuse_gradient
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.bq import as_noise, as_values
from herdjax.quadrature.rule import Rule
from herdjax.tables.labels import beside

_TRIAL_LENGTHSCALES = (0.1, 0.3, 1.0, 3.0)  # in units of the points' spread
_STEPS, _TOLERANCE = 100, 1e-6
_FLAT_PRECISION = 1e-8  # keeps Newton's matrix definite along a direction that the likelihood ignores
_LOG_RANGE = {"lengthscale": math.log(1e3), "variance": math.log(1e12), "multiple": math.log(1e40)}
_SHAPE_LOG_RANGE = math.log(30)  # for any other hyperparameter
_NUGGETS = 30  # with one, rounding would make the likelihood too rough to climb


def fit(kernel: Kernel, points: ArrayLike | Rule, values: Any, *, noise: ArrayLike = 0.0) -> Kernel:
    """The kernel whose hyperparameters maximise the marginal likelihood, with a flat prior on a constant mean.

    It runs under `jit` and `vmap`, but is not differentiable.

    Args:
        kernel: The kind of kernel to fit. Matérn's ν and the Sobolev order stay as given.
        points: An (n, d) array, or a `Rule`.
        values: An array with one row per point, or a pytree of them. Several outputs share the one kernel.
        noise: The known variance of the error in each value. By default the values are taken as exact, and noisy ones
            then give lengthscales that are far too short. `bq(None, ...)` learns the noise itself.

    Returns:
        A kernel of the same kind. Each lengthscale has become one per dimension, within a factor of 1,000 of the
        points' spread.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(30, 2))
        >>> kernel = hj.fit(hj.RBF(), points, np.sin(points[:, 0]))
        >>> print(kernel.lengthscale[1] > 10 * kernel.lengthscale[0])  # the second input does not matter
        True
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"The first argument must be a kernel, such as hj.RBF(), not {type(kernel)}.")
    array = as_points(points)
    require_finite(array, "points")
    require_valid(kernel)
    kernel.check_dimension(array.shape[1])
    outputs = jax.tree.leaves(as_values(beside(values, points, "values"), len(array)))
    if not is_traced(outputs) and not any(np.ptp(np.asarray(output), axis=0).any() for output in outputs):
        raise ValueError("The values are all the same, so they say nothing about a kernel. Their mean is that value.")
    floats = fit_floats(len(array), sum(output.size for output in outputs))
    require_memory(floats, f"Fitting a kernel to {len(array)} points", "Use fewer points: see hj.compress")
    problem = refuse_gradient(
        (kernel, array, outputs, as_noise(beside(noise, points, "noise"), len(array))),
        "hj.fit is not differentiable. Call it outside the gradient, or on jax.lax.stop_gradient of its arguments.",
    )
    if not any(map(eqx.is_array_like, jax.tree.leaves(kernel))):
        return kernel
    if is_traced(problem):
        return _fit(*problem)
    with eager_float64():  # a variance can be beyond float32's range
        return jax.device_get(_fit(*problem))


def _by_name(function: Callable[[str, Array], Array], hyperparameters: Any) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: function(getattr(path[-1], "name", ""), leaf), hyperparameters)


@functools.partial(in_float64, fast_compile=True)
def _fit(kernel: Kernel, points: Array, leaves: list[Array], noise: Array) -> Kernel:
    n, dim = points.shape
    outputs = jnp.hstack([leaf.reshape(n, -1) for leaf in leaves])
    outputs -= outputs.mean(0, keepdims=True)
    spread = jnp.where(jnp.ptp(points, axis=0) > 0, points.std(0), 1) * dim**0.5
    given, structure = eqx.partition(kernel, eqx.is_inexact_array)
    given = _by_name(lambda name, leaf: jnp.broadcast_to(leaf, (dim,)) if name == "lengthscale" else leaf, given)

    # The search runs over logarithms, measured from a kernel on the data's own scales.
    names = {getattr(path[-1], "name", "") for path, _ in jax.tree.leaves_with_path(given)}
    height = "variance" if "variance" in names else "multiple"
    amplitude = (outputs**2).mean() / kernel.diagonal(points).mean()
    origin = _by_name(lambda name, leaf: {"lengthscale": spread, height: amplitude * leaf}.get(name, leaf), given)
    centre, unravel = ravel_pytree(origin)

    def per_entry(function: Callable[[str], float]) -> Array:
        return ravel_pytree(_by_name(lambda name, leaf: jnp.full_like(leaf, function(name)), origin))[0]

    def kernel_at(log_params: Array) -> Kernel:
        return eqx.combine(unravel(centre * jnp.exp(log_params)), structure)

    def covariance_row(log_params: Array, index: Array) -> Array:
        row = kernel_at(log_params).pairwise(points[index][None], points)[0]
        return row + (jnp.arange(n) == index) * (_NUGGETS * nugget(row, n) + noise)

    is_length, is_height = per_entry(lambda name: name == "lengthscale"), per_entry(lambda name: name == height)
    bound = per_entry(lambda name: _LOG_RANGE.get(name, _SHAPE_LOG_RANGE))
    flat = Prior(0 * bound, _FLAT_PRECISION * jnp.eye(len(bound)), bound)
    free_amplitude = (noise == 0).all() & is_height.any()
    as_given = jnp.log(jnp.where(is_length > 0, ravel_pytree(given)[0] / centre, 1))
    # The likelihood can have a smooth mode and a rough one, so there is a descent from each side.
    short, medium, long, longest = (math.log(scale) * is_length for scale in _TRIAL_LENGTHSCALES)
    starts = jnp.array([[short, short, medium], [as_given, long, longest]])

    def descend(starts: Array) -> tuple[Array, Array]:
        fit = fit_log_params(covariance_row, outputs, n - 1, free_amplitude, flat, starts, _STEPS, _TOLERANCE)
        return fit.log_params + jnp.log(fit.amplitude) * is_height, fit.loss

    ends, losses = lax.map(descend, starts)
    return kernel_at(jnp.where(jnp.isfinite(losses.min()), ends[jnp.argmin(losses)], jnp.nan))
