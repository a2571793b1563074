"""Quantiles of each output, by inverting its distribution function. Needs x64 on.

F(t) = P(f ≤ t) gets the answer and the error bar that any probability gets. The quantile at level q is where F reaches
q, and its 95% interval holds every t at which F's own interval holds q: Woodruff, "Confidence intervals for medians and
other position measures" (1952). Where F's interval holds q however far out t goes, that end is infinite.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from herdjax.gp.conditioning import TINY
from herdjax.integration.budget import ROUNDING, Answer, Z
from herdjax.integration.surrogate.distribution import Distribution, Question
from herdjax.integration.warped import in_sections, sampling_error
from herdjax.measures.charts import EDGE
from herdjax.numerics.cholesky import EPSILON

_LEVELS = special.expit(np.linspace(1, -1, 97) * special.logit(EDGE / 2))  # of the sample, at which F is found
_STEPS = np.geomspace(2**-8, 2**6, 24)  # and further out, in multiples of the sample's range


class Quantiles(NamedTuple):
    """In shape (levels, outputs)."""

    answer: Answer
    below: np.ndarray  # the standard deviations of the interval's two sides
    above: np.ndarray


def quantiles(distribution: Distribution, q: np.ndarray) -> Quantiles:
    plain, runs = distribution.plain, distribution.runs
    if plain.is_exact:
        mean = np.quantile(runs, q - ROUNDING * q, axis=1, weights=plain.weights, method="inverted_cdf")
        return Quantiles(Answer.of(mean), 0 * mean, 0 * mean)
    sections = np.sort(in_sections(distribution.sample))
    thresholds = _thresholds(distribution, sections, q)
    cdf = _distribution_function(distribution, sections, thresholds)
    mean = _crossing(thresholds, np.maximum.accumulate(cdf.mean), q)
    mean = plain.snapped(mean.clip(thresholds[0], thresholds[-1]).T).T
    low = _crossing(thresholds, np.maximum.accumulate(cdf.mean + Z * cdf.std), q)
    high = _crossing(thresholds, np.minimum.accumulate((cdf.mean - Z * cdf.std)[::-1])[::-1], q)
    least = np.maximum(ROUNDING * distribution.ensemble.sizes, EPSILON * np.abs(mean))
    below, above = np.maximum([(mean - low) / Z, (high - mean) / Z], least)
    # The parts are in the proportions of F's, at the end of the longer side.
    ends = np.where(below > above, low, high)
    places = (thresholds[:, None] < ends).sum(0).clip(max=len(thresholds) - 1)
    shares = np.take_along_axis(cdf.errors / (cdf.std + TINY), places[None], axis=1)
    std = np.maximum(below, above)
    answer = Answer(mean, shares * np.nan_to_num(std, posinf=0)).where(std < np.inf, Answer.of(mean, unseen=np.inf))
    return Quantiles(answer, below, above)


def _thresholds(distribution: Distribution, sections: np.ndarray, q: np.ndarray) -> np.ndarray:
    """In shape (thresholds, outputs), rising."""
    rising, runs = np.sort(np.concatenate(sections, axis=1)), distribution.runs
    inner = rising[:, (np.append(_LEVELS, q) * rising.shape[1]).astype(int)].T
    ends = np.array([np.minimum(rising[:, 0], runs.min(1)), np.maximum(rising[:, -1], runs.max(1))])
    steps = np.outer(_STEPS, np.maximum(np.ptp(inner, axis=0), distribution.ensemble.sizes))
    inner = np.vstack([inner, ends])
    # F jumps at a value that f repeats, so it is found on both sides.
    return np.sort(np.vstack([inner[0] - steps, np.nextafter(inner, -np.inf), inner, inner.max(0) + steps]), axis=0)


def _distribution_function(distribution: Distribution, sections: np.ndarray, thresholds: np.ndarray) -> Answer:
    """What `probability` gives for the events f ≤ t, but from sorted values, so that many thresholds cost no more."""
    plain, runs, ensemble = distribution.plain, distribution.runs, distribution.ensemble

    def ranks(rising: np.ndarray) -> np.ndarray:
        return np.transpose([row.searchsorted(own, "right") for row, own in zip(rising, thresholds.T, strict=True)])

    def totals(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Of the weights of the values up to each threshold."""
        sums = np.pad(weights[np.argsort(values)].cumsum(1), ((0, 0), (1, 0))).T
        return np.take_along_axis(sums, ranks(np.sort(values)), axis=0)

    by_section = np.array([ranks(each) for each in sections]) / sections.shape[2]
    # A run's residual is ±1 at the thresholds between its value and its prediction from the others.
    low, high = np.sort([ensemble.runs, plain.snapped(ensemble.left_out.mean)], axis=0)
    jackknife = np.sqrt((totals(low, ensemble.cells**2) - totals(high, ensemble.cells**2)).clip(0))
    return distribution.answer(
        Question(
            lambda path: ranks(np.sort(path)) / path.shape[1],
            Answer.of(by_section.mean(0), unseen=EDGE + distribution.edge_masses, sampling=sampling_error(by_section)),
            totals(runs, plain.weights),
            jackknife,
            None,
            1.0,
            plain.unexplained,
            plain.unexplained_ranks,
            distribution.magnifications,
            distribution.smearing.of_thresholds(thresholds),
        )
    )


def _crossing(thresholds: np.ndarray, rising: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Where each column first reaches each level. Infinite if it starts above the level, or stays below."""
    columns = zip(rising.T, thresholds.T, strict=True)
    return np.transpose([np.interp(q, masses, places, -np.inf, np.inf) for masses, places in columns])
