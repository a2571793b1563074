"""Two ways to pick a few rows that differ from each other: by distance, and by what a model would learn."""

from collections.abc import Callable

import numpy as np

_JITTER, _RELATIVE_JITTER = 1e-6, 1e-4  # on a variance, so that nothing is learnt from what rounding leaves


def spread_out(points: np.ndarray, radius: float, most: int) -> list[int]:
    """The first rows that are at least `radius` from each other."""
    rows: list[int] = []
    is_free = np.ones(len(points), bool)
    while is_free.any() and len(rows) < most:
        rows.append(int(is_free.argmax()))
        is_free &= ((points - points[rows[-1]]) ** 2).sum(1) > radius**2
    return rows


def greedy(
    covariance: np.ndarray,
    noise: np.ndarray | float,
    taken: int,
    count: int,
    merit: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> list[int]:
    """Rows that each have the best `merit(covariance, variances)`, given those before and the last `taken` rows."""
    free, noise = len(covariance) - taken, noise + _JITTER + _RELATIVE_JITTER * np.median(np.abs(covariance.diagonal()))
    chosen: list[int] = []
    for turn in range(taken + min(count, free)):
        variances, row = covariance.diagonal().clip(0) + noise, free + turn
        if turn >= taken:
            merits = merit(covariance, variances)[:free]
            merits[chosen] = -np.inf
            chosen.append(row := int(merits.argmax()))
        # Rounding can leave a covariance past what the variances allow, which the update would amplify.
        column = np.clip(covariance[row] / np.sqrt(variances[row]), -np.sqrt(variances), np.sqrt(variances))
        covariance = covariance - np.outer(column, column)
    return chosen
