"""The runs as a plain sample: what an answer falls back on, and what the model is checked against."""

from typing import NamedTuple

import numpy as np

from herdjax.integration.exact import covering_weights
from herdjax.integration.spaces.base import EDGE
from herdjax.integration.surrogate.mixture import Mixture
from herdjax.integration.unseen import is_event

_RAKES = 8
_BINS = 1 / 8, 1 / 2, 7 / 8  # their edges, as shares of an input's mass: a Sobol' net fills these exactly
_PROBE_DISTANCE = 0.75  # standard deviations past the last 1/n of an input, where only a probe is likely to be
_SIGNIFICANT = 2.5  # standard errors
_ATOM_REACH = 2.0  # times the typical error in predicting the runs that have a repeated value


class Answer(NamedTuple):
    mean: np.ndarray
    std: np.ndarray


def blended(model: Answer, plain: Answer) -> Answer:
    """By their precisions. They come from the same runs, so neither makes the other surer."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        trust = np.where(plain.std == 0, 0, np.nan_to_num(1 / (1 + (model.std / plain.std) ** 2)))
        moved = [plain_part + trust * (own - plain_part) for own, plain_part in zip(model, plain, strict=True)]
    return Answer(*np.where(trust == 0, plain, np.where(trust == 1, model, moved)))


class PlainSample:
    """Weights that undo what the design did to the runs: its probes, its wider draws and its forced levels."""

    def __init__(self, mixture: Mixture, nodes: np.ndarray) -> None:
        posterior, space, self.runs = mixture.posterior, mixture.space, mixture.runs
        may_be_exact = posterior.noise == 0 and space.is_exact and space.is_listed_whole
        exact = covering_weights(space, posterior.coordinates) if may_be_exact else None
        self.is_exact = exact is not None
        self.weights = _raked(posterior.coordinates, nodes) if exact is None else exact
        self.count = np.inf if self.is_exact else 1 / (self.weights @ self.weights)  # of independent draws as good
        residuals = self.runs - mixture.left_out[0]
        self._atoms = {
            output: _Atoms.of(self.runs[output], residuals[output])
            for output in np.flatnonzero(posterior.varies & (np.diff(np.sort(self.runs)) == 0).any(1)).tolist()
        }
        self.has_atoms = np.isin(np.arange(len(self.runs)), list(self._atoms))
        self.mirrored = self.snapped(self.runs - 2 * residuals)
        standard = (self.runs - self.runs[:, :1]) / mixture.sizes[:, None]
        squares = (residuals / mixture.sizes[:, None]) ** 2 @ self.weights
        self.unexplained = np.sqrt(squares / (self.deviation(standard) ** 2 + 1e-300)).clip(max=1)

    def deviation(self, terms: np.ndarray) -> np.ndarray:
        return np.sqrt((terms - (terms @ self.weights)[..., None]) ** 2 @ self.weights)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """`levels` has a column for each output, and so has the result."""
        order = np.argsort(self.runs)
        values, masses = np.take_along_axis(self.runs, order, 1), self.weights[order]
        rows = zip(levels.T, masses.cumsum(1), masses, values, strict=True)
        if self.is_exact:
            return np.transpose([each[np.searchsorted(tops[:-1], own - 1e-12)] for own, tops, _, each in rows])
        return np.transpose([np.interp(own, tops - mass / 2, each) for own, tops, mass, each in rows])

    def bias(self, at_runs: np.ndarray, at_mirrored: np.ndarray) -> np.ndarray:
        """The model's error in the mean of some function of f, where the runs show one. Otherwise 0.

        If the model is right, each run is as likely as its mirror image in its leave-one-out prediction.
        """
        terms = self.weights * (at_runs - at_mirrored)
        return np.where(terms.sum(-1) ** 2 > _SIGNIFICANT**2 * (terms**2).sum(-1), np.abs(terms.sum(-1)), 0)

    def snapped(self, values: np.ndarray) -> np.ndarray:
        """A smooth model never quite hits a value that f repeats, such as 0 or True. So those near it are moved to it."""
        values = values.copy() if self._atoms else values
        for output, atoms in self._atoms.items():
            values[output] = atoms.snapped(values[output])
        return values


class _Atoms(NamedTuple):
    places: np.ndarray
    reach: float
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray, residuals: np.ndarray) -> "_Atoms":
        places, counts = np.unique(values, return_counts=True)
        if is_event(values[:, None])[0]:
            return cls(places, np.inf, places[0], places[-1])
        # An end that three runs share is a floor or a ceiling.
        low, high = np.where(counts[[0, -1]] > 2, places[[0, -1]], [-np.inf, np.inf])
        reach = _ATOM_REACH * np.abs(residuals[np.isin(values, places[counts > 1])]).mean()
        return cls(places[counts > 1], reach, low, high)

    def snapped(self, values: np.ndarray) -> np.ndarray:
        nearest = self.places[np.searchsorted((self.places[1:] + self.places[:-1]) / 2, values)]
        return np.where(np.abs(values - nearest) <= self.reach, nearest, values.clip(self.low, self.high))


def _raked(coordinates: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Weights that give a few bins of each coordinate their mass, by iterative proportional fitting."""
    count, margins = len(coordinates), []
    for column, reference in zip(coordinates.T, nodes.T, strict=True):
        edges = np.quantile(reference, [min(1 / count, _BINS[0]), *_BINS, max(1 - 1 / count, _BINS[-1])])
        edges[[0, -1]] += _PROBE_DISTANCE * reference.std() * np.array([-1, 1])
        masses = np.bincount(np.searchsorted(edges, reference), minlength=len(edges) + 1) / len(nodes) + EDGE
        margins.append((np.searchsorted(edges, column), masses))
    weights = np.ones(count)
    for bins, masses in margins * _RAKES:
        weights *= masses[bins] / np.bincount(bins, weights)[bins]
    return weights / weights.sum()
