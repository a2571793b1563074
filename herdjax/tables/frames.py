"""What DataFrame libraries each do their own way: settling dtypes that differ in a join, and letting go of memory."""

from typing import Any

import narwhals as nw

_MOST_UNUSED = 2**16  # categories; where batches bring ever more, those that no row has are dropped


def joined_frames(parts: list[Any]) -> Any:
    first = nw.from_native(parts[0], allow_series=True)
    join = {nw.Implementation.POLARS: _polars, nw.Implementation.PYARROW: _arrow}.get(first.implementation, _pandas)
    if not isinstance(first, nw.Series):
        return join(parts)
    frames = [nw.from_native(part, series_only=True).alias("data").to_frame().to_native() for part in parts]
    return nw.from_native(join(frames), eager_only=True)["data"].alias(first.name).to_native()


def detached(rows: nw.DataFrame | nw.Series) -> Any:
    """Rows taken from a frame. Polars' would hold on to all of its text, and be pickled with it."""
    if not rows.implementation.is_polars():
        return rows.to_native()
    import polars as pl

    def rewritten(column: Any) -> Any:
        holds_text = column.dtype in (pl.String, pl.Binary) or column.dtype.is_nested()
        return pl.read_ipc(column.to_frame().write_ipc(None).getvalue()).to_series() if holds_text else column

    native = rows.to_native()
    return rewritten(native) if isinstance(rows, nw.Series) else native.with_columns(map(rewritten, native))


def _pandas(frames: list[Any]) -> Any:
    import pandas as pd

    dtypes = [dict(frame.dtypes) for frame in frames]
    frames = [frame.copy(deep=False) for frame in frames]
    for name, dtype in dtypes[0].items():
        if all(own[name] == dtype for own in dtypes):
            continue
        columns = [frame[name] for frame in frames]
        is_empty = [column.isna().all() for column in columns]
        filled = [column for column, empty in zip(columns, is_empty, strict=True) if not empty] or columns[:1]
        gaps = filled[0].iloc[:0].reset_index(drop=True).reindex([0]).dtype  # the dtype in which it can be missing
        are_categories = all(isinstance(column.dtype, pd.CategoricalDtype) for column in filled)
        gaps = _all_categories(filled) if are_categories else gaps
        for frame, column, empty in zip(frames, columns, is_empty, strict=True):
            if empty:
                frame[name] = pd.Series(index=frame.index, dtype=gaps).array
            elif are_categories:
                frame[name] = column.cat.set_categories(gaps.categories, ordered=gaps.ordered).array
    return pd.concat(frames, sort=False)


def _all_categories(columns: list[Any]) -> Any:
    import pandas as pd

    if sum(len(dtype.categories) for dtype in {column.dtype for column in columns}) > _MOST_UNUSED:
        columns = [column.cat.remove_unused_categories() for column in columns]
    widest = max((column.dtype for column in columns), key=lambda dtype: len(dtype.categories))
    categories = columns[0].cat.categories.append([column.cat.categories for column in columns[1:]]).unique()
    return widest if len(categories) == len(widest.categories) else pd.CategoricalDtype(categories)


def _polars(frames: list[Any]) -> Any:
    import polars as pl

    schemas = [frame.schema for frame in frames]
    mixed = [name for name, dtype in schemas[0].items() if any(schema[name] != dtype for schema in schemas)]

    def settled(column: Any) -> Any:
        if column.null_count() == len(column):
            return pl.repeat(None, len(column), eager=True).alias(column.name)
        kinds = {frame[column.name].dtype for frame in frames if frame[column.name].null_count() < len(frame)}
        return column.cast(pl.Categorical) if column.dtype == pl.Enum and len(kinds) > 1 else column

    frames = [frame.with_columns(settled(frame[name]) for name in mixed)[frames[0].columns] for frame in frames]
    return pl.concat(frames, how="vertical_relaxed", rechunk=True)


def _arrow(tables: list[Any]) -> Any:
    import pyarrow as pa

    columns = {name: _arrow_column([table[name] for table in tables]) for name in tables[0].column_names}
    return pa.table(columns, metadata=tables[0].schema.metadata)


def _arrow_column(columns: list[Any]) -> Any:
    import pyarrow as pa

    kinds = [column.type for column in columns if column.null_count < len(column)] or [columns[0].type]
    plain = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    kind = pa.unify_schemas([pa.schema({"": kind}) for kind in plain], promote_options="permissive").types[0]
    chunks = [chunk for column in columns for chunk in column.chunks if len(chunk)]
    are_coded = all(map(pa.types.is_dictionary, kinds))
    if are_coded and all(chunk.type == kinds[0] and chunk.dictionary == chunks[0].dictionary for chunk in chunks):
        return pa.chunked_array(chunks)
    chunks = [pa.nulls(len(x), kind) if x.null_count == len(x) else x.cast(kind, safe=False) for x in chunks]
    if not are_coded:
        return pa.chunked_array(chunks, kind)
    coded = pa.chunked_array(chunks, kind).dictionary_encode()  # afresh, so that it holds only the values in use
    fits = len(coded.chunks[-1].dictionary) < 2 ** (kinds[0].index_type.bit_width - 1)
    return coded.cast(pa.dictionary(kinds[0].index_type, kind)) if fits else coded
