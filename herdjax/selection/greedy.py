"""The one greedy loop. The criterion says what a point gains, and the finder solves each step's argmax."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from herdjax.gp.weights import Weighting
from herdjax.kernels import Kernel
from herdjax.numerics.progress import report_progress
from herdjax.selection.criterion import Candidates, Choice, Criterion
from herdjax.selection.herding import Herding
from herdjax.selection.variance import VarianceReduction

Finder = Callable[[Any], Choice]  # from a criterion's state to the next point

_SMALLEST_STAGE = 300


def criterion_for(kernel: Kernel, pool: Candidates, weighting: Weighting, noise: Array | float, n: int) -> Criterion:
    return Herding(kernel, pool) if weighting == "equal" else VarianceReduction(kernel, pool, weighting, noise, n)


def select(
    criterion: Criterion,
    find: Finder,
    n: int,
    start: Choice | None = None,
    *,
    staged: bool = True,
    progress: bool = False,
) -> Any:
    """The criterion's state once it holds n points, the first of them `start`."""
    capacities = stage_capacities(n, 0 if start is None else len(start.mean)) if staged else [n]
    state = criterion.init(capacities[0])
    if start is not None:
        state = load(criterion, state, start, keep=True)
    for capacity in capacities:
        state = fill(criterion, find, _enlarged(state, criterion.init(capacity)), n if progress else None)
    return state


def load(criterion: Criterion, state: Any, points: Choice, *, keep: bool) -> Any:
    """Add the given points in order."""
    return lax.scan(lambda state, choice: (criterion.add(state, choice, keep=keep), None), state, points)[0]


def fill(criterion: Criterion, find: Finder, state: Any, progress_total: int | None = None) -> Any:
    """Add the best point until every slot is held."""

    def step(state: Any) -> Any:
        state = criterion.add(state, find(state))
        if progress_total is not None:
            report_progress("points", state.picks.count, progress_total)
        return state

    return lax.while_loop(lambda state: state.picks.count < len(state.picks.held), step, state)


def stage_capacities(n: int, given: int) -> list[int]:
    """Buffer sizes to pass through. A step costs as much as a full buffer, but each size is compiled anew."""
    return [size for size in (n // 3, 2 * n // 3) if size >= max(_SMALLEST_STAGE, given)] + [n]


def _enlarged(state: Any, empty: Any) -> Any:
    return jax.tree.map(
        lambda old, new: lax.dynamic_update_slice(new, old, (0,) * new.ndim) if old.shape != new.shape else old,
        state,
        empty,
    )
