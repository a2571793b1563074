"""All the modes, given the first n runs. Each stage follows from the one before and the runs, and from nothing else."""

import numpy as np

from herdjax.inference.geometry import Cell, Runs
from herdjax.inference.mode import Mode, Seed
from herdjax.inference.model import NOISE_MARGIN, RISE, NoiseSetting, bulk_depth
from herdjax.inference.priors import Prior
from herdjax.inference.survey import Survey
from herdjax.inference.suspects import Suspect, lone_runs, saddle
from herdjax.numerics.importance import log_sum

_MOST_MODES = 6  # a few hundred runs cannot fit more
_GROWTH = 0.1  # of the runs, in a stage
_CHECKING_SIZE, _CHECKING_SHARE = 3, 0.25  # of a stage, while a model promises far more than has been seen
RECENT = 0.2  # the share of the runs in which a settled estimate has not moved
_LEVEL = 0.01  # nats above the lowest value
_LEAST_FLOOR = 0.3  # prior deviations: runs in a tighter cluster are level only because they are close
_DEEPEST_SUSPECT = 5  # times `bulk_depth`
_VALLEY = 2.0  # tempered nats below the lower of its two sides
_CLOUD_SIZE = 512  # points that stand for a new mode until it has draws
_FLOOR_DEPTH, _ABYSS = 100.0, 1e25  # nats below the best value
_SAME_POINT = 1e-3  # of a suspect's squared distance from its saddle: a run this near is the saddle's, rounded
_PATIENCE = 1.5  # a saddle that has no run once there are this many times the runs has failed
_LEAST_SEARCH, _MOST_SEARCH = 0.1, 0.6  # shares of the runs that look for other modes
# It is the most once `Mode.blur` is down to the first of these, at which log Z is good to about 0.002.
_SEARCH_BLURS = 0.015, 0.08
# It is also the most for this many runs after the first mode is found, so that another has time to converge.
# Past this dimension the number falls as a cube: such a search finds little there, and the mode needs the runs.
_FIRST_SEARCH, _SEARCHABLE = 40, 4


def first_size(dim: int) -> int:
    return 3 * dim + 4


def _without_stand_ins(values: np.ndarray) -> np.ndarray:
    """With -inf for a number that stands for it, such as -1e10: a floor that recurs, or one absurdly low."""
    lowest, top = values.min(where=values > -np.inf, initial=np.inf), values.max()
    is_floor = (values == lowest) & ((values == lowest).sum() > 1) & (lowest < top - _FLOOR_DEPTH)
    return np.where(is_floor | (values < top - _ABYSS), -np.inf, values)


def _is_unsettled(mode: Mode) -> bool:
    return mode.beta < 1 or mode.is_blurred


def _cells(seeds: list[Seed]) -> list[Cell]:
    """Each widened by the average of all. Otherwise a mode that its border cuts short would shrink without end."""
    covariances = np.array([root @ root.T for root in np.linalg.inv([seed.cell.whiten for seed in seeds])])
    whitens = np.linalg.inv(np.linalg.cholesky(covariances + covariances.mean(0)))
    return [Cell(seed.cell.centre, whiten) for seed, whiten in zip(seeds, whitens, strict=True)]


class Stage:
    def __init__(self, earlier: "Stage | None", prior: Prior, runs: Runs, noise: NoiseSetting, seed: int) -> None:
        runs = runs._replace(values=_without_stand_ins(runs.values))
        self.earlier, self.prior, self.runs, self.count = earlier, prior, runs, len(runs.values)
        self.modes: list[Mode] = []
        self.suspects: list[Suspect] = []  # those whose saddle has no run yet
        self.tried: frozenset[int] = earlier.tried if earlier else frozenset()
        self.searched: float = earlier.searched + earlier.search_share * (self.count - earlier.count) if earlier else 0
        self.survey: Survey | None = None
        self.images: np.ndarray | None = earlier.images if earlier else None  # of the first mode, once it is found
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
        self.survey = Survey.of(runs, earlier.survey if earlier else None)
        if self.images is None and self.survey and all(mode.beta == 1 and mode.seed.rise < RISE for mode in self.modes):
            self.images = self.survey.mirror_images(prior)
        if not self.suspects and len(self.modes) < _MOST_MODES:
            self._suspect(owners, rng)

    @property
    def next_count(self) -> int:
        """The number of runs at which the next stage is fitted."""
        size = max(self.prior.dim // 2 + 2, int(_GROWTH * self.count))
        if any(mode.seed.is_climbing for mode in self.modes) or self.has_rising_rival:
            size = max(_CHECKING_SIZE, int(_CHECKING_SHARE * size))
        return self.count + size

    @property
    def search_share(self) -> float:
        """Of the next runs. The search gets what the known modes can spare."""
        if not (self.modes and self.earlier and self.earlier.earlier):
            return 0.0
        is_alone = len(self.modes) == 1
        if self.has_rising_rival or any(mode.beta < 1 if is_alone else _is_unsettled(mode) for mode in self.modes):
            return _LEAST_SEARCH
        if is_alone and not self.has_searched:
            return _MOST_SEARCH
        blur = max(_SEARCH_BLURS[0], *(mode.blur for mode in self.modes))
        return float(np.interp(np.log(blur), np.log(_SEARCH_BLURS), [_MOST_SEARCH, _LEAST_SEARCH]))

    @property
    def has_searched(self) -> bool:
        """Whether the first search for other modes has had its runs."""
        return self.searched >= _FIRST_SEARCH * min(1, _SEARCHABLE / self.prior.dim) ** 3

    @property
    def log_mass(self) -> float:
        return log_sum(np.array([mode.log_mass for mode in self.modes]))

    @property
    def is_level(self) -> bool:
        """Whether most values lie on one floor, as a background or outliers give, and too few above to show a peak."""
        values, dim = self.runs.values, self.prior.dim
        floor = self.runs.points[values < values.min() + _LEVEL]
        is_floor = len(floor) > len(values) / 2 and floor.std(0).max() > _LEAST_FLOOR
        is_vague = (values > values.min() + RISE).sum() < first_size(dim)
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
            if 0 < now < min(before - RISE - NOISE_MARGIN * mode.noise, bulk):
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
            gaps = ((runs.points - suspect.saddle) ** 2).sum(1)
            place = int(np.argmin([mode.seed.cell.distances(point) for mode in kept]))
            parent, depth = kept[place], depths[gaps.argmin()]
            if gaps.min() > _SAME_POINT * ((point - suspect.saddle) ** 2).sum():
                if self.count < _PATIENCE * suspect.run + first_size(dim) + _CHECKING_SIZE:
                    self.suspects.append(suspect)
            elif depth > depths[suspect.run] + _VALLEY / parent.beta + NOISE_MARGIN * parent.noise:
                # The parent may have spread over both, so each starts from its local width.
                root = parent.local_root * parent.beta**0.5
                whiten, beta = np.linalg.inv(root), min(parent.beta, dim / (depths[suspect.run] + 2 * dim))
                seeds[place] = seeds[place]._replace(cell=Cell(parent.seed.cell.centre, whiten))
                axes, widths, _ = np.linalg.svd(root)
                offsets = rng.normal(size=(_CLOUD_SIZE, dim)) * np.minimum(widths / beta**0.5, 1) @ axes.T
                seeds.append(Seed(Cell(point, whiten), beta, (point + offsets, np.full(_CLOUD_SIZE, 1 / _CLOUD_SIZE))))
        return seeds

    def _suspect(self, owners: np.ndarray, rng: np.random.Generator) -> None:
        """Look for a good run far from any better one, where the model does not rule out a valley between them."""
        runs, depths, bulk = self.runs, self.runs.depths(), bulk_depth(self.prior.dim)
        # While one mode is still being climbed, a worse start waits.
        limits = [depths[owners == index].min() for index, mode in enumerate(self.modes) if _is_unsettled(mode)]
        deepest = np.clip(min(limits, default=np.inf), bulk, _DEEPEST_SUSPECT * bulk)
        for index, mode in enumerate(self.modes):
            rows = np.flatnonzero((owners == index) & (depths < deepest))
            for run, better in lone_runs(mode, runs.points, rows[depths[rows].argsort()], self.tried):
                self.tried |= {run}
                point, height = saddle(mode, runs.points[run], runs.points[better], rng)
                own = mode.beta * (runs.values[run] - mode.top) + runs.log_prior[run]
                # A model that is still tempered is vague, and would leave room for a valley nearly anywhere.
                if -np.inf < height < own - _VALLEY * (mode.beta < 1):
                    self.suspects.append(Suspect(run, point))
                    return
