"""What makes a point worth adding: herding's criterion and SBQ's.

Each keeps its value on a pool of candidates up to date as points come and go, and can be evaluated anywhere else.
"""

import abc
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from herdjax.kernels import Kernel
from herdjax.numerics.cholesky import EPSILON, nugget
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.transforms import hoist
from herdjax.quadrature.discrepancy import rounding_scale
from herdjax.quadrature.weights import ActiveSet, Weighting

NOT_IN_POOL = -1


class Choice(NamedTuple):
    """One point, or a stack of them."""

    site: Array
    mean: Array
    position: Array  # in the pool, or NOT_IN_POOL


class Candidates(NamedTuple):
    sites: Array
    means: Array
    eligible: Array
    rows: Array | None = None  # which of the measure's rows each one is, if it is one

    def at(self, position: Array) -> Choice:
        return Choice(take_rows(self.sites, position), take_rows(self.means, position), position.astype(jnp.int32))


class Picks(NamedTuple):
    """The points chosen so far, in slots of which `held` are filled."""

    chosen: Choice
    held: Array
    uses: Array  # how many slots hold each candidate
    history: Array  # (2, capacity): MMD² − z, and its rounding scale, when the rule last had each size

    @classmethod
    def empty(cls, pool: Candidates, capacity: int) -> Self:
        # Empty slots are masked, but still evaluated, so they hold a real site.
        sites = jnp.tile(pool.at(jnp.argmax(pool.eligible)).site, (capacity, 1))
        chosen = Choice(sites, jnp.zeros(capacity), jnp.full(capacity, NOT_IN_POOL, jnp.int32))
        return cls(chosen, jnp.zeros(capacity, bool), jnp.zeros_like(pool.means, jnp.int32), jnp.zeros((2, capacity)))

    @property
    def count(self) -> Array:  # type: ignore[override]
        return self.held.sum(dtype=jnp.int32)

    @property
    def free_slot(self) -> Array:
        return jnp.argmin(self.held).astype(jnp.int32)

    def put(self, slot: Array, choice: Choice) -> Self:
        chosen = Choice(
            *(lax.dynamic_update_index_in_dim(*pair, slot, 0) for pair in zip(self.chosen, choice, strict=True))
        )
        return self._replace(chosen=chosen)._mark(slot, True)

    def release(self, slot: Array) -> Self:
        return self._mark(slot, False)

    def _mark(self, slot: Array, held: bool) -> Self:
        here = (jnp.arange(len(self.uses)) == self.chosen.position[slot]).astype(jnp.int32)
        return self._replace(
            held=jnp.where(jnp.arange(len(self.held)) == slot, held, self.held),
            uses=self.uses + (here if held else -here),
        )

    def record(self, excess: Array, scale: Array) -> Self:
        return self._replace(
            history=lax.dynamic_update_index_in_dim(self.history, jnp.stack([excess, scale]), self.count - 1, 1)
        )


class Criterion(abc.ABC):
    """Pure functions of a state whose `picks` field is a `Picks`. Lives inside compiled code."""

    def __init__(self, kernel: Kernel, pool: Candidates) -> None:
        self.kernel, self.pool = kernel, pool
        self.diagonal = kernel.diagonal(pool.sites)
        self.scale = jnp.where(pool.eligible, self.diagonal, 0).sum() / pool.eligible.sum()
        self.column = hoist(lambda site: kernel.pairwise(site[None], pool.sites)[0], pool.at(jnp.int32(0)).site)

    @abc.abstractmethod
    def init(self, capacity: int) -> Any: ...

    @abc.abstractmethod
    def pool_gains(self, state: Any) -> Array:
        """How far MMD² falls if each candidate is added, up to a constant that is the same for all."""

    @abc.abstractmethod
    def heights(self, state: Any, sites: Array, means: Array) -> Array:
        """An increasing function of that gain, without units, at any sites: what an ascent climbs."""

    @abc.abstractmethod
    def add(self, state: Any, choice: Choice, *, keep: bool = False) -> Any:
        """Put a point in the first free slot. With `keep`, neither it nor an earlier point may be replaced."""

    @abc.abstractmethod
    def drop(self, state: Any, slot: Array) -> Any:
        """Free a slot that is held."""


class HerdingState(NamedTuple):
    picks: Picks
    sums: Array  # Σⱼ k(x, xⱼ) on the pool
    pair_sum: Array  # Σᵢⱼ k(xᵢ, xⱼ)


class Herding(Criterion):
    """Equal weights: point r maximises μ(x) − (Σⱼ k(x, xⱼ) + ½ k(x, x)) / r."""

    def init(self, capacity: int) -> HerdingState:
        return HerdingState(Picks.empty(self.pool, capacity), jnp.zeros_like(self.pool.means), jnp.zeros(()))

    def _gains(self, picks: Picks, means: Array, sums: Array, diagonal: Array) -> Array:
        size = picks.count + 1.0
        return (means * size - sums - diagonal / 2) * (2 / size**2)

    def _sums(self, picks: Picks, sites: Array) -> Array:
        return (self.kernel.pairwise(sites, picks.chosen.site) * picks.held.astype(float)[None]).sum(1)

    def pool_gains(self, state: HerdingState) -> Array:
        return self._gains(state.picks, self.pool.means, state.sums, self.diagonal)

    def heights(self, state: HerdingState, sites: Array, means: Array) -> Array:
        gains = self._gains(state.picks, means, self._sums(state.picks, sites), self.kernel.diagonal(sites))
        return gains * ((state.picks.count + 1.0) ** 2 / self.scale)

    def _pair_terms(self, others: Picks, site: Array) -> Array:
        return (2 * self._sums(others, site[None]) + self.kernel.diagonal(site[None]))[0]

    def add(self, state: HerdingState, choice: Choice, *, keep: bool = False) -> HerdingState:
        pair_sum = state.pair_sum + self._pair_terms(state.picks, choice.site)
        picks = state.picks.put(state.picks.free_slot, choice)
        weights = picks.held / picks.count.astype(float)
        excess = pair_sum / picks.count.astype(float) ** 2 - 2 * weights @ picks.chosen.mean
        picks = picks.record(excess, rounding_scale(weights, self.kernel.diagonal(picks.chosen.site)))
        return HerdingState(picks, state.sums + self.column(choice.site), pair_sum)

    def drop(self, state: HerdingState, slot: Array) -> HerdingState:
        site, picks = state.picks.chosen.site[slot], state.picks.release(slot)
        return HerdingState(picks, state.sums - self.column(site), state.pair_sum - self._pair_terms(picks, site))


class Unexplained(NamedTuple):
    """At some sites, what the active points leave unexplained of μ, of the constant 1, and of k(x, x)."""

    mean: Array
    one: Array
    variance: Array


class VarianceState(NamedTuple):
    picks: Picks
    active: ActiveSet
    columns: Array  # k(chosen, pool), by slot
    unexplained: Unexplained  # on the pool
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
        return VarianceState(
            Picks.empty(self.pool, capacity),
            ActiveSet.empty(capacity),
            jnp.zeros((capacity, len(means))),
            Unexplained(means, jnp.ones_like(means), self.diagonal),
            jnp.zeros(capacity, bool),
            jnp.int32(0),
        )

    def _ridge(self, diagonal: Array) -> Array:
        return nugget(diagonal, self.n) + self.noise

    def _gains(self, active: ActiveSet, left: Unexplained, diagonal: Array) -> Array:
        residual = left.mean + active.level(self.weighting) * left.one
        variance = jnp.maximum(left.variance, 0) + self._ridge(diagonal)
        if self.weighting == "free":
            return residual**2 / variance
        # The unknown constant mean adds its own variance. The first point has weight 1, as in herding.
        first, ones = active.factor.count == 0, active.factor.whitened[1]
        residual = jnp.where(first, 1, residual)
        variance += left.one**2 / jnp.where(first, 1, ones @ ones)
        gains = residual * (jnp.abs(residual) if self.weighting == "simplex" else residual) / variance
        return jnp.where(first, 2 * left.mean - diagonal, gains)

    def pool_gains(self, state: VarianceState) -> Array:
        return self._gains(state.active, state.unexplained, self.diagonal)

    def heights(self, state: VarianceState, sites: Array, means: Array) -> Array:
        factor, diagonal = state.active.factor, self.kernel.diagonal(sites)
        rows = factor.forward(self.kernel.pairwise(sites, state.picks.chosen.site[state.active.slots]))
        explained = rows @ factor.whitened.T
        left = Unexplained(means - explained[:, 0], 1 - explained[:, 1], diagonal - (rows**2).sum(1))
        gains = self._gains(state.active, left, diagonal) / self.scale
        return jnp.where((factor.count == 0) & (self.weighting != "free"), gains, jnp.log(jnp.maximum(gains, 1e-150)))

    def _explain(
        self, left: Unexplained, columns: Array, active: ActiveSet, direction: Array, sign: int
    ) -> Unexplained:
        """Update the pool for one direction of the active points' span, gained (1) or lost (−1)."""
        along = active.by_slot(active.factor.backward(direction[None])[0]) @ columns
        mean, one = sign * active.factor.whitened @ direction
        return Unexplained(left.mean - mean * along, left.one - one * along, left.variance - sign * along**2)

    def add(self, state: VarianceState, choice: Choice, *, keep: bool = False) -> VarianceState:
        slot, site = state.picks.free_slot, choice.site[None]
        picks = state.picks.put(slot, choice)
        diagonal = self.kernel.diagonal(site)[0]
        cross = self.kernel.pairwise(site, picks.chosen.site)[0]
        active = state.active.add(slot, cross, diagonal, self._ridge(diagonal), choice.mean)
        columns = lax.dynamic_update_index_in_dim(state.columns, self.column(choice.site), slot, 0)
        newest = (jnp.arange(len(cross)) == active.factor.count - 1).astype(float)
        unexplained = self._explain(state.unexplained, columns, active, newest, 1)
        grown = VarianceState(picks, active, columns, unexplained, picks.held if keep else state.kept, state.drops)
        if self.weighting != "simplex":
            return self._recorded(grown._replace(active=active._replace(weights=active.best_weights(self.weighting))))
        grown = self._settled(grown)
        # Once rounding hides any gain, or the drops run out, points stay with weight zero so that the loop ends.
        gain = state.active.objective("simplex") - grown.active.objective("simplex")
        gaining = (gain > EPSILON * diagonal) | (state.active.factor.count == 0)
        replaceable = gaining & (grown.drops < self._MAX_DROPS_PER_SLOT * self.n)
        return self._recorded(self._released(grown, replaceable))

    def _settled(self, state: VarianceState) -> VarianceState:
        def lose(left: Unexplained, active: ActiveSet, position: Array) -> Unexplained:
            return self._explain(left, state.columns, active, active.factor.dual(position), -1)

        active, unexplained = state.active.settle(state.unexplained, lose)
        drops = state.drops + state.active.factor.count - active.factor.count
        return state._replace(active=active, unexplained=unexplained, drops=drops)

    def _released(self, state: VarianceState, replaceable: Array) -> VarianceState:
        """Free the slots of points that lost their weight, or else keep them for good."""
        idle = state.picks.held & ~state.kept & (state.active.by_slot(state.active.weights) <= 0)

        def release_one(loop: tuple[Picks, Array]) -> tuple[Picks, Array]:
            slot = jnp.argmax(loop[1])
            return loop[0].release(slot), loop[1].at[slot].set(False)

        picks, _ = lax.while_loop(lambda loop: loop[1].any(), release_one, (state.picks, idle & replaceable))
        return state._replace(picks=picks, kept=state.kept | (idle & ~replaceable))

    def _recorded(self, state: VarianceState) -> VarianceState:
        weights = state.active.by_slot(state.active.weights)
        diagonal = self.kernel.diagonal(state.picks.chosen.site)
        excess = state.active.objective(self.weighting) - self._ridge(diagonal) @ weights**2
        return state._replace(picks=state.picks.record(excess, rounding_scale(weights, diagonal)))

    def drop(self, state: VarianceState, slot: Array) -> VarianceState:
        here = state.active.factor.live & (state.active.slots == slot)

        def remove() -> tuple[ActiveSet, Unexplained]:
            position = jnp.argmax(here)
            left = self._explain(state.unexplained, state.columns, state.active, state.active.factor.dual(position), -1)
            return state.active.remove(position), left

        # The next `add` settles the weights, and needs them only to be non-negative.
        active, left = lax.cond(here.any(), remove, lambda: (state.active, state.unexplained))
        kept = state.kept.at[slot].set(False)
        return state._replace(picks=state.picks.release(slot), active=active, unexplained=left, kept=kept)


def criterion_for(kernel: Kernel, pool: Candidates, weighting: Weighting, noise: Array | float, n: int) -> Criterion:
    return Herding(kernel, pool) if weighting == "equal" else VarianceReduction(kernel, pool, weighting, noise, n)
