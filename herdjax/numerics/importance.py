"""Adaptive importance sampling from a mixture of Student's t distributions.

Draws x from a proposal q, with weights p(x) / q(x), stand for a density p that is known up to a constant. To adapt q,
draw from it, flatten the weights until enough of them count (`softened`), fit the mixture to the weighted draws
(`Proposal.fitted`), and repeat. The fit is by EM, as in Cappé, Douc, Guillin, Marin and Robert, "Adaptive importance
sampling in general mixture classes" (2008). Wide components that are never fitted keep the weights bounded where the
fit has missed some mass: the defensive mixtures of Hesterberg (1995).
"""

import functools
from typing import NamedTuple, Self

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from herdjax.numerics.sampling import effective_size, normal_net, resampled

_FREEDOM = 6  # tails heavy enough for most posteriors, at little cost for a Gaussian one
_NET_SIZE = 2**16
_MOST_COMPONENTS, _FITTING_DRAWS, _EM_STEPS = 8, 768, 4
# Shares of the draws: the fitted mixture, one component twice as wide as the whole, the prior, and those at good runs.
_FITTED, _WIDE, _PRIOR, _AT_RUNS = 0.7, 0.15, 0.03, 0.12
_LEVELLED = 0.25  # of the fitted mixture's draws go equally to its components, so that small ones can grow
_THINNEST = 0.01  # of the whole variance in any direction: added to what the components are shrunk towards
_DRAWS_FOR_COMPONENT, _DRAWS_FOR_SHAPE = 4, 8  # effective ones for each dimension: in a mixture, and for the whole
_SOFTENINGS = 0.7 ** np.arange(80)  # powers of the weights, down to one that flattens 1e12 nats


class Proposal(NamedTuple):
    """A mixture, with a row of each array for each component."""

    shares: np.ndarray
    means: np.ndarray
    roots: np.ndarray  # the lower Cholesky factor of each component's scale matrix

    @classmethod
    def standard(cls, dim: int) -> Self:
        return cls(np.ones(1), np.zeros((1, dim)), np.eye(dim)[None])

    @classmethod
    def fitted(
        cls, draws: np.ndarray, weights: np.ndarray, rng: np.random.Generator, most: int = _MOST_COMPONENTS
    ) -> Self:
        """By a few steps of EM, with each covariance shrunk towards their average."""
        rows, counts = resampled_counts(weights, _FITTING_DRAWS, rng)
        weights, dim, size = counts / _FITTING_DRAWS, draws.shape[1], effective_size(counts / _FITTING_DRAWS)
        mean, covariance = moments(draws[rows], weights)
        root = np.linalg.cholesky(covariance + np.diag(1e-10 * covariance.diagonal() + 1e-24))
        whitened = (draws[rows] - mean) @ np.linalg.inv(root).T
        count = int(np.clip(size / (_DRAWS_FOR_COMPONENT * (dim + 1)), 1, most))
        centres = whitened[rng.choice(len(rows), count, replace=False, p=weights)]
        logs = -cdist(centres, whitened, "sqeuclidean")
        for _ in range(_EM_STEPS):
            masses = special.softmax(logs, axis=0) * weights + 1e-300
            shares = masses.sum(1)
            centres = masses @ whitened / shares[:, None]
            offsets = whitened - centres[:, None]
            scatters = (offsets * masses[..., None]).mT @ offsets
            pooled = (dim + 2) * (scatters.sum(0) + _THINNEST * np.eye(dim))
            roots = np.linalg.cholesky((size * scatters + pooled) / (size * shares + dim + 2)[:, None, None])
            squares = ((offsets @ np.linalg.inv(roots).mT) ** 2).sum(2)
            logs = (np.log(shares) - _log_volumes(roots))[:, None] - squares / 2
        return cls(shares, mean + centres @ root.T, root @ roots)

    @property
    def local_root(self) -> np.ndarray:
        """Of the average covariance within a component: the width of the mass, whatever its extent."""
        return np.linalg.cholesky(np.einsum("k,kij,klj->il", self.shares, self.roots, self.roots))

    def guarded(self, runs: np.ndarray) -> Self:
        """With components for mass that it may have lost: further out, anywhere in the prior, and at these runs."""
        local, (mean, between) = self.local_root, moments(self.means, self.shares)
        whole = np.linalg.cholesky(local @ local.T + between)
        levelled = (1 - _LEVELLED) * self.shares + _LEVELLED / len(self.shares)
        shares = np.concatenate([_FITTED * levelled, [_WIDE, _PRIOR], np.full(len(runs), _AT_RUNS) / len(runs)])
        roots = np.array([*self.roots, 2 * whole, np.eye(len(mean)), *[local] * len(runs)])
        return type(self)(shares / shares.sum(), np.vstack([self.means, mean, 0 * mean, runs]), roots)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A power of two of Sobol' points, turned at random, and the log density that they follow."""
        dim, ends = self.means.shape[1], np.round(count * self.shares.cumsum()).astype(int)
        standard = _student_net(dim).reshape(-1, count, dim)[rng.integers(_NET_SIZE // count)]
        parts = np.split(standard @ np.linalg.qr(rng.normal(size=(dim, dim)))[0], ends[:-1])
        draws = np.vstack(
            [mean + part @ root.T for mean, root, part in zip(self.means, self.roots, parts, strict=True)]
        )
        return draws, self._replace(shares=np.diff(ends, prepend=0) / count).log_density(draws)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        dim, volumes = points.shape[1], _log_volumes(self.roots)
        power, total = (_FREEDOM + dim) / 2, np.full(len(points), 1e-300)
        heights = self.shares * np.exp(volumes.min() - volumes)
        for height, mean, inverse in zip(heights, self.means, np.linalg.inv(self.roots), strict=True):
            whitened = (points - mean) @ inverse.T
            total += height * (1 + np.einsum("ij,ij->i", whitened, whitened) / _FREEDOM) ** -power
        constant = special.gammaln(power) - special.gammaln(_FREEDOM / 2) - dim / 2 * np.log(_FREEDOM * np.pi)
        return np.log(total) + constant - volumes.min()


def moments(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = weights @ points
    return mean, (points - mean).T * weights @ (points - mean)


def log_sum(logs: np.ndarray) -> float:
    return float(np.logaddexp.reduce(logs))


def softened(logs: np.ndarray, dim: int) -> np.ndarray:
    """Weights from their logs, flattened until enough of them count to give a covariance in this dimension."""
    for power in _SOFTENINGS:
        if effective_size(weights := special.softmax(power * logs)) > _DRAWS_FOR_SHAPE * (dim + 2):
            break
    return weights


def resampled_counts(weights: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The rows that systematic resampling picks, and how often."""
    return np.unique(resampled(weights, count, rng.random()), return_counts=True)


def _log_volumes(roots: np.ndarray) -> np.ndarray:
    return np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(1)


@functools.lru_cache(4)
def _student_net(dim: int) -> np.ndarray:
    normals = normal_net(_NET_SIZE, dim + 1, 0)
    grid = np.linspace(-6.5, 6.5, 2049)  # the quantiles of χ² are slow, and smooth in the normal quantile
    scales = np.sqrt(_FREEDOM / special.chdtri(_FREEDOM, special.ndtr(grid)))
    return normals[:, 1:] * np.interp(normals[:, :1], grid, scales)
