"""Means of functions of the outputs, and their variances. Needs x64 on.

Each is taken over a large sample of the ensemble's mean. The paths and the leave-one-out residuals give its error. As
far as the ensemble fails to predict the runs, the answer then moves to that of the runs as a plain sample.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from herdjax.gp.conditioning import TINY
from herdjax.integration.budget import ROUNDING, UNIFORM_DEVIATION, Answer, lone_run_error, misfit_error
from herdjax.integration.models.fits import POOR_ERROR
from herdjax.integration.models.warps import BLIND_ERROR
from herdjax.integration.posterior import Posterior
from herdjax.integration.surrogate.controls import Control, controls_for
from herdjax.integration.surrogate.functions import OfColumns
from herdjax.integration.surrogate.nodes import ROWS, large_sample, nodes, tail_nodes
from herdjax.integration.surrogate.paths import Functions, Paths
from herdjax.integration.surrogate.plain import PlainSample
from herdjax.integration.surrogate.smearing import Smearing
from herdjax.integration.warped import OUT_OF_REACH, PRECISION, in_sections, sampling_error
from herdjax.measures.charts import EDGE

_NODES, _MANY_OUTPUTS = 8192, 64  # for the paths. With more outputs there are a quarter as many.
_VISIBLE_ERROR = 0.1  # of an output's spread: it moves dozens of nodes across a threshold, and still acts linearly


class Question(NamedTuple):
    """Some means E g(f), as `Distribution.answer` takes them."""

    statistic: Callable[[np.ndarray], np.ndarray]  # the means, from values of f at the nodes
    sampled: Answer  # the same from the large sample
    plain_mean: np.ndarray  # and from the runs
    jackknife: np.ndarray  # √Σ (wᵢeᵢ)², for the plain sample's weights and the leave-one-out residuals of g
    spread: Any  # the standard deviation of g, or None for an event, whose probability gives it
    size: Any  # by how much g may differ on mass that no run has seen
    unexplained: Any  # the share of the variance of f that the ensemble misses
    unexplained_ranks: Any = None  # the same for its ranks, which serves for events
    magnification: Any = 1.0
    smeared: Any = 0.0  # an event's error by `Smearing`


class Distribution:
    def __init__(self, posterior: Posterior) -> None:
        self.posterior, self.ensemble, self.unseen = posterior, posterior.ensemble, posterior.unseen
        ensemble, self.space, self.runs = self.ensemble, posterior.space, posterior.runs
        self.nodes = nodes(self.space, _NODES if len(self.runs) <= _MANY_OUTPUTS else _NODES // 4, ensemble.seed)
        self.plain, self.functions = PlainSample(posterior, self.nodes), Functions(ensemble)
        self.paths = Paths(self.functions, self.nodes)
        self.groups = [group.coordinates for group in self.space.groups if group.coordinates]
        has_step = ensemble.joined((member.scale.step is not None for member in ensemble.members), others=0)[:, 0]
        self.edge_masses = self.unseen.edge_masses(self.runs) + has_step / (2 * self.runs.shape[1])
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
        return self.plain.believed(large_sample(self.functions, error, importance))

    @cached_property
    def believed(self) -> np.ndarray:
        """The predictions at the nodes, as far as the ensemble is believed."""
        return self.plain.believed(self.paths.mean)

    @cached_property
    def smearing(self) -> Smearing:
        return Smearing(self.ensemble, self.plain, self.nodes, self.believed)

    def probability(self, event: OfColumns) -> Answer:
        answer = self.expectation(event, is_event=True)
        return answer._replace(mean=answer.mean.clip(0, 1))

    def expectation(self, g: OfColumns, *, is_event: bool = False) -> Answer:
        """Where g is affine on the values that f takes, as any g is on two, this follows from their integrals."""
        ensemble, rng = self.ensemble, np.random.default_rng(0)
        if not np.isfinite(at_runs := g(self.runs)).all():
            raise ValueError("The function is NaN or infinite at one of the values of f.")
        # Test g beyond the values too, since f may reach a kink in g that no run has.
        values = np.hstack([self.runs, self.paths.mean])
        beyond = 2 * values - ensemble.centres[:, None] + ensemble.sizes[:, None] * rng.choice([-1, 1], values.shape)
        values = np.hstack([self.runs, self.plain.snapped(np.hstack([self.paths.mean, beyond]))])
        if is_event and not np.isin(g(values), (0, 1)).all():
            raise TypeError("event must return booleans, as lambda y: y > 3 does. For other functions, use expect.")
        slopes = g.slopes(values)
        if not (is_affine := slopes.any(1)).any():
            return self._mean_of(g)
        (mean, errors), residuals = self.posterior.integral, ensemble.runs - ensemble.left_out.mean
        # Outputs err together as their residuals do, and those that have none err apart.
        residuals = np.where(residuals.any(1, keepdims=True), residuals, rng.normal(size=residuals.shape))
        directions = residuals / np.hypot.reduce(residuals, axis=1, keepdims=True)
        spreads = [np.hypot.reduce(slopes * np.nan_to_num(each, posinf=0) @ directions, axis=1) for each in errors]
        offsets = (at_runs - slopes @ self.runs)[:, 0]
        affine = Answer(offsets + slopes @ mean, np.where(np.isinf(errors) @ (slopes.T != 0), np.inf, spreads))
        return affine if is_affine.all() else affine.where(is_affine, self._mean_of(g))

    def _mean_of(self, g: OfColumns) -> Answer:
        plain, ensemble, width = self.plain, self.ensemble, len(self.nodes)
        at_runs, at_nodes = g(self.runs), g(self.believed)
        values = np.hstack([at_runs, at_nodes])
        is_binary, extent = np.isin(values, (0, 1)).all(1), np.ptp(values, axis=1)
        chunks = (g(self.sample[:, start : start + width]) for start in range(0, self.sample.shape[1], width))
        sections = in_sections(np.hstack([in_sections(each).mean(2).T for each in chunks])).mean(2)
        spread = None if is_binary.all() else np.maximum(at_nodes.std(1), plain.deviation(at_runs))
        size = np.where(is_binary, 1, np.where(extent > 0, extent, np.abs(values[:, 0]) + (values[:, 0] == 0)))
        # Only the outputs that g reads count. One that has had one value matters only if g has had one too.
        taken = np.hstack([self.runs, self.believed])[:, : max(width, self.runs.shape[1])]
        signs = np.random.default_rng(0).choice([-1, 1], taken.shape)
        far = ensemble.centres[:, None] + ensemble.sizes[:, None] * signs / ROUNDING
        read = partial(g.largest_read, taken, far)
        least = (extent == 0) * read(1.0 * ~ensemble.varies)
        by_values, by_ranks = (
            read(each * ensemble.varies).clip(least) for each in (plain.unexplained, plain.unexplained_ranks)
        )
        residuals = at_runs[:, : len(ensemble.coordinates)] - g(plain.snapped(ensemble.left_out.mean))
        sampled = Answer.of(sections.mean(0), misfit=~is_binary * self._lone_run_error(residuals))
        return self.answer(
            Question(
                lambda path: g(path).mean(1),
                sampled.widened(
                    unseen=(EDGE + read(self.edge_masses)) * size,
                    sampling=sampling_error(sections),
                ),
                plain.mean(at_runs),
                self._jackknife(residuals),
                spread,
                size,
                by_values,
                by_ranks,
                self.magnifications.min(),
                is_binary * self.smearing.of_events(g) if is_binary.any() else 0.0,
            )
        )

    @cached_property
    def variance(self) -> Answer:
        """In multiples of the square of each output's size."""
        plain, standard = self.plain, self.ensemble.standard
        centre = plain.mean(standard(self.runs))[:, None]
        squares, foreseen = ((standard(each) - centre) ** 2 for each in (self.runs, self.ensemble.left_out.mean))
        believed = standard(self.believed)
        at_nodes = _squares(believed, believed)
        parts = np.array([(each.mean(1), each.var(1)) for each in map(standard, in_sections(self.sample))])
        sections = parts[:, 1] + (parts[:, 0] - parts[:, 0].mean(0)) ** 2
        mean, error = sections.mean(0), _net_error(sections, at_nodes, ROWS)
        far, masses = tail_nodes(self.space, len(self.nodes) // 4, self.ensemble.seed)
        in_tails = standard(plain.believed(self.functions.mean(lambda mean: mean(far), len(far))))
        in_tails = _squares(in_tails, believed)
        missed = _past_range(in_tails, at_nodes) @ masses
        for outputs, values, exact in self.controls:
            own = values(self.nodes)
            control = _squares(own, own)
            rest = at_nodes[outputs] - control
            own_error = np.hypot(_net_error(in_sections(rest).mean(2), rest, len(self.nodes)), exact.rounding)
            control = in_sections(control).mean(2)
            is_reached = np.abs(control.mean(0) - exact.whole) <= OUT_OF_REACH * sampling_error(control)
            is_better = is_reached & (own_error < error[outputs])
            mean[outputs[is_better]] = (exact.whole + rest.mean(1))[is_better]
            error[outputs[is_better]] = own_error[is_better]
            missed[outputs[is_better]] = (_past_range(in_tails[outputs] - _squares(values(far), own), rest) @ masses)[
                is_better
            ]
        is_warped = self.ensemble.joined((member.scale.is_warped for member in self.ensemble.members), others=0)[:, 0]
        precision = ROUNDING + is_warped * PRECISION  # no surer than its sampled integral
        residuals = squares[:, : foreseen.shape[1]] - foreseen
        # Mass that no run has seen may be like the worst run's share. A heavy tail's largest node would overstate that.
        worst = np.sort(at_nodes)[:, -1 - len(self.nodes) // squares.shape[1] :].mean(1)
        return self.answer(
            Question(
                lambda path: standard(path).var(1),
                # What lies past the nodes is also past most runs, so it counts as error too.
                Answer.of(
                    (mean + missed).clip(0),
                    misfit=self._lone_run_error(residuals),
                    unseen=np.hypot(missed, self.edge_masses * worst),
                    sampling=np.hypot(error, precision * mean),
                ),
                plain.mean(squares) / max(1 - 1 / plain.count, TINY),
                self._jackknife(residuals),
                np.maximum(at_nodes.std(1), plain.deviation(squares)),
                np.where(self.ensemble.varies, worst, np.where(self.ensemble.has_size, 1, np.inf)),
                plain.unexplained,
            )
        )

    def answer(self, question: Question) -> Answer:
        plain, unseen, (statistic, sampled, plain_mean, jackknife, spread, size, *_) = self.plain, self.unseen, question
        if plain.is_exact:
            return Answer.of(plain_mean)
        model = self.paths.effect(lambda path: statistic(plain.snapped(path)), question.magnification).std
        # What the ensemble predicts beyond the runs, and was not believed, may still be true.
        withheld = statistic(plain.snapped(self.paths.mean)) - statistic(self.believed)
        sampled = sampled.widened(model=2**0.5 * model, misfit=misfit_error(model, jackknife), unseen=withheld)
        # The plain sample's share. The two have the same runs, so neither makes the other surer.
        share = ((question.unexplained_ranks if spread is None else question.unexplained) / POOR_ERROR).clip(max=1)
        # Unless the ensemble has learnt nothing, the share is at most the ratio of their variances for this answer.
        relative_error = sampled.std * plain.count**0.5 / (_spread(spread, sampled.mean) + TINY)
        share = np.where(share < 1, np.fmin(share, relative_error.clip(max=1) ** 2), 1)
        mean = np.where(share < 1, sampled.mean + share * (plain_mean - sampled.mean), plain_mean)
        spread = _spread(spread, mean)
        sampling = spread * np.hypot(plain.count**-0.5, plain.noise_shares.max())
        errors = (1 - share) * sampled.errors + share * Answer.of(mean, sampling=sampling).errors
        # Smearing takes the residuals for independent errors, which overstates those of a model that predicts well.
        smeared = question.smeared * (question.unexplained**0.5 / BLIND_ERROR).clip(max=1)
        errors = np.maximum(errors, Answer.of(mean, misfit=(1 - share) * smeared).errors)
        # Neither the ensemble nor the plain sample knows f on the mass that all the runs missed.
        mass = np.hypot(unseen.doubtful_mass, question.unexplained**0.5 * unseen.missed_mass)
        return Answer(mean, errors).widened(unseen=size * mass, sampling=spread * self.space.measure_error)

    def _jackknife(self, residuals: np.ndarray) -> np.ndarray:
        return np.hypot.reduce(self.ensemble.cells * residuals, axis=1)

    def _lone_run_error(self, residuals: np.ndarray) -> Any:
        return lone_run_error(self.ensemble.cells, residuals) if self.ensemble.has_models else 0.0


def _spread(given: Any, mean: np.ndarray) -> np.ndarray:
    return np.sqrt((mean * (1 - mean)).clip(0)) if given is None else given


def _net_error(sections: np.ndarray, terms: np.ndarray, count: int) -> np.ndarray:
    """In a mean over a net. All its sections may round a rare level's count of nodes alike, and so hide that error."""
    return np.hypot(sampling_error(sections), UNIFORM_DEVIATION * np.abs(terms).max(1) / count)


def _squares(values: np.ndarray, sample: np.ndarray) -> np.ndarray:
    return (values - sample.mean(1, keepdims=True)) ** 2


def _past_range(terms: np.ndarray, sampled: np.ndarray) -> np.ndarray:
    """The part of each term that a mean of the `sampled` ones cannot have counted."""
    return terms - terms.clip(sampled.min(1, keepdims=True), sampled.max(1, keepdims=True))
