"""The record of every point that has been planned, handed out or evaluated."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_ROUNDING = 1e-2  # a point this near to an entry, in standard deviations, is that entry's point rounded


class Status(enum.IntEnum):
    PLANNED = 0
    PENDING = 1
    DONE = 2
    FAILED = 3


class Entry(NamedTuple):
    point: np.ndarray  # in the user's units
    coordinates: np.ndarray  # in the model's
    status: Status
    is_own: bool = False  # given by the user, not designed
    value: np.ndarray | None = None
    arrival: int = -1  # how many results came before this one


class Ledger:
    """Entries stay in the order they were planned in, so the order in which results arrive changes nothing."""

    def __init__(self, dim: int, entries: Iterable[Entry] = ()) -> None:
        self.dim, self.entries = dim, list(entries)

    def where(self, *statuses: Status) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.status in statuses]

    def count(self, *statuses: Status) -> int:
        return len(self.where(*statuses))

    def points(self, indices: Iterable[int]) -> np.ndarray:
        return np.reshape([self.entries[index].point for index in indices], (-1, self.dim))

    def coordinates(self, indices: Iterable[int]) -> np.ndarray:
        return np.reshape([self.entries[index].coordinates for index in indices], (-1, self.dim))

    def values(self, indices: Iterable[int]) -> np.ndarray:
        return np.array([self.entries[index].value for index in indices])

    def by_arrival(self) -> list[int]:
        return sorted(self.where(Status.DONE), key=lambda index: self.entries[index].arrival)

    def mark(self, indices: Iterable[int], status: Status) -> None:
        for index in indices:
            self.entries[index] = self.entries[index]._replace(status=status)

    def record(self, index: int, value: np.ndarray) -> None:
        arrival = self.count(Status.DONE)
        self.entries[index] = self.entries[index]._replace(status=Status.DONE, value=value, arrival=arrival)

    def drop_planned(self) -> None:
        self.entries = [entry for entry in self.entries if entry.status != Status.PLANNED]

    def equal_to(self, point: np.ndarray, *statuses: Status) -> int | None:
        indices = self.where(*statuses)
        hits = np.flatnonzero((self.points(indices) == point).all(1))
        return indices[hits[0]] if len(hits) else None

    def near(self, point: np.ndarray, *statuses: Status) -> int | None:
        """The entry for a point that may have been rounded on its way through a file."""
        indices = self.where(*statuses)
        if not indices:
            return None
        reach = _ROUNDING * self.points(range(len(self.entries))).std(0) + 1e-7 * np.abs(point) + 1e-300
        distances = (np.abs(self.points(indices) - point) / reach).max(1)
        return indices[distances.argmin()] if distances.min() <= 1 else None
