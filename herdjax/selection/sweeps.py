"""Swap sweeps: drop the points a block at a time, and let the greedy loop choose their replacements.

This is simulated annealing. At temperature T a candidate replaces a point with probability ∝ exp(gain / T), where the
gain is the fall in MMD². T falls from sweep to sweep, and the last sweeps are greedy.

Source: Kirkpatrick, Gelatt and Vecchi, "Optimization by simulated annealing" (1983).
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from herdjax.gp.weights import Weighting
from herdjax.kernels import Kernel
from herdjax.numerics.padding import padded_size
from herdjax.numerics.progress import report_progress
from herdjax.numerics.transforms import tree_where
from herdjax.selection.criterion import Candidates, Criterion, Size
from herdjax.selection.demands import Demands, limits_under, select_meeting
from herdjax.selection.greedy import criterion_for, repeat, select
from herdjax.selection.herding import Herding
from herdjax.selection.schedule import PICKED, Stage, schedule
from herdjax.selection.search import pool_finder
from herdjax.selection.swaps import Exchanges, Refills

NOISE_OFFSETS = 4093  # a prime, so that the hash of a step's number reaches every offset
_HASH = 2654435761  # Knuth's multiplier: 2³² over the golden ratio
# The share of swaps that should change a point, at the start and at the end of the annealing.
_HOT, _COLD = 0.7, 0.02
_TEMPERATURE_STEP = 4.0  # how far a swap moves the log temperature, times the root of the number of swaps
# With over this many swaps to cool in, start so hot that points cross between clusters: local swaps cannot mend the
# greedy shares. Past the second figure, times `_best_margin`, the draws are uniform already.
_LONG_ANNEALING, _HOTTEST = 400, 1e4
_GREEDY_SWEEPS = 2  # last sweeps, which run at temperature zero
_LARGEST_ONE_BY_ONE = 256  # rows: up to here the exact order costs less than preparing the table


def pool_stages(capacity: int, weighting: Weighting) -> list[Stage]:
    block = 1 if padded_size(capacity) <= _LARGEST_ONE_BY_ONE else None
    return schedule(capacity, block, PICKED, weighting, exact_lead=False)


def choose_from_pool(
    kernel: Kernel,
    pool: Candidates,
    weighting: Weighting,
    n: Size,
    capacity: int,
    limit: int | Array,
    sweeps: int,
    noise: Array,
    progress: bool,
    demands: Demands | None = None,
) -> tuple[Array, Array]:
    """Positions in the pool and weights for `capacity` slots, the first n filled: the greedy loop, then `anneal`."""
    criterion = criterion_for(kernel, pool, weighting, 0.0, padded_size(capacity))
    stages = pool_stages(capacity, weighting)
    # A loop that may lose points is the same for the first filling as for a swap, so it need be compiled only once.
    fills = criterion.may_shrink and len(stages) == 1 and sweeps > 0 and not progress
    if fills:
        state = criterion.init(capacity)
    elif demands is None or stages[-1].block == 1:
        finder = functools.partial(pool_finder, criterion, limit=limits_under(demands, criterion, n, limit))
        state = select(criterion, finder, n, stages, None, progress)
    else:
        state = select_meeting(criterion, demands, limit, n, stages[-1], progress)
    if not sweeps:
        return state.picks.chosen.positions, criterion.weights(state)
    # Optimal weights drop a whole block at once, and could refill it without what is demanded.
    last = stages[-1] if demands is None or weighting == "equal" else Stage(capacity, 1, 1)
    return anneal(criterion, state, n, last, sweeps, limit, noise, demands, fills=fills, progress=progress)


def anneal(
    criterion: Criterion,
    state: Any,
    n: Size,
    stage: Stage,
    sweeps: int,
    limit: int | Array,
    noise: Any = None,
    demands: Demands | None = None,
    *,
    fills: bool = False,
    progress: bool = False,
) -> tuple[Array, Array]:
    """Sweep over the first n slots, with replacements drawn from a cooling Boltzmann distribution.

    Returns the pool positions and weights of the best state that a sweep ended on. No candidate is held more than
    `limit` times. Adding Gumbel `noise` to the gains makes their argmax a Boltzmann draw; it has `NOISE_OFFSETS` more
    values than the pool, and each swap reads it from another offset. The temperature steers the share of swaps that
    change a point, so it needs neither the MMD nor the kernel's scale. With `fills`, the slots are filled first.
    """
    capacity, block = stage.capacity, stage.block
    kind: Any = Exchanges if isinstance(criterion, Herding) else Refills
    swaps = kind(criterion, n, stage, limit, demands)
    is_warm = noise is not None and sweeps > _GREEDY_SWEEPS
    warm_steps = is_warm * (sweeps - _GREEDY_SWEEPS) * jnp.asarray(n, float)
    start_factor = jnp.minimum(1 + (warm_steps / _LONG_ANNEALING) ** 2, _HOTTEST)
    work = 2 * sweeps * criterion.cost(capacity, capacity)

    def one_sweep(done: Array, loop: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
        def swap(turn: Array, loop: tuple[Any, Array]) -> tuple[Any, Array]:
            state, temperature = loop
            step, slots = done * n + turn * block, jnp.minimum(turn * block + jnp.arange(block, dtype=jnp.int32), n - 1)
            size: Any = block if block == 1 else jnp.minimum(block, n - turn * block)

            def bonus(later: Array | int, length: int) -> Array:
                offset = ((step + later).astype(jnp.int64) * _HASH >> 7) % NOISE_OFFSETS
                return jnp.where(step < warm_steps, temperature, 0) * lax.dynamic_slice_in_dim(noise, offset, length)

            before = swaps.positions(state)[slots]
            dropped = jnp.where(done < 0, 0, size).astype(jnp.int32) if fills else size
            state = swaps.swap(state, slots, dropped, bonus if is_warm else None)
            if not is_warm:
                return state, temperature
            changed = ((swaps.positions(state)[slots] != before) & (jnp.arange(block) < size)).sum()
            if demands is not None:  # a pinned point never changes, however hot it gets
                size = (~demands.pinned[before] & (jnp.arange(block) < size)).sum()
            wanted = size * (_HOT + (_COLD - _HOT) * jnp.minimum(step / warm_steps, 1))
            adjusted = temperature * jnp.exp(
                _TEMPERATURE_STEP / jnp.maximum(warm_steps, 16) ** 0.5 * (wanted - changed)
            )
            return state, jnp.minimum(adjusted, criterion.scale)

        state, temperature, best = loop
        if is_warm:
            temperature = jnp.where(done == 0, start_factor * _best_margin(criterion, swaps.gains(state)), temperature)
        turns, most = -(-n // block), -(-capacity // block)
        turns = jnp.where(done < 0, 1, turns) if fills else turns
        state, temperature = repeat(swap, (state, temperature), turns, sweeps * most, work)
        if progress:
            report_progress("sweeps", done + 1, sweeps)
        found = swaps.outcome(state)
        return state, temperature, tree_where((done < 0) | (found.excess < best.excess), found, best)

    state = swaps.start(state)
    best = lax.fori_loop(-int(fills), sweeps, one_sweep, (state, jnp.zeros(()), swaps.outcome(state)))[2]
    return best.positions, best.weights


def _best_margin(criterion: Criterion, gains: Array) -> Array:
    """How much more the best candidate gains than the next: the order of a useful temperature."""
    gains = jnp.where(criterion.pool.eligible, gains, -jnp.inf)
    return jnp.minimum(gains.max() - jnp.where(gains < gains.max(), gains, -jnp.inf).max(), criterion.scale)
