"""What is known from the first n runs: the modes, the search for more, and the check.

Each stage follows from the one before and the runs, and from nothing else, so a study that is loaded from a file fits
the same chain again.
"""

from functools import cached_property

import numpy as np

from herdjax.inference.check import Check
from herdjax.inference.climb import step_size
from herdjax.inference.geometry import are_among
from herdjax.inference.mode import Mode
from herdjax.inference.model import bulk_depth
from herdjax.inference.partition import Partition, fit_modes
from herdjax.inference.runs import Purpose, Runs
from herdjax.inference.search import Search, is_high, mirror_images
from herdjax.inference.setting import Setting

_GROWTH = 0.1  # of the runs, in a stage that refines and checks the modes
_USUAL_CALLS = 25  # times d + 2: about what one smooth mode needs
_SEARCH_IF_FREE, _SEARCH_IF_NOT = 0.85, 0.12  # the search's share of the calls, by whether the modes can spare them
# The search gets 30 calls as soon as there is a mode, so that a second one has time to converge within a small n. Past
# four parameters so few calls find little, so their number falls as the cube of the dimension.
_FIRST_SEARCH, _SEARCHABLE = 30, 4


class Stage:
    """A *final* stage gives a result, so it also takes in a climb that is near the top. No stage follows from it."""

    def __init__(self, earlier: "Stage | None", setting: Setting, runs: Runs, *, is_final: bool = False) -> None:
        self.earlier, self.setting, self.prior, self.given = earlier, setting, setting.prior, runs
        self.runs, self.count = runs.without_floor(), len(runs.values)
        self.modes: list[Mode] = earlier.modes if earlier else []
        self.partition: Partition = earlier.partition if earlier else Partition(self.prior, [])
        self.search: Search = earlier.search if earlier else Search()
        self.images: np.ndarray | None = earlier.images if earlier else None  # of the first mode, once it has settled
        self.search_credit: float = earlier.next_credit if earlier else 0.0
        # The search may end after this many fruitless calls: as many as the modes had taken when they passed the check.
        self.enough_calls: int = max(int(runs.are_for_modes.sum()), _USUAL_CALLS * (self.prior.dim + 2))
        if earlier and self.modes and earlier.check.is_passed:
            self.enough_calls = earlier.enough_calls
        self.is_unfinished = False  # whether a mode was fitted where a climb had only got to so far
        if self.runs.values.max() > -np.inf:
            self._fit(np.random.default_rng([setting.seed, self.count]), is_final=is_final)

    def is_of(self, runs: Runs) -> bool:
        return np.array_equal(self.given.points, runs.points) and np.array_equal(self.given.values, runs.values)

    @property
    def is_refitted(self) -> bool:
        return not self.earlier or self.earlier.modes is not self.modes

    @cached_property
    def check(self) -> Check:
        if self.earlier and not self.is_refitted:
            return self.earlier.check
        rng = np.random.default_rng([self.setting.seed, self.count])
        return Check.of(self.modes, self.runs, self.partition.owners(self.runs.points), rng)

    @property
    def has_searched(self) -> bool:
        """Whether the search is over. After a start from draws, it only follows leads."""
        if self.setting.clusters:
            return not self.search.climbs
        return self.search.is_over(self.runs, self.enough_calls) or self.prior.is_covered_by(self.runs.points)

    @property
    def is_searching(self) -> bool:
        """Whether the next runs go to the search. It takes turns with the modes, so that each has its share."""
        can_afford_images = 0 < len(self.new_images) <= self.search_credit
        is_ready = can_afford_images or self.is_sharp or self.count > _USUAL_CALLS * (self.prior.dim + 2)
        is_due = is_ready and self.search_credit >= 0 and not self.has_searched
        return bool(is_due or not self.modes or self.search.has_lead(self.runs))

    @property
    def new_images(self) -> np.ndarray:
        """The mirror images that have no run yet."""
        return self.runs.points[:0] if self.images is None else self.images[~are_among(self.images, self.runs.points)]

    @property
    def is_settled(self) -> bool:
        return all(mode.is_settled for mode in self.modes)

    @property
    def is_sharp(self) -> bool:
        """Whether the modes can spare calls. With noise, every call lowers the error."""
        return all(mode.is_sharp for mode in self.modes) and not self.setting.noise

    @property
    def spent(self) -> float:
        """The calls so far, as a multiple of what one smooth mode needs. Noise of a nat doubles that."""
        noise = max((mode.noise for mode in self.modes), default=0)
        return self.count / (_USUAL_CALLS * (self.prior.dim + 2) * (1 + min(noise, 1)))

    @property
    def search_share(self) -> float:
        """The modes keep most calls until they pass the check, and are sharp or have had the usual number."""
        return _SEARCH_IF_FREE if self.check.is_passed and (self.is_sharp or self.spent > 1) else _SEARCH_IF_NOT

    @property
    def new_starts(self) -> int:
        """How many runs from the prior go with the next step of the search: a few between one climb and the next."""
        return (self.prior.dim + 1) * bool(self.modes and not self.search.climbs and not len(self.new_images))

    @property
    def next_count(self) -> int:
        """The number of runs at which the next stage is fitted."""
        size = step_size(self.prior.dim)
        if self.is_searching and self.runs.purposes[-1] != Purpose.UNKNOWN:  # told results need no small steps
            return self.count + size + self.new_starts
        # A mode that was found late needs small stages, however many runs lie elsewhere.
        runs = self.count if self.is_settled else (self.runs.depths() < 2 * bulk_depth(self.prior.dim)).sum()
        return self.count + max(size, int(_GROWTH * runs))

    @property
    def next_credit(self) -> float:
        """How many calls the search is owed at the next stage."""
        if not self.modes:
            return _FIRST_SEARCH * min(1, _SEARCHABLE / self.prior.dim) ** 3
        owed = (self.search_share - self.is_searching) * (self.next_count - self.count)
        return 0.0 if self.has_searched else self.search_credit + owed

    def _fit(self, rng: np.random.Generator, *, is_final: bool) -> None:
        runs, (prior, noise, _, clusters), known = self.runs, self.setting, self.modes
        if known or not clusters:
            self.search = self.search.advanced(runs, self.setting, known)
        peaks = [climb for climb in self.search.climbs if climb.has_arrived or (is_final and is_high(runs)[climb.best])]
        seeds = ([mode.seed for mode in known] or clusters) + [climb.seed(runs, rng) for climb in peaks]
        # The modes must not see a climb that is under way, since they judge whether it has joined them.
        apart = list({climb.start for climb in self.search.climbs} - {climb.start for climb in peaks})
        rows = np.setdiff1d(np.flatnonzero(~np.isin(runs.climbs, apart)), apart)
        new = runs.purposes[np.setdiff1d(rows, [row for mode in known for row in mode.rows])]
        is_stale = not known or np.isin(new, [Purpose.CLIMB, Purpose.COVER], invert=True).any()
        if not (seeds and (is_stale or peaks or is_final)):
            return
        self.partition, self.modes = fit_modes(seeds, prior, runs, rows, noise, rng)
        rise = max(mode.peak for mode in self.modes) - max((mode.peak for mode in known), default=-np.inf)
        is_fruitful = len(self.modes) > len(known) or rise > bulk_depth(prior.dim) / 2
        self.is_unfinished = is_fruitful and not all(climb.has_arrived for climb in peaks)
        for climb in peaks:
            self.search = self.search.ended(climb)
        if is_fruitful:
            self.search = self.search._replace(fruitless=0, found_at=self.count)
        if self.images is None and self.is_settled and not clusters:
            self.images = mirror_images(max(self.modes, key=lambda mode: mode.peak))
