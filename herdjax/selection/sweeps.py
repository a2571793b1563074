"""Swap sweeps: drop each point in turn, and let the greedy loop choose its replacement."""

from typing import Any

from jax import Array, lax

from herdjax.selection.criteria import Criterion
from herdjax.selection.greedy import Finder, fill


def sweep(criterion: Criterion, find: Finder, state: Any, sweeps: int) -> Any:
    """The state after this many passes over its slots, all of which are held."""
    n = len(state.picks.held)

    def swap(step: Array, state: Any) -> Any:
        return fill(criterion, find, criterion.drop(state, step % n))

    return lax.fori_loop(0, sweeps * n, swap, state)
