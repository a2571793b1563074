"""Bayesian quadrature on given points (O'Hagan, "Bayes–Hermite quadrature", 1991).

Model f as a Gaussian process with kernel k. Given its values at n points, whose Gram matrix is K and whose kernel means
are μ, the posterior of E f has mean Σ wᵢ f(xᵢ) for w = K⁻¹μ, and its variance is the MMD² of those weights. This file
checks the arguments, and picks one of the estimators in `estimators.py`.
"""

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
from herdjax.kernels import RBF, Kernel
from herdjax.measures import Measure, Scored
from herdjax.numerics.checks import as_floats, as_points, is_traced, require_finite
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.memory import require_memory, solve_floats
from herdjax.quadrature.discrepancy import require_scores
from herdjax.quadrature.estimate import Estimate
from herdjax.quadrature.estimators import with_control_variates, with_fitted_kernel, with_given_kernel
from herdjax.quadrature.rule import Rule, points_for
from herdjax.stein import stein_tilt
from herdjax.stein.control_variates import regression_floats
from herdjax.tables.labels import beside

_FEWER_POINTS = "Use fewer points: see hj.compress"
_MATRICES = 4  # that `bq` holds at once: a solve's, and the inverse factor that the residuals need


def bq_weights(
    kernel: Kernel | None,
    measure: Any,
    points: ArrayLike | Rule,
    *,
    weighting: Weighting = "sum_to_one",
    noise: ArrayLike = 0.0,
) -> Float[Array, " n"]:
    """The weights that minimise MMD² + Σ noiseᵢ wᵢ² on these points. Free ones are (K + noise)⁻¹μ.

    They are differentiable in the kernel, the measure, the points and the noise. The cost is O(n³).

    Args:
        kernel: Any kernel, or None for one scaled to the measure.
        measure: The distribution that the points should stand for.
        points: An (n, d) array, or a `Rule`.
        weighting: The constraint on the weights: "sum_to_one", "simplex", "free" or "equal".
        noise: The variance of the error in each value: one number, or one per point.

    Returns:
        One weight for each point.

    Examples:
        >>> print(hj.bq_weights(hj.RBF(2.0), hj.Gaussian(0.0, 1.0), [-1.5, 0.0, 1.5]).round(1))
        [0.2 0.6 0.2]
    """
    target = checked_target(kernel, measure)
    array, indices = points_for(target, points)
    check_weighting(weighting, target.measure)
    require_gram_memory(len(array), weighting)
    noise = as_noise(beside(noise, points, "noise"), len(array))
    return require_scores(target.measure, _bq_weights(target, array, indices, weighting, noise))


def bq(
    kernel: Kernel | None,
    measure: Any,
    points: ArrayLike | Rule,
    values: Any,
    *,
    weighting: Weighting = "sum_to_one",
    noise: ArrayLike = 0.0,
) -> Estimate:
    """Bayesian quadrature: E f ≈ Σ wᵢ valuesᵢ, for valuesᵢ = f(pointsᵢ) + noise, with a calibrated error bar.

    The weights are `bq_weights`' for the kernel. `std` adds these `errors` in quadrature:

    - "model" is √(MMD² + Σ noiseᵢ wᵢ²), the posterior standard deviation under a Gaussian process with this kernel.
    - "residual" is about √Σ (wᵢeᵢ)² for the leave-one-out residuals eᵢ, less the noise that "model" has counted.
    - "mismatch", for control variates alone, is zero unless the draws disagree with their scores.

    Args:
        kernel: The prior covariance of f, on the values' scale. None fits one to each leaf of `values`, and holds it
            fixed under `grad`; `std` is then infinite with fewer than four distinct points, or exact values that are
            all equal.
        measure: The distribution to average over.
        points: An (n, d) array, or a `Rule`. On a `Scored`, a `Rule` of its rows, or all its draws in the order drawn.
            With all of them and no kernel the scores are control variates, and the cost is linear in n, not cubic.
        values: An array with one row per point, or a pytree of them.
        weighting: The constraint on the weights: "sum_to_one", "simplex", "free" or "equal".
        noise: The variance of the error in each value: one number, or one per point.

    Returns:
        An `Estimate` with the structure and shape of one value.

    Examples:
        >>> points = np.linspace(-4, 4, 17)
        >>> print(f"{hj.bq(hj.RBF(), hj.Gaussian(0.0, 1.0), points, np.cos(points)).mean:.3f}")
        0.607

    Notes:
        The error bar:

        - It cannot know of what no point has seen. An event needs about ten hits. With 64 points half as wide as a
          standard normal in the plane, 65% of intervals for the mean of abs(x₀) hold.
        - Copies of a point are left out together, so repeating a point does not narrow it.
        - With equal weights, "residual" is about the plain standard error, which overstates that of herded points.

        The fitted kernel:

        - The columns of one array share a kernel, but for its variance, so their scales may differ. With `noise` they
          share the variance too.
        - It is fitted to at most 256 evenly spaced points, and all the points get weights. If the others show that it
          is too smooth, a ridge moves that column's weights toward equal ones.

        Control variates:

        - Sixteen consecutive blocks of draws are held out in turn, which allows for autocorrelation that dies out
          within a block. With 1,000 Metropolis draws whose steps are far too short or too long, 70% to 85% of intervals
          hold.
        - Once the rest is sharpened, a tail that the draws never reached is most of the error. For E x² from 1,000
          independent draws, about 76% of intervals hold under Student's t₅, and 80% under Laplace's distribution.
        - Scores cannot tell the shares of separate modes, so there the estimate is about as good as the plain mean.
        - Scores that cannot describe the draws, such as those of the wrong sign, are refused. A trace skips that check.
        - A `Scored`'s weights weigh the draws. With a kernel of your own, take `RBF` for smooth outputs.

    References:
        - O'Hagan, "Bayes–Hermite quadrature" (1991).
        - Huszár and Duvenaud, "Optimally-weighted herding is Bayesian quadrature" (2012).
        - Oates, Girolami and Chopin, "Control functionals for Monte Carlo integration" (2017).
    """
    # A fit starts from the whitening in a default Stein kernel. Any other default would be built only to be replaced.
    has_scores = isinstance(measure, Measure) and measure.has_scores
    target = checked_target(RBF() if kernel is None and not has_scores else kernel, measure)
    rows = _as_all_draws(target.measure, points)
    array, indices = points_for(target, rows or points)
    check_weighting(weighting, target.measure)
    problem = target, array, indices, as_noise(beside(noise, points, "noise"), len(array))
    leaves, structure = jax.tree.flatten(as_values(beside(values, points, "values"), len(array)))
    if rows and kernel is None and weighting == "sum_to_one":
        _check_draws(measure, max(leaf.size for leaf in leaves) // len(array))
        found = [with_control_variates(*problem, leaf) for leaf in leaves]
    else:
        way_out = "Pass None for the kernel, with the default weighting" if rows else _FEWER_POINTS
        require_gram_memory(len(array), weighting, _MATRICES, way_out)
        if kernel is None:
            found = [with_fitted_kernel(*problem, leaf, weighting, bool(rows)) for leaf in leaves]
        else:
            found = with_given_kernel(*problem, leaves, weighting, bool(rows))
    require_scores(target.measure, found[0].mean)
    return jax.tree.transpose(structure, jax.tree.structure(found[0]), jax.tree.unflatten(structure, found))


def _as_all_draws(measure: Measure, points: Any) -> Rule | None:
    """The points as a rule of all a `Scored`'s rows, if they may be that. `points_for` then checks that they are."""
    if not isinstance(measure, Scored) or (isinstance(points, Rule) and points.indices is not None):
        return None
    array = as_points(points)
    return Rule(array, indices=np.arange(len(array))) if array.shape == measure.points.shape else None


def _check_draws(measure: Scored, columns: int) -> None:
    n, dim = measure.points.shape
    require_memory(regression_floats(n, dim, columns), f"A regression on {n} draws", "Use every second draw or fewer")
    if not is_traced(measure) and getattr(measure.points, "is_fully_addressable", True):
        # It raises if no weights can make the draws agree with the scores.
        stein_tilt(*jax.device_get((measure.points, measure.scores, measure.weights)))


def require_gram_memory(n: int, weighting: Weighting, copies: int = 0, way_out: str = _FEWER_POINTS) -> None:
    """Refuse a solve, by a caller that holds `copies` matrices at once if that is more than the solve's own."""
    floats = solve_floats(n, simplex=weighting == "simplex", copies=copies)
    require_memory(floats, f"Solving for the weights of {n} points", way_out)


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
