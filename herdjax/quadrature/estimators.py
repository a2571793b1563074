"""The compiled parts of `bq`: with the user's kernel, with a fitted one, and on all the draws of a `Scored`.

Each works on the *columns* of the values, and returns an `Estimate` for each leaf. `is_chain` says that the points are
draws in a sampler's order, whose errors are summed in blocks because neighbours share them.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.gp.residuals import jackknife_variance, leave_one_out_shifts
from herdjax.gp.system import GramSystem
from herdjax.gp.weights import Weighting
from herdjax.measures import Scored
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.sharding import rows_at_quantiles
from herdjax.numerics.transforms import frozen
from herdjax.quadrature.estimate import Estimate
from herdjax.quadrature.fitted_kernel import MOST_FITTED, fitted_kernel
from herdjax.quadrature.rule import weighted_total
from herdjax.stein.control_variates import LANDMARKS, in_blocks, regress

_OUTERMOST = LANDMARKS // 4
_BY_CHANCE = 4.0  # standard errors of the plain mean: control variates move it further in under 1 run in 1,000


class _Solution(NamedTuple):
    mean: Array
    variance: Array  # the posterior's
    noise: Array  # the part of that which is noise, and which the residuals hold too
    measured: Array  # the jackknife's


def _solve(
    target: Target, sites: Array, weighting: Weighting, noise: Array, values: Array, is_chain: bool
) -> _Solution:
    system = GramSystem.at(target, sites)
    weights = system.weights(noise, weighting)
    shifts = leave_one_out_shifts(system.gram, noise, weights, values, weighting)
    return _Solution(
        weighted_total(weights, values),
        system.variance(target.squared_norm(), weights, noise),
        (noise * weights**2).sum(),
        jackknife_variance(in_blocks(shifts).sum(1) if is_chain else shifts),
    )


@in_float64
def with_given_kernel(
    target: Target,
    points: Array,
    indices: Array | None,
    noise: Array,
    leaves: list[Array],
    weighting: Weighting,
    is_chain: bool,
) -> list[Estimate]:
    sites, columns = target.sites(points, indices), [_columns(leaf) for leaf in leaves]
    found = _solve(target, sites, weighting, noise, jnp.hstack(columns), is_chain)
    model = found.variance + target.error**2 * target.kernel.diagonal(sites).mean()
    ends = np.cumsum([each.shape[1] for each in columns])[:-1]
    parts = zip(leaves, jnp.split(found.mean, ends), jnp.split(found.measured - found.noise, ends), strict=True)
    return [_estimate(leaf, mean, model=model, residual=residual) for leaf, mean, residual in parts]


@in_float64
def with_fitted_kernel(
    target: Target,
    points: Array,
    indices: Array | None,
    noise: Array,
    leaf: Array,
    weighting: Weighting,
    is_chain: bool,
) -> Estimate:
    sites, values, n = target.sites(points, indices), _columns(leaf), len(leaf)
    some = np.linspace(0, n - 1, min(n, MOST_FITTED)).round().astype(int)
    fit = fitted_kernel(target, sites[some], values[some], jnp.broadcast_to(noise, (n,))[some])
    found = _solve(fit.target, sites, weighting, fit.nugget + noise / fit.noise_unit, values, is_chain)
    # A long lengthscale comes with a variance far above the values', which would overstate a fixed rule's error.
    model = fit.variances * found.variance + target.error**2 * frozen(values).var(0)
    residual = found.measured - fit.variances * found.noise
    return _estimate(leaf, found.mean, model=jnp.where(fit.is_blind, jnp.inf, model), residual=residual)


@in_float64
def with_control_variates(target: Target, points: Array, indices: Array, noise: Array, leaf: Array) -> Estimate:
    assert isinstance(target.measure, Scored)
    sites, values, n = target.sites(points, indices), _columns(leaf), len(leaf)
    masses, noise = target.measure.masses(), jnp.broadcast_to(noise, (n,))
    moves = masses * jnp.append(True, (points[1:] != points[:-1]).any(1))

    def spaced(most: int) -> Array:
        """Rows at even steps along the chain, not counting its repeats."""
        return rows_at_quantiles(moves, (jnp.arange(min(most, n)) + 0.5) / min(most, n))

    some = spaced(MOST_FITTED)
    fit = fitted_kernel(target, sites[some], values[some], noise[some])
    landmarks = frozen(sites)
    if n > LANDMARKS:
        # With none in the tails, a long chain's error lies in rare far draws, and its error bar is too often small.
        outermost = lax.top_k(fit.target.kernel.diagonal(landmarks) * (moves > 0), _OUTERMOST)[1]
        landmarks = landmarks[jnp.append(spaced(LANDMARKS - _OUTERMOST), outermost)]
    found = regress(fit.target.kernel, landmarks, sites, masses, values)
    model = jnp.maximum(found.residual_variance, masses @ noise) * (masses @ masses)
    return _estimate(
        leaf,
        found.mean,
        model=jnp.where(fit.is_blind, jnp.inf, model),
        residual=jackknife_variance(found.shifts) - model,
        # A larger correction means that the draws or the scores are wrong, and nothing here can tell which.
        mismatch=found.correction**2 - _BY_CHANCE**2 * jackknife_variance(found.plain_shifts),
    )


def _columns(leaf: Array) -> Array:
    return leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))


def _estimate(leaf: Array, mean: Array, **variances: Array) -> Estimate:
    """In the shape of one row of the leaf. A negative variance is one that other parts have already covered."""

    def deviation(variance: Array) -> Array:
        is_zero = variance <= 0
        root = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))
        return jnp.broadcast_to(root, mean.shape).reshape(leaf.shape[1:])

    return Estimate.from_errors(
        mean.reshape(leaf.shape[1:]), {name: deviation(each) for name, each in variances.items()}
    )
