"""Planning ahead of an executor's workers, so that none waits for the end of a stage or for a model."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from herdjax.runs.calls import Job, Request, first_of
from herdjax.runs.ledger import Status, key_of
from herdjax.runs.workers import POLL, Feeder

_FEWEST_TO_PLAN = 8  # at a time: each plan costs a fit, and a few points have none to spare for probes
_WELL_INFORMED = 0.8  # a plan that had results for less than this share of the points before it is made again
_COMPILE_SECONDS = 3.0  # about what a plan takes if its model is of a new size


def run_on_executor(
    request: Request, snapshot: Callable[[], Job], show: Callable[[], Any], executor: Executor, workers: int | None
) -> None:
    """Until there are n results, the job should stop, or something fails.

    Models are fitted in the caller's thread, each to a `snapshot()` of the study, so that results can land meanwhile.
    """
    feeder = Feeder(request, executor, workers)
    planner = _Planner(request, feeder)
    try:
        with ThreadPoolExecutor(1, "herdjax-feeder") as thread:
            try:
                serving = thread.submit(feeder.serve)
                while not (planner.is_finished or serving.done()):
                    planner.step(snapshot)
                    show()
            finally:
                feeder.is_closed = True
                feeder.wake.set()
        serving.result()
        if feeder.errors:
            raise first_of(feeder.errors)
    except BaseException as error:
        if feeder.stranded and not hasattr(error, "point"):
            error.point = request.record.point_format.many(feeder.stranded[0])  # type: ignore[attr-defined]
            error.add_note(
                "These points were under way, the longest first, which is also this exception's `point`. They are "
                "pending, and integrator.fail(point) gives one up:\n" + "\n".join(map(request.place, feeder.stranded))
            )
        raise


class _Planner:
    def __init__(self, request: Request, feeder: Feeder) -> None:
        self.is_finished = False
        self._record, self._checkpoint, self._n, self._feeder = request.record, request.checkpoint, request.n, feeder
        with self._record.lock:
            self._stages = [self._record.ledger.where(Status.PENDING, Status.PLANNED)]  # those that have not ended
            self._began, self._count_at_start = time.monotonic(), self._record.n
        self._plan_seconds, self._has_compiled = _COMPILE_SECONDS, False
        self._count_to_revise, self._revision_seconds = math.inf, _COMPILE_SECONDS

    def step(self, snapshot: Callable[[], Job]) -> None:
        """Do the task that is due, or wait a moment."""
        with self._record.lock:
            if (task := self._next_task()) is None:
                self._record.lock.wait(0 if self.is_finished else POLL)
                return
            job = snapshot()
        try:
            task(job)
        except Exception as error:  # the runs under way are still worth their wait
            self._feeder.errors.append(error)
        self._feeder.wake.set()

    def _next_task(self) -> Callable[[Job], Any] | None:
        feeder, count = self._feeder, self._record.n
        if feeder.errors or count >= self._n:
            self.is_finished = not feeder.under_way
            return None
        if feeder.is_paused:
            return None if feeder.under_way else self._confirm
        going = [stage for stage in self._stages if any(e.status in (Status.PLANNED, Status.PENDING) for e in stage)]
        has_ended, self._stages = len(going) < len(self._stages), going
        if has_ended and count:
            return self._check
        if self._shortfall() > 0:
            return self._plan
        if count >= self._count_to_revise:
            return self._revise
        # Models are compiled for sizes that are powers of two. The last one can be, while the last runs go on.
        is_last_size = (count - 1).bit_length() == (self._n - 1).bit_length() and self._unplanned() <= 0
        if is_last_size and not self._has_compiled and self._n - count > self._rate() * self._plan_seconds / 2:
            self._has_compiled = True
            return lambda job: job.summary()
        return None

    def _rate(self) -> float:
        """Results a second."""
        return (self._record.n - self._count_at_start) / max(time.monotonic() - self._began, POLL)

    def _unplanned(self) -> int:
        return self._n - self._record.ledger.count(Status.DONE, Status.PENDING, Status.PLANNED)

    def _shortfall(self) -> int:
        """How many points to plan now. A plan waits for results as long as it can without idling a worker."""
        workers = self._feeder.workers
        left = self._feeder.under_way + len(self._record.next_entries(self._n))
        # To outlast the fit, it starts sooner; but never so soon that it would be blind to most of the points so far.
        reserve = min(round(self._rate() * self._plan_seconds), workers) if self._record.n >= left else 0
        missing = workers + reserve + 1 - left
        return min(max(missing, _FEWEST_TO_PLAN), self._unplanned()) if missing > 0 else 0

    def _plan(self, job: Job) -> None:
        record, began = self._record, time.monotonic()
        with record.lock:
            count = self._shortfall()
        if count <= 0:
            return
        entries = job.plan(count)
        self._plan_seconds = self._revision_seconds = time.monotonic() - began
        with record.lock:
            if self._shortfall() <= 0:  # it was quick, so it can be made again from more results
                return
            self._plan_seconds = max(_COMPILE_SECONDS, self._plan_seconds)
            with self._checkpoint.synced():
                if record.ledger.drawn == job.record.ledger.drawn:  # or another thread or process has planned meanwhile
                    record.ledger.entries += entries
                    self._stages.append(entries)
        before = job.record.ledger.count(Status.DONE, Status.PENDING, Status.PLANNED)
        self._count_to_revise = before if job.record.n < _WELL_INFORMED * before else math.inf

    def _revise(self, job: Job) -> None:
        """Plan the rest of a stage again, now that there are as many results as a serial study would have had."""
        ledger, draft, self._count_to_revise = self._record.ledger, job.record.ledger, math.inf
        drawn, kept = draft.drawn, math.ceil(self._rate() * self._revision_seconds) + 1  # for the workers meanwhile
        stale = {key_of(entry.point) for entry in draft.where(Status.PLANNED)[kept:]}
        if len(stale) < _FEWEST_TO_PLAN:
            return
        draft.drop_planned(stale)
        entries = job.plan(drawn - draft.drawn)
        with self._record.lock, self._checkpoint.synced():
            old = [entry for entry in ledger.entries if key_of(entry.point) in stale]
            if ledger.drawn == drawn and all(entry.status == Status.PLANNED for entry in old):
                ledger.drop_planned(stale)
                ledger.entries += entries
                self._stages = [*([entry for entry in stage if entry not in old] for stage in self._stages), entries]

    def _check(self, job: Job) -> None:
        for entry in job.record.ledger.where(Status.PENDING):
            entry.status = Status.PLANNED  # they are under way, so they say nothing of where runs fail
        if job.should_stop():
            self._feeder.is_paused = True

    def _confirm(self, job: Job) -> None:
        """The runs that were under way may have found something new."""
        self.is_finished = self._feeder.is_paused = job.should_stop()
        if self.is_finished:
            with self._record.lock, self._checkpoint.synced():
                self._record.ledger.drop_planned()
