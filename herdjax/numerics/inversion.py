"""The inverse of a smooth function, by a damped Gauss–Newton method.

A step is as long as lowers the size of the *next* Newton step, which no choice of units can change. That is the natural
monotonicity test of Deuflhard (2004), "Newton Methods for Nonlinear Problems".
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.numerics import linalg

_LENGTHS = 0.5 ** np.arange(12)  # of a step, all tried at once
_MOST_STEPS, _ROUNDING = 100, 1e-12
_RIDGE = 1e-14  # for coordinates on which the function does not depend


def preimage(function: Callable[[Array], Array], image: Array, start: Array, units: Array) -> Array:
    """The point near `start` that the function maps to `image`, or nearest to it. `units` are the points' spreads.

    It has first derivatives in `image`.
    """
    held = jax.lax.stop_gradient(image)

    def newton_matrix(point: Array) -> Array:
        jacobian = jax.jacfwd(function)(point) * units[None]
        sizes = jnp.abs(jacobian).max(1, keepdims=True)
        scaled = jacobian / (sizes := jnp.where(sizes > 0, sizes, 1))
        return linalg.solve(scaled.T @ scaled + _RIDGE * jnp.eye(len(point)), (scaled / sizes).T)

    def step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        point, _, count = state
        matrix = newton_matrix(point)
        move = matrix @ (held - function(point))
        tried = point[None] + jnp.outer(_LENGTHS, units * move)
        following = jnp.linalg.norm((held[None] - jax.vmap(function)(tried)) @ matrix.T, axis=1)
        is_better = (following := jnp.nan_to_num(following, nan=jnp.inf)).min() < jnp.linalg.norm(move)
        moved = jnp.where(is_better, tried[following.argmin()], point)
        return moved, (jnp.abs(moved - point) > _ROUNDING * jnp.abs(point)).any(), count + 1

    point = jax.lax.while_loop(lambda state: state[1] & (state[2] < _MOST_STEPS), step, (start, jnp.array(True), 0))[0]
    return point + units * (jnp.nan_to_num(newton_matrix(point)) @ (image - held))
