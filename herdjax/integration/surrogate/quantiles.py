"""Quantiles of each output, from the same sample and paths as its means. Needs x64 on."""

import numpy as np

from herdjax.integration.surrogate.distribution import ROUNDING, Distribution, in_quadrature
from herdjax.integration.surrogate.nodes import in_sections, sampling_error
from herdjax.integration.surrogate.plain import Answer
from herdjax.measures.charts import EDGE
from herdjax.numerics.cholesky import EPSILON

_TAIL_FACTOR = 20.0  # a tail is followed over this ratio of masses, to extrapolate it


def quantiles(distribution: Distribution, q: np.ndarray) -> Answer:
    """In shape (levels, outputs). The distribution itself turns an error in a mass into one in a quantile."""
    plain, sizes, levels = distribution.plain, distribution.sizes, np.outer(q, np.ones(len(distribution.runs)))
    plain_mean = plain.quantiles(levels)
    if plain.is_exact:
        return Answer(plain_mean, np.zeros_like(plain_mean))
    paths, rising = distribution.paths, distribution.rising
    mean, binomial = _at_levels(rising, levels), np.sqrt(levels * (1 - levels))
    sections = np.swapaxes([in_sections(distribution.sample <= each[:, None]).mean(2) for each in mean], 0, 1)
    bias = plain.bias(distribution.runs <= mean[..., None], 1.0 * (plain.mirrored <= mean[..., None]))
    shared = in_quadrature(EDGE, distribution.doubtful_mass, distribution.measure_error * binomial)
    mass = in_quadrature(
        sampling_error(sections), bias, shared, 1 / distribution.sample.shape[1], _step_error(distribution, mean)
    )

    def statistic(path: np.ndarray) -> np.ndarray:
        return distribution.standard(_at_levels(np.sort(plain.snapped(path)), levels).T).T

    effect = paths.effect(statistic, distribution.magnifications)
    span = np.maximum(*(np.abs(_at_levels(rising, levels + 2 * side * mass) - mean) / 2 for side in (-1, 1)))
    # Nothing is known past the edge of the design, where a tail may go on as it has, and then some.
    outer, inner = (np.abs((levels > 0.5) - EDGE * factor) for factor in (1, _TAIL_FACTOR))
    steps = np.log(EDGE / np.minimum(levels, 1 - levels)).clip(0) / np.log(_TAIL_FACTOR)
    beyond = 2 * steps * (_at_levels(rising, outer) - _at_levels(rising, inner))
    model = Answer(mean + sizes * effect.shift, in_quadrature(sizes * effect.std, span, beyond))

    half_width = 2 * np.hypot(binomial / plain.count**0.5, shared)
    ends = (levels + np.array([-half_width, half_width])).clip(levels / _TAIL_FACTOR, 1 - (1 - levels) / _TAIL_FACTOR)
    plain_std = np.max([np.abs(plain.quantiles(each) - plain_mean) / 2 for each in ends], axis=0)
    plain_std = np.hypot(plain_std, distribution.mixture.noise_shares * sizes)
    # A few order statistics are so unsure that even a rough model was measured to beat them.
    rough = distribution.roughness * sizes * paths.jackknife(statistic)
    mean, std = plain.blended(model, Answer(plain_mean, plain_std), doubt=rough)
    least = sizes * np.where(
        distribution.varies, ROUNDING, np.hypot(distribution.missed_mass, distribution.doubtful_mass)
    )
    return Answer(plain.snapped(mean.T).T, np.maximum(std, np.maximum(least, EPSILON * np.abs(mean))))


def _step_error(distribution: Distribution, places: np.ndarray) -> np.ndarray | float:
    """In the mass to either side of a repeated value. A quantile may stay there on all paths, yet be unsure."""
    plain, paths = distribution.plain, distribution.paths

    def masses(path: np.ndarray) -> np.ndarray:
        ranks, snapped = np.zeros(places.shape), plain.snapped(path)
        for output in np.flatnonzero(plain.has_atoms):
            rising = np.sort(snapped[output])
            ranks[:, output] = rising.searchsorted(places[:, output]) + rising.searchsorted(places[:, output], "right")
        return ranks / path.shape[1]

    if not plain.has_atoms.any():
        return 0.0
    return np.hypot(paths.effect(masses).std, paths.jackknife(masses))


def _at_levels(rising: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Of each row, at the levels in its column."""
    places = (levels * rising.shape[1]).astype(int).clip(0, rising.shape[1] - 1)
    return rising[np.arange(len(rising)), places]
