"""A kernel for the shares of rows beyond each quantile of a column, which counts the tails as much as the middle.

Random rows miss a share p with variance p(1 − p)/n. Dividing each squared error by that is Anderson and Darling's
statistic, and its kernel is min(s, s′), where s is the logit of a value's rank. Values are binned by the quantiles that
they pass, so that the kernel's means come from a histogram. Arrays here have one row for each column of the table.

Source: Anderson and Darling, "Asymptotic theory of certain 'goodness of fit' criteria based on stochastic processes"
(1952).
"""

import math

import numpy as np
from jax import Array

from herdjax.numerics.arrays import namespace, segment_sum
from herdjax.numerics.pairs import total

_MIDDLE_STEP = 1 / 16
_TAIL_RATIO, _MOST_TAIL_LEVELS = 1.6, 10  # each level is one more comparison for every value in the table


def share_levels(rarest: Array, least: float) -> Array:
    """Even steps in the middle, and geometric ones in the tails, out to the `rarest` share.

    There are as many as it takes to reach `least`, a bound on that share which is known when compiling.
    """
    xp = namespace(rarest)
    count = min(math.ceil(math.log(max(_MIDDLE_STEP / least, 2), _TAIL_RATIO)), _MOST_TAIL_LEVELS)
    tail = _MIDDLE_STEP * xp.minimum(rarest / _MIDDLE_STEP, 1 / 2) ** np.linspace(1, 0, count, endpoint=False)
    return xp.concatenate([tail, np.arange(_MIDDLE_STEP, 1, _MIDDLE_STEP), 1 - tail[::-1]])


def bins_of(columns: Array, knots: Array) -> Array:
    """For each value, its place in a flattened array of shape (columns, bins)."""
    xp = namespace(columns, knots)
    passed = total((columns > knot[:, None]).astype(np.int8) for knot in knots)
    return passed.astype(np.int32) + (len(knots) + 1) * xp.arange(len(columns), dtype=np.int32)[:, None]


def histograms(bins: Array, amounts: Array, count: int) -> Array:
    """The sum of the amounts in each of the `count` bins of each column."""
    amounts = namespace(bins, amounts).broadcast_to(amounts, bins.shape)
    return segment_sum(amounts.ravel(), bins.ravel(), len(bins) * count).reshape(len(bins), count)


def rank_logits(shares: Array, levels: Array) -> Array:
    """Each bin's height, from zero. It goes by the true shares, since tied values pass many quantiles at once."""
    xp = namespace(shares)
    middles = xp.clip(xp.cumsum(shares, axis=1) - shares / 2, levels[0] / 2, 1 - levels[0] / 2)
    logits = xp.log(middles / (1 - middles))
    return logits - logits[:, :1]


def mean_minima(heights: Array, shares: Array) -> Array:
    """The kernel mean at each bin."""
    return (namespace(heights, shares).minimum(heights[:, :, None], heights[:, None]) * shares[:, None]).sum(axis=2)
