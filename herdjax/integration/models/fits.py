"""Which models to fit to one table of values."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from herdjax.integration.models.model import Candidate, Model, Noise

LEADING_OUTPUTS = 8  # how many outputs get log parameters of their own
POOR_ERROR = 0.5  # a model whose leave-one-out residuals have this share of the variance has learnt little
TRUSTED_ERROR = 0.1  # and one that leaves only this share has learnt most of what there is
_WILD = 2  # times the least share that a stationary kernel leaves
_GOOD_ERROR = 0.01  # only a model that predicts this well says how a similar problem should be modelled
_CLEAR_LEAD = 2.0  # in log evidence: a rougher kernel that has lost by this much is not fitted to a similar problem
_PLATEAU_SHARE = 1 / 8  # of the values repeat others: more than symmetry or rounding would explain


class Standardised(NamedTuple):
    values: np.ndarray  # (n, outputs), of mean 0 and variance 1
    centre: np.ndarray
    scale: np.ndarray


def standardised(values: np.ndarray) -> Standardised:
    # Subtracting a value first is exact for close values, and the first division keeps the squares in range.
    offsets = values - values[0]
    extent = np.abs(offsets).max(0)
    scale = extent * (offsets / extent).std(0)
    return Standardised((offsets - offsets.mean(0)) / scale, values[0] + offsets.mean(0), scale)


class Fits:
    """Models of values of shape (n, outputs), each output having mean 0 and variance 1. Needs x64 on.

    Each of `model_sequences` lists candidates from the smoothest to the roughest. The first is fitted at once, and is
    enough to place points. The others wait until `models` is read. `like` are fits of the same sequences to a
    similar problem, which say which candidates are worth fitting.
    """

    def __init__(
        self,
        model_sequences: Sequence[Sequence[Candidate]],
        coordinates: np.ndarray,
        values: np.ndarray,
        noise: Noise,
        like: "Fits | None" = None,
    ) -> None:
        self.model_sequences, self.like = model_sequences, like
        self.coordinates, self.values, self.noise = coordinates, values, noise
        self.fitted_outputs = list(range(values.shape[1]))
        if len(self.fitted_outputs) > LEADING_OUTPUTS:
            self.fitted_outputs = linalg.qr(values, mode="r", pivoting=True)[1][:LEADING_OUTPUTS].tolist()
        # Many equal values mean a flat region. No analytic function has one, but it can fit a few spikes too well.
        self.has_plateau = (np.diff(np.sort(values, axis=0), axis=0) == 0).sum(0) >= max(
            2, _PLATEAU_SHARE * len(values)
        )
        self._by_sequence: dict[int, list[Model]] = {}
        self.first = self._fitted(0)

    @cached_property
    def models(self) -> list[Model]:
        return self.first + [model for index in range(1, len(self.model_sequences)) for model in self._fitted(index)]

    def log_evidence(self, models: Sequence[Model]) -> np.ndarray:
        """In shape (models, outputs). An analytic model gets none on a plateau, or where it predicts far worse.

        It can earn much by fitting most runs exactly, and still swing wildly between the few beside a jump.
        """
        errors = np.array([model.loo_errors for model in models])
        rough = np.min([model.loo_errors for model in self.first], axis=0)
        is_wild = errors > np.maximum(_WILD * rough, TRUSTED_ERROR)
        ruled_out = np.c_[[model.family.nu == math.inf for model in models]] & (self.has_plateau | is_wild)
        return np.where(ruled_out, -np.inf, [model.log_evidence for model in models])

    def loo_errors(self, models: Sequence[Model]) -> np.ndarray:
        """The mean squared leave-one-out residual of each output, under the best of these models."""
        best = self.log_evidence(models).argmax(0)
        return np.array([model.loo_errors for model in models])[best, np.arange(len(best))]

    def promising(self, index: int) -> list[Candidate]:
        """The candidates of one sequence that are worth fitting to a similar problem, such as the same values warped.

        They end at the roughest one whose evidence came near the best here, and start from the parameters found here.
        """
        sequence = self.model_sequences[index]
        if (self.loo_errors(self.first) > _GOOD_ERROR).any():
            return list(sequence)
        if not (own := self._fitted(index)):
            return []
        evidence = self.log_evidence(own)
        is_near = (evidence >= evidence.max(0) - _CLEAR_LEAD).any(1)
        roughest = min(model.family.nu for model, near in zip(own, is_near, strict=True) if near)
        modes = {model.family.nu: model.log_params for model in own}
        return [each._replace(start=modes.get(each.family.nu)) for each in sequence if each.family.nu >= roughest]

    def _fitted(self, index: int) -> list[Model]:
        if index not in self._by_sequence:
            sequence = self.model_sequences[index] if self.like is None else self.like.promising(index)
            self._by_sequence[index] = [
                Model(candidate, self.coordinates, self.values, fitted_output, self.noise)
                for fitted_output in self.fitted_outputs
                for candidate in sequence
                if candidate.family.nu < math.inf or not self.has_plateau.all()
            ]
        return self._by_sequence[index]
