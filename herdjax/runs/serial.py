"""Calling the function in the caller's thread, at one point or one stage at a time. Threads may do so side by side."""

from collections.abc import Callable
from typing import Any

import numpy as np

from herdjax.runs.calls import EvaluationError, Job, Request, first_of
from herdjax.runs.formats import split_values
from herdjax.runs.ledger import Entry, Status


def run_in_turn(request: Request, job: Job, show: Callable[[], Any], *, vectorized: bool) -> None:
    """Until there are n results, `job.should_stop()` holds at the end of a stage, or a call fails."""
    record = request.record
    entries: list[Entry] = []

    def let_go() -> None:
        record.running.difference_update(entries)
        record.lock.notify_all()

    try:
        while True:
            with record.lock:
                let_go()
                if not (entries := _claim(request, job, request.n if vectorized else 1)):
                    return
                record.running.update(entries)
                rows = record.ledger.points(entries)
            if errors := _evaluate(request, entries, rows, vectorized=vectorized):
                raise first_of(errors)
            show()
    except BaseException:
        # The rest of a batch may be good, or Ctrl-C may have come between a result and its file.
        with record.lock:
            let_go()
            with request.checkpoint.synced():
                raise


def _claim(request: Request, job: Job, most: int) -> list[Entry]:
    record = request.record
    while True:
        # One write holds the last result, and shows other processes the next point.
        with request.checkpoint.synced():
            if record.n >= request.n:
                return []
            request.require_fit_to_go_on()
            if entries := record.next_entries(request.n)[:most]:
                for entry in entries:
                    entry.status = Status.PENDING
                return entries
        if any(entry.status == Status.PENDING for entry in record.running):
            record.lock.wait()  # the next stage is planned from all of this one
        elif record.n and job.should_stop():
            return []
        else:
            with request.checkpoint.synced():
                record.planned(1, job.plan)


def _evaluate(request: Request, entries: list[Entry], rows: np.ndarray, *, vectorized: bool) -> list[EvaluationError]:
    """Call f without the lock, and record its values. Returns the failures."""
    record, where, returned = request.record, rows if vectorized else rows[0], None
    try:
        returned = request.f(record.point_format.many(where))
        values = split_values(returned, len(rows), range(len(rows))) if vectorized else [returned]
        values = record.point_format.paired(rows, values)
    except Exception as cause:
        return [request.failure(where, cause, returned)]
    except BaseException as interrupt:
        interrupt.point = record.point_format.many(where)  # type: ignore[attr-defined]
        interrupt.add_note(f"f was interrupted at {request.place(where)}.")
        raise
    with record.lock:
        return [error for each in zip(entries, rows, values, strict=True) if (error := request.accept(*each))]
