"""The one greedy loop, which herding, SBQ and `compress` share.

It fills a buffer of fixed size a block of points at a time. The *criterion* says how far each point would lower MMD²,
and the *finder* searches for the block that gains the most.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.gp.weights import Weighting
from herdjax.kernels import Kernel
from herdjax.numerics.interrupt import polled_while
from herdjax.numerics.progress import report_progress
from herdjax.numerics.tiles import split_rows, tile_count
from herdjax.selection.criterion import Block, Candidates, Criterion, Size
from herdjax.selection.herding import Herding
from herdjax.selection.schedule import Stage
from herdjax.selection.simplex import SimplexReduction
from herdjax.selection.variance import VarianceReduction

Finder = Callable[[Any, Size], Block]  # from a criterion's state, and how many are wanted, to the next block of points


def criterion_for(kernel: Kernel, pool: Candidates, weighting: Weighting, noise: Array | float, n: int) -> Criterion:
    if weighting == "equal":
        return Herding(kernel, pool, n)
    return (SimplexReduction if weighting == "simplex" else VarianceReduction)(kernel, pool, weighting, noise, n)


def select(
    criterion: Criterion,
    finder: Callable[[int], Finder],
    n: Size,
    stages: list[Stage],
    start: Block | None = None,
    progress: bool = False,
    count: Size = 0,
) -> Any:
    """The criterion's state once it holds n points, the first `count` from `start`. `finder` takes a block's length."""
    state = criterion.init(stages[0].capacity)
    if start is not None:
        state = load(criterion, state, start, stages[0].block, keep=True, count=count)
    for stage in stages:
        state = _enlarged(state, criterion.init(stage.capacity))
        criterion.prepare(stage.block)
        find = finder(stage.block)
        state = fill(criterion, find, state, n, stage, count, progress=progress, is_last=stage is stages[-1])
        count = stage.capacity
    return state


def load(criterion: Criterion, state: Any, points: Block, block: int, *, keep: bool, count: Size | None = None) -> Any:
    """Add the given points in order, or the first `count` of them."""
    most, blocks = len(points.means), tile_count(len(points.means), block)
    count = most if count is None else count
    tiles = Block(*(split_rows(part, blocks) for part in points))
    width = tiles.means.shape[1]
    is_whole = width == 1 or (isinstance(count, int) and count % width == 0)

    def add(turn: Array, state: Any) -> Any:
        size = width if is_whole else jnp.clip(count - turn * width, 0, width)
        return criterion.add(state, Block(*(part[turn] for part in tiles)), size, keep=keep)

    return repeat(add, state, -(-count // width), blocks, criterion.cost(most, len(state.picks.held)))


def fill(
    criterion: Criterion,
    find: Finder,
    state: Any,
    n: Size,
    stage: Stage,
    count: Size = 0,
    *,
    progress: bool = False,
    is_last: bool = True,
) -> Any:
    """Add blocks until the state, which holds `count` points unless any were dropped, has n or has no room."""
    least = count if isinstance(count, int) else 0
    goal, counts = jnp.minimum(n, stage.capacity), stage.counts(least)
    work = criterion.cost(stage.capacity - least, stage.capacity)

    def add(turn: Array, state: Any) -> Any:
        held = state.picks.count
        size = 1 if stage.block == 1 else jnp.minimum(stage.size_at(held), goal - held).astype(jnp.int32)
        state = criterion.add(state, find(state, size), size)
        if progress:
            report_progress("points", state.picks.count, n)
        return state

    if isinstance(count, int) and not criterion.may_shrink:
        return repeat(add, state, (counts < n).sum(dtype=np.int32), len(counts), work)
    # Topping up a buffer takes many short blocks, which only the last one is worth.
    enough = goal if is_last or not criterion.may_shrink else jnp.minimum(n, stage.capacity - stage.block // 2)
    return polled_while(lambda _, state: state.picks.count < enough, add, state, work, len(counts))


def repeat(step: Callable[[Array, Any], Any], state: Any, turns: Any, most: int, work: float) -> Any:
    """`lax.fori_loop` that Ctrl-C can end. `work` is its cost at `most` turns. A static length stays known to XLA."""
    return polled_while(lambda turn, _: turn < turns, step, state, work, most)


def _enlarged(state: Any, empty: Any) -> Any:
    return jax.tree.map(
        lambda old, new: lax.dynamic_update_slice(new, old, (0,) * new.ndim) if old.shape != new.shape else old,
        state,
        empty,
    )
