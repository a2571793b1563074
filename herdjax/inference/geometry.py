"""Where a mode lies, and the coordinates in which its model sees the runs."""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.inference.priors import Prior, Units
from herdjax.numerics.importance import moments
from herdjax.numerics.whitening import SINGULAR, PrincipalAxes, correlations

_FARTHEST = 1e6  # posterior deviations: the kernel takes the fourth power of a site


class Cell(NamedTuple):
    """An ellipsoid round a mode's best run."""

    centre: np.ndarray
    root: np.ndarray  # of the mode's covariance

    def unwrapped(self, points: np.ndarray, prior: Prior) -> np.ndarray:
        """Each moved by whole turns to the side nearer the ellipsoid, so that a slanting ridge stays in one piece."""
        if not prior.is_periodic.any():
            return points
        sides = (near := prior.unwrapped(points, self.centre)), prior.across_seam(near, self.centre)
        return np.where(np.less_equal(*map(self._squares, sides))[..., None], *sides)

    def distances(self, points: np.ndarray, prior: Prior) -> np.ndarray:
        """Their squares."""
        return self._squares(self.unwrapped(points, prior))

    def holds(self, points: np.ndarray, prior: Prior) -> np.ndarray:
        """Whether each is as near as nearly all of a Gaussian's mass is."""
        return self.distances(points, prior) < 2 * prior.dim + 8

    def _squares(self, points: np.ndarray) -> np.ndarray:
        return (((points - self.centre) @ np.linalg.inv(self.root).T) ** 2).sum(-1)


class Basis(NamedTuple):
    """The coordinates in which a model sees the runs. It has a lengthscale for each, so their directions matter."""

    units: Units = Units.CHARTS
    # If not, each axis stays near one parameter. A thin ridge that bends is rough along its length and smooth across.
    is_principal: bool = False


class Frame(NamedTuple):
    """The map from standard coordinates to a model's sites, which are whitened by the posterior."""

    prior: Prior
    basis: Basis
    centre: np.ndarray
    whiten: np.ndarray

    @classmethod
    def of(cls, prior: Prior, basis: Basis, points: np.ndarray, weights: np.ndarray) -> Self:
        centre, covariance = moments(prior.sites(points, basis.units), weights)
        covariance += np.diag(prior.grain**2 + (1e-15 * centre) ** 2 + 1e-300)
        whiten = whitening(covariance)
        if basis.is_principal:
            # The axes are those of the posterior as a share of the prior, with signs that last from fit to fit.
            shares = moments(points, weights)[1].diagonal() / covariance.diagonal()
            axes = np.linalg.svd(np.linalg.inv(whiten) * np.sqrt(shares))[0]
            whiten = whiten @ axes * np.copysign(1, axes.sum(0))
        return cls(prior, basis, centre, whiten)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return ((self.prior.sites(points, self.basis.units) - self.centre) @ self.whiten).clip(-_FARTHEST, _FARTHEST)


def whitening(covariance: np.ndarray) -> np.ndarray:
    """The matrix that whitens rows from the right, and keeps each new axis nearest to its own parameter."""
    matrix, units = correlations(covariance)
    axes = PrincipalAxes.of(matrix)
    return axes.stretch(axes.variances.clip(SINGULAR) ** -0.5) / units[:, None]


def are_among(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each point is one of the others, but for the rounding of a trip through the user's units."""
    return (cdist(points, others) < 1e-9).any(1)
