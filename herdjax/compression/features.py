"""Which columns `compress` matches, given its keywords."""

from typing import Any

from herdjax.compression.options import Names, Options
from herdjax.tables import Container, Tree, container
from herdjax.tables.picking import Columns, listed_names, unread


def matched(data: Any, options: Options) -> tuple[Columns, Container, Names]:
    """The data, the container of its features, and the names that the keywords gave."""
    features, chains = options.features, options.chains
    columns = Columns(data, chains) if features is None else unread(data, features, chains)
    given = (x if columns.is_name(x) else None for x in (options.weights, options.strata, options.focus))
    names = Names(_feature_names(features, columns), *given)
    if names.features is not None:
        return columns, columns.only(names.features, "features"), names
    if features is not None:
        row_shape = columns.source.row_shape
        source = container(features if options.in_order else columns.aligned(features, "features"), len(row_shape) == 2)
        if source.row_shape != row_shape:
            raise ValueError(
                f"features must be names of columns, or have a row for each row. But data has rows {row_shape}, and "
                f"features has rows {source.row_shape}. For some columns of an array, pass features=data[:, [0, 2]]."
            )
        return columns, source, names
    if names.weights is None and names.focus is None:
        return columns, columns.source, names
    unmatched = columns.under(names.weights, names.focus)
    return columns, columns.only([name for name in columns.names() if name not in unmatched], "features"), names


def _feature_names(features: Any, columns: Columns) -> tuple[Any, ...] | None:
    if columns.is_name(features):
        return (features,)
    if (names := listed_names(features)) is None:
        return None
    if not names:
        raise ValueError("features is empty. Name at least one column.")
    if len(names) == columns.source.row_shape[0]:  # these may as well be a value for each row
        return names if len(set(names)) == len(names) and all(map(columns.has, names)) else None
    is_array = isinstance(columns.source, Tree) and columns.source.names == ["data"]
    return None if is_array and not isinstance(names[0], str) else names
