"""PyArrow's columns, read, taken and joined. It is imported only by those who have passed such data."""

from typing import Any

import numpy as np
import pyarrow as pa

from herdjax.tables.dtypes import alike_series

# Bytes. `take` first joins a column's chunks, which fails past 2 GiB of text, so larger ones are taken chunk by chunk.
_MOST_JOINED = 2**30


def decoded(column: Any) -> Any:
    """With a dictionary's values in place of its codes, since `to_numpy` would give a null one of the labels."""
    column = column.cast(_viewless(column.type))
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def rows_at(data: Any, indices: np.ndarray) -> Any:
    if isinstance(data, pa.Table):
        return pa.table([rows_at(column, indices) for column in data.columns], schema=data.schema)
    column = _workable(data)
    if not len(indices) or column.nbytes < _MOST_JOINED:
        return column.take(indices).cast(data.type)
    starts = np.cumsum([0, *map(len, column.chunks)])
    owners = np.searchsorted(starts, indices, side="right") - 1
    cuts = np.flatnonzero(np.diff(owners)) + 1
    runs = zip(owners[np.r_[0, cuts]], np.split(indices, cuts), strict=True)
    return pa.chunked_array([column.chunk(owner).take(rows - starts[owner]) for owner, rows in runs]).cast(data.type)


def joined(tables: list[Any]) -> Any:
    columns = {}
    for name in tables[0].column_names:
        column = _joined_column(alike_series(name, [_workable(table[name]) for table in tables]))
        kinds = (table[name].type for table in tables)
        columns[name] = column.cast(next((kind for kind in kinds if _viewless(kind) == column.type), column.type))
    return pa.table(columns, metadata=tables[0].schema.metadata)


def _joined_column(columns: list[Any]) -> Any:
    kinds = [column.type for column in columns if column.null_count < len(column)] or [columns[0].type]
    plain = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    kind = pa.unify_schemas([pa.schema({"": kind}) for kind in plain], promote_options="permissive").types[0]
    chunks = [chunk for column in columns for chunk in column.chunks if len(chunk)]
    are_coded = all(map(pa.types.is_dictionary, kinds))
    if are_coded and all(chunk.type == kinds[0] and chunk.dictionary == chunks[0].dictionary for chunk in chunks):
        return pa.chunked_array(chunks)
    chunks = [pa.nulls(len(x), kind) if x.null_count == len(x) else x.cast(kind) for x in chunks]
    whole = pa.chunked_array(chunks, kind)
    return _encoded(whole, kinds[0].index_type) if are_coded else whole


def _encoded(column: Any, index_type: Any) -> Any:
    """In a dictionary of only the values in use, with wider codes if those of `index_type` are too few."""
    coded = column.dictionary_encode()
    fits = len(coded.chunks[-1].dictionary) < 2 ** (index_type.bit_width - 1)
    return coded.cast(pa.dictionary(index_type, column.type)) if fits else coded


def _workable(column: Any) -> Any:
    """PyArrow can neither take nor unify the views that Polars writes, nor a dictionary that lists a null."""
    if pa.types.is_dictionary(column.type) and any(chunk.dictionary.null_count for chunk in column.chunks):
        return _encoded(decoded(column), column.type.index_type)
    return column.cast(_viewless(column.type))


def _viewless(kind: Any) -> Any:
    fields = [kind.field(place).with_type(_viewless(kind.field(place).type)) for place in range(kind.num_fields)]
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _viewless(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_large_list(kind):
        return pa.large_list(fields[0])
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(fields[0], getattr(kind, "list_size", -1))
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind
