"""Where a summary's rows are in data that may have been reordered since."""

import math
from typing import Any

import numpy as np

from herdjax.compression.options import Names
from herdjax.numerics.checks import is_traced
from herdjax.numerics.unstable import eager_float64
from herdjax.tables.field import columns_of
from herdjax.tables.labels import are_positions, row_labels
from herdjax.tables.missing import blanks
from herdjax.tables.picking import Columns, unread
from herdjax.tables.records import flat_record, is_records


def positions_in(columns: Columns, summary: Any) -> Any:
    """By the rows' labels, or else their old positions; None if the data does not have them there.

    Positions, and labels that may only be positions, are trusted if the data has the same values at them. Traced
    values cannot be compared, so those go by position.
    """
    source = columns.source
    is_as_long = math.prod(source.row_shape) == math.prod(summary.row_shape)
    if is_traced((summary.indices, summary.data, getattr(source, "leaves", None))):
        return summary.indices if is_as_long else None
    indices, own, given = np.asarray(summary.indices), row_labels(summary.data), columns.index
    by_label = None
    if own is not None and given is not None and given.is_unique and own.nlevels == given.nlevels:
        by_label = found if (found := given.get_indexer(own)).min() >= 0 else None
    for positions in by_label, indices if is_as_long else None:
        if positions is not None and same_rows(summary.data, source, positions, summary.names):
            return positions
    # Chains and draws are numbered, so they too may only be positions.
    if by_label is None or len(source.row_shape) == 2 or are_positions(given) or list(own) == indices.tolist():
        return None
    return by_label


def same_rows(rows: Any, source: Any, positions: np.ndarray, names: Names) -> bool:
    """Whether the source has `rows` at these positions, judged by the columns that both have.

    If no names are shared, as between an array and a table, the columns are paired in order.
    """
    with eager_float64():
        ours, theirs = _cells(rows, names), _cells(source.take(positions), names)
    if shared := ours.keys() & theirs.keys():
        return all(_same_cells(ours[name], theirs[name]) for name in shared)
    return len(ours) == len(theirs) > 0 and all(map(_same_cells, ours.values(), theirs.values()))


def _cells(rows: Any, names: Names) -> dict[str, np.ndarray]:
    """The features, if they were named. Otherwise every column but the weights and focus, which may be revised."""
    if is_records(rows) and not isinstance(rows, np.ndarray):  # as objects, since their cells may be ragged
        flat = list(map(flat_record, rows))
        rows = {key: np.fromiter((row.get(key) for row in flat), object) for key in set().union(*flat)}
    columns = unread(rows, names.features, chains=False)
    revised = columns.under(names.weights, names.focus)
    wanted = columns.under(*names.features or ()) or [name for name in columns.names() if name not in revised]
    return columns_of(columns.only(wanted, "features").fields())


def _same_cells(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if object in (ours.dtype, theirs.dtype):
        same = [str(a) == str(b) or (a == b) is True for a, b in zip(ours.tolist(), theirs.tolist(), strict=True)]
    elif ours.dtype.kind == theirs.dtype.kind == "f":  # JAX may have rounded one of them to float32
        narrow = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
        same = ours.astype(narrow) == theirs.astype(narrow)
    else:
        same = ours == theirs
    return bool((same | (blanks(ours) & blanks(theirs))).all())
