"""What a column of text holds: labels, ISO dates, or numbers and dates that a file reader failed to parse."""

import re
from datetime import UTC, datetime
from typing import Any

import numpy as np

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th)?"
_DATE = re.compile(
    rf"([a-z]+,? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
    rf"|{_DAY}[-/. ]+{_MONTH}[-/, ]+\d{{2,4}}|{_MONTH}[-/ ]+{_DAY}[-/, ]+\d{{2,4}})(,?[T ]+\d\d?:\d\d.*)?"
    r"|\d\d?:\d\d:\d\d.*",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+−(]?\s?[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?\s?[%$€£¥]?[-)]?", re.IGNORECASE)
_INSPECTED = 1000


def iso_seconds(texts: np.ndarray) -> np.ndarray | None:
    """Seconds since the earliest, if every text is an ISO 8601 date or time."""
    if not all(_ISO_DATE.fullmatch(text) for text in texts):
        return None
    try:
        times = [datetime.fromisoformat(text) for text in texts]
    except ValueError:
        return None
    times = [time if time.tzinfo else time.replace(tzinfo=UTC) for time in times]
    earliest = min(times)
    return np.array([(time - earliest).total_seconds() for time in times])


def check_labels(name: str, texts: np.ndarray) -> None:
    """Refuse distinct texts that are mostly numbers or dates: as labels they would lose their order and spacing."""
    # A file reader turns plain digits into numbers unless told not to, so these are codes, such as postcodes.
    if all(text.isdigit() for text in texts):
        return
    inspected = [text for text in texts[:: 1 + len(texts) // _INSPECTED] if text]
    for pattern, kind, mend in [
        (_DATE, "dates", "pandas.to_datetime, giving the format"),
        (_NUMBER, "numbers", "pandas.to_numeric, or read_csv's decimal, thousands, na_values and skiprows"),
    ]:
        matches = [text for text in inspected if pattern.fullmatch(text)]
        if 2 * len(matches) > len(inspected):
            stray = next((text for text in texts if text and not pattern.fullmatch(text)), None)
            beside = "" if stray is None else f", beside {stray!r}"
            raise ValueError(
                f"Column {name!r} holds {kind} as text, such as {matches[0]!r}{beside}. Convert it ({mend}), "
                "or give it a categorical dtype if these are labels."
            )


def check_split(name: str, first: object, alone: bool) -> None:
    """Refuse a column whose header was not split, the mark of a file read with the wrong separator."""
    separator = re.search(r"[;\t|]" if alone else r"\t|;.*;", name)
    if alone and not separator and isinstance(first, str) and re.search(r"\d", first):
        separator = re.search(",", name) if "," in first else re.search(" ", name) if " " in first else None
    if separator:
        raise ValueError(
            f"Column {name!r} looks like several columns in one. "
            f"Read the file again with {separator[0][0]!r} as its separator, or rename the column."
        )


def check_header(name: str, index: Any) -> None:
    """Refuse a pandas table read from a file with a line above its header: the columns then land in the index."""
    if getattr(index, "nlevels", 1) == 1 or any(index.names) or len(index) < 2:
        return
    for above, below in zip(index[0], index[1], strict=True):
        if isinstance(above, str) and isinstance(below, str) and _NUMBER.fullmatch(below) and above[:1].isalpha():
            raise ValueError(
                f"Column {name!r} looks like a line above the header, and column {above!r} has become part of the "
                "index. Read the file again with skiprows, or name the index's levels."
            )
