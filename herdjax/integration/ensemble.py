"""The one fitted ensemble, from which the mean and every other answer come. Needs x64 on.

Each output has one *member*: the model of greatest evidence p(values | model), as in MacKay, "Bayesian interpolation"
(1992). Arrays here have a row for each output and a column for each point.
"""

import itertools
import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import numpy as np

from herdjax.integration.budget import Answer, lone_run_error, misfit_error
from herdjax.integration.models.fits import POOR_ERROR, Fits, standardised
from herdjax.integration.models.members import Member, Members, warped_members
from herdjax.integration.models.model import FEWEST_VALUES
from herdjax.integration.probes import RARE
from herdjax.integration.spaces import Space
from herdjax.integration.warped import PRECISION, is_peak, warped_integral
from herdjax.integration.weighting import nearest_masses
from herdjax.measures.charts import EDGE

Noise = float | Literal["fit"]

_MOST_WARPED = 64  # outputs, since each needs a sample of its own
_SPIKY = 0.4  # the squared mean deviation over the variance: 0.64 for a Gaussian, and 4p for a spike of mass p
_HARMLESS = 0.05  # of Monte Carlo's standard error: sure enough for any use


class Ensemble:
    """Of `runs` in shape (outputs, n). Models are fitted to the outputs that vary, when they are first needed.

    `peers` is the largest size in the array that each output is an entry of.
    """

    def __init__(
        self, space: Space, coordinates: np.ndarray, runs: np.ndarray, noise: Noise, peers: np.ndarray
    ) -> None:
        self.space, self.coordinates, self.runs, self.noise = space, coordinates, runs, noise
        self.seed = zlib.crc32(coordinates.tobytes())  # a fixed one would give every design the same sampling error
        self.varies = (runs != runs[:, :1]).any(1)
        self.has_models = len(coordinates) >= FEWEST_VALUES and bool(self.varies.any())
        # An output that has had one value keeps it exactly, and takes its size from it. Zeros take their peers'.
        self.centres, self.has_size = runs[:, 0].copy(), peers > 0
        self.sizes = np.where(runs[:, 0] == 0, np.where(self.has_size, peers, 1), np.abs(runs[:, 0]))
        _, self.centres[self.varies], self.sizes[self.varies] = standardised(runs[self.varies].T)

    def standard(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centres[:, None]) / self.sizes[:, None]

    @cached_property
    def cells(self) -> np.ndarray:
        """The mass that each run stands for."""
        return nearest_masses(self.space, self.coordinates, self.space.sample)

    @cached_property
    def spreads(self) -> np.ndarray:
        """Each output's standard deviation under the measure. Probes of a heavy tail put its size far above this."""
        values = self.standard(self.runs)
        return self.sizes * np.sqrt((values - values @ self.cells[:, None]) ** 2 @ self.cells)

    @cached_property
    def is_spiky(self) -> np.ndarray:
        """Whether each output does nearly all of its varying in a small part of the measure."""
        masses, values = self.cells + EDGE, self.standard(self.runs)
        deviations = np.abs(values - values @ masses[:, None] / masses.sum())
        return (deviations @ masses) ** 2 < _SPIKY * deviations**2 @ masses

    @cached_property
    def plain(self) -> Members:
        def fit(levels: np.ndarray, sizes: np.ndarray) -> Fits:
            noise = self.noise if self.noise == "fit" else (self.noise**0.5 / sizes) ** 2
            return Fits(self.space.model_sequences, self.coordinates, levels, noise if self.noise else None)

        return Members(self.runs, np.flatnonzero(self.varies), fit)

    @cached_property
    def warped(self) -> list[Members]:
        """Of the outputs that the plain models do not yet predict precisely, those with the farthest outliers first.

        Noisy values get none, since their noise is additive only on the user's scale.
        """
        fits, outputs = self.plain.fits, self.plain.outputs
        is_open = np.sqrt(fits.loo_errors(fits.first)) > 10 * PRECISION * (self.spreads / self.sizes)[outputs]
        order = np.argsort(-np.abs(fits.values).max(0), kind="stable")
        chosen = order[is_open[order] & (self.noise == 0) & self.space.has_sample][:_MOST_WARPED]
        return list(warped_members(self.runs, outputs[chosen], fits))

    @property
    def members(self) -> list[Member]:
        """Each for the outputs that it models best."""
        return self._chosen[0] if self.has_models else []

    @property
    def integral(self) -> Answer:
        return self._chosen[1] if self.has_models else Answer.of(self.centres)

    def joined(self, parts: Iterable[Any], count: int = 1, others: Any = None) -> np.ndarray:
        """Each member's rows of `count` columns, as one table. Other outputs get their one value, or `others`."""
        values = np.full((len(self.runs), count), self.centres[:, None] if others is None else others, float)
        for member, part in zip(self.members, parts, strict=True):
            values[member.outputs] = part
        return values

    @cached_property
    def left_out(self) -> Answer:
        """The prediction of each run from all the others."""
        tables, count = [member.left_out(self.runs) for member in self.members], len(self.coordinates)
        mean = self.joined((own for own, _ in tables), count)
        return Answer.of(mean, model=self.joined((error for _, error in tables), count, 0))

    def best_plain(self, is_allowed: Any) -> list[Member]:
        """The likeliest of the plain models that `is_allowed` accepts, each for the outputs where it is."""
        members = list(self.plain.each(list(filter(is_allowed, self.plain.fits.models))))
        best = np.argmax([each.log_evidence for each in members], axis=0)
        return [members[index].only(best == index) for index in np.unique(best)]

    @cached_property
    def _chosen(self) -> tuple[list[Member], Answer]:
        """The members, and the mean that they give.

        Evidence rewards a close fit where the runs are, which may say little of the integral. So polynomial and warped
        models are admitted only if they predict the runs, and are nearly as sure of the integral as the stationary
        kernels, or sure enough for any use.
        """
        fits, count = self.plain.fits, len(self.runs)
        options = [member for group in (self.plain, *self.warped) for member in group.each(group.fits.models)]
        best, evidence = np.full(count, -1), np.full(count, -np.inf)
        answer = Answer.of(self.centres, unseen=np.where(self.varies, np.inf, 0))
        is_poor, first = np.zeros(count, bool), len(fits.first)
        is_poor[self.varies] = fits.loo_errors(fits.first) > POOR_ERROR

        def admit(indices: Iterable[int], tolerated: np.ndarray) -> None:
            for index in sorted(indices, key=lambda index: -options[index].log_evidence.max()):
                member = options[index].only(options[index].log_evidence > evidence[options[index].outputs])
                for some in map(member.only, _integrated_together(member)):
                    found, outputs = self._integral(some), some.outputs
                    is_admitted = found.std <= tolerated[outputs]
                    is_admitted &= index < first or some.model.loo_errors[some.columns] < POOR_ERROR
                    if some.scale.is_warped and self.is_spiky[outputs] and np.isfinite(found.std):
                        # Plain models that miss a peak understate their error, so they set no standard for it.
                        predicts = some.model.loo_errors[some.columns] < POOR_ERROR**2
                        is_admitted |= is_peak(some) | (is_poor[outputs] & predicts)
                    is_admitted |= some.scale.step is not None and not self._is_switch(some)
                    won = outputs[is_admitted]
                    best[won], evidence[won] = index, some.log_evidence[is_admitted]
                    answer.mean[won], answer.errors[:, won] = found.mean[is_admitted], found.errors[:, is_admitted]

        admit(range(first), np.full(count, np.inf))
        harmless = _HARMLESS * self.spreads / len(self.coordinates) ** 0.5
        admit(range(first, len(options)), np.maximum(2 * answer.std, harmless))
        return [each.only(best[each.outputs] == index) for index, each in enumerate(options) if index in best], answer

    def _is_switch(self, member: Member) -> bool:
        """Whether the runs on one side of its step all have rare levels of a discrete input.

        Plain models know the mass of those. That of any other jump they only guess, and set no standard for its error.
        """
        space, is_above = self.space, self.runs[member.outputs[0]] > member.scale.origin.item()
        sides = itertools.product(space.levels.items(), (self.coordinates[is_above], self.coordinates[~is_above]))
        return any(own.masses[np.unique(space.levels_at(side, index))].sum() < RARE for (index, own), side in sides)

    def _integral(self, member: Member) -> Answer:
        if not member.scale.is_warped:
            weights, variance, sampling = member.model.integral
            mean, spread = member.scale.values(member.levels @ weights[:, None])[:, 0], member.scale.spread[:, 0]
            answer = Answer.of(
                mean, spread * variance[member.columns] ** 0.5, sampling=spread * sampling[member.columns]
            )
            weights = spread[:, None] * weights
        else:
            plain = next(each for each in self._controls if member.outputs[0] in each.outputs)
            plain = plain.only(plain.outputs == member.outputs)
            answer, weights = warped_integral(self.space, member, plain, self.seed)
        misfit = misfit_error(answer.errors[0], np.hypot.reduce(weights * member.residuals, axis=1))
        residuals = self.runs[member.outputs] - member.left_out(self.runs)[0]
        answer = answer.widened(model=answer.errors[0], misfit=np.hypot(misfit, lone_run_error(self.cells, residuals)))
        if member.scale.step is None:
            return answer
        # A step is misplaced where its two sides are not one smooth quantity. A plain model's mean has no such bias,
        # so the two are weighed by their precisions, and half the move counts as error.
        other = self._integral(plain)
        move = (other.mean - answer.mean) * (answer.std / np.hypot(answer.std, other.std)) ** 2
        return answer._replace(mean=answer.mean + move).widened(misfit=move / 2)

    @cached_property
    def _controls(self) -> list[Member]:
        """A control variate must have no mass beyond the reach of a sample."""
        return self.best_plain(lambda model: model.candidate.is_tame)


def _integrated_together(member: Member) -> np.ndarray:
    """Sets of its rows: a warped model needs a sample for each output."""
    rows = np.arange(len(member.outputs))
    return rows[:, None] if member.scale.is_warped or not len(rows) else rows[None]
