"""The runs as a plain sample, which answers for the share of an output that the ensemble cannot predict."""

from typing import Any

import numpy as np

from herdjax.gp.conditioning import TINY
from herdjax.integration.models.warps import Range
from herdjax.integration.posterior import Posterior
from herdjax.integration.surrogate.atoms import Atoms
from herdjax.integration.weighting import sample_weights
from herdjax.measures.charts import EDGE
from herdjax.numerics.sampling import effective_size

_NOISY = 1e-3  # of the variance: with more noise, as in a random count, values that repeat need not be f's own


class PlainSample:
    """Its weights undo what the design did to the runs: its probes, its wider draws and its forced levels."""

    def __init__(self, posterior: Posterior, nodes: np.ndarray) -> None:
        ensemble, space = posterior.ensemble, posterior.space
        runs, foreseen = ensemble.runs, ensemble.left_out.mean
        self.is_exact = posterior.covering is not None and space.is_listed_whole and not space.precision
        weights: Any = (
            posterior.covering if self.is_exact else sample_weights(space, posterior.unseen.coordinates, nodes)
        )
        self.weights = weights
        self.count = np.inf if self.is_exact else effective_size(self.weights)  # of independent draws as good
        noise = ensemble.joined((member.amplitude * member.model.noise for member in ensemble.members), others=0)[:, 0]
        self.noise_shares = noise.clip(max=1)  # of the variance of each output's values
        self.has_atoms = ensemble.varies & (np.diff(np.sort(runs)) == 0).any(1) & (noise < _NOISY)
        self._atoms = {output: Atoms.of(runs[output], foreseen[output]) for output in np.flatnonzero(self.has_atoms)}

        def unexplained(values: np.ndarray, predictions: np.ndarray) -> np.ndarray:
            """The share of each row's variance that the predictions miss, for another reason than noise."""
            count = predictions.shape[1]
            misses = np.average((values[:, :count] - predictions) ** 2, axis=1, weights=weights[:count] + EDGE)
            misses = (misses / (self.deviation(values) ** 2 + TINY)).clip(max=1)
            return np.where(
                ensemble.varies & ensemble.has_models, (misses - noise).clip(0) * (1 - self.noise_shares), 1
            )

        self.unexplained = unexplained(ensemble.standard(posterior.runs), ensemble.standard(foreseen))
        # A threshold's chance depends only on the order of the values. The share of noise in their ranks is unknown.
        ranks = [_ranks(*each, weights) for each in zip(posterior.runs, self.snapped(foreseen), strict=True)]
        self.unexplained_ranks = (
            self.unexplained if ensemble.noise else unexplained(*map(np.array, zip(*ranks, strict=True)))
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


def _ranks(values: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight below each value, with half of its own, and the same interpolated at each prediction."""
    places, labels = np.unique(values, return_inverse=True)
    masses = np.bincount(labels, weights)
    below = masses.cumsum() - masses / 2
    return below[labels], np.interp(predictions, places, below)
