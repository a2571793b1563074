"""The points that carry weight, as they come and go.

The weights w minimise wᵀKw − 2wᵀμ, for the Gram matrix K = LLᵀ and the kernel means μ. On the active points they solve
Kw = μ + λ1, where the *level* λ makes them sum to 1. To keep them from going negative, the method of Lawson and Hanson,
"Solving Least Squares Problems" (1974), walks towards that solution and drops each point whose weight reaches zero.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from herdjax.gp.conditioning import TINY
from herdjax.numerics.cholesky import EPSILON, Cholesky
from herdjax.numerics.padding import write_block

Weighting = Literal["free", "sum_to_one", "simplex", "equal"]
LEAST_PULL = 64 * EPSILON  # of the terms that cancel in it: a smaller gain from a new point may be rounding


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
        return level(self.factor.products, weighting)

    def coordinates(self, weighting: Weighting) -> Array:
        """Lᵀw for the best weights on these points, signs unconstrained."""
        means, ones = self.factor.whitened
        return means if weighting == "free" else means + self.level(weighting) * ones

    def best_weights(self, weighting: Weighting) -> Array:
        return self.factor.backward(self.coordinates(weighting)[None])[0]

    def in_order(self, values: Array, axis: int = 0) -> Array:
        """From the points' order into the factor's."""
        return values if self.slots is None else jnp.take(values, self.slots, axis, mode="clip")

    def by_slot(self, values: Array) -> Array:
        """From the factor's order into the points', along the last axis, for values that are zero beyond its count."""
        return values if self.slots is None else jnp.zeros_like(values).at[..., self.slots].add(values)

    def add(self, slots: Array, cross: Array, own: Array, ridge: Array, means: Array, size: Array | int) -> Self:
        """Take in the first `size` of a block, with weight zero. `cross` is its kernel value with every slot."""
        factor = self.factor.append(self.in_order(cross, 1), own, ridge, _with_ones(means), size)
        if self.slots is None:
            return self._replace(factor=factor)
        return type(self)(
            factor, write_block(self.slots, slots.astype(jnp.int32), self.factor.count, size), self.weights
        )

    def remove(self, position: Array) -> Self:
        """Without one point, in O(n²)."""
        factor = self.factor.remove(position)
        assert self.slots is not None
        later = jnp.arange(len(self.slots)) >= position
        slots, weights = (jnp.where(later, jnp.roll(x, -1), x) for x in (self.slots, self.weights))
        return type(self)(factor, slots, jnp.where(factor.live, weights, 0))

    def keeping(self, kept: Array, matrix_of: Callable[[Array], Array], means: Array) -> Self:
        """With only the positions that are `kept`, factorised afresh. `matrix_of(slots)` includes the ridge."""
        assert self.slots is not None
        count = kept.sum(dtype=jnp.int32)
        order = jnp.argsort(~kept)
        slots, live = self.slots[order], jnp.arange(len(kept)) < count
        matrix = jnp.where(live[:, None] & live[None], matrix_of(slots), jnp.eye(len(kept)))
        factor = Cholesky.of(matrix, jnp.where(live[None], _with_ones(means[slots]), 0))._replace(count=count)
        # Through a flat array, or XLA carries the factor round the loop transposed, and copies it for each solve.
        upper = lax.optimization_barrier(factor.upper.ravel()).reshape(matrix.shape)
        return type(self)(factor._replace(upper=upper), slots, jnp.where(live, self.weights[order], 0))

    def settle(self, drop: Callable[..., tuple[Self, Any]], notes: Any = None, block: int = 1) -> tuple[Self, Any]:
        """From non-negative weights, walk to the best sum-to-one ones, dropping each point whose weight reaches zero.

        `drop(active set, positions, size, notes)` takes out the first `size` of `block` positions, and returns the
        smaller set with new notes.
        """

        def step(state: tuple[Self, Array, Any]) -> tuple[Self, Array, Any]:
            active, goal, notes = state
            weights, positions, size = active._walk(goal, block)
            smaller, notes = drop(active._replace(weights=weights), positions, size, notes)
            return smaller, smaller.best_weights("simplex"), notes

        start = self, self.best_weights("simplex"), notes
        active, goal, notes = lax.while_loop(lambda state: (state[0].factor.live & (state[1] <= 0)).any(), step, start)
        return active._replace(weights=goal), notes

    def _walk(self, goal: Array, block: int) -> tuple[Array, Array, Array | int]:
        """Walk until `block` weights have reached zero or no more will. Returns the weights, those positions, how many.

        The factor stays as it is: holding a weight at zero projects one direction out of L⁻¹μ and L⁻¹1.
        """
        if block == 1:
            weights, position = _to_first_zero(self.weights, goal, self.factor.live)
            return weights, position[None], 1

        def advance(walk: _Walk) -> _Walk:
            weights, position = _to_first_zero(walk.weights, walk.goal, walk.free)
            direction = self.factor.forward(self.factor.unit_rows(position[None]))[0]
            for _ in range(2):  # once leaves too much rounding error where the directions are nearly parallel
                direction -= (walk.directions @ direction) @ walk.directions
            direction /= jnp.linalg.norm(direction)
            whitened = walk.whitened - jnp.outer(walk.whitened @ direction, direction)
            projected = self.factor._replace(whitened=whitened, products=whitened @ whitened.T)
            return _Walk(
                weights,
                self._replace(factor=projected).best_weights("simplex"),
                walk.free.at[position].set(False),
                whitened,
                walk.directions.at[walk.size].set(direction),
                walk.positions.at[walk.size].set(position),
                walk.size + 1,
            )

        none = jnp.zeros((block, len(goal))), jnp.zeros(block, jnp.int32), jnp.int32(0)
        first = _Walk(self.weights, goal, self.factor.live, self.factor.whitened, *none)
        last = lax.while_loop(lambda walk: (walk.size < block) & (walk.free & (walk.goal <= 0)).any(), advance, first)
        return last.weights, last.positions, last.size


class _Walk(NamedTuple):
    weights: Array
    goal: Array
    free: Array  # the positions whose weight has not reached zero
    whitened: Array
    directions: Array  # orthonormal, one for each position that is held at zero
    positions: Array
    size: Array


def level(products: Array, weighting: Weighting) -> Array | float:
    """λ, from the products of μ and 1 through K⁻¹, which lie on the two leading axes."""
    return 0.0 if weighting == "free" else (1 - products[0, 1]) / jnp.maximum(products[1, 1], TINY)


def objective(products: Array, weighting: Weighting) -> Array:
    """wᵀKw − 2wᵀμ at the best weights."""
    return level(products, weighting) * (1 - products[0, 1]) - products[0, 0]


def _with_ones(means: Array) -> Array:
    return jnp.stack([means, jnp.ones_like(means)])


def _to_first_zero(weights: Array, goal: Array, free: Array) -> tuple[Array, Array]:
    """The weights on the way to the goal at which the first reaches zero, and which one that is."""
    fractions = jnp.where(free & (goal <= 0), weights / jnp.maximum(weights - goal, TINY), 2)
    position = jnp.argmin(fractions).astype(jnp.int32)
    return jnp.maximum(weights + fractions[position] * (goal - weights), 0), position
