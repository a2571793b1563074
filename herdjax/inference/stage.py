"""All the modes, given the first n runs. Each stage follows from the one before and the runs, and from nothing else."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.inference.geometry import Cell, Runs
from herdjax.inference.mode import Mode, Seed
from herdjax.inference.model import NoiseSetting, bulk_depth
from herdjax.inference.priors import Prior
from herdjax.inference.sampling import log_sum

_MOST_MODES = 6  # a few hundred runs cannot fit more
_GROWTH = 0.1  # of the runs, in a stage
_CHECKING_SIZE = 3  # runs in a stage, while a model promises far more than has been seen
RECENT = 0.2  # the share of the runs in which a settled estimate has not moved
_RISE = 1.0  # nats by which one value is clearly above another
_LEVEL = 0.01  # nats above the lowest value
_DEEPEST_SUSPECT = 3  # times `bulk_depth`
_VALLEY = 2.0  # nats below the lower of its two sides
_CLOUD_SIZE = 512  # points that stand for a new mode until it has draws
_FLOOR_DEPTH, _ABYSS = 100.0, 1e25  # nats below the best value


def first_size(dim: int) -> int:
    return 3 * dim + 4


def _without_stand_ins(values: np.ndarray) -> np.ndarray:
    """With -inf for a number that stands for it, such as -1e10: a floor that recurs, or one absurdly low."""
    lowest, top = values.min(where=values > -np.inf, initial=np.inf), values.max()
    is_floor = (values == lowest) & ((values == lowest).sum() > 1) & (lowest < top - _FLOOR_DEPTH)
    return np.where(is_floor | (values < top - _ABYSS), -np.inf, values)


def _cells(seeds: list[Seed]) -> list[Cell]:
    """Each widened by the average of all. Otherwise a mode that its border cuts short would shrink without end."""
    covariances = np.array([root @ root.T for root in np.linalg.inv([seed.cell.whiten for seed in seeds])])
    whitens = np.linalg.inv(np.linalg.cholesky(covariances + covariances.mean(0)))
    return [Cell(seed.cell.centre, whiten) for seed, whiten in zip(seeds, whitens, strict=True)]


class Suspect(NamedTuple):
    """A run that may be on another mode. It is, if the point half way to the nearest better run is in a valley."""

    run: int
    midpoint: np.ndarray


class Stage:
    def __init__(self, earlier: "Stage | None", prior: Prior, runs: Runs, noise: NoiseSetting, seed: int) -> None:
        runs = runs._replace(values=_without_stand_ins(runs.values))
        self.earlier, self.prior, self.runs, self.count = earlier, prior, runs, len(runs.values)
        self.modes: list[Mode] = []
        self.suspects: list[Suspect] = []  # those whose midpoint has no run yet
        self.tried: frozenset[int] = earlier.tried if earlier else frozenset()
        if not (is_alive := runs.values > -np.inf).any():
            return
        rng = np.random.default_rng([seed, self.count])
        seeds = self._inherited(earlier, rng) if earlier and earlier.modes else [self._first_seed(seed)]
        # A cell with no runs to fit would only take mass from its neighbours.
        self.cells = _cells(seeds)
        seeds = [seeds[index] for index in np.unique(self.owners(runs.points[is_alive]))]
        self.cells = _cells(seeds)
        owners, before = self.owners(runs.points), {id(mode.seed): mode for mode in earlier.modes} if earlier else {}
        for index, each in enumerate(seeds):
            own, mode = runs.where(owners == index), before.get(id(each))
            if mode is None or not np.array_equal(own.points, mode.runs.points):
                mode = Mode(each, prior, own, noise, lambda x, index=index: self.owners(x) == index, rng)  # type: ignore[misc]
            self.modes.append(mode)
        if not self.suspects and len(self.modes) < _MOST_MODES:
            self._suspect(owners)

    @property
    def next_count(self) -> int:
        """The number of runs at which the next stage is fitted."""
        size = max(self.prior.dim // 2 + 2, int(_GROWTH * self.count))
        if any(mode.seed.is_climbing for mode in self.modes) or self.has_rising_rival:
            size = max(_CHECKING_SIZE, size // 4)
        return self.count + size

    @property
    def log_mass(self) -> float:
        return log_sum(np.array([mode.log_mass for mode in self.modes]))

    @property
    def is_level(self) -> bool:
        """Whether most values lie on one floor, as a background or outliers give, and too few above to show a peak."""
        values, dim = self.runs.values, self.prior.dim
        is_floor = values.min() > -np.inf and (values < values.min() + _LEVEL).mean() > 0.5
        is_vague = (values > values.min() + _RISE).sum() < first_size(dim)
        return bool(is_floor and is_vague) and not self.prior.is_covered_by(self.runs.points)

    @property
    def has_rising_rival(self) -> bool:
        """Whether recent runs have raised a lesser mode's best. Its model takes the end of a slope for a peak."""
        if len(self.modes) < 2:
            return False
        owners, depths = self.owners(self.runs.points), self.runs.depths()
        is_old, bulk = np.arange(self.count) < (1 - RECENT) * self.count, bulk_depth(self.prior.dim)
        for index, mode in enumerate(self.modes):
            now, before = (depths[(owners == index) & rows].min(initial=np.inf) for rows in (True, is_old))
            if 0 < now < min(before - _RISE - 3 * mode.noise, bulk):
                return True
        return False

    def owners(self, points: np.ndarray) -> np.ndarray:
        return np.argmin([cell.distances(points) for cell in self.cells], axis=0)

    def _first_seed(self, seed: int) -> Seed:
        """The prior, with the likelihood tempered until the runs differ about as much as draws from a Gaussian do."""
        dim, values = self.prior.dim, self.runs.values[self.runs.values > -np.inf]
        cloud = self.prior.sequence(_CLOUD_SIZE, seed), np.full(_CLOUD_SIZE, 1 / _CLOUD_SIZE)
        return Seed(Cell(np.zeros(dim), np.eye(dim)), dim / max(float(np.median(values.max() - values)), dim), cloud)

    def _inherited(self, earlier: "Stage", rng: np.random.Generator) -> list[Seed]:
        """The earlier modes, less any that has climbed into a better one, and with any that a valley has shown."""
        dim, runs = self.prior.dim, self.runs
        kept: list[Mode] = []
        for mode in sorted(earlier.modes, key=lambda mode: -(mode.runs.values + mode.runs.log_prior).max()):
            # Nearly all of a Gaussian's mass is within this squared distance of its centre.
            if all(other.seed.cell.distances(mode.seed.cell.centre) > 2 * dim + 8 for other in kept):
                kept.append(mode)
        seeds, depths = [mode.seed for mode in kept], runs.depths()
        for suspect in earlier.suspects:
            point = runs.points[suspect.run]
            gaps = ((runs.points - suspect.midpoint) ** 2).sum(1)
            place = int(np.argmin([mode.seed.cell.distances(point) for mode in kept]))
            parent, depth = kept[place], depths[gaps.argmin()]
            if gaps.min() > 1e-3 * ((point - suspect.midpoint) ** 2).sum():
                if self.count < 1.5 * suspect.run + first_size(dim) + _CHECKING_SIZE:  # or its run has failed
                    self.suspects.append(suspect)
            elif depth > depths[suspect.run] + _VALLEY + 3 * parent.noise:
                # The parent may have spread over both, so each starts from its local width.
                whiten, beta = np.linalg.inv(parent.local_root), dim / (depths[suspect.run] + 2 * dim)
                seeds[place] = seeds[place]._replace(cell=Cell(parent.seed.cell.centre, whiten))
                axes, widths, _ = np.linalg.svd(parent.local_root)
                offsets = rng.normal(size=(_CLOUD_SIZE, dim)) * np.minimum(widths / beta**0.5, 1) @ axes.T
                seeds.append(Seed(Cell(point, whiten), beta, (point + offsets, np.full(_CLOUD_SIZE, 1 / _CLOUD_SIZE))))
        return seeds

    def _suspect(self, owners: np.ndarray) -> None:
        """Look for a good run far from any better one, where the model does not rule out a valley between them."""
        dim, points, depths = self.prior.dim, self.runs.points, self.runs.depths()
        for index, mode in enumerate(self.modes):
            rows = np.flatnonzero((owners == index) & (depths < _DEEPEST_SUSPECT * bulk_depth(dim)))
            if mode.beta < 1 or len(rows := rows[depths[rows].argsort()]) < 2:
                continue
            whitened = points[rows] @ np.linalg.inv(mode.local_root).T
            gaps = np.where(np.tri(len(rows), k=-1), cdist(whitened, whitened, "sqeuclidean"), np.inf)[1:]
            is_lone = (gaps.min(1) > 4 * dim + 4) & ~np.isin(rows[1:], list(self.tried))
            if not len(lone := rows[1:][is_lone]):
                continue
            midpoints = self.prior.nearest((points[lone] + points[rows[gaps.argmin(1)[is_lone]]]) / 2)
            view, log_prior = mode.look(midpoints), self.prior.log_density(midpoints)
            lowest = mode.top + mode.heights(view, trusted=0, distrust=1) + log_prior
            is_open = (lowest < self.runs.values[lone] + self.runs.log_prior[lone]) & (log_prior > -np.inf)
            if is_open.any():
                self.suspects.append(Suspect(int(lone[is_open.argmax()]), midpoints[is_open.argmax()]))
                self.tried |= {self.suspects[-1].run}
                return
