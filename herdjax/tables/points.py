"""Points in the user's containers, and as rows of the inputs that vary."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from narwhals.dependencies import is_into_dataframe

from herdjax.numerics.checks import as_floats, require_finite
from herdjax.tables import named_columns
from herdjax.tables.labels import aligned, has_index, places, row_labels
from herdjax.tables.rounding import could_be_rounded


class Input(NamedTuple):
    """One number or array in a dict of inputs."""

    path: tuple[Any, ...]  # its name, after those of any dicts that it is in
    shape: tuple[int, ...] = ()
    kind: type = float  # or int, or bool

    @property
    def label(self) -> Any:
        return self.path[0] if len(self.path) == 1 else ".".join(map(str, self.path))

    @property
    def column_names(self) -> list[Any]:
        return [f"{self.label}{list(index)}" for index in np.ndindex(self.shape)] if self.shape else [self.label]

    def as_columns(self, values: Any) -> Any:
        """Its values at one point or several, in shape (..., its columns)."""
        leading = values.shape[: values.ndim - len(self.shape)]
        if values.shape != (*leading, *self.shape):
            raise ValueError(f"Input {self.label!r} has shape {self.shape}, so its values cannot have {values.shape}.")
        return values.reshape(*leading, math.prod(self.shape))

    @staticmethod
    def nested(inputs: tuple["Input", ...], table: Any, convert: Callable[["Input", Any], Any] | None = None) -> Any:
        """The columns of one row or several as dicts, or as they are if there are no names. For NumPy or JAX."""
        points: dict[Any, Any] = {}
        for each, columns in _places(inputs):
            values = table[..., columns].reshape(table.shape[:-1] + each.shape)
            owner = functools.reduce(lambda owner, name: owner.setdefault(name, {}), each.path[:-1], points)
            owner[each.path[-1]] = convert(each, values) if convert else values
        return points or table

    def traced(self, values: Any) -> Any:
        """JAX floats, in the input's own kind."""
        return values if self.kind is float else values.round().astype(self.kind)

    def typed(self, values: np.ndarray) -> Any:
        """NumPy floats as the ints or bools that the user's function expects, if this input is of that kind."""
        # A point that was told from outside the support may lie between the integers, and then stays a float.
        if self.kind is not float and (values == values.round()).all() and (np.abs(values) < 2**63).all():
            return values.astype(self.kind) if values.ndim else self.kind(values)
        return values.copy()[()]


class PointFormat(NamedTuple):
    """Points are arrays, or dicts if the inputs have names. A row holds only the columns that vary."""

    columns: np.ndarray  # the user's column of each column of a row
    fixed: np.ndarray  # for each of the user's columns, its constant or NaN
    inputs: tuple[Input, ...] = ()

    @property
    def width(self) -> int:
        return len(self.fixed)

    @property
    def names(self) -> tuple[Any, ...] | None:
        return tuple(dict.fromkeys(each.path[0] for each in self.inputs)) or None

    @property
    def labels(self) -> list[str]:
        return [str(each.label) for each in self.inputs]

    @property
    def column_names(self) -> list[Any]:
        return [name for each in self.inputs for name in each.column_names] or list(range(self.width))

    def filled(self, rows: np.ndarray) -> np.ndarray:
        """One row or several, with all the user's columns in the user's order."""
        table = np.tile(self.fixed, (*rows.shape[:-1], 1))
        table[..., self.columns] = rows
        return table

    def many(self, rows: np.ndarray) -> Any:
        """One row or several, as the user's arrays or dicts."""
        return Input.nested(self.inputs, self.filled(rows), Input.typed)

    def describe(self, row: np.ndarray) -> str:
        def plain(node: Any) -> Any:
            return {k: plain(v) for k, v in node.items()} if isinstance(node, dict) else np.asarray(node).tolist()

        return str(plain(self.many(row)))

    def rows(self, points: Any) -> tuple[np.ndarray, bool]:
        """The rows of some points, and whether `points` could be one point on its own."""
        in_order = self._in_order(points) if self.inputs else self._by_position(points)
        table, width = np.array(as_floats(in_order, "points"), float), self.width
        alone = table.ndim < 2 and table.size == width
        if alone or (table.ndim == 1 and (width == 1 or not table.size)):
            table = table.reshape(-1, width)
        if table.ndim != 2 or table.shape[1] != width:
            raise ValueError(f"points must have shape (n, {width}), or ({width},) for one, not {table.shape}.")
        require_finite(table, "points")
        for row, column in np.argwhere((table != self.fixed) & ~np.isnan(self.fixed)):
            if not could_be_rounded(table[row, column], self.fixed[column]):
                raise ValueError(
                    f"Input {self.column_names[column]!r} is held fixed at {self.fixed[column]}, so row {row}, where "
                    f"it is {table[row, column]}, is of another function."
                )
        return table[:, self.columns], alone

    def paired(self, rows: np.ndarray, values: list[Any]) -> list[Any]:
        """The values in the order of the rows.

        A simulator's table of results often repeats the inputs as columns, and may have been sorted or filled in as
        jobs ended. If those columns hold exactly these rows, they decide the order. Otherwise it is left as it is.
        """
        if len(values) > 1 and self.inputs and isinstance(values[0], dict):
            with contextlib.suppress(TypeError, ValueError):  # they do not
                own = self.rows(values)[0]
                theirs, ours = np.lexsort(own.T), np.lexsort(rows.T)
                if np.array_equal(own[theirs], rows[ours]):
                    return [values[place] for place in theirs[ours.argsort()]]
        return values

    def _by_position(self, points: Any) -> Any:
        """Unnamed inputs match only the columns that a table made from an array has: 0, 1, ... or column_0, ..."""
        if self.width == 1 or not (is_into_dataframe(points) or has_index(points)):
            return points
        columns = named_columns(points) if is_into_dataframe(points) else points
        labels = [str(label).removeprefix("column_") for label in columns.keys()]  # noqa: SIM118
        try:
            order = places(labels, list(map(str, range(self.width))), "points", "the inputs")
        except ValueError as error:
            raise ValueError(f"{error} Name the inputs, or to go by position, pass points as an array.") from None
        return np.asarray(points)[..., order]

    def _in_order(self, points: Any) -> Any:
        if isinstance(points, list | tuple):
            return [self._in_order(point) for point in points]
        points = aligned(points, row_labels(points), "a column of points", "the first")
        points = named_columns(points) if is_into_dataframe(points) else points
        found = [(_columns_of(each, points), self.fixed[columns]) for each, columns in _places(self.inputs)]
        if any(columns is None and np.isnan(fixed).any() for columns, fixed in found):
            raise ValueError(f"The inputs have names, so points must be a dict or table with {self.column_names}.")
        # A constant may be left out, or be given once for all the points.
        parts = [(fixed if columns is None else columns, not np.isnan(fixed).any()) for columns, fixed in found]
        shapes = {part.shape[:-1] for part, is_fixed in parts if part.ndim > 1 or not is_fixed}
        if len(shapes) > 1:
            raise ValueError(f"points must have one row for each point in every input, not {sorted(shapes)}.")
        shape = shapes.pop() if shapes else ()
        return np.concatenate([np.broadcast_to(part, shape + part.shape[-1:]) for part, _ in parts], axis=-1)


def _places(inputs: tuple[Input, ...]) -> Iterator[tuple[Input, slice]]:
    start = 0
    for each in inputs:
        yield each, slice(start, start := start + math.prod(each.shape))


def _columns_of(wanted: Input, points: Any) -> np.ndarray | None:
    """In shape (..., its columns): from under its name, or from a table's columns such as `x[0]` or `soil.c`."""
    if not hasattr(points, "keys"):
        return None
    if wanted.path[0] not in points:
        names = list(map(str, wanted.column_names))
        is_there = all(name in points for name in names)
        return as_floats([np.asarray(points[name]) for name in names], "points").T if is_there else None
    try:
        found = np.asarray(functools.reduce(operator.getitem, wanted.path, points))
    except (KeyError, IndexError):
        return None
    values = as_floats(found.tolist() if found.dtype == object else found, "points")  # a table's cells may be arrays
    lacks_its_axis = wanted.shape == (1,) and values.shape[-1:] != (1,)
    return wanted.as_columns(values[..., None] if lacks_its_axis else values)
