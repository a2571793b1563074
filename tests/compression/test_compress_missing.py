"""Tables with gaps, and the leftovers of spreadsheets."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from summaries import assert_same

import herdjax as hj
from herdjax import plot

N = 20
RNG = np.random.default_rng(0)
UNKNOWN = RNG.random(200) < 0.2
PEOPLE = pd.DataFrame(
    {"age": np.where(UNKNOWN, np.nan, RNG.gamma(6, 5, 200)), "lived": RNG.random(200) < np.where(UNKNOWN, 0.1, 0.5)}
)
SALES = pd.DataFrame({"price": RNG.integers(1, 999, 200) / 4, "count": RNG.integers(0, 250, 200), "sold": UNKNOWN})
TEXT = SALES.to_csv(index=False)
HEADER, BODY = TEXT.split("\n", 1)


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.mark.parametrize("weights", [None, np.where(UNKNOWN, 3, 1) * np.linspace(1, 2, 200)])
def test_the_missing_share_and_the_mean_of_the_rest_are_matched(weights):
    summary = hj.compress(PEOPLE, N, weights=weights)
    masses = np.ones(200) if weights is None else weights
    assert summary.average(summary.data["age"].isna()) == pytest.approx(np.average(UNKNOWN, 0, masses), abs=0.005)
    means = summary.average(summary.data)
    assert means["age"] == pytest.approx(np.average(PEOPLE["age"][~UNKNOWN], 0, masses[~UNKNOWN]), rel=0.005)
    assert means["lived"] == pytest.approx(np.average(PEOPLE["lived"], 0, masses), abs=0.005)
    assert summary.quality(PEOPLE, weights=weights)["means"].gain > 10


def without_nan(frame):
    return frame.astype(object).where(frame.notna(), None)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.convert_dtypes(),
        without_nan,
        lambda frame: frame.assign(age=pd.Timestamp("2000") + pd.to_timedelta(frame["age"], "D")),
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda frame: frame.to_dict("records"),
        lambda frame: without_nan(frame).to_dict("records"),
        lambda frame: [row.dropna().to_dict() for _, row in frame.iterrows()],
        lambda frame: frame.to_records(index=False),
        xr.Dataset.from_dataframe,
    ],
    ids=["NA", "None", "NaT", "polars", "arrow", "records", "null", "absent keys", "structured", "xarray"],
)
def test_every_way_of_writing_a_gap(convert):
    data = convert(PEOPLE)
    summary = hj.compress(data, N)
    assert_same(summary, hj.compress(PEOPLE, N))
    assert type(summary.data) is type(data)


def test_a_gap_in_a_lone_or_constant_column_is_a_value():
    for data in pd.Series([0.1, np.nan, 0.1, 0.1]), pd.DataFrame({"a": [0.1, np.nan, 0.1, 0.1], "b": None}):
        assert sorted(hj.compress(data, N).weights) == pytest.approx([0.25, 0.75])


def test_what_is_not_a_gap_is_refused():
    with pytest.raises(ValueError, match="Row 7, column 'age'"):
        hj.compress(PEOPLE.assign(age=PEOPLE["age"].mask(PEOPLE.index == 7, np.inf)), N)
    for data, scores in [(PEOPLE.to_numpy(float), None), (PEOPLE, PEOPLE.fillna(0))]:
        with pytest.raises(ValueError, match=f"Row {UNKNOWN.argmax()}, column"):
            hj.compress(data, N, scores=scores)
    with pytest.raises(ValueError, match="every value is missing"):
        hj.compress(pd.DataFrame({"a": [np.nan] * 3, "b": None}), N)
    with pytest.raises(ValueError, match="all zero"):
        hj.compress(PEOPLE, N, weights=np.zeros(200))


@pytest.mark.parametrize("sold", [UNKNOWN, np.where(UNKNOWN, "yes", "no")])
def test_empty_columns_and_rows_change_nothing(sold):
    clean = SALES.assign(sold=sold)
    header, body = clean.to_csv(index=False).replace("\n", ",\n").split("\n", 1)
    frame = read(f"{header}\n,,,\n{body},,,\n,,,\n")
    summary = hj.compress(frame, N)
    assert_same(summary, hj.compress(clean, N), shift=1)
    assert summary.quality(frame)["means"].gain > 10
    assert_same(hj.compress(frame, N, weights=frame["count"]), hj.compress(clean, N, weights=clean["count"]), shift=1)


def test_marginals_leave_out_empty_rows_and_stop_short_by_the_missing_share():
    frame = read(PEOPLE.to_csv(index=False) + ",\n" * 50)
    figure = plot.marginals(hj.compress(frame, N), frame)
    for line in figure.axes[0].lines:
        ages, shares = line.get_data()
        assert shares[~np.isnan(ages)].max() == pytest.approx(1 - UNKNOWN.mean(), abs=0.01)
    plt.close(figure)


TOTALS = f"{SALES['price'].sum()},{SALES['count'].sum()}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"Sales,,\n{TEXT}", r"Row 0 \('price', 'count', 'sold'\).* real header, below a title row 'Sales'"),
        (f"Sales,,\nby shop,,\n,,\n{TEXT}", r"Row 2 \('price'.* title row 'Sales'"),
        (f"Sales\n{TEXT}", "'Sales' looks like a title row"),
        (f"{HEADER}\nEUR,pieces,\n{BODY}", r"Row 0 \('EUR', 'pieces'\).* two-row header"),
        (f"{TEXT}{TOTALS},Total\n", "Row 200 .*'Total'.* a total"),
        (f"{TEXT}{TOTALS},\n,,\n", "Row 200 .* a total"),
        (f"{TEXT}Total,{SALES['count'].sum()},\n", r"Row 200 \('Total'.* a total"),
        (f"{TEXT}Source: the till,,\n", r"Row 200 \('Source: the till'\).* a note"),
        (TEXT + TEXT, r"Row 200 \('price'.* repeated header"),
    ],
    ids=["title", "titles", "short title", "units", "total", "bare total", "total in numbers", "note", "joined files"],
)
def test_a_row_that_is_not_data_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        hj.compress(read(text), N)


def test_tables_that_only_resemble_a_misread_file():
    expected = hj.compress(SALES, N)
    assert_same(hj.compress(read(f"{HEADER}\nEUR,pieces,flag\n{BODY}", header=[0, 1]), N), expected)
    assert_same(hj.compress(read(f"{TEXT}{TOTALS},True\n"), N, weights=np.arange(201) < 200), expected)
    for frame in (
        pd.DataFrame({"a": [1, 2, 3], "b": [2, 2, 4]}),
        pd.DataFrame({"firm": [*"abcdef", "Total"], "staff": [1, 2, 3, 4, 5, 6, 7]}),
        pd.DataFrame({"size": 2 ** np.arange(N), "bytes": 8 * 2 ** np.arange(N)}),
        pd.DataFrame({"P(y|x)": [0.1, 0.2]}),
        pd.DataFrame({"f(a;b;c)": [0.1, 0.2], "kind": ["x", "y"]}),
    ):
        assert len(hj.compress(frame, N).data) == len(frame)
