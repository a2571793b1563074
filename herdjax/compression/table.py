"""The user's data, weights and scores, checked and laid out as numbers."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
from jax import Array

from herdjax.compression.columns import Block, check_finite, encode, fill_missing
from herdjax.compression.plan import LONGEST_PADDED, padded_rows
from herdjax.measures import Empirical, Measure, Scored
from herdjax.numerics.checks import Checked, Fault, as_floats, is_traced, weight_faults
from herdjax.numerics.memory import require_memory
from herdjax.numerics.sharding import row_mesh
from herdjax.numerics.unstable import eager_float64
from herdjax.tables import Container, Field, Labelled, Tree, container
from herdjax.tables.field import on_host
from herdjax.tables.layout import check_text_rows, check_total_row
from herdjax.tables.missing import empty_rows

AXES_ADVICE = (
    "Rows are the first axis. Pass chains=True if the first two are (chain, draw); otherwise put the axis of rows "
    "first, as np.transpose or np.column_stack does"
)
_COPIES = 4  # of the rows: as given, standardised, whitened and in tiles. A short table is also padded.
_SAMPLING_FLOATS = 13  # for each row: its distances from a round of anchors, its mass and its rates
_SQUARE_MATRICES = 3  # the means of the columns' products: a tile's, the total, and that scaled


class Table(Checked):
    """Blocks of columns. Those on devices are joined only in compiled code, where integers lose no digits."""

    blocks: list[Any]
    importance: Any
    weights: Any
    score_blocks: list[Any] | None

    def faults(self) -> Iterator[Fault]:
        if self.weights is not None:
            yield from weight_faults(self.weights)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks[0]), len(self.importance)

    @property
    def is_short(self) -> bool:
        """Whether a concrete table is on one device, and costs little to copy."""
        spread = any(isinstance(leaf, Array) and len(leaf.devices()) > 1 for leaf in jax.tree.leaves(self))
        return self.shape[0] <= LONGEST_PADDED and not spread

    def total(self) -> Any:
        """The weight of all the rows."""
        if self.weights is None:
            return np.float64(self.shape[0])
        if is_traced(self.weights):
            return self.weights.sum()
        with eager_float64(), np.errstate(over="ignore"):
            return np.asarray(self.weights if self.is_short else self.weights.sum()).sum(dtype=np.float64)

    def padded(self) -> "Table":
        """If the table is short, one NumPy block of a shared length, whose last rows are weightless."""
        if not self.is_short:
            return self
        padding = 0, padded_rows(self.shape[0]) - self.shape[0]

        def pad(blocks: list[Any]) -> list[Any]:
            return [np.pad(np.concatenate(blocks, axis=1, dtype=np.float64), [padding, (0, 0)], "edge")]

        weights = np.ones(self.shape[0]) if self.weights is None else np.asarray(self.weights, np.float64)
        scores = self.score_blocks and pad(self.score_blocks)
        return Table(pad(self.blocks), self.importance, np.pad(weights, padding), scores)

    def measure(self) -> Empirical | Scored:
        """For use in compiled code."""
        rows = _join(self.blocks)
        # Ones that come from the data: XLA would spend seconds folding a million constant ones.
        weights = jnp.isfinite(rows[:, 0]).astype(float) if self.weights is None else self.weights
        return (
            Empirical(rows, weights) if self.score_blocks is None else Scored(rows, _join(self.score_blocks), weights)
        )


def read(data: Any, n: int, weights: Any, scores: Any, chains: bool) -> tuple[Container, Table]:
    if isinstance(data, Measure):
        if not isinstance(data, Empirical | Scored):
            raise TypeError(f"data must be draws, not a {type(data).__name__}. Use hj.sbq or hj.herd for a measure.")
        if weights is not None or scores is not None:
            raise ValueError(f"A {type(data).__name__} brings its own weights and scores: do not pass them as well.")
        data, weights, scores = data.points, data.weights, getattr(data, "scores", None)
    source = container(data, chains)
    rows, fields = math.prod(source.row_shape), source.fields()
    names = [name for field in fields for name in field.names]
    if not rows or not names:
        raise ValueError(f"data is empty, with {rows} rows and {len(names)} columns. Give at least one of each.")
    if isinstance(source, Labelled):
        weights, scores = source.aligned(weights, "weights"), source.aligned(scores, "scores")
    weights = None if weights is None else _read_weights(weights, data, source.row_shape)
    if source.allows_missing:
        weights = _without_empty_rows(fields, weights)
        blocks = _encode_table(fields, n, weights)
        # A gap has no score, so with scores it is left to be refused.
        blocks = fill_missing(blocks, n, weights) if scores is None else blocks
        if not blocks:
            raise ValueError("data is empty: every value is missing.")
    else:
        blocks = encode(fields, n, weights)
    score_blocks = None if scores is None else _read_scores(scores, data, source.row_shape, blocks)
    importance = np.concatenate([np.full(len(block.names), block.importance) for block in blocks])
    _require_memory(source, rows, len(importance) * (1 if scores is None else 2), blocks[0].values)
    check_finite(blocks, "data")
    check_finite(score_blocks or [], "scores")
    return source, Table(_arrays(blocks), importance, weights, score_blocks and _arrays(score_blocks))


def _read_weights(weights: Any, data: Any, row_shape: tuple[int, ...]) -> Any:
    _require_same_index(weights, data, "weights")
    weights = as_floats(weights, "weights")
    rows = math.prod(row_shape)
    if weights.shape not in (row_shape, (rows,)):
        raise ValueError(f"weights must have shape {row_shape}, one for each row, not {weights.shape}.")
    return weights.reshape(rows)


def _without_empty_rows(fields: list[Field], weights: Any) -> Any:
    """Weights that are zero in the empty rows, which so keep their positions."""
    weights = None if weights is None else on_host(weights, "A table")
    if len(empty := empty_rows(fields)):
        weights = np.ones(len(fields[0].values)) if weights is None else weights.copy()
        weights[empty] = 0
    if weights is not None:
        Table([], None, weights, None)  # checks them, before the columns are encoded by weight
    return weights


def _encode_table(fields: list[Field], n: int, weights: Any) -> list[Block]:
    check_total_row(fields, np.arange(len(fields[0].values)) if weights is None else np.flatnonzero(weights))
    try:
        return encode(fields, n, weights)
    except ValueError:
        check_text_rows(fields)  # one row can be the cause of what is wrong with every column
        raise


def _read_scores(scores: Any, data: Any, row_shape: tuple[int, ...], blocks: list[Block]) -> list[Block]:
    _require_same_index(scores, data, "scores")
    source = container(scores, chains=len(row_shape) == 2)
    found = encode(source.fields(), 1, None) if source.row_shape == row_shape else []
    names, score_names = ([name for block in some for name in block.names] for some in (blocks, found))
    if names == score_names:
        return found
    rows = f"data has rows {row_shape}, and scores has rows {source.row_shape}"
    raise ValueError(
        "scores must hold ∇log p in the same container as data, with the same rows and numeric columns. But "
        f"{_difference(names, score_names) if source.row_shape == row_shape else rows}."
    )


def _difference(names: list[str], score_names: list[str]) -> str:
    only = [
        f"only {owner} has {', '.join(map(repr, extra[:4]))}" + (f" and {len(extra) - 4} more" if extra[4:] else "")
        for owner, own, others in [("data", names, set(score_names)), ("scores", score_names, set(names))]
        if (extra := [name for name in own if name not in others])
    ]
    moved = (
        f"their order differs: data has {ours!r} where scores has {theirs!r}"
        for ours, theirs in zip(names, score_names, strict=False)
        if ours != theirs
    )
    return ", and ".join(only) or next(moved, "a name is repeated")


def _require_same_index(other: Any, data: Any, name: str) -> None:
    frames = [nw.from_native(x, pass_through=True, allow_series=True) for x in (other, data)]
    first, second = (nw.maybe_get_index(x) if isinstance(x, nw.DataFrame | nw.Series) else None for x in frames)
    if first is not None and second is not None and not first.equals(second):
        raise ValueError(f"{name} and data have different indexes. Align them, or pass {name} as an array.")


def table_floats(rows: int, dim: int, values: Any) -> float:
    """The most numbers that passes over the rows hold on one device, if the rows are laid out like `values`."""
    mesh = row_mesh(values) if isinstance(values, Array) else None
    row = (_COPIES + (rows <= LONGEST_PADDED)) * dim + _SAMPLING_FLOATS
    return padded_rows(rows) * row / (1 if mesh is None else mesh.size) + _SQUARE_MATRICES * dim**2


def _require_memory(source: Container, rows: int, dim: int, values: Any) -> None:
    way_out = "Compress it in parts and then their summaries" if dim <= rows else "Use fewer columns"
    way_out = AXES_ADVICE if looks_transposed(source, rows, dim) else way_out
    require_memory(table_floats(rows, dim, values), f"Data of {rows} rows and {dim} columns", way_out)


def looks_transposed(source: Container, rows: int, dim: int) -> bool:
    """Whether arrays are so much wider than long that their first axis is more likely chains or variables."""
    return isinstance(source, Tree) and len(source.row_shape) == 1 and dim >= max(10 * rows, 50)


def _arrays(blocks: list[Block]) -> list[Any]:
    arrays = [block.values for block in blocks]
    if len(arrays) > 1 and not any(isinstance(array, Array) for array in arrays):
        return [np.concatenate(arrays, axis=1, dtype=np.float64)]
    return [array if isinstance(array, Array) else np.asarray(array, np.float64) for array in arrays]


def _join(blocks: list[Array]) -> Array:
    return jnp.hstack([block.astype(jnp.float64) for block in blocks])
