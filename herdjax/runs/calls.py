"""Claiming points and recording what the function returns, from one thread or several, so that nothing is lost."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from herdjax.runs import storage
from herdjax.runs.checkpoint import SavedRecord
from herdjax.runs.formats import split_values
from herdjax.runs.ledger import Entry, Status
from herdjax.runs.record import agree
from herdjax.runs.storage import FilePath


class EvaluationError(RuntimeError):
    """The function raised, or returned something that cannot be used, at `point`."""

    integrator: Any  # holds all the results so far
    point: Any  # all of a batch, if a vectorized function failed as a whole
    value: Any = None  # what the function returned, if it did
    others: Sequence["EvaluationError"] = ()  # further runs that failed in the same batch, or on other workers


def first_of(errors: Sequence[BaseException]) -> BaseException:
    """The one to raise, carrying the other failed runs."""
    first, others = errors[0], [error for error in errors[1:] if isinstance(error, EvaluationError)]
    if others:
        first.others = others  # type: ignore[attr-defined]
        first.add_note(f"{len(others)} more runs failed. Their errors are in this one's `others`.")
    return first


class Caller(SavedRecord):
    """A record that can call the function itself. `_start`, `_step` and `_evaluate` take `_lock`."""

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

    def _step(
        self, f: Callable[[Any], Any], n: int, path: Path | None, should_stop: Callable[[], bool], *, vectorized: bool
    ) -> bool:
        """Save, and call f once. False if there are n results, or if `should_stop()` at the end of a stage."""
        ticket = object()
        try:
            with self._lock:
                entries = self._claim(n, path, should_stop, n if vectorized else 1)
                if not entries:
                    return False
                self._running[ticket], rows = entries, self._ledger.points(entries)
            if errors := self._evaluate(f, entries, rows, vectorized=vectorized):
                with self._lock, self._synced(path):  # the rest of a batch may be good
                    raise first_of(errors)
            return True
        finally:
            with self._lock:
                self._running.pop(ticket, None)
                self._lock.notify_all()

    def _claim(self, n: int, path: Path | None, should_stop: Callable[[], bool], most: int) -> list[Entry]:
        while True:
            with self._synced(path):  # one write holds the last result, and shows other processes the next point
                if self.n >= n:
                    return []
                self._require_room(n)  # the size of a value is known only after the first
                if entries := self._next_entries(n)[:most]:
                    for entry in entries:
                        entry.status = Status.PENDING
                    return entries
            if self._running:  # the next stage is planned from all of this one
                self._lock.wait()
            elif self.n and should_stop():
                return []
            else:
                with self._synced(path):
                    self._planned(1)

    def _next_entries(self, n: int) -> list[Entry]:
        """Pending points go first, but those of another process, which may have died, go last."""
        pending, running = self._ledger.where(Status.PENDING), set(itertools.chain(*self._running.values()))
        idle, unclaimed = [entry for entry in pending if entry not in running], n - self.n - len(pending)
        own, elsewhere = ([entry for entry in idle if entry.is_elsewhere == flag] for flag in (False, True))
        others = self._ledger.where(Status.PLANNED)[:unclaimed] if unclaimed > 0 else elsewhere
        return (own + others)[: max(unclaimed + len(idle), 0)]

    def _evaluate(
        self, f: Callable[[Any], Any], entries: list[Entry], rows: np.ndarray, *, vectorized: bool
    ) -> list[EvaluationError]:
        """Call f without the lock, and record its values. Returns the failures."""
        where, returned = rows if vectorized else rows[0], None
        try:
            returned = f(self._points.many(where))
            values = split_values(returned, len(rows), alone=False) if vectorized else [returned]
        except Exception as cause:
            return [self._failure(where, cause, returned)]
        except BaseException as interrupt:
            interrupt.point = self._points.many(where)  # type: ignore[attr-defined]
            interrupt.add_note(f"f was interrupted at {self._place(where)}.")
            raise
        with self._lock:
            return [error for each in zip(entries, rows, values, strict=True) if (error := self._accept(*each))]

    def _accept(self, entry: Entry, row: np.ndarray, value: Any) -> EvaluationError | None:
        """Record what f returned at `row`, or say why it cannot be used."""
        try:
            layout = self._values or self._value_format.of(value)
            flat = layout.flatten(value)
        except Exception as cause:
            return self._failure(row, cause, value)
        self._values = layout.widened(flat)
        if entry.status != Status.DONE:
            self._ledger.record(entry, row, flat)
        elif self._noise != 0 or not agree(entry.value, flat):  # another result came while f ran
            self._ledger.record(self._ledger.add(row, is_own=True), row, flat)
        return None

    def _failure(self, where: np.ndarray, cause: BaseException, value: Any = None) -> EvaluationError:
        error = EvaluationError(f"f failed at {self._place(where)}. {type(cause).__name__}: {cause}")
        error.point, error.value, error.__cause__ = self._points.many(where), value, cause
        error.add_note("That point is tried again, unless you first call integrator.fail(error.point).")
        return error

    def _place(self, where: np.ndarray) -> str:
        return self._points.describe(where) if where.ndim == 1 else f"a batch of {len(where)} points"
