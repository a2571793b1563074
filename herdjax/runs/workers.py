"""Feeding an executor, and recording its results as they land."""

import copy
import functools
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from herdjax.runs.calls import Caller
from herdjax.runs.capacity import POLL, Capacity
from herdjax.runs.ledger import Entry, Status


class _Run(NamedTuple):
    entry: Entry
    row: np.ndarray  # the entry's own changes if it is told rounded
    status: Status  # the entry's before it was claimed


class Feeder:
    """`serve` has a thread to itself, so that neither a slow model nor Ctrl-C, which only the main thread gets, can
    come between a result and the checkpoint. The record's lock guards every attribute.
    """

    def __init__(
        self,
        record: Caller,
        f: Callable[[Any], Any],
        n: int,
        path: Path | None,
        executor: Executor,
        workers: int | None,
    ) -> None:
        self.record, self.f, self.n, self.path, self.executor = record, f, n, path, executor
        self.errors: list[BaseException] = []  # after one, the runs under way finish and no others start
        self.is_paused = self.is_closed = False
        self.wake = threading.Event()
        self.capacity = Capacity(executor, workers)
        self._futures: dict[Future[Any], _Run] = {}
        self._unsent: list[_Run] = []
        self._lost: list[_Run] = []  # through no fault of f, so their points go back to the plan
        self._can_save = True

    @property
    def under_way(self) -> int:
        return len(self._futures) + len(self._unsent)

    def serve(self) -> None:
        """Until `is_closed`."""
        try:
            while not self.is_closed:
                self.wake.clear()
                with self.record._lock:
                    self._collect()
                    self.record._lock.notify_all()
                self._send()
                self.capacity.probe()
                self.wake.wait(POLL)
        finally:
            self._abandon()
            self.capacity.close()

    def _collect(self) -> None:
        """Record what has landed and claim the next points, with one write for both."""
        record = self.record
        self.capacity.observe(self._futures)
        landed = [future for future in self._futures if future.done()]
        for future in landed:
            self._land(future, self._futures.pop(future))
        if self._can_save and (landed or self._wanted()):
            try:
                with record._synced(self.path):
                    self._release()
                    record._require_room(self.n)  # the size of a value is known only after the first
                    for entry in self._wanted():
                        self._unsent.append(_Run(entry, entry.point, entry.status))
                        entry.status = Status.PENDING
            except Exception as error:
                self.errors.append(error)
                self._can_save = False  # but results are still taken in, and saving is tried again at the end
        self._mark_running()

    def _mark_running(self) -> None:
        self.record._running[self] = [run.entry for run in (*self._futures.values(), *self._unsent)]

    def _wanted(self) -> list[Entry]:
        room = self.capacity.wanted - self.under_way
        if room <= 0 or self.errors or self.is_paused:
            return []
        self._mark_running()
        return self.record._next_entries(self.n)[:room]

    def _send(self) -> None:
        while self._unsent and not (self.errors or self.is_closed):
            point = self.record._points.many(self._unsent[0].row)
            # f(point), in terms that a worker without herdjax knows. It is copied there, since f may reuse its array.
            # The second item is never reached: it keeps Dask from giving equal calls one result, or one failure.
            call = map(copy.deepcopy, map(self.f, [point, uuid.uuid4().hex]))
            try:
                future = self.executor.submit(next, call)
            except Exception as error:
                self.errors.append(error)
            else:
                with self.record._lock:
                    self._futures[future] = self._unsent.pop(0)
                future.add_done_callback(lambda _: self.wake.set())
                if future.done():  # `submit` may wait for the run itself, so save it before the next
                    return
        with self.record._lock:
            self._lost, self._unsent = self._lost + self._unsent, []

    def _land(self, future: Future[Any], run: _Run) -> None:
        error = CancelledError("The executor cancelled a run.") if future.cancelled() else future.exception()
        if error is None:
            error = self.record._accept(run.entry, run.row, future.result())
        elif isinstance(error, BrokenExecutor | CancelledError) or not isinstance(error, Exception):
            self._lost.append(run)
        else:
            error = self.record._failure(run.row, error)
        if error is not None:
            self.errors.append(error)

    def _release(self) -> None:
        """After a merge, which would make them pending again."""
        for run in self._lost:
            if run.entry.status == Status.PENDING:
                run.entry.status, run.entry.is_elsewhere = run.status, False
        self._lost.clear()

    def _abandon(self) -> None:
        """Take what has landed, and give up the rest. A run that cannot be cancelled is still recorded when it ends."""
        record = self.record
        unfinished = {future: run for future, run in self._futures.items() if future.cancel() or not future.done()}
        with record._lock:
            for future in [future for future in self._futures if future not in unfinished]:
                self._land(future, self._futures[future])
            self._lost += [*unfinished.values(), *self._unsent]
            record._running.pop(self, None)
            record._lock.notify_all()
            try:
                with record._synced(self.path):
                    self._release()
            finally:
                self._release()
                for future, run in unfinished.items():
                    future.add_done_callback(functools.partial(self._land_late, run))

    def _land_late(self, run: _Run, future: Future[Any]) -> None:
        if future.cancelled() or future.exception() is not None:
            return
        with self.record._lock, self.record._synced(self.path):
            ledger = self.record._ledger
            entry = run.entry if run.entry in ledger.entries else ledger.add(run.row)  # a new run may have dropped it
            self.record._accept(entry, run.row, future.result())
