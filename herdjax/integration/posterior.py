"""The mean and standard deviation of each output's integral."""

from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from herdjax.gp.averaging import Ensemble, standardised
from herdjax.gp.model import FEWEST_VALUES, IntegralMoments
from herdjax.integration.exact import covering_weights, quadratic_integrals
from herdjax.integration.rivals import Rival, Rivals
from herdjax.integration.spaces import Space
from herdjax.integration.unseen import Unseen
from herdjax.integration.warped import PRECISION
from herdjax.numerics.cholesky import EPSILON

Noise = float | Literal["fit"]

_NEGLIGIBLE = 5.0  # a model this far behind the best in log evidence is left out
_ROUNDING = 1e-9  # of an output's standard deviation: the least error that rounding in a Gram matrix leaves
_MOST_WARPED = 64  # outputs, since each needs a sample of its own
_POOR = 0.5  # a model whose leave-one-out residuals have this share of the variance cannot overrule another
_OVERRULING_RATIO = 4.0  # of variances
_HARMLESS = 0.05  # of Monte Carlo's standard error: a warped model that is this sure is never overruled

# Chosen so that 95% intervals hold on the tuning integrands: docs/integration.md, "Error bars".
_WIDENING = 1.25


class _Verdict(NamedTuple):
    """What one model says of some outputs, on their standardised scale."""

    outputs: Any
    log_evidence: Any
    mean: Any
    variance: Any


class Posterior:
    """What values of shape (n, outputs), n ≥ 1, say about their integrals. Needs x64 on.

    Models are fitted to the outputs that vary, when they are first needed.
    """

    def __init__(
        self, space: Space, coordinates: np.ndarray, values: np.ndarray, noise: Noise, failed: np.ndarray
    ) -> None:
        if noise == 0:  # a repeated point would predict itself, and make the model look better than it is
            distinct = np.sort(np.unique(coordinates, axis=0, return_index=True)[1])
            coordinates, values = coordinates[distinct], values[distinct]
        self.space, self.coordinates, self.values, self.noise = space, coordinates, values, noise
        self.unseen = Unseen(space, coordinates, failed)
        self.varies = (values != values[0]).any(0)
        self.has_models = len(values) >= FEWEST_VALUES and bool(self.varies.any())
        self.standard = standardised(values[:, self.varies])

    @cached_property
    def plain(self) -> Ensemble:
        noise = self.noise if self.noise == "fit" else (self.noise**0.5 / self.standard.scale) ** 2
        return Ensemble(self.space.ladders, self.coordinates, self.standard.values, noise if self.noise else None)

    @cached_property
    def rivals(self) -> Rivals:
        """For outputs that leave them something to gain, those with the farthest outliers first.

        Noise is on the user's scale, so it rules them out.
        """
        is_open = (self.plain.loo_errors(self.plain.first) > (10 * PRECISION) ** 2 * self._variances) & (
            self.noise == 0
        )
        outputs = np.flatnonzero(is_open & self.space.has_sample)
        outputs = outputs[np.argsort(-np.abs(self.standard.values).max(0)[outputs], kind="stable")][:_MOST_WARPED]
        return Rivals(self.space, self.plain, self.values[:, self.varies], self.standard.scale, outputs.tolist())

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        values, count, varies = self.values, len(self.values), self.varies
        may_be_exact = self.noise == 0 and self.space.is_exact
        if may_be_exact and (weights := covering_weights(self.space, self.coordinates)) is not None:
            # Levels that were too rare to list may hold as much again as the rarest that were.
            rarest = weights * (weights < 1e3 * weights.min()) * (not self.space.is_listed_whole)
            return np.where(varies, weights @ values, values[0]), rarest @ np.abs(values)
        mean = values[0].copy()
        mean[varies] = self.standard.centre
        if count < FEWEST_VALUES:
            return mean, np.full(len(varies), np.inf)
        std = self.unseen.constant_std(mean)
        if self.has_models:
            shift = deviation = np.full(varies.sum(), np.nan)
            if may_be_exact:
                shift, deviation = quadratic_integrals(self.space, self.coordinates, self.standard)
            is_modelled = np.isnan(shift)
            if is_modelled.any():
                shift, deviation = np.where(is_modelled, self._averaged(), [shift, deviation])
            mean[varies] += self.standard.scale * shift
            std[varies] = np.hypot(self.standard.scale * deviation, self.unseen.std(values[:, varies], is_modelled))
        least = 0.0 if self.noise == "fit" else (self.noise / count) ** 0.5
        return mean, np.maximum(std, np.maximum(least, EPSILON * np.abs(mean)))

    @cached_property
    def _variances(self) -> np.ndarray:
        """Of the standardised values under the measure. Probes of a heavy tail can put these far below 1."""
        values, cells = self.standard.values, self.unseen.cells
        return cells @ (values - cells @ values) ** 2

    def _averaged(self) -> tuple[np.ndarray, np.ndarray]:
        """The moments of the mixture of all models, weighted by their evidence."""
        models, values = self.plain.models, self.standard.values
        evidence, best = self.plain.log_evidence(models), self.plain.best(models)
        verdicts = []
        for model, log_evidence in zip(models, evidence, strict=True):
            if (outputs := np.flatnonzero(log_evidence > evidence.max(0) - _NEGLIGIBLE)).size:
                integral = model.integral()
                variance = self._calibrated(integral)
                verdicts.append(_Verdict(outputs, log_evidence[outputs], integral.mean[outputs], variance[outputs]))
        mean, variance = _mixed(verdicts + self._warped_verdicts(_mixed(verdicts, len(best))[1]), len(best))
        for model in dict.fromkeys(best):
            if (error := self.space.sampling_error(model.prediction_weights)) is not None:
                is_best = np.array([each is model for each in best])
                mean += is_best * (error.correction @ values)
                variance += is_best * ((error.covariance @ values) * values).sum(0)
        return mean, np.sqrt(variance + _ROUNDING**2)

    def _warped_verdicts(self, plain_variances: np.ndarray) -> list[_Verdict]:
        models, (_, centre, scale) = self.plain.models, self.standard
        # A control variate must have no mass beyond the reach of a sample.
        controls = self.plain.best([model for model in models if model.candidate.is_tame])
        errors = self.plain.loo_errors(models)
        tolerated = np.maximum(_OVERRULING_RATIO * plain_variances, _HARMLESS**2 * self._variances / len(self.values))
        highest, verdicts = self.plain.log_evidence(models).max(0), []
        rivals: list[Rival] = sorted(self.rivals.each(first_only=False), key=lambda rival: -rival.log_evidence)
        for log_evidence, output, warped in rivals:
            if not log_evidence > highest[output] - _NEGLIGIBLE:
                continue
            integral, unit = warped.integral(controls[output], output), warped.warp.unit / scale[output]
            variance = unit**2 * self._calibrated(integral)[0]
            # Evidence rewards a close fit to the small values, which may matter little to the integral.
            is_overruled = errors[output] < _POOR and variance > tolerated[output]
            if np.isfinite(variance) and (warped.is_peak or not is_overruled):
                mean = (warped.warp.origin - centre[output]) / scale[output] + unit * integral.mean[0]
                verdicts.append(_Verdict(output, log_evidence, mean, variance))
                highest[output] = max(highest[output], log_evidence)
        return verdicts

    def _calibrated(self, integral: IntegralMoments) -> np.ndarray:
        """Points placed to suit a model make its own variance too small. The jackknife needs no model to be
        right, but credits nothing to the design, so it is too large. This lies between them.
        """
        between = _WIDENING**2 * np.sqrt(integral.variance) * np.sqrt(np.maximum(integral.jackknife, integral.variance))
        return between + self.unseen.surprise_variance(integral.loo_residuals) + integral.numerical_variance


def _mixed(verdicts: list[_Verdict], count: int) -> tuple[np.ndarray, np.ndarray]:
    log_total, (mean, variance) = np.full(count, -np.inf), np.zeros((2, count))
    for each in verdicts:
        log_total[each.outputs] = np.logaddexp(log_total[each.outputs], each.log_evidence)
    shares = [np.exp(each.log_evidence - log_total[each.outputs]) for each in verdicts]
    for each, share in zip(verdicts, shares, strict=True):
        mean[each.outputs] += share * each.mean
    for each, share in zip(verdicts, shares, strict=True):
        variance[each.outputs] += share * (each.variance + (each.mean - mean[each.outputs]) ** 2)
    return mean, variance
