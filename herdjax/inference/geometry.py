"""The runs, the cell of them that a mode owns, and the coordinates in which its model sees them."""

import enum
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.inference.priors import Prior
from herdjax.numerics.importance import moments
from herdjax.numerics.whitening import SINGULAR, PrincipalAxes, correlations

_FARTHEST = 1e6  # posterior deviations: the kernel takes the fourth power of a site


class Purpose(enum.IntEnum):
    """Why a point was run. It is the first number of the point's note, so files hold these values."""

    UNKNOWN = 0  # the user's own, or from a file that has no notes
    COVER = 1  # from the prior, or from the user's start
    REFINE = 2  # to improve a mode's model
    CLIMB = 3  # the note goes on with the numbers of the climb and of its step
    CHECK = 4  # the note goes on with the distribution that it was drawn from: see `check.draw_checks`


Noted = tuple[np.ndarray, np.ndarray]  # a point in standard coordinates, and its note


class Runs(NamedTuple):
    points: np.ndarray  # in standard coordinates
    values: np.ndarray  # of the log-likelihood
    log_prior: np.ndarray
    notes: np.ndarray  # padded with zeros

    def where(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(each[rows] for each in self))

    @property
    def purposes(self) -> np.ndarray:
        return self.notes[:, 0]

    def of_climb(self, number: int) -> np.ndarray:
        return (self.purposes == Purpose.CLIMB) & (self.notes[:, 1] == number)

    def depths(self) -> np.ndarray:
        """How far the log posterior is below the best run's."""
        heights = self.values - self.values.max() + self.log_prior
        return heights.max() - heights


class Cell(NamedTuple):
    """A point belongs to the mode that it is the fewest standard deviations from."""

    centre: np.ndarray
    root: np.ndarray  # of the mode's covariance

    def distances(self, points: np.ndarray, prior: Prior) -> np.ndarray:
        """Their squares."""
        return (((prior.unwrapped(points, self.centre) - self.centre) @ np.linalg.inv(self.root).T) ** 2).sum(-1)


class Frame(NamedTuple):
    """The map from standard coordinates to a model's sites, which are whitened by the posterior."""

    prior: Prior
    in_own_units: bool  # whether it whitens the user's units, or the coordinates of the prior's charts
    centre: np.ndarray
    whiten: np.ndarray

    @classmethod
    def of(cls, prior: Prior, in_own_units: bool, points: np.ndarray, weights: np.ndarray) -> Self:
        centre, covariance = moments(prior.sites(points, in_own_units), weights)
        covariance += np.diag(prior.grain**2 + (1e-15 * centre) ** 2 + 1e-300)
        return cls(prior, in_own_units, centre, whitening(covariance))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return ((self.prior.sites(points, self.in_own_units) - self.centre) @ self.whiten).clip(-_FARTHEST, _FARTHEST)


def whitening(covariance: np.ndarray) -> np.ndarray:
    """The matrix that whitens rows from the right, and keeps each new axis nearest to its own parameter."""
    matrix, units = correlations(covariance)
    axes = PrincipalAxes.of(matrix)
    return axes.stretch(axes.variances.clip(SINGULAR) ** -0.5) / units[:, None]


def are_among(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each point is one of the others, but for the rounding of a trip through the user's units."""
    return (cdist(points, others) < 1e-9).any(1)
