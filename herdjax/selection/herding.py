"""Herding's criterion."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from herdjax.selection.criterion import Choice, Criterion, Picks


class HerdingState(NamedTuple):
    picks: Picks
    sums: Array  # Σⱼ k(x, xⱼ) on the pool
    pair_sum: Array  # Σᵢⱼ k(xᵢ, xⱼ)


class Herding(Criterion):
    """Equal weights: point r maximises μ(x) − (Σⱼ k(x, xⱼ) + ½ k(x, x)) / r."""

    def init(self, capacity: int) -> HerdingState:
        return HerdingState(Picks.empty(self.pool, capacity), jnp.zeros_like(self.pool.means), jnp.zeros(()))

    def _gains(self, picks: Picks, means: Array, sums: Array, diagonal: Array) -> Array:
        size = picks.count.astype(float) + 1
        return (means * size - sums - diagonal / 2) * (2 / size**2)

    def _sums(self, picks: Picks, sites: Array) -> Array:
        return (self.kernel.pairwise(sites, picks.chosen.site) * picks.held.astype(float)[None]).sum(1)

    def pool_gains(self, state: HerdingState) -> Array:
        return self._gains(state.picks, self.pool.means, state.sums, self.diagonal)

    def heights(self, state: HerdingState, sites: Array, means: Array) -> Array:
        gains = self._gains(state.picks, means, self._sums(state.picks, sites), self.kernel.diagonal(sites))
        return gains * ((state.picks.count.astype(float) + 1) ** 2 / self.scale)

    def _pair_terms(self, others: Picks, site: Array) -> Array:
        return (2 * self._sums(others, site[None]) + self.kernel.diagonal(site[None]))[0]

    def add(self, state: HerdingState, choice: Choice, *, keep: bool = False) -> HerdingState:
        pair_sum = state.pair_sum + self._pair_terms(state.picks, choice.site)
        picks = state.picks.put(state.picks.free_slot, choice)
        size = picks.count.astype(float)
        excess = (pair_sum / size - 2 * jnp.where(picks.held, picks.chosen.mean, 0).sum()) / size
        picks = picks.record(excess, self.kernel.diagonal(choice.site[None])[0])
        return HerdingState(picks, state.sums + self.column(choice.site), pair_sum)

    def weights(self, state: HerdingState) -> Array:
        return state.picks.held / state.picks.count.astype(float)

    def drop(self, state: HerdingState, slot: Array) -> HerdingState:
        site, picks = state.picks.chosen.site[slot], state.picks.release(slot)
        return HerdingState(picks, state.sums - self.column(site), state.pair_sum - self._pair_terms(picks, site))
