"""Columns of any dtype, turned into numbers."""

import datetime
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from herdjax.numerics.checks import require_finite
from herdjax.tables import Field
from herdjax.tables.text import check_labels, iso_seconds

MAX_INDICATORS = 64
# A label's place in sorted order says little, but it is all that tells apart the labels that have no indicator.
PLACE_IMPORTANCE = 0.1


class Block(NamedTuple):
    """Numeric columns, shape (rows, len(names)), in NumPy or JAX."""

    names: list[str]
    values: Any
    importance: float = 1.0  # the columns' spread in the default kernel


def encode(fields: list[Field], n: int, weights: Any) -> list[Block]:
    """Numbers stay as they are, times become seconds, and labels become the indicators that n rows can match."""
    blocks = []
    for field in fields:
        if not field.categorical and (kind := field.values.dtype.kind) not in "OUSTmM":
            if not jnp.isdtype(field.values.dtype, ("bool", "integral", "real floating")):
                raise TypeError(
                    f"Column {field.names[0]!r} has dtype {field.values.dtype}. Convert it to real numbers."
                )
            blocks.append(Block(field.names, field.values))
        elif not field.categorical and kind in "mM":
            blocks.append(Block(field.names, _seconds(field.values)))
        else:
            for name, values in zip(field.names, field.values.T, strict=True):
                blocks += _encode_objects(name, values, field.categorical, n, weights)
    return blocks


def check_finite(blocks: list[Block], what: str) -> None:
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


def _seconds(times: np.ndarray) -> np.ndarray:
    """Seconds after one of the times, subtracted before rounding to floats; NaN where a time is missing."""
    if np.datetime_data(times.dtype)[0] in "YM" and times.dtype.kind == "M":
        times = times.astype("datetime64[D]")
    return (times - np.fmin.reduce(times, axis=0)) / np.timedelta64(1, "s")


def _encode_objects(name: str, values: np.ndarray, categorical: bool, n: int, weights: Any) -> list[Block]:
    code_of: dict[Any, int] = {}
    try:
        codes = np.array([code_of.setdefault(x if x == x else None, len(code_of)) for x in values.tolist()])
    except (TypeError, ValueError):
        raise TypeError(f"Column {name!r} holds lists or other nested values. Split it into columns.") from None
    levels = np.fromiter(code_of, dtype=object)
    texts = np.array(["" if level is None else str(level).strip() for level in levels], dtype=object)
    if not categorical:
        present = texts != ""
        numbers = _as_numbers(levels[present], texts[present])
        if numbers is not None:
            filled = np.full(len(levels), np.nan)
            filled[present] = numbers
            return [Block([name], filled[codes, None])]
        check_labels(name, texts)
    labels, places = np.unique(texts, return_inverse=True)  # sorted, so that the order of the rows plays no part
    return _encode_labels(name, places[codes], labels, n, weights)


def _as_numbers(levels: np.ndarray, texts: np.ndarray) -> np.ndarray | None:
    """The levels as floats, if they are all numbers, all durations, all times of day or all dates."""
    if all(isinstance(level, Real | Decimal | np.bool_) for level in levels):
        return levels.astype(np.float64)
    if all(isinstance(level, datetime.timedelta) for level in levels):
        return np.array([level.total_seconds() for level in levels])
    if all(isinstance(level, datetime.time) for level in levels):
        return iso_seconds("2000-01-01T" + texts)
    return iso_seconds(texts)


def _encode_labels(name: str, codes: np.ndarray, texts: np.ndarray, n: int, weights: Any) -> list[Block]:
    mass = np.bincount(codes, None if weights is None else np.asarray(weights, np.float64))
    shown = np.sort(np.argsort(-mass, kind="stable")[:MAX_INDICATORS])
    if 2 * len(texts) > n:
        shown = shown[2 * n * mass[shown] >= mass.sum()]
    blocks = []
    if len(shown):
        blocks.append(Block([f"{name}={text}" for text in texts[shown]], codes[:, None] == shown, len(shown) ** -0.5))
    if len(shown) < len(texts):
        blocks.append(Block([name], codes[:, None], PLACE_IMPORTANCE))
    return blocks
