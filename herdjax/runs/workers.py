"""Feeding an executor, and recording its results as they land."""

import copy
import functools
import math
import threading
import time
import uuid
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from herdjax.runs.calls import Request
from herdjax.runs.ledger import Entry, Status

POLL = 0.05  # seconds: nothing signals that a future has started
_USUAL_WORKERS = 8  # for an executor whose futures never say that they are running
_SPARE_SHARE = 4  # for so many workers, one more run waits in the executor's queue, so that none waits for us
_MOST_TRIES = 1000  # of one run, by an executor that retries


class _Run(NamedTuple):
    entry: Entry
    row: np.ndarray  # the entry's own changes if it is told rounded
    status: Status  # the entry's before it was claimed
    began: float


class Feeder:
    """`serve` has a thread to itself, so that neither a slow model nor Ctrl-C, which only the main thread gets, can
    come between a result and the checkpoint. The record's lock guards every attribute.
    """

    def __init__(self, request: Request, executor: Executor, workers: int | None) -> None:
        self.errors: list[BaseException] = []  # after one, the runs under way finish and no others start
        self.is_paused = self.is_closed = False
        self.wake = threading.Event()
        self._request, self._record, self._executor = request, request.record, executor
        self._given, self._most_running, self._most_sent, self._first_sent = workers, 0, 0, math.inf
        self._futures: dict[Future[Any], _Run] = {}
        self._unsent: list[_Run] = []
        self._unstarted: list[_Run] = []  # and never will, so their points go back to the plan
        self._stranded: list[_Run] = []
        self._can_save = True

    @property
    def stranded(self) -> list[np.ndarray]:
        """The points that a pool's death or Ctrl-C left without a result, the oldest first."""
        return [run.row for run in sorted(self._stranded, key=lambda run: run.began)]

    @property
    def under_way(self) -> int:
        """The runs that are waited for. One that hangs no longer is, once its point has been given up."""
        return sum(run.entry.status != Status.FAILED for run in self._futures.values()) + len(self._unsent)

    @property
    def workers(self) -> int:
        """The most futures seen running together, unless it was given. 0 until they have had the time to start."""
        if self._given is None and time.monotonic() < self._first_sent + 2 * POLL:
            return 0
        # A full pool of processes calls the futures in its queue running too, and has one there for each worker.
        is_doubled = isinstance(self._executor, ProcessPoolExecutor) and 1 < self._most_running < self._most_sent
        return self._given or (self._most_running // 2 if is_doubled else self._slots)

    @property
    def _slots(self) -> int:
        return self._given or self._most_running or _USUAL_WORKERS

    def serve(self) -> None:
        """Until `is_closed`."""
        try:
            while not self.is_closed:
                self.wake.clear()
                with self._record.lock:
                    self._collect()
                    self._record.lock.notify_all()
                self._send()
                self.wake.wait(POLL)
        finally:
            self._abandon()

    def _collect(self) -> None:
        """Record what has landed and claim the next points, with one write for both."""
        has_landed = self._land_all()
        if self._can_save and (has_landed or self._wanted()):
            try:
                with self._request.checkpoint.synced():
                    self._release()
                    self._request.require_fit_to_go_on()
                    for entry in self._wanted():
                        self._unsent.append(_Run(entry, entry.point, entry.status, time.monotonic()))
                        entry.status = Status.PENDING
                        self._record.running.add(entry)
            except Exception as error:
                self.errors.append(error)
                self._can_save = False  # but results are still taken in, and saving is tried again at the end

    def _wanted(self) -> list[Entry]:
        room = self._slots + math.ceil(self._slots / _SPARE_SHARE) - self.under_way
        return [] if room <= 0 or self.errors or self.is_paused else self._record.next_entries(self._request.n)[:room]

    def _send(self) -> None:
        while self._unsent and not (self.errors or self.is_closed):
            point = self._record.point_format.many(self._unsent[0].row)
            # Each `next` of this is f(point), in terms that a worker without herdjax knows. The point and the value
            # are copied there, since f may change the one and reuse the other. The last item is never reached: it
            # keeps Dask from giving equal calls one result.
            tries = map(copy.deepcopy, [*[point] * _MOST_TRIES, uuid.uuid4().hex])
            try:
                future = self._executor.submit(next, map(copy.deepcopy, map(self._request.f, tries)))
            except Exception as error:
                self.errors.append(error)
            else:
                with self._record.lock:
                    self._futures[future] = self._unsent.pop(0)
                    self._first_sent = min(self._first_sent, time.monotonic())
                future.add_done_callback(lambda _: self.wake.set())
                if future.done():  # `submit` may wait for the run itself, so save it before the next
                    return
        with self._record.lock:
            self._unstarted, self._unsent = self._unstarted + self._unsent, []

    def _land_all(self) -> bool:
        """Whether any run has ended."""
        self._most_running = max(self._most_running, sum(future.running() for future in self._futures))
        self._most_sent = max(self._most_sent, len(self._futures))
        landed = [future for future in self._futures if future.done()]
        for future in landed:
            run = self._futures.pop(future)
            self._record.running.discard(run.entry)
            if (error := self._land(future, run)) and run.entry.status != Status.FAILED:
                self.errors.append(error)
        return bool(landed)

    def _land(self, future: Future[Any], run: _Run) -> BaseException | None:
        error = CancelledError("The executor cancelled a run.") if future.cancelled() else future.exception()
        if error is None:
            return self._request.accept(run.entry, run.row, future.result())
        # Any of the runs under way may have killed a pool, and a terminal's Ctrl-C reaches its workers too.
        if isinstance(error, BrokenExecutor) or not isinstance(error, Exception):
            self._stranded.append(run)
        elif isinstance(error, CancelledError) or self._is_shut_down():
            self._unstarted.append(run)
        else:
            return self._request.failure(run.row, error)
        return error

    def _is_shut_down(self) -> bool:
        """Some executors then fail their futures with an exception of their own, which looks like one of f's."""
        try:
            self._executor.submit(str).cancel()
        except Exception:
            return True
        return False

    def _release(self) -> None:
        """After a merge, which would make them pending again."""
        for run in self._unstarted:
            self._record.running.discard(run.entry)
            if run.entry.status == Status.PENDING:
                run.entry.status, run.entry.is_elsewhere = run.status, False
        self._unstarted.clear()

    def _abandon(self) -> None:
        """Take what has landed, and cancel what has not started. The rest stay pending until they end."""
        with self._record.lock:
            self._land_all()
            # Where futures never say that they are running, as Dask's do not, cancelling may discard a finished run.
            for future in list(self._futures) if self._most_running else ():
                if future.cancel():
                    self._unstarted.append(self._futures.pop(future))
            self._unstarted += self._unsent
            for run in self._futures.values():
                self._record.running.discard(run.entry)
                run.entry.is_elsewhere = True
            self._stranded += [run for run in self._futures.values() if run.entry.status == Status.PENDING]
            self._record.lock.notify_all()
            try:
                with self._request.checkpoint.synced():
                    self._release()
            finally:
                self._release()
                for future, run in self._futures.items():
                    future.add_done_callback(functools.partial(self._land_late, run))

    def _land_late(self, run: _Run, future: Future[Any]) -> None:
        if not future.cancelled() and future.exception() is None:
            with self._record.lock:
                self._request.accept(run.entry, run.row, future.result())
                with self._request.checkpoint.synced():
                    self._record.lock.notify_all()
