"""Independent inputs, each mapped from a uniform, a standard normal or the index of a level."""

from functools import cached_property

import numpy as np
from scipy import special

from herdjax.integration.models.families import SMOOTHNESS, InteractingFamily
from herdjax.integration.models.marginals import Marginals
from herdjax.integration.models.model import Candidate
from herdjax.integration.spaces.axes import bases_for
from herdjax.integration.spaces.base import EDGE, Sample, Space, combinations
from herdjax.integration.spaces.dependent import Correlated
from herdjax.integration.spaces.inputs import Inputs
from herdjax.integration.spaces.marginal import Marginal

_MOST_CATEGORIES = 16  # an input with more levels is a count or a measurement, whose neighbouring levels are alike
_HEAVY_LEVEL = 0.02  # more than a run's share of 64
_BINNING_ERROR = 3e-4  # of f's standard deviation: that of a midpoint rule on 256 bins


class IndependentSpace(Space):
    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.blocks = blocks = inputs.blocks
        self.owners = [block for block in blocks for _ in range(block.dim)]
        self.is_normal = np.array([block.is_normal for block in self.owners])
        self.spread = np.where(self.is_normal, 1, 12**-0.5)
        self.levels: dict[int, Sample] = {}
        for index, block in enumerate(self.owners):
            if isinstance(block, Marginal) and block.levels is not None:
                masses = block.mass(block.levels)
                self.levels[index] = Sample(np.arange(len(masses), dtype=float)[:, None], masses / masses.sum())
                # A rare level is as far from its neighbour as a common one.
                self.spread[index] = max(0.5, _deviation(self.levels[index]))
            elif isinstance(block, Marginal) and (lumps := block.lumps()):
                self.levels[index], self.precision = Sample(lumps[0][:, None], lumps[1]), _BINNING_ERROR
        stops = np.cumsum([block.dim for block in blocks])
        for block, stop in zip(blocks, stops.tolist(), strict=True):
            if hasattr(block, "rank"):
                fixed = range(stop - block.dim + block.rank, stop)
                self.levels |= dict.fromkeys(fixed, Sample(np.zeros((1, 1)), np.ones(1)))
        self.levels = dict(sorted(self.levels.items()))
        self.is_product = not any(isinstance(block, Correlated) for block in blocks)
        self.is_discrete = np.isin(np.arange(self.dim), list(self.levels))
        self.is_listed_whole = all(block.is_listed_whole for block in blocks if isinstance(block, Marginal))
        self.categories = {index: found for index in self.levels if (found := self._categories(index)) is not None}
        self.order = np.argsort(np.where(self.is_discrete, 2, self.is_normal), kind="stable")  # as in `Marginals`

    @cached_property
    def model_sequences(self) -> list[list[Candidate]]:
        most = max((len(each.masses) for each in self.levels.values()), default=1)
        masses = np.reshape([np.pad(m, (0, most - len(m))) for _, m in self.levels.values()], (-1, most))
        normal = int((self.is_normal & ~self.is_discrete).sum())
        places = np.reshape([np.resize(at, most) for at, _ in self.levels.values()], (-1, most))
        measure = Marginals(self.dim - normal - len(masses), normal, places, masses)
        families = [InteractingFamily(self.spread[self.order], nu) for nu in SMOOTHNESS]
        kernels = [Candidate(family, self.sites, measure) for family in families]
        return [kernels, *([basis.candidate()] for basis in bases_for(self.blocks, self.levels))]

    @cached_property
    def support(self) -> Sample | None:
        return combinations(list(self.levels.values())) if self.is_discrete.all() and not self.precision else None

    @cached_property
    def edges(self) -> np.ndarray:
        """The lowest and highest coordinates for a design. Where inputs round to their bound, they stop there."""
        edges = self.from_normal(special.ndtri([[EDGE], [1 - EDGE]]) * np.ones(self.dim))
        is_marginal = [isinstance(block, Marginal) for block in self.owners]
        return np.where(is_marginal, self.from_user(self.to_user(edges)), edges)

    def from_normal(self, normals: np.ndarray) -> np.ndarray:
        cube = special.ndtr(normals)
        coordinates = np.where(self.is_normal, normals, cube)
        for index, (places, masses) in self.levels.items():
            coordinates[:, index] = places[np.searchsorted(masses.cumsum()[:-1], cube[:, index]), 0]
        return coordinates

    def beyond(self, coordinates: np.ndarray) -> np.ndarray:
        coordinates = self.project(coordinates)
        ends = np.array([coordinates.min(0), coordinates.max(0), *self.edges])
        below = np.where(self.is_normal, special.ndtr(ends), ends)
        for index, (_, masses) in self.levels.items():
            below[:, index] = np.append(0, masses.cumsum())[self.levels_at(ends, index) + [0, 1, 0, 1]]
        lowest, highest, low, high = below
        return np.maximum([lowest - low, high - highest], 0)

    def is_balanced(self, coordinates: np.ndarray) -> bool:
        count = len(coordinates)
        ranks = count * np.sort(np.where(self.is_normal, special.ndtr(coordinates), coordinates), axis=0)
        # The first n points of a net are off by at most one place for each 1 in n's binary form.
        is_even = np.abs(ranks - np.arange(0.5, count)[:, None]) <= count.bit_count()
        return bool(is_even.all()) and not self.is_discrete.any()

    def levels_at(self, coordinates: np.ndarray, index: int) -> np.ndarray:
        """Which of one discrete coordinate's levels each point has."""
        return np.abs(self.levels[index].coordinates - coordinates[:, index]).argmin(0)

    def untried(self, coordinates: np.ndarray) -> float:
        is_level, mass = self.project(coordinates) == coordinates, 0.0  # a run from outside the support tries none
        for index, levels in self.categories.items():
            tried = self.levels_at(coordinates[is_level[:, index]], index)
            mass += self.levels[index].masses[np.setdiff1d(levels, tried)].sum()
        return mass

    def sites(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates[:, self.order]

    def _categories(self, index: int) -> np.ndarray | None:
        """The levels that must each be tried, the likeliest first. Of many, those are any few that stand out."""
        masses, block = self.levels[index].masses, self.owners[index]
        is_bounded = isinstance(block, Marginal) and np.isfinite(block.high - block.low)
        levels = np.flatnonzero((is_bounded and len(masses) <= _MOST_CATEGORIES) | (masses >= EDGE))
        if len(levels) > _MOST_CATEGORIES:
            levels = np.flatnonzero(masses >= _HEAVY_LEVEL)
            if not 0 < len(levels) <= _MOST_CATEGORIES / 4:
                return None
        return levels[np.argsort(-masses[levels], kind="stable")]


def _deviation(levels: Sample) -> float:
    places = levels.coordinates[:, 0]
    return (levels.masses @ (places - levels.masses @ places) ** 2) ** 0.5
