"""Fitted models as accounts of the user's outputs, plain or warped, with evidence that can be compared between them.

Arrays here have a row for each output and a column for each point.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from herdjax.integration.budget import misfit_error
from herdjax.integration.models.expansion import Expansion, interpolant
from herdjax.integration.models.fits import Fits, standardised
from herdjax.integration.models.model import FEWEST_VALUES, Model
from herdjax.integration.models.warps import Range, Scale, Warped, warps_for


@dataclass(eq=False)
class Member:
    """One model of some `outputs`. On its `scale`, and at the `usable` runs, they are its `columns`."""

    model: Model
    usable: np.ndarray
    outputs: np.ndarray
    columns: np.ndarray
    log_evidence: np.ndarray
    scale: Scale

    def only(self, rows: Any) -> Self:
        """For some of its outputs."""
        scale = Scale._make(each if each is None else each[rows] for each in self.scale)
        chosen = self.outputs[rows], self.columns[rows], self.log_evidence[rows]
        return type(self)(self.model, self.usable, *chosen, scale)

    @cached_property
    def levels(self) -> np.ndarray:
        return self.model.values[:, self.columns].T

    @cached_property
    def range(self) -> Range:
        return Range.of(self.levels, self.model.loo_errors[self.columns])

    @cached_property
    def mean(self) -> Expansion:
        return interpolant(self.model, self.columns)

    @property
    def amplitude(self) -> np.ndarray:
        return self.model.amplitude[self.columns, None]

    @property
    def residuals(self) -> np.ndarray:
        """The error in predicting each level from all the others."""
        return self.model.residuals[:, self.columns].T

    @property
    def excess(self) -> np.ndarray:
        """The misfit of a prediction, as a multiple of its standard deviation under the model."""
        squares = self.residuals**2 / (self.amplitude * self.model.conditioned.loo_variances)
        return misfit_error(1.0, squares.mean(1, keepdims=True))

    def predict(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The levels that can be believed, and their standard deviations."""
        levels, variances = self.model.predict(coordinates, self.columns)
        return self.scale.believed(levels, variances, self.range), np.sqrt(variances)

    def left_out(self, runs: np.ndarray) -> np.ndarray:
        """The prediction of each of the runs from the others, and then its standard deviation."""
        variances = self.amplitude * self.model.conditioned.loo_variances
        levels = self.scale.believed(self.levels - self.residuals, variances, self.range)
        table = np.array([runs[self.outputs], 0 * runs[self.outputs]])
        table[:, :, self.usable] = self.scale.values(levels), self.scale.deviations(levels, np.sqrt(variances))
        return table


class Members:
    """The models of some `outputs` of the `runs`: plain ones, or those of `warps` of one kind at the same runs.

    `fit` takes the standardised values and their standard deviations.
    """

    def __init__(self, runs: np.ndarray, outputs: Any, fit: Callable[..., Fits], warps: Sequence[Warped] = ()) -> None:
        self.outputs, self.usable = np.array(outputs), warps[0].usable if warps else np.ones(runs.shape[1], bool)
        levels, centre, spread = standardised(np.transpose([each.values for each in warps] or runs[outputs]))
        columns = centre, spread, *zip(*(each[2:] for each in warps), strict=True)
        self.scale = Scale(*(None if each[0] is None else np.array(each)[:, None] for each in columns))
        self.fits, self._jacobian = fit(levels, spread), 0.0
        if warps:
            # From standardised values to these levels. One value is spent on the mean.
            log_slopes = np.log(np.abs(self.scale.unit[:, 0] * spread)) + self.scale.log_slopes(levels.T).mean(1)
            self._jacobian = (len(levels) - 1) * (np.log(standardised(runs[outputs].T).scale) - log_slopes)

    def each(self, models: list[Model]) -> Iterator[Member]:
        columns = np.arange(len(self.outputs))
        for model, evidence in zip(models, self.fits.log_evidence(models), strict=True):
            yield Member(model, self.usable, self.outputs, columns, evidence + self._jacobian, self.scale)


def warped_members(runs: np.ndarray, outputs: np.ndarray, plain: Fits) -> Iterator[Members]:
    """Outputs that take the same kind of warp, at the same runs, share their models."""
    kinds: dict[tuple[bool, bool, tuple[bool, ...]], dict[int, Warped]] = {}
    for output in outputs:
        for warp in warps_for(runs[output]):
            if len(warp.values) >= FEWEST_VALUES and np.ptp(warp.values):
                kinds.setdefault((warp.origin is None, warp.step is None, tuple(warp.usable)), {})[output] = warp

    def fit(usable: np.ndarray, levels: np.ndarray, _: Any) -> Fits:
        return Fits(plain.model_sequences, plain.coordinates[usable], levels, None, like=plain)

    for (*_, usable), warps in kinds.items():
        yield Members(runs, list(warps), partial(fit, np.array(usable)), list(warps.values()))
