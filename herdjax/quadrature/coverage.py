"""Which parameters of a mixture, and which row weights, a rule's points can be differentiated in.

The derivative in a component's weight is E f over that component, less E f, however little weight it has now. Points
chosen for the whole measure may lie nowhere near it, and no weights on them can then tell. So the rule's derivative is
tried on each coordinate and its square, whose true derivatives are known, and it becomes NaN where it fails.
That says nothing of second derivatives, and those that the points do not follow are refused.

The tail of a cloud of particles would fail too, but harmlessly: an importance weight changes as little as it weighs.
Reverse mode cannot see how a weight changes, since that factor is applied afterwards. So in a cloud only the members
that stand apart from it are tried, and none if the measure says that it has importance weights.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from herdjax.measures import Blend, Empirical, Measure
from herdjax.measures.base import LARGEST_LOG_RATIO, normalised
from herdjax.numerics.transforms import frozen, refuse_second_derivatives

Follow = Callable[..., tuple[Array, Array]]

# A derivative may be off by this share of itself, and by this share of the error of a single draw.
_RELATIVE_ERROR, _SHARE_OF_A_DRAW = 0.03, 0.2
# Above this share of a point's worth of mass, only a gross error counts: ordinary mixtures have such components.
_NEGLIGIBLE, _GROSS_ERROR = 0.01, 0.5

_CLOUD = 12  # the fewest members that show how closely a cloud is packed
_GAP = 2.5  # an empty stretch this many times the cloud's own scale sets apart whatever lies beyond it
_FIRST_ORDER_ONLY = (
    "Points chosen for a whole mixture follow its components, and the weights of a second mixture, to first order "
    "only, so this second derivative would be wrong. Give each component its own rule, or choose the points with "
    "jax.lax.stop_gradient on them and differentiate hj.bq on them."
)


def with_coverage_checked(follow: Follow, measure: Measure, *arguments: Any) -> tuple[Array, Array]:
    """The points and weights `follow(measure, *arguments)`, with NaN derivatives in weights that they do not cover.

    `follow` must not close over arrays. The check is traced only if a weight is differentiated.
    """
    if weights := _weights(measure):
        checked = _checked(weights, frozen((measure, arguments)), follow=follow)
        measure = _with_weights(measure, checked)
    return follow(_to_first_order(measure), *arguments)


def _to_first_order(measure: Measure) -> Measure:
    """A point that components share takes the average of their moves, which is right to first order only. And the
    derivative in two vectors of weights at once is that of a corner of the measure, which neither check has tried.
    """
    mixtures = [part for part in measure.parts() if isinstance(part, Blend)]
    inside, weights = set(map(id, jax.tree.leaves(mixtures))), {id(mixture.weights) for mixture in mixtures}
    arrays = [leaf for leaf in jax.tree.leaves(measure) if id(leaf) in inside and eqx.is_inexact_array(leaf)]
    guarded = refuse_second_derivatives(arrays, [id(array) in weights for array in arrays], _FIRST_ORDER_ONLY)
    replacements = dict(zip(map(id, arrays), guarded, strict=True))
    return jax.tree.map(lambda leaf: replacements.get(id(leaf), leaf), measure)


def _weighted(measure: Measure) -> list[Any]:
    """The parts whose weights are checked."""
    parts = (part for part in measure.parts() if isinstance(part, Blend | Empirical))
    return [part for part in parts if part.weights is not None and not part.importance]


def _weights(measure: Measure) -> list[Array]:
    return [part.weights for part in _weighted(measure)]


def _with_weights(measure: Measure, weights: list[Array]) -> Measure:
    return eqx.tree_at(_weights, measure, weights)


@eqx.filter_custom_jvp
def _checked(weights: list[Array], problem: Any, *, follow: Follow) -> list[Array]:
    return weights


@_checked.def_jvp
def _(primals: Any, tangents: Any, *, follow: Follow) -> tuple[list[Array], list[Array | None]]:
    weights, problem = primals
    return _checked(weights, problem, follow=follow), [
        None if tangent is None else tangent * jnp.where(_is_uncovered(follow, *frozen(problem), which), jnp.nan, 1)
        for which, tangent in enumerate(tangents[0])
    ]


@jax.numpy_dtype_promotion("standard")  # a rule of differentiation is traced after `in_float64` has ended
def _is_uncovered(follow: Follow, measure: Measure, arguments: Any, which: int) -> Array:
    """For each entry of one of the measure's vectors of weights, whether the derivative in it is wrong."""
    every = _weights(measure)
    weights = every[which]

    def varied(weights: Array) -> Measure:
        return _with_weights(measure, [*every[:which], weights, *every[which + 1 :]])

    (points, rule), slope = jax.linearize(lambda weights: follow(varied(weights), *arguments), weights)
    n, dim = jnp.count_nonzero(rule), points.shape[1]  # not counting points of weight zero
    centre = measure.moments().mean
    true_sums, true_slope = jax.linearize(lambda weights: _true_sums(varied(weights), centre), weights)
    variances = true_sums[1] + (1e-6 * centre) ** 2 + 1e-60  # a fixed coordinate varies by rounding
    units = jnp.stack([jnp.sqrt(variances), variances])
    is_rows = isinstance(measure, Empirical)

    def fails(group: Array) -> Array:
        size = jnp.maximum(group.sum(), 1)
        direction = group * (weights.sum() / size)
        truth = true_slope(direction) / units
        error = _sums(points, slope(direction)[1], centre) / units - truth
        # A few rows differ from the rest by chance. The variances of a coordinate and its square add up to about 3.
        draws = _SHARE_OF_A_DRAW + is_rows * 2 / jnp.sqrt(size)
        allowed = _RELATIVE_ERROR * jnp.linalg.norm(truth) + draws * (3 * dim) ** 0.5
        # A group with a point's worth of the mass gets its points, and is estimated as well as the rest.
        worth = n * (group * normalised(weights)).sum()
        gross = _GROSS_ERROR * jnp.linalg.norm(truth) + (1 + draws) * (3 * dim) ** 0.5
        return group & (worth < 1) & ~(jnp.linalg.norm(error) <= jnp.where(worth < _NEGLIGIBLE, allowed, gross))

    apart = _apart_in_weight(weights)
    if is_rows or len(weights) > len(points):
        # Only changes that are smooth across them are followed, so it takes a second cloud to fail.
        return fails(apart & (apart.sum() >= _CLOUD))
    each = jnp.eye(len(weights), dtype=bool)
    if len(weights) < _CLOUD:
        return jax.vmap(fails)(each).any(0)
    tried = _apart_in_space(_weighted(measure)[which], apart)
    return jax.lax.cond(tried.any(), lambda: tried & jax.vmap(fails)(each).any(0), lambda: tried)


def _apart_in_weight(weights: Array) -> Array:
    """The weights below a gap that is wide beside the range of those above it, or of those just below it."""
    depths = jnp.minimum(jnp.log(weights.max() / weights), LARGEST_LOG_RATIO)
    ordered = jnp.sort(depths)
    above = jnp.where(jnp.arange(1, len(weights)) >= _CLOUD, ordered[:-1], jnp.inf)
    # Weights that have underflowed are equal without being close, so they do not count as packed.
    ends = jnp.append(jnp.where(ordered < LARGEST_LOG_RATIO, ordered, jnp.inf), jnp.full(_CLOUD - 1, jnp.inf))
    return _beyond_a_gap(depths, jnp.maximum(jnp.minimum(above, ends[_CLOUD:] - ordered[1:]), 1))


def _apart_in_space(cloud: Blend | Empirical, is_light: Array) -> Array:
    """The members beyond a gap at the cloud's edge, in any coordinate, and the light ones that lie by themselves."""
    if isinstance(cloud, Blend):
        means, variances = cloud.over_components(lambda component: component.moments())
    else:
        means, variances = cloud.points, jnp.zeros_like(cloud.points)
    whole, widths = cloud.moments(), jnp.sqrt(variances)
    beyond = jax.vmap(_beyond_a_gap, (1, 0))(jnp.abs(means - whole.mean[None]) + widths, whole.deviations()).any(0)
    distances = jnp.abs(means[:, None] - means[None]) + jnp.abs(widths[:, None] - widths[None])
    overlaps = (distances <= _GAP * widths[None]).all(2) & ~jnp.eye(len(means), dtype=bool)
    # Simplex weights leave zeros all through a cloud. They are part of it, if a member with weight overlaps them.
    return beyond | (is_light & ~(overlaps & ~is_light[None]).any(1))


def _beyond_a_gap(values: Array, scale: Array) -> Array:
    ordered = jnp.sort(values)
    return values > jnp.min(ordered[:-1], where=jnp.diff(ordered) > _GAP * scale, initial=jnp.inf)


def _true_sums(measure: Measure, centre: Array) -> Array:
    """E (X − centre) and E (X − centre)², for each coordinate."""
    mean, variances = measure.moments()
    return jnp.stack([mean - centre, (mean - centre) ** 2 + variances])


def _sums(points: Array, weights: Array, centre: Array) -> Array:
    offsets = points - centre[None]
    return jnp.stack([weights @ offsets, weights @ offsets**2])
