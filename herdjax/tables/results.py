"""One value of a function, with its labelled parts as dicts and plain arrays."""

import hashlib
from typing import Any

import jax
import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_pandas_like_series

from herdjax.tables.batches import is_a
from herdjax.tables.labels import are_positions, has_index


def without_labels(value: Any, *, names_as_keys: bool = True) -> tuple[Any, str]:
    """The value as a pytree, and a digest of its coordinates, which is empty if it has none.

    Names, such as a table's columns or a text index, become the keys of a dict. Coordinates, such as the times along
    a curve, leave an array as it is, so two values can be compared only if their digests agree.
    """
    coordinates: list[Any] = []

    def axis_order(labels: Any) -> Any:
        if are_positions(labels):
            return labels.argsort()
        coordinates.append(list(map(str, labels)))
        return slice(None)

    def plain(part: Any) -> Any:
        if is_a(part, "xarray", "Dataset"):
            return {name: plain(part[name]) for name in sorted(part, key=str)}
        if is_a(part, "xarray", "DataArray"):
            coordinates.append(list(map(str, part.dims)))
            return np.asarray(part.isel({dim: axis_order(part.get_index(dim)) for dim in part.dims}))
        if is_into_dataframe(part):
            frame = nw.from_native(part, eager_only=True)
            if names_as_keys and all(isinstance(name, str) for name in frame.columns):
                return {name: plain(frame[name].to_native()) for name in sorted(frame.columns)}
            if not has_index(part):
                coordinates.append(frame.columns)
                return frame.to_numpy()
            return np.asarray(part.iloc[axis_order(part.index)].iloc[:, axis_order(part.columns)])
        if not is_pandas_like_series(part):
            return part
        if names_as_keys and part.index.is_unique and all(isinstance(name, str) for name in part.index):
            return dict(part.items())
        return np.asarray(part.iloc[axis_order(part.index)])

    tree = jax.tree.map(plain, value)
    return tree, hashlib.sha256(repr(coordinates).encode()).hexdigest()[:16] if coordinates else ""
