"""The one fitter: damped Newton steps on the log posterior of a covariance's log parameters θ.

The likelihood is the restricted one (REML), in which the unknown constant mean is integrated out. For n values y, an
amplitude a and a covariance a·K(θ), the loss is

    ½ ((n − 1) log a + yᵀPy / a + log |K| + log 1ᵀK⁻¹1) − log prior(θ),

where P is the precision once the mean is removed. In place of the Hessian it takes the average information matrix,
(∂ᵢK Py)ᵀ P (∂ⱼK Py) / 2a, which needs no second derivatives: Gilmour, Thompson and Cullis, "Average information REML"
(1995).

The steps are written once for JAX and NumPy. `fit_log_params` is one traceable program. A caller on the host passes
`newton` NumPy arrays, and then compiles only its kernel, which takes a third of the time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.gp.conditioning import TINY, Conditioned
from herdjax.numerics.arrays import linear_algebra, namespace
from herdjax.numerics.interrupt import polled_while
from herdjax.numerics.memory import scratch_floats
from herdjax.numerics.tiles import map_within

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


# The covariance at some log parameters, and a function of a stack of matrices C. For each C and each row i, that gives
# the gradient of Σⱼ Cᵢⱼ Kᵢⱼ, in shape (stack, rows, parameters).
Linearised = Callable[[Any], tuple[Any, Callable[[Any], Any]]]


def by_rows(covariance_row: Callable[[Array, Array], Array], size: int) -> Linearised:
    """With its own copy of the parameters for each row, one reverse pass gives K′v for all of them at once."""

    def rows(copies: Array) -> Array:
        room = scratch_floats() // 2  # they are pulled back twice at once
        return map_within(room, lambda row: covariance_row(*row), (copies, jnp.arange(size)))

    def linearised(log_params: Array) -> Any:
        covariance, pull_back = jax.vjp(rows, jnp.broadcast_to(log_params, (size, len(log_params))))
        return covariance, lambda stack: jax.vmap(pull_back)(stack)[0]

    return linearised


def fit_log_params(covariance_row: Callable[[Array, Array], Array], values: Array, *settings: Any) -> Fit:
    """`newton`, with the same further arguments, where `covariance_row(log_params, i)` is row i of the covariance."""
    return newton(by_rows(covariance_row, len(values)), jnp.asarray(values), *settings)


def newton(
    linearised: Linearised,
    values: Any,
    freedom: Any,
    free_amplitude: Any,
    prior: Prior,
    starts: Any,
    steps: int,
    tolerance: float,
) -> Fit:
    """The mode, sought from the best of `starts` until a step would gain less than `tolerance` in log posterior.

    All columns of `values` share the covariance, and `freedom` is one less than the number of observations. A
    `free_amplitude` takes its likeliest value, and any other is 1.
    """
    xp, (size, outputs) = namespace(values), values.shape
    start_count = xp.where((starts == starts[:1]).all(), 1, len(starts))
    low, high = prior.centre - prior.bound, prior.centre + prior.bound
    # One mix of the outputs estimates the information, at the cost of one. Its signs keep them from cancelling.
    mix = xp.where(values[:, xp.argmax((values**2).sum(0))] @ values < 0, -1.0, 1.0)

    def evaluate(log_params: Any) -> Fit:
        covariance, pull_back = linearised(log_params)
        conditioned = Conditioned.on(covariance)
        root, whitened = conditioned.root, conditioned.whitened(values)
        squares = (whitened**2).sum() / outputs
        amplitude = xp.where(free_amplitude, squares / freedom, 1)
        duals, mixed = root @ whitened, whitened @ mix
        mixed *= xp.sqrt(squares / (mixed @ mixed + TINY))
        by_entry = root @ root.T - duals @ duals.T / (outputs * amplitude)
        slopes = pull_back(xp.stack([by_entry, xp.broadcast_to(root @ mixed, (size, size))]))
        whitened_slopes = conditioned.whitened(slopes[1])
        whitened_slopes -= free_amplitude * xp.outer(mixed, mixed @ whitened_slopes / (mixed @ mixed + TINY))
        loss = (freedom * xp.log(amplitude) + squares / amplitude + conditioned.log_volume) / 2
        return Fit(
            log_params,
            loss + prior.penalty(log_params),
            slopes[0].sum(0) / 2 + prior.precision @ (log_params - prior.centre),
            whitened_slopes.T @ whitened_slopes / (2 * amplitude) + prior.precision,
            amplitude,
            conditioned,
        )

    def advance(turn: Any, state: tuple[Fit, Any, Any, Any]) -> tuple[Fit, Any, Any, Any]:
        best, proposal, damping, _ = state
        is_start = turn < start_count
        trial = evaluate(xp.clip(xp.where(is_start, starts[turn % len(starts)], proposal), low, high))
        is_better = (trial.loss < best.loss) & xp.isfinite(trial.curvature.sum() + trial.gradient.sum())
        best = jax.tree.map(partial(xp.where, is_better), trial, best)
        damping = xp.where(is_start, damping, xp.where(is_better, damping / 4, 4 * damping + 1))
        free = xp.where(best.gradient > 0, best.log_params > low, best.log_params < high)
        matrix = best.curvature * xp.outer(free, free) + xp.diag(damping + ~free)
        step = linear_algebra(matrix).solve(matrix, best.gradient * free)
        step /= xp.maximum(1, xp.abs(step).max() / _LONGEST_STEP)
        return best, best.log_params - step, damping, step @ best.gradient

    def is_unfinished(turn: Any, state: tuple[Fit, Any, Any, Any]) -> Any:
        *_, predicted_gain = state
        return (turn < start_count) | ((predicted_gain > tolerance) & (turn < start_count + steps))

    nothing, count = xp.zeros(()), starts.shape[1]
    unfitted = Conditioned(xp.eye(size), xp.zeros(size), nothing, nothing)
    first = Fit(starts[0], nothing + xp.inf, xp.zeros(count), xp.eye(count), nothing, unfitted)
    state, turn = (first, starts[0], nothing + 1, nothing), 0
    if xp is jnp:
        return polled_while(is_unfinished, advance, state, steps * size**2 * (size / 8 + 5 * count), steps)[0]
    while is_unfinished(turn, state):
        state, turn = advance(turn, state), turn + 1
    return state[0]
