"""Weights on draws, as near their given ones as the draws' scores allow.

The method is exponential tilting: draw i, of mass mᵢ, gets a weight ∝ mᵢ exp(λ·hᵢ), where hᵢ holds Stein's identities
at that draw and λ makes their weighted means zero (`numerics/calibration.py`).

The identities hold within each of several separate modes, whatever their shares. So each mode is tested and tilted
alone, and keeps the share that the draws gave.
"""

from typing import Any, NamedTuple

import numpy as np

from herdjax.numerics.calibration import calibrate
from herdjax.numerics.sampling import effective_size
from herdjax.numerics.whitening import PrincipalAxes, correlations
from herdjax.stein.chains import burn_in, burn_in_of_chains, correlation_times, is_chain
from herdjax.stein.diagnosis import AT_A_BOUND, likely_cause, refusal, untransformed_bound
from herdjax.stein.identities import LEAST_STRENGTH, agrees, root_mean_squares, score_strengths, stein_identities
from herdjax.stein.modes import split_modes

# A tilt has failed if it leaves an identity off by a standard error, or too few effective draws.
_LARGEST_UNMET = 0.5  # of the identity's size: a cap on that standard error, which is large for few draws
_SMALLEST_SHARE, _FEWEST_LEFT = 0.01, (2, 50)  # under 2 is always too few, and 50 never is
# In squared standard errors. Meeting the thin axes more closely would waste draws that are merely too narrow.
_FINE_RIDGE, _THIN_RIDGE = 0.1, 100.0
_CURVED = 4.0  # the mean square of a whitened score, which is 1 for a Gaussian
_THINNEST = 1e-8  # the variance of a sum of identities below which it may be only rounding


class Tilted(NamedTuple):
    weights: np.ndarray  # they sum to 1
    effective: float  # how many independent draws they are worth, given the weights and any autocorrelation
    tilted: bool  # False if the weights are the given masses


def stein_tilt(points: Any, scores: Any, masses: Any = None) -> Tilted:
    """Weights under which the draws `points`, of shape (n, d), agree with their `scores` ∇log p.

    Draws that meet Stein's identities to within sampling error keep their `masses`. Others get the weights nearest to
    those, in relative entropy, that meet the identities. The rows are read in the order drawn, as one chain or as
    several of equal length.

    Raises:
        ValueError: If no weights on these draws can agree with the scores.
    """
    points, scores = np.asarray(points, float), np.asarray(scores, float)
    given = np.ones(len(points)) if masses is None else np.asarray(masses, float) / np.max(masses)
    early = burn_in_of_chains(points, scores, given > 0)
    given[early] = 0
    given /= given.sum()
    rows = np.flatnonzero(given > 0)
    # Copies of a row are one draw with their total mass, wherever they stand.
    _, firsts, copy_of = np.unique(points[rows], axis=0, return_index=True, return_inverse=True)
    distinct, copy_of = rows[np.sort(firsts)], np.argsort(np.argsort(firsts))[copy_of.ravel()]
    x, s, mass = points[distinct], scores[distinct], np.bincount(copy_of, given[rows]).astype(float)

    found, failed_mass = mass.copy(), 0.0
    for mode in split_modes(x, s, np.arange(len(x))):
        varying = np.ix_(mode, np.ptp(x[mode], axis=0) > 0)
        weights = _mode_weights(x[varying], s[varying], mass[mode], len(early) > 0)
        if weights is None:
            failed_mass += mass[mode].sum()
        else:
            found[mode] = weights
    tilted = bool(len(early) or (found != mass).any())
    # At a bound the identities fail though the draws are right, and a tilt would meet them by emptying that edge.
    if (tilted or failed_mass) and (column := untransformed_bound(x, s, mass)) is not None:
        raise refusal(AT_A_BOUND.format(column))
    if failed_mass > 0.5:
        raise refusal(likely_cause(x, s, mass))

    if tilted:
        found /= found.sum()
        given[rows] *= (found / mass)[copy_of]
    x, found = x[found > 0], found[found > 0]
    time = correlation_times(found[:, None] * (x - found @ x)).max() if is_chain(x) else 1.0
    return Tilted(given, max(float(effective_size(found) / time), 1.0), tilted)


def _mode_weights(x: np.ndarray, s: np.ndarray, mass: np.ndarray, trimmed: bool) -> np.ndarray | None:
    """Weights with the total mass of the draws that are not burn-in, or None if none can meet the identities."""
    if not x.size:
        return mass
    # Burn-in is one long excursion, which would widen the test's error bars enough to pass it.
    start = burn_in(x, s) if is_chain(x) else 0
    x, s, total = x[start:], s[start:], mass[start:].sum()
    weights = kept = mass[start:] / total
    agree = agrees(x, s, kept)
    if agree and not start and not trimmed:  # a trimmed chain is tilted anyway: the test misses its last drift
        return mass
    if not agree and score_strengths(x, s, kept).max() < LEAST_STRENGTH:
        return None
    for finer in (False, True):  # the first tilt finds where the density lies, and the second looks closely there
        values = stein_identities(x, s, weights, finer=finer)
        # An identity is met only as closely as its sampling error warrants.
        ridge = (_FINE_RIDGE if finer else 1) / effective_size(weights)
        weights = calibrate(kept, values / root_mean_squares(values, weights), 0.0, ridge, "entropy")
    basic, left = values[:, : 2 * x.shape[1]], effective_size(weights)
    unmet = np.abs(weights @ basic / root_mean_squares(basic, weights)).max() > min(left**-0.5, _LARGEST_UNMET)
    fewest = np.clip(_SMALLEST_SHARE * effective_size(kept), *_FEWEST_LEFT)
    if unmet or left < fewest:
        if not agree:
            return None
        weights = kept
    elif _is_curved(x, s, weights) and effective_size(closer := _along_ridges(x, s, kept, weights)) >= fewest:
        weights = closer
    return np.r_[np.zeros(start), total * weights]


def _is_curved(x: np.ndarray, s: np.ndarray, weights: np.ndarray) -> bool:
    """Whether in some direction the scores are far larger than those of a Gaussian with the draws' covariance."""
    covariance, units = correlations(np.atleast_2d(np.cov(x.T, aweights=weights, ddof=0)))
    scores = s * units @ PrincipalAxes.of(covariance).root()
    return np.linalg.eigvalsh(scores.T * weights @ scores)[-1] > _CURVED


def _along_ridges(x: np.ndarray, s: np.ndarray, given: np.ndarray, tilted: np.ndarray) -> np.ndarray:
    """A closer tilt of the `given` weights than `tilted` is.

    On a thin ridge each identity is mostly noise from the scores across it, and a tilt can meet them all by dropping
    the ridge's ends. Those show only in the sums where that noise cancels: the identities' thinnest principal axes.
    """
    values, size = stein_identities(x, s, tilted, finer=True, curved=True), effective_size(tilted)
    values /= root_mean_squares(values, tilted)
    variances, directions = PrincipalAxes.of(values.T * tilted @ values)
    ridge = np.minimum(_FINE_RIDGE, _THIN_RIDGE * np.maximum(variances, _THINNEST)) / size
    return calibrate(given, values @ directions, 0.0, ridge, "entropy")
