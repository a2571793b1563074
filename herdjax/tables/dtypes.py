"""The dtype in which a column's batches are joined. Left alone, each library would round or wrap some values."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

EXACT_INTEGERS = 2**53  # beyond this, float64 no longer tells integers apart
_INTEGERS = nw.Int8, nw.Int16, nw.Int32, nw.Int64, nw.UInt8, nw.UInt16, nw.UInt32, nw.UInt64
_FRAME_NUMBERS = {np.dtype(kind.__name__.lower()): kind for kind in (*_INTEGERS, nw.Float32, nw.Float64)}
_AS_IN_NUMPY = nw.Boolean, nw.Datetime, nw.Duration, *_FRAME_NUMBERS.values()


def alike_arrays(name: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    """Numbers, times or durations in one dtype that holds them all. Anything else is left as it is."""
    kinds = {array.dtype.kind for array in arrays}
    if len({array.dtype for array in arrays}) == 1 or not (kinds <= set("biuf") or kinds in ({"M"}, {"m"})):
        return arrays
    dtype = _holding(name, list(map(np.asarray, arrays)))
    return [array.astype(dtype) for array in arrays]


def alike_series(name: Any, columns: list[Any]) -> list[Any]:
    """The same for a DataFrame library's columns. Those with no values are left as they are."""
    series = (nw.from_native(column, series_only=True) for column in columns)
    filled = {place: each for place, each in enumerate(series) if each.null_count() < len(each)}
    dtypes = [each.dtype for each in filled.values()]
    if len(set(dtypes)) < 2 or not all(dtype in _AS_IN_NUMPY for dtype in dtypes):
        return columns
    dtype = _narwhals_dtype(_holding(name, [each.drop_nulls().to_numpy() for each in filled.values()]), dtypes[0])
    return [filled[place].cast(dtype).to_native() if place in filled else x for place, x in enumerate(columns)]


def _narwhals_dtype(dtype: np.dtype, like: Any) -> Any:
    if dtype.kind in "mM":
        unit: Any = np.datetime_data(dtype)[0]
        return nw.Datetime(unit, like.time_zone) if dtype.kind == "M" else nw.Duration(unit)
    return _FRAME_NUMBERS[dtype]


def _holding(name: Any, arrays: list[np.ndarray]) -> np.dtype:
    """NumPy's choice, unless that would change a value and one of the arrays' own dtypes would not."""
    own = list(dict.fromkeys(array.dtype for array in arrays))
    usual = np.result_type(*own)
    has_floats = any(dtype.kind == "f" for dtype in own)
    # NumPy takes int64 with uint64 to floats.
    for dtype in [usual] if has_floats else own if usual.kind == "f" else [usual, *own]:
        if all(_holds(dtype, array) for array in arrays):
            return dtype
    raise ValueError(
        f"Column {name!r} comes as {' and as '.join(map(str, own))}, and no dtype holds all of its values exactly. "
        "Give it one dtype throughout, such as pandas' 'Int64' for long integers with gaps."
    )


def _holds(dtype: np.dtype, array: np.ndarray) -> bool:
    try:
        with np.errstate(invalid="ignore"):
            cast = array.astype(dtype)
            same = np.array_equal(cast.astype(array.dtype), array, equal_nan=True)
    except OverflowError:  # of a time, which older NumPy lets wrap
        return False
    return same and (dtype.kind in "mM" or np.array_equal(cast < 0, array < 0))
