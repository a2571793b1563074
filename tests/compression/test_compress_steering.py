"""`strata`, `keep` and `focus`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from summaries import assert_same, sharded

import herdjax as hj
from herdjax.compression.steering import apportion

ROWS, N = 200, 20
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 2))
LABELS = np.minimum(RNG.geometric(0.4, ROWS), 6)
FOCUS = np.where(X[:, 0] > 1, 10.0, 1.0)
LONG = RNG.normal(size=(6000, 2))


def assert_meets(summary, labels, weights, keep):
    shares = np.bincount(labels, weights) / weights.sum()
    np.testing.assert_allclose(np.bincount(labels[summary.indices], summary.weights, len(shares)), shares, rtol=1e-5)
    if keep is not None:
        assert set(keep) == set(np.asarray(summary.indices)[np.asarray(summary.kept)].tolist())


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(0, 7))
def test_shares_are_exact_and_kept_rows_stand_for_themselves(seed, count, kept):
    rng = np.random.default_rng(seed)
    x, labels = np.round(rng.standard_t(3, (ROWS, 2)), seed % 3), np.minimum(rng.geometric(0.4, ROWS), count)
    weights, keep = rng.lognormal(0, 2, ROWS), rng.choice(ROWS, kept, replace=False)
    summary = hj.compress(x, N, weights=weights, strata=labels, keep=keep, focus=rng.lognormal(0, 2, ROWS))
    assert_meets(summary, labels, weights, keep)
    assert len(set(summary.indices)) == N
    assert (summary.weights >= summary.kept * weights[summary.indices] / weights.sum() * (1 - 1e-9)).all()


@pytest.mark.parametrize(("weighting", "n"), [("simplex", 300), ("free", N)])
def test_lone_labels_and_kept_rows_are_found_beyond_the_pool(weighting, n):
    labels, keep = np.zeros(len(LONG), int), [5, 77, 5000]
    labels[100 : 100 + n // 2] = np.arange(n // 2)
    summary = hj.compress(LONG, n, strata=labels, keep=keep, weighting=weighting, effort=0.3)
    assert_meets(summary, labels, np.ones(len(LONG)), keep)
    assert len(set(summary.indices)) == n
    np.testing.assert_allclose(summary.average(summary.data), LONG.mean(0), atol=0.01)


@pytest.mark.parametrize("n", [N, 300])
def test_equal_weights_give_each_label_the_nearest_number_of_rows(n):
    labels = np.repeat([0, 1, 2, 3], [1, 1199, 1800, 3000])
    summary = hj.compress(LONG, n, strata=labels, keep=[1, -1], weighting="equal", effort=0.5)
    counts = np.bincount(labels[summary.indices])
    assert counts[0] == 1
    assert len(set(summary.indices)) == n
    assert {1, 5999} <= set(summary.indices)
    assert sorted(np.array([2, 3, 5]) * n // 10 - counts[1:]) == [0, 0, 1]
    np.testing.assert_allclose(summary.weights, 1 / n)
    np.testing.assert_allclose(summary.data.mean(0), LONG.mean(0), atol=0.5 / n**0.5)


@given(st.lists(st.tuples(st.floats(0.01, 1), st.integers(0, 2)), min_size=1, max_size=4), st.integers(0, 5))
def test_apportioning_against_brute_force(parts, spare):
    shares, least = np.array(parts).T
    total = int(least.sum()) + spare
    ideal = total * shares / shares.sum()
    ways = np.array([way for way in itertools.product(range(total + 1), repeat=len(parts)) if sum(way) == total])
    found = apportion(ideal, least, total)
    assert found.sum() == total
    assert (found >= least).all()
    assert np.sum((found - ideal) ** 2) <= np.sum((ways[(ways >= least).all(1)] - ideal) ** 2, axis=1).min() + 1e-6


@pytest.mark.parametrize(
    "labels",
    [
        ["a", None, "b", float("nan")],
        np.array([0.5, np.nan, 2, np.nan]),
        pd.Series(["1", None, "$2", None], dtype="category"),
        pd.Series([1, None, 2, None], dtype="Int64"),
        np.array(["2020-01-01", "NaT", "2021-01-01", "NaT"], "datetime64[ns]"),
    ],
)
def test_a_missing_label_is_a_label_and_equal_rows_of_two_strata_are_not_copies(labels):
    summary = hj.compress(np.ones(4), 3, strata=labels)
    assert sorted(summary.weights) == [0.25, 0.25, 0.5]
    assert pd.isna(summary.strata[summary.weights.argmax()])
    assert len(set(summary.assign(np.ones(4), strata=labels)[[1, 3]])) == 1


def test_tuples_cross_two_columns_even_with_gaps():
    table = pd.DataFrame({"a": LABELS > 2, "b": np.where(X[:, 0] > 0, np.nan, 1.0)})
    summary = hj.compress(X, N, strata=list(zip(table["a"], table["b"], strict=True)))
    assert set(summary.strata) == {(False, None), (False, 1), (True, None), (True, 1)}
    assert_meets(summary, 2 * (LABELS > 2) + (X[:, 0] > 0), np.ones(ROWS), None)
    with pytest.raises(ValueError, match="one column.*zip"):
        hj.compress(table, N, strata=["a", "b"])


def test_an_index_is_taken_for_positions_only_where_they_are_the_same():
    table = pd.DataFrame(X)
    worst = table.nlargest(2, 0).index
    assert_same(hj.compress(table, N, keep=worst), hj.compress(X, N, keep=np.argsort(X[:, 0])[-2:]))
    for moved in table[::-1], table[1:], table.loc[worst]:
        with pytest.raises(ValueError, match=r"index.isin\(labels\)"):
            hj.compress(moved, N, keep=worst)


def test_a_label_of_no_weight_takes_no_row():
    summary = hj.compress(X, N, weights=np.arange(ROWS) % 10 == 0, strata=np.arange(ROWS))
    np.testing.assert_array_equal(summary.indices, range(0, ROWS, 10))


def test_kept_rows_get_the_best_weights_above_their_own():
    keep, kernel = np.argsort(X[:, 0])[[0, 1, 2, 3, 100, 101]], hj.RBF(3.0)
    summary = hj.compress(X, 7, keep=keep, kernel=kernel)
    pairs = np.exp(-np.sum((summary.data[:, None] - X) ** 2, axis=2) / 18)
    best = minimize(
        lambda w: w @ pairs[:, summary.indices] @ w - 2 * w @ pairs.mean(1),
        np.full(7, 1 / 7),
        bounds=[(kept / ROWS, 1) for kept in summary.kept],
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-14,
    )
    assert best.x[summary.kept].min() == pytest.approx(1 / ROWS)
    np.testing.assert_allclose(summary.weights, best.x, atol=1e-5)


def test_the_others_are_chosen_knowing_the_kept_rows():
    keep = np.flatnonzero(X[:, 0] > 0)[:10]
    summary = hj.compress(X, N, keep=keep)
    assert np.mean(summary.data[~summary.kept, 0] < 0) >= 0.7
    np.testing.assert_allclose(summary.average(summary.data), X.mean(0), atol=0.005)
    earlier = hj.compress(X, 10, weights=np.isin(range(ROWS), keep))
    for same in keep - ROWS, [*keep, *keep], set(keep), np.isin(range(ROWS), keep), earlier:
        np.testing.assert_array_equal(hj.compress(X, N, keep=same).indices, summary.indices)


def test_focus_moves_rows_and_leaves_the_averages():
    focus = np.where(LONG[:, 0] > 1.28, 20, 1)
    plain, focused = hj.compress(LONG, 48), hj.compress(LONG, 48, focus=focus)
    assert np.sum(focused.focus > 1) > 3 * np.sum(focus[plain.indices] > 1)
    assert focused.average(focused.focus > 1) == pytest.approx(np.mean(focus > 1), abs=1e-3)
    np.testing.assert_allclose(focused.average(focused.data), LONG.mean(0), atol=2e-4)
    np.testing.assert_allclose(focused.average(focused.data**2), np.mean(LONG**2, axis=0), atol=0.1)
    levels = [0.93, 0.95, 0.97]
    np.testing.assert_allclose(focused.quantile(focused.data[:, 0], levels), np.quantile(LONG[:, 0], levels), atol=0.04)
    np.testing.assert_array_equal(hj.compress(LONG, 48, focus=focus * 2.0**80).indices, focused.indices)


@pytest.mark.slow
def test_a_steep_focus_leaves_a_wide_tables_shares_better_than_random_rows():
    levels, errors = np.array([0.2, 0.4, 0.6, 0.8])[:, None], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.standard_t(4, (2000, 1)) + rng.standard_t(4, (2000, 20))
        summary = hj.compress(x, 48, focus=np.where(x.mean(1) < np.quantile(x.mean(1), 0.12), 30, 1))
        shares = summary.average(summary.data[:, None] <= np.quantile(x, levels[:, 0], axis=0))
        errors.append((shares - levels) ** 2 / (levels * (1 - levels) / 48))
    assert np.mean(errors) < 0.85  # random rows have 1


def test_traced_keywords_give_the_same_summary_and_contradictions_give_nan():
    def summarize(labels, keep, focus):
        summary = hj.compress(X, 8, strata=labels, keep=keep, focus=focus)
        return summary, summary.assign(X, strata=labels)

    cases = [
        (LABELS, [3, -1], FOCUS),
        (np.arange(ROWS) % 9, [3, 4], FOCUS),
        (LABELS, [3, ROWS], FOCUS),
        (LABELS, [3, 4], FOCUS - 1),
        (np.arange(ROWS) % 8, [3, 4], FOCUS),
    ]
    batch, assigned = jax.jit(jax.vmap(summarize))(*map(jnp.asarray, zip(*cases, strict=True)))
    summary, expected = summarize(*cases[0])
    np.testing.assert_array_equal(batch.indices[0], summary.indices)
    np.testing.assert_allclose(batch.weights[0], summary.weights, atol=1e-5)
    np.testing.assert_array_equal(assigned[0], expected)
    assert np.isnan(batch.weights[1:]).all()


@pytest.mark.slow
def test_sharded_rows_and_keywords_give_the_same_summary():
    def summarize(x, labels, keep, focus):
        summary = hj.compress(x, N, strata=labels, keep=keep, focus=focus)
        return summary, summary.assign(x, strata=labels)

    x = LONG.astype(np.float32)
    given = x, np.digitize(x[:, 1], [0, 3]), np.arange(len(x)) % 2500 == 7, np.where(x[:, 0] > 1, 10, 1)
    (found, assigned), (expected, nearest) = summarize(*map(sharded, given)), summarize(*given)
    assert_same(found, expected)
    np.testing.assert_array_equal(assigned, nearest)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strata": np.arange(ROWS) % 21}, "21 labels.*n = 20"),
        ({"strata": LABELS[1:]}, r"strata must have shape \(200,\)"),
        ({"strata": [[1]] * ROWS}, "cannot be labels"),
        ({"keep": range(21)}, "keep has 21 rows"),
        ({"keep": range(20)}, "no free row.*at least 21"),
        ({"strata": np.arange(ROWS) % 20}, "no free row.*at least 21"),
        ({"keep": np.flatnonzero(LABELS == 1)[:15], "strata": LABELS}, "15 rows.*5 other labels.*at least 21"),
        ({"keep": [ROWS]}, "position 200"),
        ({"keep": [0.5]}, "positions of rows"),
        ({"keep": [True, False]}, "one for each row"),
        ({"keep": np.arange(ROWS) % 2}, "make it boolean"),
        ({"keep": hj.Summary(None, np.ones(1), np.zeros(1, int), "equal", (7,), False)}, r"rows \(7,\)"),
        ({"keep": [0], "weights": np.arange(ROWS)}, "row 0, which is empty or has weight zero"),
        ({"keep": np.flatnonzero(LABELS == 1)[:16], "strata": LABELS}, "at least 22"),
        ({"strata": pd.DataFrame({"a": LABELS, "b": LABELS})}, "one column.*zip"),
        ({"focus": FOCUS > 1}, r"must be positive.*np.where\(mask, 10, 1\)"),
        ({"focus": np.maximum(X[:, 0], 0)}, r"must be positive.*np.maximum\(loss, 1e-9\)"),
        ({"focus": FOCUS * np.inf}, "must be finite"),
        ({"focus": FOCUS, "weighting": "equal"}, "weighting='equal' cannot"),
    ],
)
def test_refusals_name_their_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hj.compress(X, N, **options)
