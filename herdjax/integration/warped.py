"""The integral of a model of warped values, which has no formula. It is taken over a sample that follows its mass."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from herdjax.integration.models.model import IntegralMoments, Model
from herdjax.integration.models.warps import Warp, shrunk_to_range
from herdjax.integration.spaces import Space
from herdjax.numerics.moments import Sample
from herdjax.numerics.sampling import normal_net, resampled, widening

_PILOT, _NODES, _PAIRED = 512, 2048, 128  # draws to fit the proposal, to integrate, and for the double sum
PRECISION = 1e-5  # of an output's standard deviation: the sample misses tails that hold about this much
_BLOCKS = 8  # each block of the nodes is a net of its own, so their spread shows the sampling error
_ROUNDS = 24  # each can narrow the proposal about tenfold in volume
_EFFECTIVE_SHARE, _ELITE_SHARE = 0.3, 0.1
_OUT_OF_REACH = 4.0  # standard errors
_TAIL_RANGE = 2.0  # an unsure prediction further than this past the values is a polynomial running off in a tail
_PEAK_RANGE = 25.0  # warped values that span more than this are far beyond a heavy tail's, or any plain model


class Surface(NamedTuple):
    """The model at some nodes, on the warped scale."""

    level: np.ndarray  # the mean, but past the range of the values only as far as the model is sure of it
    deviation: np.ndarray
    upper: np.ndarray  # a standard deviation higher, but no higher than the values or the level
    withheld: np.ndarray  # how far the level is from the mean


class WarpedModel:
    """`model` fits, as its column `column`, one output's `usable` warped values less `centre`, over `scale`."""

    def __init__(
        self, space: Space, model: Model, column: int, warp: Warp, centre: float, scale: float, usable: np.ndarray
    ) -> None:
        self.space, self.model, self.warp, self.usable = space, model, warp, usable
        self.column, self.centre, self.scale = column, centre, scale
        self.values = centre + scale * model.values[:, column]
        self.amplitude = model.amplitude[column] * scale**2
        self.loo_error = model.loo_errors[column]
        self.is_peak = np.ptp(self.values) > _PEAK_RANGE

    def surface(self, coordinates: np.ndarray) -> Surface:
        mean, variance = self.model.predict(coordinates, self.column)
        mean, variance = self.centre + self.scale * mean, self.scale**2 * variance
        deviation, low, high = np.sqrt(variance), self.values.min(), self.values.max()
        level = shrunk_to_range(mean, variance, low, high)
        return Surface(level, deviation, np.minimum(level + deviation, np.maximum(level, high)), np.abs(mean - level))

    def nodes(self, count: int, seed: int, *, optimistic: bool = False) -> Sample:
        """An importance sample for the integral. Its proposal is fitted by the cross-entropy method.

        It is one Gaussian. The Student mixtures of `numerics/importance.py` cost Sobol' points much of their accuracy
        here, and the error bars of narrow peaks then fail.
        """
        space = self.space
        if space.support is not None:
            return space.support
        centre, root = np.zeros(space.dim), np.eye(space.dim)
        for turn in range(_ROUNDS):
            normals, log_masses = _defensive_draws(centre, root, _PILOT, seed + turn + 1)
            surface = self.surface(space.from_normal(normals))
            log_weights = log_masses + self.warp.log_slope(surface.upper if optimistic else surface.level)
            shares = special.softmax(log_weights)
            effective = 1 / (shares @ shares)
            if effective >= _EFFECTIVE_SHARE * _PILOT:
                break
            if effective < _ELITE_SHARE * _PILOT:  # too few to give a covariance, so the best ones count equally
                shares = 1.0 * (log_weights >= np.quantile(log_weights, 1 - _ELITE_SHARE))
                shares /= shares.sum()
            centre = shares @ normals
            root = linalg.cholesky(((normals - centre).T * shares) @ (normals - centre) + 1e-12 * np.eye(space.dim))
        normals, log_masses = _defensive_draws(centre, root, count, seed)
        return Sample(space.from_normal(normals), np.exp(log_masses) / count)

    def integral(self, plain: Model, output: int) -> IntegralMoments:
        """In the warp's units, from its origin. A plain model of the same output is the control variate."""
        seed = int(1e6 * abs(self.model.sites[0, 0]) % 2**32)  # a fixed one would give every design the same error
        (nodes, masses), values = self.nodes(_NODES, seed), self.values
        level, deviation, upper, withheld = self.surface(nodes)
        # The median, since the mean of a log-normal explodes where the model is unsure. `upside` is the difference.
        heights = self.warp.inverse(level)
        mean, sampling_variance = masses @ heights, 0.0
        if self.space.support is None:
            known, rounding = plain.mean_prediction(output)
            mean, sampling_variance = _controlled_mean(
                masses, heights, plain.predict(nodes, output)[0] - known, rounding
            )
        # A peak may lie where the model is unsure, or be higher than the points that graze it.
        slopes = np.exp(self.warp.log_slope(level))
        upside = masses @ (self.warp.inverse(upper) - heights - slopes * (upper - level))
        is_grazed = self.is_peak and (values > values.max() - _TAIL_RANGE).sum() <= self.space.dim + 1
        credible = np.where(is_grazed & (level >= values.max()), _PEAK_RANGE, _TAIL_RANGE)
        unconfirmed = masses @ (slopes * np.expm1(np.minimum(withheld, credible)))

        # To first order the integral is that of the warped model, under the measure times the slope.
        total = masses @ slopes
        weights, variance = self._linear_rule(Sample(nodes, masses * slopes / total), deviation)
        residuals, on_user_scale = self.model.conditioned.loo_residuals(values[:, None]), np.zeros(len(self.usable))
        predictions = (values - residuals[:, 0]).clip(values.min(), values.max())
        on_user_scale[self.usable] = self.warp.inverse(values) - self.warp.inverse(predictions)
        jackknife, numerical = total**2 * weights**2 @ residuals**2, sampling_variance + upside**2 + unconfirmed**2
        numerical += (PRECISION * total * min(self.scale, 1)) ** 2
        return IntegralMoments(np.array([mean]), total**2 * variance, jackknife, on_user_scale[:, None], numerical)

    def _linear_rule(self, sample: Sample, deviation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights and the variance of the warped model's mean over a sample, from a few of its nodes."""
        doubts = 1 + deviation / (sample.masses @ deviation + 1e-300)  # they lean to where the model is unsure
        picks = resampled(sample.masses * doubts, _PAIRED)
        nodes, shares = sample.points[picks], 1 / doubts[picks] / (1 / doubts[picks]).sum()
        weights, covariance = self.model.joint(nodes)
        own = shares**2 @ covariance.diagonal()  # a node paired with itself would bias the double sum
        variance = max(shares @ covariance @ shares - own, abs(own) * _PAIRED / _NODES)
        return weights @ shares, self.amplitude * variance


def _controlled_mean(
    masses: np.ndarray, heights: np.ndarray, control: np.ndarray, rounding: float
) -> tuple[float, float]:
    """An importance sample's mean height, and its variance, helped by a function whose mean is zero to `rounding`."""

    def variance(terms: np.ndarray) -> float:
        return terms.reshape(_BLOCKS, -1).mean(1).var(ddof=1) / _BLOCKS

    ratios = len(masses) * masses
    terms, zeros = ratios * heights, ratios[:, None] - 1
    # A control whose mean the nodes do not reproduce has mass out of their reach.
    if (masses @ control) ** 2 < _OUT_OF_REACH**2 * variance(ratios * control):
        zeros = np.column_stack([zeros, ratios * control])
    slopes = linalg.lstsq(zeros - zeros.mean(0), terms)[0]
    return (terms - zeros @ slopes).mean(), variance(terms - zeros @ slopes) + (slopes[1:].sum() * rounding) ** 2


def _defensive_draws(centre: np.ndarray, root: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws from N(centre, rootᵀroot) and, one in four, from a wide N(0, I), with their log importance weights."""
    dim, wide = len(centre), widening(len(centre))
    net = normal_net(count, dim + 1, seed)
    # On a few cores, threads that BLAS starts for these small products would hold up the compiled programs.
    coloured = np.einsum("ni,ij->nj", net[:, :-1], root)
    normals = np.where(net[:, -1:] < special.ndtri(0.25), wide * net[:, :-1], centre + wide**0.5 * coloured)
    whitened = np.einsum("ni,ij->nj", normals - centre, np.linalg.inv(root))
    squares = (normals**2).sum(1)
    near = np.log(0.75) - (whitened**2).sum(1) / (2 * wide) - np.log(wide**0.5 * root.diagonal()).sum()
    far = np.log(0.25) - squares / (2 * wide**2) - dim * np.log(wide)
    return normals, -squares / 2 - np.logaddexp(near, far)
