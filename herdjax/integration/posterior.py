"""Each output's integral: exact where it can be, and otherwise the ensemble's, widened for what no run has seen."""

from functools import cached_property

import numpy as np

from herdjax.gp.conditioning import TINY
from herdjax.integration.budget import ROUNDING, Answer
from herdjax.integration.ensemble import Ensemble
from herdjax.integration.exact import covering_weights, quadratic_integrals
from herdjax.integration.models.model import FEWEST_VALUES
from herdjax.integration.unseen import Unseen
from herdjax.integration.weighting import sample_weights
from herdjax.numerics.cholesky import EPSILON

_NODES = 2**14  # that weigh held-out results: several for each of the fewest that pass the memory limit


class Posterior:
    """An ensemble, and what lies outside it. Needs x64 on.

    `missing` are sets of points that lack a result, as `Unseen` takes them. `held_out` are the coordinates and values
    of any results that were too many to fit.
    """

    def __init__(self, ensemble: Ensemble, missing: list[np.ndarray], held_out: tuple[np.ndarray, np.ndarray]) -> None:
        self.ensemble, self.space, self.held_out = ensemble, ensemble.space, held_out
        self.unseen = Unseen(self.space, np.vstack([ensemble.coordinates, held_out[0]]), missing)
        self.runs = np.hstack([ensemble.runs, held_out[1]])
        self._may_be_exact = ensemble.noise == 0 and self.space.is_exact

    @cached_property
    def covering(self) -> np.ndarray | None:
        """The mass of each run, if they are all of a finite support."""
        return covering_weights(self.space, self.unseen.coordinates) if self._may_be_exact else None

    @cached_property
    def integral(self) -> Answer:
        ensemble, runs, count = self.ensemble, self.runs, self.runs.shape[1]
        if (weights := self.covering) is not None:
            # Levels that were too rare to list may hold as much again as the rarest that were.
            rarest = weights * (weights < 1e3 * weights.min()) * (not self.space.is_listed_whole)
            mean = np.where(np.ptp(runs, axis=1) > 0, runs @ weights, runs[:, 0])
            return Answer.of(mean, unseen=np.abs(runs) @ rarest, sampling=self.space.precision * np.ptp(runs, axis=1))
        if count < FEWEST_VALUES:
            return Answer.of(ensemble.centres, unseen=np.inf)
        mean, rounding = np.full((2, len(runs)), np.nan)
        if self._may_be_exact:
            mean, rounding = quadratic_integrals(self.space, self.unseen.coordinates, runs, ensemble.centres)
        answer, is_exact, varies = Answer.of(mean, sampling=rounding), ~np.isnan(mean), np.ptp(runs, axis=1) > 0
        if not is_exact[varies].all():
            answer = answer.where(is_exact, self._modelled())
        answer = answer.where(varies, Answer.of(runs[:, 0]))
        answer = answer.widened(unseen=self.unseen.error(ensemble, runs, is_exact))
        # No estimate is surer than the mean of the noise, or than its own last digit.
        least = np.maximum(
            0.0 if ensemble.noise == "fit" else (ensemble.noise / count) ** 0.5, EPSILON * abs(answer.mean)
        )
        return answer.widened(sampling=least * np.sqrt(1 - (answer.std.clip(max=least) / (least + TINY)) ** 2))

    def _modelled(self) -> Answer:
        ensemble, space = self.ensemble, self.space
        answer = ensemble.integral
        for member in ensemble.best_plain(bool) if ensemble.has_models and not space.is_exact else ():
            correction, covariance = space.sampling_error(member.model)
            shift, error = np.zeros((2, len(self.runs)))
            shift[member.outputs] = member.levels @ correction
            error[member.outputs] = np.sqrt((member.levels @ covariance * member.levels).sum(1))
            answer = Answer(answer.mean + ensemble.sizes * shift, answer.errors).widened(
                sampling=ensemble.sizes * error
            )
        if len(ensemble.coordinates) < 2 * space.dim and space.is_balanced(ensemble.coordinates):
            # With so few values the Sobol' average is hard to beat. Keep it unless the model differs significantly.
            is_sure = np.abs(answer.mean - ensemble.centres) > answer.std
            answer = answer._replace(mean=np.where(is_sure, answer.mean, ensemble.centres))
        if len(self.held_out[0]) and space.has_sample:
            answer = self._checked(answer)
        return answer.widened(sampling=np.hypot(ROUNDING * ensemble.sizes, space.precision * ensemble.spreads))

    def _checked(self, answer: Answer) -> Answer:
        """The ensemble as a control variate: its mean error at the held-out results measures that of its integral.

        The measurement and the ensemble's own claim are weighed by their variances, as in a Kalman update.
        """
        ensemble, (coordinates, runs) = self.ensemble, self.held_out
        predictions = (member.scale.values(member.predict(coordinates)[0]) for member in ensemble.members)
        residuals = (runs - ensemble.joined(predictions, len(coordinates))) / ensemble.sizes[:, None]
        weights = sample_weights(self.space, coordinates, self.space.draws(_NODES, ensemble.seed))
        shift = residuals @ weights
        error = np.hypot.reduce((residuals - shift[:, None]) * weights, axis=1) + ROUNDING
        claimed = np.maximum((answer.std / ensemble.sizes) ** 2, shift**2 - error**2)
        gain = claimed / (claimed + error**2)
        checked = Answer(answer.mean + ensemble.sizes * gain * shift, (1 - gain) * answer.errors)
        return checked.widened(sampling=ensemble.sizes * gain * error)
