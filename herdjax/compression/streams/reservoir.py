"""One pass over a stream. All that is kept of it is a weighted table, which is thinned whenever it has filled."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from herdjax.compression.features import matched
from herdjax.compression.marks import checked_against, read_labels
from herdjax.compression.options import Options
from herdjax.compression.reading import read
from herdjax.compression.streams.thinning import ROWS_PER_STRATUM, thin
from herdjax.compression.table import Marks, Table
from herdjax.numerics.checks import as_key
from herdjax.numerics.memory import memory_limit
from herdjax.tables import Container, Field, Tabular, container
from herdjax.tables.encoding import MAX_INDICATORS
from herdjax.tables.frames import with_categories
from herdjax.tables.joining import held_bytes, joined
from herdjax.tables.layout import check_total_row
from herdjax.tables.missing import blanks
from herdjax.tables.picking import Columns

BLOCK_FLOATS = 3 * 2**22  # 96 MiB of new rows wait to be thinned; the work on them takes about five times as much
_BLOCKS_IN_LIMIT = 8  # under a lower memory limit, there is room for this many
_ROW_FLOATS = 12  # besides its columns: a row's mass, position, place, rate and so on
# Rows of the sample for each row of the summary. Even before it is calibrated, its error is then a sixteenth of that of
# n random rows. A summary of a few columns does better than that, so a sample is never very small.
USUAL_SAMPLE, SMALLEST_SAMPLE = 256, 2**15
LEAST_SAMPLE = 2 * ROWS_PER_STRATUM  # in a wide table. Labels and the rows of `keep` are each a stratum, up to 2n.
USUAL_BLOCK, LEAST_BLOCK = 8, 3  # new rows for each row of the sample, which is worked on again with every block
RARER = 4  # labels and copies are told apart as for a summary of this many times n, since their shares may yet grow
_PROBED = 1024  # rows of each parcel, whose labels show how wide it will be as numbers
_ROW_NUMBER = re.compile(r"""'[^']*'|"[^"]*"|\b([Rr]ow) (\d+)""")


class Reservoir:
    """The sample so far, followed by the parcels that have come since."""

    def __init__(self, n: int, options: Options, kept: np.ndarray | None) -> None:
        self.n, self.options, self.kept = n, options, kept
        self.rng = np.random.default_rng(as_key(options.key))
        self.parts: list[Any] = []
        self.positions, self.masses = np.zeros(0, np.int64), np.zeros(0)  # of the sample
        self.seen = self.waiting = 0
        self.width = 1.0  # the most numbers that a waiting row takes, as it is held or as it is encoded

    def add(self, parcel: Any) -> None:
        source = container(parcel)
        rows, width = math.prod(source.row_shape), self._width_of(source)
        step = self._block_rows(width)  # less than a parcel where labels make the rows far wider than they look
        for start in range(0, rows, step):
            count = min(step, rows - start)
            if self.waiting and self.waiting + count > self._block_rows(max(self.width, width)):
                self.thin()
            self.parts.append(parcel if count == rows else source.take(np.arange(start, start + count)))
            self.seen, self.waiting, self.width = self.seen + count, self.waiting + count, max(self.width, width)

    def contents(self) -> tuple[Any, Options, np.ndarray]:
        """At the stream's end: the rows, the options under which they stand for it, and their positions."""
        if self.waiting == self.seen:
            return joined(self.parts), self.options, np.arange(self.seen)
        self.thin(last=True)
        if not self.parts:
            raise ValueError("weights are all zero, so make at least one positive.")
        return self.parts[0], self._options(self.positions, self.masses), self.positions

    def thin(self, last: bool = False) -> None:
        data, self.parts = joined(self.parts), []
        columns, positions = Columns(data, chains=False), np.r_[self.positions, self.seen - self.waiting : self.seen]
        given = columns.numbers(self.options.weights, "weights")
        own = np.ones(len(positions)) if given is None else given
        masses = np.r_[self.masses, own[len(self.masses) :]]
        if not (counted := (masses != 0) | self._is_kept(positions)).all():
            data = columns.source.take(np.flatnonzero(counted))
            positions, masses, own = positions[counted], masses[counted], own[counted]
        self.waiting = 0
        if not masses.any():  # any rows left are those of `keep`, which are refused once another row has weight
            self.parts, self.positions, self.masses = [data] if len(masses) else [], positions, masses
            return
        with _numbered(positions):
            table = checked_against(self._table(data, self._options(positions, masses), last), self.n, tilted=False)
            if last:
                _check_last_row(data, self.options, masses / own, np.flatnonzero(table.weights))
        indices, self.masses = self._sample(table)
        self.parts, self.positions, self.width = [container(data).take(indices)], positions[indices], table.shape[1]

    def _sample(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        room = self._room(max(self.width, table.shape[1]))
        usual = min(max(USUAL_SAMPLE * self.n, SMALLEST_SAMPLE), room // USUAL_BLOCK)
        size, rows = max(usual, LEAST_SAMPLE * self.n), table.shape[0]
        strata, kept, focus = table.marks or Marks(None, None, None)
        strata, focus = np.zeros(rows, int) if strata is None else strata, np.ones(rows) if focus is None else focus
        if kept is not None:  # as a stratum of its own, a row is sure to stay, and with its own weight
            strata = np.where(kept, strata.max() + np.cumsum(kept), strata)
        counted = slice(None) if table.weights.all() else table.weights > 0
        values, masses = table.blocks[0][counted], table.weights[counted]
        indices, masses = thin(values, masses, strata[counted], focus[counted], size, RARER * self.n, self.rng)
        return np.arange(rows)[counted][indices], masses

    def _table(self, data: Any, options: Options, last: bool) -> Table:
        """What would be refused in a whole table may yet be put right by later rows."""
        try:
            return read(data, RARER * self.n, options).table
        except ValueError:
            columns, source, _ = matched(data, options)
            if not source.allows_missing or not all(blanks(field.values).all() for field in source.fields()):
                if last or not isinstance(source, Tabular):
                    raise
                # A few labels, such as "1", "2" and "X", look like numbers only until the others come.
                return self._table(with_categories(data, MAX_INDICATORS), options, last=True)
        # Every value so far is missing, so the rows are all copies. Later rows will show whether they count.
        labels = read_labels(columns, options.strata)
        marks = Marks(labels and labels.codes, options.keep, None)
        return Table([np.zeros((len(options.masses), 1))], np.ones(1), options.masses, None, marks)

    def _options(self, positions: np.ndarray, masses: np.ndarray) -> Options:
        return self.options._replace(masses=masses, keep=None if self.kept is None else self._is_kept(positions))

    def _is_kept(self, positions: np.ndarray) -> np.ndarray:
        return np.isin(positions, [] if self.kept is None else self.kept)

    def _room(self, width: float) -> int:
        return int(min(BLOCK_FLOATS, memory_limit() / 8 / _BLOCKS_IN_LIMIT) / (width + _ROW_FLOATS))

    def _block_rows(self, width: float) -> int:
        return max(self._room(width), LEAST_BLOCK * LEAST_SAMPLE * self.n)

    def _width_of(self, source: Container) -> float:
        rows = math.prod(source.row_shape)
        fields = matched(source.take(np.arange(0, rows, -(-rows // _PROBED))), self.options)[1].fields()
        return max(held_bytes(source) / 8 / rows, sum(map(_encoded_width, fields)))


def _encoded_width(field: Field) -> int:
    if field.values.dtype.kind not in "OUST" and not field.categorical:
        return len(field.names) + int(blanks(field.values).any(axis=0).sum())
    counts = (Counter(map(str, cells)).values() for cells in field.values.T)
    return sum(1 + min(sum(count > 1 for count in each), MAX_INDICATORS) for each in counts)


def _check_last_row(data: Any, options: Options, counts: np.ndarray, rows: np.ndarray) -> None:
    """The sample keeps each column's sum, so a last row that totals the stream can still be told."""
    if (source := matched(data, options)[1]).allows_missing:
        fields = [
            field._replace(values=field.values * counts[:, None]) if field.values.dtype.kind in "fiu" else field
            for field in source.fields()
        ]
        check_total_row(fields, rows)


@contextlib.contextmanager
def _numbered(positions: np.ndarray) -> Iterator[None]:
    """Errors name a row by its place among those that are held. This gives its position in the stream instead."""
    try:
        yield
    except ValueError as error:
        error.args = (_ROW_NUMBER.sub(lambda at: f"{at[1]} {positions[int(at[2])]}" if at[1] else at[0], str(error)),)
        raise
