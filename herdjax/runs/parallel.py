"""Planning ahead of an executor's workers, so that none waits for the end of a stage or for a model."""

import copy
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from herdjax.runs.calls import first_of
from herdjax.runs.capacity import POLL
from herdjax.runs.ledger import Entry, Status, key_of
from herdjax.runs.workers import Feeder

_FEWEST_TO_PLAN = 8  # at a time: each plan costs a fit, and a few points have none to spare for probes
_WELL_INFORMED = 0.8  # a plan that had results for less than this share of the points before it is made again
_COMPILE_SECONDS = 3.0  # about what a plan takes if its model is of a new size


class Planner:
    """Runs in the caller's thread. Models are fitted to copies of the study, so that results can land meanwhile.

    `should_stop` gets such a copy at the end of each stage, and `show` is called every moment.
    """

    def __init__(self, feeder: Feeder, should_stop: Callable[[Any], bool], show: Callable[[], Any]) -> None:
        self.feeder, self.should_stop, self.show, self.n = feeder, should_stop, show, feeder.n
        self.study: Any = feeder.record
        with self.study._lock:
            self._stages = [self.study._ledger.where(Status.PENDING, Status.PLANNED)]  # those that have not ended
            self._began, self._count_at_start = time.monotonic(), self.study.n
        self._plan_seconds, self._has_rehearsed = _COMPILE_SECONDS, False
        self._count_at_pause, self._is_finished = 0, False
        self._count_to_revise, self._revision_seconds = math.inf, _COMPILE_SECONDS

    def run(self) -> None:
        """Until there are n results, `should_stop` holds for all of them, or something fails."""
        feeder = self.feeder
        with ThreadPoolExecutor(1, "herdjax-feeder") as thread:
            try:
                serving = thread.submit(feeder.serve)
                while not (self._is_finished or serving.done()):
                    with self.study._lock:
                        if (task := self._next_task()) is None:
                            self.study._lock.wait(0 if self._is_finished else POLL)
                        else:
                            snapshot = copy.copy(self.study)
                    self.show()
                    if task is not None:
                        self._attempt(task, snapshot)
            finally:
                feeder.is_closed = True
                feeder.wake.set()
        serving.result()
        if feeder.errors:
            raise first_of(feeder.errors)

    def _attempt(self, task: Callable[[Any], None], snapshot: Any) -> None:
        try:
            task(snapshot)
        except Exception as error:  # the runs under way are still worth their wait
            self.feeder.errors.append(error)
        self.feeder.wake.set()

    def _next_task(self) -> Callable[[Any], None] | None:
        feeder, study = self.feeder, self.study
        if feeder.errors or study.n >= self.n:
            self._is_finished = not feeder.under_way
            return None
        if feeder.is_paused:
            return None if feeder.under_way else self._confirm
        going = [stage for stage in self._stages if any(e.status in (Status.PLANNED, Status.PENDING) for e in stage)]
        has_ended, self._stages = len(going) < len(self._stages), going
        if has_ended and study.n:
            return self._check
        if self._shortfall(study) > 0:
            return self._plan
        if study.n >= self._count_to_revise:
            return self._revise
        # Models are compiled for sizes that are powers of two. The last one can be, while the last runs go on.
        is_last_size = (study.n - 1).bit_length() == (self.n - 1).bit_length() and self._unplanned(study) <= 0
        if is_last_size and not self._has_rehearsed and self.n - study.n > self._rate() * self._plan_seconds / 2:
            self._has_rehearsed = True
            return lambda snapshot: snapshot._summary()
        return None

    def _rate(self) -> float:
        """Results a second."""
        return (self.study.n - self._count_at_start) / max(time.monotonic() - self._began, POLL)

    def _unplanned(self, study: Any) -> int:
        return self.n - study._ledger.count(Status.DONE, Status.PENDING, Status.PLANNED)

    def _shortfall(self, study: Any) -> int:
        """How many points to plan now. A plan waits for results as long as it can without idling a worker."""
        workers, unplanned = self.feeder.capacity.workers, self._unplanned(study)
        left = self.feeder.under_way + len(study._next_entries(self.n))
        # To outlast the fit, it starts sooner; but never so soon that it would be blind to most of the points so far.
        reserve = min(round(self._rate() * self._plan_seconds), workers) if study.n >= left else 0
        missing = workers + reserve + 1 - left
        return min(max(missing, _FEWEST_TO_PLAN), unplanned) if missing > 0 else 0

    def _plan(self, snapshot: Any) -> None:
        study, began = self.study, time.monotonic()
        with study._lock:
            count = self._shortfall(study)
        if count <= 0:
            return
        entries = list(map(Entry, snapshot._plan(count)))
        self._plan_seconds = self._revision_seconds = time.monotonic() - began
        with study._lock:
            if self._shortfall(study) <= 0:  # it was quick, so it can be made again from more results
                return
        self._plan_seconds = max(_COMPILE_SECONDS, self._plan_seconds)
        with study._lock, study._synced(self.feeder.path):
            if study._ledger.drawn == snapshot._ledger.drawn:  # or another thread or process has planned meanwhile
                study._ledger.entries += entries
                self._stages.append(entries)
        before = snapshot._ledger.count(Status.DONE, Status.PENDING, Status.PLANNED)
        self._count_to_revise = before if snapshot.n < _WELL_INFORMED * before else math.inf

    def _revise(self, snapshot: Any) -> None:
        """Plan the rest of a stage again, now that there are as many results as a serial study would have had."""
        study, drawn, self._count_to_revise = self.study, snapshot._ledger.drawn, math.inf
        kept = math.ceil(self._rate() * self._revision_seconds) + 1  # for the workers meanwhile
        stale = {key_of(entry.point) for entry in snapshot._ledger.where(Status.PLANNED)[kept:]}
        if len(stale) < _FEWEST_TO_PLAN:
            return
        snapshot._ledger.drop_planned(stale)
        entries = list(map(Entry, snapshot._plan(drawn - snapshot._ledger.drawn)))
        with study._lock, study._synced(self.feeder.path):
            old = [entry for entry in study._ledger.entries if key_of(entry.point) in stale]
            if study._ledger.drawn == drawn and all(entry.status == Status.PLANNED for entry in old):
                study._ledger.drop_planned(stale)
                study._ledger.entries += entries
                self._stages = [[entry for entry in stage if entry not in old] for stage in self._stages]
                self._stages.append(entries)

    def _check(self, snapshot: Any) -> None:
        if self.should_stop(snapshot):
            self.feeder.is_paused, self._count_at_pause = True, snapshot.n

    def _confirm(self, snapshot: Any) -> None:
        """The runs that were under way may have found something new."""
        self._is_finished = self.feeder.is_paused = snapshot.n == self._count_at_pause or self.should_stop(snapshot)
        if self._is_finished:
            with self.study._lock, self.study._synced(self.feeder.path):
                self.study._ledger.drop_planned()
