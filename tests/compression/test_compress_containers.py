"""Data as users have it. Nearly all of it has three numeric columns once encoded, and so shares one program."""

import datetime
import io
from collections import namedtuple
from decimal import Decimal
from types import MappingProxyType

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest

import herdjax as hj
from herdjax.tables import named_columns

N = 20
COUNTS = np.random.default_rng(0).integers(0, 250, size=(200, 3))
X = COUNTS.astype(float)
DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta(COUNTS[:, 2], "D")
FRAME = pd.DataFrame({"price": X[:, 0] / 4, "count": COUNTS[:, 1], "day": DAYS})
Draws = namedtuple("Draws", ["mu", "theta"])


def assert_as_clean(summary, clean=X):
    expected = hj.compress(clean, N)
    np.testing.assert_array_equal(summary.indices, expected.indices)
    np.testing.assert_allclose(summary.weights, expected.weights, atol=1e-6)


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
    ],
    ids=["zoned", "dates", "durations", "iso", "iso-offset", "nanoseconds", "times", "decimals"],
)
def test_times_and_objects_count_as_numbers(day):
    assert_as_clean(hj.compress(FRAME.assign(day=day), N))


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
        (reloaded(float_format="$%.2f"), "'price' holds numbers as text"),
        (reloaded(date_format="%d/%m/%Y"), "'day' holds dates as text"),
        (reloaded(date_format="%b %d, %Y"), "'day' holds dates as text"),
        (reloaded(edit=lambda text: text + "1.5,unknown,2024-01-01\n"), "'count' holds numbers as text.*'unknown'"),
        (reloaded(edit=lambda text: text + "1.5,2,2024-13-45\n"), "'day' holds dates as text"),
        (reloaded(edit=lambda text: "Sales,,\n" + text), "'Sales' holds numbers as text.*'price'"),
        (reloaded(edit=lambda text: "Sales\n" + text), "'Sales' looks like a line above the header.*'price'"),
        (reloaded(edit=lambda text: text + ",,\n"), "Row 200, column 'price'"),
        (reloaded(edit=lambda text: text + "1.5,2,\n"), "Row 200, column 'day'"),
        (reloaded(FRAME.assign(notes=None)), "'notes'.*every row"),
        (pd.DataFrame({"a": ["x", None], "b": ["y", None]}), "Row 1 is empty in column 'a'"),
        (pl.DataFrame({"a": [1, None]}), "Row 1, column 'a'"),
    ],
)
def test_a_misread_file_is_refused_with_its_column(frame, message):
    with pytest.raises(ValueError, match=message):
        hj.compress(frame, N)


def test_frames_that_cannot_be_compressed():
    with pytest.raises(ValueError, match="different indexes"):
        hj.compress(FRAME, N, weights=FRAME["count"].sort_values())
    with pytest.raises(ValueError, match="chains=True"):
        hj.compress(FRAME, N, chains=True)
    with pytest.raises(TypeError, match="Collect"):
        hj.compress(pl.LazyFrame({"a": [1]}), N)
    with pytest.raises(TypeError, match="'a' holds lists"):
        hj.compress(pl.DataFrame({"a": [[1], [2, 3]]}), N)
