"""Whatever has labels may come in any order. Most of the data has 200 rows, and so shares one program."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from scipy import stats

import herdjax as hj

N, ROWS = 20, 200
RNG = np.random.default_rng(7)
X = RNG.normal(size=(ROWS, 3))
INDEXES = {
    "default": pd.RangeIndex(ROWS),
    "text": pd.Index([f"row {row}" for row in RNG.permutation(ROWS)]),
    "two levels": pd.MultiIndex.from_product([list("ba"), range(ROWS // 2)]),
}
TABLE = pd.DataFrame(X, INDEXES["text"], list("cab"))
DRAWS = xr.DataArray(
    X.reshape(4, 50, 3), {"chain": [4, 3, 2, 1], "draw": range(50), "k": list("cab")}, ("chain", "draw", "k")
)
CORRELATION = pd.DataFrame([[1, 0.1, 0.2], [0.1, 1, 0.3], [0.2, 0.3, 1]], list("cab"), list("cab"))
KERNEL, NORMAL, UNIT = hj.RBF(2.0), hj.Gaussian(np.zeros(3), 1), stats.uniform()


def shuffled(x, rng):
    """The same labelled values, with every axis in another order."""
    if isinstance(x, dict):
        return {key: shuffled(x[key], rng) for key in rng.permutation(list(x)).tolist()}
    if isinstance(x, xr.DataArray):
        x = x.isel({dim: rng.permutation(size) for dim, size in x.sizes.items()})
        return x.transpose(*rng.permutation(x.dims).tolist())
    return x.iloc[tuple(map(rng.permutation, x.shape))]


def relabelled(x):
    """The same values, with one label that nothing else has."""
    if isinstance(x, dict):
        return {key: relabelled(part) for key, part in x.items()}
    if isinstance(x, xr.DataArray):
        return x.assign_coords(chain=x["chain"] * 10)
    return x.set_axis(pd.Index(["stranger", *x.index[1:]], tupleize_cols=False))[::-1]


def rows_of(summary):
    return summary.indices, summary.weights


def assert_same(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7, equal_nan=False)


def check(call, given, name):
    expected, rng = call(given), np.random.default_rng(1)
    for _ in range(2):
        assert_same(call(shuffled(given, rng)), expected)
    with pytest.raises(ValueError, match=name):
        call(relabelled(given))


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize(
    ("keyword", "make"),
    [
        ("weights", lambda table: np.exp(table["a"])),
        ("focus", lambda table: np.exp(table["a"])),
        ("strata", lambda table: (table["b"] > 0).map({True: "up", False: "down"})),
        ("keep", lambda table: table["c"] > 2),
        ("features", lambda table: dict((table**3).items())),
        ("scores", lambda table: 0.3 - table),
    ],
)
def test_keywords_are_matched_to_a_tables_rows(index, keyword, make):
    table = TABLE.set_axis(INDEXES[index])
    check(lambda given: rows_of(hj.compress(table, N, **{keyword: given})), make(table), keyword)


@pytest.mark.parametrize(
    ("data", "keyword", "given"),
    [
        (DRAWS, "weights", np.exp(DRAWS.sum("k"))),
        (DRAWS, "weights", np.exp(DRAWS.sum("k")).to_series()),
        (DRAWS, "weights", np.exp(DRAWS.sum("k")).to_pandas()),
        (DRAWS, "keep", DRAWS.sum("k") > 3),
        (DRAWS, "scores", 0.3 - DRAWS),
        (xr.DataArray(TABLE), "weights", np.exp(TABLE["a"])),
        (dict(TABLE.items()), "weights", np.exp(TABLE["a"])),
        (dict(TABLE.items()), "scores", 0.3 - TABLE),
        ({"theta": TABLE}, "scores", {"theta": 0.3 - TABLE}),
    ],
)
def test_keywords_are_matched_to_other_containers(data, keyword, given):
    check(lambda given: rows_of(hj.compress(data, N, **{keyword: given})), given, keyword)


def test_a_dict_of_series_follows_its_first_key():
    check(lambda rest: hj.compress({"a": TABLE["a"]} | rest, N).data, dict(TABLE[["b", "c"]].items()), "'b' and 'a'")
    with pytest.raises(ValueError, match="'c' has no index"):
        hj.compress({"a": TABLE["a"], "b": TABLE["b"][::-1], "c": X[:, 0]}, N)


def test_series_as_rows_are_matched_to_the_first():
    rows = [row.sort_values() if place else row for place, (_, row) in enumerate(TABLE.iterrows())]
    assert_same(np.array(hj.compress(rows, N).data), hj.compress(X, N).data)


def test_without_labels_on_one_side_rows_go_by_position_unless_they_may_have_moved():
    weights = np.exp(X[:, 0])
    expected = rows_of(hj.compress(X, N, weights=weights))
    assert_same(rows_of(hj.compress(TABLE, N, weights=pd.Series(weights))), expected)
    assert_same(rows_of(hj.compress(X, N, weights=pd.Series(weights, 2 * np.arange(ROWS)))), expected)
    with pytest.raises(ValueError, match="weights has an index .* out of order"):
        hj.compress(X, N, weights=pd.Series(weights).sort_values())
    with pytest.raises(ValueError, match="weights has the default index"):
        hj.compress(pd.DataFrame(X).sort_values(0), N, weights=pd.Series(weights))
    with pytest.raises(ValueError, match="labels repeat"):
        hj.compress(
            pd.DataFrame(X, np.arange(ROWS) // 2 + 1), N, weights=pd.Series(weights, np.arange(ROWS)[::-1] // 2 + 1)
        )


@pytest.mark.parametrize("data", [TABLE, TABLE.reset_index(drop=True), DRAWS], ids=["text", "default", "xarray"])
def test_a_summarys_methods(data):
    summary, rng = hj.compress(data, N), np.random.default_rng(2)
    values = summary.data[:, 0] if data is DRAWS else summary.data["a"]
    check(summary.average, values, "values")
    check(lambda values: summary.quantile(values, 0.3), values, "values")
    moved = shuffled(data, rng)
    assert_same(summary.quality(moved)["means"], summary.quality(data)["means"])
    if data is DRAWS:
        assert_same(summary.assign(data.sel(k=list("abc"))), summary.assign(data))
    else:
        assert_same(pd.Series(summary.assign(moved), moved.index)[data.index], summary.assign(data))


def test_values_beside_a_summary_of_an_array_may_have_been_sorted():
    summary = hj.compress(X, N)
    check(summary.average, pd.Series(summary.data[:, 0]), "values")


def test_what_f_returns_keeps_its_labels():
    summary = hj.compress(TABLE, N)
    means = summary.expect(lambda row: pd.Series(row).sort_values())
    assert means.to_dict() == pytest.approx(summary.average(summary.data))
    with pytest.raises(ValueError, match="A value of f"):
        summary.expect(lambda row: pd.Series(row).nlargest(1))


@pytest.mark.parametrize("index", INDEXES)
def test_a_kept_summary_is_found_by_its_labels(index):
    table = TABLE.set_axis(INDEXES[index])
    first = hj.compress(table, N - 3)
    rest = table.drop(table.index.difference(first.data.index)[:5])
    for data in shuffled(table, np.random.default_rng(3)), rest:
        second = hj.compress(data, N, keep=first)
        assert set(second.data.index[second.kept]) == set(first.data.index)


def test_real_labels_are_trusted_where_the_values_have_changed():
    first = hj.compress(TABLE, N - 3)
    second = hj.compress(2 * TABLE[::-1], N, keep=first)
    assert set(second.data.index[second.kept]) == set(first.data.index)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        pd.DataFrame,
        pl.DataFrame,
        lambda x: pa.table(dict(zip("abc", x.T, strict=True))),
        lambda x: [dict(zip("abc", row, strict=True)) for row in x],
        lambda x: xr.DataArray(x.reshape(4, 50, 3), {"draw": range(50)}, ("chain", "draw", "k")),
    ],
)
def test_with_no_labels_a_summarys_rows_must_be_where_they_were(convert):
    first = hj.compress(convert(X), N - 3)
    second = hj.compress(convert(X), N, keep=first)
    np.testing.assert_array_equal(second.indices[second.kept], first.indices)
    with pytest.raises(ValueError, match="keep is a summary"):
        hj.compress(convert(X[::-1]), N, keep=first)
    with pytest.raises(ValueError, match="summary's rows neither"):
        first.quality(convert(X[::-1]))


def test_columns_that_were_not_matched_may_change_between_rounds():
    table = pl.DataFrame(X, schema=list("abc")).with_columns(answer=0)
    first = hj.compress(table, N - 3, features=list("abc"))
    assert hj.compress(table.with_columns(answer=1), N, features=list("abc"), keep=first).kept.sum() == N - 3


def test_merged_parts_may_order_their_columns_differently():
    def merged(first, second, **keywords):
        return rows_of(hj.merge([hj.compress(first, ROWS, **keywords), hj.compress(second, ROWS, **keywords)], N))

    assert_same(merged(TABLE[:100], TABLE[100:][list("abc")]), merged(TABLE[:100], TABLE[100:]))
    assert_same(merged(DRAWS[:2], DRAWS[2:].sel(k=list("abc"))), merged(DRAWS[:2], DRAWS[2:]))
    halves = TABLE[:100], TABLE[100:]
    assert_same(merged(*halves, features=pd.DataFrame(X[:100])), merged(*halves, features=X[:100]))


def test_a_table_inside_a_batch_cannot_change_its_columns_order():
    with pytest.raises(TypeError, match=r"Batch 1 .* \['a', 'b', 'c'\]"):
        hj.compress(iter([{"x": TABLE}, {"x": TABLE[list("abc")]}]), N)


FEW = TABLE[:12]
POSITIVE = np.exp(FEW["a"])


@pytest.mark.parametrize(
    ("call", "given", "name"),
    [
        (lambda x: hj.Empirical(FEW, x), POSITIVE, "weights"),
        (lambda x: hj.Scored(FEW, x), -FEW, "scores"),
        (lambda x: hj.Scored(FEW, -FEW, x), POSITIVE, "weights"),
        (lambda x: hj.Rule(FEW, x), POSITIVE, "weights"),
        (lambda x: hj.Rule(FEW, indices=x), POSITIVE.rank().astype(int), "indices"),
        (lambda x: hj.Gaussian(FEW.mean(), x), FEW.var(), "cov"),
        (lambda x: hj.Gaussian(FEW.mean(), x), FEW.cov(), "cov"),
        (lambda x: hj.Uniform(FEW.min(), x), FEW.max(), "high"),
        (lambda x: hj.GaussianMixture(x, FEW, 1.0), POSITIVE, "weights"),
        (lambda x: hj.GaussianMixture(POSITIVE, FEW, x), FEW**2, "covs"),
        (lambda x: hj.mmd(KERNEL, NORMAL, FEW, x), POSITIVE, "weights"),
        (lambda x: hj.bq(KERNEL, NORMAL, FEW, x).mean, POSITIVE, "values"),
        (lambda x: hj.bq(KERNEL, NORMAL, FEW, POSITIVE, noise=x).mean, POSITIVE, "noise"),
        (lambda x: hj.Copula(dict.fromkeys("abc", UNIT), x).correlation, CORRELATION, "correlation"),
    ],
)
def test_paired_arguments_of_the_core(call, given, name):
    check(call, given, name)


def test_fit_and_gram(monkeypatch):
    monkeypatch.setattr("herdjax.quadrature.fitting._fit", lambda *problem: problem)  # which is slow to compile
    check(lambda x: hj.fit(KERNEL, FEW, x), POSITIVE, "values")
    check(lambda x: hj.fit(KERNEL, FEW, POSITIVE, noise=x), POSITIVE, "noise")
    assert_same(KERNEL.gram(FEW, FEW[list("abc")]), KERNEL.gram(FEW, FEW))


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.reset_index(drop=True),
        lambda table: table[::-1].reset_index(),
        pl.from_pandas,
        lambda table: pl.from_pandas(table[::-1].reset_index()),
        lambda table: pa.table(table.reset_index(drop=True)),
        lambda table: pa.record_batch(table[::-1]),
        xr.DataArray,
    ],
)
def test_correlations_of_any_library(convert):
    table = convert(CORRELATION)
    assert hj.Copula({"b": UNIT, "c": UNIT}, table).correlation[0, 1] == 0.2
    np.testing.assert_array_equal(hj.Copula([UNIT] * 3, table).correlation, CORRELATION)
    with pytest.raises(ValueError, match=r"correlation lacks \['z'\]"):
        hj.Copula(dict.fromkeys("abz", UNIT), table)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_correlations_with_made_up_labels_go_by_position(library):
    copula = hj.Copula(dict.fromkeys("zyx", UNIT), library(CORRELATION.to_numpy()))
    np.testing.assert_array_equal(copula.correlation, CORRELATION)


def test_an_ascending_index_is_not_taken_for_the_order_of_the_rows():
    table = pd.DataFrame({"id": [3, 1, 2], "v": [9.0, 1.0, 2.0]})
    with pytest.raises(ValueError, match="different labels"):
        hj.compress(table[["v"]], 2, weights=table.groupby("id").v.sum())
    with pytest.raises(ValueError, match="no index to match"):
        hj.Empirical(table.to_numpy(), table.groupby(table.id.astype(str)).v.sum())


def test_vectors_of_two_libraries_are_matched():
    mean, variances = xr.DataArray([0.0, 0.0], {"k": ["a", "b"]}), pd.Series({"b": 4.0, "a": 1.0})
    np.testing.assert_array_equal(hj.Gaussian(mean, variances).cov, [1, 4])
