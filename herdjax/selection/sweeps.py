"""Swap sweeps: drop each point in turn, and let the greedy loop choose its replacement."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from herdjax.numerics.progress import report_progress
from herdjax.numerics.transforms import tree_where
from herdjax.selection.criterion import Criterion
from herdjax.selection.greedy import Finder, fill
from herdjax.selection.search import pool_finder

NOISE_OFFSETS = 4093
# The share of swaps that should change a point, at the start and at the end of the annealing.
_HOT, _COLD = 0.7, 0.02
_STEERING = 4.0  # how far a swap moves the log temperature, times the root of the number of swaps
_QUENCHES = 2  # last sweeps, which run at temperature zero


def sweep(criterion: Criterion, find: Finder, state: Any, sweeps: int) -> Any:
    """The state after this many passes over its slots, all of which are held."""
    n = len(state.picks.held)

    def swap(step: Array, state: Any) -> Any:
        return fill(criterion, find, criterion.drop(state, step % n))

    return lax.fori_loop(0, sweeps * n, swap, criterion.droppable(state))


def anneal(
    criterion: Criterion, state: Any, sweeps: int, limit: int | Array, noise: Array, progress: bool = False
) -> tuple[Array, Array]:
    """Fill the state's free slots, then sweep with replacements drawn from a cooling Boltzmann distribution.

    Returns the pool positions and weights of the best state that a sweep ended on. No candidate is held more than
    `limit` times. Adding Gumbel `noise` to the gains makes their argmax a Boltzmann draw; it has `NOISE_OFFSETS` more
    values than the pool, and each swap reads it from another offset. The temperature steers the share of swaps that
    change a point, so it needs neither the MMD nor the kernel's scale.
    """
    n, pool_size = len(state.picks.held), len(criterion.pool.means)
    warm_steps = max(sweeps - _QUENCHES, 0) * n
    # With time to cool, start so hot that points cross between clusters: local swaps cannot mend the greedy shares.
    melt = min(1 + (warm_steps / 400) ** 2, 1e4)

    # Step −1 drops nothing and does the first filling, so that the greedy loop is compiled once.
    def swap(step: Array, loop: tuple[Any, Array]) -> tuple[Any, Array]:
        state, temperature = loop
        slot = step % n
        before, bonus = state.picks.chosen.position[slot], jnp.zeros(())
        if warm_steps:
            gumbels = lax.dynamic_slice_in_dim(noise, (step * 2654435761 >> 7) % NOISE_OFFSETS, pool_size)
            bonus = jnp.where(step < warm_steps, temperature, 0) * gumbels
        if sweeps:  # a loop of one turn at most, since `cond` would copy the buffers
            state = lax.while_loop(lambda s: s.picks.count == n + (step < 0), lambda s: criterion.drop(s, slot), state)
        state = fill(criterion, pool_finder(criterion, True, limit, bonus), state)
        changed = state.picks.chosen.position[slot] != before
        wanted = _HOT + (_COLD - _HOT) * jnp.minimum(step / max(warm_steps, 1), 1)
        steered = temperature * jnp.exp(_STEERING / max(warm_steps, 16) ** 0.5 * (wanted - changed))
        return state, jnp.minimum(steered, criterion.scale)

    def judged(state: Any) -> tuple[Array, Array, Array]:
        return state.picks.history[0, -1], state.picks.chosen.position, criterion.weights(state)

    def one_sweep(done: Array, loop: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
        state, temperature, best = loop
        state, temperature = lax.fori_loop(jnp.maximum(done * n, -1), (done + 1) * n, swap, (state, temperature))
        if warm_steps:
            temperature = jnp.where(done < 0, melt * _lead(criterion, state), temperature)
        if progress and sweeps:
            report_progress("sweeps", done + 1, sweeps)
        return state, temperature, tree_where((done < 0) | (judged(state)[0] < best[0]), judged(state), best)

    state = criterion.droppable(state) if sweeps else state
    return lax.fori_loop(-1, sweeps, one_sweep, (state, jnp.zeros(()), judged(state)))[2][1:]


def _lead(criterion: Criterion, state: Any) -> Array:
    """How much more the best candidate gains than the next: the order of a useful temperature."""
    gains = jnp.where(criterion.pool.eligible, criterion.pool_gains(state), -jnp.inf)
    return jnp.minimum(gains.max() - jnp.where(gains < gains.max(), gains, -jnp.inf).max(), criterion.scale)
