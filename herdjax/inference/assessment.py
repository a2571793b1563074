"""The evidence, its errors and the posterior: the integral of a stage's models, corrected by the random check."""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from herdjax.inference.check import Check
from herdjax.inference.mode import MOST_DEVIATION, Mode
from herdjax.inference.runs import Purpose
from herdjax.inference.stage import Stage
from herdjax.numerics.importance import log_sum
from herdjax.numerics.sampling import effective_size

_REPLICATES, _DRAWS = 8, 4096  # sets of draws for each mode, whose spread gives the sampling error; and their size
_STUDENT = 1.45  # on their variance: the square of Student's 95% quantile for so few, over the normal one
_UNKNOWN_STD = 0.5  # nats: the least standard deviation where nothing has measured it
_NEIGHBOURS = 4  # a place is out of reach if so many of the nearest calls all failed, which chance seldom does
_MOST_UNREACHED = 0.03  # of the mass
_LEAST_KEPT = 1 / 8  # of a draw's weight, after a check has lowered it
_MOST_LOG_SCALE = 100.0  # so that squares do not overflow
_MOST_AT_END = 1e-3  # of the mass: what lies past a cut tail is then about as small


class Assessment(NamedTuple):
    mean: float
    errors: dict[str, float]
    doubts: tuple[str, ...]
    parts: list[tuple[np.ndarray, np.ndarray]]  # draws in standard coordinates, and their weights, for each mode

    @property
    def std(self) -> float:
        return float(np.hypot.reduce(list(self.errors.values())))


class _Integral(NamedTuple):
    """Of one mode's model over its cell."""

    draws: np.ndarray
    weights: np.ndarray
    log_mass: float
    variance: float  # of that, from the sampling


def assess(stage: Stage, failed: np.ndarray, *, is_quick: bool = False) -> Assessment:
    """log Z, the parts of its error, the doubts and the posterior. `failed` has the points that were given up.

    A quick one reuses the draws of the modes' fits. It leaves out their sampling error, and gives no posterior.
    """
    if not stage.modes:
        doubt = "every value so far is -inf" if stage.runs.values.max() == -np.inf else "the mass has not been found"
        return Assessment(-np.inf, {"doubts": np.inf}, (doubt,), [])
    modes, prior, check = stage.modes, stage.prior, stage.check
    rng = np.random.default_rng([stage.setting.seed, stage.count])
    integrals = [_Integral(m.draws, m.weights, m.log_mass, 0.0) if is_quick else _integral(m, rng) for m in modes]
    masses = np.array([each.log_mass for each in integrals])
    # The terms are shares of the modes' own `log_mass`. Restate them as shares of `masses`, which may differ much.
    scale = np.exp(min(log_sum(np.array([mode.log_mass for mode in modes])) - log_sum(masses), _MOST_LOG_SCALE))
    check = check._replace(terms=scale * check.terms)
    shares, is_positive = special.softmax(masses), check.terms.sum() > -1
    factor = 1 + is_positive * check.shrinkage * check.terms.sum()
    errors = {
        "check": check.variance**0.5 / factor,
        "edge": check.edge_error,
        "sampling": (shares**2 @ [each.variance for each in integrals] + prior.variance) ** 0.5,
    }
    unreached = shares @ [_unreached(mode, failed) for mode in modes]
    at_end = shares @ [each.weights @ prior.is_at_end(each.draws) for each in integrals]
    is_found = not (stage.is_unfinished or any(mode.is_rising for mode in modes))
    # Told runs may all lie in one corner, where the model's own variance cannot know what it misses.
    is_only_told = not len(check.terms) and Purpose.UNKNOWN in stage.runs.purposes
    # Each test, with the least standard deviation if it fails.
    tests = {
        "the mass has not been found": (is_found, np.inf),
        "nearly all the values are the same": (not stage.runs.is_level(prior), np.inf),
        "the posterior is at the end of the prior's tail": (at_end < _MOST_AT_END, np.inf),
        "the corrected evidence is not positive": (is_positive, np.inf),
        "there are too few random checks": (not check.is_thin, _UNKNOWN_STD * is_only_told),
        "the calls fail in part of the posterior": (unreached < _MOST_UNREACHED, _UNKNOWN_STD),
        "a narrow peak is not resolved": (not any(mode.has_spike for mode in modes), _UNKNOWN_STD),
        "the error bar is wide": (np.hypot.reduce(list(errors.values())) < check.tolerance, 0.0),
        "the search for other modes is not over": (stage.has_searched, 0.0),
    }
    doubts = {doubt: least for doubt, (passes, least) in tests.items() if not passes}
    errors["doubts"] = max(doubts.values(), default=0.0)
    parts = [] if is_quick else _posterior(stage, integrals, shares, check)
    return Assessment(log_sum(masses) + np.log(factor), errors, tuple(doubts), parts)


def _unreached(mode: Mode, failed: np.ndarray) -> float:
    """The share of its mass that lies among failed calls, where the model is only an extrapolation."""
    if len(failed) < _NEIGHBOURS:
        return 0.0
    to_failed, to_runs = (cdist(mode.prediction.sites, mode.predict(each).sites) for each in (failed, mode.runs.points))
    return float(mode.weights @ (np.sort(to_failed)[:, _NEIGHBOURS - 1] < to_runs.min(1)))


def _integral(mode: Mode, rng: np.random.Generator) -> _Integral:
    """By importance sampling, in independent sets of draws whose spread gives the variance."""
    sets = [mode.draw(mode.proposal, _DRAWS, rng) for _ in range(_REPLICATES)]
    predictions = [mode.predict(draws) for draws, _ in sets]
    parts = [logs + mode.heights(each) for (_, logs), each in zip(sets, predictions, strict=True)]
    variance = _STUDENT * _REPLICATES * special.softmax(list(map(log_sum, parts))).var(ddof=1)
    if not mode.prior.is_exact:
        variance += 1 / effective_size(special.softmax(parts[0]))
    logs = np.concatenate(parts) - np.log(_REPLICATES)
    # One far draw on a peak that the model invents hardly moves log Z, but it can set a quantile of the posterior.
    ignorance = np.maximum(np.concatenate([each.deviation for each in predictions]) - MOST_DEVIATION, 0)
    weights = special.softmax(logs - 2 * ignorance)
    return _Integral(np.vstack([draws for draws, _ in sets]), weights, mode.top + log_sum(logs), variance)


def _posterior(
    stage: Stage, integrals: list[_Integral], shares: np.ndarray, check: Check
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The models' draws. Each check's term is added to the mass of the draws that are nearest to it."""
    owners, parts = stage.partition.owners(check.points), []
    for index, (mode, (draws, weights, *_), share) in enumerate(zip(stage.modes, integrals, shares, strict=True)):
        weights, is_own = share * weights, owners == index
        if check.shrinkage and is_own.any():
            nearest = cdist(mode.frame(draws), mode.predict(check.points[is_own]).sites).argmin(1)
            masses = np.bincount(nearest, weights, is_own.sum())
            corrected = np.maximum(masses + check.shrinkage * check.terms[is_own], _LEAST_KEPT * masses)
            weights = weights / (masses[nearest] + 1e-300) * corrected[nearest]
        parts.append((draws, weights))
    total = sum(weights.sum() for _, weights in parts)
    return [(draws, weights / total) for draws, weights in parts]
