"""Values come back as they were given, whichever dtypes their batches had."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import herdjax as hj
from herdjax.tables import named_columns

LIBRARIES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "dict": dict,
    "structured": lambda columns: np.rec.fromarrays(list(columns.values()), names=list(columns)).view(np.ndarray),
    "xarray": lambda columns: xr.Dataset({name: ("sample", values) for name, values in columns.items()}),
}
LONG = 2**60 + np.arange(1, 4)
NEVER, NOW = np.array(["9999-12-31"], "M8[us]"), np.array(["2024-01-01T00:00:00.000001"], "M8[ns]")
NANOSECOND = np.timedelta64(1, "ns")


def returned(library, *pieces):
    """Every row is kept, since each has its own x."""
    stream = (library({"x": k + np.arange(len(piece)) / 10, "v": piece}) for k, piece in enumerate(pieces))
    return named_columns(hj.compress(stream, 16, features="x").data)["v"]


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_a_join_changes_no_value(library):
    unsigned = np.array([2**63 + 1], np.uint64)
    assert returned(library, LONG, unsigned).tolist() == [*LONG.tolist(), 2**63 + 1]
    assert returned(library, -LONG, LONG.astype(np.uint64)).tolist() == [*(-LONG).tolist(), *LONG.tolist()]
    assert returned(library, np.array([True, False]), np.array([7])).tolist() == [1, 0, 7]
    assert returned(library, np.array([2**25 + 1]), np.array([0.5], np.float32)).tolist() == [2**25 + 1, 0.5]
    for pieces in (-LONG, unsigned), (LONG, np.array([0.5])):
        with pytest.raises(ValueError, match=r"Column 'v' comes as int64 and as .* no dtype holds"):
            returned(library, *pieces)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_times_in_two_units_are_neither_rounded_nor_wrapped(library):
    np.testing.assert_array_equal(
        returned(library, NOW.astype("M8[ms]"), NOW + NANOSECOND), np.r_[NOW - 1000 * NANOSECOND, NOW + NANOSECOND]
    )
    assert returned(library, NEVER, NOW).tolist() == [NEVER[0].item(), NOW.astype("M8[us]")[0].item()]
    with pytest.raises(ValueError, match="no dtype holds"):
        returned(library, NEVER, NOW + NANOSECOND)


def test_long_integers_outlast_a_batch_without_values():
    assert returned(pd.DataFrame, LONG, np.array([np.nan]), LONG).tolist() == [*LONG.tolist(), None, *LONG.tolist()]


@pytest.mark.parametrize(
    "table",
    [
        lambda ids: pd.DataFrame({"id": pd.array(ids, "Int64")}),
        lambda ids: pd.DataFrame({"id": pd.Categorical(ids, LONG)}),
        lambda ids: pl.DataFrame({"id": ids}),
        lambda ids: pa.table({"id": ids}),
        lambda ids: pa.table({"id": pa.array(ids).dictionary_encode()}),
        lambda ids: [{"id": each} for each in ids],
    ],
)
def test_long_integers_with_gaps_are_distinct_labels(table):
    ids = [*LONG.tolist(), None]
    assert hj.compress(table(ids), 16, strata="id").strata.tolist() == ids


@pytest.mark.parametrize("nulls", ["mask", "encode"])
def test_a_null_in_an_arrow_dictionary_is_a_label_of_its_own(nulls):
    labels = pa.chunked_array([pa.array(some).dictionary_encode(nulls) for some in ([1, None, 2], [None, 3, 3])])
    table = pa.table({"x": np.arange(6.0), "label": labels})
    for data in table, iter(table.to_batches()):
        summary = hj.compress(data, 16, strata="label")
        np.testing.assert_array_equal(summary.strata, [1, np.nan, 2, np.nan, 3, 3])
        assert summary.data.to_pylist() == table.to_pylist()
        assert summary.data.schema == table.schema
