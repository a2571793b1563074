"""One view of the containers users have: arrays, lists, pytrees of draws, and DataFrames."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np

from herdjax.numerics.checks import is_traced
from herdjax.numerics.sharding import take_rows, with_automatic_axes
from herdjax.tables.text import check_header, check_split


class Field(NamedTuple):
    """One leaf of a pytree or one column of a frame, flattened to (rows, len(names))."""

    names: list[str]
    values: Any
    categorical: bool = False


class Frame:
    """A DataFrame or Series of any library that narwhals reads."""

    def __init__(self, native: nw.DataFrame | nw.Series, chains: bool) -> None:
        if chains:
            raise ValueError("chains=True is for arrays with (chain, draw) axes, and a DataFrame has only rows.")
        self.native = native
        self.row_shape: tuple[int, ...] = (len(native),)
        self.series = [native] if isinstance(native, nw.Series) else list(native.iter_columns())

    def fields(self) -> list[Field]:
        if self.series:
            check_header(str(self.series[0].name), nw.maybe_get_index(self.native))
        fields = []
        for series in self.series:
            values = series.to_numpy()
            if values.dtype == object:
                values = np.where(series.is_null().to_numpy(), np.array(None), values)
            if isinstance(self.native, nw.DataFrame) and len(values):
                check_split(str(series.name), values[0], alone=len(self.series) == 1)
            field = _flatten("data" if series.name is None else str(series.name), values, 1)
            fields.append(field._replace(categorical=series.dtype in (nw.Categorical, nw.Enum)))
        if len(fields) > 1 and all(field.values.dtype == object for field in fields):
            # A missing label is a label, so no column would object to a row that is missing altogether.
            empty = np.all([np.equal(field.values[:, 0], None) for field in fields], axis=0)  # type: ignore[call-overload]
            if empty.any():
                raise ValueError(
                    f"Row {empty.argmax()} is empty in column {fields[0].names[0]!r} and all others: drop it."
                )
        return fields

    def take(self, indices: Any) -> Any:
        if is_traced(indices):
            raise TypeError(
                "A DataFrame cannot be compressed under jit or vmap. Pass arrays, or call compress outside."
            )
        return self.native[np.asarray(indices)].to_native()

    def map_rows(self, f: Callable[[Any], Any]) -> Any:
        rows = self.native.to_list() if isinstance(self.native, nw.Series) else self.native.iter_rows(named=True)
        return _stack([f(row) for row in rows])


class Tree:
    """An array, or a pytree of arrays that share their leading axis (or their two leading axes, chain and draw)."""

    def __init__(self, data: Any, chains: bool) -> None:
        if isinstance(data, Mapping) and jax.tree_util.all_leaves([data]):
            data = dict(data)  # such as the xarray Dataset of an ArviZ posterior
        same_length_rows = isinstance(data, list) and len({getattr(row, "shape", None) for row in data}) == 1
        is_array = same_length_rows and hasattr(data[0], "shape")
        leaves, structure = jax.tree.flatten_with_path(data, is_leaf=lambda x: is_array or _is_nested_list(x))
        self.structure: Any = structure
        self.names = [jax.tree_util.keystr(path, simple=True, separator=".") or "data" for path, _ in leaves]
        self.listed = [isinstance(leaf, list | tuple) for _, leaf in leaves]
        self.leaves = [_as_array(name, leaf) for name, (_, leaf) in zip(self.names, leaves, strict=True)]
        self.axes = 2 if chains else 1
        self.row_shape: tuple[int, ...] = self.leaves[0].shape[: self.axes] if self.leaves else (0,)
        for name, leaf in zip(self.names, self.leaves, strict=True):
            if leaf.ndim < self.axes:
                wanted = "(chain, draw) axes" if chains else "an axis of rows"
                raise ValueError(f"{name!r} has shape {leaf.shape}, but every array must start with {wanted}.")
            if leaf.shape[: self.axes] != self.row_shape:
                raise ValueError(
                    f"{name!r} has shape {leaf.shape} and {self.names[0]!r} has shape {self.leaves[0].shape}, "
                    "but every array must have the same rows."
                )

    def fields(self) -> list[Field]:
        return [_flatten(name, leaf, self.axes) for name, leaf in zip(self.names, self.leaves, strict=True)]

    def take(self, indices: Any) -> Any:
        if is_traced(indices) or all(isinstance(leaf, jax.Array) for leaf in self.leaves):
            return self.structure.unflatten(_take_on_device(self.leaves, indices, self.axes))
        where = np.unravel_index(np.asarray(indices), self.row_shape)
        taken = [leaf[where] for leaf in self.leaves]
        return self.structure.unflatten(
            x.tolist() if listed else x for x, listed in zip(taken, self.listed, strict=True)
        )

    def map_rows(self, f: Callable[[Any], Any]) -> Any:
        if all(isinstance(leaf, jax.Array) for leaf in self.leaves):
            return jax.vmap(f)(self.structure.unflatten(self.leaves))
        return _stack([f(self.structure.unflatten(row)) for row in zip(*self.leaves, strict=True)])


def container(data: Any, chains: bool = False) -> Frame | Tree:
    """`data` as rows: `fields` reads its columns, `take` returns some rows in its own container."""
    native = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(native, nw.LazyFrame):
        raise TypeError("data is a lazy frame. Collect it first.")
    return Frame(native, chains) if isinstance(native, nw.DataFrame | nw.Series) else Tree(data, chains)


def named_columns(data: Any, chains: bool = False) -> dict[str, np.ndarray]:
    """Every column as a 1-D NumPy array of its own dtype (objects for labels), under a name such as `theta[2]`."""
    fields = container(data, chains).fields()
    return {name: values for f in fields for name, values in zip(f.names, np.asarray(f.values).T, strict=True)}


def _is_nested_list(x: Any) -> bool:
    """Whether x is a literal such as [[1, 2], [3, 4]], which is one array rather than a pytree of scalars."""
    return isinstance(x, list | tuple) and (not x or _is_scalar(x[0]) or _is_nested_list(x[0]))


def _is_scalar(x: Any) -> bool:
    return x is None or (jax.tree_util.all_leaves([x]) and np.ndim(x) == 0)


def _as_array(name: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, list) and leaf and isinstance(leaf[0], jax.Array):
        return jnp.stack(leaf)
    if np.ma.is_masked(leaf):
        raise ValueError(f"{name!r} has masked entries. Fill them, or drop their rows.")
    try:
        array = np.asarray(leaf)
    except ValueError:
        raise ValueError(f"The rows of {name!r} differ in length. Give every row the same columns.") from None
    # NumPy would turn the numbers that sit beside text in a list into text.
    return np.asarray(leaf, dtype=object) if array.dtype.kind == "U" and isinstance(leaf, list | tuple) else array


def _flatten(name: str, values: Any, axes: int) -> Field:
    names = [f"{name}{list(index)}" if index else name for index in np.ndindex(values.shape[axes:])]
    return Field(names, values.reshape(math.prod(values.shape[:axes]), len(names)))


def _stack(results: list[Any]) -> Any:
    stack: Any = jnp.stack if is_traced(results) else np.stack
    return jax.tree.map(lambda *values: stack(values), *results)


@jax.jit(static_argnums=2)
def _take_on_device(leaves: list[Any], indices: jax.Array, axes: int) -> list[jax.Array]:
    def take(indices: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        flat = (leaf.reshape(math.prod(leaf.shape[:axes]), *leaf.shape[axes:]) for leaf in leaves)
        return [take_rows(rows, indices).astype(rows.dtype) for rows in flat]

    return with_automatic_axes(take)(indices, *leaves)
