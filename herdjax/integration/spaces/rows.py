"""Rows of draws as a space. Heavy-tailed columns are also modelled on a logarithmic scale."""

from functools import cached_property
from typing import Any

import numpy as np
from jax.tree_util import Partial
from scipy.spatial.distance import cdist

from herdjax.integration.models.families import SMOOTHNESS, InteractingFamily
from herdjax.integration.models.model import Candidate
from herdjax.integration.spaces.native import NativeSpace
from herdjax.measures import Empirical
from herdjax.measures.coordinates import SAMPLE_SIZE
from herdjax.numerics.moments import Sample

_HEAVY_KURTOSIS = 6.0  # a Laplace distribution's


class RowSpace(NativeSpace):
    """An `Empirical`."""

    @property
    def family(self) -> Any:
        return InteractingFamily

    @cached_property
    def model_sequences(self) -> list[list[Candidate]]:
        (plain,), is_heavy = super().model_sequences, self.tail_scales[1] > 0
        if not is_heavy.any():
            return [plain]
        rows: Any = plain[0].measure, plain[0].sketch
        tamed: Any = [each and Empirical(self.tamed(each.points), each.weights) for each in rows]
        spread = np.where(is_heavy, self.tamed(self.draws(SAMPLE_SIZE, 0)).std(0), self.spread)
        return [[Candidate(InteractingFamily(spread, nu), self.tamed, *tamed) for nu in SMOOTHNESS], plain]

    @cached_property
    def sample(self) -> Sample:
        masses = self.sketch.rule().masses
        return Sample(self.sketch.points[masses > 0], masses[masses > 0])

    @cached_property
    def tail_points(self) -> np.ndarray:
        return self.sample.points

    def usable(self, points: np.ndarray) -> np.ndarray:
        return self.tail_points[cdist(points, self.tamed(self.tail_points)).argmin(1)]

    def tamed(self, coordinates: np.ndarray) -> np.ndarray:
        """With each heavy-tailed column on a scale that is logarithmic far from its origin."""
        return log_tails(*self.tail_scales, coordinates)

    @cached_property
    def tail_scales(self) -> tuple[np.ndarray, np.ndarray]:
        """The origin and the unit, or zero for none, that leave each column with the lightest tails."""
        chosen = []
        for column in self.draws(SAMPLE_SIZE, 0).T:
            options = [(_kurtosis(column) if _kurtosis(column) > _HEAVY_KURTOSIS else 0.0, 0.0, 0.0)]
            for origin, share in ((np.median(column), 0.5), (0.0, 0.01)):  # the second is a positive column's log
                distances = np.abs(column - origin)
                if distances.any() and (origin or share == 0.5 or column.min() >= 0):
                    unit = np.quantile(distances[distances > 0], share)
                    options.append((_kurtosis(np.arcsinh((column - origin) / unit)), origin, unit))
            chosen.append(min(options)[1:])
        return np.transpose(chosen)[0], np.transpose(chosen)[1]

    def traced(self, sites: Any) -> Any:
        return Partial(log_tails, *self.tail_scales) if sites == self.tamed else super().traced(sites)


def _kurtosis(column: np.ndarray) -> float:
    squares = ((column - column.mean()) / (np.ptp(column) or 1)) ** 2
    return float((squares**2).mean() / squares.mean() ** 2) if squares.any() else 0.0


def log_tails(origins: Any, units: Any, coordinates: Any) -> Any:
    """Logarithmic far from each column's origin, unless its unit is zero. For NumPy or JAX arrays."""
    xp, is_scaled = coordinates.__array_namespace__(), units[None] > 0
    return xp.where(
        is_scaled, xp.asinh((coordinates - origins[None]) / xp.where(is_scaled, units[None], 1)), coordinates
    )
