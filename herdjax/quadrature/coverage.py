"""Which parameters of a mixture, and which row weights, a rule's points can be differentiated in.

The derivative in a component's weight is E f over that component, less E f, however little weight it has now. Points
chosen for the whole measure may lie nowhere near it, and no weights on them can then tell. So the rule's derivative is
tried on each coordinate and its square, whose true derivatives are known, and it becomes NaN where it fails.
That says nothing of second derivatives, and those that the points do not follow are refused.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from herdjax.measures import Blend, Empirical, Measure
from herdjax.measures.base import normalised
from herdjax.numerics.transforms import frozen, refuse_second_derivatives

Follow = Callable[..., tuple[Array, Array]]

# A derivative may be off by this share of itself, and by this share of the error of a single draw.
_RELATIVE_ERROR, _SHARE_OF_A_DRAW = 0.03, 0.2
# Above this share of a point's worth of mass, only a gross error counts: ordinary mixtures have such components.
_NEGLIGIBLE, _GROSS_ERROR = 0.01, 0.5

# Weights are sorted into bins, each a factor of four lower. The last holds all the rest, and zero.
_BINS = 48
_UNDERFLOW_BINS = 16  # if weights come this near the last bin, its zeros are only the end of their range
_SMALLEST_GROUP = 12  # rows just below a gap: fewer may be the stragglers of a smooth range of weights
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
        measure = _to_first_order(_with_weights(measure, checked))
    return follow(measure, *arguments)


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


def _weights(measure: Measure) -> list[Array]:
    parts = (part for part in measure.parts() if isinstance(part, Blend | Empirical))
    return [part.weights for part in parts if part.weights is not None]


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

    if is_rows or len(weights) > len(points):
        return fails(_below_a_gap(weights))
    return jax.vmap(fails)(jnp.eye(len(weights), dtype=bool)).any(0)


def _below_a_gap(weights: Array) -> Array:
    """Many weights that are set apart from the heavier ones, as those of a second source of rows would be.

    Where there are more weights than points, only changes that are smooth across them are followed. The low end of a
    smooth range is left alone: importance weights have one, and it changes as little as it weighs.
    """
    bins = jnp.minimum(jnp.log2(weights.max() / weights) / 2, _BINS - 1).astype(jnp.int32)
    counts = jnp.bincount(bins, length=_BINS + 1)
    counts = counts.at[_BINS - 1].multiply(counts[_BINS - 1 - _UNDERFLOW_BINS : _BINS - 1].sum() == 0)
    is_gap = (counts[:-2] == 0) & (counts[1:-1] + counts[2:] >= _SMALLEST_GROUP)
    return is_gap.any() & (bins > jnp.argmax(is_gap))


def _true_sums(measure: Measure, centre: Array) -> Array:
    """E (X − centre) and E (X − centre)², for each coordinate."""
    mean, variances = measure.moments()
    return jnp.stack([mean - centre, (mean - centre) ** 2 + variances])


def _sums(points: Array, weights: Array, centre: Array) -> Array:
    offsets = points - centre[None]
    return jnp.stack([weights @ offsets, weights @ offsets**2])
