"""The mean and standard deviation of each output's integral."""

import copy
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from herdjax.integration.exact import covering_weights, quadratic_integrals
from herdjax.integration.models.averaging import POOR_ERROR, Ensemble, standardised
from herdjax.integration.models.model import FEWEST_VALUES, IntegralMoments, Model
from herdjax.integration.spaces import Space
from herdjax.integration.unseen import Unseen
from herdjax.integration.warped import PRECISION
from herdjax.integration.warped_models import WarpedFit, WarpedModels
from herdjax.measures.charts import EDGE
from herdjax.numerics.cholesky import EPSILON

Noise = float | Literal["fit"]

_NEGLIGIBLE = 5.0  # a model this far behind the best in log evidence is left out
_ROUNDING = 1e-9  # of an output's standard deviation: the least error that rounding in a Gram matrix leaves
_MOST_WARPED = 64  # outputs, since each needs a sample of its own
_SPIKY = 0.4  # the squared mean deviation over the variance: 0.64 for a Gaussian, and 4p for a spike of mass p
_TOLERATED_RATIO = 4.0  # of variances
_HARMLESS = 0.05  # of Monte Carlo's standard error: sure enough for any use

# Chosen so that 95% intervals hold on the tuning integrands: docs/integration.md, "Error bars".
_WIDENING = 1.25


class _ModelMoments(NamedTuple):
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
        self, space: Space, coordinates: np.ndarray, values: np.ndarray, noise: Noise, missing: list[np.ndarray]
    ) -> None:
        if noise == 0:  # a repeated point would predict itself, and make the model look better than it is
            distinct = np.sort(np.unique(coordinates, axis=0, return_index=True)[1])
            coordinates, values = coordinates[distinct], values[distinct]
        self.space, self.coordinates, self.values, self.noise = space, coordinates, values, noise
        self.unseen = Unseen(space, coordinates, missing)
        self.varies = (values != values[0]).any(0)
        self.has_models = len(values) >= FEWEST_VALUES and bool(self.varies.any())
        self.standard = standardised(values[:, self.varies])

    def with_missing(self, missing: list[np.ndarray]) -> Self:
        """The same models, with other points that lack a result."""
        if len(missing) == len(self.unseen.missing) and all(map(np.array_equal, missing, self.unseen.missing)):
            return self
        other = copy.copy(self)
        other.unseen = Unseen(self.space, self.coordinates, missing)
        return other

    @cached_property
    def plain(self) -> Ensemble:
        noise = self.noise if self.noise == "fit" else (self.noise**0.5 / self.standard.scale) ** 2
        return Ensemble(
            self.space.model_sequences, self.coordinates, self.standard.values, noise if self.noise else None
        )

    @cached_property
    def warped_models(self) -> WarpedModels:
        """Of the outputs that the plain models do not yet predict precisely, those with the farthest outliers first.

        Noisy values get none, since their noise is additive only on the user's scale.
        """
        is_open = (self.plain.loo_errors(self.plain.first) > (10 * PRECISION) ** 2 * self._variances) & (
            self.noise == 0
        )
        outputs = np.flatnonzero(is_open & self.space.has_sample)
        outputs = outputs[np.argsort(-np.abs(self.standard.values).max(0)[outputs], kind="stable")][:_MOST_WARPED]
        return WarpedModels(self.space, self.plain, self.values[:, self.varies], self.standard.scale, outputs.tolist())

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        values, count, varies = self.values, len(self.values), self.varies
        may_be_exact = self.noise == 0 and self.space.is_exact
        if may_be_exact and (weights := covering_weights(self.space, self.coordinates)) is not None:
            # Levels that were too rare to list may hold as much again as the rarest that were.
            rarest = weights * (weights < 1e3 * weights.min()) * (not self.space.is_listed_whole)
            spread = self.space.precision * np.ptp(values, axis=0)  # where the masses come from draws
            return np.where(varies, weights @ values, values[0]), np.hypot(rarest @ np.abs(values), spread)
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
    def is_spiky(self) -> np.ndarray:
        """Whether each output that varies does nearly all of that in a small part of the measure."""
        masses, values = self.unseen.cells + EDGE, self.standard.values
        deviations = np.abs(values - masses @ values / masses.sum())
        return (masses @ deviations) ** 2 < _SPIKY * masses @ deviations**2

    @cached_property
    def _variances(self) -> np.ndarray:
        """Of the standardised values under the measure. Probes of a heavy tail can put these far below 1."""
        values, cells = self.standard.values, self.unseen.cells
        return cells @ (values - cells @ values) ** 2

    def _averaged(self) -> tuple[np.ndarray, np.ndarray]:
        """The moments of the mixture of all models, weighted by their evidence."""
        plain, values = self.plain, self.standard.values
        best, everything = plain.best(plain.models), np.full(values.shape[1], np.inf)
        moments = self._plain_moments(plain.first, plain.log_evidence(plain.first).max(0), everything)
        # Evidence rewards a close fit where the points are, which may say little of the integral. So other models are
        # counted only if they are nearly as sure of it as the first ones, or sure enough for any use.
        tolerated = _TOLERATED_RATIO * _mixed(moments, len(best))[1]
        tolerated = np.maximum(tolerated, _HARMLESS**2 * self._variances / len(values))
        moments += self._plain_moments(
            plain.models[len(plain.first) :], plain.log_evidence(plain.models).max(0), tolerated
        )
        mean, variance = _mixed(moments + self._warped_moments(moments, tolerated), len(best))
        for model in dict.fromkeys(best):
            if (error := self.space.sampling_error(model.prediction_weights)) is not None:
                is_best = np.array([each is model for each in best])
                mean += is_best * (error.correction @ values)
                variance += is_best * ((error.covariance @ values) * values).sum(0)
        if len(values) < 2 * self.space.dim and self.space.is_balanced(self.coordinates):
            # A net's own average is hard to beat, so a model with so few values may move it only where it is sure to.
            mean = np.where(mean**2 > variance, mean, 0)
        return mean, np.sqrt(variance + _ROUNDING**2 + self.space.precision**2 * self._variances)

    def _plain_moments(self, models: list[Model], highest: np.ndarray, tolerated: np.ndarray) -> list[_ModelMoments]:
        moments = []
        for model in models:
            (log_evidence,) = self.plain.log_evidence([model])
            if (is_counted := log_evidence > highest - _NEGLIGIBLE).any():
                integral = model.integral()
                variance = self._error_variance(integral)
                outputs = np.flatnonzero(is_counted & (variance <= tolerated))
                moments.append(_ModelMoments(outputs, log_evidence[outputs], integral.mean[outputs], variance[outputs]))
        return moments

    def _warped_moments(self, others: list[_ModelMoments], tolerated: np.ndarray) -> list[_ModelMoments]:
        plain, (_, centre, scale) = self.plain, self.standard
        # A control variate must have no mass beyond the reach of a sample.
        controls = plain.best([model for model in plain.models if model.candidate.is_tame])
        is_poor, highest, moments = plain.loo_errors(plain.first) > POOR_ERROR, _log_total(others, len(scale)), []
        fits: list[WarpedFit] = sorted(self.warped_models.each(first_only=False), key=lambda fit: -fit.log_evidence)
        for log_evidence, output, warped in fits:
            if not log_evidence > highest[output] - _NEGLIGIBLE:
                continue
            integral, unit = warped.integral(controls[output], output), warped.warp.unit / scale[output]
            variance = unit**2 * self._error_variance(integral)[0]
            # Plain models that have only grazed a peak are surer than they should be.
            knows_better = warped.is_peak or (is_poor[output] and warped.loo_error < POOR_ERROR**2)
            if variance <= tolerated[output] or (knows_better and self.is_spiky[output] and np.isfinite(variance)):
                mean = (warped.warp.origin - centre[output]) / scale[output] + unit * integral.mean[0]
                moments.append(_ModelMoments(output, log_evidence, mean, variance))
                highest[output] = max(highest[output], log_evidence)
        return moments

    def _error_variance(self, integral: IntegralMoments) -> np.ndarray:
        """Points placed to suit a model make its own variance too small. The jackknife needs no model to be
        right, but credits nothing to the design, so it is too large. This lies between them.
        """
        between = _WIDENING**2 * np.sqrt(integral.variance) * np.sqrt(np.maximum(integral.jackknife, integral.variance))
        return between + self.unseen.missed_region_variance(integral.loo_residuals) + integral.numerical_variance


def _log_total(moments: list[_ModelMoments], count: int) -> np.ndarray:
    total = np.full(count, -np.inf)
    for each in moments:
        total[each.outputs] = np.logaddexp(total[each.outputs], each.log_evidence)
    return total


def _mixed(moments: list[_ModelMoments], count: int) -> tuple[np.ndarray, np.ndarray]:
    log_total, (mean, variance) = _log_total(moments, count), np.zeros((2, count))
    shares = [np.exp(each.log_evidence - log_total[each.outputs]) for each in moments]
    for each, share in zip(moments, shares, strict=True):
        mean[each.outputs] += share * each.mean
    for each, share in zip(moments, shares, strict=True):
        variance[each.outputs] += share * (each.variance + (each.mean - mean[each.outputs]) ** 2)
    return mean, variance
