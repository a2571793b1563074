"""From chosen points to a rule: rounding, weights, and the derivatives of both.

The search is not differentiated. The points move with the measure's location and scale, and the weights do the rest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.embeddings.target import is_stein
from herdjax.kernels import Kernel
from herdjax.measures import Empirical, Measure
from herdjax.measures.base import log_ratio
from herdjax.numerics.checks import is_traced
from herdjax.numerics.float64 import in_float64, returns_float32
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.transforms import frozen, refuse_gradient, tangent_only, tied_to
from herdjax.quadrature.discrepancy import require_scores
from herdjax.quadrature.rule import Rule
from herdjax.quadrature.weights import Weighting, optimal_weights

_COARSEST_ROUNDING = 0.03  # in lengthscales


class Selected(NamedTuple):
    """What a search returns."""

    points: Array
    indices: Array | None
    history: Array | None
    too_coarse: Array  # whether the caller's precision cannot hold the points
    weights: Array | None = None  # if the search knows them
    notes: Any = None


def selected(
    target: Target, sites: Array, units: Array, float32_out: bool, indices: Array | None, history: Array | None = None
) -> Selected:
    exact = target.points(sites)
    points = target.each(lambda point: target.as_returned(point, float32_out), exact)
    rounding = jnp.abs(exact) * (float32_out * 2.0**-24) if indices is None else jnp.abs(points - exact)
    reach = target.kernel.reach()
    too_coarse = (rounding > _COARSEST_ROUNDING * jnp.where(jnp.isfinite(reach), reach, units)[None]).any()
    return Selected(points, indices, history, too_coarse)


def search_and_finish(
    search: Callable[..., Selected], kernel: Kernel, measure: Measure, weighting: Weighting, noise: Any, *more: Any
) -> tuple[Rule, Any]:
    """Run `search(kernel, measure, weighting, noise, *more, float32_out)` without derivatives, then make its rule."""
    problem = kernel, measure, weighting, noise
    found = frozen(search(*frozen((*problem, *more)), returns_float32()))
    traced = is_traced((found, problem))
    if not traced and found.too_coarse:
        # Timestamps near 1e9, say. A float32 array would collapse them, but a NumPy one can stay float64.
        with jax.enable_x64(True):
            return jax.device_get(search_and_finish(search, *problem, *more))
    require_scores(measure, found.points)
    points, weights, history = found.points, found.weights, found.history
    if traced:
        points = jnp.where(found.too_coarse, jnp.nan, points)
    if traced or weights is None:
        points, weights, history = _finish(*problem, points, found.indices, history, traced)
    return Rule(points, weights, weighting, found.indices, history), found.notes


@in_float64
def _finish(
    kernel: Kernel,
    measure: Measure,
    weighting: Weighting,
    noise: Array,
    points: Array,
    indices: Array | None,
    history: Array | None,
    traced: bool,
) -> tuple[Array, Array, Array | None]:
    target, log_factors = Target(kernel, measure), None
    if traced and not is_stein(measure):
        points, log_factors = _carried(measure, frozen(measure), points, indices)
    sites = target.sites(points, indices)
    if traced and is_stein(measure):
        points = tied_to(points, refuse_gradient((sites, measure), measure.no_gradient_message()))
    gram, means = target.kernel.pairwise(sites, sites), target.means(sites)
    weights = optimal_weights(gram, means, noise, weighting)
    if log_factors is not None and weighting != "free":
        # Free weights sum to the share of the mass that the kernel sees from these points, and solving follows a
        # change of mixing weights only for that share. Likelihood ratios move the rest.
        seen = 0 if weighting == "equal" else _seen_share(*lax.stop_gradient((gram, means, noise)))
        tilted = lax.stop_gradient(weights) * jnp.exp(log_factors)
        weights += (1 - seen) * tangent_only(tilted / tilted.sum())
    if traced and history is not None:
        history = tied_to(history, (kernel, measure, noise))  # so that `Rule` sees a gradient coming, and refuses
    return points, weights, history


def _seen_share(gram: Array, means: Array, noise: Array) -> Array:
    return jnp.clip(optimal_weights(gram, means, noise, "free").sum(), 0, 1)


def _carried(measure: Measure, held: Measure, points: Array, indices: Array | None) -> tuple[Array, Array]:
    if not isinstance(measure, Empirical) or indices is None:
        return jax.vmap(lambda point: measure.carry(held, point))(points)
    masses = take_rows(measure.masses(), indices)
    return points + tangent_only(take_rows(measure.points, indices)), log_ratio(masses, lax.stop_gradient(masses))
