"""What the order of the draws says: whether they are a chain, its burn-in, and its autocorrelation.

A draw's distance from the bulk is (m − x)·s, for the median m and the draw's score s. Burn-in is a start that is much
further out than the chain ever goes again. The correlation time is 1 + 2 Σₖ ρₖ over the autocorrelations ρ, cut off by
the initial monotone sequence of Geyer, "Practical Markov chain Monte Carlo" (1992).
"""

import numpy as np
from scipy import fft

_MOST_CHAINS = 64  # every count up to this is tried, at one pass over the rows each
_SHORTEST_CHAIN = 30  # fewer draws say nothing through their order
_BURN_IN_MARGIN = 2.0  # times the furthest later draw, which a stationary chain's start all but never reaches


def is_chain(x: np.ndarray) -> bool:
    """Whether the order of the rows may be the order of a sampler. Sorted rows and grids are in no such order."""
    steps = np.diff(x, axis=0)
    return len(x) >= _SHORTEST_CHAIN and not ((steps > 0).any(0) ^ (steps < 0).any(0)).any()


def burn_in(x: np.ndarray, s: np.ndarray) -> int:
    """How many rows to drop from a chain that starts much further out than it ever goes again."""
    later = slice(len(x) // 2, None)
    distances = ((np.median(x[later], axis=0) - x) * s).sum(1)  # Mahalanobis', squared, if p is Gaussian
    arrival = np.argmax(distances <= np.median(distances[later]))
    furthest = np.abs(distances[arrival:]).max()
    if (distances[:arrival] > _BURN_IN_MARGIN * furthest).sum() < 2:
        return 0
    return np.flatnonzero(distances[:arrival] > furthest)[-1] + 1


def burn_in_of_chains(x: np.ndarray, s: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """The rows to drop if these are several chains laid end to end, which start much further out than any goes again.

    Alone, `burn_in` would take the later starts for places that the first chain visits.
    """
    size, found = np.flatnonzero(counted)[-1] + 1, np.zeros(0, int)  # weightless rows at the end may be padding
    if not is_chain(x[counted]):
        return found
    distances = np.where(counted, ((np.median(x[counted], axis=0) - x) * s).sum(1), 0)[:size]
    usual = np.median(distances[counted[:size]])
    for count in range(2, min(_MOST_CHAINS, size // _SHORTEST_CHAIN) + 1):
        if size % count == 0:
            chains = distances.reshape(count, -1)
            early = np.arange(size // count) < np.argmax(chains <= usual, axis=1)[:, None]
            furthest = np.abs(chains[~early]).max()
            burning = (early & (chains > _BURN_IN_MARGIN * furthest))[:, :2].all(1)
            rows = np.flatnonzero(burning[:, None] & early & (chains > furthest))
            if burning[1:].any() and len(rows) > len(found):
                found = rows
    return found


def correlation_times(series: np.ndarray) -> np.ndarray:
    """By what factor autocorrelation inflates the variance of each column's sum."""
    n, centred, times = len(series), series - series.mean(0), np.ones(series.shape[1])
    # Without this test, noise alone would give some of many independent columns a time well over 1.
    correlated = (centred[1:] * centred[:-1]).sum(0) > 3 / n**0.5 * (centred**2).sum(0)
    size = fft.next_fast_len(2 * n, real=True)
    covariances = fft.irfft(np.abs(fft.rfft(centred.T[correlated], size)) ** 2, size)
    pairs = covariances[:, : n - 1 : 2] + covariances[:, 1:n:2]
    times[correlated] = 2 * np.minimum.accumulate(np.maximum(pairs, 0), axis=1).sum(1) / covariances[:, 0] - 1
    return times
