"""Means of functions of the outputs, their variances and their quantiles. Needs x64 on.

Each is taken over a large sample of the models' mean, corrected and given its error by the paths, and then blended with
the plain sample's answer.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from herdjax.integration.spaces.base import EDGE
from herdjax.integration.spaces.native import ScoredSpace
from herdjax.integration.surrogate.controls import Control, controls_for
from herdjax.integration.surrogate.mixture import Mixture
from herdjax.integration.surrogate.nodes import in_sections, large_sample, nodes, sampling_error
from herdjax.integration.surrogate.paths import Errors, Paths
from herdjax.integration.surrogate.plain import Answer, PlainSample, blended
from herdjax.numerics.cholesky import EPSILON

_NODES, _FEWER_NODES, _MANY_OUTPUTS = 8192, 2048, 64  # for the paths
_VISIBLE_ERROR = 0.1  # of an output's spread: it moves dozens of nodes across a threshold, and still acts linearly
_MOST_MAGNIFICATION = 1e6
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
        self.missed_mass = 0.5**0.5 / self.runs.shape[1]  # by all the runs, under Jeffreys' prior
        # Draws or bins that stand in for the measure err by this many standard deviations of whatever is averaged.
        is_drawn = isinstance(self.space, ScoredSpace)
        self.measure_error = self.space.tilt.effective**-0.5 if is_drawn else self.space.precision  # type: ignore[attr-defined]

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.errors, self.nodes)

    @cached_property
    def controls(self) -> list[Control]:
        return list(controls_for(self.mixture, self.groups))

    def mean_of(self, g: Callable[[np.ndarray], np.ndarray], *, is_event: bool) -> Answer:
        """`g` takes and returns arrays with a column for each of `len(self.nodes)` points."""
        plain, count, width = self.plain, self.runs.shape[1], len(self.nodes)
        at_runs, at_mirrored = (g(each[:, np.arange(width) % count])[:, :count] for each in (self.runs, plain.mirrored))
        if not np.isfinite(at_runs).all():
            raise ValueError("The function is NaN or infinite at one of the values of f.")
        if is_event and not np.isin(at_runs, (0, 1)).all():
            raise TypeError("event must return booleans, as lambda y: y > 3 does. For other functions, use expect.")
        is_steady, plain_mean = np.ptp(at_runs, axis=1) == 0, at_runs[:, 0] + (at_runs - at_runs[:, :1]) @ plain.weights
        if plain.is_exact:
            return Answer(plain_mean, np.zeros_like(plain_mean))
        starts, at_nodes = range(0, self._sample.shape[1], width), g(plain.snapped(self.paths.mean))
        means = np.vstack([in_sections(g(self._sample[:, start : start + width])).mean(2) for start in starts])
        sections = in_sections(means.T).mean(2)
        is_unseen = is_steady & (np.ptp(at_nodes, axis=1) == 0)
        spread = np.maximum(at_nodes.std(1), plain.deviation(at_runs))
        # What g may come to where it has not been seen to change.
        size = np.where(is_unseen, np.abs(plain_mean), np.ptp(at_nodes, axis=1))
        size = np.where(is_event | (is_steady & (size == 0)), 1, np.where(is_steady, size, spread))
        unexplained = np.where(is_unseen & ~self.varies.all(), 1, plain.unexplained.max())
        unseen_mass = np.hypot(np.hypot(EDGE, self.doubtful_mass), is_steady * unexplained * self.missed_mass)

        effect = self.paths.effect(lambda path: g(plain.snapped(path)).mean(1), self._magnifications.min())
        shared = np.hypot(unseen_mass * size, self.measure_error * spread)
        model_std = _in_quadrature(effect.std, sampling_error(sections), plain.bias(at_runs, at_mirrored), shared)
        plain_std = _in_quadrature(
            spread * np.hypot(plain.count**-0.5, self.mixture.noise_shares.max()), self.missed_mass * size, shared
        )
        return blended(Answer(sections.mean(0) + effect.shift, model_std), Answer(plain_mean, plain_std))

    def variance(self) -> Answer:
        """In multiples of the square of each output's size."""
        plain, standard = self.plain, self._standard
        centre = (standard(self.runs) @ plain.weights)[:, None]
        squares, mirrored = ((standard(each) - centre) ** 2 for each in (self.runs, plain.mirrored))
        plain_mean = squares @ plain.weights / max(1 - 1 / plain.count, EPSILON)
        if plain.is_exact:
            return Answer(plain_mean, np.zeros_like(plain_mean))
        at_nodes = _squares(standard(plain.snapped(self.paths.mean)))
        sections = in_sections(_squares(standard(self._sample))).mean(2)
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
        model_std = _in_quadrature(effect.std, error, plain.bias(squares, mirrored), shared)
        edge = self.missed_mass * np.ptp(squares, axis=1) * plain.has_atoms
        plain_std = _in_quadrature(spread / plain.count**0.5, self.mixture.noise_shares * plain_mean, edge, shared)
        return blended(Answer((mean + effect.shift).clip(0), model_std), Answer(plain_mean, plain_std))

    def quantile(self, q: np.ndarray) -> Answer:
        """In shape (levels, outputs). An error in a mass becomes one in the quantile through the distribution itself."""
        plain, levels = self.plain, np.outer(q, np.ones(len(self.runs)))
        plain_mean = plain.quantiles(levels)
        if plain.is_exact:
            return Answer(plain_mean, np.zeros_like(plain_mean))
        mean, binomial = _quantiles(self._sorted, levels), np.sqrt(levels * (1 - levels))
        sections = np.swapaxes([in_sections(self._sample <= each[:, None]).mean(2) for each in mean], 0, 1)
        bias = plain.bias(self.runs <= mean[..., None], 1.0 * (plain.mirrored <= mean[..., None]))
        shared = _in_quadrature(EDGE, self.doubtful_mass, self.measure_error * binomial)
        mass = _in_quadrature(sampling_error(sections), bias, shared, 1 / self._sample.shape[1])

        def statistic(path: np.ndarray) -> np.ndarray:
            return self._standard(_quantiles(np.sort(plain.snapped(path)), levels).T).T

        effect = self.paths.effect(statistic, self._magnifications)
        span = np.maximum(*(np.abs(_quantiles(self._sorted, levels + 2 * side * mass) - mean) / 2 for side in (-1, 1)))
        model = Answer(mean + self.sizes * effect.shift, np.hypot(self.sizes * effect.std, span))

        # Between order statistics. Past the outermost runs, only the model can say how far the tail goes.
        reach, ends = 2 * np.hypot(binomial / plain.count**0.5, shared), []
        for side in (-1, 1):
            wanted = (levels + side * reach).clip(levels / 20, 1 - (1 - levels) / 20)
            known = wanted.clip(0.5 / plain.count, 1 - 0.5 / plain.count)
            beyond = _quantiles(self._sorted, wanted) - _quantiles(self._sorted, known)
            ends.append(np.abs(plain.quantiles(wanted) + beyond - plain_mean) / 2)
        plain_std = np.hypot(np.maximum(*ends), self.mixture.noise_shares * self.sizes)
        mean, std = blended(model, Answer(plain_mean, plain_std))
        least = self.sizes * np.where(self.varies, ROUNDING, np.hypot(self.missed_mass, self.doubtful_mass))
        return Answer(plain.snapped(mean.T).T, np.maximum(std, np.maximum(least, EPSILON * np.abs(mean))))

    @cached_property
    def _sample(self) -> np.ndarray:
        return self.plain.snapped(large_sample(self.mixture, self.paths.relative_errors[self.varies].min(initial=1)))

    @cached_property
    def _sorted(self) -> np.ndarray:
        return np.sort(self._sample)

    @cached_property
    def _magnifications(self) -> np.ndarray:
        errors = self.paths.relative_errors.clip(_VISIBLE_ERROR / _MOST_MAGNIFICATION, _VISIBLE_ERROR)
        return np.where(self.plain.has_atoms, 1, _VISIBLE_ERROR / errors)

    def _standard(self, values: np.ndarray) -> np.ndarray:
        return (values - self.runs[:, :1]) / self.sizes[:, None]


def _squares(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(1, keepdims=True)) ** 2


def _quantiles(rising: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Of each row, at the levels in its column."""
    places = (levels * rising.shape[1]).astype(int).clip(0, rising.shape[1] - 1)
    return rising[np.arange(len(rising)), places]


def _in_quadrature(*errors: np.ndarray | float) -> np.ndarray:
    return np.hypot.reduce(np.broadcast_arrays(*errors))
