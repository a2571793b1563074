"""Models of warped values, with evidence that can be set against that of plain ones."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from herdjax.integration.models.averaging import Ensemble, Standardised, standardised
from herdjax.integration.models.model import FEWEST_VALUES
from herdjax.integration.models.warps import Warp, warps_for
from herdjax.integration.spaces import Space
from herdjax.integration.warped import WarpedModel


class WarpedFit(NamedTuple):
    log_evidence: float
    output: int
    model: WarpedModel


class _Group(NamedTuple):
    """Outputs that take the same kind of warp, at the same points, and so share their models."""

    members: list[tuple[int, Warp]]
    usable: np.ndarray
    standard: Standardised
    ensemble: Ensemble


class WarpedModels:
    """For some `outputs` of exact values, which were divided by `scales` for the `plain` models."""

    def __init__(
        self, space: Space, plain: Ensemble, values: np.ndarray, scales: np.ndarray, outputs: list[int]
    ) -> None:
        self.space, self.scales, self.groups = space, scales, []
        members_by_kind: dict[tuple[type, tuple[bool, ...]], list[tuple[int, Warp]]] = {}
        for output in outputs:
            for warp, usable in warps_for(values[:, output]):
                if usable.sum() >= FEWEST_VALUES and np.ptp(warp.forward(values[usable, output])):
                    members_by_kind.setdefault((type(warp), tuple(usable)), []).append((output, warp))
        for (_, mask), members in members_by_kind.items():
            usable = np.array(mask)
            standard = standardised(np.transpose([warp.forward(values[usable, output]) for output, warp in members]))
            ensemble = Ensemble(plain.model_sequences, plain.coordinates[usable], standard.values, None, like=plain)
            self.groups.append(_Group(members, usable, standard, ensemble))

    def each(self, *, first_only: bool) -> Iterator[WarpedFit]:
        """Those of every sequence, or of the first."""
        for members, usable, standard, ensemble in self.groups:
            models = ensemble.first if first_only else ensemble.models
            for column, (output, warp) in enumerate(members):
                centre, scale = standard.centre[column], standard.scale[column]
                # The Jacobian from standardised values to standardised warped ones. One value is spent on the mean.
                log_slope = warp.log_slope(centre + scale * standard.values[:, column]).mean()
                stretch = np.log(self.scales[output] / abs(warp.unit)) - np.log(scale) - log_slope
                for model, log_evidence in zip(models, ensemble.log_evidence(models)[:, column], strict=True):
                    warped = WarpedModel(self.space, model, column, warp, centre, scale, usable)
                    yield WarpedFit(log_evidence + (usable.sum() - 1) * stretch, output, warped)
