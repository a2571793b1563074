"""What makes a point worth adding: herding's criterion and SBQ's.

Each keeps its value on a pool of candidates up to date as points come and go, and can be evaluated anywhere else.
"""

import abc
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from herdjax.kernels import Kernel
from herdjax.numerics.cholesky import EPSILON, nugget
from herdjax.numerics.sharding import like_rows, take_rows
from herdjax.numerics.transforms import hoist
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
    count: Array  # type: ignore[assignment]
    uses: Array  # how many slots hold each candidate
    history: Array  # (2, capacity): MMD² − z, and its rounding scale, when the rule last had each size

    @classmethod
    def empty(cls, pool: Candidates, capacity: int) -> Self:
        # Empty slots are masked, but still evaluated, so they hold a real site.
        sites = jnp.tile(pool.at(jnp.int32(0)).site, (capacity, 1))
        chosen = Choice(sites, jnp.zeros(capacity), jnp.full(capacity, NOT_IN_POOL, jnp.int32))
        uses = like_rows(jnp.zeros_like(pool.means, jnp.int32), pool.sites)
        return cls(chosen, jnp.zeros(capacity, bool), jnp.int32(0), uses, jnp.zeros((2, capacity)))

    @property
    def free_slot(self) -> Array:
        return jnp.argmin(self.held).astype(jnp.int32)

    def put(self, slot: Array, choice: Choice) -> Self:
        pairs = zip(self.chosen, choice, strict=True)
        chosen = Choice(*(lax.dynamic_update_index_in_dim(stack, one, slot, 0) for stack, one in pairs))
        return self._replace(chosen=chosen)._mark(slot, choice.position, 1)

    def release(self, slot: Array) -> Self:
        return self._mark(slot, self.chosen.position[slot], -1)

    def _mark(self, slot: Array, position: Array, change: int) -> Self:
        return self._replace(
            held=jnp.where(jnp.arange(len(self.held)) == slot, change > 0, self.held),
            count=self.count + change,
            uses=jnp.where(jnp.arange(len(self.uses)) == position, self.uses + change, self.uses),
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
        self.scale = kernel.diagonal(pool.at(jnp.int32(0)).site[None])[0] + 1e-150
        self.column = hoist(lambda site: kernel.column(site, pool.sites), pool.at(jnp.int32(0)).site)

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

    def droppable(self, state: Any) -> Any:
        """The state in the form that `drop` needs, which is a little slower to work with."""
        return state

    @abc.abstractmethod
    def drop(self, state: Any, slot: Array) -> Any:
        """Free a slot that is held."""

    @abc.abstractmethod
    def weights(self, state: Any) -> Array:
        """The weight of each slot."""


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

    def _gains(self, active: ActiveSet, mean: Array, one: Array, variance: Array, diagonal: Array) -> Array:
        variance = jnp.maximum(variance, 0) + self._ridge(diagonal)
        if self.weighting == "free":
            return mean**2 / variance
        # The unknown constant mean adds its own variance. The first point has weight 1, as in herding.
        first = active.factor.count == 0
        residual = mean + jnp.where(first, 0, active.level(self.weighting)) * one
        variance += one**2 * (1 / jnp.where(first, 1, active.factor.products[1, 1]))
        gains = residual * (jnp.abs(residual) if self.weighting == "simplex" else residual) / variance
        return jnp.where(first, 2 * mean - diagonal, gains)

    def pool_gains(self, state: VarianceState) -> Array:
        mean, one, variance = state.unexplained
        return self._gains(state.active, mean, one, variance, self.diagonal)

    def heights(self, state: VarianceState, sites: Array, means: Array) -> Array:
        factor, diagonal = state.active.factor, self.kernel.diagonal(sites)
        rows = factor.forward(self.kernel.pairwise(sites, state.active.in_order(state.picks.chosen.site)))
        mean, one = jnp.unstack(rows @ factor.whitened.T, axis=1)
        variance = (rows * rows).sum(1)
        gains = self._gains(state.active, means - mean, 1 - one, diagonal - variance, diagonal) * (1 / self.scale)
        logs = jnp.log(jnp.maximum(gains, 1e-150))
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


def criterion_for(kernel: Kernel, pool: Candidates, weighting: Weighting, noise: Array | float, n: int) -> Criterion:
    return Herding(kernel, pool) if weighting == "equal" else VarianceReduction(kernel, pool, weighting, noise, n)
