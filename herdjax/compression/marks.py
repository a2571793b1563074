"""`strata`, `keep` and `focus`, read as a value for each row and checked against n."""

import dataclasses
import math
from collections.abc import Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from narwhals.dependencies import is_pandas_like_index

from herdjax.compression.locating import positions_in
from herdjax.compression.steering import tags_of
from herdjax.compression.table import Table
from herdjax.numerics.checks import is_traced, require_finite
from herdjax.tables import Tabular, container
from herdjax.tables.dtypes import EXACT_INTEGERS
from herdjax.tables.encoding import factorized
from herdjax.tables.labels import has_index
from herdjax.tables.missing import is_blank
from herdjax.tables.picking import Columns


class Labels(NamedTuple):
    codes: Any  # each row's place among the levels
    levels: Any  # the distinct labels in order: an array of numbers, or else a tuple in which None is the missing one


def read_labels(columns: Columns, strata: Any) -> Labels | None:
    if strata is None:
        return None
    _refuse_several_columns(columns, strata)
    if columns.is_name(strata):
        values = columns.named(strata, "strata")
    elif isinstance(strata, list | tuple) and not is_traced(strata) and len(columns.source.row_shape) == 1:
        values = columns.flat(np.fromiter(strata, object, len(strata)), "strata")
    else:
        values = columns.flat(_label_array(columns.aligned(strata, "strata")), "strata")
    if is_traced(values):
        values = jax.lax.stop_gradient(values)
        levels = jnp.unique(values, size=len(values), fill_value=jnp.sort(values)[-1])
        return Labels(jnp.searchsorted(levels, values).astype(jnp.int32), levels)
    return _sorted_labels(np.asarray(values))


def _refuse_several_columns(columns: Columns, strata: Any) -> None:
    is_short = isinstance(strata, list | tuple) and 0 < len(strata) < columns.source.row_shape[0]
    are_names = is_short and all(isinstance(name, str) for name in strata) and set(strata) <= set(columns.names())
    if are_names or len(getattr(strata, "columns", ())) > 1:
        raise ValueError(
            "strata takes one column, as in strata='a'. To cross several, give each row a tuple as its label: "
            "strata=list(zip(data['a'], data['b']))."
        )


def _label_array(values: Any) -> Any:
    if is_traced(values):
        return jnp.asarray(values)
    if np.ndim(values) and isinstance(frame := container(values), Tabular) and len(frame.series) == 1:
        return frame.fields()[0].values[:, 0]  # which knows each library's missing values
    return np.asarray(values)


def _sorted_labels(values: np.ndarray) -> Labels:
    if values.dtype.kind in "biufmM":
        levels, codes = np.unique(values, return_inverse=True)
        return Labels(codes.astype(np.int32), tuple(map(_plain, levels)) if values.dtype.kind in "mM" else levels)
    try:
        codes, distinct = factorized(values)
    except TypeError:
        raise TypeError("strata holds lists or other values that cannot be labels. Use text or numbers.") from None
    found = [_plain(label) for label in distinct]
    if all(isinstance(label, int | float) and abs(label) < EXACT_INTEGERS for label in found):
        return _sorted_labels(np.array(found)[codes])
    # Sorted, so that the order of the rows does not break ties.
    places = {label: place for place, label in enumerate(sorted(set(found), key=lambda x: (x is None, repr(x))))}
    return Labels(np.array([places[label] for label in found], np.int32)[codes], tuple(places))


def _plain(label: Any) -> Any:
    """As a Python value, which can be a static part of a pytree."""
    if isinstance(label, tuple):
        return tuple(map(_plain, label))
    if isinstance(label, np.datetime64 | np.timedelta64):
        coarse = label.astype(f"{label.dtype.kind}8[us]")
        label = str(label) if coarse < label else coarse  # Python's times end at microseconds
    return None if is_blank(label) else label.item() if isinstance(label, np.generic) else label


def read_focus(columns: Columns, focus: Any) -> Any:
    values = columns.numbers(focus, "focus")
    if values is None or is_traced(values):
        return values
    require_finite(values, "focus")
    if (values := np.asarray(values)).min(initial=1) <= 0:
        raise ValueError(
            f"focus must be positive, since every row must still be stood for, but is {values.min():g} in row "
            f"{values.argmin()}. To favour the rows of a mask, pass np.where(mask, 10, 1); to follow a loss, "
            "np.maximum(loss, 1e-9)."
        )
    return values


def kept_positions(keep: Any) -> np.ndarray:
    """From concrete positions, a mask or a summary. Negative ones stay so."""
    given = _as_array(getattr(keep, "indices", keep))
    return np.flatnonzero(given) if given.dtype == bool else given.ravel()


def _as_array(keep: Any) -> Any:
    given = jnp.asarray(keep) if is_traced(keep) else np.asarray(list(keep) if isinstance(keep, Set) else keep)
    if given.size and given.dtype.kind not in "biu":
        raise TypeError(
            f"keep must be positions of rows, a boolean mask or a Summary; not values of type {given.dtype}."
        )
    return given if given.size else np.zeros(0, int)


def read_kept(columns: Columns, keep: Any) -> Any:
    """A mask. Traced positions that are out of range keep every row, which then makes the weights NaN."""
    if keep is None:
        return None
    rows, is_summary = math.prod(columns.source.row_shape), hasattr(keep, "row_shape")
    given = _as_array(_kept_again(keep, columns) if is_summary else keep)
    if given.dtype == bool:
        return columns.flat(_as_array(columns.aligned(keep, "keep")), "A boolean keep")
    if given.ndim > 1:
        raise ValueError(f"keep must be a vector of positions, not shape {given.shape}. They count through any chains.")
    _refuse_index_labels(columns.data, keep)
    given = given.reshape(-1)
    if is_traced(given):
        return jnp.zeros(rows, bool).at[given].set(True) | ((given < -rows) | (given >= rows)).any()
    if (outside := given[(given < -rows) | (given >= rows)]).size:
        raise ValueError(f"keep has position {outside[0]}, but data has {rows} rows. It takes positions, not labels.")
    if len(given) == rows > 2 and not is_summary and np.isin(given, (0, 1)).all():
        raise ValueError("keep has a 0 or a 1 for each row. If it is a mask, make it boolean with astype(bool).")
    mask = np.zeros(rows, bool)
    mask[given] = True
    return mask


def _kept_again(summary: Any, columns: Columns) -> Any:
    """The positions of a summary's rows in the data."""
    if (positions := positions_in(columns, summary)) is None:
        raise ValueError(
            f"keep is a summary of data with rows {summary.row_shape}, but this data, with rows "
            f"{columns.source.row_shape}, has its rows neither under their labels nor at their positions. If the rows "
            "have changed but not moved, pass keep=summary.indices."
        )
    return positions


def _refuse_index_labels(data: Any, keep: Any) -> None:
    """`data.nlargest(3, "loss").index` holds labels, which are positions only until the rows are sorted or filtered."""
    if is_pandas_like_index(keep) and has_index(data):
        positions = np.asarray(keep)
        if positions.max(initial=-1) >= len(data) or not np.array_equal(data.index[positions], positions):
            raise ValueError("keep takes positions, not an index's labels. Pass data.index.isin(labels).")


def check_room(kept: int, labels: int, n: int) -> None:
    """Refuse an n that is used up by so many kept rows, and by a row for each of so many other labels.

    Rows that were not chosen to stand for the rest cannot do so, whatever their weights.
    """
    if kept + labels >= n:
        demands = [f"keep has {kept} rows, which count towards n"] * bool(kept)
        demands += [f"strata has {labels}{' other' * bool(kept)} labels, each of which needs a row"] * bool(labels)
        raise ValueError(
            f"{', and '.join(demands)}, so n = {n} leaves no free row to stand for the rest of the data. n must be at "
            f"least {kept + labels + 1}, and is better at {2 * (kept + labels)} or more."
        )


def checked_against(table: Table, n: int, tilted: bool) -> Table:
    """The table with its labels numbered among those that have weight, if n rows can meet what is asked."""
    if table.marks is None or (table.marks.strata is None and table.marks.kept is None):
        return table
    strata, kept, _ = table.marks
    unknown = table.weights is None or is_traced(table.weights)
    counted = np.ones(table.shape[0], bool) if unknown else np.asarray(table.weights) > 0
    known = np.zeros_like(counted) if kept is None or is_traced(kept) else kept
    if (idle := known & ~counted).any():
        cause = "is empty or has weight zero" + ", or the scores show it to be burn-in" * tilted
        raise ValueError(
            f"keep has row {idle.argmax()}, which {cause}, so it stands for nothing. Leave it out of keep."
        )
    has_labels = strata is not None and not is_traced(strata)
    used = np.bincount(strata, counted) > 0 if has_labels else np.zeros(0, bool)
    lacking = used.sum() - len(np.unique(strata[known])) if has_labels else 0
    if known.sum() + lacking >= n and _distinct_rows(table, counted) > n:
        check_room(known.sum(), lacking, n)
    if not has_labels:
        return table
    codes = np.maximum(np.cumsum(used) - 1, 0).astype(np.int32)[strata]
    return dataclasses.replace(table, marks=table.marks._replace(strata=codes))


def _distinct_rows(table: Table, counted: np.ndarray) -> int:
    """Among the counted ones. Rows that cannot be read on the host are taken to differ."""
    leaves = jax.tree.leaves((table.blocks, table.marks))
    if is_traced(leaves) or not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
        return int(counted.sum())
    blocks, marks = jax.device_get((table.blocks, table.marks))
    return len(np.unique(np.hstack([*blocks, tags_of(marks)])[counted], axis=0))
