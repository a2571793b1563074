"""Data that comes a batch at a time: iterators, lazy frames and datasets."""

import sys
from collections.abc import Iterable, Iterator, Set
from typing import Any

import narwhals as nw

_BATCH_ROWS = 2**16  # asked of a library's reader: enough to hide its overhead, and little to hold


def is_stream(data: Any) -> bool:
    """Whether `data` is read in batches. What can be indexed, as a list can, is rows instead."""
    if isinstance(data, Set):
        return False
    if isinstance(data, Iterator) or (isinstance(data, Iterable) and not hasattr(type(data), "__getitem__")):
        return True
    return _is_a(data, "pyarrow.dataset", "Dataset", "Scanner") or isinstance(
        nw.from_native(data, pass_through=True, allow_series=True), nw.LazyFrame
    )


def batches_of(data: Any) -> Iterator[Any]:
    """Nothing is read before the first batch is asked for."""
    if _is_a(data, "pyarrow.dataset", "Dataset"):
        # With its default read-ahead, PyArrow holds more and more while the batches are taken slowly.
        batches = data.to_batches(batch_size=_BATCH_ROWS, batch_readahead=0, fragment_readahead=0)
    elif _is_a(data, "pyarrow.dataset", "Scanner"):
        batches = data.to_batches()
    elif isinstance(lazy := nw.from_native(data, pass_through=True), nw.LazyFrame):
        batches = _lazy_batches(lazy)
    else:
        batches = data
    for batch in batches:
        yield sys.modules["pyarrow"].table(batch) if _is_a(batch, "pyarrow", "RecordBatch") else batch


def _lazy_batches(lazy: nw.LazyFrame) -> Iterable[Any]:
    native = lazy.to_native()
    if lazy.implementation.is_polars():
        return native.collect_batches(chunk_size=_BATCH_ROWS)
    if lazy.implementation.is_dask():
        return (partition.compute() for partition in native.to_delayed())
    raise TypeError(
        f"data is a lazy frame of {lazy.implementation}. Pass an iterator of its batches, such as a PyArrow "
        "RecordBatchReader, or compress each partition and join the summaries with hj.merge."
    )


def _is_a(data: Any, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)  # whoever has such data has imported it
    return library is not None and isinstance(data, tuple(getattr(library, name) for name in classes))
