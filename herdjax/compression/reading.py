"""From the user's data and keywords to a checked `Table`."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from herdjax.compression.features import matched
from herdjax.compression.marks import Labels, read_focus, read_kept, read_labels
from herdjax.compression.options import Names, Options
from herdjax.compression.table import AXES_ADVICE, Marks, Table, looks_transposed, precision_of, table_floats
from herdjax.measures import Empirical, Measure, Scored
from herdjax.numerics.memory import require_memory
from herdjax.tables import Container, Field, Tree
from herdjax.tables.encoding import (
    Encoded,
    all_missing,
    check_finite,
    column_names,
    encode,
    fill_missing,
    importances,
)
from herdjax.tables.field import on_host
from herdjax.tables.labels import aligned_axes
from herdjax.tables.layout import check_text_rows, check_total_row
from herdjax.tables.missing import empty_rows
from herdjax.tables.picking import Columns

_TINY, _FIRST_ROWS = 1e-30, 64  # so many rows clear most tables, and spare a pass over the rest


class Read(NamedTuple):
    data: Columns
    source: Container  # the whole rows
    matched: Container  # their features
    table: Table
    names: Names
    labels: Labels | None
    columns: tuple[str, ...]  # the names of the table's columns
    weighted: bool


def read(data: Any, n: int, options: Options) -> Read:
    if isinstance(data, Measure):
        if not isinstance(data, Empirical | Scored):
            raise TypeError(f"data must be draws, not a {type(data).__name__}. Use hj.sbq or hj.herd for a measure.")
        if options.weights is not None or options.scores is not None:
            raise ValueError(f"A {type(data).__name__} brings its own weights and scores: do not pass them as well.")
        data, options = data.points, options._replace(weights=data.weights, scores=getattr(data, "scores", None))
    columns, source, names = matched(data, options)
    rows, scores = math.prod(source.row_shape), options.scores
    fields = columns.fields_of(source, names.strata)
    if not rows or not any(field.names for field in fields):
        count = sum(len(field.names) for field in fields)
        raise ValueError(f"data is empty, with {rows} rows and {count} columns. Give at least one of each.")
    if scores is not None and options.features is not None and names.features is None:
        raise ValueError("scores describe the data's own columns, so with them features must be names of columns.")
    weights = columns.numbers(options.weights if options.masses is None else options.masses, "weights")
    weighted = weights is not None
    if source.allows_missing:
        # Only a row with nothing at all is left out, and a label or an unmatched column is something.
        whole = source is columns.source and (options.strata is None or names.strata is not None)
        weights = _without_rows(empty_rows(fields) if whole else [], weights, rows)
        if options.masses is None:  # rows that stand for others do not add up
            check_total_row(fields, np.arange(rows) if weights is None else np.flatnonzero(weights))
        blocks = _encode_table(fields, n, weights)
        # A gap has no score, so with scores it is left to be refused.
        blocks = fill_missing(blocks, n, weights) if scores is None else blocks
        if whole and not blocks:
            raise ValueError("data is empty: every value is missing.")
        blocks = blocks or all_missing(rows)
    else:
        blocks = encode(fields, n, weights)
    score_blocks = None if scores is None else _read_scores(scores, columns, names, blocks)
    importance = importances(blocks)
    _require_memory(source, [block.values for block in blocks + (score_blocks or [])])
    check_finite(blocks, "data" if options.features is None else "features")
    check_finite(score_blocks or [], "scores")
    labels = read_labels(columns, options.strata)
    marks = Marks(labels and labels.codes, read_kept(columns, options.keep), read_focus(columns, options.focus))
    any_marks = marks if any(mark is not None for mark in marks) else None
    table = Table(_arrays_of(blocks), importance, weights, score_blocks and _arrays_of(score_blocks), any_marks)
    return Read(columns, columns.source, source, table, names, labels, column_names(blocks), weighted)


def _without_rows(empty: Any, weights: Any, rows: int) -> Any:
    """Weights that are zero in the empty rows, which so keep their positions."""
    weights = None if weights is None else on_host(weights, "A table")
    if len(empty):
        weights = np.ones(rows) if weights is None else weights.copy()
        weights[empty] = 0
    if weights is not None:
        Table([], None, weights, None)  # checks them, before the columns are encoded by weight
    return weights


def _encode_table(fields: list[Field], n: int, weights: Any) -> list[Encoded]:
    try:
        return encode(fields, n, weights)
    except ValueError:
        check_text_rows(fields)  # one row can be the cause of what is wrong with every column
        raise


def _read_scores(scores: Any, columns: Columns, names: Names, blocks: list[Encoded]) -> list[Encoded]:
    row_shape = columns.source.row_shape
    scores = columns.aligned(scores, "scores")
    if isinstance(columns.source, Tree):  # a table in a pytree is read as an array, so its columns are ordered first
        scores = aligned_axes(scores, columns.data, "scores", "data", rows=False)
    given = Columns(scores, len(row_shape) == 2, owner="scores")
    source = given.source if names.features is None else given.only(names.features, "features")
    found = encode(source.fields(), 1, None) if source.row_shape == row_shape else []
    place_of = {name: place for place, name in enumerate(column_names(blocks))}
    found.sort(key=lambda block: [place_of.get(name, -1) for name in block.names[:1]])
    data_names, score_names = list(column_names(blocks)), list(column_names(found))
    if data_names == score_names:
        return found
    rows = f"data has rows {row_shape}, and scores has rows {source.row_shape}"
    raise ValueError(
        "scores must hold ∇log p in the same container as data, with the same rows and numeric columns. But "
        f"{_difference(data_names, score_names) if source.row_shape == row_shape else rows}."
    )


def _difference(names: list[str], score_names: list[str]) -> str:
    only = [
        f"only {owner} has {', '.join(map(repr, extra[:4]))}" + (f" and {len(extra) - 4} more" if extra[4:] else "")
        for owner, own, others in [("data", names, set(score_names)), ("scores", score_names, set(names))]
        if (extra := [name for name in own if name not in others])
    ]
    return ", and ".join(only) or "a name is repeated"


def _require_memory(source: Container, blocks: list[Any]) -> None:
    rows, dim = len(blocks[0]), sum(block.shape[1] for block in blocks)
    way_out = "Pass an iterator of its batches instead" if dim <= rows else "Use fewer columns"
    way_out = AXES_ADVICE if looks_transposed(source, rows, dim) else way_out
    require_memory(table_floats(blocks), f"Data of {rows} rows and {dim} columns", way_out)


def _arrays_of(blocks: list[Encoded]) -> list[Any]:
    arrays = [block.values for block in blocks]
    precision = precision_of(arrays)
    if precision == np.float32 and any(map(_has_tiny_column, arrays)):
        precision = np.float64
    if len(arrays) > 1 and not any(isinstance(array, Array) for array in arrays):
        return [np.concatenate(arrays, axis=1, dtype=precision)]
    return [array if isinstance(array, Array) else np.asarray(array, precision) for array in arrays]


def _has_tiny_column(rows: Any) -> bool:
    """Whether a NumPy column is all so small that it matters that XLA reads float32 values under 1e-38 as zero."""
    if isinstance(rows, Array) or rows.dtype != np.float32 or (abs(rows[:_FIRST_ROWS]).max(0) > _TINY).all():
        return False
    sizes = np.maximum(rows.max(0), -rows.min(0))
    return bool(((sizes > 0) & (sizes <= _TINY)).any())
