"""Rules for any measure that can be drawn from: the standard rule through its quantiles, with its moments matched."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from herdjax.embeddings.moments import is_built_in, moments, pooled
from herdjax.integration.spaces import IndependentSpace, Space
from herdjax.integration.spaces.summaries import draws_at, on_host
from herdjax.measures import Independent, Measure
from herdjax.measures.base import normalised
from herdjax.numerics.checks import is_traced, require_finite
from herdjax.numerics.float64 import in_float64, returns_float32
from herdjax.numerics.sampling import normal_net
from herdjax.numerics.transforms import frozen
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.coverage import with_coverage_checked
from herdjax.quadrature.rule import Rule
from herdjax.rules.affine import host_columns, nan_if_rounded, normal_columns, shuffle, turned
from herdjax.rules.axes import FARTHEST, HALF_WIDTH, to_cube
from herdjax.rules.matching import Chart, matched
from herdjax.rules.standard import standard_columns
from herdjax.rules.tails import missed, tails_of

_DRAWS = 2**16  # Sobol' points that give the moments of a measure of a user's own type
_MOST_ROUNDS = 3  # of giving points to tails: the smaller rule that is left may miss other levels


def mapped_rule(measure: Measure, n: int, key: Any) -> Rule:
    is_normal = normal_columns(measure)
    if is_traced((measure, key)):
        x, weights = standard_columns(is_normal, n)
        shuffled = None if key is None else shuffle(is_normal, key)
        return Rule(*_carried(measure, to_cube(x, is_normal), weights, shuffled, returns_float32()), "simplex")
    measure = on_host(measure)
    with eager_float64():
        draw = partial(draws_at, measure)
        if is_built_in(measure):
            known = moments(measure, full=True, xp=np)
        else:
            known = pooled(draw(special.ndtr(normal_net(_DRAWS, measure.dim, 0))), None, full=True, xp=np)
        sizes = [factor.dim for factor in measure.factors] if isinstance(measure, Independent) else [measure.dim]
        return Rule(*_through(draw, is_normal, sizes, known, n, key), "simplex")


def space_rule(space: Space, n: int, key: Any) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the inputs that vary, and their weights. Needs x64 on."""
    is_normal = (
        space.is_normal & ~space.is_discrete if isinstance(space, IndependentSpace) else np.full(space.dim, True)
    )
    sizes = [block.dim for block in space.inputs.blocks]
    return _through(
        lambda u: space.to_user(space.from_normal(special.ndtri(u))), is_normal, sizes, space.moments(), n, key
    )


def _through(draw: Callable, is_normal: np.ndarray, sizes: list[int], known: Any, n: int, key: Any) -> tuple[Any, Any]:
    chart = Chart(lambda x: draw(to_cube(x, is_normal)), np.where(is_normal, FARTHEST, HALF_WIDTH * (1 - 1e-6)), sizes)
    points, weights = _matched_with_tails(chart, is_normal, known, n, key)
    require_finite(points, "The measure's draws")
    # Discrete inputs can give one point twice, and f need not be run twice.
    _, first, copies = np.unique(points, axis=0, return_index=True, return_inverse=True)
    return points[np.sort(first)], np.bincount(copies, weights)[np.argsort(first)]


def _matched_with_tails(chart: Chart, is_normal: np.ndarray, known: Any, n: int, key: Any) -> tuple[Any, Any]:
    best = matched(chart, *host_columns(is_normal, n, key), *known)
    wrong, columns = missed(*best, *known), np.zeros_like(is_normal)
    for _ in range(_MOST_ROUNDS if n > 1 else 0):
        if not (wrong & ~columns).any():
            break
        columns |= wrong
        tails = tails_of(chart, is_normal, columns, n)
        x, w = host_columns(is_normal, n - len(tails.x), key)
        x, w = np.vstack([x.clip(tails.low, tails.high), tails.x]), np.r_[w * (1 - tails.masses.sum()), tails.masses]
        rule = matched(chart._replace(bounds=np.maximum(chart.bounds, np.abs(x).max(0))), x, w, *known)
        wrong = missed(*rule, *known)
        if wrong.sum() < missed(*best, *known).sum():
            best = rule
    return best


@in_float64
def _carried(measure: Measure, u: Any, weights: Array, shuffled: Any, float32_out: bool) -> tuple[Array, Array]:
    points, weights = with_coverage_checked(_follow, measure, 0.5 + turned(u - 0.5, shuffled), weights)
    return nan_if_rounded(points, float32_out), weights


def _follow(measure: Measure, u: Array, weights: Array) -> tuple[Array, Array]:
    """A draw may jump with the parameters, as between a mixture's components, so the derivatives come from `carry`."""
    held = frozen(measure)
    points, log_factors = jax.vmap(lambda each: measure.carry(held, held.from_uniform(each)))(u)
    return points, normalised(weights * jnp.exp(log_factors))
