"""Swap sweeps: drop each point in turn, and let the greedy loop choose its replacement."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from herdjax.numerics.progress import report_progress
from herdjax.numerics.transforms import choose
from herdjax.selection.criteria import Criterion
from herdjax.selection.greedy import Finder, fill
from herdjax.selection.search import pool_finder

NOISE_OFFSETS = 4093
# The share of swaps that should change a point, at the start and at the end of the annealing.
_HOT, _COLD = 0.6, 0.1
_QUENCHES = 2  # last sweeps, which run at temperature zero


def sweep(criterion: Criterion, find: Finder, state: Any, sweeps: int) -> Any:
    """The state after this many passes over its slots, all of which are held."""
    n = len(state.picks.held)

    def swap(step: Array, state: Any) -> Any:
        return fill(criterion, find, criterion.drop(state, step % n))

    return lax.fori_loop(0, sweeps * n, swap, criterion.droppable(state))


def anneal(
    criterion: Criterion,
    state: Any,
    sweeps: int,
    limit: int | Array,
    noise: Array,
    outcome: Callable[[Any], Any],
    progress: bool = False,
) -> Any:
    """`outcome` of the best state that any sweep ends on, when replacements are drawn from the Boltzmann distribution.

    Adding Gumbel `noise` to the gains makes their argmax such a draw; it has `NOISE_OFFSETS` more values than the pool,
    and each swap reads it from another offset. The temperature steers the share of swaps that change a point, so it
    needs neither the MMD nor the kernel's scale. No candidate is held more than `limit` times.
    """
    n, pool_size = len(state.picks.held), len(criterion.pool.means)
    warm_steps = (sweeps - _QUENCHES) * n
    rate = 4 / max(warm_steps, 16) ** 0.5

    def swap(step: Array, loop: tuple[Any, Array]) -> tuple[Any, Array]:
        state, temperature = loop
        slot = step % n
        gumbels = lax.dynamic_slice_in_dim(noise, (step * 2654435761 >> 7) % NOISE_OFFSETS, pool_size)
        find = pool_finder(criterion, True, limit, jnp.where(step < warm_steps, temperature, 0) * gumbels)
        before = state.picks.chosen.position[slot]
        state = fill(criterion, find, criterion.drop(state, slot))
        changed = state.picks.chosen.position[slot] != before
        wanted = _HOT + (_COLD - _HOT) * jnp.minimum(step / max(warm_steps, 1), 1)
        return state, jnp.minimum(temperature * jnp.exp(rate * (wanted - changed)), criterion.scale)

    def judged(state: Any) -> tuple[Array, Any]:
        return state.picks.history[0, -1], outcome(state)

    def one_sweep(done: Array, loop: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
        *moving, best = loop
        state, temperature = lax.fori_loop(done * n, (done + 1) * n, swap, tuple(moving))
        if progress:
            report_progress("sweeps", done + 1, sweeps)
        return state, temperature, choose(judged(state)[0] < best[0], judged(state), best)

    gains = jnp.where(criterion.pool.eligible, criterion.pool_gains(state), -jnp.inf)
    first_gap = gains.max() - jnp.where(gains < gains.max(), gains, -jnp.inf).max()
    return lax.fori_loop(0, sweeps, one_sweep, (state, jnp.minimum(first_gap, criterion.scale), judged(state)))[2][1]
