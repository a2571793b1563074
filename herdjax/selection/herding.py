"""Kernel herding (Chen, Welling and Smola, "Super-samples from kernel herding", 2010).

With kernel k, kernel mean μ(x) = E k(x, X) and z = E μ(X), r points of equal weight have

    MMD² = z − 2 Σᵢ μ(xᵢ) / r + Σᵢⱼ k(xᵢ, xⱼ) / r².

Each new point is the one that lowers this the most. The state keeps Σⱼ k(x, xⱼ) for every candidate x in the pool, so a
step costs one column of kernel values.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from herdjax.numerics.padding import write_block
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.totals import Side, cross_total, own_total
from herdjax.selection.criterion import Block, Criterion, Picks, Size, is_live


class HerdingState(NamedTuple):
    picks: Picks
    sums: Array  # Σⱼ k(x, xⱼ) on the pool
    pair_sum: Array  # Σᵢⱼ k(xᵢ, xⱼ)


class HerdingShortlist(NamedTuple):
    means: Array
    sums: Array  # with ½ k(x, x)
    before: Array  # how many points there are at step 0

    def gains(self, step: Array) -> Array:
        return herding_gains(self.before + step, self.means, self.sums)

    def add(self, pairs: Array, member: Array, step: Array) -> Self:
        return self._replace(sums=self.sums + pairs[member])

    def drop(self, pairs: Array, member: Array) -> Self:
        return self._replace(sums=self.sums - pairs[member], before=self.before - 1)


def herding_gains(count: Array, means: Array, sums: Array) -> Array:
    """The fall in MMD² from one more point, up to a constant. The sums over `count` points include ½ k(x, x)."""
    size = count.astype(float) + 1
    return (means * size - sums) * (2 / size**2)


class Herding(Criterion):
    """Equal weights: point r maximises μ(x) − (Σⱼ k(x, xⱼ) + ½ k(x, x)) / r."""

    block_steps = 16  # no weight makes up for a neighbour's move, so it takes twice as many to match the exact order

    def init(self, capacity: int) -> HerdingState:
        return HerdingState(Picks.empty(self.pool, capacity), jnp.zeros_like(self.pool.means), jnp.zeros(()))

    def _sums(self, picks: Picks, sites: Array) -> Array:
        return self.kernel.row_sums(sites, picks.chosen.sites, picks.held.astype(float))

    def pool_gains(self, state: HerdingState) -> Array:
        return herding_gains(state.picks.count, self.pool.means, state.sums + self.diagonal / 2)

    def shortlist(self, state: HerdingState, positions: Array, block: int) -> tuple[HerdingShortlist, Array]:
        sites, means, _ = self.pool.at(positions)
        sums = take_rows(state.sums + self.diagonal / 2, positions)
        return HerdingShortlist(means, sums, state.picks.count), self.kernel.pairwise(sites, sites)

    def heights(self, state: HerdingState, sites: Array, means: Array) -> Array:
        sums = self._sums(state.picks, sites) + self.kernel.diagonal(sites) / 2
        return (means * (state.picks.count.astype(float) + 1) - sums) * (2 / self.scale)

    def block_height(self, state: HerdingState, sites: Array, means: Array, size: Size) -> Array:
        live = is_live(sites, size).astype(float)
        block, held = Side(sites, live), Side(state.picks.chosen.sites, state.picks.held)
        pairs = self.kernel.by_terms(lambda term: cross_total(term, block, held) + own_total(term, block) / 2)
        return (live @ means * (state.picks.count + size).astype(float) - pairs) * (2 / self.scale)

    def _pair_terms(self, others: Picks, block: Block, size: Size) -> Array:
        """What each point of a block adds to Σᵢⱼ k(xᵢ, xⱼ), given the others and the points before it."""
        own = self.kernel.pairwise(block.sites, block.sites)
        terms = 2 * (self._sums(others, block.sites) + jnp.tril(own, -1).sum(1)) + jnp.diagonal(own)
        return jnp.where(is_live(terms, size), terms, 0)

    def _on_pool(self, sites: Array, size: Size) -> Array:
        if len(sites) == 1:
            return self.columns(sites)[0]
        return self.kernel.row_sums(self.pool.sites, sites, is_live(sites, size).astype(float))

    def add(self, state: HerdingState, block: Block, size: Size, *, keep: bool = False) -> HerdingState:
        old = state.picks
        pair_sums = state.pair_sum + jnp.cumsum(self._pair_terms(old, block, size))
        mean_sums = jnp.where(old.held, old.chosen.means, 0).sum() + jnp.cumsum(block.means)
        counts = old.count.astype(float) + jnp.arange(1.0, len(pair_sums) + 1)
        records = jnp.stack([(pair_sums / counts - 2 * mean_sums) / counts, self.kernel.diagonal(block.sites)])
        picks = old.put(old.free_slots(len(pair_sums)), block, size)
        picks = picks._replace(history=write_block(old.history, records, old.count, size, axis=1))
        return HerdingState(picks, state.sums + self._on_pool(block.sites, size), pair_sums[-1])

    def weights(self, state: HerdingState) -> Array:
        return state.picks.held / state.picks.count.astype(float)
