"""The ascent's default optimiser: secant steps of fixed cost, with no line search.

The step length is that of Barzilai and Borwein, "Two-point step size gradient methods" (1988): |Δx|² / (Δx·Δg), for the
last move Δx and the change Δg that it made in the gradient. A trust radius bounds each step. It grows after a step that
lowers the value, and halves after one that does not.
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

_FIRST_STEP = 0.15  # in lengthscales, per coordinate
_LONGEST_STEP = 0.8


def _init(position: Any) -> Array:
    # The state is one vector, [best value, its position, its gradient], since XLA compiles a kernel for each array.
    return jnp.hstack([jnp.inf, position, jnp.zeros_like(position)])


def _update(gradient: Any, best: Any, position: Any = None, *, value: Array, **_: Any) -> tuple[Any, Array]:
    """Step down from the best point so far, as far as the curvature along the last move suggests."""
    trial = jnp.hstack([value, position, gradient])
    moved, turned = jnp.split(trial[1:] - best[1:], 2)
    accepted = value < best[0]
    best = jnp.where(accepted, trial, best)
    origin, downhill = jnp.split(best[1:], 2)
    squared_move, curvature, squared_slope = jnp.stack([moved**2, moved * turned, downhill**2]).sum(1)
    squared_limit = jnp.where(
        accepted, jnp.minimum(16 * squared_move, _LONGEST_STEP**2 * len(position)), squared_move / 4
    )
    limit = jnp.sqrt(
        jnp.where(squared_move > 0, squared_limit, _FIRST_STEP**2 * len(position)) / (squared_slope + 1e-300)
    )
    rate = jnp.where(squared_move < limit * curvature, squared_move / curvature, limit)
    return origin - rate * downhill - position, best


# One object for all calls: an optimiser is a static argument, so a new one would compile again.
SECANT = optax.GradientTransformationExtraArgs(_init, _update)  # type: ignore[arg-type]
