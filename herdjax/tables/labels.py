"""The one rule for labelled data: it is matched by its labels, or refused by name.

Labels are a pandas index, a table's column names or an xarray coordinate. An index of 0 to n - 1, in order, is what
pandas gives to data that has none, so it counts as no labels.

`aligned` orders rows, `aligned_axes` columns and other axes, and `square_matrix` a table of correlations.
"""

from collections.abc import Sequence
from typing import Any

import jax
import narwhals as nw
import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

from herdjax.tables.batches import as_table, is_a
from herdjax.tables.labelled import Labelled, is_labelled, matched_group

_LISTED = 4  # labels in an error


def has_index(data: Any) -> bool:
    return is_pandas_like_dataframe(data) or is_pandas_like_series(data)


def row_labels(data: Any) -> Any:
    """The pandas Index of the rows, default or not, or None. In a pytree, the first that is not the default."""
    indexes = [index for index in map(_index_of, _leaves(data)[0]) if index is not None]
    return next((index for index in indexes if not is_default(index)), indexes[0] if indexes else None)


def column_labels(data: Any) -> list[Any] | None:
    """Those of a table, or None for anything else."""
    labels = _axes(data).get("columns")
    return None if labels is None else list(labels)


def are_positions(labels: Any) -> bool:
    """Whether they are 0 to n - 1, in any order."""
    return labels.dtype.kind in "iu" and np.array_equal(np.sort(labels), np.arange(len(labels)))


def is_default(labels: Any) -> bool:
    return labels.is_monotonic_increasing and are_positions(labels)


def places(labels: Sequence[Any], wanted: Sequence[Any], name: str, owner: str) -> list[int]:
    """Where each of `wanted` is among `labels`. Both must hold the same labels, and each only once."""
    place_of, needed = {label: place for place, label in enumerate(labels)}, dict.fromkeys(wanted)
    faults = {
        "lacks": [label for label in needed if label not in place_of],
        f"has, unlike {owner},": [label for label in place_of if label not in needed],
    }
    if told := [f"{verb} {found[:_LISTED]}" for verb, found in faults.items() if found]:
        raise ValueError(f"{name} and {owner} have different labels: {name} {' and '.join(told)}.")
    if not len(labels) == len(wanted) == len(needed):
        raise ValueError(f"{name} and {owner} are in different orders, and their labels repeat, so cannot be matched.")
    return [place_of[label] for label in wanted]


def aligned(values: Any, wanted: Any, name: str, owner: str) -> Any:
    """`values`, with the rows of each labelled part in the order of the owner's, whose labels are `wanted`.

    `wanted` is None if the owner has no index, and a `range` if it has none but its rows cannot have been reordered.
    """
    leaves, structure = _leaves(values)
    try:
        orders = [_order(_index_of(leaf), wanted, name, owner) for leaf in leaves]
    except ValueError as error:
        raise ValueError(f"{error} Align them, or to go by position, pass {name} as an array.") from None
    if all(order is None for order in orders):
        return values
    return structure.unflatten(
        leaf if order is None else leaf.iloc[order] if has_index(leaf) else Labelled(leaf, False).take(order)
        for leaf, order in zip(leaves, orders, strict=True)
    )


def beside(values: Any, data: Any, name: str, owner: str = "points") -> Any:
    """`values`, which have a row for each row of `data`, in the order of those."""
    return values if row_labels(values) is None else aligned(values, row_labels(data), name, owner)


def _order(labels: Any, wanted: Any, name: str, owner: str) -> list[int] | None:
    """The rows to take, or None if they are in order."""
    if labels is None:
        return None
    if wanted is None:
        # Filtering leaves row numbers in order, and a series has its times so. Sorted names say nothing of the rows.
        if labels.dtype.kind in "iufmM" and labels.is_monotonic_increasing:
            return None
        raise ValueError(f"{name} has an index of names or is out of order, and {owner} has no index to match it to.")
    if isinstance(wanted, range):
        if is_default(labels):
            return None
    elif labels.equals(wanted):
        return None
    elif is_default(labels):
        if are_positions(wanted) and len(wanted) == len(labels):
            raise ValueError(
                f"The rows of {owner} have been reordered, and {name} has the default index, so it may be in either "
                "the old order or the new."
            )
        return None
    return places(list(labels), list(wanted), name, owner)


def aligned_axes(values: Any, like: Any, name: str, owner: str, *, rows: bool = True) -> Any:
    """`values`, with every axis that has labels in both it and `like` in the order of `like`'s.

    Pytrees go part by part. An axis that only one of them labels goes by position, since names have no usual order.
    With `rows=False`, the two may have different rows, which are left as they are.
    """
    if is_labelled(values) and is_labelled(like):
        values, like = matched_group(values), matched_group(like)
    leaves, structure = _leaves(values)
    if not any(_axes(leaf) or is_labelled(leaf) for leaf in leaves):
        return values
    others, wanted_structure = _leaves(like)
    if structure != wanted_structure:
        return values
    for place, other in enumerate(others):
        wanted = _axes(other)
        skipped = () if rows or not wanted else ("index", *_row_dims(other))
        own = _axes(leaves[place])
        if rows and len(own) == len(wanted) == getattr(leaves[place], "ndim", 0) == getattr(other, "ndim", 0) == 1:
            wanted = dict(zip(own, wanted.values(), strict=True))  # each library has its own name for the one axis
        for axis, labels in own.items():
            if axis in wanted and axis not in skipped:
                order = _axis_order(list(labels), list(wanted[axis]), name, owner)
                leaves[place] = leaves[place] if order is None else _taken(leaves[place], axis, order)
        leaves[place] = _transposed(leaves[place], other)
    return structure.unflatten(leaves)


def labelled_like(array: np.ndarray, like: Any) -> Any:
    """The array with the labels of `like`, which has its shape, if that is pandas' or xarray's."""
    if has_index(like):
        return type(like)(array, *like.axes)
    return like.copy(data=array) if is_a(like, "xarray", "DataArray") else array


def square_matrix(table: Any, wanted: Sequence[Any] | None, name: str, owner: str) -> Any:
    """The rows and columns `wanted` of a table that has the same labels along both, as one of correlations does.

    The rows are labelled by the index or by a column of text, and otherwise are in the order of the columns. With
    `wanted` None, or a table with no labels, the order is that of the columns. What is not a table is left as it is.
    """
    table = table.to_pandas() if is_a(table, "xarray", "DataArray") and table.ndim == 2 else table
    if column_labels(table) is None:
        return table
    frame = nw.from_native(as_table(table), eager_only=True)
    text = [column.name for column in frame.iter_columns() if isinstance(next(iter(column), None), str)][:1]
    rows = frame[text[0]].to_list() if text else list(_axes(table).get("index", []))
    frame = frame.drop(text)
    columns = frame.columns
    if not set(rows) & set(columns):
        rows = columns = rows if _are_made_up(columns) and len(rows) == len(columns) else columns
    if len(frame) != len(rows):
        raise ValueError(f"{name} has {len(frame)} rows with no labels, and {len(columns)} columns. Make it square.")
    if wanted is None or (_are_made_up(columns) and not set(wanted) <= set(columns)):
        wanted = range(len(columns)) if set(columns) == set(range(len(columns))) else columns
    picks = []
    for labels in rows, columns:
        used = [place for place, label in enumerate(labels) if label in wanted]
        picks.append([used[place] for place in places([labels[place] for place in used], wanted, name, owner)])
    return frame.to_numpy()[np.ix_(*picks)]


def _axes(data: Any) -> dict[Any, Any]:
    """The labels along each axis that has some."""
    if has_index(data):
        return dict(zip(("index", "columns"), data.axes, strict=False))
    if is_a(data, "xarray", "DataArray", "Dataset"):
        return {dim: data.indexes[dim] for dim in data.dims if dim in data.indexes}
    if is_a(data, "pyarrow", "Table", "RecordBatch"):
        return {"columns": data.column_names}
    return {"columns": data.columns} if is_a(data, "polars", "DataFrame") else {}


def _axis_order(labels: list[Any], wanted: list[Any], name: str, owner: str) -> list[int] | None:
    if list(map(str, labels)) == list(map(str, wanted)):  # as text, so that NaN equals itself
        return None
    if (_are_made_up(labels) or _are_made_up(wanted)) and not set(labels) & set(wanted):
        return None
    return places(labels, wanted, name, owner)


def _taken(data: Any, axis: Any, order: list[int]) -> Any:
    if has_index(data):
        return data.take(order, axis=axis)
    if is_labelled(data):
        return data.isel({axis: order})
    return data.select([_axes(data)[axis][place] for place in order])


def _transposed(data: Any, like: Any) -> Any:
    """xarray's dims are labels too."""
    if is_a(data, "xarray", "Dataset") and is_a(like, "xarray", "Dataset"):
        return data.assign({key: _transposed(x, like[key]).variable for key, x in data.items() if key in like})
    if is_a(data, "xarray", "DataArray") and is_a(like, "xarray", "DataArray"):
        shared = (dim for dim in like.dims if dim in data.dims)
        return data.transpose(*(next(shared) if dim in like.dims else dim for dim in data.dims))
    return data


def _are_made_up(labels: list[Any]) -> bool:
    """Whether they are what pandas or Polars gives to an axis that has none."""
    return all(str(label) in (f"{place}", f"column_{place}") for place, label in enumerate(labels))


def _index_of(leaf: Any) -> Any:
    if has_index(leaf):
        return leaf.index
    if not (dims := _row_dims(leaf)):
        return None
    import pandas as pd

    data = matched_group(leaf)
    if len(dims) == 2 and set(dims) & set(data.indexes):
        return pd.MultiIndex.from_product([data.get_index(dim) for dim in dims])
    # A summary's rows have their chains and draws as plain coordinates.
    if dims[0] not in data.indexes and all(key in data.coords and data[key].dims == dims for key in ("chain", "draw")):
        return pd.MultiIndex.from_arrays([data["chain"].values, data["draw"].values])
    return data.indexes.get(dims[0])


def _row_dims(data: Any) -> tuple[Any, ...]:
    try:
        return Labelled(data, chains=False).dims if is_labelled(data) else ()
    except ValueError:  # it has no rows, or only its reader can tell which they are
        return ()


def _leaves(data: Any) -> tuple[list[Any], Any]:
    """A list is one leaf: its items are rows, whose own labels name their columns."""
    return jax.tree.flatten(data, is_leaf=lambda node: isinstance(node, list))
