"""Runs that may be on another mode, and the point whose value will tell."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.inference.mode import Mode

_EXAMINED = 3  # lone runs in a stage, which each take three passes of the model
_REACHES, _TRIES = (0.3, 0.1, 0.03), 96  # of a search for a saddle: as shares of the distance between its two runs


class Suspect(NamedTuple):
    """It is on another mode if the saddle between it and the nearest better run is in a valley."""

    run: int
    saddle: np.ndarray


def lone_runs(mode: Mode, points: np.ndarray, rows: np.ndarray, tried: frozenset[int]) -> list[tuple[int, int]]:
    """The first few of these rows that are far from all before them, each with the nearest of those."""
    if len(rows) < 2:
        return []
    whitened = points[rows] @ np.linalg.inv(mode.local_root).T
    gaps = np.where(np.tri(len(rows), k=-1), cdist(whitened, whitened, "sqeuclidean"), np.inf)[1:]
    # Two draws from one Gaussian are half as far apart, in squares.
    is_lone = (gaps.min(1) > 4 * (mode.dim + 1)) & ~np.isin(rows[1:], list(tried))
    return list(zip(rows[1:][is_lone].tolist(), rows[gaps.argmin(1)[is_lone]].tolist(), strict=True))[:_EXAMINED]


def saddle(mode: Mode, start: np.ndarray, end: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """The highest point that is as far from one run as from the other, and a low guess at its tempered log posterior.

    The midpoint would not do: a ridge that bends round it would pass for two modes.
    """
    root, prior = mode.local_root, mode.prior
    along, point = np.linalg.solve(root, end - start), (start + end) / 2
    for reach in _REACHES:
        steps = reach * rng.normal(size=(_TRIES, mode.dim)) * rng.random((_TRIES, 1)) * np.mean(along**2) ** 0.5
        steps -= np.outer(steps @ along, along / (along @ along))
        tries = prior.nearest(np.vstack([point, point + steps @ root.T]))
        heights = mode.heights(mode.look(tries), trusted=0, distrust=1) + prior.log_density(tries)
        point = tries[heights.argmax()]
    return point, heights.max()
