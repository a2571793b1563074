"""One step of a sweep: some points leave, and the best candidates, by gain plus a bonus, take their slots.

Optimal weights drop a whole block and let the greedy loop fill it. Equal weights cannot make up for a block's absence,
so they exchange one point at a time, and need only the kernel's sums over the chosen points to do so.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from herdjax.numerics.sharding import take_rows
from herdjax.selection.criterion import Size, is_live, put_rows
from herdjax.selection.demands import Demands, limits_under
from herdjax.selection.greedy import fill
from herdjax.selection.herding import Herding, HerdingShortlist, HerdingState, herding_gains
from herdjax.selection.schedule import REPLACEMENTS, Stage
from herdjax.selection.search import pool_finder
from herdjax.selection.shortlist import allowed, best_of_parts, first_largest, greedy_steps
from herdjax.selection.variance import VarianceReduction
from herdjax.selection.variance_state import VarianceState

Bonus = Callable[[Array | int, int], Array] | None  # for a swap so many after the first, and so many candidates
_BARRED = -1e290  # a bonus that rules out a swap


class Outcome(NamedTuple):
    excess: Array  # MMD² − z
    positions: Array
    weights: Array


class Refills(NamedTuple):
    """Swaps for optimal weights. No candidate is held more than `limit` times."""

    criterion: VarianceReduction
    n: Size
    stage: Stage
    limit: int | Array
    demands: Demands | None

    def start(self, state: VarianceState) -> VarianceState:
        return self.criterion.droppable(state)

    def positions(self, state: VarianceState) -> Array:
        return state.picks.chosen.positions

    def gains(self, state: VarianceState) -> Array:
        return self.criterion.pool_gains(state)

    def outcome(self, state: VarianceState) -> Outcome:
        return Outcome(state.picks.excess_at(self.n), self.positions(state), self.criterion.weights(state))

    def swap(self, state: VarianceState, slots: Array, size: Size, bonus: Bonus) -> VarianceState:
        criterion, n, stage, limit, demands = self
        old, dropped = jnp.maximum(self.positions(state)[slots], 0), criterion.drop(state, slots, size)
        bonuses = bonus and bonus(0, len(criterion.pool.means))
        find = pool_finder(criterion, stage.block, limits_under(demands, criterion, n, limit), bonuses, also=old)
        if criterion.may_shrink:
            return fill(criterion, find, dropped, n, stage)
        return criterion.add(dropped, find(dropped, size), size)


class Exchanged(NamedTuple):
    positions: Array
    sums: Array  # ½ k(x, x) + Σⱼ k(x, xⱼ), on the pool
    spare: Array  # each candidate's limit, less the slots that hold it


class Exchanges(NamedTuple):
    """Swaps for equal weights, which meet the demands by exchanging only candidates of one kind."""

    criterion: Herding
    n: Size
    stage: Stage
    limit: int | Array
    demands: Demands | None

    def start(self, state: HerdingState) -> Exchanged:
        spare = (self.limit - state.picks.uses).astype(jnp.int32)
        return Exchanged(state.picks.chosen.positions, state.sums + self.criterion.diagonal / 2, spare)

    def positions(self, state: Exchanged) -> Array:
        return state.positions

    def gains(self, state: Exchanged) -> Array:
        return herding_gains(jnp.asarray(self.n), self.criterion.pool.means, state.sums)

    def outcome(self, state: Exchanged) -> Outcome:
        weights = is_live(state.positions, self.n) / jnp.asarray(self.n, float)
        terms = (state.sums - self.criterion.diagonal / 2) / self.n - 2 * self.criterion.pool.means
        return Outcome(weights @ take_rows(terms, jnp.maximum(state.positions, 0)), state.positions, weights)

    def swap(self, state: Exchanged, slots: Array, size: Size, bonus: Bonus) -> Exchanged:
        if len(slots) == 1:  # then `size` is 1 too
            return self._swap_one(state, slots, bonus)
        criterion, pool, old = self.criterion, self.criterion.pool, state.positions[slots]
        # Outside a branch, XLA would compute the kernel again for each use.
        columns = lax.cond(size > 0, lambda: self._columns(old), lambda: jnp.zeros((len(slots), len(pool.means))))
        new, live = self._from_shortlist(state, old, columns, bonus), is_live(slots, size)
        gained = criterion.kernel.row_sums(pool.sites, take_rows(pool.sites, new), live.astype(float))
        spare = state.spare.at[old].add(live.astype(jnp.int32)).at[new].add(-live.astype(jnp.int32))
        sums = state.sums + gained - live.astype(float) @ columns
        return Exchanged(put_rows(state.positions, slots, new, size), sums, spare)

    def _swap_one(self, state: Exchanged, slots: Array, bonus: Bonus) -> Exchanged:
        """The best of the whole pool, which for one point costs no more than a shortlist would."""
        means, old = self.criterion.pool.means, state.positions[slots]
        places = jnp.arange(len(means), dtype=jnp.int32)
        sums, spare = state.sums - self._columns(old)[0], state.spare + (places == old[0])
        gains = herding_gains(jnp.asarray(self.n - 1), means, sums) + (bonus(0, len(sums)) if bonus else 0)
        new = first_largest(allowed(gains, self._room(spare, old)[0]))[None]
        positions = lax.dynamic_update_slice_in_dim(state.positions, new, slots[0], 0)
        return Exchanged(positions, sums + self._columns(new)[0], spare - (places == new[0]))

    def _from_shortlist(self, state: Exchanged, old: Array, columns: Array, bonus: Bonus) -> Array:
        """Replacements for a block, in turn, from among its own points and the best for each of them alone."""
        pool, kinds = self.criterion.pool, self.demands and self.demands.kinds()
        gains = herding_gains(jnp.asarray(self.n - 1), pool.means[None], state.sums[None] - columns)
        best = best_of_parts(allowed(gains, self._room(state.spare, old)), REPLACEMENTS)
        positions = jnp.concatenate([old, best.ravel()])
        sites, means, _ = pool.at(positions)

        def bonuses(step: Array) -> Any:
            gumbel = bonus(step, len(positions)) if bonus else 0.0
            return gumbel if kinds is None else jnp.where(kinds[positions] == kinds[old[step]], gumbel, _BARRED)

        shortlist = HerdingShortlist(means, state.sums[positions], jnp.asarray(self.n))
        pairs, room = self.criterion.kernel.pairwise(sites, sites), self._room(state.spare, None)[0, positions]
        return greedy_steps(shortlist, pairs, positions, room, len(old), bonuses, swaps=True)

    def _columns(self, positions: Array) -> Array:
        return self.criterion.columns(take_rows(self.criterion.pool.sites, positions))

    def _room(self, spare: Array, leaving: Array | None) -> Array:
        """As `room_in` gives it, in a row for each point that may leave, or one row for all."""
        is_open = self.criterion.pool.eligible[None]
        if self.demands is not None and leaving is not None:
            kinds = self.demands.kinds()
            is_open &= kinds[None] == kinds[leaving][:, None]
        return jnp.where(is_open, jnp.maximum(spare, 0)[None], -1)
