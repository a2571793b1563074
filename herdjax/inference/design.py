"""Where to call the likelihood next: to sharpen each mode, and to look for others."""

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from herdjax.inference.geometry import is_among
from herdjax.inference.mode import MOST_DOUBT, Mode, View
from herdjax.inference.model import RISE, bulk_depth
from herdjax.inference.sampling import greedy
from herdjax.inference.search import search_points
from herdjax.inference.stage import Stage
from herdjax.numerics.importance import log_sum, resampled_counts

_POOL_SIZE = 400  # candidates for a mode's points, which cost their square
# The edge gets up to this share of the runs, while its error is over the same share of the model's standard deviation.
_EDGE_SHARE = 1 / 3
_EDGE_FOCUS = 3  # the power of their doubt by which its points are drawn, so that they bisect the gap
_SHARP = 0.15  # nats of `Mode.blur`
_LEAST_NEED, _MOST_NEED = 1e-3, 0.5  # nats: no mode is starved, and none takes every run
_FLATTENING = 0.6  # the power of the posterior that half of the pool follows, to reach its flanks
_STEEPENING, _SUMMIT_GAP = 2, 0.25  # the power of it whose mean is its top, and the share of its radius that is near
_FAINT = 0.1  # of the mean weight: a draw with less does not show how high the mode is
# With noise of 1 nat, the weight of the integral's variance beside the pointwise one, for each parameter past these.
# With many, the second alone sends the runs so far out that they hardly fix the peak's height. With few, the first
# draws them in so far that the end of a curved ridge is lost.
_INTEGRAL_WEIGHT, _FEW_PARAMETERS = 5, 4


def next_points(stage: Stage, later: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `count` points in standard coordinates. `later` are those handed out whose values the stage lacks."""
    points = [each.saddle for each in stage.suspects if not is_among(each.saddle, later)][:count]
    if stage.is_level:
        if not np.ptp(stage.runs.values):  # the prior's own points are then the best search
            return np.empty((0, stage.prior.dim))
        points += _round_the_best(stage, count - len(points), rng)
    elif stage.has_searched:  # a run at the top any sooner made the search find fewer second modes
        summits = [point for mode in stage.modes if mode.beta == 1 for point in _summit(mode, later)]
        points += summits[: count - len(points)]
    needs, owners = np.array([_need(mode, stage.log_mass) for mode in stage.modes]), stage.owners(later)
    total, share = stage.count + len(later), stage.search_share
    searches = search_points(
        stage, later, min(int(share * (total + count)) - int(share * total), count - len(points)), rng
    )
    if left := count - len(points) - len(searches):
        for index, size in zip(*resampled_counts(needs, left, rng), strict=True):
            points += _sharpen(stage.modes[index], later[owners == index], size, rng)
    return np.reshape(points + searches, (-1, stage.prior.dim))


def _round_the_best(stage: Stage, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Random steps, as long as the gaps between the runs there. A bump too slight for a model may be a peak's foot."""
    points, dim = stage.runs.points, stage.prior.dim
    gaps = np.sort(cdist(best := points[None, stage.runs.values.argmax()], points)[0])
    steps = stage.prior.nearest(best + gaps[min(2 * dim, len(gaps) - 1)] * rng.normal(size=(count, dim)) / dim**0.5)
    return list(steps[stage.prior.log_density(steps) > -np.inf])


def _need(mode: Mode, log_mass: float) -> float:
    """The root of how much the mode could add to the whole, since errors fall more slowly than runs are added."""
    view, logs = mode.view, mode.log_weights
    gain = log_sum(logs + mode.raised_heights(view)) - log_sum(logs + mode.heights(view))
    gain += mode.edge_doubts(view, logs).sum()
    # A low mode may be a shoulder of a high one, so it counts in full until its own shape is known.
    benefit = bulk_depth(mode.dim) if mode.own_blur > _SHARP else 0
    share = np.exp(min(mode.log_mass + mode.shortfall + gain + benefit - log_mass, 0))
    return float(np.sqrt(share * np.clip(gain + mode.shortfall, _LEAST_NEED, _MOST_NEED))) + 1e-9


def _summit(mode: Mode, later: np.ndarray) -> list[np.ndarray]:
    """The top of the mode, if no run is near it. Little of the mass is there, unless it has a spike or a cusp."""
    heights, log_prior = mode.heights(mode.view), mode.prior.log_density(mode.draws)
    weights = special.softmax(mode.log_weights - log_prior + _STEEPENING * (heights + log_prior))
    view = mode.look(point := mode.prior.nearest(weights[None] @ mode.draws))
    is_top = mode.heights(view) + mode.prior.log_density(point) > mode.best - RISE  # a ridge may bend round it
    gap = cdist(view.sites, mode.frame(np.vstack([mode.runs.points, later]))).min()
    return list(point[is_top & (gap > _SUMMIT_GAP * mode.dim**0.5)])


def _sharpen(mode: Mode, later: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The points that most lower the model's variance, averaged over the posterior and over a hopeful version of it."""
    draws, view, log_prior = mode.draws, mode.view, mode.prior.log_density(mode.draws)
    heights, points = mode.heights(view), []
    weights = special.softmax(mode.log_weights + heights)
    joint = np.where(weights > 0, heights + log_prior, -np.inf)
    if (mode.beta < 1 or mode.seed.is_climbing or joint.max() > mode.best + RISE) and not is_among(
        draws[joint.argmax()], later
    ):
        points.append(draws[joint.argmax()])

    doubts = mode.edge_doubts(view, mode.log_weights)
    if doubts.sum() > _EDGE_SHARE * weights @ view.deviation:
        odds = doubts**_EDGE_FOCUS
        size = min(count - len(points), max(1, int(_EDGE_SHARE * count)), int(np.count_nonzero(odds)))
        points += list(rng.choice(draws, size, replace=False, p=odds / odds.sum()))

    hoped = np.minimum(
        mode.heights(view, trusted=MOST_DOUBT, distrust=1), max(heights[weights > _FAINT / len(draws)].max(), 0)
    )
    chances = weights + special.softmax(mode.log_weights - log_prior + _FLATTENING * (hoped + log_prior))
    rows, copies = resampled_counts(chances, max(_POOL_SIZE, 2 * count), rng)
    masses = (weights + special.softmax(mode.log_weights + hoped))[rows] * copies / chances[rows]
    taken = np.vstack([later, *points])
    pool = View(*(np.concatenate([each[rows], more]) for each, more in zip(view, mode.look(taken), strict=True)))
    damping = 1 / np.maximum(1, pool.deviation * mode.beta / mode.fitted_beta / MOST_DOUBT)
    covariance = mode.model.process.covariance(pool.sites) * np.outer(damping, damping)
    slopes = mode.slopes(pool)
    masses = np.pad(masses, (0, len(taken))) * slopes**2
    loads = np.pad(weights[rows] * copies / chances[rows], (0, len(taken))) * slopes
    weight = _INTEGRAL_WEIGHT * max(mode.dim - _FEW_PARAMETERS, 0) * min(mode.beta * mode.noise, 1)
    loads *= np.sqrt(2 * weight)  # the masses are of two posteriors

    def gain(covariance: np.ndarray, variances: np.ndarray) -> np.ndarray:
        return (covariance**2 @ masses + (covariance @ loads) ** 2) / variances

    chosen = greedy(covariance, (mode.beta * mode.noise / slopes) ** 2, len(taken), count - len(points), gain)
    return points + list(draws[rows[chosen]])
