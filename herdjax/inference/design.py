"""Where to call the likelihood next: to sharpen each mode, and to look for others."""

from collections.abc import Callable

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from herdjax.gp.quadratic import Noise, Quadratic, rough_log_params
from herdjax.inference.mode import MOST_DOUBT, Mode, View
from herdjax.inference.model import bulk_depth
from herdjax.inference.sampling import log_sum, resampled_counts, spread_out
from herdjax.inference.stage import Stage

_SCOUTING = 0.2  # the share of the runs that looks for other modes: more cost accuracy, and found no more of them
_POOL_SIZE = 400  # candidates for a mode's points, which cost their square
_EDGE_FIRST = 0.3  # the edge gets runs while its error is over this share of the model's standard deviation
_SHARP = 0.15  # nats of `Mode.blur`
_FLATTENING = 0.6  # the power of the posterior that half of the pool follows, to reach its flanks
_SCOUT_RUNS, _SCOUT_CANDIDATES, _SCOUT_SHORTLIST = 128, 512, 128  # the first fits the smallest compiled program
_SCOUT_GAP, _SCOUT_STEPS = 0.15, [0.2, 0.5]  # in prior deviations: between its runs, and from them to candidates
_SCOUT_NOISE = 0.05  # of the values' spread: the root of the depth has a cusp at each mode, which is smoothed over


def next_points(stage: Stage, later: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `count` points in standard coordinates. `later` are those handed out whose values the stage lacks."""
    points = [each.midpoint for each in stage.suspects if not _is_among(each.midpoint, later)][:count]
    if stage.is_level and np.ptp(stage.runs.values):
        points += _round_the_best(stage, count - len(points), rng)
    needs, owners = np.array([_need(mode, stage.log_mass) for mode in stage.modes]), stage.owners(later)
    total = stage.count + len(later)
    scouts = min(int(_SCOUTING * (total + count)) - int(_SCOUTING * total), count - len(points))
    scouted = _scout(stage, later, scouts, rng) if scouts and stage.earlier and stage.earlier.earlier else []
    if left := count - len(points) - len(scouted):
        for index, size in zip(*resampled_counts(needs, left, rng), strict=True):
            points += _sharpen(stage.modes[index], later[owners == index], size, rng)
    return np.reshape(points + scouted, (-1, stage.prior.dim))


def _round_the_best(stage: Stage, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Random steps, as long as the gaps between the runs there. A bump too slight for a model may be a peak's foot."""
    points, dim = stage.runs.points, stage.prior.dim
    gaps = np.sort(cdist(best := points[None, stage.runs.values.argmax()], points)[0])
    steps = stage.prior.nearest(best + gaps[min(2 * dim, len(gaps) - 1)] * rng.normal(size=(count, dim)) / dim**0.5)
    return list(steps[stage.prior.log_density(steps) > -np.inf])


def _need(mode: Mode, log_mass: float) -> float:
    """The root of how much the mode could add to the whole, since errors fall more slowly than runs are added."""
    view, logs = mode.view, mode.log_weights
    raised = view._replace(mean=view.mean + np.minimum(view.deviation, mode.fitted_beta / mode.beta))
    gain = log_sum(logs + mode.heights(raised, trusted=MOST_DOUBT)) - log_sum(logs + mode.heights(view))
    gain += mode.edge_doubts(view, logs).sum()
    # A low mode may be a shoulder of a high one, so it counts in full until its own shape is known.
    benefit = bulk_depth(mode.dim) if mode.blur > _SHARP + mode.noise / 3 else 0
    share = np.exp(min(mode.log_mass + mode.shortfall + gain + benefit - log_mass, 0))
    return float(np.sqrt(share * np.clip(gain + mode.shortfall, 1e-3, 0.5))) + 1e-9


def _sharpen(mode: Mode, later: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The points that most lower the model's variance, averaged over the posterior and over a hopeful version of it."""
    draws, view, log_prior = mode.draws, mode.view, mode.prior.log_density(mode.draws)
    heights, points = mode.heights(view), []
    weights = special.softmax(mode.log_weights + heights)
    joint = np.where(weights > 0, heights + log_prior, -np.inf)
    if (mode.beta < 1 or joint.max() > mode.best + 1) and not _is_among(draws[joint.argmax()], later):
        points.append(draws[joint.argmax()])

    doubts = mode.edge_doubts(view, mode.log_weights)
    if doubts.sum() > _EDGE_FIRST * weights @ view.deviation:
        size = min(count - len(points), max(1, count // 3), int(np.count_nonzero(doubts**3)))
        points += list(rng.choice(draws, size, replace=False, p=doubts**3 / (doubts**3).sum()))

    hoped = np.minimum(
        mode.heights(view, trusted=MOST_DOUBT, distrust=1), max(heights[weights > 0.1 / len(draws)].max(), 0)
    )
    chances = weights + special.softmax(mode.log_weights - log_prior + _FLATTENING * (hoped + log_prior))
    rows, copies = resampled_counts(chances, max(_POOL_SIZE, 2 * count), rng)
    masses = (weights + special.softmax(mode.log_weights + hoped))[rows] * copies / chances[rows]
    taken = np.vstack([later, *points])
    pool = View(*(np.concatenate([each[rows], more]) for each, more in zip(view, mode.look(taken), strict=True)))
    damping = 1 / np.maximum(1, pool.deviation * mode.beta / mode.fitted_beta / MOST_DOUBT)
    covariance = mode.model.process.covariance(pool.sites) * np.outer(damping, damping)
    masses = np.pad(masses, (0, len(taken))) * mode.slopes(pool) ** 2
    noise = (mode.beta * mode.noise / mode.slopes(pool)) ** 2 + 1e-6 + 1e-4 * np.median(np.abs(covariance.diagonal()))
    chosen = _greedy(covariance, noise, len(taken), count - len(points), lambda c, v: (c * c) @ masses / v)
    return points + list(draws[rows[chosen]])


def _scout(stage: Stage, later: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Points away from the known mass that may rival the best, by a coarse model of the root of the depth."""
    prior, runs, depths = stage.prior, stage.runs, stage.runs.depths()
    order = depths.argsort()
    rows = order[spread_out(runs.points[order], _SCOUT_GAP * prior.dim**0.5, _SCOUT_RUNS)]
    if np.isfinite(depths[rows]).sum() < prior.dim + 2:
        return list(prior.sequence(count + 1, int(rng.integers(2**31)))[1:])
    ceiling = np.quantile(depths[rows][depths[rows] < np.inf], 0.9)
    sites, roots = runs.points[rows], np.sqrt(np.minimum(depths[rows], ceiling))
    unit, nothing = roots.std() + 1e-3, np.zeros(len(rows))
    noise = Noise(nothing + _SCOUT_NOISE, nothing, nothing)
    process = Quadratic.fit(sites, -roots / unit, noise, rough_log_params(prior.dim), search=False)

    steps = rng.normal(size=(_SCOUT_CANDIDATES, prior.dim)) * rng.choice(_SCOUT_STEPS, (_SCOUT_CANDIDATES, 1))
    nearby = prior.nearest(rng.choice(sites[: len(sites) // 2 + 1], _SCOUT_CANDIDATES) + steps)
    candidates = np.vstack([prior.sequence(_SCOUT_CANDIDATES, int(rng.integers(2**31))), nearby])
    log_prior, (mean, deviation) = prior.log_density(candidates), process.predict(candidates)

    def promise(rows: np.ndarray | slice, deviation: np.ndarray) -> np.ndarray:
        return special.log_ndtr((mean[rows] + 1 / unit) / deviation) + log_prior[rows] / 2

    rows = np.argsort(-promise(slice(None), deviation))[: np.isfinite(log_prior).sum()]
    for mode in stage.modes:
        heights = mode.heights(mode.look(candidates[rows])) + log_prior[rows]
        rows = rows[heights < mode.best - bulk_depth(prior.dim)]
    if not len(rows := rows[: max(_SCOUT_SHORTLIST, count)]):
        return []
    covariance = process.covariance(np.vstack([candidates[rows], later]))
    chosen = _greedy(
        covariance, _SCOUT_NOISE**2, len(later), count, lambda _, v: promise(rows, np.sqrt(v[: len(rows)]))
    )
    return list(candidates[rows[chosen]])


def _greedy(
    covariance: np.ndarray,
    noise: np.ndarray | float,
    taken: int,
    count: int,
    score: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> list[int]:
    """Rows that each have the best `score(covariance, variances)`, given those before and the last `taken` rows."""
    free = len(covariance) - taken
    chosen: list[int] = []
    for turn in range(taken + min(count, free)):
        variances, row = covariance.diagonal().clip(0) + noise, free + turn
        if turn >= taken:
            scores = score(covariance, variances)[:free]
            scores[chosen] = -np.inf
            chosen.append(row := int(scores.argmax()))
        # Rounding can leave a covariance past what the variances allow, which the update would amplify.
        column = np.clip(covariance[row] / np.sqrt(variances[row]), -np.sqrt(variances), np.sqrt(variances))
        covariance = covariance - np.outer(column, column)
    return chosen


def _is_among(point: np.ndarray, points: np.ndarray) -> bool:
    return bool((cdist(point[None], points) < 1e-9).any())
