"""The one rule for labelled data: it is matched by its labels, or refused by name.

Labels are a pandas index, a table's column names or an xarray coordinate. An index of 0 to n - 1, in order, is what
pandas gives to data that has none, so it counts as no labels.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

from herdjax.tables.batches import is_a

_LISTED = 4  # labels in an error


def has_index(data: Any) -> bool:
    return is_pandas_like_dataframe(data) or is_pandas_like_series(data)


def row_labels(data: Any) -> Any:
    """The pandas Index of the rows, default or not, or None. In a pytree, the first that is not the default."""
    indexes = [index for index in map(_index_of, _leaves(data)[0]) if index is not None]
    return next((index for index in indexes if not is_default(index)), indexes[0] if indexes else None)


def is_default(labels: Any) -> bool:
    return are_positions(labels) and labels.is_monotonic_increasing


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
    if all(_index_of(leaf) is None for leaf in leaves):
        return values
    try:
        orders = [_order(_index_of(leaf), wanted, name, owner) for leaf in leaves]
    except ValueError as error:
        raise ValueError(f"{error} Align them, or to go by position, pass {name} as an array.") from None
    return structure.unflatten(
        leaf if order is None else leaf.iloc[order] if has_index(leaf) else leaf.isel({_row_dim(leaf): order})
        for leaf, order in zip(leaves, orders, strict=True)
    )


def _order(labels: Any, wanted: Any, name: str, owner: str) -> list[int] | None:
    """The rows to take, or None if they are in order."""
    if labels is None:
        return None
    if wanted is None or isinstance(wanted, range) or is_default(wanted):
        if labels.is_monotonic_increasing:  # as filtering leaves them, and as a series in time has them
            return None
        if wanted is None:
            raise ValueError(f"The index of {name} is out of order, and {owner} has no index to match it to.")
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


def are_positions(labels: Any) -> bool:
    return labels.dtype.kind in "iu" and np.array_equal(np.sort(labels), np.arange(len(labels)))


def _index_of(leaf: Any) -> Any:
    if has_index(leaf):
        return leaf.index
    return leaf.indexes.get(_row_dim(leaf)) if is_a(leaf, "xarray", "DataArray", "Dataset") else None


def _row_dim(data: Any) -> Any:
    return next(iter(data.dims), None)


def _leaves(data: Any) -> tuple[list[Any], Any]:
    """A list is one leaf: its items are rows, whose own labels name their columns."""
    return jax.tree.flatten(data, is_leaf=lambda node: isinstance(node, list))
