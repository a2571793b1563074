"""Columns of any dtype, turned into numbers."""

import datetime
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from herdjax.numerics.checks import require_finite
from herdjax.tables import Field
from herdjax.tables.missing import blanks, is_blank
from herdjax.tables.text import check_labels
from herdjax.tables.times import iso_seconds, seconds, text_seconds

MAX_INDICATORS = 64  # for one column: each is a column of the table, and costs as much
# A label's place in sorted order says little, but it is all that tells apart the labels that have no indicator.
PLACE_IMPORTANCE = 0.1


class Encoded(NamedTuple):
    """Numeric columns, shape (rows, len(names)), in NumPy or JAX."""

    names: list[str]
    values: Any
    importance: float = 1.0  # the columns' spread in the default kernel


def encode(fields: list[Field], n: int, weights: Any) -> list[Encoded]:
    """Numbers stay as they are, times become seconds, and labels become the indicators that n rows can match."""
    blocks = []
    for field in fields:
        if not field.categorical and (kind := field.values.dtype.kind) not in "OUSTmM":
            if not field.values.dtype.isnative:  # as from a FITS file
                field = field._replace(values=field.values.astype(field.values.dtype.newbyteorder()))
            if not jnp.isdtype(field.values.dtype, ("bool", "integral", "real floating")):
                raise TypeError(
                    f"Column {field.names[0]!r} has dtype {field.values.dtype}. Convert it to real numbers."
                )
            blocks.append(Encoded(field.names, field.values))
        elif not field.categorical and kind in "mM":
            blocks.append(Encoded(field.names, seconds(field.values)))
        else:
            for name, values in zip(field.names, field.values.T, strict=True):
                blocks += _encode_objects(name, values, field.categorical, n, weights)
    return blocks


def fill_missing(blocks: list[Encoded], n: int, weights: Any) -> list[Encoded]:
    """Each column with gaps gets its mean in them, and an indicator of where they are. Empty columns go.

    A summary that matches the means of both has the share that is missing, and the mean of the rest.
    """
    filled = []
    indicators: dict[bytes, Encoded] = {}
    for block in blocks:
        if block.values.dtype.kind != "f" or not np.isnan(block.values).any():
            filled.append(block)
            continue
        masses = np.ones(len(block.values)) if weights is None else np.asarray(weights, np.float64)
        for name, values in zip(block.names, block.values.T.astype(np.float64), strict=True):
            gaps, known = np.isnan(values), np.isfinite(values) & (masses > 0)
            if gaps[masses > 0].all():
                continue
            origin = values[known.argmax()] if known.any() else 0.0  # so that a constant column stays exactly so
            mean = origin + (np.average(values[known] - origin, weights=masses[known]) if known.any() else 0.0)
            filled.append(Encoded([name], np.where(gaps, mean, values)[:, None], block.importance))
            if share := masses[gaps].sum() / masses.sum():
                # In standard units a gap that is too rare for n rows to show would look like a far outlier.
                indicator = Encoded([f"{name} is missing"], gaps[:, None], min(1.0, 2 * n * share) ** 0.5)
                together = np.packbits(gaps[masses > 0]).tobytes()  # columns with the same gaps share one
                indicators.setdefault(together, indicator)
    return filled + list(indicators.values())


def all_missing(rows: int) -> list[Encoded]:
    """What is left to match where every column is empty: the rows are all alike."""
    return [Encoded(["missing"], np.ones((rows, 1)))]


def column_names(blocks: list[Encoded]) -> tuple[str, ...]:
    return tuple(name for block in blocks for name in block.names)


def importances(blocks: list[Encoded]) -> np.ndarray:
    return np.concatenate([np.full(len(block.names), block.importance) for block in blocks])


def object_numbers(cells: np.ndarray) -> np.ndarray | None:
    """Objects as floats, NaN where they are missing, if the rest are all numbers."""
    missing = blanks(cells)
    if not all(isinstance(cell, Real | Decimal | np.bool_) for cell in cells[~missing]):
        return None
    return np.where(missing, np.nan, cells.astype(object)).astype(np.float64)


def factorized(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's place among the distinct ones, and those as objects, in the order in which they first appear."""
    code_of: dict[Any, int] = {}
    codes = np.array([code_of.setdefault(cell, len(code_of)) for cell in cells.tolist()])
    return codes, np.fromiter(code_of, dtype=object)


def check_finite(blocks: list[Encoded], what: str) -> None:
    """Raise an error that names the first row and column with a NaN or an infinity."""
    for block in blocks:
        try:
            require_finite(block.values, what)
        except ValueError:
            if not getattr(block.values, "is_fully_addressable", True):
                raise
            finite = np.isfinite(np.asarray(block.values))
            row, column = np.unravel_index(finite.argmin(), finite.shape)
            name = block.names[column]
            if len(finite) > 1 and not finite[:, column].any():
                raise ValueError(f"Column {name!r} of {what} is NaN or infinite in every row. Drop it.") from None
            raise ValueError(
                f"Row {row}, column {name!r} of {what} is NaN or infinite. Drop the row, or fill in the value."
            ) from None


def _encode_objects(name: str, values: np.ndarray, categorical: bool, n: int, weights: Any) -> list[Encoded]:
    try:
        codes, levels = factorized(values)
    except (TypeError, ValueError):
        raise TypeError(f"Column {name!r} holds lists or other nested values. Split it into columns.") from None
    texts = np.array(["" if is_blank(level) else str(level).strip() for level in levels], dtype=object)
    present = texts != ""
    if not categorical or not present.any():
        numbers = _as_numbers(levels[present], texts[present])
        if numbers is not None:
            filled = np.full((len(levels), len(numbers)), np.nan)
            filled[present] = np.transpose(numbers)
            return [Encoded([name, f"{name} length"][: len(numbers)], filled[codes])]
        check_labels(name, texts, codes)
    labels, places = np.unique(texts, return_inverse=True)  # sorted, so that the order of the rows plays no part
    return _encode_labels(name, places[codes], labels, n, weights)


def _as_numbers(levels: np.ndarray, texts: np.ndarray) -> list[np.ndarray] | None:
    """Numbers, durations, times, dates or periods as a column of floats; intervals as midpoints and any lengths."""
    if (numbers := object_numbers(levels)) is not None:
        return [numbers]
    if all(isinstance(level, datetime.timedelta) for level in levels):
        return [np.array([level.total_seconds() for level in levels])]
    if all(isinstance(level, datetime.time) for level in levels):
        return [iso_seconds("2000-01-01T" + texts)]
    if all(hasattr(level, "start_time") for level in levels):  # pandas' Period
        return [seconds(np.array([level.start_time.to_datetime64() for level in levels]))]
    if all(hasattr(level, "mid") and hasattr(level, "length") for level in levels):  # pandas' Interval
        return _interval_numbers(levels)
    times = text_seconds(texts)
    return None if times is None else [times]


def _interval_numbers(intervals: np.ndarray) -> list[np.ndarray] | None:
    columns = []
    for part in "mid", "length":
        levels = np.fromiter((getattr(interval, part) for interval in intervals), object)
        numbers = _as_numbers(levels, levels.astype(str).astype(object))
        if numbers is None or not np.isfinite(numbers).all():  # an open-ended bin has no midpoint
            return None
        columns += numbers
    return columns[:1] if np.allclose(columns[1], columns[1][0], rtol=1e-9, atol=0) else columns


def _encode_labels(name: str, codes: np.ndarray, texts: np.ndarray, n: int, weights: Any) -> list[Encoded]:
    mass = np.bincount(codes, None if weights is None else np.asarray(weights, np.float64))
    # A label that only weightless rows have gets no indicator, and the place of the one before it.
    used = mass > 0 if mass.any() else np.ones(len(mass), bool)
    places, present, texts, mass = np.maximum(np.cumsum(used) - 1, 0), np.flatnonzero(used), texts[used], mass[used]
    shown = np.sort(np.argsort(-mass, kind="stable")[:MAX_INDICATORS])
    if 2 * len(texts) > n:
        shown = shown[2 * n * mass[shown] >= mass.sum()]
    blocks = []
    if len(shown):
        names = [f"{name}={text}" for text in texts[shown]]
        blocks.append(Encoded(names, codes[:, None] == present[shown], len(shown) ** -0.5))
    if len(shown) < len(texts):
        blocks.append(Encoded([name], places[codes, None], PLACE_IMPORTANCE))
    return blocks
