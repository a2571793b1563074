"""`features`, and keywords that name a column."""

import jax
import jax.numpy as jnp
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

ROWS, N = 200, 20
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(ROWS, 2)), RNG.uniform(1, 3, ROWS)
LABELS = np.where(X[:, 0] > 1, "high", "low")
COLUMNS = {
    "a": X[:, 0],
    "b": X[:, 1],
    "w": W,
    "kind": LABELS,
    "tags": [[1] * (row % 3) for row in range(ROWS)],
    "price": [f"${row}" for row in range(ROWS)],
    "broken": np.where(np.arange(ROWS) % 2, np.nan, np.inf),
}
TABLE = pd.DataFrame(COLUMNS)
CONTAINERS = {
    "pandas": lambda: TABLE,
    "polars": lambda: pl.DataFrame(COLUMNS),
    "arrow": lambda: pa.table(COLUMNS),
    "records": lambda: TABLE.to_dict("records"),
    "structured": lambda: TABLE.to_records(index=False),
    "dict": lambda: COLUMNS,
    "xarray": lambda: TABLE.to_xarray(),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_names_pick_what_is_matched_and_the_rows_come_back_whole(kind):
    data = CONTAINERS[kind]()
    summary = hj.compress(data, N, features=["b", "a"], weights="w", strata="kind", focus="w")
    plain = hj.compress(X, N, weights=W, strata=LABELS, focus=W)
    assert_same(summary, plain)
    assert type(summary.data) is type(data)
    tags = [row["tags"] for row in summary.data] if kind == "records" else summary.data["tags"]
    tags = tags.values if kind == "xarray" else tags
    assert [len(cell) for cell in tags] == list(summary.indices % 3)
    assert list(summary.strata) == list(LABELS[summary.indices])
    assert summary.total == pytest.approx(W.sum())
    np.testing.assert_array_equal(summary.assign(data), plain.assign(X, strata=LABELS))


def test_a_named_weight_is_matched_only_if_features_names_it():
    numbers = TABLE[["a", "b", "w"]]
    summary = hj.compress(numbers, N, weights="w")
    assert_same(summary, hj.compress(X, N, weights=W))
    assert dict(summary.quality(numbers)) == dict(hj.compress(X, N, weights=W).quality(X, weights=W))
    assert_same(hj.compress(numbers, N, weights="w", features=numbers.columns), hj.compress(numbers, N, weights=W))


def test_features_as_values_stand_for_rows_of_any_kind():
    expected, texts = hj.compress(X, N), [f"document {row}" for row in range(ROWS)]
    for data in texts, COLUMNS["tags"]:
        summary = hj.compress(data, N, features=X)
        assert summary.data == [data[row] for row in expected.indices]
    np.testing.assert_array_equal(summary.assign(data, features=X), expected.assign(X))
    assert_same(hj.compress(TABLE, N, features=TABLE[["a", "b"]]), expected)
    for method in summary.quality, summary.assign:
        with pytest.raises(ValueError, match="features were given as values"):
            method(data)


def test_one_name_nested_names_and_numbered_columns():
    assert_same(hj.compress(TABLE, N, features="a"), hj.compress(X[:, 0], N))
    expected = hj.compress(X, N)
    assert_same(hj.compress([{"at": {"x": x, "y": y}, "id": "?"} for x, y in X], N, features="at"), expected)
    assert_same(hj.compress({"at": {"x": X[:, 0], "y": X[:, 1], "z": W}}, N, features=["at.x", "at.y"]), expected)
    assert_same(hj.compress(pd.DataFrame(np.c_[W, X]), N, features=[1, 2]), expected)


def test_a_name_with_a_dot_is_not_nested_under_a_column():
    table, expected = pd.DataFrame({"x": X[:, 0], "x.old": X[:, 1]}), hj.compress(X[:, 0], N)
    for data in table.to_dict("list"), table.to_dict("records"), table.to_records(index=False):
        assert_same(hj.compress(data, N, features="x"), expected)
    records = [{"at": None if x > 1 else {"x": x}} for x in X[:, 0]]
    assert_same(hj.compress(records, N, features="at"), hj.compress(table["x"].where(table["x"] <= 1), N))


@pytest.mark.parametrize("kind", CONTAINERS)
def test_marginals_follow_the_names(kind):
    data = CONTAINERS[kind]()
    summary = hj.compress(data, N, features=["a", "b"], weights="w")
    first, second = plot.marginals(summary, data).axes
    assert (first.get_title(), second.get_title()) == ("a", "b")
    values, shares = first.lines[0].get_data()
    np.testing.assert_allclose(shares, (X[:, 0] <= values[:, None]) @ W / W.sum())
    (labels,) = plot.marginals(summary, data, columns=["kind"]).axes
    assert labels.patches[0].get_height() == pytest.approx(np.average(LABELS == "low", weights=W))
    plt.close("all")


def test_a_row_whose_features_are_all_missing_still_counts():
    table = TABLE.assign(a=TABLE["a"].where(W > 1.5), b=TABLE["b"].where(W > 1.5))
    summary = hj.compress(table, N, features=["a", "b"])
    assert summary.average(summary.data["a"].isna()) == pytest.approx(np.mean(W <= 1.5), abs=0.01)
    part = table[W <= 1.5]
    alike = hj.compress(part, N, features=["a", "b"])
    assert (alike.weights.tolist(), alike.total) == ([pytest.approx(1)], len(part))
    assert not alike.assign(table).any()


def test_chains_take_a_coordinate_as_strata():
    draws = xr.Dataset(
        {"x": (("chain", "draw", "dim"), X.reshape(4, -1, 2)), "y": (("chain", "draw"), W.reshape(4, -1))}
    )
    summary = hj.compress(draws, N, features="x", strata="chain")
    np.testing.assert_allclose(np.bincount(summary.data["chain"], summary.weights), 0.25)
    np.testing.assert_array_equal(summary.strata[summary.assign(draws)], np.repeat(range(4), 50).reshape(4, -1))


def test_scores_follow_the_names():
    draws = {"x": X + 0.5, "log_density": W}
    expected = hj.compress(draws["x"], N, scores=-draws["x"])
    assert_same(hj.compress(draws, N, features="x", scores={"x": -draws["x"]}), expected)


def test_gradients_reach_columns_that_are_not_matched():
    def total(values):
        summary = hj.compress(values, N, features=X)
        return summary.average(summary.data)

    expected = hj.compress(X, N)
    np.testing.assert_allclose(
        jax.grad(total)(jnp.asarray(W)), np.bincount(expected.indices, expected.weights, ROWS), atol=1e-6
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TABLE, {"features": ["a", "prize"]}, "names 'prize'.*Did you mean 'price'"),
        (TABLE, {"features": "a", "weights": "zzz"}, "weights names 'zzz'.*It has 'a', 'b'"),
        (TABLE, {"features": []}, "features is empty"),
        (TABLE, {"features": X[1:]}, r"features has rows \(199,\)"),
        (TABLE, {"features": TABLE[["a"]][::-1].rename(str)}, "different labels"),
        (TABLE, {"features": "broken"}, "column 'broken' of features"),
        (TABLE, {"features": "a", "weights": "kind"}, "does not hold numbers"),
        (X, {"strata": "kind"}, "columns have no names"),
        (X, {"features": [0, 1]}, r"features=data\[:, \[0, 2\]\]"),
        (X, {"features": X, "scores": -X}, "features must be names"),
        ({"x": X, "w": X}, {"weights": "w"}, "has 2 values in each row"),
    ],
)
def test_refusals_name_their_cause(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hj.compress(data, N, **options)


def test_wide_integers_are_numbers_and_a_repeated_name_is_refused():
    counts = np.arange(ROWS) ** 2
    assert_same(hj.compress(pl.DataFrame({"x": pl.Series(counts).cast(pl.Int128)}), N), hj.compress(counts, N))
    with pytest.raises(ValueError, match="More than one column is named 'a'"):
        hj.compress(TABLE[["a", "b", "a"]], N)


def test_dates_periods_and_intervals_have_averages():
    days = pd.to_datetime(["2020-01-01", "2020-01-05", None])
    values = {"date": days.date, "period": days.to_period("D"), "zoned": days.tz_localize("UTC").tz_convert("CET")}
    table = pd.DataFrame(values | {"bin": pd.cut([1, 5, 9], [0, 2, 6])})
    found = hj.Summary(None, np.array([0.6, 0.2, 0.2]), np.arange(3), "simplex", (9,), False).average(table)
    assert found == dict.fromkeys(values, np.datetime64("2020-01-02")) | {"bin": pytest.approx(1.75)}
