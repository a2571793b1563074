"""Tables held a row at a time: a list of dicts, or a structured NumPy array."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np

from herdjax.tables.field import Field, Reduction, as_field, on_host, stack
from herdjax.tables.missing import blanks, is_blank


class Records:
    """A key that a record lacks is a missing value, and a nested dict gives columns such as `address.city`."""

    allows_missing = True

    def __init__(self, records: Any, chains: bool) -> None:
        if chains:
            raise ValueError("chains=True is for arrays with (chain, draw) axes, and records have only rows.")
        self.records = records
        self.row_shape: tuple[int, ...] = (len(records),)

    def _columns(self) -> dict[str, np.ndarray]:
        if isinstance(self.records, np.ndarray):
            columns = {name: self.records[name] for name in self.records.dtype.names or ()}
            return {k: _column(k, x.tolist()) if np.ma.is_masked(x) else np.asarray(x) for k, x in columns.items()}
        for place, record in enumerate(self.records):
            if not isinstance(record, Mapping):
                raise TypeError(f"Row {place} is a {type(record).__name__}, but the rows before it are dicts.")
        rows = [flat_record(record) for record in self.records]
        names = sorted({name for row in rows for name in row})  # as for a pytree, the order of keys plays no part
        return {name: _column(name, [row.get(name) for row in rows]) for name in names}

    def fields(self) -> list[Field]:
        return [as_field(name, values) for name, values in self._columns().items()]

    def take(self, indices: Any) -> Any:
        indices = on_host(indices, "Records")
        if isinstance(self.records, np.ndarray):
            return self.records[indices]
        return type(self.records)(self.records[index] for index in indices)

    def map_rows(self, f: Callable[[Any], Any]) -> Any:
        return stack([f(record) for record in self.records])

    def reduce(self, f: Reduction, levels: Any = None) -> Any:
        return {name: f(name, values) for name, values in self._columns().items()}


def is_records(data: Any) -> bool:
    """A list of dicts that hold only arrays, such as a network's layers, is a pytree instead."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None and data.ndim == 1
    if type(data) not in (list, tuple) or not data or not isinstance(data[0], Mapping):
        return False
    cells = (cell for record in data if isinstance(record, Mapping) for _, cell in _cells(record))
    return any(cell is not None and jax.tree_util.all_leaves([cell]) and np.ndim(cell) == 0 for cell in cells)


def flat_record(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Its cells by their full names, such as `address.city`."""
    return dict(_cells(record))


def _cells(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, cell in record.items():
        if isinstance(cell, Mapping):
            yield from _cells(cell, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", cell


def _column(name: str, cells: list[Any]) -> np.ndarray:
    if any(isinstance(cell, jax.Array) for cell in cells):
        on_host(cells[0], "Records")
    first = next((cell for cell in cells if not is_blank(cell)), None)
    if isinstance(first, list | tuple | np.ndarray | jax.Array):
        try:
            return np.array([np.full(np.shape(first), np.nan) if is_blank(cell) else cell for cell in cells])
        except ValueError:
            raise ValueError(f"The rows of {name!r} differ in length. Give every row the same columns.") from None
    values = np.fromiter(cells, object, len(cells))
    missing = blanks(values)
    if isinstance(first, np.datetime64 | np.timedelta64):
        return np.array([type(first)("NaT") if blank else cell for cell, blank in zip(cells, missing, strict=True)])
    if all(isinstance(cell, Real | np.bool_) for cell in values[~missing]):
        return np.where(missing, np.nan, values).astype(np.float64)
    return np.where(missing, np.array(None), values)
