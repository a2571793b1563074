"""Data as users have it. Nearly all of it has three numeric columns once encoded, and so shares one program."""

import datetime
import io
import subprocess
import sys
from collections import namedtuple
from decimal import Decimal
from types import MappingProxyType

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse
from summaries import assert_same

import herdjax as hj
from herdjax.tables import named_columns

N = 20
COUNTS = np.random.default_rng(0).integers(0, 250, size=(200, 3))
X = COUNTS.astype(float)
DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta(COUNTS[:, 2], "D")
FRAME = pd.DataFrame({"price": X[:, 0] / 4, "count": COUNTS[:, 1], "day": DAYS})
Draws = namedtuple("Draws", ["mu", "theta"])


def assert_as_clean(summary, clean=X):
    assert_same(summary, hj.compress(clean, N))


@pytest.mark.parametrize(
    "data",
    [COUNTS, COUNTS.astype(np.uint8), X.astype(np.float32), np.asfortranarray(X), np.broadcast_to(X, X.shape)],
    ids=["int", "uint8", "float32", "fortran", "read-only"],
)
def test_arrays_of_any_dtype_and_layout(data):
    summary = hj.compress(data, N)
    assert_as_clean(summary)
    assert summary.data.dtype == data.dtype


def test_lists_booleans_and_vectors():
    summary = hj.compress(COUNTS.tolist(), N)
    assert_as_clean(summary)
    assert summary.data == COUNTS[summary.indices].tolist()
    assert_as_clean(hj.compress(list(X), N))
    assert_as_clean(hj.compress(hj.Empirical(X), N))
    assert_as_clean(hj.compress({"a": X[:, :2], "b": X[:, 2] > 99}, N), np.c_[X[:, :2], X[:, 2] > 99])
    for vector in (np.array([3, 1, 3, 3]), [3, 1, 3, 3], pd.Series([3, 1, 3, 3]), pl.Series([3, 1, 3, 3])):
        summary = hj.compress(vector, 1000)
        assert type(summary.data) is type(vector)
        assert dict(zip(summary.data, summary.weights, strict=True)) == {3: 0.75, 1: 0.25}
        assert summary.expect(lambda value: value) == 2.5


def test_pytrees_with_chains():
    draws = Draws(X[:, 0].reshape(4, 50), {"z": X[:, 1:].reshape(4, 50, 1, 2)})
    summary = hj.compress(draws, N, chains=True, weights=np.ones((4, 50)))
    assert_as_clean(summary)
    np.testing.assert_array_equal(summary.data.theta["z"], draws.theta["z"][np.unravel_index(summary.indices, (4, 50))])
    means = summary.expect(lambda draw: {"total": draw.mu + draw.theta["z"].sum()})
    assert means["total"] == pytest.approx(summary.weights @ X[summary.indices].sum(1))
    columns = named_columns(draws, chains=True)
    assert list(columns) == list(named_columns(summary.data)) == ["mu", "theta.z[0, 0]", "theta.z[0, 1]"]
    np.testing.assert_array_equal(columns["theta.z[0, 1]"], X[:, 2])
    assert_as_clean(hj.compress(MappingProxyType({"a": X[:, 0].tolist(), "b": X[:, 1:]}), N))


def test_a_numpyro_posterior_needs_no_glue():
    def model():
        numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal(1.0)), 1.0).expand([2]))

    mcmc = numpyro.infer.MCMC(
        numpyro.infer.BarkerMH(model, adapt_step_size=False), num_warmup=0, num_samples=200, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    summary = hj.compress(mcmc.get_samples(group_by_chain=True), N, chains=True)
    assert isinstance(summary.data["theta"], jax.Array)
    assert summary.data["theta"].shape == (N, 2)
    assert len(np.unique(summary.data["mu"])) == N  # though a Metropolis chain repeats its draws
    assert summary.expect(lambda draw: draw["mu"]) == pytest.approx(float(mcmc.get_samples()["mu"].mean()), abs=0.01)


@pytest.mark.parametrize("index", [np.arange(200)[::-1], np.arange(200) // 7, [f"row {i}" for i in range(200)]])
def test_frames_keep_their_index_and_dtypes(index):
    frame = FRAME.set_axis(index).astype({"count": "Int16"})
    summary = hj.compress(frame, N)
    assert_as_clean(summary)
    pd.testing.assert_frame_equal(summary.data, frame.iloc[summary.indices])


@pytest.mark.parametrize(
    "day",
    [
        DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        DAYS.date,
        DAYS - DAYS[0],
        DAYS.strftime("%Y-%m-%d"),
        DAYS.strftime("%Y-%m-%dT%H:%M:%S+02:00"),
        pd.Timestamp("2024-01-01").as_unit("ns") + pd.to_timedelta(COUNTS[:, 2], "ns"),
        [datetime.time(0, *divmod(count, 60)) for count in COUNTS[:, 2]],
        [Decimal(int(count)) for count in COUNTS[:, 2]],
        *(DAYS.strftime(form) for form in ["%Y/%m/%d %H:%M", "%b %d %Y", "%A, %d %B %Y", "%d-%b-%Y"]),
        [f"00:{count // 60:02}:{count % 60:02}" for count in COUNTS[:, 2]],
        DAYS.to_period("D"),
        pd.IntervalIndex.from_arrays(X[:, 2], X[:, 2] + 0.1),
        pd.IntervalIndex.from_arrays(DAYS, DAYS + pd.Timedelta(days=7)),
    ],
    ids=lambda day: str(day[0]),
)
def test_times_and_objects_count_as_numbers(day):
    assert_as_clean(hj.compress(FRAME.assign(day=day), N))


def test_months_count_as_their_first_days():
    months = pd.PeriodIndex.from_ordinals(COUNTS[:, 2], freq="M")
    for day in months, months.strftime("%Y-%m"), months.strftime("%b %Y"):
        assert_as_clean(hj.compress(FRAME.assign(day=day), N), FRAME.assign(day=months.start_time))


def test_intervals_with_one_midpoint_differ_by_length():
    assert len(hj.compress(pd.Series(pd.IntervalIndex.from_tuples([(0, 10), (4, 6)])), N).data) == 2
    assert len(hj.compress(pd.Series(pd.IntervalIndex.from_breaks([-np.inf, 0, np.inf])), N).data) == 2


def test_polars_parses_dates_where_there_is_no_pandas(monkeypatch):
    frame = pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "day": list(DAYS.strftime("%Y/%m/%d"))})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pandas", None)
        summary = hj.compress(frame, N)
    assert_as_clean(summary)


def test_no_table_library_is_needed():
    hide = "import sys; sys.modules.update(dict.fromkeys(['pandas', 'polars', 'pyarrow', 'xarray', 'arviz']))"
    use = "import herdjax as hj; assert len(hj.compress([{'a': 1, 'b': '2020-01-01'}, {'a': 2}], 2).data) == 2"
    subprocess.run([sys.executable, "-c", f"{hide}; {use}"], check=True)


def test_records_come_back_as_they_were():
    records = [{"z": int(c), "a": {"x": a, "y": b}} for a, b, c in X]
    summary = hj.compress(records, N)
    assert_as_clean(summary)
    assert all(row is records[index] for row, index in zip(summary.data, summary.indices, strict=True))
    assert summary.expect(lambda row: row["a"]["y"]) == pytest.approx(summary.weights @ X[summary.indices, 1])
    assert_as_clean(hj.compress([{"mu": row[0], "theta": row[1:]} for row in X], N))
    layers = hj.compress([{"w": X[:, :2]}, {"w": X[:, 2]}], N)  # a pytree, not two records
    assert_as_clean(layers)
    with pytest.raises(TypeError, match="Row 1 is a NoneType"):
        hj.compress([{"a": 1}, None], N)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_sparse_matrices_stay_sparse(kind):
    dense = X * (X > 99)
    summary = hj.compress(kind(dense), N)
    assert type(summary.data) is kind
    np.testing.assert_array_equal(summary.data.toarray(), hj.compress(dense, N).data)
    np.testing.assert_allclose(summary.expect(lambda row: row), summary.weights @ dense[summary.indices])
    assert_as_clean(hj.compress({"x": kind(X[:, :2]), "y": X[:, 2]}, N))


def test_sparse_matrices_that_cannot_be_read():
    with pytest.raises(ValueError, match="dense copy.*truncated SVD"):
        hj.compress(sparse.csr_array((10**6, 10**6)), N)
    with pytest.raises(TypeError, match="todense"):
        hj.compress(BCOO.fromdense(X), N)


def test_an_arrow_table():
    table = pa.Table.from_pandas(FRAME)
    summary = hj.compress(table, N)
    assert_as_clean(summary)
    assert summary.data.equals(table.take(summary.indices))


def test_an_integer_key_and_the_least_effort():
    for seed in 0, 7:
        summaries = [hj.compress(X, N, key=key, effort=1e-5) for key in (seed, jax.random.key(seed))]
        np.testing.assert_array_equal(summaries[0].indices, summaries[1].indices)
    assert len(set(summaries[0].indices)) == N
    assert not np.array_equal(summaries[0].indices, hj.compress(X, N, effort=1e-5).indices)


def test_data_far_wider_than_long_gets_a_word():
    with pytest.warns(UserWarning, match="only 4 rows, of 60 columns.*first axis.*chains=True") as caught:
        hj.compress(X[:80].reshape(4, 20, 3), N)
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="2 rows and 100000 columns.*chains=True.*column_stack"):
        hj.compress([np.zeros(100_000), np.ones(100_000)], 64)


def test_scores_with_other_columns_are_told_which():
    data = pd.DataFrame(np.tile(X, 3), columns=list("abcdefghi"))
    with pytest.raises(ValueError, match="only data has 'i', and only scores has 'z'"):
        hj.compress(data, N, scores=data.set_axis(list("abcdefghz"), axis=1))


@pytest.mark.parametrize("labels", ["category", "str", "object", pl.Categorical, pl.String])
def test_every_label_gets_its_share(labels):
    colour = np.where(COUNTS[:, 1] < 30, None, "red")
    columns = {"price": X[:, 0], "colour": colour.tolist()}
    in_pandas = isinstance(labels, str)
    frame = (
        pd.DataFrame(columns).astype({"colour": labels})
        if in_pandas
        else pl.DataFrame(columns).cast({"colour": labels})
    )
    summary = hj.compress(frame, N)
    assert type(summary.data) is type(frame)
    assert list(summary.data.dtypes) == list(frame.dtypes)
    assert summary.expect(lambda row: row["colour"] == "red") == pytest.approx(np.mean(colour == "red"), abs=0.002)


def test_identifiers_and_digit_codes_are_labels():
    frame = FRAME.assign(day=[f"{i:05d}" for i in range(200)], count=0, price=X[:, 0] > 99)
    summary = hj.compress(frame, N)
    assert summary.data["day"].nunique() == N
    assert summary.expect(lambda row: row["price"]) == pytest.approx(frame["price"].mean(), abs=0.002)


def reloaded(frame=FRAME, edit=lambda text: text, **options):
    return pd.read_csv(io.StringIO(edit(frame.to_csv(index=False, **options))))


def test_a_file_read_with_no_options_gives_the_clean_result():
    assert_as_clean(hj.compress(reloaded(), N))
    assert_as_clean(hj.compress(reloaded(edit=lambda text: text.replace(",", ", ").replace("\n", "\r\n\r\n")), N))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (reloaded(sep=";"), "'price;count;day' looks like several columns"),
        (reloaded(sep=";", decimal=","), "'price;count;day' looks like several columns"),
        (reloaded(sep="\t"), r"'price\\tcount\\tday' looks like several columns"),
        (reloaded(sep=" "), "'price count day' looks like several columns"),
        (reloaded(decimal=","), "'price' holds numbers as text"),
        (pd.DataFrame({"a": ["12.5", "1,300.5"]}), "such as '1,300.5'"),
        (reloaded(float_format="$%.2f"), "'price' holds numbers as text"),
        (reloaded(date_format="%d/%m/%Y"), "'day' holds dates as text"),
        (reloaded(date_format="%d-%b-%y"), "'day' holds dates as text"),
        (
            reloaded(edit=lambda text: text + "1.5,unknown,2024-01-01\n"),
            "'count' holds numbers as text.*'unknown' in row 200",
        ),
        (reloaded(edit=lambda text: text + "1.5,2,2024-13-45\n"), "'day' holds dates as text"),
    ],
)
def test_a_misread_file_is_refused_with_its_column(frame, message):
    with pytest.raises(ValueError, match=message):
        hj.compress(frame, N)


def test_frames_that_cannot_be_compressed():
    with pytest.raises(ValueError, match="different labels"):
        hj.compress(FRAME, N, weights=FRAME["count"].sort_values().rename(str))
    with pytest.raises(ValueError, match="chains=True"):
        hj.compress(FRAME, N, chains=True)
    with pytest.raises(TypeError, match="'a' holds lists"):
        hj.compress(pl.DataFrame({"a": [[1], [2, 3]]}), N)


def test_big_endian_numbers_give_the_same_summary():
    rows = np.random.default_rng(0).normal(size=(200, 2))
    found = hj.compress(rows.astype(">f8"), N)
    np.testing.assert_array_equal(found.data, hj.compress(rows, N).data)
    assert found.average(found.data) == pytest.approx(rows.mean(0), abs=0.01)
    assert found.quality(rows.astype(">f8"))["means"].gain > 5
