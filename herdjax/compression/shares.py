"""A kernel for the shares of rows beyond each quantile of a column, which counts the tails as much as the middle.

Random rows miss a share p with variance p(1 − p)/n. Dividing each squared error by that is Anderson and Darling's
statistic, and its kernel is min(s, s′), where s is the logit of a value's rank. Values are binned by the quantiles that
they pass, so that the kernel's means come from a histogram.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.numerics.pairs import total

_MIDDLE_STEP = 1 / 16
_TAIL_RATIO, _MOST_TAIL_LEVELS = 1.6, 10  # each level is one more comparison for every value in the table


def share_levels(rarest: float) -> np.ndarray:
    """Even steps in the middle, and geometric ones in the tails, out to the `rarest` share."""
    rarest = min(rarest, _MIDDLE_STEP / 2)
    count = min(math.ceil(math.log(_MIDDLE_STEP / rarest, _TAIL_RATIO)), _MOST_TAIL_LEVELS)
    tail = np.geomspace(rarest, _MIDDLE_STEP, count, endpoint=False)
    return np.r_[tail, np.arange(_MIDDLE_STEP, 1, _MIDDLE_STEP), 1 - tail[::-1]]


def bins_of(values: Array, knots: Array) -> Array:
    return total((values > knot[None]).astype(jnp.int32) for knot in knots)


def histograms(bins: Array, amounts: Array, levels: np.ndarray) -> Array:
    """The sum of the amounts in each bin of each column, of shape (columns, bins)."""
    return jnp.zeros((bins.shape[1], len(levels) + 1)).at[np.arange(bins.shape[1])[None], bins].add(amounts)


def rank_logits(shares: Array, levels: np.ndarray) -> Array:
    """Each bin's height, from zero. It goes by the true shares, since tied values pass many quantiles at once."""
    middles = jnp.clip(jnp.cumsum(shares, axis=1) - shares / 2, levels[0] / 2, 1 - levels[0] / 2)
    logits = jnp.log(middles / (1 - middles))
    return logits - logits[:, :1]


def mean_minima(heights: Array, shares: Array) -> Array:
    """The kernel mean at each bin."""
    return jnp.sum(jnp.minimum(heights[:, :, None], heights[:, None]) * shares[:, None], axis=2)
