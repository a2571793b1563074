"""Means of functions of the outputs, and their variances. Needs x64 on.

Each is taken over a large sample of the ensemble's mean, corrected and given its error by the paths, and then blended
with the plain sample's answer.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from herdjax.integration.budget import ROUNDING, TINY, Answer
from herdjax.integration.posterior import Posterior
from herdjax.integration.surrogate.controls import Control, controls_for
from herdjax.integration.surrogate.functions import OfColumns
from herdjax.integration.surrogate.nodes import large_sample, nodes
from herdjax.integration.surrogate.paths import Functions, Paths
from herdjax.integration.surrogate.plain import PlainSample
from herdjax.integration.unseen import missed_region_error
from herdjax.integration.warped import OUT_OF_REACH, in_sections, sampling_error
from herdjax.measures.charts import EDGE

_NODES, _FEWER_NODES, _MANY_OUTPUTS = 8192, 2048, 64  # for the paths
_VISIBLE_ERROR = 0.1  # of an output's spread: it moves dozens of nodes across a threshold, and still acts linearly
DEBUG = []


class Distribution:
    def __init__(self, posterior: Posterior) -> None:
        self.posterior, self.ensemble, self.unseen = posterior, posterior.ensemble, posterior.unseen
        ensemble, self.space, self.runs = self.ensemble, posterior.space, posterior.runs
        self.nodes = nodes(self.space, _NODES if len(self.runs) <= _MANY_OUTPUTS else _FEWER_NODES, ensemble.seed)
        self.plain, self.functions = PlainSample(posterior, self.nodes), Functions(ensemble)
        self.paths = Paths(self.functions, self.nodes)
        self.groups = [group.coordinates for group in self.space.groups if group.coordinates]
        errors = self.paths.relative_errors.clip(ROUNDING**0.5, _VISIBLE_ERROR)
        self.magnifications = np.where(self.plain.has_atoms, 1, _VISIBLE_ERROR / errors)

    @cached_property
    def controls(self) -> list[Control]:
        return list(controls_for(self.ensemble, self.groups))

    @cached_property
    def sample(self) -> np.ndarray:
        importance = np.zeros(self.space.dim)
        for *_, exact in self.controls:
            shares = np.nan_to_num(exact.total / (exact.whole + TINY)).sum(1)
            importance[np.concatenate(self.groups)] += np.repeat(shares, list(map(len, self.groups)))
        error = self.paths.relative_errors[self.ensemble.varies].min(initial=1)
        return self.plain.snapped(large_sample(self.functions, error, importance))

    def probability(self, event: OfColumns) -> Answer:
        answer = self._mean_of(event, is_event=True)
        return answer._replace(mean=answer.mean.clip(0, 1))

    def expectation(self, g: OfColumns) -> Answer:
        """Where g is affine, this follows from the integrals of the outputs, which are known better than by sampling."""
        ensemble, values = self.ensemble, np.hstack([self.runs, self.paths.mean])
        # They reach past the values, to show any bend in g that f may yet come to.
        slopes = g.slopes(np.hstack([values, 2 * values - ensemble.centres[:, None] + ensemble.sizes[:, None]]))
        if not (is_affine := slopes.any(1)).any():
            return self._mean_of(g, is_event=False)
        (mean, errors), residuals = self.posterior.integral, ensemble.runs - ensemble.left_out.mean
        # Outputs err together as their residuals do.
        residuals = np.where(residuals.any(1, keepdims=True), residuals, 1)
        directions = residuals / np.hypot.reduce(residuals, axis=1, keepdims=True)
        spreads = [np.hypot.reduce(slopes * np.nan_to_num(each, posinf=0) @ directions, axis=1) for each in errors]
        offsets = (g(self.runs) - slopes @ self.runs)[:, 0]
        affine = Answer(offsets + slopes @ mean, np.where(np.isinf(errors) @ (slopes.T != 0), np.inf, spreads))
        return affine if is_affine.all() else affine.where(is_affine, self._mean_of(g, is_event=False))

    def _mean_of(self, g: OfColumns, *, is_event: bool) -> Answer:
        plain, width = self.plain, len(self.nodes)
        at_runs, at_nodes = g(self.runs), g(plain.snapped(self.paths.mean))
        if not np.isfinite(at_runs).all():
            raise ValueError("The function is NaN or infinite at one of the values of f.")
        is_binary = np.isin(at_runs, (0, 1)).all(1) & np.isin(at_nodes, (0, 1)).all(1)
        if is_event and not is_binary.all():
            raise TypeError("event must return booleans, as lambda y: y > 3 does. For other functions, use expect.")
        chunks = (g(self.sample[:, start : start + width]) for start in range(0, self.sample.shape[1], width))
        sections = in_sections(np.hstack([in_sections(each).mean(2).T for each in chunks])).mean(2)
        # What g may come to on the mass that the runs missed. One that has not been seen to change has only its size.
        spread = np.maximum(at_nodes.std(1), plain.deviation(at_runs))
        size = np.where(np.ptp(at_runs, axis=1) > 0, spread, np.ptp(at_nodes, axis=1))
        size = np.where(is_binary, 1, np.where(size > 0, size, np.abs(at_runs[:, 0]) + (at_runs[:, 0] == 0)))
        # An output that has had one value has no model to vouch for it.
        is_flat = np.ptp(np.hstack([at_runs, at_nodes]), axis=1) == 0
        unexplained = np.where(is_flat & ~self.ensemble.varies.all(), 1, plain.unexplained.max())
        residuals = at_runs[:, : len(self.ensemble.cells)] - g(self.ensemble.left_out.mean)
        return self.answer(
            lambda path: g(path).mean(1),
            self.magnifications.min(),
            Answer.of(sections.mean(0), misfit=~is_binary * self._missed(residuals), sampling=sampling_error(sections)),
            plain.mean(at_runs),
            np.where(is_binary, plain.deviation(at_runs), spread),
            size,
            unexplained,
        )

    @cached_property
    def variance(self) -> Answer:
        """In multiples of the square of each output's size."""
        plain, standard = self.plain, self.ensemble.standard
        centre = plain.mean(standard(self.runs))[:, None]
        squares, foreseen = ((standard(each) - centre) ** 2 for each in (self.runs, self.ensemble.left_out.mean))
        at_nodes = _squares(standard(plain.snapped(self.paths.mean)))
        parts = np.array([(each.mean(1), each.var(1)) for each in map(standard, in_sections(self.sample))])
        sections = parts[:, 1] + (parts[:, 0] - parts[:, 0].mean(0)) ** 2
        mean, error = sections.mean(0), sampling_error(sections)
        for outputs, values, exact in self.controls:
            control = in_sections(_squares(values(self.nodes))).mean(2)
            rest = in_sections(at_nodes[outputs]).mean(2) - control
            own_error = np.hypot(sampling_error(rest), exact.rounding)
            is_reached = np.abs(control.mean(0) - exact.whole) <= OUT_OF_REACH * sampling_error(control)
            is_better = is_reached & (own_error < error[outputs])
            mean[outputs[is_better]] = (exact.whole + rest.mean(0))[is_better]
            error[outputs[is_better]] = own_error[is_better]
        spread = np.maximum(at_nodes.std(1), plain.deviation(squares))
        missed = self._missed(squares[:, : foreseen.shape[1]] - foreseen)
        answer = self.answer(
            lambda path: standard(path).var(1),
            1.0,
            Answer.of(mean, misfit=missed, sampling=np.hypot(error, ROUNDING * mean)),
            plain.mean(squares) / max(1 - 1 / plain.count, TINY),
            spread,
            np.where(self.ensemble.varies, spread, 1),
            np.where(self.ensemble.varies, plain.unexplained, 1),
        )
        DEBUG[-1].update(within=standard(self.paths.mean.clip(self.runs.min(), self.runs.max())).var(1), ptp=np.ptp(squares, axis=1), pdev=plain.deviation(squares))
        return answer._replace(mean=answer.mean.clip(0))

    def answer(
        self,
        statistic: Callable[[np.ndarray], np.ndarray],
        magnification: Any,
        sampled: Answer,
        plain_mean: np.ndarray,
        spread: Any,
        size: Any,
        unexplained: Any,
    ) -> Answer:
        plain, unseen = self.plain, self.unseen
        if plain.is_exact:
            return Answer.of(plain_mean)
        effect = self.paths.effect(lambda path: statistic(plain.snapped(path)), magnification)
        DEBUG.append(dict(self.paths.debug, sampled=sampled, plain_mean=plain_mean, spread=spread, size=size, unexplained=unexplained, count=plain.count, doubtful=unseen.doubtful_mass, atoms=plain.has_atoms))
        model = Answer(sampled.mean + effect.shift, sampled.errors).widened(
            model=effect.model, misfit=effect.jackknife, unseen=size * np.hypot(EDGE, unexplained * unseen.missed_mass)
        )
        sampling = spread * np.hypot(plain.count**-0.5, plain.noise_shares.max())
        answer = plain.blended(model, Answer.of(plain_mean, unseen=size * unseen.missed_mass, sampling=sampling))
        return answer.widened(unseen=size * unseen.doubtful_mass, sampling=spread * self.space.measure_error)

    def _missed(self, residuals: np.ndarray) -> np.ndarray:
        return missed_region_error(self.ensemble.cells, residuals) if self.ensemble.has_models else residuals[:, 0] * 0


def _squares(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(1, keepdims=True)) ** 2
