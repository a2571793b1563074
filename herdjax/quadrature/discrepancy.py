"""Kernel means and the maximum mean discrepancy (Gretton et al., "A kernel two-sample test", 2012).

For independent Y and Y′ from the measure, the kernel mean is μ(x) = E k(x, Y), and z = E k(Y, Y′). Points with Gram
matrix K and weights w have MMD² = z − 2wᵀμ + wᵀKw.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from herdjax.embeddings import Target, checked_target
from herdjax.gp.system import GramSystem, floored, rounding_scale
from herdjax.kernels import Kernel
from herdjax.measures import Density, Empirical, Measure
from herdjax.measures.base import normalised
from herdjax.numerics.checks import as_vector, is_traced, require_finite
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.totals import Side, own_total
from herdjax.quadrature.rule import Rule, points_for
from herdjax.tables.labels import beside

_LARGEST_EXACT_GRAM = 1024  # beyond this many points, wᵀKw is summed in tiles


def kernel_mean(kernel: Kernel | None, measure: Any, points: ArrayLike | Rule) -> Float[Array, " n"]:
    """μ(x) = E k(x, Y) at each point, for Y from the measure.

    Args:
        kernel: Any kernel, or None for one scaled to the measure.
        measure: The distribution of Y.
        points: An (n, d) array, or a `Rule`.

    Returns:
        One value for each point.

    Examples:
        >>> print(hj.kernel_mean(hj.RBF(), hj.Gaussian(0.0, 3.0), [0.0, 2.0]).round(3))
        [0.5   0.303]
    """
    target = checked_target(kernel, measure)
    return _kernel_mean(target, *points_for(target, points))


@in_float64
def _kernel_mean(target: Target, points: Array, indices: Array | None) -> Array:
    return target.means(target.sites(points, indices))


def mmd(kernel: Kernel | None, measure: Any, points: ArrayLike | Rule, weights: ArrayLike | None = None) -> Array:
    """√(z − 2wᵀμ + wᵀKw): the worst error of the weighted points over the unit ball of the kernel's RKHS.

    With a `Scored` or `Density` this is the kernel Stein discrepancy.

    Args:
        kernel: Any kernel. None is the one that `sbq` and `herd` scale to the measure: the result is then free of
            units, and compares rules for that one measure.
        measure: The target. An array stands for the `Empirical` of its rows.
        points: An (n, d) array, a `Rule` or an `Empirical`.
        weights: They are used as given, without normalising. By default they are the points' own, or else equal.

    Returns:
        The MMD, not its square. Rounding puts a floor of about 3e-8·√k(x, x) under it, where its gradient is zero.

    Examples:
        >>> print(f"{hj.mmd(hj.RBF(), hj.Gaussian(0.0, 1.0), [-1.0, 1.0]):.2f}")
        0.21
    """
    target = checked_target(kernel, Empirical(measure) if isinstance(measure, np.ndarray | Array) else measure)
    array, indices = points_for(target, points)
    if weights is None and isinstance(points, Rule):
        weights = points.weights
    elif weights is None and isinstance(points, Empirical) and points.weights is not None:
        weights = normalised(points.weights)
    if weights is not None:
        weights = as_vector(beside(weights, points, "weights"), "weights", len(array))
        require_finite(weights, "weights")
    return require_scores(target.measure, _mmd(target, array, indices, weights))


@in_float64
def _mmd(target: Target, points: Array, indices: Array | None, weights: Array | None) -> Array:
    weights = jnp.full(len(points), 1 / len(points)) if weights is None else weights
    sites = target.sites(points, indices)
    if len(sites) <= _LARGEST_EXACT_GRAM:
        excess = GramSystem.at(target, sites).excess(weights)
    else:
        own = target.kernel.by_terms(lambda term: own_total(term, Side(sites, weights)))
        excess = own - 2 * weights @ target.means(sites)
    # Reading the diagonal off the Gram matrix would make XLA store the matrix.
    return jnp.sqrt(floored(target.squared_norm(), excess, rounding_scale(weights, target.kernel.diagonal(sites))))


def require_scores(measure: Measure, result: Any) -> Any:
    """Only running a `log_prob` shows whether its gradient is finite."""
    if isinstance(measure, Density) and not is_traced(result):
        require_finite(result, "The value and gradient of log_prob at every point, and so the result,")
    return result
