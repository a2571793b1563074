"""Rows dealt to a summary's rows in the numbers that its weights ask for."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import linear_sum_assignment

from herdjax.compression.steering import apportion
from herdjax.numerics.tiles import tile_count

_BATCH = 512  # rows that are solved for together, exactly: a year's days, in a few milliseconds


def balanced_assignment(
    distances: Callable[[np.ndarray], np.ndarray],
    rows: np.ndarray,
    nearest: np.ndarray,
    members: np.ndarray,
    weights: np.ndarray,
    has_one: np.ndarray,
) -> np.ndarray:
    """One of the members for each of the rows. Those that have one row already get one fewer."""
    if not len(rows):
        return nearest
    total, least = len(rows) + has_one.sum(), has_one.astype(float)
    seats = np.repeat(members, apportion(total * weights / weights.sum(), least, total) - has_one)
    # Both are dealt out like cards, so that each batch is like the whole.
    order, batches, found = np.argsort(nearest, kind="stable"), tile_count(len(rows), _BATCH), nearest.copy()
    for batch in range(batches):
        some, offered = order[batch::batches], seats[batch::batches]
        costs = distances(np.resize(rows[some], _BATCH))[: len(some)]
        found[some] = offered[linear_sum_assignment(costs[:, offered])[1]]
    return found
