"""The runs as a plain sample, on which an answer falls back where the ensemble is less sure than that."""

import numpy as np

from herdjax.integration.budget import TINY, Answer
from herdjax.integration.posterior import Posterior
from herdjax.integration.surrogate.atoms import Atoms
from herdjax.measures.charts import EDGE
from herdjax.numerics.sampling import effective_size

_NOISY = 1e-3  # of the variance: with more noise, as in a random count, values that repeat need not be f's own
_RAKES = 8
_BINS = np.array([1, _RAKES / 2, _RAKES - 1]) / _RAKES
_PROBE_MASS = 0.05  # of a run's share: only a probe is likely to lie in so little of an input's tail


class PlainSample:
    """Weights that undo what the design did to the runs: its probes, its wider draws and its forced levels."""

    def __init__(self, posterior: Posterior, nodes: np.ndarray) -> None:
        ensemble, space = posterior.ensemble, posterior.space
        runs, foreseen = ensemble.runs, ensemble.left_out.mean
        self.is_exact = posterior.covering is not None and space.is_listed_whole and not space.precision
        self._lacks_models = not ensemble.has_models and ensemble.varies.any()
        self.weights = posterior.covering if self.is_exact else _raked(posterior.unseen.coordinates, nodes)
        self.count = np.inf if self.is_exact else effective_size(self.weights)  # of independent draws as good
        self.noise_shares = np.zeros(len(runs))  # of the variance of each output's values
        for member, shares in ensemble.members:
            self.noise_shares[member.outputs] += (shares * member.amplitude)[:, 0] * member.model.noise
        self.noise_shares = self.noise_shares.clip(max=1)
        self.has_atoms = ensemble.varies & (np.diff(np.sort(runs)) == 0).any(1) & (self.noise_shares < _NOISY)
        self._atoms = {output: Atoms.of(runs[output], foreseen[output]) for output in np.flatnonzero(self.has_atoms)}
        # The share of each output's standard deviation that is not predicted.
        squares = ((runs - foreseen) / ensemble.sizes[:, None]) ** 2
        misses = np.sqrt(np.average(squares, axis=1, weights=self.weights[: runs.shape[1]]))
        self.unexplained = (misses / (self.deviation(ensemble.standard(posterior.runs)) + TINY)).clip(max=1)

    def blended(self, model: Answer, plain: Answer) -> Answer:
        """The surer one, or a mix where they are close. They share their runs, so neither makes the other surer."""
        with np.errstate(all="ignore"):
            trust = np.nan_to_num(1 / (1 + (model.std / plain.std) ** 4)) * (not self._lacks_models)
            mixed = Answer._make(trust * own + (1 - trust) * other for own, other in zip(model, plain, strict=True))
        return plain.where(trust == 0, mixed)

    def mean(self, terms: np.ndarray) -> np.ndarray:
        """Exact where the terms are all equal."""
        return terms[:, 0] + (terms - terms[:, :1]) @ self.weights

    def deviation(self, terms: np.ndarray) -> np.ndarray:
        return np.hypot.reduce((terms - self.mean(terms)[:, None]) * self.weights**0.5, axis=1)

    def snapped(self, values: np.ndarray) -> np.ndarray:
        """With those that are near a value that f repeats moved to it."""
        values = values.copy() if self._atoms else values
        for output, atoms in self._atoms.items():
            values[output] = atoms.snapped(values[output])
        return values


def _raked(coordinates: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Weights that give a few bins of each coordinate their mass, by iterative proportional fitting.

    The source is Deming and Stephan (1940). A Sobol' net fills the inner bins exactly, and so keeps equal weights.
    """
    count, margins = len(coordinates), []
    for column, reference in zip(coordinates.T, nodes.T, strict=True):
        edges = np.quantile(reference, [_PROBE_MASS / count, *_BINS, 1 - _PROBE_MASS / count])
        if len(levels := np.unique(reference)) <= _RAKES:
            edges = (levels[1:] + levels[:-1]) / 2
        masses = np.bincount(np.searchsorted(edges, reference), minlength=len(edges) + 1) / len(nodes) + EDGE
        margins.append((np.searchsorted(edges, column), masses))
    weights = np.ones(count)
    for bins, masses in margins * _RAKES:
        weights *= masses[bins] / np.bincount(bins, weights)[bins]
    return weights / weights.sum()
