"""Points that go where a model has no reason to look: the ends of each input, rare levels, and outlying rows."""

import itertools

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from herdjax.integration.budget import ROUNDING
from herdjax.integration.spaces import IndependentSpace, NativeSpace
from herdjax.measures.charts import EDGE

_SHARE = 4  # at most one point in so many is spent on one kind of probe
RARE = 1 / (2 * _SHARE)  # a level of less mass gets this share of a stage, if that can be spared
FEWEST_TO_PROBE = 16  # points in all, for any to be spared for the ends


def probe_levels(space: IndependentSpace, draws: np.ndarray, taken: np.ndarray) -> None:
    """Change some of a stage's draws, so that they hold every level and the likeliest new pairs of levels."""
    rng, quota = np.random.default_rng(len(taken)), len(draws) // _SHARE
    changed, rare = np.zeros(len(draws), bool), _rare_levels(space)

    def force(levels: dict[int, int]) -> None:
        # The point that is changed has common levels, so none is lost.
        commonness = np.min([(draws[:, [index]] == draws[:, index]).sum(1) for index in levels], axis=0)
        row = (np.minimum(commonness, 2) * (2 - changed) + rng.uniform(size=len(draws))).argmax()
        if commonness[row] > 1:
            draws[row, list(levels)] = [space.levels[index].points[level, 0] for index, level in levels.items()]
            changed[row] = True

    for index, levels in space.categories.items():
        # Each stage tries each level again, so that one run confirms another. Levels never tried go first.
        absent = levels[~np.isin(levels, space.levels_at(draws, index))]
        for level in sorted(absent, key=space.levels_at(taken, index).__contains__)[:quota]:
            force({index: level})
    wanted = quota // max(len(rare), 2)
    for index, level in rare * wanted:
        if (space.levels_at(draws, index) == level).sum() < wanted:
            force({index: level})
    pairs, points = [], np.vstack([taken, draws])
    for first, second in itertools.combinations(space.categories, 2):
        untried = np.outer(space.levels[first].masses, space.levels[second].masses)
        untried[space.levels_at(points, first), space.levels_at(points, second)] = 0
        rows, columns = np.unravel_index(np.argsort(-untried, axis=None)[:quota], untried.shape)
        pairs += [(untried[i, j], {first: i, second: j}) for i, j in zip(rows, columns, strict=True)]
    for mass, pair in sorted(pairs, key=lambda pair: -pair[0])[: quota // 2]:
        if mass >= EDGE:
            force(pair)


def spread_rare_levels(space: IndependentSpace, draws: np.ndarray, taken: np.ndarray, seed: int) -> np.ndarray:
    """Make the runs at each rare level a Latin hypercube in the continuous inputs. Returns the draws that were moved.

    A model that has seen no effect of a level has no reason to spread its runs, and would never learn of one.
    """
    rng, is_moved = np.random.default_rng([seed, len(taken)]), np.zeros(len(draws), bool)
    free = np.flatnonzero(~space.is_discrete)
    for index, level in _rare_levels(space):
        rows = np.flatnonzero((space.levels_at(draws, index) == level) & ~is_moved)
        known = taken[space.levels_at(taken, index) == level]
        count, cube = len(known) + len(rows), np.full((len(rows), space.dim), 0.5)
        strata = np.argsort(-np.abs(np.arange(count) - (count - 1) / 2), kind="stable")  # the outermost first
        for column, places in zip(free, np.where(space.is_normal, special.ndtr(known), known).T[free], strict=True):
            empty = strata[~np.isin(strata, (places * count).astype(int))][: len(rows)]
            cube[:, column] = (rng.permutation(empty) + rng.uniform(size=len(rows))) / count
        draws[np.ix_(rows, free)] = space.from_normal(special.ndtri(cube)).clip(*space.edges)[:, free]
        is_moved[rows] = True
    return is_moved


def probe_ends(space: IndependentSpace, draws: np.ndarray, taken: np.ndarray, *, will_move: bool) -> np.ndarray:
    """Push the outermost of a stage's draws to the ends of each input. Returns the entries that must stay there."""
    is_pinned, total = np.zeros(draws.shape, bool), len(taken) + len(draws)
    if len(draws) < _SHARE or total < FEWEST_TO_PROBE:
        return is_pinned
    # Points far out in many inputs at once would bias a model that cannot yet be told what they are worth.
    room = len(draws) / (_SHARE if len(taken) else 2 * _SHARE)
    is_unbounded = space.is_normal & ~space.is_discrete
    is_probed = np.where(is_unbounded, is_unbounded.sum() <= room, will_move or space.dim <= room)
    # A few points stop short of the edge, where their model would have to bridge too wide a gap.
    depth = special.ndtri(EDGE if total >= 2 * FEWEST_TO_PROBE else total**-3.0)
    ends = space.from_normal(np.outer([1, -1], np.full(space.dim, depth))).clip(*space.edges)
    for index, levels in space.categories.items():  # trying every level has reached its ends
        is_probed[index] &= np.delete(space.levels[index].masses, levels).max(initial=0) >= EDGE
    for index in np.flatnonzero(is_probed).tolist():
        for sign, end in zip((-1, 1), ends[:, index], strict=True):
            if not (sign * (taken[:, index] - end) >= -ROUNDING).any():
                # In a tail the outermost draw stays, to show where a change that the probe finds sets in.
                outer = np.argsort(-sign * draws[:, index])[: 1 + is_unbounded[index]]
                if sign * draws[outer[0], index] < sign * end:
                    draws[outer[-1], index] = end
                is_pinned[outer, index] = True
    return is_pinned


def probe_rows(space: NativeSpace, taken: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The tail points that are farthest from the points and from a stage's draws, and then those at the ends."""
    tail_points, quota = space.tail_points, len(draws) // _SHARE
    known = np.vstack([taken, draws])
    probes = tail_points[farthest_first(tail_points / space.spread, known / space.spread, quota, least=1.0)]
    if len(tail_points) and len(known) >= FEWEST_TO_PROBE:
        rows, reached = space.support.points if space.support else tail_points, np.vstack([taken, probes])
        for sign in (-1, 1):
            is_short = (sign * rows).max(0) > (sign * reached).max(0, initial=-np.inf)
            probes = np.vstack([probes, rows[np.unique((sign * rows).argmax(0)[is_short])]])
    return probes[: 2 * quota]


def farthest_first(options: np.ndarray, known: np.ndarray, count: int, least: float = 0.0) -> list[int]:
    """Up to `count` of the options, each the farthest from the known points and those before, if over `least` away."""
    distances, chosen = cdist(options, known).min(1, initial=np.inf), []  # type: ignore[var-annotated]
    while len(chosen) < count and distances.max(initial=0) > least:
        chosen.append(int(distances.argmax()))
        distances = np.minimum(distances, cdist(options, options[chosen[-1:]])[:, 0])
    return chosen


def _rare_levels(space: IndependentSpace) -> list[tuple[int, int]]:
    """Each as its coordinate and its place there."""
    every = space.categories.items()
    return [(index, level) for index, levels in every for level in levels if space.levels[index].masses[level] < RARE]
