"""SBQ's criterion."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from herdjax.gp.weights import ActiveSet, Weighting
from herdjax.kernels import Kernel
from herdjax.numerics.cholesky import EPSILON, nugget
from herdjax.selection.criterion import Candidates, Choice, Criterion, Picks

_WEIGHT_CAP = 5.0  # an ascent discounts points whose weight would be over this many times the average


class VarianceState(NamedTuple):
    picks: Picks
    active: ActiveSet
    columns: Array  # k(chosen, pool), by slot
    unexplained: Array  # (3, pool): what the active points leave unexplained of μ, of the constant 1, and of k(x, x)
    kept: Array  # slots that stay held even at weight zero
    drops: Array


class VarianceReduction(Criterion):
    """Optimal weights: the next point gives the largest drop in BQ's posterior variance.

    With simplex weights, only a point whose weight would be positive gains, and points whose weight reaches zero
    free their slots.
    """

    _MAX_DROPS_PER_SLOT = 30

    def __init__(self, kernel: Kernel, pool: Candidates, weighting: Weighting, noise: Array | float, n: int) -> None:
        super().__init__(kernel, pool)
        self.weighting, self.noise, self.n = weighting, noise, n

    def init(self, capacity: int) -> VarianceState:
        means = self.pool.means
        state = VarianceState(
            Picks.empty(self.pool, capacity),
            ActiveSet.empty(capacity),
            jnp.zeros((capacity, len(means))),
            jnp.stack([means, jnp.ones_like(means), self.diagonal]),
            jnp.zeros(capacity, bool),
            jnp.int32(0),
        )
        return self.droppable(state) if self.weighting == "simplex" else state

    def droppable(self, state: VarianceState) -> VarianceState:
        return state._replace(active=state.active.reorderable())

    def weights(self, state: VarianceState) -> Array:
        return state.active.by_slot(state.active.weights)

    def _ridge(self, diagonal: Array) -> Array:
        return nugget(diagonal, self.n) + self.noise

    def _gains(
        self, active: ActiveSet, mean: Array, one: Array, variance: Array, diagonal: Array
    ) -> tuple[Array, Array]:
        """The fall in variance, and the weight that the new point would get."""
        variance = jnp.maximum(variance, 0) + self._ridge(diagonal)
        if self.weighting == "free":
            weights = mean / variance
            return mean * weights, weights
        # The unknown constant mean adds its own variance. The first point has weight 1, as in herding.
        first = active.factor.count == 0
        residual = mean + jnp.where(first, 0, active.level(self.weighting)) * one
        weights = residual / (variance + one**2 * (1 / jnp.where(first, 1, active.factor.products[1, 1])))
        gains = residual * (jnp.abs(weights) if self.weighting == "simplex" else weights)
        return jnp.where(first, 2 * mean - diagonal, gains), weights

    def pool_gains(self, state: VarianceState) -> Array:
        mean, one, variance = state.unexplained
        return self._gains(state.active, mean, one, variance, self.diagonal)[0]

    def heights(self, state: VarianceState, sites: Array, means: Array) -> Array:
        factor, diagonal = state.active.factor, self.kernel.diagonal(sites)
        rows = factor.forward(self.kernel.pairwise(sites, state.active.in_order(state.picks.chosen.site)))
        mean, one = jnp.unstack(rows @ factor.whitened.T, axis=1)
        variance = (rows * rows).sum(1)
        gains, weights = self._gains(state.active, means - mean, 1 - one, diagonal - variance, diagonal)
        gains *= 1 / self.scale
        # Beside an old point, a new one imitates a derivative with huge opposite weights, which magnify any error in f.
        excess = jnp.maximum(weights**2 * (factor.count.astype(float) / _WEIGHT_CAP) ** 2, 1)
        logs = jnp.log(jnp.maximum(gains / (1 if self.weighting == "simplex" else excess), 1e-150))
        return logs if self.weighting == "free" else jnp.where(factor.count == 0, gains, logs)

    def _lose(self, unexplained: Array, columns: Array, active: ActiveSet, position: Array) -> Array:
        """Update the pool for the direction that the active points' span loses with one of them."""
        direction = active.factor.dual(position)
        along = active.by_slot(active.factor.backward(direction[None])[0]) @ columns
        return unexplained + _explained(active.factor.whitened @ direction, along)

    def add(self, state: VarianceState, choice: Choice, *, keep: bool = False) -> VarianceState:
        position, site = state.active.factor.count, choice.site[None]
        slot = position if state.active.slots is None else state.picks.free_slot
        picks = state.picks.put(slot, choice)
        diagonal = self.kernel.diagonal(site)[0]
        cross = self.kernel.pairwise(site, picks.chosen.site)[0]
        active = state.active.add(slot, cross, diagonal, self._ridge(diagonal), choice.mean)
        columns = lax.dynamic_update_index_in_dim(state.columns, self.column(choice.site), slot, 0)
        newest = (jnp.arange(len(cross)) == position).astype(float)
        combination, weights = active.factor.backward(jnp.stack([newest, active.coordinates(self.weighting)]))
        along = active.by_slot(combination) @ columns
        unexplained = state.unexplained - _explained(active.factor.whitened[:, position], along)
        grown = VarianceState(picks, active, columns, unexplained, picks.held if keep else state.kept, state.drops)
        if self.weighting != "simplex":
            return self._recorded(grown._replace(active=active._replace(weights=weights)))
        grown = self._settled(grown)
        # Once rounding hides any gain, or the drops run out, points stay with weight zero so that the loop ends.
        pull = choice.mean + state.active.level("simplex") - cross @ self.weights(state)
        gaining = ((pull > 64 * EPSILON * diagonal) | (position == 0)) & (self.weights(grown)[slot] > 0)
        replaceable = gaining & (grown.drops < self._MAX_DROPS_PER_SLOT * self.n)
        return self._recorded(self._released(grown, replaceable))

    def _settled(self, state: VarianceState) -> VarianceState:
        active, unexplained = state.active.settle(
            state.unexplained, lambda left, active, position: self._lose(left, state.columns, active, position)
        )
        drops = state.drops + state.active.factor.count - active.factor.count
        return state._replace(active=active, unexplained=unexplained, drops=drops)

    def _released(self, state: VarianceState, replaceable: Array) -> VarianceState:
        """Free the slots of points that lost their weight, or else keep them for good."""
        idle = state.picks.held & ~state.kept & (self.weights(state) <= 0)

        def release_one(loop: tuple[Picks, Array]) -> tuple[Picks, Array]:
            slot = jnp.argmax(loop[1])
            return loop[0].release(slot), loop[1].at[slot].set(False)

        picks, _ = lax.while_loop(lambda loop: loop[1].any(), release_one, (state.picks, idle & replaceable))
        return state._replace(picks=picks, kept=state.kept | (idle & ~replaceable))

    def _recorded(self, state: VarianceState) -> VarianceState:
        weights, diagonal = self.weights(state), self.kernel.diagonal(state.picks.chosen.site)
        penalty, size = jnp.stack([self._ridge(diagonal) * weights**2, jnp.abs(weights) * jnp.sqrt(diagonal)]).sum(1)
        return state._replace(picks=state.picks.record(state.active.objective(self.weighting) - penalty, size**2))

    def drop(self, state: VarianceState, slot: Array) -> VarianceState:
        here = state.active.factor.live & (state.active.slots == slot)

        def remove() -> tuple[ActiveSet, Array]:
            position = jnp.argmax(here)
            return state.active.remove(position), self._lose(state.unexplained, state.columns, state.active, position)

        # The next `add` settles the weights, and needs them only to be non-negative.
        active, left = lax.cond(here.any(), remove, lambda: (state.active, state.unexplained))
        kept = state.kept.at[slot].set(False)
        return state._replace(picks=state.picks.release(slot), active=active, unexplained=left, kept=kept)


def _explained(coordinates: Array, along: Array) -> Array:
    """What one orthonormal direction explains on the pool, given the coordinates of μ, 1 and the pool along it."""
    row = jnp.arange(3)[:, None]
    return jnp.where(row == 2, along[None], jnp.where(row == 0, coordinates[0], coordinates[1])) * along[None]
