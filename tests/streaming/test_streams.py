import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import xarray as xr
from scipy import sparse

import herdjax as hj
from herdjax.compression.options import Options
from herdjax.compression.streams.one_pass import read_once
from herdjax.compression.streams.reservoir import Reservoir

pytestmark = pytest.mark.usefixtures("short_blocks")

N, ROWS = 16, 9000
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 2))
FRAME = pd.DataFrame(
    {
        "x": X[:, 0].astype(np.float32),
        "count": RNG.poisson(3, ROWS).astype(np.int16),
        "label": pd.Categorical(RNG.choice(["a", "b"], ROWS)),
        "time": pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(np.arange(ROWS), "h"),
    }
)


def batches(data, size=700, rows=ROWS):
    return (data[start : start + size] for start in range(0, rows, size))


def held(stream, **options):
    """The rows that stand for a stream, their shares and their positions."""
    rows = read_once(stream, N, Options(**options))
    return rows.data, rows.options.masses / rows.options.masses.sum(), rows.positions


def test_a_stream_is_summarized_and_its_batch_sizes_play_no_part():
    summary = hj.compress(batches(X), N)
    np.testing.assert_array_equal(summary.data, X[summary.indices])
    assert (summary.row_shape, summary.total, summary.from_weights) == ((ROWS,), ROWS, False)
    assert summary.quality(X)["means"].gain > 50
    uneven = np.split(X, [0, 0, *range(1, 600), 600, 600, 8000])
    for stream in iter(uneven), iter([X]), dict(enumerate(uneven)).values():
        np.testing.assert_array_equal(hj.compress(stream, N).indices, summary.indices)
    assert set(hj.compress(batches(X), N, key=1).indices) != set(summary.indices)


def test_a_short_stream_gives_the_summary_in_memory():
    streamed, whole = hj.compress(batches(FRAME, 40, 400), N, key=3), hj.compress(FRAME[:400], N, key=3)
    pd.testing.assert_frame_equal(streamed.data, whole.data)
    np.testing.assert_array_equal(streamed.weights, whole.weights)


def test_few_distinct_rows_get_exact_weights_or_their_own_copies():
    values = np.sort(RNG.choice(5, ROWS, p=[0.5, 0.25, 0.15, 0.099, 0.001]))[:, None]
    summary = hj.compress(batches(values), N)
    np.testing.assert_array_equal(summary.data[:, 0], np.arange(5))
    np.testing.assert_allclose(summary.weights, np.bincount(values[:, 0]) / ROWS, rtol=1e-12)
    assert len(set(hj.compress(batches(values), N, weighting="equal").indices)) == N


@pytest.mark.parametrize(
    "scale", [np.geomspace(1e-6, 1e6, ROWS), np.geomspace(1e6, 1e-6, ROWS), np.arange(ROWS) > 7000]
)
def test_early_batches_may_be_nothing_like_late_ones(scale):
    x = np.c_[X[:, 0] * scale, np.sort(X[:, 1]) + 1e9]
    rows, shares, _ = held(batches(x))
    found, z = ((each - x[0] - (x - x[0]).mean(0)) / x.std(0) for each in (rows, x))
    np.testing.assert_allclose(shares @ found, 0, atol=1e-8)
    np.testing.assert_allclose(found.T * shares @ found, z.T @ z / ROWS, atol=1e-3)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_may_change_their_dtype_order_and_labels(library):
    first = {"a": [1, 2] * 1500, "late": [None] * 3000, "text": [None] * 3000}
    second = {"text": ["p"] * 3000, "late": X[:3000, 0], "a": X[:3000, 1]}
    third = {"a": [3] * 3000, "late": [None] * 3000, "text": ["q"] * 2999 + ["rare"]}
    rows, shares, _ = held(map(library, [first, second, third]))
    rows = pd.DataFrame(pa.table(rows).to_pydict())
    assert list(rows)[:3] == ["a", "late", "text"]
    assert shares @ rows["a"] == pytest.approx((4500 + X[:3000, 1].sum() + 9000) / ROWS)
    assert shares @ rows["late"].fillna(0) == pytest.approx(X[:3000, 0].sum() / ROWS)
    found = [shares @ mask for mask in (rows["late"].isna(), rows["text"].isna(), rows["text"] == "rare")]
    np.testing.assert_allclose(found, [2 / 3, 1 / 3, 1 / ROWS], rtol=1e-6)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_categories_may_differ_by_batch(convert):
    labels = (np.arange(ROWS) // 60).astype(str)  # more in all than the int8 codes of a batch can count
    stream = (convert(pd.DataFrame({"label": pd.Categorical(some)})) for some in batches(labels, 100))
    rows, _, positions = held(stream)
    column = pa.table(rows)["label"]
    assert pa.types.is_dictionary(column.type)
    assert column.to_pylist() == labels[positions].tolist()


def test_a_stream_may_start_with_rows_that_count_for_nothing():
    frame = pd.DataFrame({"x": X[:, 0], "y": X[:, 1]})
    rows, shares, positions = held(batches(frame.mask(np.c_[frame.index < 5000].repeat(2, 1))))
    assert positions.min() >= 5000
    np.testing.assert_allclose(shares @ rows, X[5000:].mean(0))
    rows, shares, _ = held(batches(frame.assign(w=1.0 * (frame.index >= 5000))), weights="w")
    np.testing.assert_allclose(shares @ rows[["x", "y"]], X[5000:].mean(0))
    with pytest.raises(ValueError, match="all zero"):
        hj.compress(batches(frame.assign(w=0)), N, weights="w")
    with pytest.raises(ValueError, match="every value is missing"):
        hj.compress(batches(frame * np.nan), N)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: {"x": x},
        lambda x: pd.DataFrame({"x": x}, copy=False),
        lambda x: pl.DataFrame({"x": x}),
        lambda x: pa.record_batch({"x": x}),
        lambda x: x.view([("x", float)]),
        lambda x: xr.DataArray(x, dims="sample"),
    ],
)
def test_a_generator_may_reuse_its_buffer(wrap):
    def stream(buffer):
        for batch in batches(X[:, 0], 100):
            buffer[:] = batch
            yield wrap(buffer)

    rows, _, positions = held(stream(np.empty(100)))
    is_plain = isinstance(rows, xr.DataArray) or (isinstance(rows, np.ndarray) and not rows.dtype.names)
    np.testing.assert_array_equal(rows if is_plain else rows["x"], X[positions, 0])


@pytest.mark.parametrize(
    ("convert", "back"),
    [
        (jnp.asarray, np.asarray),
        (np.ndarray.tolist, np.array),
        (sparse.csc_array, sparse.csc_array.toarray),
        (lambda x: (x[:, :1], x[:, 1]), np.column_stack),
        (lambda x: [{"a": a, "b": b} for a, b in x], lambda rows: pd.DataFrame(rows).to_numpy()),
        (lambda x: xr.Dataset({"v": (("k", "draw"), x.T), "constant": 1}), lambda data: data["v"].values),
    ],
)
def test_rows_come_back_in_the_container_of_the_batches(convert, back):
    summary = hj.compress(map(convert, batches(X)), N)
    assert type(summary.data) is type(convert(X[:2]))
    assert isinstance(summary.weights, jax.Array) == (convert is jnp.asarray)
    np.testing.assert_allclose(back(summary.data), X[summary.indices], rtol=1e-6)


@pytest.mark.parametrize("convert", [pd.Series, pl.Series, lambda x: pa.chunked_array([x])])
def test_series(convert):
    rows, _, positions = held(map(convert, batches(X[:, 0])))
    assert type(rows) is type(convert(X[:2, 0]))
    np.testing.assert_array_equal(rows, X[positions, 0])


def test_files_and_lazy_frames_keep_their_dtypes(tmp_path):
    import dask.dataframe as dd

    expected = hj.compress(batches(FRAME), N)
    pd.testing.assert_frame_equal(expected.data, FRAME.iloc[expected.indices])
    for number, part in enumerate(batches(FRAME, 3000)):
        pyarrow.parquet.write_table(pa.table(part), tmp_path / f"{number}.parquet", row_group_size=1000)
    dataset, lazy = pyarrow.dataset.dataset(tmp_path), pl.scan_parquet(tmp_path)
    for source in dataset, dataset.scanner(), dataset.scanner().to_reader():
        summary = hj.compress(source, N)
        assert summary.data.equals(dataset.take(summary.indices))
    summary = hj.compress(lazy, N)
    assert summary.data.equals(lazy.collect()[summary.indices])
    assert summary.data.schema == lazy.collect_schema()
    summary = hj.compress(dd.from_pandas(FRAME, npartitions=4), N)
    pd.testing.assert_frame_equal(summary.data, expected.data)
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    with pd.read_csv(tmp_path / "rows.csv", chunksize=1000) as reader:
        summary = hj.compress(reader, N)
    np.testing.assert_array_equal(summary.data.index, summary.indices)
    with pytest.raises(TypeError, match="Collect it"):
        summary.quality(lazy)


def test_keywords_name_columns_and_keep_counts_across_batches():
    group = np.where(np.arange(ROWS) == 8990, "late", np.where(X[:, 1] > 1, "high", "low"))
    frame = pd.DataFrame({"x": X[:, 0], "w": RNG.lognormal(size=ROWS), "group": group, "f": 1 + 9.0 * (X[:, 0] > 1)})
    frame["notes"] = [[row] for row in range(ROWS)]  # could not be matched
    summary = hj.compress(batches(frame), N, features="x", weights="w", strata="group", focus="f", keep=[3, 5000])
    pd.testing.assert_frame_equal(summary.data, frame.iloc[summary.indices])
    np.testing.assert_array_equal(summary.indices[summary.kept], [3, 5000])
    shares = pd.Series(summary.weights).groupby(summary.strata).sum()
    np.testing.assert_allclose(shares, frame.groupby("group")["w"].sum() / frame["w"].sum(), rtol=1e-6)
    assert summary.total == pytest.approx(frame["w"].sum())
    assert summary.weights @ summary.data["x"] == pytest.approx(np.average(frame["x"], weights=frame["w"]), abs=0.02)
    assert np.mean(summary.data["x"] > 1) > 0.3
    owners = np.concatenate([summary.assign(batch) for batch in batches(frame, 4500)])
    np.testing.assert_array_equal(summary.strata[owners], group)


def test_a_kept_summarys_rows_must_be_where_they_were():
    first = hj.compress(batches(FRAME), N - 4)
    assert set(first.indices) <= set(held(batches(FRAME), keep=first)[2])
    with pytest.raises(ValueError, match="keep has other rows"):
        held(batches(FRAME[::-1].reset_index(drop=True)), keep=first)


def test_memory_does_not_grow_with_the_rows_or_their_labels():
    def peak(count):
        names = ([f"row {k} {row}" for row in range(500)] for k in range(count))
        stream = (pd.DataFrame({"x": X[:500, 0], "text": np.array(some, object)}) for some in names)
        tracemalloc.start()
        held(stream)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(6)
    assert peak(40) < 1.5 * peak(10)


def test_polars_rows_let_go_of_the_text_of_their_batches():
    text = [f"{row:0200}" for row in range(ROWS)]
    rows, _, positions = held(batches(pl.DataFrame({"x": X[:, 0], "text": text})), features="x")
    assert rows["text"].to_list() == [text[row] for row in positions]
    assert rows.to_arrow(compat_level=pl.CompatLevel.newest()).get_total_buffer_size() < 300 * len(rows)


def test_unused_categories_are_dropped_where_they_would_pile_up():
    def batch(start):  # as after a filter, few of its categories are in use
        return pd.DataFrame({"id": pd.Categorical([start, start + 1], categories=range(start, start + 10_000))})

    ids = hj.compress(map(batch, range(0, 80_000, 10_000)), N).data["id"]
    assert len(ids) == len(ids.cat.categories) == 16


def test_positions_pass_the_range_of_int32(monkeypatch):
    thin = Reservoir.thin

    def skipping(self, last=False):
        thin(self, last)
        self.seen += 2**31 * (not last)

    monkeypatch.setattr(Reservoir, "thin", skipping)
    summary = hj.compress(batches(jnp.arange(1.0 * ROWS)), N)
    assert summary.indices.max() > 2**32
    np.testing.assert_array_equal(summary.indices % 2**31, summary.data)


def test_batches_compile_nothing_and_show_progress(compilations, capsys):
    held(map(jax.device_put, np.split(X, np.arange(1, 130).cumsum())), progress=True)
    assert not compilations
    assert "9.00k rows" in capsys.readouterr().err


def test_only_the_end_of_the_stream_can_be_a_total_row():
    amounts = np.abs(X)
    amounts[-1] = amounts[:-1].sum(0)
    with pytest.raises(ValueError, match=f"Row {ROWS - 1} .* total"):
        held(batches(pd.DataFrame(amounts)))
    for end in range(500, ROWS, 500):  # so whichever parcel ends the first block looks like one
        amounts[end - 1] = amounts[: end - 1].sum(0)
    assert held(batches(pd.DataFrame(amounts)))[2].max() > 8000


@pytest.mark.parametrize(
    ("stream", "options", "error", "message"),
    [
        ([], {}, ValueError, "no batch has any rows"),
        ([X, X[:, :1]], {}, ValueError, r"Batch 1 has rows of shape \(1,\) in 'data', but batch 0 has \(2,\)"),
        ([FRAME, FRAME[:0], FRAME.drop(columns="x")], {}, ValueError, "Batch 2 has no column 'x', and batch 0 does"),
        ([FRAME, FRAME.assign(y=1)], {}, ValueError, "Batch 1 has a column 'y'"),
        ([FRAME, FRAME.assign(x="n/a")], {}, ValueError, "Batch 1 has labels in column 'x', but batch 0 has numbers"),
        ([FRAME, pl.from_pandas(FRAME)], {}, TypeError, "Batch 1 is a polars DataFrame, but batch 0 is a pandas"),
        ([X, None], {}, TypeError, "Batch 1 is None"),
        ([{"a": 1}], {}, TypeError, "Batch 0 is one record"),
        ([X, {"a": X, "b": X[:1]}], {}, ValueError, "In batch 1: 'b' has shape"),
        ([X, [[0, np.nan]], X], {}, ValueError, r"Row 9000, column 'data\[1\]'"),
        ([{"row 1": X}, {"row 1": X[:1] * np.inf}], {}, ValueError, r"Row 9000, column 'row 1\[0\]'"),
        ([FRAME, FRAME.assign(count=-1)], {"weights": "count"}, ValueError, r"negative \(row 9000\)"),
        ([FRAME], {"weights": "cuont"}, ValueError, "Did you mean 'count'"),
        ([FRAME], {"strata": "time"}, ValueError, "each of which needs a row"),
        ([FRAME.assign(w=0), FRAME.assign(w=1)], {"weights": "w", "keep": [3]}, ValueError, "keep has row 3"),
        ([FRAME, FRAME.assign(time=pd.Timestamp(0))], {}, ValueError, "times in column 'time', .* has times in UTC"),
        ([FRAME], {"keep": pd.Series(FRAME.index < 3)[::-1]}, ValueError, "keep has other rows or labels"),
        ([X], {"keep": [ROWS]}, ValueError, "position 9000, but data has 9000 rows"),
        ([X], {"keep": np.arange(50) < 2}, ValueError, "data of 50 rows"),
    ],
)
def test_bad_streams(stream, options, error, message):
    with pytest.raises(error, match=message):
        hj.compress(iter(stream), N, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "at least 1"),
        ({"weighting": "even"}, "weighting"),
        ({"effort": -1}, "effort"),
        ({"key": "a"}, "key"),
        ({"kernel": "rbf"}, "kernel"),
        ({"focus": "f", "weighting": "equal"}, "focus"),
        ({"weights": np.ones(ROWS)}, "weights must name"),
        ({"features": X}, "features must name"),
        ({"keep": range(N + 1)}, "count towards n"),
        ({"keep": 1 * (np.arange(ROWS) == 77)}, "If it is a mask"),
        ({"keep": [[1, 2], [3, 4]]}, "vector of positions"),
        ({"keep": [-1]}, "end is not known"),
        ({"scores": -X}, "hj.merge"),
        ({"chains": True}, "reshape"),
    ],
)
def test_bad_options_are_refused_before_a_batch_is_read(options, message):
    stream = batches(X)
    with pytest.raises((TypeError, ValueError), match=message):
        hj.compress(stream, **{"n": N} | options)
    np.testing.assert_array_equal(next(stream), X[:700])


def test_rows_passed_as_batches_get_a_warning():
    with pytest.warns(UserWarning, match=r"yield row\[None\]") as caught:
        hj.compress(iter(X[:5]), N)
    assert caught[0].filename == __file__


def test_a_stream_under_jit_is_refused():
    with pytest.raises(TypeError, match="A stream cannot be compressed under jit"):
        jax.jit(lambda x: hj.compress(iter([x]), N))(X)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_early_labels_may_look_like_numbers(library):
    labels = np.r_[np.resize(["1", "2", "X"], 6000), np.resize(list("ABC"), 3000)]
    rows, shares, _ = held(batches(library({"x": X[:, 0], "label": labels})))
    assert shares @ (np.asarray(rows["label"]) == "X") == pytest.approx(2 / 9)
    with pytest.raises(ValueError, match="numbers as text"):
        held(batches(library({"x": X[:6000, 0], "label": labels[:6000]})))
    stream = batches(library({"x": X[:, 0].astype(str)}))
    with pytest.raises(ValueError, match="numbers as text"):
        held(stream)
    assert next(stream, None) is not None  # so many numbers are refused without reading on


def test_an_index_does_not_keep_the_labels_of_rows_that_have_gone():
    frames = (
        pd.DataFrame({"x": X[some, 0]}, pd.MultiIndex.from_arrays([some, some % 2]))
        for some in batches(np.arange(ROWS))
    )
    assert len(held(frames)[0].index.levels[0]) < ROWS / 2


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 18, reason="PyArrow cannot yet cast views")
def test_arrow_views_as_polars_writes_them():
    frame = pl.DataFrame({"x": X[:, 0], "text": np.where(X[:, 1] > 1, "long" * 9, "short")})
    text = pl.col("text")
    frame = frame.with_columns(coded=text.cast(pl.Categorical), listed=pl.concat_list(text), nested=pl.struct(text))
    table, features = frame.to_arrow(compat_level=pl.CompatLevel.newest()), ["x", "text", "coded"]
    assert table["text"].type == pa.string_view()
    for data in table[:400], iter([table[:5000], frame[5000:].to_arrow()]):
        summary = hj.compress(data, N, features=features)
        assert summary.data.schema == table.schema
        assert summary.data.to_pylist() == frame[summary.indices].to_dicts()


def test_a_file_is_refused_with_the_way_to_read_it(tmp_path):
    pyarrow.parquet.write_table(pa.table(FRAME[:5]), path := tmp_path / "rows.parquet")
    with pyarrow.parquet.ParquetFile(path) as parquet, path.open("rb") as file:
        for data in path, str(path), parquet, file:
            with pytest.raises(TypeError, match=r"pl\.scan_parquet\(path\)"):
                hj.compress(data, N)


def test_a_leaf_goes_back_to_jax_only_if_it_always_came_so():
    ids = hj.compress(iter([jnp.arange(3), 2**40 + np.arange(3)]), N).data
    assert ids.tolist() == [0, 1, 2, 2**40, 2**40 + 1, 2**40 + 2]
    assert hj.merge([hj.compress(jnp.arange(3), N), hj.compress(ids[3:], N)], N).data.tolist() == ids.tolist()


def test_what_is_constant_in_each_xarray_batch_follows_its_rows():
    def stream():
        for station, some in enumerate(batches(X[:, 0], 3000)):
            yield xr.Dataset({"v": ("sample", some), "height": 10.0 * station, "unit": 1}, {"station": station})

    summary = hj.compress(stream(), N, strata="station")
    np.testing.assert_array_equal(summary.data["station"], summary.indices // 3000)
    np.testing.assert_array_equal(summary.data["height"], summary.indices // 3000 * 10)
    np.testing.assert_allclose(np.bincount(summary.strata, summary.weights), 1 / 3)
    assert summary.data["unit"].dims == ()


def test_a_sparse_matrix_that_cannot_be_indexed_is_still_rows():
    np.testing.assert_array_equal(hj.compress(sparse.dia_array(np.eye(3)), N).data.toarray(), np.eye(3))
