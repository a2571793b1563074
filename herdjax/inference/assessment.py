"""The evidence and its error bar, from a stage's models."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.sparse.csgraph import connected_components

from herdjax.inference.mode import MOST_DOUBT, RULED_OUT, Mode, View
from herdjax.inference.model import bulk_depth
from herdjax.inference.stage import RECENT, Stage, first_size
from herdjax.numerics.importance import log_sum, moments, resampled_counts
from herdjax.numerics.sampling import effective_size

_REPLICATES = 8  # sets of draws, whose spread gives the sampling error
_COVARIANCE_DRAWS = 400  # for the model's variance, which costs their square
# Factors that make 95% intervals hold: on the model's deviation for the integral and for a point, and on the drift.
_INTEGRATED, _POINTWISE, _DRIFT = 2.0, 0.15, 0.5
_STUDENT = 1.45  # on their variance: the square of Student's 95% quantile for so few, over the normal one
_UNSAMPLED = 3e-4  # of the mass, for each dimension: thin tails that every replicate misses
# A warp that stretches the low values shows heavy tails, and a blur past the noise shows features that are too fine.
# Between these pairs, the error rises to this share of what the mass would gain if the model were too low throughout.
_HEAVY_POWERS, _ROUGH_BLURS, _MISFIT = (1.2, 2.0), (0.2, 0.4), 0.8
_MOST_REACH = 2.0  # the posterior's standard deviation, over that of the runs
_MOST_AT_END = 1e-3  # of the mass: what lies past a cut tail is then about as small
_SHALLOW = 1.5  # nats: a dip no deeper than this between two cells leaves them one mode
_BORDER = 1.3  # a draw is on a border if its squared distances from the two cells are within this ratio
# Past these, it has not converged. The second is in standard deviations, and the others are in nats.
_MOST_DRIFT, _MOST_LOO_ERROR, _MOST_SHORTFALL, _MOST_STD = 0.15, 3.0, 0.1, 0.25


class Assessment(NamedTuple):
    mean: float
    std: float
    doubts: tuple[str, ...]
    parts: list[tuple[np.ndarray, np.ndarray]]  # draws in standard coordinates, and their weights, for each mode


class _Integral(NamedTuple):
    """Of one mode's model over its cell."""

    draws: np.ndarray
    logs: np.ndarray  # of each draw's part of the evidence
    log_mass: float
    variance: float  # of that
    check: tuple[np.ndarray, np.ndarray]  # some of the draws with the prior's log weights, to compare stages on


def assess(stage: Stage, size: int, seed: int) -> Assessment:
    """From `size` draws for each replicate of each mode."""
    if not stage.modes:
        return Assessment(-np.inf, np.inf, ("every value so far is -inf",), [])
    rng = np.random.default_rng([seed, stage.count, size])
    integrals = [_integral(stage, index, size, rng) for index in range(len(stage.modes))]
    masses = np.array([each.log_mass for each in integrals])
    mean, shares = log_sum(masses), special.softmax(masses)
    shortfall = log_sum(masses - mean + [mode.shortfall for mode in stage.modes])
    drift = _drift(stage, *map(np.concatenate, zip(*(each.check for each in integrals), strict=True)))
    variance = shares**2 @ [each.variance for each in integrals] + stage.prior.variance
    std = float(np.sqrt(variance + (_DRIFT * drift) ** 2 + shortfall**2 + (_UNSAMPLED * stage.prior.dim) ** 2))
    loo_error = sum(share * min(mode.model.loo_error, 1e6) for share, mode in zip(shares, stage.modes, strict=True))
    is_rough = stage.modes[shares.argmax()].is_rough
    is_rival = (masses < masses.max()) & (masses > mean - bulk_depth(stage.prior.dim))
    is_vague = stage.has_rising_rival or any(mode.is_blurred for mode in itertools.compress(stage.modes, is_rival))
    parts = [(each.draws, share * special.softmax(each.logs)) for each, share in zip(integrals, shares, strict=True)]
    at_end = sum(weights @ stage.prior.is_at_end(draws) for draws, weights in parts)
    is_early = stage.count <= 2 * first_size(stage.prior.dim)
    checks = {
        "there are too few runs": not is_early,
        "the mass has not been found": shortfall < _MOST_SHORTFALL and not is_vague,
        "the estimate is drifting": is_early or drift < max(_MOST_DRIFT, variance**0.5),
        "the model fails its leave-one-out check": loo_error < _MOST_LOO_ERROR and not is_rough,
        "the error bar is wide": std < _MOST_STD,
    }
    # Nothing bounds what these leave out.
    blind = {
        "nearly all the values are the same": not stage.is_level,
        "the runs do not span the posterior": is_early or _is_spanned(stage, *parts[shares.argmax()]),
        "the posterior is at the end of the prior's tail": at_end < _MOST_AT_END,
    }
    if doubts := tuple(doubt for doubt, passes in (checks | blind).items() if not passes):
        std = 2 * max(std, _MOST_STD) if all(blind.values()) else np.inf  # the terms above all trust the model
    labels = _joined(stage)
    groups = [[part for part, own in zip(parts, labels, strict=True) if own == label] for label in np.unique(labels)]
    parts = [(np.vstack([draws for draws, _ in each]), np.hstack([masses for _, masses in each])) for each in groups]
    return Assessment(mean, std, doubts, parts)


def _joined(stage: Stage) -> np.ndarray:
    """A label for each cell, shared where there is no valley at the border. A long curved ridge can have several."""
    touches = []
    for mode, cell in zip(stage.modes, stage.cells, strict=True):
        heights = mode.heights(mode.view) + stage.prior.log_density(mode.draws)
        high = mode.draws[(heights > mode.best - _SHALLOW) & (mode.log_weights > RULED_OUT / 2)]
        touches.append([(other.distances(high) < _BORDER * cell.distances(high)).any() for other in stage.cells])
    return connected_components(np.array(touches), directed=False)[1]


def _integral(stage: Stage, index: int, size: int, rng: np.random.Generator) -> _Integral:
    mode, prior = stage.modes[index], stage.prior
    sets = [prior.draw(mode.proposal, size, rng) for _ in range(_REPLICATES)]
    sets = [(draws, logs + RULED_OUT * (stage.owners(draws) != index)) for draws, logs in sets]
    views = [mode.look(draws) for draws, _ in sets]
    parts = [logs + mode.log_likelihoods(view) for (_, logs), view in zip(sets, views, strict=True)]
    draws, log_weights = map(np.concatenate, zip(*sets, strict=True))
    view, logs = View(*map(np.concatenate, zip(*views, strict=True))), np.concatenate(parts) - np.log(_REPLICATES)
    weights, slopes = special.softmax(logs), mode.slopes(view) / mode.beta

    sampling = _STUDENT * _REPLICATES * special.softmax(list(map(log_sum, parts))).var(ddof=1)
    if not prior.is_exact:
        sampling += 1 / effective_size(special.softmax(parts[0]))
    rows, copies = resampled_counts(weights, _COVARIANCE_DRAWS, rng)
    loads, deviations = copies / _COVARIANCE_DRAWS * slopes[rows], np.minimum(view.deviation * slopes, MOST_DOUBT)
    integrated = max(loads @ mode.model.process.covariance(view.sites[rows]) @ loads, 0)
    variance = _INTEGRATED**2 * integrated + (_POINTWISE * weights @ deviations) ** 2 + sampling
    variance += _lost_tails(mode, view, log_weights) ** 2
    variance += (mode.edge_doubts(view, log_weights).sum() / 2) ** 2
    # Two close runs make the edge's margin thin all along it, though it may bend between the others.
    variance += (mode.uncut_weights(view, log_weights) @ (view.margin < 0) / len(mode.runs.values)) ** 2
    # The mean of a log-normal is above the exponential of its mean.
    log_mass = mode.top + log_sum(logs) + min(weights @ deviations**2, 1) / 2
    return _Integral(draws, logs, log_mass, variance, sets[0])


def _lost_tails(mode: Mode, view: View, log_weights: np.ndarray) -> float:
    """Nats of mass where the model is unsure. Its mean falls there as a quadratic does, and is marked down besides."""
    marked, plain, hoped = (
        log_sum(log_weights + heights)
        for heights in (mode.heights(view), mode.heights(view, trusted=MOST_DOUBT), mode.raised_heights(view))
    )
    heaviness = np.interp(mode.model.power, _HEAVY_POWERS, [0, 1]) * min(mode.blur / _ROUGH_BLURS[0], 1)
    misfit = max(heaviness, np.interp(mode.blur - mode.noise, _ROUGH_BLURS, [0, 1]))
    return plain - marked + _MISFIT * misfit * max(hoped - plain, 0)


def _is_spanned(stage: Stage, draws: np.ndarray, weights: np.ndarray) -> bool:
    """Whether the runs are spread nearly as widely as the posterior, in every direction. Told ones may not be."""
    points = stage.runs.points
    spread = moments(points, np.full(len(points), 1 / len(points)))[1]
    excess = np.linalg.eigvalsh(moments(draws, weights / weights.sum())[1] - _MOST_REACH**2 * spread).max()
    return bool(excess < 1e-12) or stage.prior.is_covered_by(points)


def _drift(stage: Stage, draws: np.ndarray, log_weights: np.ndarray) -> float:
    """How far the last fifth of the runs moved the estimate, on the same draws so that their error cancels."""
    earlier = stage.earlier
    while earlier and earlier.earlier and earlier.count > (1 - RECENT) * stage.count:
        earlier = earlier.earlier
    if not (earlier and earlier.modes):
        return np.inf
    masses = []
    for each in (stage, earlier):
        owners, logs = each.owners(draws), np.empty(len(draws))
        for index, mode in enumerate(each.modes):
            logs[owners == index] = mode.top + mode.log_likelihoods(mode.look(draws[owners == index]))
        masses.append(log_sum(logs + log_weights))
    return abs(masses[0] - masses[1])
