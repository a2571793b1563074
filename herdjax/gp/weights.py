"""The weights that minimise wᵀKw − 2wᵀμ, under each weighting's constraints.

K is the points' Gram matrix and μ their kernel means, so this is MMD² less a constant. Free weights are Bayesian
quadrature's, K⁻¹μ. Derivatives come from the implicit function theorem, applied to the optimality conditions.
"""

from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.gp.active_set import LEAST_PULL, ActiveSet, Weighting
from herdjax.measures import Measure
from herdjax.numerics.cholesky import Cholesky, nugget
from herdjax.numerics.interrupt import polled_while
from herdjax.numerics.transforms import tree_where, with_derivatives_of


def check_weighting(weighting: Any, measure: Measure | None = None) -> Weighting:
    if not isinstance(weighting, str) or weighting not in get_args(Weighting):
        raise ValueError(f"weighting must be one of {get_args(Weighting)}, not {weighting!r}.")
    if weighting == "free" and measure is not None and measure.has_scores:
        raise ValueError(
            "A Stein kernel has mean zero, so free weights would all be zero. Use weighting='sum_to_one' or 'simplex'."
        )
    return weighting  # type: ignore[return-value]


def solve(gram: Array, means: Array, ridge: Array, weighting: Weighting) -> ActiveSet:
    """The optimal active set and weights for the matrix `gram + diag(ridge)`. Not differentiable."""
    n = len(means)
    matrix, columns = gram + jnp.diag(ridge), jnp.stack([means, jnp.ones(n)])
    if weighting != "simplex":
        everything = ActiveSet(Cholesky.of(matrix, columns), None, means)
        return everything._replace(weights=everything.best_weights(weighting))

    # Lawson and Hanson's method, started from what is left once negative weights are dropped in bulk.
    def prune(state: tuple[ActiveSet, Array]) -> tuple[ActiveSet, Array]:
        """Drop every point whose weight is not positive, and solve again. The flag says if any is left to drop."""
        active = state[0].keeping(state[0].weights > 0, lambda slots: matrix[slots][:, slots], means)
        weights = active.best_weights(weighting)
        return active._replace(weights=weights), (active.factor.live & (weights <= 0)).any()

    unpruned = ActiveSet.empty(n).reorderable()._replace(weights=jnp.ones(n))
    pruned = lax.while_loop(lambda state: state[1], prune, (unpruned, jnp.array(True)))[0]

    def improve(turn: Array, state: tuple[ActiveSet, Array]) -> tuple[ActiveSet, Array]:
        """Walk to the best non-negative weights, then add the unused point that would lower the MMD fastest."""
        active, _ = state[0].settle(lambda active, positions, _, __: (active.remove(positions[0]), None))
        weights = active.by_slot(active.weights)
        fitted = gram @ weights
        # Half the objective's downhill slope in each weight, less what rounding could explain.
        pull = means + active.level(weighting) - fitted - LEAST_PULL * (jnp.abs(means) + jnp.abs(fitted))
        slot = jnp.argmax(jnp.where(weights > 0, -jnp.inf, pull))
        unfinished = (pull[slot] > 0) & (weights[slot] == 0) & (turn < 10 * n)
        new = slot[None]
        larger = active.add(new, gram[new], gram[new, new][None], ridge[new], means[new], 1)
        return tree_where(unfinished, larger, active), unfinished

    return polled_while(lambda _, state: state[1], improve, (pruned, jnp.array(True)), n**3, n)[0]


def ridge_for(diagonal: Array, noise: Array | float) -> Array:
    """What is added to the Gram matrix's diagonal: a nugget against rounding, and the noise."""
    return nugget(diagonal, len(diagonal)) + noise


def optimal_weights(gram: Array, means: Array, noise: Array | float, weighting: Weighting) -> Array:
    """The weights, differentiable through their optimality conditions at the cost of two more triangular solves."""
    n = len(means)
    if weighting == "equal":
        return jnp.full(n, 1 / n)
    ridge = ridge_for(jnp.diagonal(gram), noise)
    active = solve(*lax.stop_gradient((gram, means, ridge)), weighting)
    found = active.by_slot(active.weights)
    used = found > 0 if weighting == "simplex" else np.ones(n, bool)
    constrained = weighting != "free"

    # The symmetric system K w − λ1 = μ, −Σw = −1, on the points in use. Without a constraint, λ = 0.
    def conditions(unknowns: Array) -> Array:
        weights, level = jnp.where(used, unknowns[:n], 0), unknowns[n]
        fitted = gram @ weights + ridge * weights - constrained * level
        return jnp.append(jnp.where(used, fitted, unknowns[:n]), -weights.sum() if constrained else level)

    def invert(_: Any, sides: Array) -> Array:
        """Solve `conditions` for these right-hand sides, with the factor that `solve` left."""
        whitened, ones = active.factor.forward(active.in_order(sides[:n])[None])[0], active.factor.whitened[1]
        level = -(sides[n] + ones @ whitened) / active.factor.products[1, 1] if constrained else sides[n]
        weights = active.factor.backward((whitened + constrained * level * ones)[None])[0]
        return jnp.append(jnp.where(used, active.by_slot(weights), sides[:n]), level)

    sides = jnp.append(jnp.where(used, means, 0), -1.0 * constrained)
    return with_derivatives_of(found, lax.custom_linear_solve(conditions, sides, invert, symmetric=True)[:n])
