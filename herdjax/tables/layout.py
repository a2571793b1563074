"""Rows of a spreadsheet that are not data: titles, further headers, notes and totals."""

import re
from numbers import Real
from typing import Any

import numpy as np

from herdjax.tables.field import Field, columns_of
from herdjax.tables.missing import blanks
from herdjax.tables.text import is_value

_UNNAMED = re.compile(r"Unnamed: \d+|_duplicated_\d+|")  # what pandas and Polars call a column with a blank header
_TOTAL = re.compile(r"\s*((grand|sub|overall)[- ]?)?(totals?|sum)\b.{0,20}|all", re.IGNORECASE)
_FEWEST_TERMS = 5  # fewer small counts than this often add up to the next one by chance
_ROUNDING = 1e-4  # a sheet shows its cells rounded, but adds them up in full
_COARSE_ROUNDING = 0.05  # cells of one or two digits: near enough for a row that is called a total


def check_text_rows(fields: list[Field]) -> None:
    """Explain why columns of numbers were read as text, if it is that some row has words in place of them all."""
    columns = columns_of(fields)
    filled = {name: ~blanks(cells) for name, cells in columns.items()}
    valued = {name: filled[name] & _holds_values(cells) for name, cells in columns.items()}
    numeric = [name for name in columns if 2 * valued[name].sum() > filled[name].sum()]
    if not numeric:
        return
    is_data = np.any([valued[name] for name in numeric], axis=0)
    data, wordy = np.flatnonzero(is_data), np.flatnonzero(np.any([filled[name] for name in numeric], axis=0) & ~is_data)
    above = wordy[wordy < data[0]]
    if not len(wordy) or (len(numeric) == 1 and len(wordy) > len(above)):  # those may be marks for missing values
        return
    row = above[-1] if len(above) else wordy[0]
    shown = f"Row {row} ({_shown(columns, row)})"
    if not len(above):
        raise ValueError(f"{shown} looks like a note or a repeated header. Drop it, and read the file again.") from None
    if 2 * sum(bool(_UNNAMED.fullmatch(name)) for name in columns) >= len(columns):
        title = next((name for name in columns if not _UNNAMED.fullmatch(name)), "")
        raise ValueError(
            f"{shown} looks like the real header, below a title row {title!r} or the top of a two-row header. "
            "Read the file again with skiprows."
        ) from None
    raise ValueError(
        f"{shown} looks like the second row of a two-row header. Read the file again with skiprows or header=[0, 1]."
    ) from None


def check_total_row(fields: list[Field], rows: np.ndarray) -> None:
    """Refuse a table whose last row, among `rows`, adds up the others. It would be kept as a far outlier."""
    if len(rows) < 3:
        return
    columns, last = columns_of(fields), rows[-1]
    named = has_gap = False
    sums, near_sums = [], []
    for cells in columns.values():
        if blanks(cells[last, None])[0]:
            has_gap = has_gap or not blanks(cells[rows[:-1]]).all()
        elif cells.dtype.kind in "fiu":
            sums.append(_adds_up(cells[rows].astype(np.float64), _ROUNDING))
            near_sums.append(_adds_up(cells[rows].astype(np.float64), _COARSE_ROUNDING))
        elif isinstance(cells[last], str) and _TOTAL.fullmatch(cells[last]):
            named = named or np.sum(cells[rows] == cells[last]) == 1
    evidence = sums.count(True)
    if (named and True in near_sums) or (evidence and False not in sums and evidence + has_gap > 1):
        raise ValueError(
            f"Row {last} ({_shown(columns, last)}) looks like a total of the rows above it. Drop it, "
            "or move it from the end if it is data."
        )


def _adds_up(numbers: np.ndarray, rounding: float) -> bool | None:
    """Whether the last number is the sum of the others, or None if they are too few to tell."""
    terms, total = numbers[:-1][np.isfinite(numbers[:-1])], numbers[-1]
    if not np.isfinite(total) or abs(terms.sum() - total) > rounding * abs(total):
        return False
    if not total or np.count_nonzero(terms) < _FEWEST_TERMS:
        return None
    return not np.allclose(terms[-2:], [total / 4, total / 2], rtol=_ROUNDING, atol=0)  # doubling adds up as well


def _holds_values(cells: np.ndarray) -> np.ndarray:
    if cells.dtype.kind not in "OUT":
        return np.ones(len(cells), bool)
    return np.array([isinstance(cell, Real) or is_value(str(cell).strip()) for cell in cells])


def _shown(columns: dict[str, np.ndarray], row: Any) -> str:
    cells = [cells[row] for cells in columns.values() if not blanks(cells[row, None])[0]]
    return ", ".join([repr(str(x)) if isinstance(x, str) else str(x) for x in cells[:4]] + ["…"] * (len(cells) > 4))
