"""The runs, the cell of them that a mode owns, and the coordinates in which its model sees them."""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.inference.priors import Prior
from herdjax.numerics.importance import moments
from herdjax.numerics.whitening import SINGULAR, PrincipalAxes, correlations

_FARTHEST = 1e6  # posterior deviations: the kernel takes the fourth power of a site


class Runs(NamedTuple):
    points: np.ndarray  # in standard coordinates
    values: np.ndarray
    log_prior: np.ndarray

    def where(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(each[rows] for each in self))

    def depths(self, beta: float = 1.0) -> np.ndarray:
        """How far the tempered log posterior is below the best run's."""
        heights = beta * (self.values - self.values.max()) + self.log_prior
        return heights.max() - heights


class Cell(NamedTuple):
    """A point belongs to the mode that it is the fewest standard deviations from."""

    centre: np.ndarray
    whiten: np.ndarray

    def distances(self, points: np.ndarray) -> np.ndarray:
        return (((points - self.centre) @ self.whiten.T) ** 2).sum(-1)


class Frame(NamedTuple):
    """Sites that are whitened by the posterior."""

    prior: Prior
    in_own_units: bool
    centre: np.ndarray
    whiten: np.ndarray

    @classmethod
    def of(cls, prior: Prior, in_own_units: bool, points: np.ndarray, weights: np.ndarray) -> Self:
        centre, covariance = moments(prior.sites(points, in_own_units), weights)
        covariance += np.diag(prior.grain**2 + (1e-15 * centre) ** 2 + 1e-300)
        matrix, units = correlations(covariance)
        axes = PrincipalAxes.of(matrix)
        # The symmetric root keeps each site nearest to its parameter, so that lengthscales carry over between stages.
        return cls(prior, in_own_units, centre, axes.stretch(axes.variances.clip(SINGULAR) ** -0.5) / units[:, None])

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return ((self.prior.sites(points, self.in_own_units) - self.centre) @ self.whiten).clip(-_FARTHEST, _FARTHEST)


def is_among(point: np.ndarray, points: np.ndarray) -> bool:
    """But for the rounding of a trip through the user's units."""
    return bool((cdist(point[None], points) < 1e-6).any())
