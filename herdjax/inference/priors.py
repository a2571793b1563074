"""The prior in standard coordinates, in which it has about zero mean and unit spread. Needs x64 on."""

import abc
import enum
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from herdjax.measures.coordinates import Coordinates
from herdjax.measures.host import at_each
from herdjax.measures.samples import distinct
from herdjax.numerics.importance import Proposal, log_sum, moments, resampled_counts, softened
from herdjax.numerics.moments import Sample
from herdjax.numerics.quantile_table import FARTHEST_DEVIATE
from herdjax.numerics.sampling import effective_size, normal_net
from herdjax.stein import stein_tilt

_TURN = 12**0.5  # the period of a periodic coordinate, which is uniform with a standard deviation of 1
_LARGEST_SITE = 1e30  # its square must be summed
_FAR_OUT = 3  # times the prior's spread: a parameter that is not negative so far out counts as positive
_STAND_INS = 2**16  # draws for a prior that has neither a density nor a list of its points
_GRAIN = 0.3  # of the gap between neighbouring points of a discrete prior
_SPARE_WIDTH = 3  # times the prior's: for points that reach its rarer levels
_NEAR_SHARE = 0.9  # of a listed prior's draws follow the proposal, and the rest follow the prior
_ADAPTATIONS, _ADAPTING_DRAWS = 12, 2**11  # of the proposal that normalises a `Density`


class Units(enum.Enum):
    """In which a model may see the parameters. No one kind makes every log-likelihood nearest to a quadratic."""

    CHARTS = enum.auto()  # the coordinates of the prior's charts, such as normal scores
    OWN = enum.auto()  # the user's
    LOGS = enum.auto()  # the same, but for the logs of those that are positive, in which a product is a sum


class Sampler(Protocol):
    """A distribution of standard coordinates."""

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Points, and their log density."""

    def log_density(self, points: np.ndarray) -> np.ndarray: ...


class Prior(abc.ABC):
    """Its methods take and return rows of standard coordinates."""

    space: Coordinates
    grain: np.ndarray  # the least spread that the model should take each of its sites to have
    units: tuple[Units, ...] = (Units.CHARTS,)  # those that differ by more than a shift and a scale of each
    is_listed = False  # whether its points are few enough to sum over
    is_exact = True  # False if those points are only draws from it
    variance = 0.0  # of the log of its normalising constant

    @property
    def dim(self) -> int:
        return len(self.grain)

    @cached_property
    def is_periodic(self) -> np.ndarray:
        return np.array([chart.is_periodic for chart in self.space.owners])

    def unwrapped(self, standard: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """The same points, with each periodic coordinate moved by whole turns to within half a turn of the centre."""
        if not self.is_periodic.any():
            return standard
        return standard - _TURN * self.is_periodic * np.round((standard - centre) / _TURN)

    def across_seam(self, standard: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Unwrapped points, each moved a whole turn in the periodic coordinate that is furthest from the centre."""
        offsets = self.is_periodic * (standard - centre)
        return standard - _TURN * np.sign(offsets) * np.eye(self.dim)[np.abs(offsets).argmax(-1)]

    def on_circles(self, standard: np.ndarray) -> np.ndarray:
        """Points whose distances know no seam: each periodic coordinate becomes two, on a circle of the same length."""
        angles = 2 * np.pi / _TURN * standard[:, self.is_periodic]
        return np.hstack([standard[:, ~self.is_periodic], *(_TURN / (2 * np.pi) * f(angles) for f in (np.cos, np.sin))])

    @abc.abstractmethod
    def coordinates(self, standard: np.ndarray) -> np.ndarray:
        """The space's."""

    @abc.abstractmethod
    def from_user(self, points: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def sequence(self, count: int, seed: int) -> np.ndarray:
        """The start of one sequence of points that covers it."""

    def spares(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points to fall back on, where those of `sequence` can repeat."""
        return np.empty((0, self.dim))

    def log_density(self, standard: np.ndarray) -> np.ndarray:
        """Of the standard coordinates. It repeats along a periodic one, so integrate over one turn."""
        return np.where(self.is_periodic, -np.log(_TURN), -(standard**2 + np.log(2 * np.pi)) / 2).sum(1)

    def to_user(self, standard: np.ndarray) -> np.ndarray:
        return self.space.to_user(self.coordinates(self.unwrapped(standard, np.zeros(self.dim))))

    def sites(self, standard: np.ndarray, units: Units) -> np.ndarray:
        """What a model of the likelihood is a function of."""
        return self.coordinates(standard)

    def nearest(self, standard: np.ndarray) -> np.ndarray:
        """As they would come back from the user's units."""
        return standard

    def is_at_end(self, standard: np.ndarray) -> np.ndarray:
        """Whether each point is where a tail was cut off: too far out, or at the last level kept."""
        return self.space.is_at_end(self.coordinates(standard))

    def is_covered_by(self, standard: np.ndarray) -> bool:
        """Whether these are all the points that it has."""
        return False

    def draw(self, proposal: Sampler, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """About `count` points that follow the proposal, and the log weights that make them stand for the prior."""
        standard, logs = proposal.draw(count, rng)
        logs = self.log_density(standard) - logs - np.log(count)
        return standard[logs > -np.inf], logs[logs > -np.inf]


class ScorePrior(Prior):
    """Independent blocks, by their normal scores."""

    def __init__(self, space: Coordinates) -> None:
        self.space, grain = space, np.zeros(space.dim)
        # A singular prior, such as a Dirichlet, holds some coordinates at zero. They are no parameters.
        self.is_free = np.full(space.dim, True)
        for index, (places, _) in space.levels.items():
            self.is_free[index], grain[index] = len(places) > 1, _GRAIN * np.diff(places[:, 0]).min(initial=1)
        self.grain, self._on_circle = grain[self.is_free], super().is_periodic
        self.is_periodic = self._on_circle[self.is_free]
        standard = self.sequence(64, 0)
        self._is_positive = self.to_user(_FAR_OUT * standard).min(0) >= 0
        for units in Units.OWN, Units.LOGS:
            sites = self.sites(standard, units)
            with np.errstate(invalid="ignore"):  # a rare level can leave a column constant
                fits = [np.diag(np.corrcoef(sites.T, self.sites(standard, each).T), self.dim) for each in self.units]
            self.units += (units,) * all((fit < 1 - 1e-9).any() for fit in fits)

    def coordinates(self, standard: np.ndarray) -> np.ndarray:
        deviates = np.zeros((len(standard), self.space.dim))
        deviates[:, self.is_free] = standard.clip(-FARTHEST_DEVIATE, FARTHEST_DEVIATE)
        return np.where(self._on_circle, 0.5 + deviates / _TURN, self.space.from_normal(deviates))

    def from_user(self, points: np.ndarray) -> np.ndarray:
        deviates = self.space.to_normal(points)
        if self._on_circle.any():
            deviates = np.where(self._on_circle, _TURN * (self.space.from_user(points) - 0.5), deviates)
        return deviates[:, self.is_free]

    def to_user(self, standard: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", divide="ignore"):
            return super().to_user(standard)

    def sequence(self, count: int, seed: int) -> np.ndarray:
        deviates = np.vstack([np.zeros(self.dim), normal_net(count, self.dim, seed)[:-1]])
        return np.where(self.is_periodic, _TURN * (special.ndtr(deviates) - 0.5), deviates)

    def spares(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return _SPARE_WIDTH * rng.normal(size=(count if self.space.is_discrete.all() else 0, self.dim))

    def sites(self, standard: np.ndarray, units: Units) -> np.ndarray:
        coordinates = self.coordinates(standard)
        if units != Units.CHARTS:
            own = self.to_user(standard).clip(-_LARGEST_SITE, _LARGEST_SITE)
            own = np.where(self._is_positive & (units == Units.LOGS), np.log(own.clip(1e-300)), own)
            coordinates = np.where(self.space.is_discrete | self._on_circle, coordinates, own)
        return coordinates[:, self.is_free]

    def nearest(self, standard: np.ndarray) -> np.ndarray:
        return self.from_user(self.to_user(standard)) if self.grain.any() else standard


class ScaledPrior(Prior):
    """One whose standard coordinates are the space's, less their mean and over their spread."""

    def __init__(self, space: Coordinates, sample: Sample) -> None:
        self.space, self.grain = space, np.zeros(space.dim)
        self.centre, self.spread = np.where(self.is_periodic, 0.5, sample.masses @ sample.points), space.spread

    def coordinates(self, standard: np.ndarray) -> np.ndarray:
        return self.centre + self.spread * standard

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return (self.space.from_user(points) - self.centre) / self.spread

    def sequence(self, count: int, seed: int) -> np.ndarray:
        return (self.space.draws(count, seed) - self.centre) / self.spread


class DensityPrior(ScaledPrior):
    """A mixture or a density estimate, with whatever stands beside it."""

    log_constant = 0.0

    def log_density(self, standard: np.ndarray) -> np.ndarray:
        if not len(standard):
            return np.empty(0)
        coordinates = self.coordinates(self.unwrapped(standard, np.zeros(self.dim)))
        logs = at_each(self.space.standard, "exact_log_density", coordinates)
        return np.where(np.isnan(logs), -np.inf, logs) + np.log(self.spread).sum() - self.log_constant


class UnnormalisedPrior(DensityPrior):
    """A `Density`. It is cheap, so importance sampling finds its constant."""

    def __init__(self, space: Coordinates) -> None:
        super().__init__(space, space.sample)
        rng, seeds = np.random.default_rng(0), super().sequence(8, 0)
        proposal = Proposal.standard(self.dim)
        for count in [_ADAPTING_DRAWS] * _ADAPTATIONS + [_STAND_INS]:
            self.draws, logs = self.draw(proposal.guarded(seeds), count, rng)
            proposal = Proposal.fitted(self.draws, softened(logs, self.dim), rng)
        self.log_constant, self.weights = log_sum(logs), special.softmax(logs)
        self.variance = 1 / effective_size(self.weights) - 1 / _STAND_INS
        # Its points only seed the search, so the coordinates are those of the draws.
        mean, covariance = moments(self.draws, self.weights)
        deviations = np.sqrt(covariance.diagonal())
        self.centre, self.spread = self.coordinates(mean), self.spread * deviations
        self.draws = (self.draws - mean) / deviations

    def sequence(self, count: int, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).choice(self.draws, count, p=self.weights)


class ListedPrior(ScaledPrior):
    """Rows, a finite support, or draws that stand for the prior."""

    is_listed = True

    def __init__(self, space: Coordinates) -> None:
        self.is_exact = space.support is not None and not space.precision
        rows, masses = space.support or Sample(space.draws(_STAND_INS, 0), np.full(_STAND_INS, 1 / _STAND_INS))
        if (draws := space.standard).has_scores:
            rows, masses = distinct(draws.points, stein_tilt(draws.points, draws.scores, draws.rule().masses).weights)
        super().__init__(space, Sample(rows, masses))
        self.is_periodic = np.full(self.dim, False)  # a sum over rows has no use for turns
        self.listed, self.masses = rows[masses > 0], masses[masses > 0]
        self.rows = (self.listed - self.centre) / self.spread
        self.grain = _GRAIN * self.spread * len(self.rows) ** (-1 / self.dim)

    def to_user(self, standard: np.ndarray) -> np.ndarray:
        return self.space.to_user(self.listed[self._tree.query(standard)[1]])  # to the last bit

    def spares(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.rows[np.argsort(rng.exponential(size=len(self.rows)) / self.masses)[:count]]  # without replacement

    def nearest(self, standard: np.ndarray) -> np.ndarray:
        return self.rows[self._tree.query(standard)[1]]

    def is_covered_by(self, standard: np.ndarray) -> bool:
        return len(np.unique(standard, axis=0)) >= len(np.unique(self.rows, axis=0))

    def draw(self, proposal: Sampler, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Horvitz and Thompson's weights, which are exact for the rows that matter most."""
        if len(self.rows) <= count:
            return self.rows, np.log(self.masses)
        near = special.softmax(np.log(self.masses) + proposal.log_density(self.rows) - self.log_density(self.rows))
        chances = np.minimum(count * (_NEAR_SHARE * near + (1 - _NEAR_SHARE) * self.masses), 1)
        size = int(chances.sum())
        rows = resampled_counts(chances, size, rng)[0]
        return self.rows[rows], np.log(self.masses[rows] / chances[rows] * chances.sum() / size)

    def log_density(self, standard: np.ndarray) -> np.ndarray:
        """Only a guide to where its rows are dense, with tails as heavy as a proposal's."""
        return Proposal.standard(self.dim).log_density(standard)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.rows)


def prior_for(space: Coordinates) -> Prior:
    if space.is_standard.all():
        return ScorePrior(space) if space.support is None else ListedPrior(space)
    if space.standard.has_scores and not space.standard.rows_only:
        return UnnormalisedPrior(space)
    return DensityPrior(space, space.sample) if space.standard.has_density() else ListedPrior(space)
