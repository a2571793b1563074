"""From chosen points to a rule: rounding, weights, and the derivatives of both.

The search is not differentiated. The points move with the measure's location and scale, and the weights do the rest.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.gp.system import GramSystem
from herdjax.gp.weights import Weighting
from herdjax.measures import Empirical, GaussianMixture, Measure
from herdjax.numerics.checks import is_traced
from herdjax.numerics.float64 import COARSEST_ROUNDING, in_float64, returns_float32
from herdjax.numerics.padding import PADDING_NOISE
from herdjax.numerics.transforms import frozen, tangent_only, tied_to, with_derivatives_of
from herdjax.quadrature.coverage import with_coverage_checked
from herdjax.quadrature.discrepancy import require_scores
from herdjax.quadrature.rule import Rule

_MOST_CORRECTED = 256  # points: herding's first ones cover the measure, and a solve on all would cost O(n³)
_DAMPING = 0.1  # of k(x, x): an exact solve would give large changes of alternating sign, which a filter amplifies


class Selected(NamedTuple):
    """What a search returns."""

    points: Array
    indices: Array | None
    history: Array | None
    too_coarse: Array  # whether the caller's precision cannot hold the points
    weights: Array | None = None  # if the search knows them
    size: Array | None = None  # how many of the points are real, if the rest are padding
    notes: Any = None


def selected(
    target: Target, sites: Array, units: Array, float32_out: bool, indices: Array | None, history: Array | None = None
) -> Selected:
    exact = target.points(sites)
    points = target.each(lambda point: target.as_returned(point, float32_out), exact)
    rounding = jnp.abs(exact) * (float32_out * 2.0**-24) if indices is None else jnp.abs(points - exact)
    reach = target.kernel.reach()
    too_coarse = (rounding > COARSEST_ROUNDING * jnp.where(jnp.isfinite(reach), reach, units)[None]).any()
    return Selected(points, indices, history, too_coarse)


def search_and_finish(
    search: Callable[..., Selected], target: Target, weighting: Weighting, noise: Any, *more: Any
) -> tuple[Rule, Any]:
    """Run `search(target, weighting, noise, *more, float32_out)` without derivatives, then make its rule."""
    problem = target, weighting, noise
    found = frozen(search(*frozen((*problem, *more)), returns_float32()))
    traced = is_traced((found, problem))
    if not traced and found.too_coarse:
        # Timestamps near 1e9, say. A float32 array would collapse them, but a NumPy one can stay float64.
        with jax.enable_x64(True):
            return jax.device_get(search_and_finish(search, *problem, *more))
    require_scores(target.measure, found.points)
    points, weights, history = found.points, found.weights, found.history
    if traced:
        points = jnp.where(found.too_coarse, jnp.nan, points)
    if traced or weights is None:
        points, weights, history = _finish(*problem, points, found.indices, history, found.size, traced)
    points, weights, indices, history = _trimmed((points, weights, found.indices, history), found.size)
    return Rule(points, weights, weighting, indices, history), found.notes


def _trimmed(arrays: Any, count: Array | None) -> Any:
    """Their first `count` rows. The host cuts them, since a slice on the device would be compiled for each count."""
    if count is None:
        return arrays

    def cut(array: Array) -> Array:
        return jax.device_put(np.asarray(array)[: int(count)], array.sharding if array.committed else None)

    return jax.tree.map(cut, arrays)


@in_float64
def _finish(
    target: Target,
    weighting: Weighting,
    noise: Array,
    points: Array,
    indices: Array | None,
    history: Array | None,
    count: Array | None,
    traced: bool,
) -> tuple[Array, Array, Array | None]:
    arguments = target, weighting, noise, points, indices, count, traced
    points, weights = with_coverage_checked(_follow, target.measure, *arguments)
    if traced and history is not None:
        history = tied_to(history, (target, noise))  # so that `Rule` sees a gradient coming, and refuses
    return points, weights, history


def _follow(
    measure: Measure,
    target: Target,
    weighting: Weighting,
    noise: Array,
    points: Array,
    indices: Array | None,
    count: Array | None,
    traced: bool,
) -> tuple[Array, Array]:
    target = dataclasses.replace(target, measure=measure)

    def solved(target: Target, points: Array, noise: Array) -> tuple[GramSystem, Array, Array]:
        system = GramSystem.at(target, target.sites(points, indices))
        if count is not None:
            noise += jnp.where(jnp.arange(len(points)) < count, 0, PADDING_NOISE * jnp.diagonal(system.gram).max())
        return system, noise, system.weights(noise, weighting)

    log_factors: Array | None
    # Only on request: where errors do not compound, as they do in a filter, moving points suit a smooth f better.
    if traced and isinstance(measure, GaussianMixture) and measure.importance:
        weights = solved(*frozen((target, points, noise)))[2]
        points, log_factors = measure.carry_rule(points, weights, frozen(target.kernel).reach())
    else:
        points, log_factors = target.carry(points, indices) if traced else (points, None)
    system, noise, weights = solved(target, points, noise)
    if log_factors is not None and weighting != "free":
        # Free weights sum to the share of the mass that the kernel sees from these points, and solving follows a
        # change of mixing weights only for that share. Likelihood ratios move the rest.
        seen = 0 if weighting == "equal" else jnp.clip(frozen(system).weights(frozen(noise), "free").sum(), 0, 1)
        reweighted = lax.stop_gradient(weights) * jnp.exp(log_factors)
        weights += (1 - seen) * tangent_only(reweighted / reweighted.sum())
        if weighting == "equal" and indices is not None and isinstance(measure, Empirical) and measure.importance:
            weights = with_derivatives_of(weights, weights + _from_other_rows(target, points, weights))
    return points, weights


def _from_other_rows(target: Target, points: Array, weights: Array) -> Array:
    """Zero, with the change of weights that keeps the rule's kernel mean in step with that of all the rows.

    Rows are chosen for where they are, not for how they move or gain weight, so their own derivatives are only a random
    sample. This is a control variate for them. It vanishes where they tell the truth, as under a shift.
    That steadies a filter, but biases a single gradient, so it is only for importance weights.
    """
    target = dataclasses.replace(target, kernel=frozen(target.kernel))
    first = points[:_MOST_CORRECTED]
    between = target.kernel.pairwise(first, points)
    gram = lax.stop_gradient(between[:, : len(first)])
    system = GramSystem(gram, tangent_only(target.means(first) - between @ weights))
    change = system.weights(_DAMPING * jnp.diagonal(gram).mean(), "sum_to_one")
    return jnp.pad(tangent_only(change), (0, len(points) - len(first)))
