"""Rules chosen under a kernel, for rows and for mixtures of too many components, with their moments then matched."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from herdjax.compression.options import Options
from herdjax.compression.summarizing import summarize
from herdjax.measures import Density, Empirical, GaussianMixture, Scored
from herdjax.numerics.checks import is_traced
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.moments import pooled
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.discrepancy import mmd
from herdjax.quadrature.rule import Rule
from herdjax.rules.matching import PointMap, matched
from herdjax.selection import sbq
from herdjax.stein import stein_tilt

_LEAST_WEIGHT = 1e-3  # of 1/n: matching scales weights, so it could not revive one of zero
_FIXED = PointMap(np.positive, np.empty(0), [])  # only the weights change
_FEWEST_DRAWS = 100  # with fewer distinct seeds, almost any would pass the test
_SCORED_AT_ONCE = 256
_EXACT = 1e-9  # in standard deviations


def chosen_rows(measure: Any, n: int, key: Any = None) -> Rule:
    measure = scored_draws(measure, n) if isinstance(measure, Density) else measure
    summary = summarize(measure, n, Options(key=key))
    if is_traced((measure, key)):
        return Rule(jnp.asarray(measure.points)[summary.indices], summary.weights, "simplex", summary.indices)
    indices = np.array(summary.indices)
    points, weights = np.asarray(measure.points, float)[indices], np.array(summary.weights, float)
    weights /= weights.sum()
    if isinstance(measure, Empirical) and measure.dim < len(points) == n:
        weights = matched(_FIXED, points, _revived(weights), *measure.moments(full=True, xp=np))[1]
    return Rule(points, weights, "simplex", indices)


def scored_draws(density: Density, n: int) -> Scored:
    """The seeds with their scores, if they pass for draws. A search from others may miss most of the spread."""
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        scores = _scores(density)
    if is_traced(scores):
        raise TypeError("A Density's points are tested on the host, so it cannot be traced here. Use hj.Scored.")
    draws, needed = Scored(density.points, np.asarray(scores)), max(n, _FEWEST_DRAWS)
    if (count := len(np.unique(np.asarray(draws.points), axis=0))) < needed:
        fault = f"there are {count} distinct ones and it takes {needed}"
    elif stein_tilt(draws.points, draws.scores).tilted:
        fault = "these disagree with its scores. To have them reweighted, pass hj.Scored(points, scores)"
    else:
        return draws
    raise ValueError(
        f"cubature needs a Density's points to be draws from it, as from MCMC after burn-in, but {fault}. "
        "hj.sbq(None, density, n) searches from any points, but may miss modes and tails."
    )


@in_float64
def _scores(density: Density) -> jax.Array:
    return jax.lax.map(density.score, density.points, batch_size=_SCORED_AT_ONCE)


def selected_points(mixture: GaussianMixture, n: int) -> Rule:
    if is_traced(mixture):
        return sbq(None, mixture, n, weighting="simplex")
    with eager_float64():
        rule = jax.device_get(sbq(None, mixture, n, weighting="simplex"))
        is_anywhere = bool(_has_full_support(mixture))
    known, weights = mixture.moments(full=True, xp=np), _revived(rule.weights)
    if not is_anywhere:
        return Rule(*matched(_FIXED, rule.points, weights, *known), "simplex")
    if n == 1:
        return Rule(known.mean[None], weights, "simplex")
    root = np.linalg.cholesky(known.spread)
    anywhere = PointMap(lambda x: known.mean + x @ root.T, np.full(mixture.dim, np.inf), [mixture.dim])
    return Rule(*matched(anywhere, np.linalg.solve(root, (rule.points - known.mean).T).T, weights, *known), "simplex")


def or_selected(rule: Rule, mixture: GaussianMixture) -> Rule:
    """This rule, or as many selected points if they have the exact moments and a lower MMD."""
    other, known = selected_points(mixture, len(rule.weights)), mixture.moments(full=True, xp=np)
    (mean, cov), units = pooled(other.points, other.weights, full=True, xp=np), known.deviations(np)
    misfits = np.abs(np.vstack([(mean - known.mean) * units, cov - known.spread]))
    if (misfits > _EXACT * np.vstack([units**2, np.outer(units, units)])).any():
        return rule
    with eager_float64():
        return min(rule, other, key=lambda each: float(mmd(None, mixture, each)))


def _revived(weights: np.ndarray) -> np.ndarray:
    weights = np.maximum(weights, _LEAST_WEIGHT / len(weights))
    return weights / weights.sum()


_has_full_support = in_float64(GaussianMixture.has_full_support)
