"""Means of functions of the outputs, and their variances. Needs x64 on.

Each is taken over a large sample of the models' mean, corrected and given its error by the paths, and then blended with
the plain sample's answer.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from herdjax.integration.surrogate.controls import Control, controls_for
from herdjax.integration.surrogate.mixture import Mixture
from herdjax.integration.surrogate.nodes import in_sections, large_sample, nodes, sampling_error
from herdjax.integration.surrogate.paths import Errors, Paths
from herdjax.integration.surrogate.plain import Answer, PlainSample
from herdjax.measures.charts import EDGE
from herdjax.numerics.cholesky import EPSILON

_NODES, _FEWER_NODES, _MANY_OUTPUTS = 8192, 2048, 64  # for the paths
_VISIBLE_ERROR = 0.1  # of an output's spread: it moves dozens of nodes across a threshold, and still acts linearly
_MOST_MAGNIFICATION = 1e6
_ROUGH_ERROR = 0.05  # of an output's spread: a model that misses so much may have smoothed over a jump or a kink
OUT_OF_REACH = 5.0  # standard errors: a control whose formula the nodes miss by more has mass beyond them
ROUNDING = 1e-8  # of an output's standard deviation


class Distribution:
    def __init__(self, mixture: Mixture) -> None:
        self.mixture, self.space, self.runs = mixture, mixture.space, mixture.runs
        self.sizes, self.varies = mixture.sizes, mixture.posterior.varies
        self.nodes = nodes(self.space, _NODES if len(self.runs) <= _MANY_OUTPUTS else _FEWER_NODES, mixture.seed)
        self.plain, self.errors = PlainSample(mixture, self.nodes), Errors(mixture)
        self.groups = [group.coordinates for group in self.space.groups if group.coordinates]
        self.doubtful_mass = 0.0 if self.plain.is_exact else mixture.posterior.unseen.doubtful_mass
        self.missed_mass = mixture.posterior.unseen.missed_mass
        self.measure_error = self.space.measure_error

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.errors, self.nodes)

    @cached_property
    def controls(self) -> list[Control]:
        return list(controls_for(self.mixture, self.groups))

    def mean_of(self, g: Callable[[np.ndarray], np.ndarray], *, is_event: bool) -> Answer:
        """`g` takes and returns arrays with a column for each of `len(self.nodes)` points."""
        plain, count, width = self.plain, self.runs.shape[1], len(self.nodes)
        tables = self.runs, plain.mirrored, self.mixture.left_out[0]
        at_runs, at_mirrored, foreseen = (g(each[:, np.arange(width) % count])[:, :count] for each in tables)
        if not np.isfinite(at_runs).all():
            raise ValueError("The function is NaN or infinite at one of the values of f.")
        if is_event and not np.isin(at_runs, (0, 1)).all():
            raise TypeError("event must return booleans, as lambda y: y > 3 does. For other functions, use expect.")
        is_steady, plain_mean = np.ptp(at_runs, axis=1) == 0, at_runs[:, 0] + (at_runs - at_runs[:, :1]) @ plain.weights
        if plain.is_exact:
            return Answer(plain_mean, np.zeros_like(plain_mean))
        starts, at_nodes = range(0, self.sample.shape[1], width), g(plain.snapped(self.paths.mean))
        means = np.vstack([in_sections(g(self.sample[:, start : start + width])).mean(2) for start in starts])
        sections = in_sections(means.T).mean(2)
        is_unseen = is_steady & (np.ptp(at_nodes, axis=1) == 0)
        spread = np.maximum(at_nodes.std(1), plain.deviation(at_runs))
        # What g may come to where it has not been seen to change.
        size = np.where(is_unseen, np.abs(plain_mean), np.ptp(at_nodes, axis=1))
        size = np.where(is_event | (is_steady & (size == 0)), 1, np.where(is_steady, size, spread))
        unexplained = np.where(is_unseen & ~self.varies.all(), 1, plain.unexplained.max())
        unseen_mass = np.hypot(np.hypot(EDGE, self.doubtful_mass), is_steady * unexplained * self.missed_mass)

        def statistic(path: np.ndarray) -> np.ndarray:
            return g(plain.snapped(path)).mean(1)

        effect = self.paths.effect(statistic, self.magnifications.min(), is_joint=True)
        shared = np.hypot(unseen_mass * size, self.measure_error * spread)
        # The paths see an event's edge.
        onset = self._onset_error(at_runs - foreseen) * ~np.isin(at_runs, (0, 1)).all(1)
        bias, rough = plain.bias(at_runs, at_mirrored), self.roughness.max() * self.paths.jackknife(statistic)
        model_std = in_quadrature(effect.std, rough, sampling_error(sections), bias, onset, shared)
        plain_std = in_quadrature(
            spread * np.hypot(plain.count**-0.5, self.mixture.noise_shares.max()), self.missed_mass * size, shared
        )
        return plain.blended(Answer(sections.mean(0) + effect.shift, model_std), Answer(plain_mean, plain_std))

    @cached_property
    def variance(self) -> Answer:
        """In multiples of the square of each output's size."""
        plain, standard = self.plain, self.standard
        centre = (standard(self.runs) @ plain.weights)[:, None]
        tables = self.runs, plain.mirrored, self.mixture.left_out[0]
        squares, mirrored, foreseen = ((standard(each) - centre) ** 2 for each in tables)
        plain_mean = squares @ plain.weights / max(1 - 1 / plain.count, EPSILON)
        if plain.is_exact:
            return Answer(plain_mean, np.zeros_like(plain_mean))
        at_nodes = _squares(standard(plain.snapped(self.paths.mean)))
        parts = np.array([(each.mean(1), each.var(1)) for each in map(standard, in_sections(self.sample))])
        sections = parts[:, 1] + (parts[:, 0] - parts[:, 0].mean(0)) ** 2
        mean, error = sections.mean(0), sampling_error(sections)
        for outputs, values, exact in self.controls:
            control = _squares(values(self.nodes))
            is_reached = np.abs(control.mean(1) - exact.whole) <= OUT_OF_REACH * sampling_error(
                in_sections(control).mean(2)
            )
            rest = in_sections(at_nodes[outputs] - control).mean(2)
            own_error = np.hypot(sampling_error(rest), exact.rounding)
            is_better = is_reached & (own_error < error[outputs])
            mean[outputs[is_better]] = (exact.whole + rest.mean(0))[is_better]
            error[outputs[is_better]] = own_error[is_better]

        effect = self.paths.effect(lambda path: standard(plain.snapped(path)).var(1))
        spread = np.maximum(at_nodes.std(1), plain.deviation(squares))
        shared = np.hypot(np.hypot(self.doubtful_mass, self.measure_error) * spread, ROUNDING * mean)
        shared = np.where(self.varies, shared, np.hypot(self.missed_mass, self.doubtful_mass))
        # What lies past all the values is extrapolated, and no surer than the outermost runs were foreseen.
        ends = self.runs.min(1, keepdims=True), self.runs.max(1, keepdims=True)
        within = standard(self.paths.mean.clip(*ends)).var(1)
        extrapolated = (mean - within).clip(0) * self.mixture.loo_errors.clip(max=1)
        bias, onset = plain.bias(squares, mirrored), self._onset_error(squares - foreseen)
        model_std = in_quadrature(effect.std, error, bias, onset, extrapolated, shared)
        edge = self.missed_mass * np.ptp(squares, axis=1) * plain.has_atoms
        plain_std = in_quadrature(spread / plain.count**0.5, self.mixture.noise_shares * plain_mean, edge, shared)
        return plain.blended(Answer((mean + effect.shift).clip(0), model_std), Answer(plain_mean, plain_std))

    @cached_property
    def sample(self) -> np.ndarray:
        importance = np.zeros(self.space.dim)
        for *_, exact in self.controls:
            shares = np.nan_to_num(exact.total / (exact.whole + 1e-300)).sum(1)
            importance[np.concatenate(self.groups)] += np.repeat(shares, list(map(len, self.groups)))
        error = self.paths.relative_errors[self.varies].min(initial=1)
        return self.plain.snapped(large_sample(self.mixture, error, importance))

    @cached_property
    def rising(self) -> np.ndarray:
        return np.sort(self.sample)

    @cached_property
    def magnifications(self) -> np.ndarray:
        errors = self.paths.relative_errors.clip(_VISIBLE_ERROR / _MOST_MAGNIFICATION, _VISIBLE_ERROR)
        return np.where(self.plain.has_atoms, 1, _VISIBLE_ERROR / errors)

    @cached_property
    def roughness(self) -> np.ndarray:
        """How much of the jackknife counts. A close fit errs far less than it does without one of its runs."""
        return (self.plain.unexplained / _ROUGH_ERROR).clip(max=1)

    def _onset_error(self, residuals: np.ndarray) -> np.ndarray:
        """The error in a mean that is owed to what single runs found, from the leave-one-out residuals of its terms."""
        if not self.mixture.members:
            return np.zeros(len(residuals))
        units = np.abs(residuals).max(1) + 1e-300
        return units * np.sqrt(self.mixture.posterior.unseen.missed_region_variance(residuals.T / units))

    def standard(self, values: np.ndarray) -> np.ndarray:
        return (values - self.runs[:, :1]) / self.sizes[:, None]


def _squares(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(1, keepdims=True)) ** 2


def in_quadrature(*errors: np.ndarray | float) -> np.ndarray:
    return np.hypot.reduce(np.broadcast_arrays(*errors))
