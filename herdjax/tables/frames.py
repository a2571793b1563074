"""What DataFrame libraries each do their own way: missing values, taking rows, and settling dtypes in a join."""

from typing import Any

import narwhals as nw
import numpy as np

from herdjax.tables.dtypes import EXACT_INTEGERS, alike_series

_MOST_UNUSED = 2**16  # categories; where batches bring ever more, those that no row has are dropped


def values_of(series: nw.Series) -> np.ndarray:
    """Missing values are NaN or NaT, and None among objects. Integers that floats would round are objects instead."""
    if series.implementation.is_pyarrow():
        from herdjax.tables import arrow

        series = nw.from_native(arrow.decoded(series.to_native()), series_only=True)
    values = series.to_numpy()
    may_be_rounded = values.dtype.kind == "f" and (series.dtype.is_integer() or series.dtype == nw.Categorical)
    if may_be_rounded and (np.abs(values) >= EXACT_INTEGERS).any():
        values = np.full(len(series), None)
        values[~series.is_null().to_numpy()] = series.drop_nulls().to_list()
    return np.where(series.is_null().to_numpy(), np.array(None), values) if values.dtype == object else values


def rows_at(frame: nw.DataFrame | nw.Series, indices: np.ndarray) -> Any:
    """In the library's own container."""
    if frame.implementation.is_pyarrow():
        from herdjax.tables import arrow

        return arrow.rows_at(frame.to_native(), indices)
    return _detached(frame[indices]) if frame.implementation.is_polars() else frame[indices].to_native()


def joined_frames(parts: list[Any]) -> Any:
    first = nw.from_native(parts[0], allow_series=True)
    if isinstance(first, nw.Series):
        frames = [nw.from_native(part, series_only=True).alias("data").to_frame().to_native() for part in parts]
        return nw.from_native(joined_frames(frames), eager_only=True)["data"].alias(first.name).to_native()
    if first.implementation.is_pyarrow():
        from herdjax.tables import arrow

        return arrow.joined(parts)
    return _joined_polars(parts) if first.implementation.is_polars() else _joined_pandas(parts)


def with_categories(data: Any, most: int) -> Any:
    """Each column of text that has at most so many distinct values, as categories."""
    frame = nw.from_native(data, eager_only=True, allow_series=True)
    columns = [frame] if isinstance(frame, nw.Series) else frame.iter_columns()
    cast = [
        column.cast(nw.Categorical) for column in columns if column.dtype == nw.String and column.n_unique() <= most
    ]
    if not cast:
        return data
    return (cast[0] if isinstance(frame, nw.Series) else frame.with_columns(cast)).to_native()


def _detached(rows: nw.DataFrame | nw.Series) -> Any:
    """Rows taken from a Polars frame would hold on to all of its text, and be pickled with it."""
    import polars as pl

    def rewritten(column: Any) -> Any:
        holds_text = column.dtype in (pl.String, pl.Binary) or column.dtype.is_nested()
        return pl.read_ipc(column.to_frame().write_ipc(None).getvalue()).to_series() if holds_text else column

    native = rows.to_native()
    return rewritten(native) if isinstance(rows, nw.Series) else native.with_columns(map(rewritten, native))


def _joined_pandas(frames: list[Any]) -> Any:
    import pandas as pd

    dtypes = [dict(frame.dtypes) for frame in frames]
    frames = [frame.copy(deep=False) for frame in frames]
    for name, dtype in dtypes[0].items():
        if all(own[name] == dtype for own in dtypes):
            continue
        columns = alike_series(name, [frame[name] for frame in frames])
        is_empty = [column.isna().all() for column in columns]
        filled = [column for column, empty in zip(columns, is_empty, strict=True) if not empty] or columns[:1]
        are_categories = all(isinstance(column.dtype, pd.CategoricalDtype) for column in filled)
        gaps = _all_categories(filled) if are_categories else _dtype_with_gaps(filled)
        for frame, column, empty in zip(frames, columns, is_empty, strict=True):
            if empty:
                frame[name] = pd.Series(index=frame.index, dtype=gaps).array
            elif are_categories:
                frame[name] = column.cat.set_categories(gaps.categories, ordered=gaps.ordered).array
            else:
                frame[name] = column.array
    whole = pd.concat(frames, sort=False)
    if isinstance(whole.index, pd.MultiIndex):  # its levels would keep the labels of every row that was ever held
        whole.index = whole.index.remove_unused_levels()
    return whole


def _dtype_with_gaps(columns: list[Any]) -> Any:
    """What pandas turns the dtype into when values go missing, unless those are floats that would round them."""
    nothing = columns[0].iloc[:0].reset_index(drop=True)
    integers = (column for column in columns if column.dtype.kind in "iu")
    is_long = nothing.dtype.kind in "iu" and any(column.abs().max() >= EXACT_INTEGERS for column in integers)
    return nothing.convert_dtypes().dtype if is_long else nothing.reindex([0]).dtype


def _all_categories(columns: list[Any]) -> Any:
    import pandas as pd

    if sum(len(dtype.categories) for dtype in {column.dtype for column in columns}) > _MOST_UNUSED:
        columns = [column.cat.remove_unused_categories() for column in columns]
    widest = max((column.dtype for column in columns), key=lambda dtype: len(dtype.categories))
    categories = columns[0].cat.categories.append([column.cat.categories for column in columns[1:]]).unique()
    return widest if len(categories) == len(widest.categories) else pd.CategoricalDtype(categories)


def _joined_polars(frames: list[Any]) -> Any:
    import polars as pl

    def settled(column: Any, kinds: set[Any]) -> Any:
        if column.null_count() == len(column):
            return pl.repeat(None, len(column), eager=True).alias(column.name)
        return column.cast(pl.Categorical) if column.dtype == pl.Enum and len(kinds) > 1 else column

    schemas = [frame.schema for frame in frames]
    for name in [name for name, dtype in schemas[0].items() if any(schema[name] != dtype for schema in schemas)]:
        columns = alike_series(name, [frame[name] for frame in frames])
        kinds = {column.dtype for column in columns if column.null_count() < len(column)}
        frames = [frame.with_columns(settled(column, kinds)) for frame, column in zip(frames, columns, strict=True)]
    return pl.concat([frame[frames[0].columns] for frame in frames], how="vertical_relaxed", rechunk=True)
