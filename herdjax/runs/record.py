"""Points handed out and their results, shared between threads."""

import abc
import copy
import threading
from typing import Any, Literal

import numpy as np

from herdjax.numerics.checks import Key, as_count, as_key
from herdjax.runs.formats import ValueFormat, split_values
from herdjax.runs.ledger import Entry, Ledger, Status, key_of
from herdjax.runs.placing import Inputs, Placing


class Record(Placing, abc.ABC):
    """Points handed out and their results. A subclass chooses the points, and makes something of the values.

    Public methods take `_lock`. The others expect it to be held.
    """

    _value_format = ValueFormat  # a subclass of it can take other values

    def __init__(
        self, measure: Any, space: Inputs, key: Key, noise: float | Literal["fit"], budget: int | None
    ) -> None:
        high, low = np.asarray(as_key(key)).tolist()
        self._seed, self._noise, self._space = high << 32 | low, noise, space
        self._measure = copy.copy(measure) if isinstance(measure, dict | list) else measure
        self._points = space.layout
        self._values: ValueFormat | None = None
        self._ledger = Ledger(space.dim)
        self._budget = None if budget is None else as_count(budget, "budget")
        self._require_room(self._budget or 1)
        self._reset_transients()

    @abc.abstractmethod
    def _plan(self, count: int) -> np.ndarray:
        """At least `count` more points."""

    @abc.abstractmethod
    def _require_room(self, n: int) -> None:
        """Raise if n results would pass the memory limit."""

    @property
    def n(self) -> int:
        """The number of results."""
        with self._lock:
            return len(self._ledger.results)

    @property
    def points(self) -> Any:
        """The points that have results, in the order those arrived."""
        with self._lock:
            return self._points.many(self._ledger.points(self._ledger.results))

    @property
    def values(self) -> Any:
        """The results, with a row for each of `points`."""
        with self._lock:
            rows = self._ledger.values(self._ledger.results)
            return rows if self._values is None else self._values.unflatten(rows.astype(self._values.dtype))

    @property
    def pending(self) -> Any:
        """The points that were asked for and have neither a result nor a failure yet."""
        with self._lock:
            return self._points.many(self._ledger.points(self._ledger.where(Status.PENDING)))

    @property
    def failed(self) -> Any:
        with self._lock:
            return self._points.many(self._ledger.points(self._ledger.where(Status.FAILED)))

    def ask(self, q: int = 1) -> Any:
        """q new points: an array of shape (q, d), or a dict of arrays of shape (q,). They become `pending`."""
        q = as_count(q, "q")
        with self._lock:
            self._require_room(max(self._budget or 0, self._ledger.count(Status.PENDING, Status.DONE) + q))
            entries = self._planned(q)
            for entry in entries:
                entry.status = Status.PENDING
            return self._points.many(self._ledger.points(entries))

    def tell(self, points: Any, values: Any, *, allow_outside: bool = False) -> None:
        """Record results, in any order, for points that were asked for or are the user's own.

        `values` is a list with one value per point, or a pytree of arrays with one row per point. One point may come
        on its own, with its value. If anything is wrong, nothing is recorded. With `allow_outside`, points outside
        the support are kept, as evidence about the function.
        """
        rows, alone = self._points.rows(points)
        values = split_values(values, len(rows), alone)
        with self._lock:
            ledger, layout = self._ledger, self._values
            known = {key_of(entry.point): entry.value for entry in ledger.results}
            settled: set[Entry | None] = set()
            results = []
            for position, (row, matches) in enumerate(zip(rows, self._entries_for(rows), strict=True)):
                entry = next((each for each in matches if each.status != Status.DONE and each not in settled), None)
                try:
                    layout = layout or self._value_format.of(values[position])
                    value = layout.flatten(values[position])
                    layout = layout.widened(value)
                    if entry is None or not np.array_equal(entry.point, row):
                        if self._noise == 0 and key_of(row) in known:
                            if agree(known[key_of(row)], value):
                                continue
                            if entry is None:
                                raise ValueError(
                                    "This point already has another value. If f is random, use noise='fit'."
                                )
                        self._require_usable(row, must_be_inside=entry is None and not allow_outside)
                except (TypeError, ValueError) as error:
                    raise type(error)(
                        f"Row {position}, at {self._points.describe(row)}: {error} Nothing was recorded. "
                        "Pass runs that failed to fail(points), and tell the rest again."
                    ) from None
                known[key_of(row)] = value
                settled.add(entry)
                results.append((entry, row, value))
            self._values = layout
            for entry, row, value in results:
                ledger.record(entry or ledger.add(row, is_own=True), row, value)

    def fail(self, points: Any) -> None:
        """Give up on pending points. They do not count as results, and the design does not return to them."""
        rows = self._points.rows(points)[0]
        with self._lock:
            failures: set[Entry] = set()
            for row, matches in zip(rows, self._entries_for(rows), strict=True):
                # Only the nearest point counts, or a second call would fail its neighbour. It may occur twice.
                twins = [entry for entry in matches if np.array_equal(entry.point, matches[0].point)]
                if not any(entry.status in (Status.PENDING, Status.FAILED) for entry in twins):
                    raise ValueError(f"{self._points.describe(row)} is not pending, so it cannot fail.")
                failures.update([each for each in twins if each.status == Status.PENDING and each not in failures][:1])
            for entry in failures:
                entry.status = Status.FAILED
            # On a finite support, a stage can hold a point more than once.
            self._ledger.drop_planned({key_of(entry.point) for entry in failures})

    def __repr__(self) -> str:
        with self._lock:
            pending, failed = self._ledger.count(Status.PENDING), self._ledger.count(Status.FAILED)
            return f"{type(self).__name__}(dim={self._space.dim}, n={self.n}, pending={pending}, failed={failed})"

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:  # the ledger is copied here, so that even a shallow copy is independent
            state = vars(self) | {"_ledger": copy.deepcopy(self._ledger)}
        return {name: value for name, value in state.items() if name not in ("_lock", "_running", "_mapped")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_transients()

    def _reset_transients(self) -> None:
        self._lock = threading.Condition()
        self._running: dict[object, list[Entry]] = {}  # by whoever is evaluating them
        self._mapped = {}

    def _planned(self, count: int) -> list[Entry]:
        missing = count - self._ledger.count(Status.PLANNED)
        if missing > 0:
            self._ledger.entries += map(Entry, self._plan(missing))
        return self._ledger.where(Status.PLANNED)[:count]

    def _first_results(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The points and values of the first `count` results to arrive that a model can use, in the order planned."""
        first = set(self._ledger.results[:count])
        if not (entries := self._placed([entry for entry in self._ledger.entries if entry in first])):
            raise ValueError("There are no results yet in or near the support: ask for points, and tell their values.")
        assert self._values is not None
        return self._ledger.points(entries), self._ledger.values(entries).astype(self._values.dtype)


def agree(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=1e-12, atol=0)
