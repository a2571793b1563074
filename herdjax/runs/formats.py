"""Values in the user's containers, and as rows of numbers."""

import collections
import contextlib
import functools
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from narwhals.dependencies import is_into_dataframe

from herdjax.numerics.checks import as_floats, require_finite
from herdjax.tables import named_columns
from herdjax.tables.batches import is_a
from herdjax.tables.labels import aligned
from herdjax.tables.results import without_labels


def split_values(values: Any, count: int, labels: Any, *, alone: bool = False) -> list[Any]:
    """One value for each of `count` points, from a sequence of values or a pytree of arrays with a row for each.

    `labels` are the points', as `aligned` takes them. If the point came `alone`, so may its value.
    """

    def columns_of(part: Any) -> Any:
        is_dataset = is_a(part, "xarray", "Dataset")
        return dict(part) if is_dataset else named_columns(part) if is_into_dataframe(part) else part

    def is_list(node: Any) -> bool:
        return isinstance(node, list)

    if is_list(values) or (type(values) is tuple and all(map(np.isscalar, values))):
        each = list(values)
    elif alone and not all(np.shape(part)[:1] == (1,) for part in jax.tree.leaves(values, is_leaf=is_list)):
        each = []
    else:
        in_order = values if alone else aligned(values, labels, "values", "points")
        columns, structure = jax.tree.flatten(jax.tree.map(columns_of, in_order, is_leaf=is_list), is_leaf=is_list)
        # The rows of a DataArray keep their coordinates.
        columns = [each if is_a(each, "xarray", "DataArray") else _as_numbers(each, "values") for each in columns]
        has_rows = bool(columns) and all(column.shape[:1] == (count,) for column in columns)
        each = [jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True)] if has_rows else []
    if len(each) == count:
        return each
    if alone:
        return [values]
    raise ValueError(
        f"values must hold one value for each of the {count} points: a list of {count}, or arrays with {count} rows."
    )


class ValueFormat(NamedTuple):
    """The structure that every value of a study has."""

    example: Any  # a pytree with the same shapes, filled with real or complex zeros
    coordinates: str = ""  # a digest of those of its labelled arrays, once a value has had any
    is_rebuilt: bool = False  # from a file, which cannot hold the user's own classes

    @classmethod
    def of(cls, value: Any) -> Self:
        example = jax.tree.map(lambda leaf: np.zeros_like(leaf), _as_arrays(without_labels(value)[0]))
        if not sum(leaf.size for leaf in jax.tree.leaves(example)):
            raise ValueError(f"The value is {value!r}, which holds no numbers. Does the function return its result?")
        return cls(example)

    def read(self, value: Any) -> tuple[Self, np.ndarray]:
        """This format, with whatever the value adds to it, and the value as a vector."""
        expected = self.shapes
        # Where the first value was an array, a later one's names can only be checked to keep their order.
        readings = (without_labels(value, names_as_keys=as_keys) for as_keys in (True, False))
        tree, coordinates = next((each for each in readings if _shapes(each[0]) == expected), (None, ""))
        if tree is None:
            found = _shapes(without_labels(value)[0])
            raise ValueError(f"Every value must have the first one's shapes, {expected}, not {found}.")
        if coordinates and self.coordinates not in ("", coordinates):
            raise ValueError(
                "Its labels differ from those of earlier values, or are in another order. Return the same labels in "
                "one order each time, as with sort_index(), or to go by position, return an array."
            )
        leaves = _by_name(tree := _as_arrays(tree))
        for name, leaf in leaves.items():
            require_finite(leaf, name)
        row, example = np.concatenate([leaves[name].ravel() for name in expected]), self.example
        if self.is_rebuilt and list(leaves) == list(expected):
            example = jax.tree.unflatten(jax.tree.structure(tree), jax.tree.leaves(example))
        return type(self)(example, coordinates or self.coordinates).widened(row), row

    def joined(self, other: Self) -> Self:
        """With what another process has learnt of the same values."""
        if list(other.shapes.items()) != list(self.shapes.items()):
            raise ValueError("It holds values of another structure.")
        if other.coordinates and self.coordinates not in ("", other.coordinates):
            raise ValueError("It holds values with other labels.")
        leaves, structure = jax.tree.flatten(self.example)
        example = jax.tree.unflatten(structure, map(_widest, leaves, jax.tree.leaves(other.example)))
        return self._replace(example=example, coordinates=self.coordinates or other.coordinates)

    def widened(self, row: np.ndarray) -> Self:
        """The same, but complex wherever this flattened value is. An output may be real at first, as 0 is."""
        if not row.imag.any():
            return self
        parts = type(self)(jax.tree.map(np.real, self.example)).unflatten(row.imag)
        example = jax.tree.map(lambda leaf, part: leaf.astype(complex) if part.any() else leaf, self.example, parts)
        return self._replace(example=example)

    def unflatten(self, rows: np.ndarray) -> Any:
        """One value from a vector, or a pytree of arrays with a row for each of several."""
        leaves, structure = jax.tree.flatten(self.example)
        parts = np.split(rows.copy(), np.cumsum([leaf.size for leaf in leaves[:-1]], dtype=int), axis=-1)
        parts = [part if np.iscomplexobj(leaf) else part.real for part, leaf in zip(parts, leaves, strict=True)]
        shaped = (part.reshape(rows.shape[:-1] + leaf.shape)[()] for part, leaf in zip(parts, leaves, strict=True))
        return jax.tree.unflatten(structure, shaped)

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*{leaf.dtype for leaf in jax.tree.leaves(self.example)})

    @property
    def size(self) -> int:
        """How many real numbers it holds."""
        return sum(leaf.size * (1 + np.iscomplexobj(leaf)) for leaf in jax.tree.leaves(self.example))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return _shapes(self.example)

    def describe(self) -> Any:
        """The structure as JSON."""
        return _describe(self.example) | {"coordinates": self.coordinates}

    @classmethod
    def rebuild(cls, description: Any) -> Self:
        return cls(_rebuild(description), description.get("coordinates", ""), is_rebuilt=True)


def _widest(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first.astype(np.result_type(first, second))


def _shapes(value: Any) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in _by_name(_as_arrays(value)).items()}


def _as_arrays(value: Any) -> Any:
    def is_array(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(x, numbers.Number | np.generic) or is_array(x) for x in node)

    return jax.tree.map(lambda leaf: _as_numbers(leaf, "A value"), value, is_leaf=is_array)


def _as_numbers(leaf: Any, name: str) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):  # as_floats says what is wrong
        if np.iscomplexobj(leaf):
            return np.ma.filled(np.ma.asarray(leaf, complex), np.nan)
    return np.asarray(as_floats(leaf, name), float)


def _by_name(tree: Any) -> dict[str, np.ndarray]:
    def text(entry: Any) -> str:
        key = _key(entry)
        # Older files hold other keys as text, in which a NumPy number reads np.float64(0.5).
        return repr(int(key) if isinstance(key, int) else re.sub(r"np\.\w+\((.*?)\)", r"\1", str(key)))

    paths = jax.tree.leaves_with_path(tree)
    return {"value" + "".join(f"[{text(entry)}]" for entry in path): leaf for path, leaf in paths}


def _key(entry: Any) -> Any:
    return _plain_key(next(getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)))


def _plain_key(key: Any) -> Any:
    """As JSON can hold it, and back again: JSON turns a tuple into a list."""
    if isinstance(key, tuple | list):
        return tuple(map(_plain_key, key))
    key = key.item() if isinstance(key, np.number | np.bool_) else key
    if key is None or type(key) in (bool, float):
        return key
    return int(key) if isinstance(key, numbers.Integral) else str(key)


def _describe(node: Any) -> Any:
    if node is None or isinstance(node, np.ndarray):
        return None if node is None else {"shape": node.shape} | ({"complex": True} if np.iscomplexobj(node) else {})
    paths = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    items = [[_key(path[0]), _describe(child)] for path, child in paths]
    if type(node) in (list, tuple):
        return {"kind": type(node).__name__, "items": items}
    # A class cannot be saved without pickling it. Its attributes come back as those of a named tuple.
    fields = [key for key, _ in items if isinstance(key, str) and key.isidentifier() and not key.startswith("_")]
    return {"kind": "dict" if isinstance(node, Mapping) or len(fields) < len(items) else "record", "items": items}


def _rebuild(description: Any) -> Any:
    if description is None or "shape" in description:
        return (
            None
            if description is None
            else np.zeros(description["shape"], complex if "complex" in description else float)
        )
    items = {_plain_key(key): _rebuild(child) for key, child in description["items"]}
    if description["kind"] == "record":
        return _record(tuple(items), tuple(items.values()))
    if description["kind"] == "dict":  # JAX sorts a plain dict's keys, which must not change the order of the outputs
        with contextlib.suppress(TypeError):  # keys of several types may have no order
            if list(items) == sorted(items):
                return items
        return collections.OrderedDict(items)
    return {"list": list, "tuple": tuple}[description["kind"]](items.values())


def _record(fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _record_type(fields)(*items)


@functools.cache
def _record_type(fields: tuple[str, ...]) -> type:
    def reduce(self: Any) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return _record, (fields, tuple(self))

    return type("Value", (collections.namedtuple("Value", fields),), {"__slots__": (), "__reduce__": reduce})
