"""Candidates that must be chosen, and groups that must each get so many points."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from herdjax.gp.active_set import LEAST_PULL
from herdjax.numerics.interrupt import polled_while
from herdjax.numerics.progress import report_progress
from herdjax.selection.criterion import Criterion, Size
from herdjax.selection.schedule import Stage
from herdjax.selection.search import pool_finder
from herdjax.selection.shortlist import Limit


class Demands(NamedTuple):
    groups: Array  # of each candidate
    pinned: Array  # the candidates that must be chosen
    least: Array  # for each group, its pinned candidates included

    def _unmet(self, state: Any) -> tuple[Array, Array]:
        """The pinned candidates that are not held, and how many more points each group needs after those."""
        uses = state.picks.uses
        missing = self.pinned & (uses == 0)
        counts = jax.ops.segment_sum(uses + missing, self.groups, len(self.least))
        return missing, jnp.maximum(self.least - counts, 0)

    def slack(self, state: Any, n: Size) -> Array:
        """How many of the empty slots any candidate may take."""
        missing, lacking = self._unmet(state)
        return (n - state.picks.count - missing.sum() - lacking.sum()).astype(jnp.int32)

    def urgent(self, criterion: Criterion, state: Any, n: Size) -> Array:
        """The candidates of which the next point must be one, if there are any.

        They come first, so that the others are chosen knowing them. One that would get no weight waits until it would,
        or until only the slots that are set aside are left.
        """
        missing, lacking = self._unmet(state)
        needed = (lacking[self.groups] > 0) & criterion.pool.eligible & ~self.pinned
        if not criterion.may_shrink:
            return jnp.where(missing.any(), missing, (lacking[self.groups] > 0) & criterion.pool.eligible)
        gains = criterion.pool_gains(state) > LEAST_PULL**2 * criterion.diagonal
        is_due = (self.slack(state, n) <= 0) | (state.picks.count == 0)
        return (missing | needed) & (gains | is_due)

    def limits(self, criterion: Criterion, state: Any, n: Size, limit: int | Array) -> Array:
        """How many times each candidate may be held once the next point is in."""
        urgent = self.urgent(criterion, state, n)
        return jnp.where(urgent | ~urgent.any(), limit, 0)

    def kinds(self) -> Array:
        """If the groups' points add up to n, a swap between candidates of one kind leaves the demands met."""
        return jnp.where(self.pinned, -1 - jnp.arange(len(self.pinned)), self.groups)


def limits_under(demands: Demands | None, criterion: Criterion, n: Size, limit: int | Array) -> Limit:
    return limit if demands is None else lambda state: demands.limits(criterion, state, n, limit)


def select_meeting(
    criterion: Criterion, demands: Demands, limit: int | Array, n: Size, stage: Stage, progress: bool
) -> Any:
    """The criterion's state with n points. Those that are demanded go in one by one, and the rest in blocks."""
    work = criterion.cost(stage.capacity, stage.capacity)

    def add_while(wanted: Any, find: Any, state: Any, block: int) -> Any:
        def add(_: Array, state: Any) -> Any:
            size = 1 if block == 1 else wanted(state)
            state = criterion.add(state, find(state, size), size)
            if progress:
                report_progress("points", state.picks.count, n)
            return state

        return polled_while(lambda _, state: wanted(state) > 0, add, state, work, stage.capacity // block + 1)

    def is_urgent(state: Any) -> Array:
        return demands.urgent(criterion, state, n).any() & (state.picks.count < n)

    def spare(state: Any) -> Array:
        return jnp.minimum(stage.size_at(state.picks.count), demands.slack(state, n)).astype(jnp.int32)

    criterion.prepare(stage.block)
    one = pool_finder(criterion, 1, limits_under(demands, criterion, n, limit))
    several = pool_finder(criterion, stage.block, limit)

    def both(_: Array, state: Any) -> Any:
        return add_while(spare, several, add_while(is_urgent, one, state, 1), stage.block)

    return polled_while(lambda _, state: state.picks.count < n, both, criterion.init(stage.capacity), work, 2)
