"""The check that batches, or the summaries of parts, have the same columns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from herdjax.tables.containers import Tabular, Tree
from herdjax.tables.field import Container
from herdjax.tables.labelled import Labelled
from herdjax.tables.missing import blanks
from herdjax.tables.records import Records

_PYTREE = "a pytree of the form"
_ARRAY_KINDS = dict.fromkeys("biuf", "numbers") | dict.fromkeys("UST", "labels") | {"M": "times", "m": "durations"}
_FRAME_KINDS = {
    nw.Boolean: "numbers",
    nw.Datetime: "times",
    nw.Date: "dates",
    nw.Time: "times of day",
    nw.Duration: "durations",
    nw.String: "labels",
    nw.Categorical: "labels",
    nw.Enum: "labels",
}


class Column(NamedTuple):
    shape: tuple[int, ...]  # of a cell
    kind: str | None  # None for objects, which may be anything
    is_empty: Callable[[], bool]


class _First(NamedTuple):
    number: int
    form: str
    shapes: dict[Any, tuple[int, ...]]


class Schema:
    """What the first batch was like. Columns may change their order, and their dtype within its kind."""

    def __init__(self, noun: str) -> None:
        self.noun = noun
        self.first: _First | None = None
        self.kinds: dict[Any, tuple[int, str]] = {}  # from the first batch in which each column has a value

    @property
    def cells(self) -> int:
        """In a row, or 1 if that is not known."""
        return max(sum(map(math.prod, self.first.shapes.values())) if self.first else 0, 1)

    def check(self, source: Container, number: int) -> None:
        form, columns = _form(source), _columns(source)
        self.first = self.first or _First(number, form, {name: column.shape for name, column in columns.items()})
        first, first_form, shapes = self.first
        this, that = f"{self.noun.capitalize()} {number}", f"{self.noun} {first}"
        odd = [name for name in shapes | columns if (name in shapes) != (name in columns)]
        # A pytree's form shows its columns, but it is clearer to name the one that differs.
        if odd and (form == first_form or (form.startswith(_PYTREE) and first_form.startswith(_PYTREE))):
            has, had = ("has a", "does not") if odd[0] in columns else ("has no", "does")
            raise ValueError(f"{this} {has} column {odd[0]!r}, and {that} {had}. Give them all the same columns.")
        if form != first_form:
            raise TypeError(f"{this} is {form}, but {that} is {first_form}. Give them all the same form.")
        for name, (shape, kind, is_empty) in columns.items():
            if shape != shapes[name]:
                raise ValueError(f"{this} has rows of shape {shape} in {name!r}, but {that} has {shapes[name]}.")
            earlier, known = self.kinds.get(name, (number, None))
            # A file reader has to guess the dtype of a column that has no values.
            if kind is None or kind == known or is_empty():
                continue
            if known is not None:
                raise ValueError(
                    f"{this} has {kind} in column {name!r}, but {self.noun} {earlier} has {known}. Give the column one "
                    "dtype, as with the dtype and na_values of a file reader."
                )
            self.kinds[name] = number, kind


def _form(source: Container) -> str:
    if isinstance(source, Tabular):
        return f"a {source.native.implementation} {type(source.native).__name__}"
    if isinstance(source, Tree):
        tables = "".join(f" with a table of {labels}" for labels in source.columns if labels)
        return "an array" if source.structure.num_nodes == 1 else f"{_PYTREE} {source.structure}{tables}"
    if isinstance(source, Labelled):
        return f"a {type(source.native).__name__} with rows along {source.dims}"
    assert isinstance(source, Records)
    return "a structured array" if isinstance(source.records, np.ndarray) else "a list of dicts"


def _columns(source: Container) -> dict[Any, Column]:
    if isinstance(source, Tabular):
        lone = isinstance(source.native, nw.Series)
        return {"data" if lone else series.name: _of_series(series) for series in source.series}
    if isinstance(source, Tree):
        return {name: _of_array(leaf) for name, leaf in zip(source.names, source.leaves, strict=True)}
    if isinstance(source, Labelled):
        return {name: _of_array(x, len(source.dims)) for name, x in source.variables.items()}
    assert isinstance(source, Records)
    names = source.records.dtype.names if isinstance(source.records, np.ndarray) else ()  # a dict may lack any key
    return {name: _of_array(source.records[name]) for name in names or ()}


def _of_series(series: nw.Series) -> Column:
    kind = "numbers" if series.dtype.is_numeric() else _FRAME_KINDS.get(type(series.dtype))
    if zone := getattr(series.dtype, "time_zone", None):
        kind = f"{kind} in {zone}"
    return Column((), kind, lambda: series.null_count() == len(series))


def _of_array(array: Any, axes: int = 1) -> Column:
    kind = _ARRAY_KINDS.get(array.dtype.kind)
    return Column(array.shape[axes:], kind, lambda: kind != "numbers" and bool(blanks(np.asarray(array)).all()))
