"""Weights on draws, as near their given ones as the draws' scores allow.

For a smooth g, E[g(x) ∂ⱼlog p(x) + ∂ⱼg(x)] = 0 under p. These are Stein's identities. They hold within each of several
separate modes, whatever their shares, so each mode is tested and tilted alone and keeps the share that the draws gave.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, linalg, special

_FALSE_ALARMS = 1e-3  # the chance of tilting a mode whose draws are right
_STEP_CENTRES = (-2.0, -1.0, 0.0, 1.0, 2.0)  # of the tanh steps among the g, in standard units
_DRAWS_PER_IDENTITY = 5  # with fewer, meeting the finer identities costs more than it gains
_MOST_IDENTITIES, _MOST_VALUES = 256, 2**25  # bound the time and memory that the finer identities take

# A tilt has failed if it leaves an identity off by a standard error, or too few effective draws.
_LARGEST_UNMET = 0.5  # as a share of the identity's size, for when the draws are so few that any error is standard
_SMALLEST_SHARE, _FEWEST_LEFT = 0.01, (2, 50)  # under 2 is always too few, and 50 never is
_WEAKEST_PULL = 0.2  # if no column's scores pull harder, a tilt could meet the identities only by fitting noise

_SMALLEST_MODE = 10  # draws
_VALLEY_DEPTH = 5.0  # in log density: what is cut off there disturbs no identity
_VALLEY_THINNING = 3.0  # how many times sparser the draws are there than at the peaks

_MOST_CHAINS = 64  # every count up to this is tried, at one pass over the rows each
_SHORTEST_CHAIN = 30  # fewer draws say nothing through their order
_BURN_IN_MARGIN = 2.0

_EDGE_DRAWS, _FEWEST_FOR_EDGES = 10, 100
_EDGE_SPACING = 8.0  # the outermost draws at an edge are at most this many times as far apart as the middle half
_AT_A_BOUND = "column {} ends abruptly, as a bounded parameter does"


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
    early = _burn_in_of_chains(points, scores, given > 0)
    given[early] = 0
    given /= given.sum()
    rows = np.flatnonzero(given > 0)
    # Copies of a row are one draw with their total mass, wherever they stand.
    _, firsts, copy_of = np.unique(points[rows], axis=0, return_index=True, return_inverse=True)
    distinct, copy_of = rows[np.sort(firsts)], np.argsort(np.argsort(firsts))[copy_of.ravel()]
    x, s, mass = points[distinct], scores[distinct], np.bincount(copy_of, given[rows]).astype(float)

    found, hopeless = mass.copy(), 0.0
    for mode in _modes(x, s, np.arange(len(x))):
        varying = np.ix_(mode, np.ptp(x[mode], axis=0) > 0)
        weights = _mode_weights(x[varying], s[varying], mass[mode], len(early) > 0)
        if weights is None:
            hopeless += mass[mode].sum()
        else:
            found[mode] = weights
    tilted = bool(len(early) or (found != mass).any())
    # At a bound the identities fail though the draws are right, and a tilt would meet them by emptying that edge.
    if (tilted or hopeless) and (column := _untransformed_bound(x, s, mass)) is not None:
        raise _refusal(_AT_A_BOUND.format(column))
    if hopeless > 0.5:
        raise _refusal(_likely_cause(x, s, mass))

    if tilted:
        found /= found.sum()
        given[rows] *= (found / mass)[copy_of]
    x, found = x[found > 0], found[found > 0]
    time = _correlation_times(found[:, None] * (x - found @ x)).max() if _is_chain(x) else 1.0
    return Tilted(given, max(float(_effective(found) / time), 1.0), tilted)


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"The scores cannot describe these draws. The likely cause: {cause}. Check that the scores are ∇log p and not "
        "its negative, that they are on the draws' scale and not those of a far wider or distant density, and that "
        "bounded parameters are transformed to the whole line, Jacobian included."
    )


def _likely_cause(x: np.ndarray, s: np.ndarray, mass: np.ndarray) -> str:
    varying = np.ptp(x, axis=0) > 0
    pulls, sizes = np.where(varying, _pulls(x, s, mass), 1.0), x.std(0) * s.std(0)
    if (np.abs(pulls) < _WEAKEST_PULL * sizes)[varying].all():
        return "the scores are unrelated to the draws, as when their rows are in another order"
    weakest, strongest, edged = pulls.argmin(), pulls.argmax(), np.flatnonzero(_edges(x).any(0))
    if pulls[weakest] < -0.25:
        return f"the scores of column {weakest} have the wrong sign, as a potential energy's gradient does"
    if len(edged):
        return _AT_A_BOUND.format(edged[pulls[edged].argmin()])
    if pulls[weakest] < 0.5:
        return f"the scores of column {weakest} are too small, as when a log-likelihood is averaged and not summed"
    if pulls[strongest] > 4:
        return f"the scores of column {strongest} are too large, as if their density were far narrower than the draws"
    return "their density lies far from the draws"


def _pulls(x: np.ndarray, s: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """−cov(x, s) for each column, which is 1 under p. For a Gaussian p it is the draws' variance over p's."""
    return -weights @ ((x - weights @ x) * s)


def _edges(x: np.ndarray) -> np.ndarray:
    """Whether each column's draws stay dense up to its least value, in row 0, and up to its greatest, in row 1."""
    if len(x) < _FEWEST_FOR_EDGES:
        return np.zeros((2, x.shape[1]), bool)
    ordered, k = np.sort(x, axis=0), _EDGE_DRAWS
    usual = (ordered[3 * len(x) // 4] - ordered[len(x) // 4]) / (len(x) / 2)
    return np.stack([ordered[k] - ordered[0], ordered[-1] - ordered[-1 - k]]) < _EDGE_SPACING * k * usual


def _untransformed_bound(x: np.ndarray, s: np.ndarray, mass: np.ndarray) -> int | None:
    """A column with an edge, if draws that disagree with their scores agree once every edge is moved to infinity."""
    start = _burn_in(x, s) if _is_chain(x) else 0
    varying = np.flatnonzero(np.ptp(x[start:], axis=0) > 0)
    x, s, weights = x[start:, varying], s[start:, varying], mass[start:] / mass[start:].sum()
    lower, upper = edges = _edges(x)
    if not edges.any() or _agree(x, s, weights):
        return None
    margin = x.std(0) / len(x)  # about the gap to the true bound
    above, below = np.where(lower, x - x.min(0) + margin, 1), np.where(upper, x.max(0) - x + margin, 1)
    # For y = log(above / below), dx/dy is proportional to their product.
    length, bounded = np.where(lower & upper, above + below, 1), lower | upper
    scores = (s * above * below + lower * below - upper * above) / length
    agree = _agree(np.where(bounded, np.log(above / below), x), scores, weights)
    # Of several with an edge, the one whose scores are furthest from balancing.
    imbalance = np.hypot(weights @ s * x.std(0), _pulls(x, s, weights) - 1)
    return int(varying[(bounded * imbalance).argmax()]) if agree else None


def _mode_weights(x: np.ndarray, s: np.ndarray, mass: np.ndarray, trimmed: bool) -> np.ndarray | None:
    """Weights with the total mass of the draws that are not burn-in, or None if none can meet the identities."""
    if not x.size:
        return mass
    # Burn-in is one long excursion, which would widen the test's error bars enough to pass it.
    start = _burn_in(x, s) if _is_chain(x) else 0
    x, s, total = x[start:], s[start:], mass[start:].sum()
    weights = kept = mass[start:] / total
    agree = _agree(x, s, kept)
    if agree and not start and not trimmed:  # the end of a burn-in is left, which is too faint for the test
        return mass
    if not agree and _pulls(x, s, kept).max() < _WEAKEST_PULL:
        return None
    for finer in (False, True):  # the first tilt finds where the density lies, and the second looks closely there
        values = stein_identities(x, s, weights, finer=finer)
        weights = _tilt(values / _sizes(values, weights), kept, ridge=(0.1 if finer else 1) / _effective(weights))
    basic, left = values[:, : 2 * x.shape[1]], _effective(weights)
    unmet = np.abs(weights @ basic / _sizes(basic, weights)).max() > min(left**-0.5, _LARGEST_UNMET)
    if unmet or left < np.clip(_SMALLEST_SHARE * _effective(kept), *_FEWEST_LEFT):
        if not agree:
            return None
        weights = kept
    return np.r_[np.zeros(start), total * weights]


def _agree(x: np.ndarray, s: np.ndarray, weights: np.ndarray) -> bool:
    """Whether every identity holds to within its sampling error."""
    terms = weights[:, None] * stein_identities(x, s, weights, finer=True)
    times = _correlation_times(terms) if _is_chain(x) else np.ones(terms.shape[1])
    # Under p an identity's variance is about 1 or more. A few draws that miss the tails would put it far lower.
    variances = np.maximum((terms**2).sum(0), weights @ weights) * times
    # A short chain shows its correlation time only roughly.
    freedom = np.where(times > 1, len(x) / (2 * times), np.inf)
    chances = 2 * special.stdtr(freedom, -np.abs(terms.sum(0)) / np.sqrt(variances))
    return chances.min() * len(chances) > _FALSE_ALARMS


def stein_identities(x: np.ndarray, s: np.ndarray, weights: np.ndarray, *, finer: bool) -> np.ndarray:
    """Columns of mean zero under p: for location and scale, and then for shape and correlation if the draws allow."""
    n, dim = x.shape
    low, middle, high = np.quantile(x, [0.25, 0.5, 0.75], axis=0, weights=weights, method="inverted_cdf")
    unit = np.where(high > low, (high - low) / 1.349, np.ptp(x, axis=0))
    z, s = (x - middle) / np.where(unit > 0, unit, 1), s * unit
    columns = [s, z * s + (unit > 0)]
    room = finer * min(_effective(weights) / _DRAWS_PER_IDENTITY, _MOST_IDENTITIES, _MOST_VALUES / n) - 2 * dim
    if len(_STEP_CENTRES) * dim <= room:
        room -= len(_STEP_CENTRES) * dim
        steps = (np.tanh(z - centre) for centre in _STEP_CENTRES)
        columns += [step * s + (1 - step**2) * (unit > 0) for step in steps]
    if dim * (dim - 1) / 2 <= room:
        first, second = np.triu_indices(dim, 1)
        columns.append(z[:, first] * s[:, second] + z[:, second] * s[:, first])
    return np.hstack(columns)


def _tilt(values: np.ndarray, mass: np.ndarray, ridge: float) -> np.ndarray:
    """Weights ∝ mass · exp(values @ λ) under which the values have mean zero, by Newton's method on the convex dual.

    The `ridge` keeps λ finite where no weights would do. It leaves means of ridge · λ.
    """
    logs = np.log(mass)

    def dual(tilts: np.ndarray) -> float:
        return special.logsumexp(logs + values @ tilts) + ridge / 2 * tilts @ tilts

    tilts = np.zeros(values.shape[1])
    for _ in range(40):
        weights = special.softmax(logs + values @ tilts)
        means = weights @ values
        spread = np.sqrt(weights)[:, None] * (values - means)
        slope = means + ridge * tilts
        curvatures, directions = linalg.eigh(spread.T @ spread)
        step = directions @ (slope @ directions / (np.maximum(curvatures, 0) + ridge))
        value, gain = dual(tilts), slope @ step
        if gain < 1e-6 * ridge:
            break
        for _ in range(60):
            if dual(tilts - step) <= value - 0.1 * gain:
                break
            step, gain = step / 2, gain / 2
        tilts -= step
    return weights


def _modes(x: np.ndarray, s: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of each mode that a valley along a coordinate, or along the longest axis, parts from the rest."""
    if len(rows) > 2 * _SMALLEST_MODE:
        spread = x[rows].std(0)
        z, slopes = (x[rows] - x[rows].mean(0)) / np.where(spread > 0, spread, 1), s[rows] * spread
        axis = linalg.eigh(z.T @ z)[1][:, -1]
        for places, along in [*zip(z.T, slopes.T, strict=True), (z @ axis, slopes @ axis)]:
            if (cut := _valley(places, along)) is not None:
                yield from _modes(x, s, rows[places <= cut])
                yield from _modes(x, s, rows[places > cut])
                return
    yield rows


def _valley(places: np.ndarray, slopes: np.ndarray) -> float | None:
    """The last draw before a valley on one axis: the scores, summed along it, dip, and the draws thin out."""
    order, k = np.argsort(places), _SMALLEST_MODE
    places, slopes = places[order], slopes[order]
    gaps = np.diff(places)
    heights = np.r_[0, np.cumsum(gaps * (slopes[:-1] + slopes[1:]) / 2)]
    left, right = np.maximum.accumulate(heights)[:-1], np.maximum.accumulate(heights[::-1])[::-1][1:]
    depths = np.where(gaps > 0, np.minimum(left, right) - (heights[:-1] + gaps * slopes[:-1] / 2), 0)
    last = k - 1 + int(depths[k - 1 : 1 - k].argmax())
    if depths[last] < _VALLEY_DEPTH:
        return None
    # Where coordinates are correlated the sum is noisy, so a dip alone is not enough.
    k = max(k, min(last + 1, len(places) - last - 1) // 5)
    spans = places[k - 1 :] - places[: 1 - k]  # of k draws in a row
    tightest = max(spans[: last - k + 2].min(), spans[last + 1 :].min())
    return places[last] if spans[last - k // 2 + 1] > _VALLEY_THINNING * tightest else None


def _is_chain(x: np.ndarray) -> bool:
    """Whether the order of the rows may be the order of a sampler. Sorted rows and grids are in no such order."""
    steps = np.diff(x, axis=0)
    return len(x) >= _SHORTEST_CHAIN and not ((steps > 0).any(0) ^ (steps < 0).any(0)).any()


def _burn_in(x: np.ndarray, s: np.ndarray) -> int:
    """How many rows to drop from a chain that starts much further out than it ever goes again."""
    later = slice(len(x) // 2, None)
    pulls = ((np.median(x[later], axis=0) - x) * s).sum(1)  # χ² with d degrees of freedom, if p is Gaussian
    arrival = np.argmax(pulls <= np.median(pulls[later]))
    furthest = np.abs(pulls[arrival:]).max()
    if (pulls[:arrival] > _BURN_IN_MARGIN * furthest).sum() < 2:
        return 0
    return np.flatnonzero(pulls[:arrival] > furthest)[-1] + 1


def _burn_in_of_chains(x: np.ndarray, s: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """The rows to drop if these are several chains laid end to end, which start much further out than any goes again.

    Alone, `_burn_in` would take the later starts for places that the first chain visits.
    """
    size, found = np.flatnonzero(counted)[-1] + 1, np.zeros(0, int)  # weightless rows at the end may be padding
    if not _is_chain(x[counted]):
        return found
    pulls = np.where(counted, ((np.median(x[counted], axis=0) - x) * s).sum(1), 0)[:size]
    usual = np.median(pulls[counted[:size]])
    for count in range(2, min(_MOST_CHAINS, size // _SHORTEST_CHAIN) + 1):
        if size % count == 0:
            chains = pulls.reshape(count, -1)
            early = np.arange(size // count) < np.argmax(chains <= usual, axis=1)[:, None]
            furthest = np.abs(chains[~early]).max()
            burning = (early & (chains > _BURN_IN_MARGIN * furthest))[:, :2].all(1)
            rows = np.flatnonzero(burning[:, None] & early & (chains > furthest))
            if burning[1:].any() and len(rows) > len(found):
                found = rows
    return found


def _correlation_times(series: np.ndarray) -> np.ndarray:
    """By what factor autocorrelation inflates the variance of each column's sum: Geyer's initial positive sequence."""
    n, centred, times = len(series), series - series.mean(0), np.ones(series.shape[1])
    # Without this test, noise alone would give some of many independent columns a time well over 1.
    correlated = (centred[1:] * centred[:-1]).sum(0) > 3 / n**0.5 * (centred**2).sum(0)
    size = fft.next_fast_len(2 * n, real=True)
    covariances = fft.irfft(np.abs(fft.rfft(centred.T[correlated], size)) ** 2, size)
    pairs = covariances[:, : n - 1 : 2] + covariances[:, 1:n:2]
    times[correlated] = 2 * np.minimum.accumulate(np.maximum(pairs, 0), axis=1).sum(1) / covariances[:, 0] - 1
    return times


def _sizes(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each column's root mean square. The identities are in standard units, so the floor is on their scale."""
    return np.maximum(np.sqrt(weights @ values**2), 1e-6)


def _effective(weights: np.ndarray) -> float:
    return 1 / (weights @ weights)
