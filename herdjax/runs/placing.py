"""Where points lie: their coordinates, the entries that they stand for, and whether the support has them."""

from collections.abc import Callable

import jax
import numpy as np

from herdjax.measures.coordinates import Coordinates
from herdjax.runs.ledger import Entry, Ledger, Status, key_of
from herdjax.tables.rounding import originals

_LEAST_ERROR = 0.01  # of the inputs' slack: what arithmetic, such as a change of units, may do to a point
_FARTHEST_OUTSIDE = 4.0  # standard deviations: a run further from the support says little of it, and distorts a model


class Placing:
    """What the measure says of the points in a ledger."""

    def __init__(self, space: Coordinates) -> None:
        self._space = space
        self._mapped: dict[bytes, np.ndarray] = {}

    def coordinates(self, points: np.ndarray) -> np.ndarray:
        """`from_user`, once for each point: it can be slow, and every match needs them all."""
        keys = list(map(key_of, points))
        if new := [index for index, key in enumerate(keys) if key not in self._mapped]:
            with jax.enable_x64(True):
                self._mapped.update(
                    zip([keys[index] for index in new], self._space.from_user(points[new]), strict=True)
                )
        return np.reshape([self._mapped[key] for key in keys], (-1, len(self._space.spread)))

    def _originals(self, told: np.ndarray, exact: np.ndarray) -> list[np.ndarray]:
        with jax.enable_x64(True):
            spread, least_error = self._space.spread, _LEAST_ERROR * self._space.slack
        return originals(told, self.coordinates(told) / spread, exact, self.coordinates(exact) / spread, least_error)

    def entries_for(self, ledger: Ledger, rows: np.ndarray) -> list[list[Entry]]:
        """The entries that each row may stand for: the nearest first, and among equals the pending."""
        entries = sorted(ledger.entries, key=lambda entry: entry.status != Status.PENDING)
        return [[entries[index] for index in found] for found in self._originals(rows, ledger.points(entries))]

    def nearest_inside(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nearest points of the support, and whether each row is further from its own than rounding explains."""
        with jax.enable_x64(True):
            nearest = self._space.to_user(self._space.project(self.coordinates(rows)))
            return nearest, (np.abs(nearest - rows) > self._space.slack).any(1)

    def require_inside(self, row: np.ndarray) -> None:
        (nearest,), is_outside = self.nearest_inside(row[None])
        if is_outside.any():
            raise ValueError(
                f"It is outside the measure's support, which has {self._space.layout.describe(nearest)}. To keep it "
                "as evidence about f, use tell(points, values, allow_outside=True)."
            )

    def placed(self, entries: list[Entry]) -> list[Entry]:
        """Less any from outside the support that no coordinates can stand for, or that lie far from it."""
        if not (own := [entry for entry in entries if entry.is_own]):
            return entries
        space, points = self._space, np.array([entry.point for entry in own])
        coordinates = self.coordinates(points)
        with jax.enable_x64(True):
            is_lost = np.abs(space.to_user(coordinates) - points) > space.slack
            is_lost |= np.abs(space.project(coordinates) - coordinates) > _FARTHEST_OUTSIDE * space.spread
        lost = {entry for entry, flags in zip(own, is_lost, strict=True) if flags.any()}
        return [entry for entry in entries if entry not in lost]

    def new_points(
        self, ledger: Ledger, propose: Callable[[np.ndarray, int, int], np.ndarray], count: int
    ) -> np.ndarray:
        """`count` points from `propose(taken, drawn, count)` that repeat no entry, unless the support has run out.

        It proposes the best first, and may add spares that make up for repeats.
        """
        taken = ledger.points(self.placed(ledger.entries))
        new, repeats, drawn, size = taken[:0], taken[:0], ledger.drawn, count
        # A sequence without repeats meets each entry once at most, so more repeats than that mean a finite support.
        while len(new) < count and len(repeats) <= len(taken) + count:
            known = np.vstack([taken, new])
            proposed = propose(known, drawn, size)
            is_new = np.isin(np.arange(len(proposed)), np.unique(proposed, axis=0, return_index=True)[1])
            for found in self._originals(known, proposed):
                is_new[found] = False
            new, repeats = (
                np.vstack([new, proposed[is_new]]),
                np.vstack([repeats, proposed[~is_new][: max(size - is_new.sum(), 0)]]),
            )
            drawn += size
            size = max(count - len(new), len(repeats))  # growing, so that a long run of repeats takes few turns
        failed = {key_of(entry.point) for entry in ledger.where(Status.FAILED)}
        repeats = repeats[[key_of(point) not in failed for point in repeats]] if len(repeats) else repeats
        points = np.vstack([new, repeats, ledger.points(ledger.where(Status.DONE, Status.PENDING))])
        if not len(points):
            raise ValueError("Every point of the measure has failed, so there is none left to try.")
        return np.resize(points, (count, points.shape[1]))
