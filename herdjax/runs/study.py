"""Calling an expensive function, from one thread or several, so that no evaluation is lost."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from herdjax.runs import storage
from herdjax.runs.checkpoint import SavedRecord
from herdjax.runs.formats import ValueFormat
from herdjax.runs.ledger import Entry, Status
from herdjax.runs.record import agree
from herdjax.runs.storage import FilePath


class EvaluationError(RuntimeError):
    """The function raised, or returned something that cannot be used, at `point`."""

    integrator: Any  # holds all the results so far
    point: Any
    value: Any = None  # what the function returned, if it did


class Study(SavedRecord):
    """A record that can call the function itself. `_start` and `_step` take `_lock`."""

    def _start(self, n: int, checkpoint: FilePath | None) -> Path | None:
        """Aim for n results. Whatever is wrong with n or the checkpoint must show before the first evaluation."""
        path = None if checkpoint is None else storage.resolved(checkpoint)
        with self._lock, storage.locked(path) if path else contextlib.nullcontext():
            self._require_room(n)
            if path and path.exists():
                self._require_continues(path)
                self._merge(path)
            if n != self._budget:
                self._ledger.drop_planned()
                self._budget = n
            if path:
                self._write(path)
                self._home = path
        return path

    def _step(self, f: Callable[[Any], Any], n: int, path: Path | None, should_stop: Callable[[], bool]) -> bool:
        """Save, and evaluate one point. False if there are n results, or if `should_stop()` at the end of a stage."""
        ticket = object()
        try:
            with self._lock:
                entry = self._claim(n, path, should_stop)
                if entry is None:
                    return False
                self._running[ticket], row = entry, entry.point
            self._evaluate(f, entry, row)
            return True
        finally:
            with self._lock:
                self._running.pop(ticket, None)
                self._lock.notify_all()

    def _claim(self, n: int, path: Path | None, should_stop: Callable[[], bool]) -> Entry | None:
        while True:
            with self._synced(path):  # one write holds the last result, and shows other processes the next point
                if self.n >= n:
                    return None
                self._require_room(n)  # the size of a value is known only after the first
                if entry := self._next_entry(n):
                    entry.status = Status.PENDING
                    return entry
            if self._running:  # the next stage is planned from all of this one
                self._lock.wait()
            elif self.n and should_stop():
                return None
            else:
                with self._synced(path):
                    self._planned(1)

    def _next_entry(self, n: int) -> Entry | None:
        """Pending points go first, but those of another process, which may have died, go last."""
        pending = self._ledger.where(Status.PENDING)
        idle = [entry for entry in pending if entry not in self._running.values()]
        if self.n + len(pending) - len(idle) >= n:
            return None
        others = self._ledger.where(Status.PLANNED) if self.n + len(pending) < n else idle
        return next(iter([entry for entry in idle if not entry.is_elsewhere] or others), None)

    def _evaluate(self, f: Callable[[Any], Any], entry: Entry, row: np.ndarray) -> None:
        """Call f without the lock, and record its value."""
        value = None
        try:
            value = f(self._points.one(row))
            with self._lock:
                layout = self._values or ValueFormat.of(value)
                flat = layout.flatten(value)
                self._values = layout.widened(flat)
                if entry.status != Status.DONE:
                    self._ledger.record(entry, row, flat)
                elif self._noise != 0 or not agree(entry.value, flat):  # another result came while f ran
                    self._ledger.record(self._ledger.add(row, is_own=True), row, flat)
        except Exception as cause:
            error = EvaluationError(f"f failed at {self._points.describe(row)}. {type(cause).__name__}: {cause}")
            error.point, error.value = self._points.one(row), value
            error.add_note("That point is tried again, unless you first call integrator.fail(error.point).")
            raise error from cause
        except BaseException as interrupt:
            interrupt.point = self._points.one(row)  # type: ignore[attr-defined]
            interrupt.add_note(f"f was interrupted at {self._points.describe(row)}.")
            raise
