"""The runs as a plain sample: what an answer falls back on, and what the model is checked against."""

from typing import NamedTuple

import numpy as np
from scipy import special

from herdjax.integration.exact import covering_weights
from herdjax.integration.surrogate.atoms import Atoms
from herdjax.integration.surrogate.mixture import Mixture
from herdjax.measures.charts import EDGE

_EVEN_RATIO = 0.8  # of their errors, for a model to tie with the plain sample, which beats random draws on a net
_SKEW = 3.0  # over √n, added to the plain sample's error: one that has missed a tail also seems surer
_NOISY = 1e-3  # of the variance: with more noise, as in a random count, values that repeat need not be f's own
_RAKES = 8
_BINS = 1 / 8, 1 / 2, 7 / 8  # their edges, as shares of an input's mass: a Sobol' net fills these exactly
# Only a probe is likely to lie this many standard deviations past the last 1/n of an input, and in this share of it.
_PROBE_DISTANCE, _PROBE_MASS = 0.75, 0.02
_SIGNIFICANT = 2.5  # standard errors
_TAIL_SPAN = 2.0  # in log odds: about the last four runs


class Answer(NamedTuple):
    mean: np.ndarray
    std: np.ndarray


class PlainSample:
    """Weights that undo what the design did to the runs: its probes, its wider draws and its forced levels."""

    def __init__(self, mixture: Mixture, nodes: np.ndarray) -> None:
        posterior, space, self.runs = mixture.posterior, mixture.space, mixture.runs
        may_be_exact = posterior.noise == 0 and space.is_exact and space.is_listed_whole and not space.precision
        exact = covering_weights(space, posterior.coordinates) if may_be_exact else None
        self.is_exact, self._lacks_models = exact is not None, not posterior.has_models and posterior.varies.any()
        self.weights = _raked(posterior.coordinates, nodes) if exact is None else exact
        self.count = np.inf if self.is_exact else 1 / (self.weights @ self.weights)  # of independent draws as good
        residuals = self.runs - mixture.left_out[0]
        repeats = posterior.varies & (np.diff(np.sort(self.runs)) == 0).any(1) & (mixture.noise_shares < _NOISY)
        self._atoms = {
            output: Atoms.of(self.runs[output], mixture.left_out[0][output])
            for output in np.flatnonzero(repeats).tolist()
        }
        self.has_atoms = np.isin(np.arange(len(self.runs)), list(self._atoms))
        self.mirrored = self.snapped(self.runs - 2 * residuals)
        standard = (self.runs - self.runs[:, :1]) / mixture.sizes[:, None]
        squares = (residuals / mixture.sizes[:, None]) ** 2 @ self.weights
        self.unexplained = np.sqrt(squares / (self.deviation(standard) ** 2 + 1e-300)).clip(max=1)

    def blended(self, model: Answer, plain: Answer, doubt: np.ndarray | float = 0.0) -> Answer:
        """The surer one, or a mix where they are close. They share their runs, so neither makes the other surer.

        `doubt` widens the model's error bar without counting against its answer.
        """
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            trust = np.nan_to_num(1 / (1 + (model.std / plain.std / _EVEN_RATIO) ** 4))
            trust = np.where((plain.std == 0) | self._lacks_models, 0, trust)
            plain = Answer(plain.mean, plain.std * (1 + _SKEW / self.count**0.5))
            model = Answer(model.mean, np.hypot(model.std, np.minimum(doubt, plain.std)))
            mixed = [own + (1 - trust) * (other - own) for own, other in zip(model, plain, strict=True)]
        return Answer(*np.where(trust == 0, plain, np.where(trust == 1, model, mixed)))

    def deviation(self, terms: np.ndarray) -> np.ndarray:
        return np.sqrt((terms - (terms @ self.weights)[..., None]) ** 2 @ self.weights)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """`levels` has a column for each output, and so has the result."""
        order = np.argsort(self.runs)
        values, masses = np.take_along_axis(self.runs, order, 1), self.weights[order]
        rows = zip(levels.T, masses.cumsum(1), masses, values, strict=True)
        if self.is_exact:
            return np.transpose([each[np.searchsorted(tops[:-1], own - 1e-12)] for own, tops, _, each in rows])
        return np.transpose([_interpolated(own, tops - mass / 2, each) for own, tops, mass, each in rows])

    def bias(self, at_runs: np.ndarray, at_mirrored: np.ndarray) -> np.ndarray:
        """The model's error in the mean of some function of f, where the runs show one. Otherwise 0.

        If the model is right, each run is as likely as its mirror image in its leave-one-out prediction.
        """
        terms = self.weights * (at_runs - at_mirrored)
        return np.where(terms.sum(-1) ** 2 > _SIGNIFICANT**2 * (terms**2).sum(-1), np.abs(terms.sum(-1)), 0)

    def snapped(self, values: np.ndarray) -> np.ndarray:
        """With those that are near a value that f repeats moved to it."""
        values = values.copy() if self._atoms else values
        for output, atoms in self._atoms.items():
            values[output] = atoms.snapped(values[output])
        return values


def _interpolated(levels: np.ndarray, below: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Between order statistics, with exponential tails past the outermost that fall off as the last few runs do."""
    logits, known = special.logit(levels), special.logit(below.clip(1e-15, 1 - 1e-15))
    ends, inner = known[[0, -1]], known[[0, -1]] + [_TAIL_SPAN, -_TAIL_SPAN]
    low, high = np.abs(np.interp(inner, known, rising) - rising[[0, -1]]) / _TAIL_SPAN
    beyond = logits - logits.clip(*ends)
    return np.interp(logits, known, rising) + beyond * np.where(beyond < 0, low, high)


def _raked(coordinates: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Weights that give a few bins of each coordinate their mass, by iterative proportional fitting."""
    count, margins = len(coordinates), []
    for column, reference in zip(coordinates.T, nodes.T, strict=True):
        bins, tails = np.quantile(reference, _BINS), np.array([min(1 / count, _BINS[0]), _PROBE_MASS / count])
        margin = _PROBE_DISTANCE * reference.std() * np.array([1, 0])
        low, high = (np.quantile(reference, tails) - margin).min(), (np.quantile(reference, 1 - tails) + margin).max()
        edges = np.concatenate([[low], bins, [high]])
        masses = np.bincount(np.searchsorted(edges, reference), minlength=len(edges) + 1) / len(nodes) + EDGE
        margins.append((np.searchsorted(edges, column), masses))
    weights = np.ones(count)
    for bins, masses in margins * _RAKES:
        weights *= masses[bins] / np.bincount(bins, weights)[bins]
    return weights / weights.sum()
