"""Stein's identities on draws, and the test of whether they hold.

The score of a density p is s(x) = ∇log p(x). For a smooth g, integration by parts gives Stein's identity

    E[g(x) sⱼ(x) + ∂ⱼg(x)] = 0 under p,

which needs no normalising constant (see Gorham and Mackey, "Measuring sample quality with kernels", 2017). With g = 1
it tests the draws' location, with g = xⱼ their scale, with smooth steps their shape, and with g = xᵢ their correlation.
Each identity gets a t test, and Bonferroni's correction joins them. In this folder `x` holds the draws and `s` their
scores, both of shape (n, d).
"""

import numpy as np
from scipy import special

from herdjax.numerics.sampling import effective_size
from herdjax.stein.chains import correlation_times, is_chain

_FALSE_ALARMS = 1e-3  # the chance of tilting a mode whose draws are right
_STEP_CENTRES = (-2.0, -1.0, 0.0, 1.0, 2.0)  # of the tanh steps among the g, in standard units
_DRAWS_PER_IDENTITY = 5  # with fewer, meeting the finer identities costs more than it gains
_MOST_IDENTITIES, _MOST_VALUES = 256, 2**25  # bound the time and memory that the finer identities take
NORMAL_IQR = 1.349  # the distance between a Gaussian's quartiles, in standard deviations
LEAST_STRENGTH = 0.2  # if no column's scores are stronger, a tilt could meet the identities only by fitting noise


def stein_identities(
    x: np.ndarray, s: np.ndarray, weights: np.ndarray, *, finer: bool, curved: bool = False
) -> np.ndarray:
    """Columns of mean zero under p: for location and scale, and then for shape and correlation if the draws allow.

    With `curved`, what room is left goes to steps in one coordinate times the score of another. Sums of those can
    follow a curved ridge, along which its large sideways scores cancel.
    """
    n, dim = x.shape
    low, middle, high = np.quantile(x, [0.25, 0.5, 0.75], axis=0, weights=weights, method="inverted_cdf")
    unit = np.where(high > low, (high - low) / NORMAL_IQR, np.ptp(x, axis=0))
    z, s = (x - middle) / np.where(unit > 0, unit, 1), s * unit
    columns = [s, z * s + (unit > 0)]
    room = finer * min(effective_size(weights) / _DRAWS_PER_IDENTITY, _MOST_IDENTITIES, _MOST_VALUES / n) - 2 * dim
    if len(_STEP_CENTRES) * dim <= room:
        room -= len(_STEP_CENTRES) * dim
        steps = (np.tanh(z - centre) for centre in _STEP_CENTRES)
        columns += [step * s + (1 - step**2) * (unit > 0) for step in steps]
    if dim * (dim - 1) / 2 <= room:
        room -= dim * (dim - 1) / 2
        first, second = np.triu_indices(dim, 1)
        columns.append(z[:, first] * s[:, second] + z[:, second] * s[:, first])
    if curved and (count := int(room / (1 + 2 * len(_STEP_CENTRES)))) > 0:
        first, second = _coupled_pairs(s, weights)[:, :count]
        columns.append(z[:, first] * s[:, second] - z[:, second] * s[:, first])
        along, across = z[:, np.r_[first, second]], s[:, np.r_[second, first]]
        columns += [np.tanh(along - centre) * across for centre in _STEP_CENTRES]
    return np.hstack(columns)


def _coupled_pairs(s: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """All pairs of columns, from those whose scores are most often large together, as they are across a ridge."""
    sizes = np.abs(s) - weights @ np.abs(s)
    sizes /= root_mean_squares(sizes, weights)
    pairs = np.triu_indices(s.shape[1], 1)
    return np.array(pairs)[:, np.argsort(-(sizes.T * weights @ sizes)[pairs], kind="stable")]


def root_mean_squares(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of each column. The identities are in standard units, so the floor is on their scale."""
    return np.maximum(np.sqrt(weights @ values**2), 1e-6)


def agrees(x: np.ndarray, s: np.ndarray, weights: np.ndarray) -> bool:
    """Whether every identity holds to within its sampling error."""
    terms = weights[:, None] * stein_identities(x, s, weights, finer=True)
    times = correlation_times(terms) if is_chain(x) else np.ones(terms.shape[1])
    # Under p an identity's variance is about 1 or more. A few draws that miss the tails would put it far lower.
    variances = np.maximum((terms**2).sum(0), weights @ weights) * times
    # A short chain shows its correlation time only roughly.
    freedom = np.where(times > 1, len(x) / (2 * times), np.inf)
    chances = 2 * special.stdtr(freedom, -np.abs(terms.sum(0)) / np.sqrt(variances))
    return chances.min() * len(chances) > _FALSE_ALARMS


def score_strengths(x: np.ndarray, s: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """−cov(x, s) for each column, which is 1 under p. For a Gaussian p it is the draws' variance over p's."""
    return -weights @ ((x - weights @ x) * s)
