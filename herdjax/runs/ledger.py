"""The record of every point that has been planned, handed out or evaluated."""

import collections
import dataclasses
import enum
from collections.abc import Iterable

import numpy as np


class Status(enum.IntEnum):
    PLANNED = 0
    PENDING = 1
    DONE = 2
    FAILED = 3


# An entry only ever moves forwards in this order: a failed run may still report.
_PROGRESS = {Status.PLANNED: 0, Status.PENDING: 1, Status.FAILED: 2, Status.DONE: 3}
_OPEN = Status.PLANNED, Status.PENDING, Status.FAILED


def key_of(row: np.ndarray) -> bytes:
    return (row + 0.0).tobytes()  # the sum turns -0 into 0


@dataclasses.dataclass(eq=False)
class Entry:
    point: np.ndarray  # in the user's units
    status: Status = Status.PLANNED
    is_own: bool = False  # given by the user, not designed
    value: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    is_elsewhere: bool = False  # handed out by another process or an earlier run, which may yet report
    note: np.ndarray | tuple[()] = ()  # how the design chose it. A plain default also serves pickles that have none.


class Ledger:
    """Entries stay in the order they were planned in, so the order in which results arrive changes nothing."""

    def __init__(self, dim: int) -> None:
        self.dim = dim
        self.entries: list[Entry] = []
        self.results: list[Entry] = []  # in order of arrival
        self._retired: set[bytes] = set()  # points dropped or rounded, which an older record must not bring back

    @property
    def drawn(self) -> int:
        """How many of the points came from the design."""
        return sum(not entry.is_own for entry in self.entries)

    def where(self, *statuses: Status) -> list[Entry]:
        return [entry for entry in self.entries if entry.status in statuses]

    def count(self, *statuses: Status) -> int:
        return len(self.where(*statuses))

    def points(self, entries: Iterable[Entry]) -> np.ndarray:
        return np.reshape([entry.point for entry in entries], (-1, self.dim))

    def values(self, entries: Iterable[Entry]) -> np.ndarray:
        return np.array([entry.value for entry in entries])

    def add(self, point: np.ndarray, is_own: bool = False) -> Entry:
        self.entries.append(entry := Entry(point, is_own=is_own))
        return entry

    def add_like(self, other: Entry) -> Entry:
        """An entry at the same point, chosen in the same way, that has not been handed out."""
        self.entries.append(entry := Entry(other.point, is_own=other.is_own, note=other.note))
        return entry

    def record(self, entry: Entry, point: np.ndarray, value: np.ndarray) -> None:
        """Settle an entry with the value at `point`, which may be its own point rounded."""
        if not np.array_equal(point, entry.point):
            self._retired.add(key_of(entry.point))
        entry.point, entry.value, entry.status = point, value, Status.DONE
        self.results.append(entry)

    def drop_planned(self, keys: set[bytes] | None = None) -> None:
        """All of them, or those at the points with these keys."""
        dropped = {entry for entry in self.where(Status.PLANNED) if keys is None or key_of(entry.point) in keys}
        self._retired.update(key_of(entry.point) for entry in dropped)
        self.entries = [entry for entry in self.entries if entry not in dropped]

    def merge(self, other: "Ledger") -> list[tuple[Entry, Entry]]:
        """Take in what another process has planned, handed out, given up on or evaluated.

        Returns the pairs of results that each got at one point without the other knowing.
        """
        repeats = []
        # A point can occur many times. Its entries are paired off, those that have come furthest first.
        unpaired = collections.defaultdict(list)
        for entry in sorted(self.where(*_OPEN) + self.results_not_in(other), key=_progress, reverse=True):
            unpaired[key_of(entry.point)].append(entry)
        for theirs in other.results_not_in(self):
            twins = unpaired[key_of(theirs.point)]
            repeats += [(twin, theirs) for twin in twins if twin.status == Status.DONE]
            ours = next((entry for entry in twins if entry.status != Status.DONE), None)
            if ours is not None:
                twins.remove(ours)
            self.record(ours or self.add_like(theirs), theirs.point, theirs.value.copy())
        for theirs in sorted(other.where(*_OPEN), key=_progress, reverse=True):
            twins = unpaired[key := key_of(theirs.point)]
            if twins or key not in self._retired:
                ours = twins.pop(0) if twins else self.add_like(theirs)
                if _progress(theirs) > _progress(ours):
                    ours.status, ours.is_elsewhere = theirs.status, True
        return repeats

    def results_not_in(self, other: "Ledger") -> list[Entry]:
        copies = collections.Counter(map(_result_key, other.results))
        missing = []
        for entry in self.results:
            copies[key := _result_key(entry)] -= 1
            if copies[key] < 0:
                missing.append(entry)
        return missing


def _progress(entry: Entry) -> int:
    return _PROGRESS[entry.status]


def _result_key(entry: Entry) -> tuple[bytes, int]:
    # A value can be too large to keep a second copy of. A file makes every value complex if one is.
    return key_of(entry.point), hash(key_of(entry.value if entry.value.imag.any() else entry.value.real))
