"""The search for basins: climbs from one start after another, until several in a row find nothing new.

Each start is the run that lies farthest from any better one, for its depth, as in nearest-better clustering (Preuss,
"Niching the CMA-ES via nearest-better clustering", 2010). A climb ends at a peak, or as soon as a known mode's model,
which has not seen the climb's runs, predicts its best one and shows no valley on the way to that mode's top.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.inference.climb import Climb
from herdjax.inference.geometry import Runs
from herdjax.inference.mode import Mode
from herdjax.inference.model import NOISE_MARGIN, RISE, NoiseSetting, bulk_depth
from herdjax.inference.priors import Prior

_ENOUGH_CLIMBS = 6  # in a row that find nothing new
_FEWEST_CLIMBS, _ENOUGH_CALLS = 2, 30  # fewer will do, if they took this many times d + 2 calls
_AGREEMENT = 0.1  # of a run's depth: a model that is this close has predicted it
_DEPTH_POWER = 0.25  # by which a start's depth counts against its distance
_PATH = np.linspace(0, 1, 12)[:, None]


class Search(NamedTuple):
    climb: Climb | None = None  # the one under way
    starts: tuple[int, ...] = ()  # the run at which each climb began, but for one that has taken no step
    fruitless: int = 0  # climbs since the last that found a mode
    calls: int = 0  # of those

    def is_over(self, dim: int) -> bool:
        is_long = self.fruitless >= _FEWEST_CLIMBS and self.calls >= _ENOUGH_CALLS * (dim + 2)
        return is_long or self.fruitless >= _ENOUGH_CLIMBS

    def advanced(self, runs: Runs, prior: Prior, noise: NoiseSetting, modes: list[Mode]) -> Self:
        """With its climb brought up to date, or a new one begun. A climb that has joined a known mode is over."""
        climb, starts = self.climb, self.starts
        if climb and runs.of_climb(climb.number).any():
            climb = climb.advanced(runs, prior, noise)
            self = self._replace(climb=climb)
            if not any(_is_on_slope(mode, runs, climb.best) for mode in modes):
                return self
            self, starts = self.ended(runs, is_fruitful=False), starts
        elif climb:
            starts = starts[:-1]  # it has no runs yet, and later ones may offer a better start
        if modes and self.is_over(prior.dim):
            return self._replace(climb=None, starts=starts)
        start = _next_start(runs, prior, starts if modes else (), modes)
        if start is None:
            return self._replace(climb=None, starts=starts)
        climb = Climb.starting_at(len(starts), start, prior.dim).advanced(runs, prior, noise)
        return self._replace(climb=climb, starts=(*starts, start))

    def ended(self, runs: Runs, *, is_fruitful: bool) -> Self:
        """Without the climb that is under way."""
        assert self.climb
        if is_fruitful:
            return type(self)(None, (*self.starts, self.climb.best))
        calls = self.calls + int(runs.of_climb(self.climb.number).sum())
        return type(self)(None, (*self.starts, self.climb.best), self.fruitless + 1, calls)


def _next_start(runs: Runs, prior: Prior, tried: tuple[int, ...], modes: list[Mode]) -> int | None:
    depths = runs.depths()
    if not modes:
        return int(depths.argmin())
    squares = np.zeros((len(depths),) * 2)
    if prior.is_periodic.any():
        squares = ((prior.unwrapped(runs.points[:, None], runs.points) - runs.points) ** 2).sum(-1)
    else:
        squares = cdist(runs.points, runs.points, "sqeuclidean")
    gaps = np.sqrt(squares.min(1, where=depths <= depths[:, None] - 1e-9, initial=np.inf))
    merits = np.where(gaps < np.inf, gaps, 0) / (depths + bulk_depth(prior.dim)) ** _DEPTH_POWER
    merits[list(tried)] = 0
    merits[runs.purposes == 3] = 0
    return int(merits.argmax()) if merits.any() else None


def _is_on_slope(mode: Mode, runs: Runs, run: int) -> bool:
    """Whether the mode's model predicts this run, and rises from there to the mode's best run without a valley."""
    top = mode.seed.cell.centre
    path = top + _PATH * (mode.prior.unwrapped(runs.points[run], top) - top)
    prediction = mode.predict(path)
    log_prior = mode.prior.log_density(path)
    heights = mode.model.height(prediction.mean) + log_prior
    actual = runs.values[run] - mode.top + runs.log_prior[run]
    tolerance = RISE + NOISE_MARGIN * mode.noise + _AGREEMENT * max(heights[0] - actual, 0)
    lows = mode.model.height(prediction.mean - prediction.deviation) + log_prior
    return bool(abs(heights[-1] - actual) < tolerance and lows.min() > actual - tolerance)
