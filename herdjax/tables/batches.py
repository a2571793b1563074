"""Data that comes a batch at a time: iterators, lazy frames and datasets."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Set
from typing import Any

import jax
from scipy.sparse import issparse

_BATCH_ROWS = 2**16  # asked of a library's reader: enough to hide its overhead, and little to hold
_DATASET, _SCANNER = ("pyarrow.dataset", "Dataset"), ("pyarrow.dataset", "Scanner")
_LAZY_FRAME, _DASK = ("polars", "LazyFrame"), ("dask.dataframe", "DataFrame", "Series")


def is_stream(data: Any) -> bool:
    """Whether `data` is read in batches. What can be indexed, as a list can, is rows instead."""
    if is_file(data) or issparse(data):  # these iterate, by lines or rows, and not all can be indexed
        return False
    if isinstance(data, Iterator) or any(is_a(data, *kind) for kind in (_DATASET, _SCANNER, _LAZY_FRAME, _DASK)):
        return True
    only_iterates = isinstance(data, Iterable) and not hasattr(type(data), "__getitem__")  # as a data loader does
    return only_iterates and not isinstance(data, Set) and jax.tree_util.all_leaves([data])


def is_file(data: Any) -> bool:
    """Whether `data` is a path or an open file, which has yet to be given to a reader."""
    return isinstance(data, str | os.PathLike | io.IOBase) or is_a(data, "pyarrow.parquet", "ParquetFile")


def batches_of(data: Any) -> Iterator[Any]:
    """Nothing is read before the first batch is asked for."""
    if is_a(data, *_DATASET):
        # With its default read-ahead, PyArrow holds more and more while the batches are taken slowly.
        batches = data.to_batches(batch_size=_BATCH_ROWS, batch_readahead=0, fragment_readahead=0)
    elif is_a(data, *_SCANNER):
        batches = data.to_batches()
    elif is_a(data, *_LAZY_FRAME):
        # Straight from a scan, Polars queues whole row groups. With a step in between, it queues only slices of them.
        batches = data.map_batches(lambda rows: rows, streamable=True).collect_batches(chunk_size=_BATCH_ROWS)
    elif is_a(data, *_DASK):
        batches = (partition.compute() for partition in data.to_delayed())
    else:
        batches = data
    for batch in batches:
        yield sys.modules["pyarrow"].table(batch) if is_a(batch, "pyarrow", "RecordBatch") else batch


def is_a(data: Any, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)  # whoever has such data has imported it
    return library is not None and isinstance(data, tuple(getattr(library, name, ()) for name in classes))
