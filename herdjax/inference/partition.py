"""The modes of the posterior side by side. Each has a cell of the prior, and a model of the runs in that cell."""

import functools
from typing import NamedTuple, Self

import numpy as np

from herdjax.inference.geometry import Cell
from herdjax.inference.mode import Mode, Seed
from herdjax.inference.model import NoiseSetting, bulk_depth
from herdjax.inference.priors import Prior
from herdjax.inference.runs import Runs

_SHALLOW = 1.5  # nats: a dip no deeper than this between two cells leaves them one mode
_BORDER = 1.3  # a draw is on a border if its squared distances from the two cells are within this ratio


class Partition(NamedTuple):
    """A point belongs to the cell that it is the fewest standard deviations from."""

    prior: Prior
    cells: list[Cell]

    @classmethod
    def of(cls, seeds: list[Seed], prior: Prior) -> Self:
        """Each cell is widened by the average of all, or a mode that its border cuts short would shrink without end."""
        covariances = np.array([seed.cell.root @ seed.cell.root.T for seed in seeds])
        roots = np.linalg.cholesky(covariances + covariances.mean(0))
        return cls(prior, [Cell(seed.cell.centre, root) for seed, root in zip(seeds, roots, strict=True)])

    def distances(self, points: np.ndarray) -> np.ndarray:
        return np.array([cell.distances(points, self.prior) for cell in self.cells])

    def owners(self, points: np.ndarray) -> np.ndarray:
        return self.distances(points).argmin(0)

    def is_inside(self, index: int, points: np.ndarray) -> np.ndarray:
        return self.owners(points) == index

    def is_shoulder(self, index: int, modes: list[Mode]) -> bool:
        """Whether this mode's highest part reaches the cell of a higher mode, so that no valley parts the two."""
        mode = modes[index]
        heights = mode.top + mode.heights(mode.prediction) + self.prior.log_density(mode.draws)
        distances = self.distances(mode.draws[(heights > mode.peak - _SHALLOW) & (mode.weights > 0)])
        return bool((distances[[other.peak > mode.peak for other in modes]] < _BORDER * distances[index]).any())


def fit_modes(
    seeds: list[Seed], prior: Prior, runs: Runs, rows: np.ndarray, noise: NoiseSetting, rng: np.random.Generator
) -> tuple[Partition, list[Mode]]:
    """From these rows of the runs: a mode for each seed, less any that is part of another or is negligible."""
    distinct: list[Seed] = []
    for seed in seeds:
        if not any(other.cell.holds(seed.cell.centre, prior) for other in distinct):
            distinct.append(seed)
    # A cell with no runs to fit would only take mass from its neighbours.
    owners = Partition.of(distinct, prior).owners(runs.points[rows[runs.values[rows] > -np.inf]])
    partition = Partition.of(seeds := [distinct[index] for index in np.unique(owners)], prior)
    owners = partition.owners(runs.points[rows])
    modes = [
        Mode(seed, prior, runs, rows[owners == index], noise, functools.partial(partition.is_inside, index), rng)
        for index, seed in enumerate(seeds)
    ]
    sizes = np.array([(mode.log_mass, mode.peak) for mode in modes])
    matters = (sizes.max(0) - sizes).min(1) < bulk_depth(prior.dim)
    kept = [modes[index].seed for index in np.flatnonzero(matters).tolist() if not partition.is_shoulder(index, modes)]
    if len(kept) < len(modes):
        return fit_modes(kept, prior, runs, rows, noise, rng)
    return partition, modes
