"""The likely cause, for the error message, when scores cannot describe some draws.

A column's strength, −cov(x, s), is 1 under the scores' density. Its sign and size tell a wrong sign from a wrong scale.
Draws that stay dense up to their extreme suggest a bounded parameter, for which Stein's identities do not hold.
"""

import numpy as np

from herdjax.stein.chains import burn_in, is_chain
from herdjax.stein.identities import LEAST_STRENGTH, agrees, score_strengths

_EDGE_DRAWS, _FEWEST_FOR_EDGES = 10, 100
_EDGE_SPACING = 8.0  # the outermost draws at an edge are at most this many times as far apart as the middle half
AT_A_BOUND = "column {} ends abruptly, as a bounded parameter does"


def refusal(cause: str) -> ValueError:
    return ValueError(
        f"The scores cannot describe these draws. The likely cause: {cause}. Check that the scores are ∇log p and not "
        "its negative, that they are on the draws' scale and not those of a far wider or distant density, and that "
        "bounded parameters are transformed to the whole line, Jacobian included."
    )


def likely_cause(x: np.ndarray, s: np.ndarray, mass: np.ndarray) -> str:
    varying = np.ptp(x, axis=0) > 0
    strengths, sizes = np.where(varying, score_strengths(x, s, mass), 1.0), x.std(0) * s.std(0)
    if (np.abs(strengths) < LEAST_STRENGTH * sizes)[varying].all():
        return "the scores are unrelated to the draws, as when their rows are in another order"
    weakest, strongest, edged = strengths.argmin(), strengths.argmax(), np.flatnonzero(_edges(x).any(0))
    if strengths[weakest] < -0.25:
        return f"the scores of column {weakest} have the wrong sign, as a potential energy's gradient does"
    if len(edged):
        return AT_A_BOUND.format(edged[strengths[edged].argmin()])
    if strengths[weakest] < 0.5:
        return f"the scores of column {weakest} are too small, as when a log-likelihood is averaged and not summed"
    if strengths[strongest] > 4:
        return f"the scores of column {strongest} are too large, as if their density were far narrower than the draws"
    return "their density lies far from the draws"


def _edges(x: np.ndarray) -> np.ndarray:
    """Whether each column's draws stay dense up to its least value, in row 0, and up to its greatest, in row 1."""
    if len(x) < _FEWEST_FOR_EDGES:
        return np.zeros((2, x.shape[1]), bool)
    ordered, k = np.sort(x, axis=0), _EDGE_DRAWS
    usual = (ordered[3 * len(x) // 4] - ordered[len(x) // 4]) / (len(x) / 2)
    return np.stack([ordered[k] - ordered[0], ordered[-1] - ordered[-1 - k]]) < _EDGE_SPACING * k * usual


def untransformed_bound(x: np.ndarray, s: np.ndarray, mass: np.ndarray) -> int | None:
    """A column with an edge, if draws that disagree with their scores agree once every edge is moved to infinity."""
    start = burn_in(x, s) if is_chain(x) else 0
    varying = np.flatnonzero(np.ptp(x[start:], axis=0) > 0)
    x, s, weights = x[start:, varying], s[start:, varying], mass[start:] / mass[start:].sum()
    lower, upper = edges = _edges(x)
    if not edges.any() or agrees(x, s, weights):
        return None
    margin = x.std(0) / len(x)  # about the gap to the true bound
    above, below = np.where(lower, x - x.min(0) + margin, 1), np.where(upper, x.max(0) - x + margin, 1)
    # For y = log(above / below), dx/dy is proportional to their product.
    length, bounded = np.where(lower & upper, above + below, 1), lower | upper
    scores = (s * above * below + lower * below - upper * above) / length
    agree = agrees(np.where(bounded, np.log(above / below), x), scores, weights)
    # Of several with an edge, the one whose scores are furthest from balancing.
    imbalance = np.hypot(weights @ s * x.std(0), score_strengths(x, s, weights) - 1)
    return int(varying[(bounded * imbalance).argmax()]) if agree else None
