"""One view of the containers users have: arrays, lists, pytrees of draws, DataFrames, records and xarray."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
from scipy.sparse import issparse

from herdjax.numerics.checks import is_traced
from herdjax.numerics.memory import require_memory
from herdjax.numerics.padding import padded_size
from herdjax.numerics.programs import jitted_for
from herdjax.numerics.sharding import take_rows, with_automatic_axes
from herdjax.numerics.unstable import eager_float64
from herdjax.tables.batches import as_table, is_file, is_list_of_rows, is_stream
from herdjax.tables.field import Container, Field, Reduction, as_field, columns_of, on_host, stack
from herdjax.tables.frames import rows_at, values_of
from herdjax.tables.labelled import Labelled, is_labelled
from herdjax.tables.labels import aligned, aligned_axes, column_labels, has_index, row_labels
from herdjax.tables.records import Records, is_records
from herdjax.tables.text import check_header, check_split

_TAKEN_STEP = 256  # so many spare rows cost far less to fetch than a program does to compile


class Tabular:
    """A DataFrame or Series of any library that narwhals reads."""

    allows_missing = True

    def __init__(self, native: nw.DataFrame | nw.Series, chains: bool) -> None:
        if chains:
            raise ValueError("chains=True is for arrays with (chain, draw) axes, and a DataFrame has only rows.")
        self.native = native
        self.row_shape: tuple[int, ...] = (len(native),)
        columns = [native] if isinstance(native, nw.Series) else native.iter_columns()
        # NumPy has no integers so wide.
        self.series = [x.cast(nw.Float64) if x.dtype in (nw.Int128, nw.UInt128) else x for x in columns]

    def fields(self) -> list[Field]:
        fields = [
            as_field(_name(series), values_of(series))._replace(categorical=series.dtype in (nw.Categorical, nw.Enum))
            for series in self.series
        ]
        if fields and len(self.native) and isinstance(self.native, nw.DataFrame):
            index = nw.maybe_get_index(self.native)
            check_header(_name(self.series[0]), index)
            # Where rows split into more cells than the header does, pandas puts the first ones in the index.
            cells = [] if index is None else list(index[0]) if index.nlevels > 1 else [index[0]]
            cells += [cell for field in fields for cell in field.values[0]]
            first_row = "".join(cell for cell in cells if isinstance(cell, str))
            for series in self.series:
                check_split(_name(series), first_row, alone=len(self.series) == 1)
        return fields

    def take(self, indices: Any) -> Any:
        return rows_at(self.native, on_host(indices, "A DataFrame"))

    def reduce(self, f: Reduction, levels: Any = None) -> Any:
        results = [f(_name(series), values_of(series)) for series in self.series]
        if isinstance(self.native, nw.Series):
            return results[0]
        return dict(zip(self.native.columns, results, strict=True))

    def map_rows(self, f: Callable[[Any], Any]) -> Any:
        rows = self.native.to_list() if isinstance(self.native, nw.Series) else self.native.iter_rows(named=True)
        return stack([f(row) for row in rows])


class Tree:
    """An array, or a pytree of arrays that share their leading axis (or their two leading axes, chain and draw)."""

    allows_missing = False

    def __init__(self, data: Any, chains: bool) -> None:
        if isinstance(data, Mapping) and jax.tree_util.all_leaves([data]):
            data = dict(data)
        is_array = is_list_of_rows(data)
        leaves, structure = jax.tree.flatten_with_path(data, is_leaf=lambda x: is_array or _is_one_array(x))
        self.structure: Any = structure
        self.names = [jax.tree_util.keystr(path, simple=True, separator=".") or "data" for path, _ in leaves]
        self.listed = [isinstance(leaf, list | tuple) for _, leaf in leaves]
        parts = tuple(leaf for _, leaf in leaves)
        self.index = row_labels(parts)
        self.leaves = list(map(_as_array, self.names, parts if self.index is None else self._aligned(parts)))
        # The arrays do not keep the labels of a table's columns.
        self.columns = [column_labels(part) for part in parts]
        self.formats = [leaf.format if issparse(leaf) else None for _, leaf in leaves]
        if chains and any(self.formats):
            raise ValueError("chains=True is for arrays with (chain, draw) axes, and a sparse matrix has only rows.")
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

    def _aligned(self, parts: tuple[Any, ...]) -> list[Any]:
        """With their rows in the order of the first part that has labels."""
        indexes = dict(zip(self.names, map(row_labels, parts), strict=True))
        first = repr(next(name for name, index in indexes.items() if self.index.equals(index)))
        found = [aligned(part, self.index, repr(name), first) for name, part in zip(self.names, parts, strict=True)]
        moved = [name for name, old, new in zip(self.names, parts, found, strict=True) if new is not old]
        if moved and (plain := [name for name, index in indexes.items() if index is None]):
            raise ValueError(
                f"{moved[0]!r} and {first} are in different orders, and {plain[0]!r} has no index to say which it "
                "follows. Put them in one order."
            )
        return found

    def fields(self) -> list[Field]:
        return [as_field(name, leaf, self.axes) for name, leaf in zip(self.names, self._dense(), strict=True)]

    def take(self, indices: Any) -> Any:
        if any(self.formats):
            indices = on_host(indices, "A sparse matrix")
        on_device = all(isinstance(leaf, jax.Array) for leaf in self.leaves)
        if on_device and not is_traced((indices, self.leaves)) and all(len(x.devices()) == 1 for x in self.leaves):
            return self.structure.unflatten(_take_now(self.leaves, np.asarray(indices), self.axes))
        if is_traced(indices) or on_device:
            return self.structure.unflatten(_take_on_device(self.axes, indices, *self.leaves))
        where = np.unravel_index(np.asarray(indices), self.row_shape)
        return self.with_leaves(leaf[where[0] if issparse(leaf) else where] for leaf in self.leaves)

    def with_leaves(self, leaves: Iterable[Any]) -> Any:
        """The user's pytree with other arrays in it, each as the list or the sparse format that its own came in."""
        return self.structure.unflatten(
            leaf.asformat(form) if form else leaf.tolist() if listed else leaf
            for leaf, listed, form in zip(leaves, self.listed, self.formats, strict=True)
        )

    def map_rows(self, f: Callable[[Any], Any]) -> Any:
        if all(isinstance(leaf, jax.Array) for leaf in self.leaves):
            return jax.vmap(f)(self.structure.unflatten(self.leaves))
        return stack([f(self.structure.unflatten(row)) for row in zip(*self._dense(), strict=True)])

    def reduce(self, f: Reduction, levels: Any = None) -> Any:
        return self.structure.unflatten(map(f, self.names, self._dense()))

    def _dense(self) -> list[Any]:
        for leaf in filter(issparse, self.leaves):
            require_memory(
                math.prod(leaf.shape),
                f"A dense copy of a sparse matrix of shape {leaf.shape}",
                "Reduce its columns first, as with a truncated SVD, and take its rows at summary.indices",
            )
        return [leaf.toarray() if issparse(leaf) else leaf for leaf in self.leaves]


def container(data: Any, chains: bool = False) -> Container:
    """`data` as rows: `fields` reads its columns, `take` returns some rows in its own container."""
    if is_labelled(data):
        return Labelled(data, chains)
    if is_records(data):
        return Records(data, chains)
    if is_file(data):
        raise TypeError(
            f"Expected rows, but got the {type(data).__name__} {data!r:.60}. Open a file with a reader, such as "
            "pl.scan_parquet(path), pyarrow.dataset.dataset(path) or pd.read_csv(path, chunksize=100_000)."
        )
    if is_stream(data):
        raise TypeError(
            f"Only the data of compress can be read in batches, and this is a {type(data).__name__}. Collect it, or "
            "pass assign one batch at a time. To judge n by quality, compress a random part that fits in memory."
        )
    if isinstance(data, list) and data and all(hasattr(type(part), "columns") for part in data):
        raise TypeError(
            "A list is rows, but this one holds tables. If they are batches, pass iter(tables) to compress; if each "
            "is one row, np.stack(tables); if they lie side by side, tuple(tables)."
        )
    if nw.dependencies.is_pandas_like_dataframe(data) and data.columns.has_duplicates:
        name = data.columns[data.columns.duplicated()][0]
        raise ValueError(f"More than one column is named {name!r}. Rename or drop the others.")
    native = nw.from_native(as_table(data), pass_through=True, allow_series=True)
    if isinstance(native, nw.LazyFrame):
        raise TypeError(
            f"data is a lazy frame of {native.implementation}. Pass an iterator of its batches, such as a PyArrow "
            "RecordBatchReader, or compress each partition and join the summaries with hj.merge."
        )
    return Tabular(native, chains) if isinstance(native, nw.DataFrame | nw.Series) else Tree(data, chains)


def named_columns(data: Any, chains: bool = False) -> dict[str, np.ndarray]:
    """Every column as a 1-D NumPy array of its own dtype (objects for labels), under a name such as `theta[2]`."""
    return columns_of(container(data, chains).fields())


def _name(series: nw.Series) -> str:
    return "data" if series.name is None else str(series.name)


def _is_one_array(x: Any) -> bool:
    return _is_nested_list(x) or hasattr(type(x), "todense")  # JAX's sparse arrays are pytrees of their entries


def _is_nested_list(x: Any) -> bool:
    """Whether x is a literal such as [[1, 2], [3, 4]], which is one array rather than a pytree of scalars."""
    return isinstance(x, list | tuple) and (not x or _is_scalar(x[0]) or _is_nested_list(x[0]))


def _is_scalar(x: Any) -> bool:
    return x is None or (jax.tree_util.all_leaves([x]) and np.ndim(x) == 0)


def _as_array(name: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    if issparse(leaf):
        return leaf.tocsr()
    if hasattr(leaf, "todense"):
        raise TypeError(f"{name!r} is a {type(leaf).__name__}. Pass its todense(), or a SciPy sparse matrix.")
    if isinstance(leaf, list) and leaf and isinstance(leaf[0], jax.Array):
        return jnp.stack(leaf)
    if isinstance(leaf, list) and leaf and has_index(leaf[0]):
        leaf = [aligned_axes(row, leaf[0], f"Row {place} of {name!r}", "row 0") for place, row in enumerate(leaf)]
    if np.ma.is_masked(leaf):
        raise ValueError(f"{name!r} has masked entries. Fill them, or drop their rows.")
    try:
        array = np.asarray(leaf)
    except ValueError:
        raise ValueError(f"The rows of {name!r} differ in length. Give every row the same columns.") from None
    # NumPy would turn the numbers that sit beside text in a list into text.
    return np.asarray(leaf, dtype=object) if array.dtype.kind == "U" and isinstance(leaf, list | tuple) else array


def _take_now(leaves: list[jax.Array], indices: np.ndarray, axes: int) -> list[jax.Array]:
    """The indices are padded, and the rows trimmed on the host, so that nearby counts share a program."""
    with eager_float64():
        taken = _take_on_device(axes, np.resize(indices, padded_size(len(indices), _TAKEN_STEP)), *leaves)
        devices = [rows.sharding if rows.committed else None for rows in taken]
        return jax.device_put([np.asarray(rows)[: len(indices)] for rows in taken], devices)


def _take_on_device(axes: int, *arrays: Any) -> list[jax.Array]:
    return jitted_for(_take_rows, (axes,), arrays)(*arrays)


def _take_rows(axes: int, indices: jax.Array, *leaves: Any) -> list[jax.Array]:
    def take(indices: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        flat = (leaf.reshape(math.prod(leaf.shape[:axes]), *leaf.shape[axes:]) for leaf in leaves)
        return [take_rows(rows, indices).astype(rows.dtype) for rows in flat]

    return with_automatic_axes(take)(indices, *leaves)
