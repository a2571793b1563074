"""Dates and times, as text or as objects, turned into seconds."""

import re
from datetime import UTC, datetime
from importlib.util import find_spec

import numpy as np

MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DAY = r"\d\d?(st|nd|rd|th)?"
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
    if np.datetime_data(times.dtype)[0] in "YM" and times.dtype.kind == "M":
        times = times.astype("datetime64[D]")
    return (times - np.fmin.reduce(times, axis=0)) / np.timedelta64(1, "s")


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
