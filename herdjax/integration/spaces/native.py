"""Measures that keep the user's own coordinates: mixtures, rows, and densities known by their scores."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy import linalg, special
from scipy.spatial.distance import cdist

from herdjax.embeddings import target_for
from herdjax.embeddings.tilting import stein_identities, stein_tilt
from herdjax.gp.families import InteractingFamily, ProductFamily, RadialFamily, SteinFamily
from herdjax.gp.model import Candidate, compiled, in_chunks
from herdjax.integration.spaces.base import EDGE, SAMPLE_SIZE, Sample, SamplingError, Space, normal_net, widening
from herdjax.integration.spaces.inputs import Inputs, digest
from herdjax.integration.spaces.summaries import is_large, is_separable, masses_of, moments_of, support_of, thinned
from herdjax.kernels import RBF
from herdjax.measures import Density, Empirical, Measure

_SMOOTHNESS = (math.inf, 1.5, 0.5)  # for smooth functions, for kinks and for jumps
_HEAVY_KURTOSIS = 6.0  # a Laplace distribution's
_MOST_LEVERAGE = 0.9  # a draw that the regression fits by itself has a residual of mere rounding
_DRAWS_PER_IDENTITY = 20  # with fewer, a regression on the identities would fit the draws' noise


class NativeSpace(Space):
    """A mixture, or any measure with an RBF embedding."""

    def __init__(self, inputs: Inputs, measure: Any) -> None:
        self.inputs, self.given = inputs, measure
        # A measure with no embedding must fail now, not after the first evaluations.
        jax.eval_shape(lambda: target_for(RBF(), self.given).squared_norm())
        rows, masses = self._spread_sample()
        deviations = np.sqrt(masses @ (rows - masses @ rows) ** 2)
        self.spread = np.where(np.ptp(rows[masses > 0], axis=0) > 0, deviations, 1)

    @property
    def dim(self) -> int:
        return self.given.dim

    @cached_property
    def measure(self) -> Any:
        """What the model integrates against."""
        return self.given

    @cached_property
    def sketch(self) -> Any:
        """The same, or with fewer rows where a pass over all their pairs would be slow."""
        if not any(map(is_large, self.measure.parts())):
            return self.measure
        return jax.tree.map(lambda x: thinned(x) if is_large(x) else x, self.measure, is_leaf=is_large)

    @property
    def family(self) -> Any:
        return ProductFamily if all(map(is_separable, self.measure.parts())) else RadialFamily

    @cached_property
    def ladders(self) -> list[list[Candidate]]:
        sketch = None if self.sketch is self.measure else self.sketch
        return [[Candidate(self.family(self.spread, nu), self.sites, self.measure, sketch) for nu in _SMOOTHNESS]]

    @cached_property
    def support(self) -> Sample | None:
        return support_of(self.measure)

    @cached_property
    def outposts(self) -> np.ndarray:
        """Coordinates that reach into the tails of every component, however light."""

        def levelled(path: Any, leaf: Any) -> Any:
            return 1.0 * (leaf > EDGE * leaf.sum() / len(leaf)) if getattr(path[-1], "name", "") == "weights" else leaf

        farthest = -special.ndtri(EDGE)
        normals = (widening(self.dim) * normal_net(SAMPLE_SIZE, self.dim, 0)).clip(-farthest, farthest)
        return in_chunks(partial(_from_uniform, jax.tree.map_with_path(levelled, self.sketch)), special.ndtr(normals))

    def from_normal(self, normals: np.ndarray) -> np.ndarray:
        return in_chunks(partial(_from_uniform, self.given), special.ndtr(normals).clip(1e-16, 1 - 2e-16))

    def moments(self) -> tuple[np.ndarray, np.ndarray] | None:
        return moments_of(self.measure)

    def beyond(self, coordinates: np.ndarray) -> np.ndarray:
        rows, masses = self.support or self.sample
        return np.array([masses @ (rows < coordinates.min(0)), masses @ (rows > coordinates.max(0))])

    def usable(self, points: np.ndarray) -> np.ndarray:
        """The coordinates of those points, as the first ladder's kernels see them, that a design may use."""
        return points

    def _spread_sample(self) -> Sample:
        return self.sample


class RowSpace(NativeSpace):
    """An `Empirical`."""

    @cached_property
    def ladders(self) -> list[list[Candidate]]:
        sketch = None if self.sketch is self.measure else self.sketch
        ladders = [
            [Candidate(InteractingFamily(self.spread, nu), self.sites, self.measure, sketch) for nu in _SMOOTHNESS]
        ]
        if self._taming[1].any():
            tamed: Any = [each and Empirical(self.tamed(each.points), each.weights) for each in (self.measure, sketch)]
            spread = np.where(self._taming[1] > 0, self.tamed(self.draws(SAMPLE_SIZE, 0)).std(0), self.spread)
            ladders.insert(0, [Candidate(InteractingFamily(spread, nu), self.tamed, *tamed) for nu in _SMOOTHNESS])
        return ladders

    @cached_property
    def sample(self) -> Sample:
        masses = masses_of(self.sketch)
        return Sample(self.sketch.points[masses > 0], masses[masses > 0])

    @cached_property
    def outposts(self) -> np.ndarray:
        return self.sample.coordinates

    def draws(self, count: int, seed: int) -> np.ndarray:
        # Every row once, the heavy ones sooner, and then again.
        masses = masses_of(self.given)
        rows = np.flatnonzero(masses)
        waits = np.random.default_rng(seed).exponential(size=len(rows)) / masses[rows]
        return self.given.points[np.resize(rows[np.argsort(waits)], count)]

    def usable(self, points: np.ndarray) -> np.ndarray:
        return self.outposts[cdist(points, self.tamed(self.outposts)).argmin(1)]

    def tamed(self, coordinates: np.ndarray) -> np.ndarray:
        """With each heavy-tailed column on a scale that is logarithmic far from its origin."""
        origins, units = self._taming
        return np.where(units > 0, np.arcsinh((coordinates - origins) / np.where(units > 0, units, 1)), coordinates)

    @cached_property
    def _taming(self) -> tuple[np.ndarray, np.ndarray]:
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

    def _spread_sample(self) -> Sample:
        return Sample(self.given.points, masses_of(self.given))


class ScoredSpace(RowSpace):
    """The draws say how mass is shared between modes. The scores correct them, and lower their sampling error."""

    is_exact = False

    @cached_property
    def tilt(self) -> Any:
        return stein_tilt(self.given.points, self.given.scores, masses_of(self.given))

    @cached_property
    def measure(self) -> Empirical:
        return Empirical(self.given.points, self.tilt.weights)

    def from_user(self, points: np.ndarray) -> np.ndarray:
        rows = self.given.points
        return rows[np.array([np.abs((rows - point) / self.spread).max(1).argmin() for point in points], int)]

    def sampling_error(self, weights_at: Callable[[np.ndarray], np.ndarray]) -> SamplingError:
        """Stein's identities are control variates for the model's predictions at the draws."""
        masses, effective = self.tilt.weights, self.tilt.effective
        identities = stein_identities(self.given.points, self.given.scores, masses, finer=True)
        identities = identities[:, : int(effective / _DRAWS_PER_IDENTITY)]
        offsets = masses @ identities
        some = np.flatnonzero(masses)[:: -(-np.count_nonzero(masses) // (4 * SAMPLE_SIZE))]
        shares = masses[some, None] / masses[some].sum()
        terms = np.sqrt(shares) * np.column_stack([np.ones(len(some)), identities[some] - offsets])
        predictions, inverse = np.sqrt(shares) * weights_at(self.given.points[some]).T, linalg.pinv(terms, rtol=1e-8)
        slopes, leverages = inverse @ predictions, (terms * inverse.T).sum(1, keepdims=True)
        influences = np.sqrt(shares) * (predictions - terms @ slopes) / (1 - leverages.clip(max=_MOST_LEVERAGE))
        covariance = influences.T @ influences / (effective * (shares**2).sum())
        # The residuals say nothing of the mass beyond the outermost draws, about one draw's share at each end.
        centred = predictions - np.sqrt(shares) * (np.sqrt(shares) * predictions).sum(0)
        return SamplingError(-offsets @ slopes[1:], covariance + centred.T @ centred * (2 / effective) ** 2)


class DensitySpace(RowSpace):
    """Its rows only seed the search, so it takes Stein kernels, which are one order rougher than their base."""

    has_sample = False

    @cached_property
    def ladders(self) -> list[list[Candidate]]:
        return [[Candidate(SteinFamily(self.spread, nu + 1), self.sites, self.measure) for nu in _SMOOTHNESS]]

    @cached_property
    def outposts(self) -> np.ndarray:
        return self.given.points[:0]

    def beyond(self, coordinates: np.ndarray) -> np.ndarray:
        return np.zeros((2, self.dim))

    def sites(self, coordinates: np.ndarray) -> np.ndarray:
        return np.hstack([coordinates, in_chunks(partial(_scores, self.given), coordinates)])

    def usable(self, points: np.ndarray) -> np.ndarray:
        """Less those where the density has fallen as far as a Gaussian's does at the edge."""
        heights = in_chunks(partial(_log_densities, self.given), np.vstack([points, self.given.points[:256]]))
        return points[heights[: len(points)] >= np.nanmax(heights) - special.chdtri(self.dim, EDGE) / 2]

    def fingerprint(self) -> np.ndarray:
        return np.append(super().fingerprint(), digest(self.sites(self.given.points[:8])))


def _kurtosis(column: np.ndarray) -> float:
    squares = ((column - column.mean()) / (np.ptp(column) or 1)) ** 2
    return float((squares**2).mean() / squares.mean() ** 2) if squares.any() else 0.0


@compiled
def _from_uniform(measure: Measure, u: Array) -> Array:
    return jax.vmap(measure.from_uniform)(u)


@compiled
def _scores(measure: Density, points: Array) -> Array:
    return jax.vmap(measure.score)(points)


@compiled
def _log_densities(measure: Density, points: Array) -> Array:
    return jax.vmap(measure.log_density)(points)
