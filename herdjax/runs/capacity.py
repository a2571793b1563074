"""How many runs an executor does at once, which its interface does not say."""

import contextlib
import math
import time
import uuid
from collections.abc import Collection
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any

POLL = 0.05  # seconds: nothing signals that a future has started
_TIME_TO_START = 0.15  # seconds: Dask may put a task ahead of those sent in the 0.1 s before it
_USUAL_WORKERS = 8  # until the executor shows how many it has
_SPARE_SHARE = 4  # for so many workers, one more run waits in the executor's queue, so that none waits for us


class Capacity:
    """The most futures seen running together. Some executors' never say so, and those get an empty task now and then:
    if it comes back while no run ends, it found a free worker, and so did each run that was sent well before it.
    """

    def __init__(self, executor: Executor, workers: int | None) -> None:
        self._executor, self._given = executor, workers
        self._most_running, self._most_sent, self._most_found = 0, 0, _USUAL_WORKERS
        self._first_sent = math.inf
        self._sent: dict[Future[Any], float] = {}  # the time, for each run under way
        self._probe: Future[Any] | None = None
        self._beside_probe: list[Future[Any]] = []
        self._ahead_of_probe = 0

    @property
    def workers(self) -> int:
        """0 until the executor has had the time to show them."""
        if self._given is None and time.monotonic() < self._first_sent + 2 * POLL:
            return 0
        # A full pool of processes calls the futures in its queue running too, and has one there for each worker.
        is_doubled = isinstance(self._executor, ProcessPoolExecutor) and 1 < self._most_running < self._most_sent
        return self._given or (self._most_running // 2 if is_doubled else self._slots)

    @property
    def wanted(self) -> int:
        """How many runs to have under way."""
        return self._slots + math.ceil(self._slots / _SPARE_SHARE)

    def observe(self, futures: Collection[Future[Any]]) -> None:
        """Look at the runs that have been sent and not yet recorded."""
        now = time.monotonic()
        self._sent = {future: self._sent.get(future, now) for future in futures if not future.done()}
        self._first_sent = min(self._first_sent, now if futures else math.inf)
        self._most_running = max(self._most_running, sum(future.running() for future in futures))
        self._most_sent = max(self._most_sent, len(futures))
        if self._probe is not None and self._probe.done():
            if not any(future.done() for future in self._beside_probe):
                self._most_found = max(self._most_found, self._ahead_of_probe + 1)
            self._probe = None

    def probe(self) -> None:
        """Send the empty task, if it could show more workers than are known."""
        ahead = sum(time.monotonic() > sent + _TIME_TO_START for sent in self._sent.values())
        if not (self._given or self._most_running or self._probe) and ahead >= self._most_found:
            self._beside_probe, self._ahead_of_probe = list(self._sent), ahead
            with contextlib.suppress(Exception):  # if it matters, the next run meets the same error
                self._probe = self._executor.submit(str, uuid.uuid4().hex)

    def close(self) -> None:
        if self._probe is not None:
            self._probe.cancel()

    @property
    def _slots(self) -> int:
        return self._given or self._most_running or self._most_found
