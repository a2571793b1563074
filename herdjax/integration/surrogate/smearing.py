"""What the leave-one-out residuals would do to a probability, if each held all around its run.

A smooth model rounds off a kink or a jump, so all the runs beside one are missed on the same side. The paths do not
know that, and a run shows it only if it happens to cross the threshold. Spreading the residuals over the predictions
does, after Duan, "Smearing estimate: a nonparametric retransformation method" (1983). A run's *cell* is the nodes that
are nearest to it.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from herdjax.integration.ensemble import Ensemble
from herdjax.integration.surrogate.plain import PlainSample
from herdjax.integration.weighting import nearest_points


class Smearing:
    """Its errors are √Σ Δᵢ², where Δᵢ is the mass that enters the event when cell i moves by its run's residual."""

    def __init__(self, ensemble: Ensemble, plain: PlainSample, nodes: np.ndarray, predictions: np.ndarray) -> None:
        self._cells = nearest_points(ensemble.space, ensemble.coordinates, nodes)
        self._cell_count = len(ensemble.coordinates)
        residuals = ensemble.runs - plain.snapped(ensemble.left_out.mean)
        self._before = predictions
        self._after = plain.snapped(self._before + residuals[:, self._cells])

    def of_events(self, events: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        nodes = len(self._cells)
        masses = sparse.csr_array((np.full(nodes, 1 / nodes), (np.arange(nodes), self._cells)))
        return np.hypot.reduce((events(self._after) - events(self._before)) @ masses, axis=1)

    def of_thresholds(self, thresholds: np.ndarray) -> np.ndarray:
        """The same for the events f ≤ t, given rising thresholds in shape (thresholds, outputs)."""
        bins = len(thresholds) + 1

        def counts(values: np.ndarray, rising: np.ndarray) -> np.ndarray:
            return np.bincount(bins * self._cells + rising.searchsorted(values), minlength=bins * self._cell_count)

        def errors(before: np.ndarray, after: np.ndarray, rising: np.ndarray) -> np.ndarray:
            changes = (counts(after, rising) - counts(before, rising)).reshape(-1, bins).cumsum(1)
            return np.linalg.norm(changes[:, :-1], axis=0) / len(self._cells)

        return np.transpose(list(map(errors, self._before, self._after, thresholds.T)))
