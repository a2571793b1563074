"""Where to call the likelihood next: to climb, to check the modes at random, and to refine their models."""

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from herdjax.inference.climb import step_size
from herdjax.inference.geometry import are_among
from herdjax.inference.mode import MOST_DEVIATION, Mode, Prediction
from herdjax.inference.model import RISE, bulk_depth
from herdjax.inference.runs import Noted, Purpose, Runs, noted
from herdjax.inference.stage import Stage
from herdjax.numerics.importance import resampled_counts

_FEW_CHECKS, _MANY_CHECKS = 0.2, 0.9  # shares of a mode's runs
_REFINING = 4  # times d + 2: the runs that refine a mode before the check takes over, unless it is sharp sooner
_MOST_CLIMBS = 4  # at once, in a large batch
_POOL_SIZE = 400  # candidates for a mode's points, which cost their square
_MOST_AT_EDGE = 0.4  # of the refining runs: more would bisect a few places, and so thin the edge's margin all along it
_EDGE_FOCUS = 3  # the power of their risk by which its points are drawn, so that they bisect the gap
_LEAST_NEED, _MOST_NEED = 1e-3, 0.5  # nats: no mode is starved, and none takes every run
_FLATTENING = 0.6  # the power of the posterior that half of the pool follows, to reach its flanks
_SUMMIT_GAP, _SHARP_GAP = 0.25, 0.05  # of a mode's radius: a run this near to its top has tried that
_FAINT = 0.1  # of the mean weight: a draw with less does not show how high the mode is
_JITTER, _RELATIVE_JITTER = 1e-6, 1e-4  # on a variance, so that nothing is learnt from what rounding leaves


def next_points(stage: Stage, later: Runs, count: int, rng: np.random.Generator) -> list[Noted]:
    """Up to `count` points. `later` are those handed out whose values the stage lacks.

    The caller makes up any shortfall from the prior, which is where the search gets its starts.
    """
    if stage.runs.values.max() == -np.inf:
        return []
    if stage.runs.is_level(stage.prior):
        return _round_the_best(stage, count, rng) if np.ptp(stage.runs.values) else []
    if not stage.modes:
        return _search(stage, later, count, rng)
    # A batch that is larger than a stage holds the turns of both.
    turn = min(count, stage.next_count - stage.count)
    searches = stage.is_searching * turn + (not stage.has_searched) * round(stage.search_share * (count - turn))
    return _search(stage, later, searches - stage.new_starts, rng) + _improve_modes(stage, later, count - searches, rng)


def _search(stage: Stage, later: Runs, count: int, rng: np.random.Generator) -> list[Noted]:
    """Any mirror images that have no run, or else a step of as many climbs as there is room for."""
    runs, prior, search = stage.runs, stage.prior, stage.search
    if count <= 0:
        return []
    if len(images := stage.new_images[~are_among(stage.new_images, later.points)]) and not search.has_lead(runs):
        return noted(images[:count], Purpose.COVER)
    wanted = int(np.clip(count // step_size(prior.dim), 1, _MOST_CLIMBS)) if stage.modes else 1
    # Those that wait for results go last, and otherwise the highest go first.
    climbs = sorted(search.climbs, key=lambda climb: (climb.start in later.climbs, runs.depths()[climb.best]))
    climbs += search.fresh(runs, stage.setting, stage.modes, wanted - len(climbs))
    steps = zip(climbs, np.array_split(range(count), wanted), strict=False)
    return [each for climb, places in steps for each in climb.next_points(runs, prior, len(places), rng)]


def _improve_modes(stage: Stage, later: Runs, count: int, rng: np.random.Generator) -> list[Noted]:
    """Checks and refining points, shared among the modes by their need."""
    if count <= 0:
        return []
    check, points, taken = stage.check, [], np.vstack([stage.runs.points, later.points])
    log_mass, owners = max(mode.log_mass for mode in stage.modes), stage.partition.owners(later.points)
    needs = np.array([_need(mode, log_mass) for mode in stage.modes])
    for index, size in zip(*resampled_counts(needs, count, rng), strict=True):
        is_refined = _is_refined(mode := stage.modes[index])
        # An edge is placed by refining, so checks wait while its error leads.
        is_wanted = is_refined and not (check.is_passed or mode.is_rising)
        is_wanted &= check.is_thin or check.variance > check.edge_error**2
        share = _MANY_CHECKS if is_wanted else _FEW_CHECKS * (is_refined or mode.is_settled)
        checks = check.checkers[index].draw(taken, int(share * size + rng.random()), rng)
        own = np.vstack([stage.prior.unwrapped(later.points[owners == index], mode.centre), *(x for x, _ in checks)])
        points += checks + noted(_refine(mode, own, size - len(checks), rng), Purpose.REFINE)
    return points


def _is_refined(mode: Mode) -> bool:
    """Whether its model is sharp, or has had its chance to become so. Until then, refining beats checking."""
    purposes = mode.runs.purposes[mode.runs.depths() < bulk_depth(mode.dim)]
    return mode.is_sharp or (purposes == Purpose.REFINE).sum() > _REFINING * (mode.dim + 2)


def _round_the_best(stage: Stage, count: int, rng: np.random.Generator) -> list[Noted]:
    """Random steps, as long as the gaps between the runs there. A bump too slight for a model may be a peak's foot."""
    points, dim = stage.runs.points, stage.prior.dim
    gaps = np.sort(cdist(best := points[None, stage.runs.values.argmax()], points)[0])
    steps = stage.prior.nearest(best + gaps[min(2 * dim, len(gaps) - 1)] * rng.normal(size=(count, dim)) / dim**0.5)
    return noted(steps[stage.prior.log_density(steps) > -np.inf], Purpose.COVER)


def _need(mode: Mode, log_mass: float) -> float:
    """The root of how much the mode could add to the whole, since errors fall more slowly than runs are added."""
    # A low mode may be a shoulder of a high one, so it counts in full until its own shape is known.
    benefit = 0 if mode.is_settled else bulk_depth(mode.dim)
    error = np.clip(mode.uncertainty + mode.noise, _LEAST_NEED, _MOST_NEED)
    return float(np.sqrt(np.exp(min(mode.log_mass + benefit - log_mass, 0)) * error)) + 1e-9


def _summit(mode: Mode, later: np.ndarray) -> list[np.ndarray]:
    """The top of the mode, if it is clearly above every run or none is near it. It may have a spike or a cusp."""
    log_prior = mode.prior.log_density(mode.draws)
    joint = mode.heights(mode.prediction) + log_prior
    steepened = special.softmax(mode.log_weights - log_prior + 2 * joint)
    points = mode.prior.nearest(
        np.array([steepened @ mode.draws, mode.draws[np.where(mode.weights > 0, joint, -np.inf).argmax()]])
    )
    prediction = mode.predict(points)
    rises = mode.top + mode.heights(prediction) + mode.prior.log_density(points) - mode.peak
    gaps = cdist(prediction.sites, mode.frame(np.vstack([mode.runs.points, later]))).min(1)
    # The mean is the better guess at the top, but a ridge may bend round it.
    is_untried = gaps / mode.dim**0.5 > [_SHARP_GAP if mode.is_sharp else _SUMMIT_GAP, _SUMMIT_GAP]
    return list(points[(rises > [-RISE, RISE]) & is_untried][:1])


def _refine(mode: Mode, later: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The points that most lower the model's variance, averaged over the posterior and over a hopeful version of it.

    This is the integrated variance of Sacks, Welch, Mitchell and Wynn, "Design and analysis of computer experiments"
    (1989), lowered greedily over a pool of the mode's draws.
    """
    draws, prediction, weights = mode.draws, mode.prediction, mode.weights
    points, risks = _summit(mode, later)[:count], mode.edge_risks
    # The edge and the model share the runs by their errors.
    share = min(risks.sum() / (risks.sum() + weights @ prediction.deviation), _MOST_AT_EDGE)
    if size := min(
        int(share * (count - len(points)) + rng.random()), int(np.count_nonzero(odds := risks**_EDGE_FOCUS))
    ):
        points += list(rng.choice(draws, size, replace=False, p=odds / odds.sum()))

    highest = max(mode.heights(prediction)[weights > _FAINT / len(draws)].max(), 0)
    hoped = np.minimum(mode.heights(prediction, trusted=MOST_DEVIATION, distrust=1), highest)
    log_prior = mode.prior.log_density(draws)
    chances = weights + special.softmax(mode.log_weights - log_prior + _FLATTENING * (hoped + log_prior))
    rows, copies = resampled_counts(chances, max(_POOL_SIZE, 2 * count), rng)
    taken = np.vstack([later, *points])
    pool = Prediction(
        *(np.concatenate([each[rows], more]) for each, more in zip(prediction, mode.predict(taken), strict=True))
    )
    damping, slopes = 1 / np.maximum(1, pool.deviation / MOST_DEVIATION), mode.model.slope(pool.mean)
    covariance = mode.model.process.covariance(pool.sites) * np.outer(damping, damping)
    masses = (weights + special.softmax(mode.log_weights + hoped))[rows] * copies / chances[rows]
    masses = np.pad(masses, (0, len(taken))) * slopes**2
    noise = (mode.noise / slopes) ** 2 + _JITTER + _RELATIVE_JITTER * np.median(np.abs(covariance.diagonal()))

    # Condition on the points that are taken, which end the pool, and then on the best of the rest in turn.
    chosen: list[int] = []
    for turn in range(len(taken) + min(count - len(points), len(rows))):
        variances, row = covariance.diagonal().clip(0) + noise, len(rows) + turn
        if turn >= len(taken):
            gains = (covariance**2 @ masses / variances)[: len(rows)]
            gains[chosen] = -np.inf
            chosen.append(row := int(gains.argmax()))
        # Rounding can leave a covariance past what the variances allow, which the update would amplify.
        column = np.clip(covariance[row] / np.sqrt(variances[row]), -np.sqrt(variances), np.sqrt(variances))
        covariance -= np.outer(column, column)
    return points + list(draws[rows[chosen]])
