"""`Summary.assign`."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from scipy.spatial.distance import cdist

import herdjax as hj

ROWS, N = 200, 20
RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(2, ROWS, 2)) * [1, 1000] + [0, 1e9]
LABELS = RNG.integers(0, 3, ROWS)


def distances(rows, summary):
    return cdist(rows, summary.data, "seuclidean", V=X.var(0))


def test_rows_go_to_the_nearest_in_the_original_units():
    summary = hj.compress(X, N)
    for rows in X, NEW, NEW[:1], NEW[:0], np.tile(NEW, (300, 1)):
        np.testing.assert_array_equal(summary.assign(rows), distances(rows, summary).argmin(1))


def test_a_summarys_methods_can_be_jitted(wide):
    summary = hj.compress(X, N)
    np.testing.assert_array_equal(jax.jit(summary.assign)(NEW), distances(NEW, summary).argmin(1))
    np.testing.assert_allclose(jax.jit(summary.average)(summary.data), summary.weights @ summary.data)


def test_a_kernel_of_ones_own_sets_the_distance():
    summary = hj.compress(X, N, kernel=hj.RBF(np.array([1.0, 3000.0])))
    for stretch in 1, 10, 100:  # the kernel's values are then lost beside 1, and then underflow
        rows = X.mean(0) + stretch * (NEW - X.mean(0))
        expected = cdist(rows, summary.data, "seuclidean", V=[1, 3000**2]).argmin(1)
        np.testing.assert_array_equal(summary.assign(rows), expected)


def test_rows_stay_in_their_stratum_unless_the_summary_lacks_it():
    summary, labels = hj.compress(X, N, strata=LABELS), np.arange(ROWS) % 4
    barred = (labels[:, None] != summary.strata) & (labels[:, None] < 3)
    np.testing.assert_array_equal(summary.assign(NEW, strata=labels), (distances(NEW, summary) + 99 * barred).argmin(1))


def test_equal_rows_that_are_both_kept_get_themselves():
    x = np.r_[X[:1], X[:-1]]
    summary = hj.compress(x, N, keep=[0, 1])
    np.testing.assert_array_equal(summary.assign(x)[summary.indices], range(N))


def test_labels_times_and_gaps_mean_the_same_in_a_part_of_a_table():
    table = pd.DataFrame(
        {
            "x": np.where(RNG.random(ROWS) < 0.2, np.nan, X[:, 0]),
            "kind": np.array(["a", "b", "c"])[LABELS],
            "when": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.uniform(0, 99, ROWS), "D"),
        }
    )
    summary = hj.compress(table, N)
    whole, some = summary.assign(table), np.flatnonzero((LABELS == 2) & (table["when"] > "2020-03-01"))
    np.testing.assert_array_equal(summary.assign(table.iloc[some, ::-1]), whole[some])
    assert np.mean(summary.data["kind"].to_numpy()[whole] == table["kind"]) > 0.8
    with pytest.raises(ValueError, match="lacks 'when'"):
        summary.assign(table[["x", "kind"]])


def test_no_row_depends_on_the_rare_labels_or_the_gaps_of_the_others():
    rng = np.random.default_rng(1)
    gaps = rng.random(ROWS) < 0.3
    table = pd.DataFrame(
        {
            "city": [f"city {code}" for code in rng.zipf(1.2, ROWS)],
            "a": np.where(gaps, np.nan, X[:, 0]),
            "b": np.where(gaps ^ (rng.random(ROWS) < 0.03), np.nan, NEW[:, 0]),
        }
    )
    summary = hj.compress(table, N)
    parts = [summary.assign(table[start : start + 5]) for start in range(0, ROWS, 5)]
    np.testing.assert_array_equal(np.concatenate(parts), summary.assign(table))


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ns]"])
def test_nanoseconds_mean_the_same_beside_another_dtype(dtype):
    table = pd.DataFrame({"x": X[:, 0], "when": (10**15 * np.arange(ROWS)).astype(dtype)})
    summary, unknown = hj.compress(table, N), table.assign(when=np.array("NaT", dtype))
    assert len(set(summary.assign(unknown))) > 1
    np.testing.assert_array_equal(summary.assign(table.assign(when=np.nan)), summary.assign(unknown))
    np.testing.assert_array_equal(summary.assign(table.to_dict("records")), summary.assign(table))


def test_labels_a_nanosecond_apart_are_two():
    labels = LABELS.astype("datetime64[ns]")
    summary = hj.compress(X, N, strata=labels)
    np.testing.assert_array_equal(LABELS[summary.indices][summary.assign(X, strata=labels)], LABELS)


def test_no_row_goes_to_a_traced_summarys_padding():
    x = np.tile(NEW[:5, 0].astype(np.float32), 4)
    summary = jax.jit(lambda x: hj.compress(x, 8))(x)
    assert (np.diff(summary.indices) >= 0).all()
    assert summary.assign(x).max() == 4


def test_balanced_counts_follow_the_weights_at_the_least_distance():
    summary = hj.compress(X, N, strata=LABELS)
    found = summary.assign(X, strata=LABELS, balanced=True)
    counts, costs = np.bincount(found), distances(X, summary) ** 2 + 1e4 * (LABELS[:, None] != summary.strata)
    assert np.abs(counts - ROWS * summary.weights).max() < 1
    np.testing.assert_array_equal(found[summary.indices], range(N))
    costs[summary.indices] = 1e4 * (1 - np.eye(N))
    sums = np.vstack([np.kron(np.eye(ROWS), np.ones(N)), np.tile(np.eye(N), ROWS)])
    best = linprog(costs.ravel(), A_eq=sums, b_eq=np.r_[np.ones(ROWS), counts]).fun
    assert costs[range(ROWS), found].sum() == pytest.approx(best)
    longer = summary.assign(np.tile(X, (6, 1)), strata=np.tile(LABELS, 6), balanced=True)
    assert np.abs(np.bincount(longer) - 6 * ROWS * summary.weights).max() < 1


@pytest.mark.parametrize(
    ("made", "rows", "options", "message"),
    [
        ({"strata": LABELS}, X, {}, "pass each row's label"),
        ({}, X, {"strata": LABELS}, "without strata"),
        ({}, X[:, :1], {}, "must have the columns"),
        ({}, X * np.nan, {}, "NaN or infinite"),
        ({"weights": 1 + LABELS}, X, {"balanced": True}, "unequal weight"),
    ],
)
def test_refusals_name_their_cause(made, rows, options, message):
    with pytest.raises(ValueError, match=message):
        hj.compress(X, N, **made).assign(rows, **options)
