"""The one fitted ensemble, from which the mean and every other answer come. Needs x64 on.

This is Bayesian model averaging (Hoeting and others, 1999): for each output, a model counts in proportion to its
evidence p(values | model). Arrays here have a row for each output and a column for each point.
"""

import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import special

from herdjax.integration.budget import PARTS, Answer, lone_run_error, misfit_error
from herdjax.integration.models.fits import POOR_ERROR, Fits, standardised
from herdjax.integration.models.members import Member, Members, warped_members
from herdjax.integration.models.model import FEWEST_VALUES
from herdjax.integration.spaces import Space
from herdjax.integration.warped import PRECISION, is_peak, warped_integral
from herdjax.integration.weighting import nearest_masses
from herdjax.measures.charts import EDGE

Noise = float | Literal["fit"]

_NEGLIGIBLE, _MOST_MEMBERS = 3.0, 3  # an output keeps so many models, within so much of the best log evidence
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
        self.base = np.where(self.varies & self.has_models, 0, self.centres)[:, None]  # what the members add to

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
    def members(self) -> list[tuple[Member, np.ndarray]]:
        """Each with a column of its shares in its outputs."""
        return self._weighed[0] if self.has_models else []

    @property
    def integral(self) -> Answer:
        return self._weighed[1] if self.has_models else Answer.of(self.centres)

    def averaged(self, parts: Iterable[np.ndarray], count: int) -> np.ndarray:
        """From each member's values at `count` points."""
        values = np.repeat(self.base, count, axis=1)
        for (member, shares), part in zip(self.members, parts, strict=True):
            values[member.outputs if len(part) < len(values) else ...] += shares * part
        return values

    @cached_property
    def left_out(self) -> Answer:
        """The prediction of each run from all the others."""
        tables = [member.left_out(self.runs) for member, _ in self.members]
        mean, std = self.averaged((own for own, _ in tables), len(self.coordinates)), np.zeros_like(self.runs)
        for (member, shares), (own, error) in zip(self.members, tables, strict=True):
            outputs = member.outputs
            std[outputs] = np.hypot(std[outputs], np.sqrt(shares) * np.hypot(error, own - mean[outputs]))
        return Answer.of(mean, model=std)

    def best_plain(self, is_allowed: Any) -> list[Member]:
        """The likeliest of the plain models that `is_allowed` accepts, each for the outputs where it is."""
        members = list(self.plain.each(list(filter(is_allowed, self.plain.fits.models))))
        best = np.argmax([each.log_evidence for each in members], axis=0)
        return [members[index].only(best == index) for index in np.unique(best)]

    @cached_property
    def _weighed(self) -> tuple[list[tuple[Member, np.ndarray]], Answer]:
        """The members, and the mean that they give.

        Evidence rewards a close fit where the runs are, which may say little of the integral. So polynomial and warped
        models are admitted only if they are nearly as sure of it as the stationary kernels, or sure enough for any use.
        """
        fits, count = self.plain.fits, len(self.runs)
        options = [member for group in (self.plain, *self.warped) for member in group.each(group.fits.models)]
        evidence, table = np.full((len(options), count), -np.inf), np.zeros((1 + len(PARTS), len(options), count))
        is_poor, first = np.zeros(count, bool), len(fits.first)
        is_poor[self.varies] = fits.loo_errors(fits.first) > POOR_ERROR

        def admit(indices: Iterable[int], tolerated: np.ndarray) -> None:
            for index in sorted(indices, key=lambda index: -options[index].log_evidence.max()):
                member = options[index]
                member = member.only(member.log_evidence > evidence.max(0)[member.outputs] - _NEGLIGIBLE)
                for some in map(member.only, _integrated_together(member)):
                    answer, outputs = self._integral(some), some.outputs
                    is_admitted = answer.std <= tolerated[outputs]
                    if some.scale.is_warped and self.is_spiky[outputs] and np.isfinite(answer.std):
                        # Plain models that miss a peak understate their error, so they set no standard for it.
                        predicts = some.model.loo_errors[some.columns] < POOR_ERROR**2
                        is_admitted |= is_peak(some) | (is_poor[outputs] & predicts)
                    evidence[index, outputs] = np.where(is_admitted, some.log_evidence, -np.inf)
                    table[:, index, outputs] = np.where(is_admitted, [answer.mean, *answer.errors], 0)

        admit(range(first), np.full(count, np.inf))
        harmless = _HARMLESS * self.spreads / len(self.coordinates) ** 0.5
        admit(range(first, len(options)), np.maximum(2 * _mixed(_shares(evidence), table).std, harmless))
        shares = _shares(evidence) * self.varies
        members = [
            (member.only(own[member.outputs] > 0), own[member.outputs][own[member.outputs] > 0, None])
            for member, own in zip(options, shares, strict=True)
            if own.any()
        ]
        return members, _mixed(shares, table).where(self.varies, Answer.of(self.centres))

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
            answer, weights = warped_integral(
                self.space, member, plain.only(plain.outputs == member.outputs), self.seed
            )
        misfit = misfit_error(answer.errors[0], np.hypot.reduce(weights * member.residuals, axis=1))
        residuals = self.runs[member.outputs] - member.left_out(self.runs)[0]
        return answer.widened(model=answer.errors[0], misfit=np.hypot(misfit, lone_run_error(self.cells, residuals)))

    @cached_property
    def _controls(self) -> list[Member]:
        """A control variate must have no mass beyond the reach of a sample."""
        return self.best_plain(lambda model: model.candidate.is_tame)


def _integrated_together(member: Member) -> np.ndarray:
    """Sets of its rows: a warped model needs a sample for each output."""
    rows = np.arange(len(member.outputs))
    return rows[:, None] if member.scale.is_warped or not len(rows) else rows[None]


def _shares(evidence: np.ndarray) -> np.ndarray:
    """Of each model, in shape (models, outputs)."""
    evidence = np.nan_to_num(evidence, nan=-np.inf).clip(np.finfo(float).min / 2)
    is_kept = np.argsort(-evidence, axis=0, kind="stable").argsort(0) < _MOST_MEMBERS
    return special.softmax(np.where(is_kept & (evidence >= evidence.max(0) - _NEGLIGIBLE), evidence, -np.inf), axis=0)


def _mixed(shares: np.ndarray, table: np.ndarray) -> Answer:
    """By the law of total variance, from each model's mean and errors. Their disagreement is part of "model"."""
    mean, roots = (shares * table[0]).sum(0), np.sqrt(shares)
    errors = np.hypot.reduce(roots * table[1:], axis=1)
    return Answer(mean, errors).widened(model=np.hypot.reduce(roots * (table[0] - mean)))
