"""Rules chosen under a kernel, for rows and for mixtures of too many components, with their moments then matched."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from herdjax.compression import compress
from herdjax.embeddings.moments import moments
from herdjax.measures import Empirical, Gaussian, GaussianMixture, Scored
from herdjax.numerics.checks import is_traced
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.rule import Rule
from herdjax.rules.matching import Chart, matched
from herdjax.selection import sbq

_LEAST_WEIGHT = 1e-3  # of 1/n: matching scales weights, so it could not revive one of zero
_FIXED = Chart(np.positive, np.empty(0), [])  # only the weights change


def chosen_rows(measure: Empirical | Scored, n: int, key: Any) -> Rule:
    summary = compress(measure, n, key=key)
    if is_traced((measure, key)):
        return Rule(jnp.asarray(measure.points)[summary.indices], summary.weights, "simplex", summary.indices)
    indices = np.array(summary.indices)
    points, weights = np.asarray(measure.points, float)[indices], np.array(summary.weights, float)
    weights /= weights.sum()
    if isinstance(measure, Empirical) and measure.dim < len(points) == n:
        weights = matched(_FIXED, points, _revived(weights), *moments(measure, full=True, xp=np))[1]
    return Rule(points, weights, "simplex", indices)


def selected_points(mixture: GaussianMixture, n: int, key: Any) -> Rule:
    if is_traced((mixture, key)):
        return sbq(None, mixture, n, key=key, weighting="simplex")
    with eager_float64():
        rule = jax.device_get(sbq(None, mixture, n, key=key, weighting="simplex"))
        is_anywhere = bool(_has_full_support(mixture))
    known, weights = moments(mixture, full=True, xp=np), _revived(rule.weights)
    if not is_anywhere:
        return Rule(*matched(_FIXED, rule.points, weights, *known), "simplex")
    if n == 1:
        return Rule(known.mean[None], weights, "simplex")
    root = np.linalg.cholesky(known.spread)
    anywhere = Chart(lambda x: known.mean + x @ root.T, np.full(mixture.dim, np.inf), [mixture.dim])
    return Rule(*matched(anywhere, np.linalg.solve(root, (rule.points - known.mean).T).T, weights, *known), "simplex")


def _revived(weights: np.ndarray) -> np.ndarray:
    weights = np.maximum(weights, _LEAST_WEIGHT / len(weights))
    return weights / weights.sum()


@in_float64
def _has_full_support(mixture: GaussianMixture) -> jax.Array:
    return (mixture.over_components(Gaussian.is_regular) & (mixture.weights > 0)).any()
