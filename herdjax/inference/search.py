"""The runs that look for other modes. Those that merely promise most would all lie on the flanks of the known ones."""

from typing import NamedTuple

import numpy as np
from scipy import special

from herdjax.inference.geometry import is_among
from herdjax.inference.model import bulk_depth
from herdjax.inference.sampling import greedy
from herdjax.inference.stage import Stage
from herdjax.inference.survey import Survey

_CANDIDATES, _SHORTLIST = 512, 128  # the second cost their square
_STEPS, _PARENTS, _CHILDREN = (0.4, 0.15), 32, 6  # more are drawn round the best, at these many prior deviations
_PATH = np.array([0.25, 0.5])  # of the way from a candidate to a mode: where a valley is looked for
_KNOWN = 0.5  # nats: where a mode's own model has a smaller standard deviation, it needs no help
# A scout aims at this share of the least depth that is expected in any other basin, and this many nats more.
# So it climbs the best of them, and tries elsewhere once that has no more to give.
_AIM, _NEAR = 0.8, 2.0
_PRIOR_POWER = 0.5  # it counts once more, since the model alone would hope for most where there is no mass


class _Candidates(NamedTuple):
    points: np.ndarray
    log_prior: np.ndarray
    mean: np.ndarray  # of the survey, as is the deviation
    deviation: np.ndarray


def search_points(stage: Stage, later: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Up to `count` points: the mirror images that have no run yet, and then scouts."""
    taken = np.vstack([stage.runs.points, later])
    points = []
    if stage.images is not None and len(stage.modes) == 1:
        points = [image for image in stage.images if not is_among(image, taken)][:count]
    if not (count := count - len(points)):
        return points
    if stage.survey is None:
        return points + list(stage.prior.sequence(count + 1, int(rng.integers(2**31)))[1:])
    return points + _scouts(stage, stage.survey, later, count, rng)


def _scouts(stage: Stage, survey: Survey, later: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The points in other basins that are likeliest to improve on what is expected there."""
    prior = stage.prior
    pool = _beyond_valleys(stage, survey, prior.sequence(_CANDIDATES, int(rng.integers(2**31))))
    if not len(pool.points):
        return []
    aim = _AIM * max(survey.depths(pool.mean, pool.log_prior).min(), 0) + _NEAR

    def promise(pool: _Candidates, deviation: np.ndarray) -> np.ndarray:
        chance = special.log_ndtr((pool.mean - survey.warped(aim, pool.log_prior)) / deviation)
        return chance + _PRIOR_POWER * np.minimum(pool.log_prior, survey.best.log_prior)

    for step in _STEPS:
        parents = pool.points[np.argsort(-promise(pool, pool.deviation))[:_PARENTS]].repeat(_CHILDREN, 0)
        more = _beyond_valleys(stage, survey, prior.nearest(parents + step * rng.normal(size=parents.shape)))
        pool = _Candidates(*map(np.concatenate, zip(pool, more, strict=True)))
    rows = np.argsort(-promise(pool, pool.deviation))[: max(_SHORTLIST, count)]
    pool = _Candidates(*(each[rows] for each in pool))
    covariance = survey.model.process.covariance(np.vstack([pool.points, later]))
    chosen = greedy(
        covariance, 0.0, len(later), count, lambda _, variances: promise(pool, variances[: len(rows)] ** 0.5)
    )
    return list(pool.points[chosen])


def _beyond_valleys(stage: Stage, survey: Survey, points: np.ndarray) -> _Candidates:
    """Those that no mode accounts for, and from which the way to each mode may start downhill."""
    prior, process = stage.prior, survey.model.process
    log_prior, (mean, deviation) = prior.log_density(points), process.predict(points)
    hoped, is_kept = survey.depths(mean + deviation, log_prior), log_prior > -np.inf
    for mode in stage.modes:
        view = mode.look(points)
        heights = mode.top + mode.heights(view) / mode.beta + log_prior
        is_low = heights < survey.best.values + survey.best.log_prior - bulk_depth(prior.dim)
        path = np.vstack(points + _PATH[:, None, None] * (mode.seed.cell.centre - points))
        valleys = survey.depths(process.predict(path)[0], prior.log_density(path)).reshape(len(_PATH), -1).max(0)
        is_kept &= (is_low | (view.deviation > _KNOWN)) & (valleys > hoped)
    return _Candidates(points[is_kept], log_prior[is_kept], mean[is_kept], deviation[is_kept])
