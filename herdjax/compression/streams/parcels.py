"""A stream's batches, checked, copied and cut to one length, so that their own lengths play no part."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from herdjax.tables import Container, Tree, container
from herdjax.tables.batches import batches_of, is_list_of_rows
from herdjax.tables.joining import copied, joined, on_devices
from herdjax.tables.schema import Schema

_CELLS, _LEAST_ROWS, MOST_ROWS = 2**19, 256, 2**16  # of a parcel: enough to hide the overhead of a DataFrame
_MOST_PIECES = 256  # held before they are joined, since a DataFrame of one row takes kilobytes
_MOST_FIELDS = 15  # a longer list of arrays is more likely rows
_WIDEST_ROW = 64  # longer vectors are more likely batches of one column


class Parcels:
    """Iterating gives each parcel in the batches' container, on the host."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.devices: Any = True  # whether each leaf has come as a JAX array every time

    def __iter__(self) -> Iterator[Any]:
        schema, pieces, held, length, vectors = Schema("batch"), [], 0, 0, set()
        for number, batch in enumerate(batches_of(self.stream)):
            source = _batch(batch, number)
            if not length:
                _refuse_list_of_fields(batch, number)
            rows, start = math.prod(source.row_shape), 0
            if not rows:
                continue
            schema.check(source, number)
            length = length or int(np.clip(_CELLS // schema.cells, _LEAST_ROWS, MOST_ROWS))
            self.devices &= on_devices(source)
            vectors.add(min(rows, _WIDEST_ROW + 1) if _is_vector(source) else 0)
            while start < rows:
                stop = min(rows, start + length - held)
                pieces.append(copied(source, start, stop))
                held, start = held + stop - start, stop
                if held == length or len(pieces) == _MOST_PIECES:
                    pieces = [joined(pieces)]
                if held == length:
                    held = 0
                    yield pieces.pop()
        if not length:
            raise ValueError("data is empty: no batch has any rows. An iterator can be read only once.")
        if len(vectors) == 1 and 1 < (width := vectors.pop()) <= min(number, _WIDEST_ROW):
            warnings.warn(
                f"Each batch is a vector of {width} values, and is read as {width} rows of one column. If it is one "
                "row, yield row[None]; if it is a column, yield column[:, None].",
                stacklevel=4,
            )
        if pieces:
            yield joined(pieces)


def _batch(batch: Any, number: int) -> Container:
    cells = batch.values() if type(batch) is dict else [batch]
    if any(cell is None or np.isscalar(cell) for cell in cells):
        shown = "one record" if isinstance(batch, Mapping) else f"{batch!r:.40}"
        raise TypeError(
            f"Batch {number} is {shown}, but an iterator must yield batches of rows, such as arrays, DataFrames or "
            "lists. Group the rows, or pass them all in one list."
        )
    try:
        return container(batch)
    except (TypeError, ValueError) as error:
        error.args = (f"In batch {number}: {error}",)
        raise


def _refuse_list_of_fields(batch: Any, number: int) -> None:
    """Data loaders give a batch as [x] or [x, target], which looks just like a list of one or two rows."""
    if is_list_of_rows(batch) and len(batch) <= _MOST_FIELDS:
        shape = tuple(batch[0].shape)
        if len(shape) > 1 or (len(batch),) < shape:
            raise TypeError(
                f"Batch {number} is a list of {len(batch)} arrays of shape {shape}. If each holds a field of "
                f"{shape[0]} rows, as from a data loader, yield tuple(batch); if each is one row, np.stack(batch)."
            )


def _is_vector(source: Container) -> bool:
    return isinstance(source, Tree) and jax.tree_util.treedef_is_leaf(source.structure) and source.leaves[0].ndim == 1
