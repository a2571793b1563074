"""What is known from the first n runs: the modes, the search for more, and the check.

Each stage follows from the one before and the runs, and from nothing else, so a study that is loaded from a file fits
the same chain again.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from herdjax.inference.check import Check
from herdjax.inference.climb import Climb
from herdjax.inference.geometry import Cell, Purpose, Runs
from herdjax.inference.mode import Mode, Seed
from herdjax.inference.model import RISE, NoiseSetting, bulk_depth
from herdjax.inference.priors import Prior
from herdjax.inference.search import Search

_GROWTH = 0.1  # of the runs, in a stage that refines and checks the modes
_LEVEL = 0.01  # nats above the lowest value
_LEAST_FLOOR = 0.3  # prior deviations: runs in a tighter cluster are level only because they are close
_FLOOR_DEPTH, _ABYSS = 100.0, 1e25  # nats below the best value
_TOLERANCE, _NOISE_TOLERANCE = 0.05, 0.25  # on the standard deviation of log Z: in nats, and in those of the noise
USUAL_CALLS = 25  # times d + 2: about what one smooth mode needs
# The search's share of the calls while the modes need them, and once they do not. The first falls past this many
# parameters, where a mode needs more runs and a climb finds less.
_EARLY_SEARCH, _LATE_SEARCH, _SEARCHABLE = 0.5, 0.85, 4
_NEEDY_SEARCH = 0.15


class Setting(NamedTuple):
    """What a study is given."""

    prior: Prior
    noise: NoiseSetting
    seed: int
    clusters: list[Seed]  # of the user's posterior draws. With any, there is no search.


def first_size(dim: int) -> int:
    return 3 * dim + 4


def step_size(dim: int) -> int:
    return dim // 2 + 2


class Stage:
    """A *final* stage fits every run, even those of a climb that has not ended. No other stage follows from it."""

    def __init__(self, earlier: "Stage | None", setting: Setting, runs: Runs, *, is_final: bool = False) -> None:
        self.earlier, self.setting, self.prior, self.given = earlier, setting, setting.prior, runs
        self.runs, self.count = runs._replace(values=_without_floor(runs.values)), len(runs.values)
        self.modes: list[Mode] = earlier.modes if earlier else []
        self.search: Search = earlier.search if earlier else Search()
        self.search_credit: float = earlier.next_credit if earlier and earlier.modes else 0.0
        self.is_unfinished = False  # whether a mode was fitted where a climb had got to
        if self.runs.values.max() == -np.inf:
            return
        rng = np.random.default_rng([setting.seed, self.count])
        seeds = [mode.seed for mode in self.modes] or setting.clusters
        if not setting.clusters and (not self.modes or (earlier and earlier.is_searching) or not self.search.climb):
            self.search = self.search.advanced(self.runs, self.prior, setting.noise, self.modes)
        climb, known = self.search.climb, len(seeds)
        if climb and (climb.has_arrived or (is_final and self._is_contender(climb))):
            self.is_unfinished = not climb.has_arrived
            seeds = [*seeds, self._seed_at(climb, rng)]
            self._fit(seeds, np.arange(self.count), rng, is_final=is_final)
            self.search = self.search.ended(self.runs, is_fruitful=self._has_found(climb, known))
            if not is_final:
                self.search = self.search.advanced(self.runs, self.prior, setting.noise, self.modes)
        elif seeds:
            is_apart = self.runs.of_climb(climb.number if climb else -1)
            self._fit(seeds, np.flatnonzero(~is_apart), rng, is_final=is_final)

    def _has_found(self, climb: Climb, known: int) -> bool:
        before = [mode.peak for mode in self.earlier.modes] if self.earlier else []
        return len(self.modes) > known or max(mode.peak for mode in self.modes) > max(before) + bulk_depth(self.prior.dim) / 2

    def _is_contender(self, climb: Climb) -> bool:
        return not self.modes or self.runs.values[climb.best] + self.runs.log_prior[climb.best] > max(m.peak for m in self.modes) + RISE

    def is_of(self, runs: Runs) -> bool:
        return np.array_equal(self.given.points, runs.points) and np.array_equal(self.given.values, runs.values)

    @property
    def is_refitted(self) -> bool:
        return not self.earlier or self.earlier.modes != self.modes

    @cached_property
    def check(self) -> Check:
        if self.earlier and not self.is_refitted:
            return self.earlier.check
        rng = np.random.default_rng([self.setting.seed, self.count])
        return Check.of(self.modes, self.runs, self.owners(self.runs.points), rng)

    @property
    def tolerance(self) -> float:
        """The largest standard deviation of log Z that counts as converged."""
        return float(np.hypot(_TOLERANCE, _NOISE_TOLERANCE * max(self.modes, key=lambda mode: mode.log_mass).noise))

    @property
    def is_precise(self) -> bool:
        return self.check.variance**0.5 < self.tolerance

    @property
    def has_searched(self) -> bool:
        """Whether the search is over, or is not needed."""
        is_covered = self.prior.is_covered_by(self.runs.points)
        return bool(self.setting.clusters) or self.search.is_over(self.prior.dim) or is_covered

    @property
    def is_searching(self) -> bool:
        """Whether the next runs go to the search. It takes turns with the modes, so that each has its share."""
        return not self.modes or (not self.has_searched and self.search_credit > 0)

    @property
    def next_count(self) -> int:
        """The number of runs at which the next stage is fitted."""
        size = step_size(self.prior.dim)
        return self.count + (size + bool(self.modes) if self.is_searching else max(size, int(_GROWTH * self.count)))

    @property
    def next_credit(self) -> float:
        """How many calls the search is owed at the next stage."""
        dim = self.prior.dim
        if self.count < USUAL_CALLS * (dim + 2):
            share = _EARLY_SEARCH * min(1, _SEARCHABLE / dim) ** 2
        else:
            share = _LATE_SEARCH if self.is_precise else _NEEDY_SEARCH
        return self.search_credit + (share - self.is_searching) * (self.next_count - self.count)

    @property
    def is_level(self) -> bool:
        """Whether most values lie on one floor, as a background or outliers give, and too few above to show a peak."""
        rises, dim = self.runs.values - self.runs.values.min(initial=np.inf, where=self.runs.values > -np.inf), self.prior.dim
        floor = self.runs.points[np.abs(rises) < _LEVEL]
        is_floor = len(floor) > self.count / 2 and floor.std(0).max() > _LEAST_FLOOR
        is_vague = (rises > RISE).sum() < first_size(dim) and rises.min() == 0
        return bool(is_floor and is_vague) and not self.prior.is_covered_by(self.runs.points)

    def owners(self, points: np.ndarray) -> np.ndarray:
        """The index of each point's mode."""
        return np.argmin([cell.distances(points, self.prior) for cell in self.cells], axis=0)

    def _seed_at(self, climb: Climb, rng: np.random.Generator) -> Seed:
        axes, widths, _ = np.linalg.svd(climb.width * climb.root)
        centre, peak = self.runs.points[climb.best], self.runs.values[climb.best] + self.runs.log_prior[climb.best]
        return Seed.gaussian(centre, axes * np.minimum(widths, 1), rng)._replace(peak=peak)

    def _fit(self, seeds: list[Seed], rows: np.ndarray, rng: np.random.Generator, *, is_final: bool) -> None:
        """Fit a mode from each seed that matters, to those of these rows of the runs that are in its cell."""
        runs, dim = self.runs, self.prior.dim
        seeds = _distinct(seeds, self.prior)
        # A cell with no runs to fit would only take mass from its neighbours.
        self.cells = _cells(seeds)
        seeds = [seeds[index] for index in np.unique(self.owners(runs.points[rows][runs.values[rows] > -np.inf]))]
        self.cells = _cells(seeds)
        owners, before = self.owners(runs.points[rows]), {id(mode.seed): mode for mode in self.modes}
        is_same = [id(seed) for seed in seeds] == list(before)
        self.modes = []
        for index, seed in enumerate(seeds):
            own, mode = rows[owners == index], before.get(id(seed))
            new = np.setdiff1d(own, mode.rows) if mode else own
            is_stale = len(new) if is_final else (runs.purposes[new] != Purpose.CLIMB).sum() > 1
            if mode is None or is_stale or not is_same or (is_final and len(seeds) > 1):
                mode = Mode(seed, self.prior, runs, own, self.setting.noise, lambda x, index=index, cells=self.cells: np.argmin([cell.distances(x, self.prior) for cell in cells], axis=0) == index, rng)  # type: ignore[misc]
            self.modes.append(mode)
        depths = np.array([(mode.log_mass, mode.peak) for mode in self.modes])
        matters = (depths.max(0) - depths).min(1) < bulk_depth(dim)
        if not matters.all():
            self._fit([mode.seed for mode, kept in zip(self.modes, matters, strict=True) if kept], rows, rng, is_final=is_final)


def _without_floor(values: np.ndarray) -> np.ndarray:
    """With -inf for a number that stands for it, such as -1e10: a floor that recurs, or one absurdly low."""
    lowest, top = values.min(where=values > -np.inf, initial=np.inf), values.max()
    is_floor = (values == lowest) & ((values == lowest).sum() > 1) & (lowest < top - _FLOOR_DEPTH)
    return np.where(is_floor | (values < top - _ABYSS), -np.inf, values)


def _distinct(seeds: list[Seed], prior: Prior) -> list[Seed]:
    """Less any whose best run lies within an earlier one."""
    kept: list[Seed] = []
    for seed in seeds:
        # Nearly all of a Gaussian's mass is within this squared distance of its centre.
        if all(other.cell.distances(seed.cell.centre, prior) > 2 * prior.dim + 8 for other in kept):
            kept.append(seed)
    return kept


def _cells(seeds: list[Seed]) -> list[Cell]:
    """Each widened by the average of all. Otherwise a mode that its border cuts short would shrink without end."""
    covariances = np.array([seed.cell.root @ seed.cell.root.T for seed in seeds])
    roots = np.linalg.cholesky(covariances + covariances.mean(0))
    return [Cell(seed.cell.centre, root) for seed, root in zip(seeds, roots, strict=True)]
