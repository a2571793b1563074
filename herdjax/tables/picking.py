"""Columns picked by name, and keywords that take either a name or a value for each row."""

import copy
import difflib
import math
import sys
from collections.abc import Iterable, Set
from datetime import date
from numbers import Real
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe

from herdjax.numerics.checks import as_floats, is_traced
from herdjax.tables import Container, Field, Labelled, Tabular, Tree, container
from herdjax.tables.encoding import object_numbers
from herdjax.tables.labelled import is_labelled, matched_group
from herdjax.tables.labels import aligned, aligned_axes, has_index, row_labels
from herdjax.tables.missing import is_blank
from herdjax.tables.records import Records, flat_record

_LISTED = 8  # names in an error


class Columns:
    """The user's data, of which only the columns that are asked for are ever read."""

    def __init__(self, data: Any, chains: bool, owner: str = "data") -> None:
        self.data, self.owner, self.source = data, owner, container(data, chains)

    def names(self) -> list[Any]:
        """A nested name, such as `address.city`, is listed in full."""
        source = self.source
        if isinstance(source, Tabular):
            return [series.name for series in source.series]
        if isinstance(source, Labelled):
            return list(source.variables)
        if isinstance(source, Tree):
            return source.names
        if isinstance(self.data, np.ndarray):
            return list(self.data.dtype.names or ())
        return list(dict.fromkeys(name for record in self.data for name in flat_record(record)))

    def only(self, wanted: Iterable[Any], keyword: str) -> Container:
        """A view of these columns, in the data's order."""
        names, source = self.names(), self.source
        places = sorted({place for name in wanted for place in self._places(name, names, keyword)})
        if isinstance(source, Records):
            chosen = [names[place] for place in places]
            if isinstance(self.data, np.ndarray):
                return Records(self.data[chosen], False)
            return Records([{name: row.get(name) for name in chosen} for row in map(flat_record, self.data)], False)
        view: Any = copy.copy(source)
        if isinstance(source, Labelled):
            view.variables = {names[place]: source.variables[names[place]] for place in places}
        else:
            for part in ["series"] if isinstance(source, Tabular) else ["names", "leaves", "listed", "formats"]:
                setattr(view, part, [getattr(source, part)[place] for place in places])
        return view

    def fields_of(self, view: Container, strata_name: Any) -> list[Field]:
        """A column of strata holds labels, even if they look like numbers or dates."""
        strata = list(map(str, self.under(strata_name)))
        return [
            field._replace(categorical=True) if field.names == strata and field.values.dtype.kind in "OUST" else field
            for field in view.fields()
        ]

    def has(self, wanted: Any) -> bool:
        return bool(self._matches(wanted, self.names()))

    def is_name(self, given: Any) -> bool:
        """Whether a keyword names a column. A tuple that does not is a value for each row."""
        return isinstance(given, str) or (is_tuple_name(given) and isinstance(self.source, Tabular) and self.has(given))

    def under(self, *wanted: Any) -> list[Any]:
        """The full names of the columns that these pick. None picks none."""
        names = self.names() if any(name is not None for name in wanted) else []
        return [names[place] for name in wanted if name is not None for place in self._matches(name, names)]

    def _matches(self, wanted: Any, names: list[Any]) -> list[int]:
        """The column of that name, or else those nested under it. Beside `price`, `price.usd` is another column."""
        if not isinstance(self.source, Tree | Records):  # pandas names a column of several levels by a tuple
            top = wanted if isinstance(wanted, tuple) else (wanted,)
            exact = [place for place, name in enumerate(names) if name == wanted]
            return exact or [
                place for place, name in enumerate(names) if type(name) is tuple and name[: len(top)] == top
            ]
        exact = [place for place, name in enumerate(names) if name == str(wanted)]
        nested = [place for place, name in enumerate(names) if name.startswith(f"{wanted}.")]
        if exact and nested and isinstance(self.source, Records) and not isinstance(self.data, np.ndarray):
            # A nested dict that is None in some records also gives a column of blanks under its own name.
            exact = exact if any(not is_blank(flat_record(row).get(str(wanted))) for row in self.data) else []
        return exact or nested

    def _places(self, wanted: Any, names: list[Any], keyword: str) -> list[int]:
        if places := self._matches(wanted, names):
            return places
        if isinstance(self.source, Tree) and names == ["data"]:
            raise ValueError(
                f"{keyword} names {wanted!r}, but {self.owner} is an array, whose columns have no names. "
                f"Pass the values, as in {keyword}=data[:, 0]."
            )
        near = difflib.get_close_matches(str(wanted), list(map(str, names)), cutoff=0.5)
        listed = ", ".join(map(repr, near or names[:_LISTED])) + ", …" * (not near and len(names) > _LISTED)
        hint = f"Did you mean {listed}?" if near else f"It has {listed}."
        raise ValueError(f"{keyword} names {wanted!r}, but {self.owner} has no such column. {hint}")

    @property
    def index(self) -> Any:
        """The labels of the rows, or None."""
        source = self.source
        if isinstance(source, Tree):
            return source.index
        return row_labels(source.data if isinstance(source, Labelled) else self.data if has_index(self.data) else None)

    def aligned(self, values: Any, keyword: str) -> Any:
        """Values that come beside the data, in the order of its rows."""
        source, has_chains = self.source, len(self.source.row_shape) == 2
        if isinstance(source, Labelled) and has_chains and is_pandas_like_dataframe(values):
            values = sys.modules["xarray"].DataArray(values, dims=source.dims)
        if not (isinstance(source, Labelled) and is_labelled(values)):
            return aligned(values, self.index, keyword, self.owner)
        values = values if has_chains else aligned(matched_group(values), self.index, keyword, self.owner)
        return source.as_arrays(aligned_axes(values, source.data, keyword, self.owner, rows=has_chains))

    def named(self, name: Any, keyword: str) -> Any:
        """The values of one column, or of one of xarray's coordinates."""
        source = self.source
        if isinstance(source, Labelled) and name in {*source.data.coords, *source.dims}:
            coordinate = source.data[name].variable
            if set(coordinate.dims) <= set(source.dims):
                return coordinate.set_dims(dict(zip(source.dims, source.row_shape, strict=True))).values.ravel()
        fields = self.only([name], keyword).fields()
        if (count := sum(len(field.names) for field in fields)) != 1:
            raise ValueError(f"{keyword} must name one column, but {name!r} has {count} values in each row.")
        return fields[0].values[:, 0]

    def flat(self, values: Any, keyword: str) -> Any:
        row_shape, rows = self.source.row_shape, math.prod(self.source.row_shape)
        if values.shape not in (row_shape, (rows,)):
            raise ValueError(f"{keyword} must have shape {row_shape}, one for each row, not {values.shape}.")
        return values.reshape(rows)

    def numbers(self, given: Any, keyword: str) -> Any:
        if given is None:
            return None
        if not self.is_name(given):
            return self.flat(as_floats(self.aligned(given, keyword), keyword), keyword)
        values = self.named(given, keyword)
        if values.dtype.kind in "OUSTmM" and (values.dtype != object or (values := object_numbers(values)) is None):
            raise TypeError(f"{keyword} names {given!r}, which does not hold numbers.")
        return as_floats(values, keyword)


def listed_names(features: Any) -> tuple[Any, ...] | None:
    """Its entries, if `features` is a collection of what could be the names of columns."""
    is_text = isinstance(features, np.ndarray) and features.ndim == 1 and features.dtype.kind in "OUT"
    if not (is_text or isinstance(features, list | tuple | range | Set) or hasattr(features, "get_indexer")):
        return None
    names = tuple(name.item() if isinstance(name, np.generic) else name for name in features)
    return names if all(isinstance(name, str | int) or is_tuple_name(name) for name in names) else None


def is_tuple_name(name: Any) -> bool:
    """Whether it could name a column of several levels, such as ("load", 18)."""
    return type(name) is tuple and len(name) > 0 and all(isinstance(part, str | Real | date) for part in name)


def unread(data: Any, features: Any, chains: bool) -> Columns:
    """`Columns` in which a list that is not matched may hold ragged lists or dicts, and comes back as a list."""
    names = [features] if isinstance(features, str) else features if isinstance(features, list | tuple | Set) else []
    names = [name.split(".")[0] for name in names if isinstance(name, str)]
    boxes = []

    def boxed(values: Any, kinds: Any) -> Any:
        if chains or not isinstance(values, list) or not any(isinstance(cell, kinds) for cell in values):
            return values
        if is_traced(values[0]):
            return values
        boxes.append(np.fromiter(values, object, len(values)))
        return boxes[-1]

    if type(data) is dict:
        data = {key: values if key in names else boxed(values, list | tuple | dict) for key, values in data.items()}
    columns = Columns(boxed(data, list | tuple), chains)
    if isinstance(tree := columns.source, Tree):
        tree.listed = [was or any(x is box for box in boxes) for was, x in zip(tree.listed, tree.leaves, strict=True)]
    return columns
