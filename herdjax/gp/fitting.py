"""The one fitter: damped Newton steps on the log posterior of a covariance's log parameters θ.

The likelihood is the restricted one (REML), in which the unknown constant mean is integrated out. For n values y, an
amplitude a and a covariance a·K(θ), the loss is

    ½ ((n − 1) log a + yᵀPy / a + log |K| + log 1ᵀK⁻¹1) − log prior(θ),

where P is the precision once the mean is removed. In place of the Hessian it takes the average information matrix,
(∂ᵢK Py)ᵀ P (∂ⱼK Py) / 2a, which needs no second derivatives: Gilmour, Thompson and Cullis, "Average information REML"
(1995).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.gp.conditioning import Conditioned
from herdjax.numerics import linalg
from herdjax.numerics.interrupt import polled_while
from herdjax.numerics.memory import scratch_floats
from herdjax.numerics.tiles import map_within
from herdjax.numerics.transforms import tree_where

_LONGEST_STEP = 2.0  # in any one log parameter: the curvature says little of what lies further off
# Log lengthscales have a shift that all inputs share, and a smaller one for each.
SHARED_DEVIATION, _OWN_DEVIATION = 1.5, 0.7
_TYPICAL_LENGTHSCALE = 3.0  # times √d times the coordinate's spread


class Prior(NamedTuple):
    """A Gaussian on the log parameters, cut off at `bound` from its centre."""

    centre: Any
    precision: Any
    bound: Any

    def penalty(self, log_params: Any) -> Any:
        return (log_params - self.centre) @ self.precision @ (log_params - self.centre) / 2


def lengthscale_prior(spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of the log lengthscales, for coordinates with these standard deviations."""
    dim = len(spread)
    return np.log(_TYPICAL_LENGTHSCALE * dim**0.5 * spread), SHARED_DEVIATION**2 + _OWN_DEVIATION**2 * np.eye(dim)


class Fit(NamedTuple):
    log_params: Any
    loss: Any  # minus the log posterior
    gradient: Any
    curvature: Any  # the average information matrix, plus the prior's precision
    amplitude: Any  # the variance that multiplies the covariance
    conditioned: Conditioned


def fit_log_params(
    covariance_row: Callable[[Array, Array], Array],
    values: Array,
    freedom: Array | int,
    free_amplitude: Array,
    prior: Prior,
    starts: Array,
    steps: int,
    tolerance: float,
) -> Fit:
    """The mode, sought from the best of `starts` until a step would gain less than `tolerance` in log posterior.

    `covariance_row(log_params, i)` is row i of the covariance that all columns of `values` share, with `freedom` one
    less than the number of observations. A `free_amplitude` takes its likeliest value, and any other is 1.
    """
    size, outputs = values.shape
    start_count = jnp.where((starts == starts[:1]).all(), 1, len(starts))
    low, high = prior.centre - prior.bound, prior.centre + prior.bound
    # One mix of the outputs estimates the information, at the cost of one. Its signs keep them from cancelling.
    mix = jnp.where(values[:, jnp.argmax((values**2).sum(0))] @ values < 0, -1.0, 1.0)

    def rows(copies: Array) -> Array:
        room = scratch_floats() // 2  # they are pulled back twice at once
        return map_within(room, lambda row: covariance_row(*row), (copies, jnp.arange(size)))

    def evaluate(log_params: Array) -> Fit:
        # With its own copy of the parameters for each row, one reverse pass gives K′v for all of them at once.
        copies = jnp.broadcast_to(log_params, (size, len(log_params)))
        covariance, pull_back = jax.vjp(rows, copies)
        conditioned = Conditioned.on(covariance)
        root, whitened = conditioned.root, conditioned.whitened(values)
        squares = (whitened**2).sum() / outputs
        amplitude = jnp.where(free_amplitude, squares / freedom, 1)
        duals, mixed = root @ whitened, whitened @ mix
        mixed *= jnp.sqrt(squares / (mixed @ mixed + 1e-300))
        by_entry = root @ root.T - duals @ duals.T / (outputs * amplitude)
        (slopes,) = jax.vmap(pull_back)(jnp.stack([by_entry, jnp.broadcast_to(root @ mixed, (size, size))]))
        whitened_slopes = conditioned.whitened(slopes[1])
        whitened_slopes -= free_amplitude * jnp.outer(mixed, mixed @ whitened_slopes / (mixed @ mixed + 1e-300))
        loss = (freedom * jnp.log(amplitude) + squares / amplitude + conditioned.log_volume) / 2
        return Fit(
            log_params,
            loss + prior.penalty(log_params),
            slopes[0].sum(0) / 2 + prior.precision @ (log_params - prior.centre),
            whitened_slopes.T @ whitened_slopes / (2 * amplitude) + prior.precision,
            amplitude,
            conditioned,
        )

    def advance(turn: Array, state: tuple[Fit, Array, Array, Array]) -> tuple[Fit, Array, Array, Array]:
        best, proposal, damping, _ = state
        is_start = turn < start_count
        trial = evaluate(jnp.clip(jnp.where(is_start, starts[turn % len(starts)], proposal), low, high))
        is_better = (trial.loss < best.loss) & jnp.isfinite(trial.curvature.sum() + trial.gradient.sum())
        best = tree_where(is_better, trial, best)
        damping = jnp.where(is_start, damping, jnp.where(is_better, damping / 4, 4 * damping + 1))
        free = jnp.where(best.gradient > 0, best.log_params > low, best.log_params < high)
        matrix = best.curvature * jnp.outer(free, free) + jnp.diag(damping + ~free)
        step = linalg.cho_solve(linalg.cholesky(matrix, symmetrize_input=False), best.gradient * free)
        step /= jnp.maximum(1, jnp.abs(step).max() / _LONGEST_STEP)
        return best, best.log_params - step, damping, step @ best.gradient

    def is_unfinished(turn: Array, state: tuple[Fit, Array, Array, Array]) -> Array:
        *_, predicted_gain = state
        return (turn < start_count) | ((predicted_gain > tolerance) & (turn < start_count + steps))

    nothing, count = jnp.zeros(()), starts.shape[1]
    unfitted = Conditioned(jnp.eye(size), jnp.zeros(size), nothing, nothing)
    first = Fit(starts[0], nothing + jnp.inf, jnp.zeros(count), jnp.eye(count), nothing, unfitted)
    work = steps * size**2 * (size / 8 + 5 * count)
    return polled_while(is_unfinished, advance, (first, starts[0], nothing + 1, nothing), work, steps)[0]
