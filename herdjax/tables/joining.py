"""Rows copied out of a batch, and batches joined end to end, in the container that they came in."""

import copy
import sys
from typing import Any

import jax
import narwhals as nw
import numpy as np
from scipy import sparse

from herdjax.tables.containers import Tabular, Tree, container
from herdjax.tables.dtypes import alike_arrays
from herdjax.tables.field import Container, on_host
from herdjax.tables.frames import joined_frames
from herdjax.tables.labelled import Labelled
from herdjax.tables.labels import aligned_axes
from herdjax.tables.records import Records

_OBJECT_BYTES = 64  # a small Python object and the pointer to it
_WEIGHED_RECORDS = 64  # enough to tell the size of the rest


def copied(source: Container, start: int, stop: int) -> Any:
    """Some rows, on the host. They share no memory with the batch, whose maker may write the next one over it."""
    if isinstance(source, Tabular) and source.native.implementation.is_pandas_like():
        rows = source.native.to_native().iloc[start:stop].copy()  # `take` of every row would give a view
        return rows.set_axis(rows.index.copy(deep=True))
    if isinstance(source, Tree):
        leaves = [leaf if sparse.issparse(leaf) else on_host(leaf, "A stream") for leaf in source.leaves]
        return source.with_leaves([leaf[start:stop].copy() for leaf in leaves])
    rows = source.take(np.arange(start, stop))
    return rows if isinstance(source, Tabular) else copy.deepcopy(rows)


def joined(parts: list[Any]) -> Any:
    """Parts that a `Schema` has passed, with the first one's order of columns and dtypes that hold all the values."""
    if len(parts) == 1:
        return parts[0]
    first = container(parts[0])
    if isinstance(first, Tabular):
        return joined_frames(parts)
    if isinstance(first, Tree):
        leaves = zip(*(Tree(part, chains=False).leaves for part in parts), strict=True)
        return first.with_leaves(map(_joined_arrays, first.names, leaves))
    if isinstance(first, Labelled):
        return _joined_labelled(parts, first)
    if isinstance(parts[0], np.ndarray):
        return _joined_structured(parts)
    return type(parts[0])(record for part in parts for record in part)


def on_devices(source: Container) -> np.ndarray:
    """Whether each leaf is a JAX array."""
    return np.array([isinstance(leaf, jax.Array) for leaf in source.leaves] if isinstance(source, Tree) else [], bool)


def moved_to_devices(data: Any, devices: np.ndarray) -> Any:
    source = Tree(data, chains=False)
    return source.with_leaves([jax.device_put(x) if on else x for x, on in zip(source.leaves, devices, strict=True)])


def held_bytes(source: Container) -> float:
    """About how much memory the rows take, with the columns that are not matched."""
    if isinstance(source, Tabular):
        frame = source.native.to_frame() if isinstance(source.native, nw.Series) else source.native
        is_arrow = frame.implementation.is_pyarrow()  # whose own estimate fails on views in some releases
        return frame.to_native().get_total_buffer_size() if is_arrow else frame.estimated_size()
    if isinstance(source, Records) and not isinstance(source.records, np.ndarray):
        some = source.records[:_WEIGHED_RECORDS]
        return source.row_shape[0] / len(some) * sum(map(_object_bytes, jax.tree.leaves(list(map(dict, some)))))
    arrays = source.leaves if isinstance(source, Tree) else [field.values for field in source.fields()]
    return sum(np.prod(x.shape) * (_OBJECT_BYTES if x.dtype == object else x.dtype.itemsize) for x in arrays)


def _object_bytes(cell: Any) -> int:
    return _OBJECT_BYTES + sys.getsizeof(cell)


def _joined_arrays(name: str, arrays: tuple[Any, ...]) -> Any:
    if any(map(sparse.issparse, arrays)):
        return sparse.vstack(arrays, "csr")
    return np.concatenate(alike_arrays(name, list(map(np.asarray, arrays))))


def _joined_structured(parts: list[Any]) -> Any:
    columns = {name: _joined_arrays(name, tuple(part[name] for part in parts)) for name in parts[0].dtype.names}
    dtype = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    concatenate = np.ma.concatenate if any(map(np.ma.is_masked, parts)) else np.concatenate
    return concatenate([part[list(columns)].astype(dtype) for part in parts])


def _joined_labelled(parts: list[Any], first: Labelled) -> Any:
    import xarray as xr

    if first.groups:
        raise TypeError(f"{type(parts[0]).__name__} objects cannot be joined. Pass the posterior of each.")
    datasets = [aligned_axes(part, first.data, "A later part", "the first", rows=False) for part in parts]
    for name in first.variables:
        arrays = alike_arrays(name, [data if first.lone else data[name] for data in datasets])
        datasets = [x if first.lone else data.assign({name: x}) for data, x in zip(datasets, arrays, strict=True)]
    # What has no rows in a part, such as its chain or its station, runs along the rows if the parts differ in it.
    variables: dict[str, Any] = {} if first.lone else {"data_vars": "different"}
    return xr.concat(datasets, first.dims[0], coords="different", compat="equals", join="exact", **variables)
