"""Independent inputs, each mapped from a uniform, a standard normal or the index of a level."""

from functools import cached_property
from typing import Any

import numpy as np
from jax.tree_util import Partial
from scipy import special

from herdjax.integration.models.families import SMOOTHNESS, InteractingFamily
from herdjax.integration.models.marginals import Marginals
from herdjax.integration.models.model import Candidate
from herdjax.integration.spaces.axes import bases_for
from herdjax.integration.spaces.base import Space
from herdjax.measures.charts import EDGE
from herdjax.measures.marginal import Marginal


class IndependentSpace(Space):
    @property
    def is_product(self) -> bool:  # type: ignore[override]
        return all(chart.is_product for chart in self.charts)

    @cached_property
    def order(self) -> np.ndarray:
        """Of the coordinates in `Marginals`."""
        return np.argsort(np.where(self.is_discrete, 2, self.is_normal), kind="stable")

    @cached_property
    def model_sequences(self) -> list[list[Candidate]]:
        most = max((len(each.masses) for each in self.levels.values()), default=1)
        masses = np.reshape([np.pad(m, (0, most - len(m))) for _, m in self.levels.values()], (-1, most))
        normal = int((self.is_normal & ~self.is_discrete).sum())
        places = np.reshape([np.resize(at, most) for at, _ in self.levels.values()], (-1, most))
        measure = Marginals(self.dim - normal - len(masses), normal, places, masses)
        families = [InteractingFamily(self.spread[self.order], nu) for nu in SMOOTHNESS]
        kernels = [Candidate(family, self.sites, measure) for family in families]
        return [kernels, *([basis.candidate()] for basis in bases_for(self.charts, self.levels))]

    @cached_property
    def edges(self) -> np.ndarray:
        """The lowest and highest coordinates for a design. Where inputs round to their bound, they stop there."""
        edges = self.from_normal(special.ndtri([[EDGE], [1 - EDGE]]) * np.ones(self.dim))
        is_marginal = [isinstance(chart, Marginal) for chart in self.owners]
        return np.where(is_marginal, self.from_user(self.to_user(edges)), edges)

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

    def sites(self, coordinates: np.ndarray) -> np.ndarray:
        return _in_order(self.order, coordinates)

    def traced(self, sites: Any) -> Any:
        return Partial(_in_order, self.order)


def _in_order(order: Any, coordinates: Any) -> Any:
    return coordinates[:, order]
