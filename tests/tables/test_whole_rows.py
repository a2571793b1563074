"""Each row is read once, and comes back with all that it had."""

import itertools
import sys
import types

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import herdjax as hj
from herdjax.tables import container
from herdjax.tables.batches import batches_of
from herdjax.tables.times import seconds

N, ROWS = 20, 200
X = np.random.default_rng(3).normal(size=(ROWS, 3))
TABLE = pd.DataFrame(X, columns=list("abc"))


def reordered_by_chance():
    """Partitions that are slices of one result, whose order changes every time that it is computed."""
    whole = dask.delayed(lambda: TABLE.sample(frac=1), pure=False)()
    return dd.from_delayed([whole], meta=TABLE[:0]).repartition(npartitions=5)


@pytest.mark.parametrize("method", ["tasks", "disk"])
def test_dask_gives_each_row_once(method):
    shuffled = dd.from_pandas(TABLE, npartitions=3).shuffle("a", shuffle_method=method).repartition(npartitions=7)
    for table in shuffled, reordered_by_chance():
        pd.testing.assert_frame_equal(pd.concat(batches_of(table)).sort_index(), TABLE)


def test_a_dask_cluster_gives_each_row_once(tmp_path):
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    cluster = distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp://", local_directory=tmp_path, **options
    )
    with cluster, distributed.Client(cluster):
        pd.testing.assert_frame_equal(pd.concat(batches_of(reordered_by_chance())).sort_index(), TABLE)


def test_dask_partitions_are_computed_only_as_they_are_needed():
    calls = []
    parts = [dask.delayed(lambda part: calls.append(part) or TABLE)(part) for part in range(4)]
    batches = batches_of(dd.from_delayed(parts, meta=TABLE[:0]).repartition(npartitions=8))
    assert sum(map(len, itertools.islice(batches, 3))) == 1.5 * ROWS
    assert calls == [0, 1]


def test_a_polars_scan_that_fails_midway_raises():
    lazy = pl.LazyFrame({"x": ["1"] * 300_000 + ["one"]}).select(pl.col("x").cast(pl.Int64))
    with pytest.raises(pl.exceptions.InvalidOperationError):
        hj.compress(lazy, N)


@pytest.mark.parametrize("fields", [lambda x: [x], lambda x: [x, -x], lambda x: [x[:, 0], x[:, 1]]])
def test_a_list_of_fields_is_not_taken_for_rows(fields, monkeypatch):
    class DataLoader:
        def __iter__(self):
            return map(fields, np.split(X, 5))

    with pytest.raises(TypeError, match=r"field of 40 rows.*tuple\(batch\)"):
        hj.compress(DataLoader(), N)
    monkeypatch.setitem(sys.modules, "torch.utils.data.dataloader", types.SimpleNamespace(DataLoader=DataLoader))
    assert hj.compress(DataLoader(), N).total == ROWS


def test_a_list_of_rows_is_still_a_batch():
    assert hj.compress(map(list, np.split(X, [5, 199])), N).total == ROWS


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_list_of_tables_is_refused_with_the_way_to_stream_it(library):
    tables = [library(TABLE[start : start + 8]) for start in range(0, ROWS, 8)]
    with pytest.raises(TypeError, match=r"iter\(tables\)"):
        hj.compress(tables, N)
    assert hj.compress(iter(tables), N).total == ROWS


def test_integers_may_turn_into_objects_with_gaps():
    batches = [pd.DataFrame({"k": [4, 5, 6]}), pd.DataFrame({"k": pd.Series([None, 7], dtype=object)})]
    assert hj.compress(iter(batches), N).data["k"].tolist() == [4, 5, 6, None, 7]


def test_a_record_batch_is_a_table():
    summary = hj.compress(pa.record_batch(TABLE), N)
    assert summary.data.equals(pa.table(TABLE).take(summary.indices))
    np.testing.assert_array_equal(summary.assign(pa.record_batch(TABLE[:50])), summary.assign(pa.table(TABLE))[:50])


def test_rows_are_taken_from_over_two_gibibytes_of_text():
    chunk = pa.array([letter * 2**20 for letter in "abcde"])  # which every chunk shares
    rows = container(pa.table({"text": pa.chunked_array([chunk] * 420)})).take(np.array([0, 1, 7, 2099, 3]))
    assert [text[0] for text in rows["text"].to_pylist()] == list("abced")
    assert rows["text"].type == pa.string()


@pytest.mark.parametrize(
    ("first", "middle", "last"),
    [
        np.array([1 - 2**63, 0, 2**63 - 1], "datetime64[ns]"),
        np.array([-(2**62), 2**60, 3 * 2**61], "timedelta64[ns]"),
        np.array([-(10**14), 10**13, 12 * 10**13], "datetime64[s]"),
    ],
)
def test_times_of_any_range(first, middle, last):
    summary = hj.compress(np.array([first, last]), N)
    ticks = int(last.view(np.int64)) - int(first.view(np.int64))
    per_second = np.timedelta64(1, "s") / np.timedelta64(1, np.datetime_data(first.dtype))
    assert seconds(summary.data)[1] == pytest.approx(ticks / per_second)
    found = np.r_[summary.average(summary.data), summary.quantile(summary.data, [0, 1])]
    assert found.dtype == first.dtype
    np.testing.assert_allclose(found.view(np.int64), np.r_[middle, first, last].view(np.int64), atol=1e-12 * ticks)


def test_columns_of_two_levels_are_named_by_either_or_both():
    table = pd.DataFrame(X, columns=pd.MultiIndex.from_tuples([("price", 1), ("price", 2), ("rain", 1)]))
    table["count", ""] = weights = np.arange(ROWS) % 3 + 1
    for features, weight, columns in [
        ("price", "count", [0, 1]),
        ([("rain", 1), ("price", 2)], ("count", ""), [1, 2]),
        (("price", 2), "count", [1]),
        (None, "count", [0, 1, 2]),
    ]:
        expected = hj.compress(X[:, columns], N, weights=weights).indices
        for data in table, iter([table[:70], table[70:]]):
            np.testing.assert_array_equal(hj.compress(data, N, features=features, weights=weight).indices, expected)


def test_nested_groups_follow_the_posterior_or_stay_whole():
    draws = xr.Dataset({"v": (("chain", "draw", "k"), X.reshape(2, 100, 3))}, {"chain": [0, 1], "draw": range(100)})
    root, site = xr.Dataset({"units": 3}, attrs={"by": "NUTS"}), xr.Dataset({"y": ("day", [4, 5, 6])})
    followers = {"posterior": draws, "log_prior": draws, "log_likelihood/east": draws.isel(draw=slice(None, None, -1))}
    others = {"/": root, "prior/wide": draws, "observed_data/east/hill": site}
    summary = hj.compress(xr.DataTree.from_dict(followers | others), N)
    for name in followers:
        np.testing.assert_array_equal(summary.data[name]["v"], X[summary.indices])
    for name, group in others.items():
        xr.testing.assert_identical(summary.data[name].to_dataset(), group)


def test_a_merge_needs_a_row_besides_the_kept_ones():
    parts = [hj.compress(rows, 50, keep=range(5)) for rows in np.split(X, 4)]
    with pytest.raises(ValueError, match="at least 21"):
        hj.merge(parts, N)


def test_no_free_row_is_needed_where_the_demanded_ones_are_all_there_is():
    labels = np.arange(ROWS) % N
    np.testing.assert_allclose(hj.compress(X[labels], N, strata=labels).weights, 1 / N)


def test_a_stream_of_single_rows_as_series_is_refused():
    table = pd.DataFrame({"x": [1.0, 2.0, 3.0], "y": [5.0, 6.0, 7.0]})
    with pytest.raises(ValueError, match="each is one row"):
        hj.compress((row for _, row in table.iterrows()), 2)
