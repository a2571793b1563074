"""Dates and times, as text or as objects, turned into seconds."""

import re
from datetime import UTC, datetime
from importlib.util import find_spec
from typing import Any

import numpy as np

MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DAY = r"\d\d?(st|nd|rd|th)?"
_LAST = 2**63 - 1  # of NumPy's ticks, in any unit
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")
_CLOCK = re.compile(r"\d\d:\d\d:\d\d(\.\d+)?")
# The year is in full, and either comes first or the month has its name. Parsers guess at anything else.
_READS_ONE_WAY = re.compile(
    rf"([a-z]+,? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}[-/ ]{MONTH}[-/ ]{DAY}"
    rf"|({DAY}[-/. ]+{MONTH}|{MONTH}[-/ ]+{DAY})[-/, ]+\d{{4}})(,?[T ]+\d\d?:\d\d.*)?"
    rf"|\d{{4}}[-/]\d\d|{MONTH}[-/ ]\d{{4}}|\d{{4}}-?Q[1-4]",
    re.IGNORECASE,
)


def seconds(times: np.ndarray) -> np.ndarray:
    """Seconds after the earliest in each column, subtracted before rounding to floats; NaN where a time is missing."""
    times = times.astype(np.promote_types(times.dtype, f"{times.dtype.kind}8[s]"), copy=False)
    # Unsigned, since nanoseconds that are over 292 years apart differ by more than int64 holds.
    ticks = times.view(np.uint64) - np.fmin.reduce(times, axis=0, keepdims=True).view(np.uint64)
    return np.where(np.isnat(times), np.nan, ticks / _ticks_per_second(times.dtype))


def from_seconds(offsets: np.ndarray, times: np.ndarray) -> Any:
    """The inverse of `seconds(times)`: in microseconds, unless the times are finer, or too far off for those."""
    earliest = np.asarray(np.fmin.reduce(times, axis=0))
    fine, coarse = (np.promote_types(times.dtype, f"{times.dtype.kind}8[{unit}]") for unit in ("us", "s"))
    is_far = fine != times.dtype and (abs(times[~np.isnat(times)].astype(coarse).view(np.int64)) > _LAST / 1e6).any()
    dtype = coarse if is_far else fine
    ticks = np.round(np.nan_to_num(offsets).round(6) * _ticks_per_second(dtype))
    # Python's integers cannot overflow.
    ends = np.frompyfunc(lambda start, step: min(max(start + int(step), -_LAST), _LAST), 2, 1)
    found = np.asarray(ends(earliest.astype(dtype).view(np.int64), ticks), np.int64).view(dtype)
    return np.where(np.isnan(offsets), np.array("NaT", dtype), found)[()]


def _ticks_per_second(dtype: np.dtype) -> float:
    unit: Any = np.datetime_data(dtype)
    return float(np.timedelta64(1, "s") / np.timedelta64(1, unit))


def text_seconds(texts: np.ndarray) -> np.ndarray | None:
    """Seconds after the earliest, if every text is a date or a time of day that can be read in only one way."""
    try:
        if all(map(_CLOCK.fullmatch, texts)):
            return iso_seconds("2000-01-01T" + texts)
        if all(map(_ISO.fullmatch, texts)):
            return iso_seconds(texts)
        return _parsed_seconds(texts) if all(map(_READS_ONE_WAY.fullmatch, texts)) else None
    except ValueError:
        return None


def iso_seconds(texts: np.ndarray) -> np.ndarray:
    times = [datetime.fromisoformat(text) for text in texts]
    times = [time if time.tzinfo else time.replace(tzinfo=UTC) for time in times]
    earliest = min(times)
    return np.array([(time - earliest).total_seconds() for time in times])


def _parsed_seconds(texts: np.ndarray) -> np.ndarray | None:
    """Neither library is required, so this is the parser of whichever is installed."""
    if find_spec("pandas"):
        import pandas as pd

        return seconds(pd.to_datetime(texts, format="mixed", utc=True).tz_localize(None).to_numpy())
    if find_spec("polars"):
        import polars as pl

        try:
            return seconds(pl.Series(list(texts)).str.to_datetime().to_numpy())
        except pl.exceptions.PolarsError:
            pass
    return None
