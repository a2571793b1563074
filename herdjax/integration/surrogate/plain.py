"""The runs as a plain sample, which answers for the share of an output that the ensemble cannot predict."""

from typing import Any

import numpy as np

from herdjax.gp.conditioning import TINY
from herdjax.integration.models.warps import Range
from herdjax.integration.posterior import Posterior
from herdjax.integration.spaces import Space
from herdjax.integration.surrogate.atoms import Atoms
from herdjax.integration.unseen import nearest_masses
from herdjax.measures.charts import EDGE
from herdjax.numerics.moments import Sample
from herdjax.numerics.sampling import effective_size

_NOISY = 1e-3  # of the variance: with more noise, as in a random count, values that repeat need not be f's own
_RAKES = 8
_BINS = np.array([1, _RAKES / 2, _RAKES - 1]) / _RAKES
_PROBE_MASS = 0.05  # of a run's share: only a probe is likely to lie in so little of an input's tail


class PlainSample:
    """Its weights undo what the design did to the runs: its probes, its wider draws and its forced levels."""

    def __init__(self, posterior: Posterior, nodes: np.ndarray) -> None:
        ensemble, space = posterior.ensemble, posterior.space
        runs, foreseen = ensemble.runs, ensemble.left_out.mean
        self.is_exact = posterior.covering is not None and space.is_listed_whole and not space.precision
        self.weights: Any = (
            posterior.covering if self.is_exact else _weights(space, posterior.unseen.coordinates, nodes)
        )
        self.count = np.inf if self.is_exact else effective_size(self.weights)  # of independent draws as good
        noise = np.zeros(len(runs))
        for member, shares in ensemble.members:
            noise[member.outputs] += (shares * member.amplitude)[:, 0] * member.model.noise
        self.noise_shares = noise.clip(max=1)  # of the variance of each output's values
        self.has_atoms = ensemble.varies & (np.diff(np.sort(runs)) == 0).any(1) & (noise < _NOISY)
        self._atoms = {output: Atoms.of(runs[output], foreseen[output]) for output in np.flatnonzero(self.has_atoms)}
        squares = ((runs - foreseen) / ensemble.sizes[:, None]) ** 2
        misses = np.average(squares, axis=1, weights=self.weights[: runs.shape[1]] + EDGE)
        misses = (misses / (self.deviation(ensemble.standard(posterior.runs)) ** 2 + TINY)).clip(max=1)
        # The share of each output's variance that leave-one-out predictions miss, for another reason than noise.
        self.unexplained = np.where(
            ensemble.varies & ensemble.has_models, (misses - noise).clip(0) * (1 - self.noise_shares), 1
        )
        self.range = Range.of(posterior.runs, self.unexplained)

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

    def believed(self, values: np.ndarray) -> np.ndarray:
        """Snapped, and beyond the runs only as far as the ensemble has earned."""
        return self.snapped(self.range.drawn_back(values))


def _weights(space: Space, coordinates: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The mass that is nearest to each run, raked until a few bins of each coordinate have their own mass.

    In many dimensions the central runs are nearest to too much. Raking is Deming and Stephan's (1940) iterative
    proportional fitting.
    """
    weights = nearest_masses(space, coordinates, Sample(nodes, np.full(len(nodes), 1 / len(nodes)))) + EDGE
    count, margins = len(coordinates), []
    for column, reference in zip(coordinates.T, nodes.T, strict=True):
        edges = np.quantile(reference, [_PROBE_MASS / count, *_BINS, 1 - _PROBE_MASS / count])
        if len(levels := np.unique(reference)) <= _RAKES:
            edges = (levels[1:] + levels[:-1]) / 2
        masses = np.bincount(np.searchsorted(edges, reference), minlength=len(edges) + 1) / len(nodes) + EDGE
        margins.append((np.searchsorted(edges, column), masses))
    for bins, masses in margins * _RAKES:
        weights *= masses[bins] / np.bincount(bins, weights)[bins]
    return weights / weights.sum()
