"""Minimisation by proposals that are accepted only if they lower the value, so each step has a fixed cost."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from herdjax.numerics.interrupt import polled_while
from herdjax.numerics.transforms import tree_where

_LBFGS = optax.scale_by_lbfgs(memory_size=12)
_NUDGE = 1e-6  # a coordinate that cannot move this far is on its bound
_RESTART_STEP = 0.1  # in the steepest coordinate: with no curvature to go by, a small share of its range
_BACKTRACK = 3  # a rejected step is cut by this factor
_PATIENCE = 10  # by then backtracking has cut the step 60,000-fold


class _Descent(NamedTuple):
    position: Array
    value: Array
    memory: Any
    direction: Array
    step: Array
    stalls: Array


def unblocked(position: Array, gradient: Array, project: Callable[[Array], Array]) -> Array:
    """False for coordinates that sit on a bound and are pushed against it."""
    return (gradient == 0) | (project(position - _NUDGE * jnp.sign(gradient)) != position)


def minimise(
    objective: Callable[[Array], Array],
    start: Array,
    project: Callable[[Array], Array],
    steps: int,
    tolerance: float,
    cost: float = 0,
) -> tuple[Array, Array]:
    """Projected L-BFGS with backtracking, for coordinates of order one. Returns the best position and its value.

    It stops after `steps` evaluations, or `_PATIENCE` in a row that gain less than `tolerance`. One evaluation and its
    gradient take as long as `cost` RBF values.
    """

    def advance(_: Array, state: _Descent) -> _Descent:
        trial = project(state.position - state.step * state.direction)
        value, gradient = jax.value_and_grad(objective)(trial)
        free = unblocked(trial, gradient, project)
        gradient = jnp.where(free, gradient, 0)
        direction, memory = _LBFGS.update(gradient, state.memory, trial)
        direction = jnp.where(free, jnp.asarray(direction), 0)
        # Without a line search the curvature can turn negative; the memory is then worthless.
        descends = jnp.vdot(direction, gradient) > 0
        direction = jnp.where(descends, direction, _RESTART_STEP * gradient / (jnp.abs(gradient).max() + 1e-300))
        memory = tree_where(descends, memory, _LBFGS.init(trial))
        stalls = jnp.where(value < state.value - tolerance, 0, state.stalls + 1)
        step = 1 / jnp.maximum(1, jnp.abs(direction).max())
        accepted = _Descent(trial, value, memory, direction, step, stalls)
        rejected = state._replace(step=state.step / _BACKTRACK, stalls=stalls)
        return tree_where((value < state.value) & jnp.isfinite(gradient).all(), accepted, rejected)

    first = _Descent(start, jnp.array(jnp.inf), _LBFGS.init(start), jnp.zeros_like(start), jnp.array(1.0), jnp.int32(0))

    def is_unfinished(turn: Array, state: _Descent) -> Array:
        return (turn < steps) & (state.stalls < _PATIENCE)

    last = polled_while(is_unfinished, advance, first, steps * cost, steps)
    return last.position, last.value
