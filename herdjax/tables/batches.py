"""Data that comes a batch at a time: iterators, lazy frames and datasets."""

import io
import itertools
import os
import sys
from collections import Counter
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
        batches = _partitions(data)
    elif is_a(data, "torch.utils.data.dataloader", "DataLoader", "_BaseDataLoaderIter"):
        batches = (tuple(batch) if is_list_of_rows(batch) else batch for batch in data)  # it lists a batch's fields
    else:
        batches = data
    earlier = None
    for batch in batches:
        if is_a(batch, "pandas", "Series") and len(batch) > 1 and isinstance(batch.index[0], str):
            if batch.index.equals(earlier):
                raise ValueError("The batches are Series with the same names, so each is one row. Yield DataFrames.")
            earlier = batch.index
        yield as_table(batch)


def as_table(data: Any) -> Any:
    """A PyArrow RecordBatch as a Table, which is what narwhals reads. Anything else is left as it is."""
    return sys.modules["pyarrow"].table(data) if is_a(data, "pyarrow", "RecordBatch") else data


def is_list_of_rows(data: Any) -> bool:
    """Whether `data` is a list of arrays of one shape. Any other list of arrays is a pytree."""
    is_even = isinstance(data, list) and len({getattr(row, "shape", None) for row in data}) == 1
    return is_even and hasattr(data[0], "shape")


def _partitions(data: Any) -> Iterator[Any]:
    """Dask's partitions in turn, with each task run only once.

    A shuffle orders its rows by timing. If each partition ran the tasks that it shares with others anew, some rows
    would come twice and others never.
    """
    from dask.base import get_scheduler
    from dask.core import literal
    from dask.optimization import cull

    parts, compute = data.to_delayed(), get_scheduler(collections=[data])
    graph, needs = cull(dict(parts[0].dask), [part.key for part in parts])
    if is_a(getattr(compute, "__self__", None), "distributed", "Client"):  # its workers hold results, and can spill
        counts = itertools.accumulate(len(cull(graph, part.key)[0]) for part in parts)
        shares_tasks = any(count > len(graph) for count in counts)
        yield from (part.compute() for part in (data.persist().to_delayed() if shares_tasks else parts))
        return
    uses = Counter(itertools.chain((part.key for part in parts), *needs.values()))
    for part in parts:
        tasks, needs = cull(graph, part.key)
        uses.subtract(itertools.chain([part.key], *needs.values()))
        shared = [key for key in tasks if uses[key]]
        rows, *results = compute(tasks, [part.key, *shared])
        for key in tasks:
            del graph[key]
        graph |= {key: (literal(result),) for key, result in zip(shared, results, strict=True)}
        yield rows


def is_a(data: Any, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)  # whoever has such data has imported it
    return library is not None and isinstance(data, tuple(getattr(library, name, ()) for name in classes))
