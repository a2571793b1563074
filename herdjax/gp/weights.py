"""The weights that minimise wᵀKw − 2wᵀμ, under each weighting's constraints."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.measures import Measure
from herdjax.numerics.cholesky import EPSILON, Cholesky, nugget
from herdjax.numerics.transforms import tree_where, with_derivatives_of

Weighting = Literal["free", "sum_to_one", "simplex", "equal"]


def check_weighting(weighting: Any, measure: Measure | None = None) -> Weighting:
    if not isinstance(weighting, str) or weighting not in get_args(Weighting):
        raise ValueError(f"weighting must be one of {get_args(Weighting)}, not {weighting!r}.")
    if weighting == "free" and measure is not None and measure.has_scores:
        raise ValueError(
            "A Stein kernel has mean zero, so free weights would all be zero. Use weighting='sum_to_one' or 'simplex'."
        )
    return weighting  # type: ignore[return-value]


class ActiveSet(NamedTuple):
    """The points that carry weight, with the factor of their Gram matrix, which also holds L⁻¹μ and L⁻¹1."""

    factor: Cholesky
    slots: Array | None  # which point each row of the factor is; None until points may leave
    weights: Array  # in the factor's order

    @classmethod
    def empty(cls, capacity: int) -> Self:
        return cls(Cholesky.empty(capacity, 2), None, jnp.zeros(capacity))

    def reorderable(self) -> Self:
        return self if self.slots is not None else self._replace(slots=jnp.arange(len(self.weights), dtype=jnp.int32))

    def level(self, weighting: Weighting) -> Array | float:
        """λ in Kw = μ + λ1, which makes the weights sum to 1."""
        products = self.factor.products
        return 0.0 if weighting == "free" else (1 - products[0, 1]) / jnp.maximum(products[1, 1], 1e-300)

    def coordinates(self, weighting: Weighting) -> Array:
        """Lᵀw for the best weights on these points, signs unconstrained."""
        means, ones = self.factor.whitened
        return means if weighting == "free" else means + self.level(weighting) * ones

    def best_weights(self, weighting: Weighting) -> Array:
        return self.factor.backward(self.coordinates(weighting)[None])[0]

    def objective(self, weighting: Weighting) -> Array:
        """wᵀKw − 2wᵀμ at the best weights."""
        products = self.factor.products
        return self.level(weighting) * (1 - products[0, 1]) - products[0, 0]

    def in_order(self, values: Array) -> Array:
        """From the points' order into the factor's."""
        return values if self.slots is None else values[self.slots]

    def by_slot(self, values: Array) -> Array:
        """From the factor's order into the points', for values that are zero beyond its count."""
        return values if self.slots is None else jnp.zeros_like(values).at[self.slots].add(values)

    def add(self, slot: Array, cross: Array, diagonal: Array, ridge: Array, mean: Array) -> Self:
        """Take in a point with weight zero. `cross` is its kernel value with every slot."""
        factor = self.factor.append(self.in_order(cross), diagonal, ridge, jnp.stack([mean, jnp.ones_like(mean)]))
        slots = None if self.slots is None else self.slots.at[self.factor.count].set(slot.astype(jnp.int32))
        return type(self)(factor, slots, self.weights)

    def remove(self, position: Array) -> Self:
        factor = self.factor.remove(position)
        assert self.slots is not None
        later = jnp.arange(len(self.slots)) >= position
        slots, weights = (jnp.where(later, jnp.roll(x, -1), x) for x in (self.slots, self.weights))
        return type(self)(factor, slots, jnp.where(factor.live, weights, 0))

    def settle(self, notes: Any = None, on_remove: Callable[..., Any] = lambda *_: None) -> tuple[Self, Any]:
        """From non-negative weights, walk to the best sum-to-one ones, dropping each point whose weight reaches zero.

        `notes = on_remove(notes, active set, position)` is called before each drop.
        """

        def blocked(active: ActiveSet, goal: Array) -> Array:
            return active.factor.live & (goal <= 0)

        def step(state: tuple[Self, Array, Any]) -> tuple[Self, Array, Any]:
            active, goal, notes = state
            fractions = jnp.where(blocked(active, goal), active.weights / jnp.maximum(active.weights - goal, 1e-300), 2)
            position = jnp.argmin(fractions)
            weights = jnp.maximum(active.weights + fractions[position] * (goal - active.weights), 0)
            smaller = active._replace(weights=weights).remove(position)
            return smaller, smaller.best_weights("simplex"), on_remove(notes, active, position)

        start = self, self.best_weights("simplex"), notes
        active, goal, notes = lax.while_loop(lambda state: blocked(*state[:2]).any(), step, start)
        return active._replace(weights=goal), notes


def solve(gram: Array, means: Array, ridge: Array, weighting: Weighting) -> ActiveSet:
    """The optimal active set and weights for the matrix `gram + diag(ridge)`. Not differentiable."""
    n = len(means)
    matrix, columns = gram + jnp.diag(ridge), jnp.stack([means, jnp.ones(n)])
    if weighting != "simplex":
        everything = ActiveSet(Cholesky.of(matrix, columns), None, means)
        return everything._replace(weights=everything.best_weights(weighting))

    # Lawson and Hanson's method, started from what is left once negative weights are dropped in bulk.
    def prune(state: tuple[ActiveSet, Array]) -> tuple[ActiveSet, Array]:
        active = state[0]
        assert active.slots is not None
        kept = active.weights > 0
        slots, count = active.slots[jnp.argsort(~kept)], kept.sum(dtype=jnp.int32)
        live = jnp.arange(n) < count
        block = jnp.where(live[:, None] & live[None], matrix[slots][:, slots], jnp.eye(n))
        factor = Cholesky.of(block, jnp.where(live[None], columns[:, slots], 0))._replace(count=count)
        active = ActiveSet(factor, slots, active.weights)
        weights = active.best_weights(weighting)
        return active._replace(weights=weights), (live & (weights <= 0)).any()

    unpruned = ActiveSet.empty(n).reorderable()._replace(weights=jnp.ones(n))
    pruned = lax.while_loop(lambda state: state[1], prune, (unpruned, jnp.array(True)))[0]

    def improve(state: tuple[ActiveSet, Array, Array]) -> tuple[ActiveSet, Array, Array]:
        active, _ = state[0].settle()
        weights = active.by_slot(active.weights)
        fitted = gram @ weights
        pull = means + active.level(weighting) - fitted - 64 * EPSILON * (jnp.abs(means) + jnp.abs(fitted))
        slot = jnp.argmax(jnp.where(weights > 0, -jnp.inf, pull))
        unfinished = (pull[slot] > 0) & (weights[slot] == 0) & (state[2] < 10 * n)
        larger = active.add(slot, gram[slot], gram[slot, slot], ridge[slot], means[slot])
        return tree_where(unfinished, larger, active), unfinished, state[2] + 1

    return lax.while_loop(lambda state: state[1], improve, (pruned, jnp.array(True), jnp.int32(0)))[0]


def ridge_for(diagonal: Array, noise: Array | float) -> Array:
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
        whitened, ones = active.factor.forward(active.in_order(sides[:n])[None])[0], active.factor.whitened[1]
        level = -(sides[n] + ones @ whitened) / active.factor.products[1, 1] if constrained else sides[n]
        weights = active.factor.backward((whitened + constrained * level * ones)[None])[0]
        return jnp.append(jnp.where(used, active.by_slot(weights), sides[:n]), level)

    sides = jnp.append(jnp.where(used, means, 0), -1.0 * constrained)
    return with_derivatives_of(found, lax.custom_linear_solve(conditions, sides, invert, symmetric=True)[:n])
