"""Which cells and rows of a table hold nothing."""

from typing import Any

import numpy as np

from herdjax.tables.field import Field


def is_blank(cell: Any) -> bool:
    """None, NaN, NaT, pandas' NA, or text that is only spaces."""
    if cell is None or isinstance(cell, str):
        return not cell or cell.isspace()
    differs = cell != cell
    return bool(differs) if isinstance(differs, bool | np.bool_) else type(cell).__name__ == "NAType"


def blanks(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "OUT":
        return np.fromiter(map(is_blank, values.flat), bool, values.size).reshape(values.shape)
    return values != values


def empty_rows(fields: list[Field]) -> np.ndarray:
    """The positions of rows with no value at all. In a lone column those are missing values, so there are none."""
    rows = np.arange(len(fields[0].values))
    # Numbers are quick to test, and leave few rows to look at in the text.
    for field in sorted(fields, key=lambda field: field.values.dtype.kind in "OUT"):
        rows = rows[blanks(field.values[rows]).all(axis=1)]
    if len(rows) and sum((~blanks(field.values)).any(axis=0).sum() for field in fields) < 2:
        return rows[:0]
    return rows
