"""The compiled parts of `bq`: with the user's kernel, with a fitted one, and on all the draws of a `Scored`.

Each works on the *columns* of the values, and returns an `Estimate` for each leaf. `is_chain` says that the points are
draws in a sampler's order, whose errors are summed in blocks because neighbours share them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.gp.residuals import leave_one_out_shifts
from herdjax.gp.system import GramSystem
from herdjax.gp.weights import Weighting
from herdjax.measures import Scored
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.interrupt import polled_scan
from herdjax.numerics.jackknife import jackknife_variance
from herdjax.numerics.sharding import rows_at_quantiles
from herdjax.numerics.transforms import frozen
from herdjax.quadrature.estimate import Estimate
from herdjax.quadrature.fitted_kernel import MOST_FITTED, fitted_kernel
from herdjax.quadrature.rule import weighted_total
from herdjax.stein.control_variates import LANDMARKS, in_blocks, regress

_RIDGES = 0.0, 1e-6, 1e-4, 1e-2, 1.0, 1e2  # of the fitted kernel's variance. The last leaves nearly equal weights.
_CLEARLY_LESS = 0.5  # of a variance: the least of several alike is least by luck, and its interval holds too rarely
_OUTERMOST = LANDMARKS // 4
_BY_CHANCE = 4.0  # standard errors of the plain mean: control variates move it further in under 1 run in 1,000


class _Solution(NamedTuple):
    mean: Array
    variance: Array  # the posterior's
    noise: Array  # the part of that which is noise, and which the residuals hold too
    measured: Array  # the jackknife's


class _Candidate(NamedTuple):
    mean: Array
    model: Array
    residual: Array  # negative if the model has covered it

    @property
    def variance(self) -> Array:
        return self.model + jnp.maximum(self.residual, 0)


def _solve(
    target: Target,
    sites: Array,
    weighting: Weighting,
    noise: Array,
    values: Array,
    is_chain: bool,
    ridge: Array | float = 0.0,
) -> _Solution:
    """A `ridge` moderates the weights as noise does, but is no part of the model that judges them."""
    system = GramSystem.at(target, sites)
    weights = system.weights(noise + ridge, weighting)
    shifts = leave_one_out_shifts(system.gram, noise + ridge, weights, values, weighting)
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
    spread = frozen(values).var(0)
    variances = jnp.where(fit.variances > 0, fit.variances, spread)  # the fit may have seen none of an event's hits

    def with_ridge(ridge: Array | float) -> _Candidate:
        found = _solve(fit.target, sites, weighting, fit.nugget + noise / fit.noise_unit, values, is_chain, ridge)
        # A long lengthscale comes with a variance far above the values', which would overstate a fixed rule's error.
        model = variances * found.variance + target.error**2 * spread
        return _Candidate(found.mean, model, found.measured - variances * found.noise)

    # Points that the fit never saw can show that its nugget is too small, as those beside a step do.
    best = _surest(with_ridge, values.shape[1]) if n > MOST_FITTED and weighting != "equal" else with_ridge(0.0)
    is_blind = fit.is_blind | _has_no_scale(values, noise)
    return _estimate(leaf, best.mean, model=jnp.where(is_blind, jnp.inf, best.model), residual=best.residual)


def _surest(with_ridge: Callable[[Array], _Candidate], columns: int) -> _Candidate:
    """For each column, the candidate with the least ridge, unless another's error bar is clearly narrower.

    The jackknife alone would favour equal weights on points that do not follow the measure. The model sees their bias.
    """

    def attempt(best: _Candidate, ridge: Array) -> tuple[_Candidate, Array]:
        new = with_ridge(ridge)
        is_better = (ridge == 0) | (new.variance < _CLEARLY_LESS * best.variance)
        best = jax.tree.map(lambda ours, theirs: jnp.where(is_better, ours, theirs), new, best)
        # The model's part only grows with the ridge, so smooth values stop after a solve or two.
        return best, (new.model < _CLEARLY_LESS * best.variance).any()

    def step(state: tuple[_Candidate, Array], ridge: Array) -> tuple[tuple[_Candidate, Array], None]:
        return lax.cond(state[1], lambda: attempt(state[0], ridge), lambda: state), None

    start = _Candidate(*jnp.zeros((3, columns))), jnp.array(True)
    return polled_scan(step, start, jnp.array(_RIDGES))[0][0]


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
        model=jnp.where(fit.is_blind | _has_no_scale(values, noise), jnp.inf, model),
        residual=jackknife_variance(found.shifts) - model,
        # A larger correction means that the draws or the scores are wrong, and nothing here can tell which.
        mismatch=found.correction**2 - _BY_CHANCE**2 * jackknife_variance(found.plain_shifts),
    )


def _has_no_scale(values: Array, noise: Array) -> Array:
    """Whether each column is constant. So is an event that no point hit, and nothing says how large that might be."""
    return (values == values[:1]).all(0) & (noise == 0).all()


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
