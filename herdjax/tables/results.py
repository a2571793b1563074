"""One value of a function, with its labelled parts as dicts and plain arrays."""

import hashlib
from typing import Any

import jax
import narwhals as nw
import numpy as np
from narwhals.dependencies import is_pandas_like_series

from herdjax.tables.batches import as_table, is_a
from herdjax.tables.labels import column_labels, has_index


def without_labels(value: Any, *, names_as_keys: bool = True) -> tuple[Any, str]:
    """The value as a pytree, and a digest of its coordinates, which is empty if it has none.

    Names, such as a table's columns or a text index, become the keys of a dict. Coordinates, such as the times along
    a curve, leave an array as it is, so two values can be compared only if their digests agree.
    """
    coordinates: list[Any] = []

    def plain(part: Any) -> Any:
        if is_a(part, "xarray", "Dataset"):
            return {name: plain(part[name]) for name in sorted(part, key=str)}
        columns = column_labels(part)
        if names_as_keys and columns and all(isinstance(name, str) for name in columns):
            frame = nw.from_native(as_table(part), eager_only=True)
            return {name: plain(frame[name].to_native()) for name in sorted(columns)}
        is_named = is_pandas_like_series(part) and all(isinstance(name, str) for name in part.index)
        if names_as_keys and is_named and part.index.is_unique:
            return dict(part.items())
        if is_a(part, "xarray", "DataArray"):
            axes: Any = [part.dims, *map(part.get_index, part.dims)]
        elif not (axes := part.axes if has_index(part) else columns and [columns]):
            return part
        coordinates.extend(list(map(str, labels)) for labels in axes)
        return np.asarray(part)

    tree = jax.tree.map(plain, value)
    return tree, hashlib.sha256(repr(coordinates).encode()).hexdigest()[:16] if coordinates else ""
