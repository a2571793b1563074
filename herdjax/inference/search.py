"""The search for basins: climbs from independent starts, until several in a row find nothing new.

Each start is the run that lies farthest from any better one, for its depth, as in nearest-better clustering (Preuss,
"Niching the CMA-ES via nearest-better clustering", 2010). A climb ends at a peak, or as soon as it joins a known mode:
when that mode's model, which has not seen the climb's runs, predicts its best one and shows no valley on the way up.
A start that passes this test as it is needs no climb, so a simple landscape is searched at one call for each start.

Any run that is high, and that no mode accounts for, is a *lead*, and gets a climb at once. That is how the first mode
is found. Labels that swap and signs that flip give many models a second, so its mirror images are run too.
"""

import itertools
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.inference.climb import Climb
from herdjax.inference.mode import Mode
from herdjax.inference.model import NOISE_MARGIN, RISE, bulk_depth
from herdjax.inference.runs import Purpose, Runs
from herdjax.inference.setting import Setting
from herdjax.numerics.quantile_table import FARTHEST_DEVIATE

_ENOUGH_CLIMBS = 6  # in a row that find nothing new
_FEWEST_CLIMBS = 2  # so few will do, if they took enough calls
_STARTS_FOR_CLIMB = 9  # that need no climb count as one, since a climb and the choice of its start see as many points
_AGREEMENT = 0.1  # of a run's depth: a model that is this close has predicted it
_PATH = np.linspace(0, 1, 12)[:, None]
_LEADS = 3  # how many high runs are examined in a stage
_MOST_IMAGES = 10  # each costs a run
_RAREST_IMAGE = 5.0  # nats of the prior below the original: such a mode would have under 1% of the mass


class Search(NamedTuple):
    """It does not change: each method gives the next state."""

    climbs: tuple[Climb, ...] = ()  # those under way
    tried: frozenset[int] = frozenset()  # the runs at which the others began
    fruitless: float = 0  # how many have ended since the last that found a mode
    found_at: int = 0  # the number of runs when that one did

    def is_over(self, runs: Runs, enough_calls: int) -> bool:
        calls = np.isin(runs.purposes[self.found_at :], [Purpose.COVER, Purpose.CLIMB]).sum()
        is_long = self.fruitless >= _FEWEST_CLIMBS and calls >= enough_calls
        return not self.climbs and (is_long or self.fruitless >= _ENOUGH_CLIMBS)

    def advanced(self, runs: Runs, setting: Setting, modes: list[Mode]) -> Self:
        """With each climb that has runs brought up to date, or ended if it has joined a mode or an earlier climb."""
        known = {climb.start: climb for climb in self.climbs}
        starts = sorted({*runs.climbs.tolist()} & {*range(len(runs.values))} - self.tried)
        climbs = [known.get(start) or _begin(start, runs, setting, modes) for start in starts]
        search = self._replace(climbs=tuple(climb.advanced(runs, setting) for climb in climbs))
        followed = np.isin(runs.climbs, list(self.tried)) & ~is_high(runs)
        for climb in search.climbs:
            if climb.has_met(runs, followed, setting.prior) or _is_on_a_slope(modes, runs, climb.best, caution=1):
                search = search.ended(climb)
        if not search.climbs:
            search = search._without_explained(runs, setting, modes)
        return search if search.has_lead(runs) else search._with_lead(runs, setting, modes)

    def has_lead(self, runs: Runs) -> bool:
        """Whether a climb under way is high, and so has first call on the runs."""
        return bool(is_high(runs)[[climb.best for climb in self.climbs]].any())

    def ended(self, climb: Climb) -> Self:
        """A lead is no independent start, so it says nothing of what else there is."""
        climbs = tuple(each for each in self.climbs if each is not climb)
        tried, fruitless = self.tried | {climb.start, climb.best}, self.fruitless + (not climb.is_lead)
        return self._replace(climbs=climbs, tried=tried, fruitless=fruitless)

    def fresh(self, runs: Runs, setting: Setting, modes: list[Mode], count: int) -> list[Climb]:
        """Up to `count` new climbs, from runs that no model chose. They join the search once they have runs."""
        starts = self._starts(runs, setting, _is_free(runs))
        return [_begin(start, runs, setting, modes) for start in starts[: max(count, 0)]]

    def _without_explained(self, runs: Runs, setting: Setting, modes: list[Mode]) -> Self:
        """A start that is on a mode's slope already needs no climb. Each counts as its share of one."""
        starts = self._starts(runs, setting, _is_free(runs) & (runs.purposes == Purpose.COVER))
        explained = list(itertools.takewhile(lambda run: _is_on_a_slope(modes, runs, run, caution=1), starts))
        # Basins take less of the prior in more dimensions, so more starts must be seen for it to say as much.
        fruitless = self.fruitless + len(explained) / max(setting.prior.dim**2, _STARTS_FOR_CLIMB)
        return self._replace(tried=self.tried.union(explained), fruitless=fruitless)

    def _with_lead(self, runs: Runs, setting: Setting, modes: list[Mode]) -> Self:
        """With a climb from a high run that no mode accounts for, if there is one, even if the search had ended."""
        seeds = [mode.seed for mode in modes] + setting.clusters
        is_held = np.any([seed.cell.holds(runs.points, setting.prior) for seed in seeds], axis=0)
        # After a start from draws, only the user's own points can lead elsewhere.
        can_lead = ~runs.are_for_modes if setting.clusters else True
        for start in self._starts(runs, setting, is_high(runs) & ~is_held & can_lead)[:_LEADS]:
            if not _is_on_a_slope(modes, runs, start, caution=0):
                return self._replace(climbs=(*self.climbs, _begin(start, runs, setting, modes)._replace(is_lead=True)))
        return self

    def _starts(self, runs: Runs, setting: Setting, among: np.ndarray) -> list[int]:
        """Of the runs that `among` marks, those that are no part of a climb, the most promising first."""
        taken = [*self.tried, *(climb.start for climb in self.climbs)]
        # A told run on a bound of the prior is infinitely far out in standard coordinates, and no step leaves it.
        is_inner = np.abs(runs.points).max(1) < FARTHEST_DEVIATE
        rows = np.setdiff1d(np.flatnonzero(among & is_inner & (runs.climbs < 0)), taken)
        depths, places = runs.depths(), setting.prior.on_circles(runs.points)
        gaps = cdist(places[rows], places).min(1, where=depths < depths[rows, None], initial=np.inf)
        return rows[np.argsort(-gaps / np.sqrt(depths[rows] + bulk_depth(setting.prior.dim)))].tolist()


def _is_free(runs: Runs) -> np.ndarray:
    """Whether each could start an independent climb."""
    return (runs.purposes <= Purpose.COVER) & (runs.values > -np.inf) & (runs.depths() > 0)


def is_high(runs: Runs) -> np.ndarray:
    """Whether each is as high as a run in a mode that matters would be."""
    return runs.depths() < bulk_depth(runs.points.shape[1]) / 2


def _begin(start: int, runs: Runs, setting: Setting, modes: list[Mode]) -> Climb:
    """Its first region reaches as far as the peak would be, if that were as high and as wide as the known ones."""
    dim = setting.prior.dim
    width = max((np.exp(np.linalg.slogdet(mode.seed.cell.root)[1] / dim) for mode in modes), default=np.inf)
    return Climb.starting_at(start, width * np.sqrt(2 * runs.depths()[start] + 2 * dim), dim).advanced(runs, setting)


def mirror_images(mode: Mode) -> np.ndarray:
    """Its best run with one or two pairs of parameters swapped, or one, two or all signs flipped, likeliest first."""
    prior, cell = mode.prior, mode.seed.cell
    point, places = prior.to_user(cell.centre[None])[0], np.arange(prior.space.dim)
    pairs = list(itertools.combinations(places, 2))
    # A scale has no sign to flip, and must not keep the others from flipping together.
    signed = places[np.isclose(prior.to_user(prior.from_user(-point[None]))[0], -point, atol=0)]
    images = [np.where(np.isin(places, flipped), -point, point) for flipped in (*places, *pairs, signed)]
    for swap in pairs + [one + other for one, other in itertools.combinations(pairs, 2) if not {*one} & {*other}]:
        images.append(point.copy())
        images[-1][list(swap)] = point[np.reshape(swap, (-1, 2))[:, ::-1].ravel()]
    points = prior.from_user(wanted := np.unique(images, axis=0))
    losses = prior.log_density(cell.centre[None]) - prior.log_density(points)
    is_allowed = np.isclose(prior.to_user(points), wanted, atol=0).all(1) & (losses < _RAREST_IMAGE)
    rows = np.flatnonzero(is_allowed & ~cell.holds(points, prior))
    return points[rows[losses[rows].argsort()[:_MOST_IMAGES]]]


def _is_on_a_slope(modes: list[Mode], runs: Runs, run: int, caution: float) -> bool:
    """Whether some mode's model predicts this run, and leads from there to the mode's mass without a valley.

    The way is straight, so it goes to the nearest of that mass, which may bend. A valley is where the model less
    `caution` standard deviations dips below both ends.
    """
    for mode in modes:
        point, rows = mode.prior.unwrapped(runs.points[run], mode.centre), mode.weights >= mode.weights.mean()
        end = mode.draws[rows][cdist(mode.frame(point[None]), mode.prediction.sites[rows]).argmin()]
        path = end + _PATH * (point - end)
        prediction, log_prior = mode.predict(path), mode.prior.log_density(path)
        heights, lows = mode.model.height(prediction.mean - np.outer([0, caution], prediction.deviation)) + log_prior
        actual = runs.log_posterior[run] - mode.top
        tolerance = RISE + NOISE_MARGIN * mode.noise + _AGREEMENT * max(mode.peak - runs.log_posterior[run], 0)
        if abs(heights[-1] - actual) < tolerance and lows.min() > min(actual, heights[0]) - tolerance:
            return True
    return False
