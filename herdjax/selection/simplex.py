"""SBQ's criterion for weights that are not negative and sum to 1.

A point gains as in `variance.py`, but only if its weight would be positive. After each block the weights are solved for
again, by the active-set method of `gp/active_set.py`, and points whose weight reaches zero give up their slots.
"""

import jax.numpy as jnp
from jax import Array

from herdjax.gp.active_set import LEAST_PULL, ActiveSet
from herdjax.selection.criterion import Block, Picks, Size, is_live
from herdjax.selection.variance import VarianceReduction
from herdjax.selection.variance_state import VarianceShortlist, VarianceState

_TRIES_PER_SLOT = 30  # near the rounding floor a point only ever replaces another, and the loop must end


class _PositiveShortlist(VarianceShortlist):
    def _signed(self, residual: Array) -> Array:
        return jnp.abs(residual)


class SimplexReduction(VarianceReduction):
    """Only a point whose weight would be positive gains, and points whose weight reaches zero free their slots."""

    may_shrink = True
    shortlist_type = _PositiveShortlist

    def init(self, capacity: int) -> VarianceState:
        return self.droppable(super().init(capacity))

    def add(self, state: VarianceState, block: Block, size: Size, *, keep: bool = False) -> VarianceState:
        width = len(block.means)
        grown = self._settled(self._extended(state, block, size), width)
        weights, old = self.weights(grown), state.picks
        kept = grown.picks.held if keep else state.kept
        # Once rounding hides any gain, or the tries run out, points stay with weight zero so that the loop ends.
        fitted = self.kernel.pairwise(block.sites, grown.picks.chosen.sites) @ self.weights(state)
        pulls = block.means + state.active.level("simplex") - fitted
        gaining = (pulls > LEAST_PULL * self.kernel.diagonal(block.sites)) | (state.active.factor.count == 0)
        gaining &= is_live(pulls, size) & (weights[old.free_slots(width)] > 0)
        idle = grown.picks.held & ~kept & (weights <= 0)
        replaceable = gaining.any() & (state.tries < _TRIES_PER_SLOT * self.n)
        picks = grown.picks.release(idle & replaceable)
        return grown._replace(
            picks=picks._replace(history=self._history(old, grown, picks.count, block)),
            kept=kept | (idle & ~replaceable),
            tries=state.tries + width,
        )

    def _settled(self, state: VarianceState, block: int) -> VarianceState:
        def drop(active: ActiveSet, positions: Array, size: Size, unexplained: Array) -> tuple[ActiveSet, Array]:
            smaller = self._without(state._replace(active=active, unexplained=unexplained), positions, size)
            return smaller.active, smaller.unexplained

        active, unexplained = state.active.settle(drop, state.unexplained, block)
        return state._replace(active=active, unexplained=unexplained)

    def _history(self, old: Picks, state: VarianceState, count: Array, block: Block) -> Array:
        """No weights were found for the sizes inside a block, so those repeat the MMD from before it."""
        sizes = jnp.arange(1, len(old.held) + 1)[None]
        now = self._records(state, state.active.factor.products[..., None], state.active.weights[None])
        history = old.history
        if len(block.means) > 1:
            diagonal = self.kernel.diagonal(block.sites)[0]
            alone = jnp.stack([diagonal - 2 * block.means[0], diagonal])
            before = jnp.where(old.count > 0, history[:, old.count - 1], alone)
            history = jnp.where((sizes > old.count) & (sizes < count), before[:, None], history)
        return jnp.where(sizes == count, now, history)
