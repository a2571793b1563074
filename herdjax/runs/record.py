"""The state of a study: its settings, the points that it has handed out, and their results."""

import copy
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from herdjax.measures.coordinates import Coordinates
from herdjax.runs.formats import ValueFormat, split_values
from herdjax.runs.ledger import Entry, Ledger, Status, key_of
from herdjax.runs.placing import Placing
from herdjax.tables.labels import row_labels

_ROUNDING = 1e-12  # of a value
_SAME_FUNCTION = 1e-6  # of an output's size: two machines round differently, and so stop a solver at other steps


class Record:
    """Whoever reads or changes it holds `lock`. A copy is independent of it."""

    start = np.empty((0, 0))  # rows at which the user asked the design to begin

    def __init__(
        self,
        space: Coordinates,
        seed: int,
        noise: float | Literal["fit"],
        budget: int | None,
        value_kind: type[ValueFormat],
    ) -> None:
        self.space, self.seed, self.noise, self.budget, self.value_kind = space, seed, noise, budget, value_kind
        self.point_format, self.placing, self.ledger = space.layout, Placing(space), Ledger(space.dim)
        self.value_format: ValueFormat | None = None  # until the first value
        self.conflict = ""  # a point at which exact values disagreed, if there is one
        self.files: dict[Path, str] = {}  # those that it was loaded from or wrote, each with the owner that it names
        self.running: set[Entry] = set()  # those that this process is waiting for
        self.lock = threading.Condition()

    @property
    def n(self) -> int:
        return len(self.ledger.results)

    @cached_property
    def fingerprint(self) -> np.ndarray:
        with jax.enable_x64(True):
            return self.space.fingerprint()

    def points_of(self, entries: list[Entry]) -> Any:
        """In the user's containers."""
        return self.point_format.many(self.ledger.points(entries))

    def usable(self, count: int | None = None) -> list[Entry]:
        """Those of the first `count` results to arrive that a model can use."""
        return self.placing.placed(self.ledger.results[:count])

    def planned(self, count: int, plan: Callable[[int], list[Entry]]) -> list[Entry]:
        """The next `count` planned entries. `plan(k)` gives at least k more."""
        if (missing := count - self.ledger.count(Status.PLANNED)) > 0:
            self.ledger.entries += plan(missing)
        return self.ledger.where(Status.PLANNED)[:count]

    def next_entries(self, n: int) -> list[Entry]:
        """What to evaluate for n results. Pending points go first, but those that may be running elsewhere go last."""
        pending = self.ledger.where(Status.PENDING)
        idle, unclaimed = [entry for entry in pending if entry not in self.running], n - self.n - len(pending)
        own, elsewhere = ([entry for entry in idle if entry.is_elsewhere == flag] for flag in (False, True))
        others = self.ledger.where(Status.PLANNED)[:unclaimed] if unclaimed > 0 else elsewhere
        return (own + others)[: max(unclaimed + len(idle), 0)]

    def accept(self, entry: Entry, row: np.ndarray, value: Any) -> None:
        """Record what f returned for an entry, which was at `row` when it was handed out."""
        self.value_format, flat = (self.value_format or self.value_kind.of(value)).read(value)
        if entry.status != Status.DONE:
            self.ledger.record(entry, row, flat)
        elif self.noise != 0 or not _agree(entry.value, flat):  # another result came while f ran
            self.ledger.record(repeat := self.ledger.add(row, is_own=True), row, flat)
            self.compare(entry, repeat)

    def compare(self, first: Entry, second: Entry) -> None:
        """Note a conflict if two results that were got independently at one point cannot be of one function."""
        if self.noise == 0 and np.array_equal(first.point, second.point):
            sizes = np.ma.masked_invalid(np.abs(self.ledger.values(self.ledger.results))).filled(0)
            allowed = _SAME_FUNCTION * sizes.mean(0) + _ROUNDING * sizes.max()  # an output may be nothing but rounding
            if not np.allclose(first.value, second.value, rtol=_SAME_FUNCTION, atol=allowed):
                self.conflict = self.point_format.describe(first.point)

    def require_one_function(self) -> None:
        if self.conflict:
            raise ValueError(
                f"Two runs got different values at {self.conflict}, so this study mixes the results of more than one "
                "function. All are kept in its points and values. Give each function a checkpoint of its own. If f is "
                "random, tell these results to a new study with noise='fit'."
            )

    def tell(self, points: Any, values: Any, check: Callable[[np.ndarray], None], *, allow_outside: bool) -> None:
        """Record all the results or none. `check` raises for a point that the study did not choose and cannot use."""
        ledger, layout = self.ledger, self.value_format
        rows, alone = self.point_format.rows(points)
        matches = self.placing.entries_for(ledger, rows)
        labels = row_labels(points)
        if labels is None and self._are_as_asked(matches):
            labels = range(len(rows))
        values = self.point_format.paired(rows, split_values(values, len(rows), labels, alone=alone))
        known = {key_of(entry.point): entry.value for entry in ledger.results}
        settled: set[Entry | None] = set()
        results = []
        for position, (row, found, given) in enumerate(zip(rows, matches, values, strict=True)):
            entry = next((each for each in found if each.status != Status.DONE and each not in settled), None)
            try:
                layout, value = (layout or self.value_kind.of(given)).read(given)
                if entry is None or not np.array_equal(entry.point, row):
                    if self.noise == 0 and key_of(row) in known:
                        if _agree(known[key_of(row)], value):
                            continue
                        if entry is None:
                            raise ValueError("This point already has another value. If f is random, use noise='fit'.")
                    check(row)
                    if entry is None and not allow_outside:  # one that was asked for may be rounded out of the support
                        self.placing.require_inside(row)
            except (TypeError, ValueError) as error:
                raise type(error)(
                    f"Row {position}, at {self.point_format.describe(row)}: {error} Nothing was recorded. "
                    "Pass runs that failed to fail(points), and tell the rest again."
                ) from None
            known[key_of(row)] = value
            settled.add(entry)
            results.append((entry, row, value))
        self.value_format = layout
        for entry, row, value in results:
            ledger.record(entry or ledger.add(row, is_own=True), row, value)

    def fail(self, points: Any) -> None:
        rows = self.point_format.rows(points)[0]
        failures: set[Entry] = set()
        for row, matches in zip(rows, self.placing.entries_for(self.ledger, rows), strict=True):
            # Only the nearest point counts, or a second call would fail its neighbour. It may occur twice.
            twins = [entry for entry in matches if np.array_equal(entry.point, matches[0].point)]
            if not any(entry.status in (Status.PENDING, Status.FAILED) for entry in twins):
                raise ValueError(f"{self.point_format.describe(row)} is not pending, so it cannot fail.")
            failures.update([each for each in twins if each.status == Status.PENDING and each not in failures][:1])
        for entry in failures:
            entry.status = Status.FAILED
        # On a finite support, a stage can hold a point more than once.
        self.ledger.drop_planned({key_of(entry.point) for entry in failures})

    def _are_as_asked(self, matches: list[list[Entry]]) -> bool:
        """Whether these are points that were handed out one after another, in that order."""
        places = {entry: place for place, entry in enumerate(self.ledger.entries)}
        runs = [{places[entry] - row for entry in found if not entry.is_own} for row, found in enumerate(matches)]
        return bool(runs and set.intersection(*runs))

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            own = {"ledger": copy.deepcopy(self.ledger), "files": dict(self.files), "running": set(), "lock": None}
            return vars(self) | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.Condition())


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=_ROUNDING, atol=0)
