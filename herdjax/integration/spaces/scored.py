"""Spaces for a density that is known by its scores, at some draws or everywhere."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy import linalg, special

from herdjax.integration.budget import ROUNDING
from herdjax.integration.models.families import SMOOTHNESS, SteinFamily
from herdjax.integration.models.model import Candidate, Model
from herdjax.integration.spaces.base import SamplingError
from herdjax.integration.spaces.rows import RowSpace
from herdjax.measures import Density, Empirical
from herdjax.measures.charts import EDGE
from herdjax.measures.coordinates import SAMPLE_SIZE
from herdjax.measures.host import at_each
from herdjax.numerics.moments import Sample
from herdjax.stein import stein_identities, stein_tilt

_MOST_LEVERAGE = 0.9  # a draw that the regression fits by itself has a residual of mere rounding
_DRAWS_PER_IDENTITY = 20  # with fewer, a regression on the identities would fit the draws' noise


class ScoredSpace(RowSpace):
    """The draws say how mass is shared between modes. The scores correct them, and lower their sampling error."""

    is_exact = False

    @cached_property
    def tilt(self) -> Any:
        return stein_tilt(self.standard.points, self.standard.scores, self.standard.rule().masses)

    @cached_property
    def measure(self) -> Empirical:
        return Empirical(self.standard.points, self.tilt.weights)

    @cached_property
    def support(self) -> Sample:
        return self.measure.support()

    @property
    def measure_error(self) -> float:
        return self.tilt.effective**-0.5

    def from_user(self, points: np.ndarray) -> np.ndarray:
        rows = self.standard.points
        return rows[np.array([np.abs((rows - point) / self.spread).max(1).argmin() for point in points], int)]

    def sampling_error(self, model: Model) -> SamplingError:
        """Stein's identities are control variates for the model's predictions at the draws."""
        masses, effective = self.tilt.weights, self.tilt.effective
        identities = stein_identities(self.standard.points, self.standard.scores, masses, finer=True)
        identities = identities[:, : int(effective / _DRAWS_PER_IDENTITY)]
        offsets = masses @ identities
        some = np.flatnonzero(masses)[:: -(-np.count_nonzero(masses) // (4 * SAMPLE_SIZE))]
        shares = masses[some, None] / masses[some].sum()
        terms = np.sqrt(shares) * np.column_stack([np.ones(len(some)), identities[some] - offsets])
        predictions = np.sqrt(shares) * model.conditioned.weights(model.cross(self.standard.points[some])).T
        inverse = linalg.pinv(terms, rtol=ROUNDING)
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
    def model_sequences(self) -> list[list[Candidate]]:
        return [[Candidate(SteinFamily(self.spread, nu + 1), self.sites, self.measure) for nu in SMOOTHNESS]]

    @cached_property
    def tail_points(self) -> np.ndarray:
        return self.standard.points[:0]

    def beyond(self, coordinates: np.ndarray) -> np.ndarray:
        return np.zeros((2, self.dim))

    def sites(self, coordinates: np.ndarray) -> np.ndarray:
        return np.hstack([coordinates, at_each(self.standard, "score", coordinates)])

    def usable(self, points: np.ndarray) -> np.ndarray:
        """Less those where the density has fallen as far as a Gaussian's does at the edge."""
        heights = at_each(self.standard, "log_density", np.vstack([points, self.standard.points[:256]]))
        return points[heights[: len(points)] >= np.nanmax(heights) - special.chdtri(self.dim, EDGE) / 2]

    def traced(self, sites: Any) -> Any:
        return Partial(_with_scores, self.standard)


def _with_scores(density: Density, coordinates: Array) -> Array:
    return jnp.hstack([coordinates, jax.vmap(density.score)(coordinates)])
