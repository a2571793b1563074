"""Blocks whose inputs depend on each other and are not Gaussian: those of a copula, of a mixture and of rows."""

from typing import Any

import numpy as np

from herdjax.integration.spaces.coordinates import Block, Normal
from herdjax.integration.spaces.marginal import Marginal
from herdjax.integration.spaces.summaries import moments_of, on_host
from herdjax.measures import Empirical, GaussianMixture, Measure
from herdjax.measures.samples import with_padded_rows
from herdjax.numerics.sampling import normal_net

# Draws that stand in for a copula of discrete inputs, and the error that leaves, in standard deviations of f.
_DRAWS, _DRAWS_ERROR = 2**16, 1e-3


class Correlated(Block):
    """Marginals whose normal scores are correlated. The coordinates are those scores, whitened."""

    is_normal = True

    def __init__(self, marginals: list[Marginal], correlation: np.ndarray) -> None:
        self.marginals, self.dim = marginals, len(marginals)
        self.scores = Normal(np.zeros(self.dim), correlation)
        self.rank, self.whiten = self.scores.rank, self.scores.whiten

    def at_scores(self, scores: np.ndarray) -> np.ndarray:
        return np.column_stack([each.at_scores(column) for each, column in zip(self.marginals, scores.T, strict=True)])

    def to_scores(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([each.to_scores(column) for each, column in zip(self.marginals, points.T, strict=True)])

    def at_quantiles(self, coordinates: np.ndarray) -> np.ndarray:
        return self.at_scores(self.scores.at_quantiles(coordinates))

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.at_scores(self.scores.to_user(coordinates))

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return self.scores.from_user(self.to_scores(points))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, variances = (np.ravel(each) for each in zip(*(m.moments() for m in self.marginals), strict=True))
        return means, np.where(np.eye(self.dim), variances, np.nan)  # the covariances have no formula


class CorrelatedLevels(Correlated):
    """The same, where some are discrete. A level stands for a whole range of scores, so a point cannot be whitened.

    The coordinates are the scores themselves, a level's being that of the middle of its step, and `measure` is theirs.
    """

    precision = _DRAWS_ERROR

    def __init__(self, marginals: list[Marginal], correlation: np.ndarray) -> None:
        super().__init__(marginals, correlation)
        self.whiten, scores = np.eye(self.dim), self.scores.to_user(normal_net(_DRAWS, self.dim, 0))
        for each, column in zip(marginals, scores.T, strict=True):
            if each.is_lumpy:
                column[:] = each.snapped(column)
        self.measure = Empirical(*np.unique(scores, axis=0, return_counts=True))

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.at_scores(coordinates)

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return self.to_scores(points)


class Native(Block):
    """A mixture, rows, or any other measure with embeddings of its own. It keeps the user's units."""

    is_normal = False
    precision = 0.0

    def __init__(self, measure: Measure) -> None:
        self.measure: Any = on_host(measure.simplified())
        self.given, self.dim = self.measure, measure.dim
        self.mean, self.whiten = np.zeros(self.dim), np.eye(self.dim)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return moments_of(self.given) or (np.full(self.dim, np.nan), np.full((self.dim, self.dim), np.nan))


class Smoothed(Native):
    """SciPy's `gaussian_kde`, in coordinates that make its kernel N(0, I). Every product kernel then has a formula."""

    def __init__(self, kde: Any) -> None:
        rows, weights, self.dim = np.asarray(kde.dataset, float).T, np.asarray(kde.weights, float), kde.d
        covariance = np.atleast_2d(kde.covariance)
        self.kernel = Normal(np.average(rows, axis=0, weights=weights), covariance)
        self.mean, self.whiten = self.kernel.mean, self.kernel.whiten
        self.given = Empirical(rows, weights)
        padded = with_padded_rows(self.given)
        self.measure = GaussianMixture(padded.weights, self.kernel.from_user(padded.points), 1.0)

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.kernel.to_user(coordinates)

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return self.kernel.from_user(points)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean, between = super().moments()
        return mean, between + self.kernel.moments()[1]
