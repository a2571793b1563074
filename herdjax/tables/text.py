"""What a column of text holds: labels, or numbers and dates that a file reader failed to parse."""

import re
from typing import Any

import numpy as np

from herdjax.tables.times import DAY, MONTH

_DATE = re.compile(
    rf"([a-z]+,? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
    rf"|{DAY}[-/. ]+{MONTH}[-/, ]+\d{{2,4}}|{MONTH}[-/ ]+{DAY}[-/, ]+\d{{2,4}})(,?[T ]+\d\d?:\d\d.*)?"
    r"|\d\d?:\d\d:\d\d.*",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+−(]?\s?[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?\s?[%$€£¥]?[-)]?", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")  # a file reader takes these, so they are not what stopped it
_INSPECTED = 1000  # texts: enough to tell what most of them are


def is_value(text: str) -> bool:
    """Whether the text is written as a number or a date."""
    return bool(_NUMBER.fullmatch(text) or _DATE.fullmatch(text))


def check_labels(name: str, texts: np.ndarray, codes: np.ndarray) -> None:
    """Refuse distinct texts that are mostly numbers or dates: as labels they would lose their order and spacing.

    `codes` gives each row's place among the texts.
    """
    # A file reader turns plain digits into numbers unless told not to, so these are codes, such as postcodes.
    if all(text.isdigit() for text in texts if text):
        return
    inspected = [text for text in texts[:: 1 + len(texts) // _INSPECTED] if text]
    for pattern, kind, mend in [
        (_DATE, "dates", "pandas.to_datetime, giving the format"),
        (_NUMBER, "numbers", "pandas.to_numeric, or read_csv's decimal, thousands, na_values and skiprows"),
    ]:
        matches = [text for text in inspected if pattern.fullmatch(text)]
        if 2 * len(matches) > len(inspected):
            stray = next((place for place, text in enumerate(texts) if text and not pattern.fullmatch(text)), None)
            beside = "" if stray is None else f", beside {texts[stray]!r} in row {np.argmax(codes == stray)}"
            example = next((text for text in matches if not _PLAIN_NUMBER.fullmatch(text)), matches[0])
            raise ValueError(
                f"Column {name!r} holds {kind} as text, such as {example!r}{beside}. Convert it ({mend}), "
                "or give it a categorical dtype if these are labels."
            )


def check_split(name: str, first_row: str, alone: bool) -> None:
    """Refuse a column whose header was not split, the mark of a file read with the wrong separator.

    A name such as P(y|x) may hold a separator too, but then the text of the first row does not.
    """
    patterns = [";", "\t", r"\|"] if alone else ["\t", ";.*;"]
    if alone and re.search(r"\d", first_row):
        patterns += [",", " "]
    found = (re.search(pattern, name) for pattern in patterns)
    if separator := next((match for match in found if match and match[0][0] in first_row), None):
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
                f"Column {name!r} looks like a title row above the header, and column {above!r} has become part of the "
                "index. Read the file again with skiprows, or name the index's levels."
            )
