"""Rows assigned to a summary's rows in the numbers that its weights ask for.

This is optimal transport with squared distances as costs. A summary's row of weight w offers about w·N seats to the N
rows, and a linear assignment fills them. Batches of rows and seats are solved one at a time, so the cost is linear.
"""

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from herdjax.compression.nearest import Centres, distances
from herdjax.compression.steering import apportion
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.tiles import tile_count

_BATCH = 512  # rows that are solved for together, exactly: a year's days, in a few milliseconds
_distances = in_float64(distances)


def rebalanced(centres: Centres, blocks: list[Any], labels: Any, nearest: np.ndarray, is_own: Any) -> np.ndarray:
    """Within each stratum, at the least sum of squared distances. The summary's own rows stay with themselves."""
    blocks = [np.asarray(block) for block in blocks]
    weights, own_labels, indices = (np.asarray(x) for x in (centres.weights, centres.labels, centres.indices))
    if (weights < 0).any():
        raise ValueError("balanced=True needs weights that are not negative: use weighting='simplex' or 'equal'.")
    found, free = nearest.copy(), np.ones(len(nearest), bool)
    free[indices[is_own]] = False
    for label in np.unique(own_labels):
        members, rows = np.flatnonzero(own_labels == label), np.flatnonzero((labels == label) & free)
        shares, taken = weights[members].astype(np.float64), is_own[members].astype(int)
        total = len(rows) + taken.sum()
        seats = np.repeat(members, apportion(total * shares / shares.sum(), taken, total) - taken)
        # Both are dealt out like cards, so that each batch is like the whole.
        rows, batches = rows[np.argsort(nearest[rows], kind="stable")], tile_count(len(rows), _BATCH)
        for batch in range(batches):
            some, offered = rows[batch::batches], seats[batch::batches]
            points = np.concatenate([block[np.resize(some, _BATCH)] for block in blocks], axis=1, dtype=np.float64)
            costs = np.asarray(_distances(centres, points))[: len(some)]
            found[some] = offered[linear_sum_assignment(costs[:, offered])[1]]
    return found
