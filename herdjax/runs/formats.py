"""Values in the user's containers, and as rows of numbers."""

import collections
import contextlib
import functools
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from narwhals.dependencies import is_into_dataframe

from herdjax.numerics.checks import as_floats, require_finite
from herdjax.tables import named_columns


def split_values(values: Any, count: int, alone: bool) -> list[Any]:
    """One value for each of `count` points, from a sequence of values or a pytree of arrays with a row for each."""
    if is_into_dataframe(values):
        values = named_columns(values)
    if isinstance(values, list) or (type(values) is tuple and all(map(np.isscalar, values))):
        each = list(values)
    else:
        columns, structure = jax.tree.flatten(values, is_leaf=lambda node: isinstance(node, list))
        columns = [_as_numbers(column, "values") for column in columns]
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
    """The structure of one value: a pytree with the same shapes, filled with real or complex zeros."""

    example: Any

    @classmethod
    def of(cls, value: Any) -> Self:
        example = jax.tree.map(lambda leaf: np.zeros_like(leaf), _as_arrays(value))
        if not sum(leaf.size for leaf in jax.tree.leaves(example)):
            raise ValueError(f"The value is {value!r}, which holds no numbers. Does the function return its result?")
        return cls(example)

    def flatten(self, value: Any) -> np.ndarray:
        leaves, expected = _by_name(_as_arrays(value)), _by_name(self.example)
        shapes, expected_shapes = ({name: leaf.shape for name, leaf in tree.items()} for tree in (leaves, expected))
        if shapes != expected_shapes:
            raise ValueError(f"Every value must have the first one's shapes, {expected_shapes}, not {shapes}.")
        for name, leaf in leaves.items():
            require_finite(leaf, name)
        return np.concatenate([leaves[name].ravel() for name in expected])

    def widened(self, row: np.ndarray) -> Self:
        """The same, but complex wherever this flattened value is. An output may be real at first, as 0 is."""
        if not row.imag.any():
            return self
        parts = type(self)(jax.tree.map(np.real, self.example)).unflatten(row.imag)
        return type(self)(
            jax.tree.map(lambda leaf, part: leaf.astype(complex) if part.any() else leaf, self.example, parts)
        )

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

    def describe(self, *, as_real: bool = False) -> Any:
        """The structure as JSON."""
        return _describe(jax.tree.map(np.real, self.example) if as_real else self.example)

    @classmethod
    def rebuild(cls, description: Any) -> Self:
        return cls(_rebuild(description))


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
    paths = jax.tree.leaves_with_path(tree)
    return {"value" + "".join(f"[{_key(entry)!r}]" for entry in path): leaf for path, leaf in paths}


def _key(entry: Any) -> str | int:
    key = next(getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field))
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
    items = {key: _rebuild(child) for key, child in description["items"]}
    if description["kind"] == "record":
        return _record(tuple(items), tuple(items.values()))
    if description["kind"] == "dict":  # JAX sorts a plain dict's keys, which must not change the order of the outputs
        is_sorted = len(set(map(type, items))) < 2 and list(items) == sorted(items)
        return items if is_sorted else collections.OrderedDict(items)
    return {"list": list, "tuple": tuple}[description["kind"]](items.values())


def _record(fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _record_type(fields)(*items)


@functools.cache
def _record_type(fields: tuple[str, ...]) -> type:
    def reduce(self: Any) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return _record, (fields, tuple(self))

    return type("Value", (collections.namedtuple("Value", fields),), {"__slots__": (), "__reduce__": reduce})
