"""What `compress` promises about its rows and weights. Shapes are shared, since compiling is most of the cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris
from summaries import assert_same, sharded

import herdjax as hj

N = 20
SMALL = np.random.default_rng(0).gamma(2.0, size=(200, 3))
LARGE = np.random.default_rng(1).normal(size=(6000, 3))  # more rows than the pool
seeded = settings(max_examples=8, deadline=None, derandomize=True)


def rbf(xs, ys):
    return np.exp(-0.5 * cdist(xs, ys, "sqeuclidean"))


def test_default_summary_is_distinct_rows_with_probabilities():
    summary = hj.compress(SMALL, N)
    assert len(set(summary.indices)) == N
    np.testing.assert_array_equal(summary.data, SMALL[summary.indices])
    assert summary.weights.dtype == np.float64
    assert summary.weights.min() > 0
    assert summary.weights.sum() == pytest.approx(1, abs=1e-12)
    assert repr(summary).startswith("Summary(20 of 200 rows, simplex weights from ")


def test_a_real_table_beats_random_rows():
    x = load_iris().data
    summary, z = hj.compress(x, N), (x - x.mean(0)) / x.std(0)
    shares = (x[:, None] <= np.quantile(x, [0.25, 0.5, 0.75], axis=0)).reshape(len(x), -1) * 1.0
    for values, gain in [(z, 20), (z**2, 5), (shares, 1.5)]:
        error = np.mean((summary.weights @ values[summary.indices] - values.mean(0)) ** 2)
        assert error * gain**2 < values.var(0).mean() * (1 / N - 1 / len(x))


@seeded
@given(st.integers(0, 2**32), st.sampled_from([0.0, 1e3, 1e9]))
def test_a_table_that_is_all_in_the_pool_follows_a_shift_a_rescaling_and_a_shuffle(seed, offset):
    rng = np.random.default_rng(seed)
    x = np.round(rng.gamma(2.0, size=SMALL.shape) * 2**20) / 2**20  # so that the offset rounds nothing
    scales, order = 2.0 ** rng.integers(-20, 21, 3), rng.permutation(len(x))
    clean, moved = hj.compress(x, N), hj.compress(((x + offset) * scales)[order], N)
    back = np.argsort(order[moved.indices])
    np.testing.assert_array_equal(order[moved.indices][back], clean.indices)
    np.testing.assert_allclose(moved.weights[back], clean.weights, atol=1e-8)


@pytest.mark.slow
def test_a_sampled_table_is_summarised_as_well_when_it_is_sorted():
    x = np.random.default_rng(0).gamma(2.0, size=(20_000, 3))
    ordered = x[np.argsort(x[:, 0])]
    levels = np.quantile(x[:, 0], np.linspace(0.05, 0.95, 19))

    def error(rows):
        summaries = [hj.compress(rows, N, key=key) for key in range(4)]
        return np.std([s.weights @ (s.data[:, :1] <= levels) - np.linspace(0.05, 0.95, 19) for s in summaries])

    assert max(error(ordered), error(ordered[::-1])) < 1.5 * error(x)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_columns_whose_squares_leave_the_range_of_floats(scale):
    assert_same(hj.compress(SMALL * [1, scale, 1], N), hj.compress(SMALL, N))


def test_a_constant_column_changes_nothing():
    assert_same(hj.compress(np.insert(SMALL, 1, 0.1, axis=1), N), hj.compress(SMALL, N))


@seeded
@given(st.integers(0, 2**32))
def test_repeated_rows_act_as_counts_and_rows_of_no_weight_are_never_chosen(seed):
    counts = np.random.default_rng(seed).integers(0, 4, 80)
    repeated, counted = (
        hj.compress(np.repeat(SMALL[:80], counts, axis=0), N),
        hj.compress(SMALL[:80], N, weights=7 * counts),
    )
    np.testing.assert_array_equal(repeated.data, counted.data)
    np.testing.assert_allclose(repeated.weights, counted.weights, atol=1e-8)
    assert counts[counted.indices].min() > 0


def test_few_distinct_rows_among_many_come_back_with_exact_weights():
    counts = np.array([5000, 990, 8, 1, 1])
    summary = hj.compress(np.repeat(SMALL[:5], counts, axis=0), N)
    np.testing.assert_array_equal(summary.data, SMALL[:5])
    np.testing.assert_allclose(summary.weights, counts / counts.sum(), rtol=1e-12)


def test_more_rows_than_there_are():
    summary = hj.compress(SMALL[:3], 10**8, weights=[2, 0, 6])
    assert summary.indices.tolist() == [0, 2]
    assert summary.weights.tolist() == [0.25, 0.75]
    assert hj.compress(np.ones((50, 3)), N).weights.tolist() == pytest.approx([1])


def test_sorted_and_rare_far_clusters_get_their_share():
    sizes, centres = np.array([4000, 1939, 60, 1]), np.array([[0, 0, 0], [12, 0, 0], [0, 40, 0], [0, 0, -90]])
    cluster = np.repeat(np.arange(4), sizes)
    for seed in range(4):  # a uniform pool would miss the single row two times in three
        summary = hj.compress(LARGE + centres[cluster], N, key=jax.random.key(seed))
        np.testing.assert_allclose(np.bincount(cluster[summary.indices], summary.weights, 4), sizes / 6000, rtol=0.2)


def test_input_weights_set_the_target():
    weights = np.exp(LARGE[:, 0])
    summary = hj.compress(LARGE, N, weights=weights)
    np.testing.assert_allclose(summary.expect(lambda row: row), np.average(LARGE, 0, weights), atol=0.01)


def test_no_swap_improves_equal_weights():
    chosen = hj.compress(SMALL, N, kernel=hj.RBF(1.0), weighting="equal").indices
    gram = rbf(SMALL, SMALL)

    def squared_mmd(rows):
        return gram[np.ix_(rows, rows)].mean() - 2 * gram[rows].mean() + gram.mean()

    assert len(set(chosen)) == N
    swaps = [np.append(np.delete(chosen, slot), row) for slot in range(N) for row in np.setdiff1d(range(200), chosen)]
    assert squared_mmd(chosen) < 1.02 * min(map(squared_mmd, swaps))
    assert squared_mmd(chosen) < (1 - gram.mean()) / N / 4  # random rows have twice the MMD


def test_equal_weights_repeat_only_a_row_that_outweighs_its_share():
    options = {"kernel": hj.RBF(1.0), "weighting": "equal"}
    weights = np.ones(200)
    weights[7] = 199
    summary = hj.compress(SMALL, N, weights=weights, **options)
    uses = np.bincount(summary.indices)
    assert uses[7] in (9, 10)
    assert np.delete(uses, 7).max() == 1
    np.testing.assert_array_equal(summary.weights, 1 / N)
    assert np.bincount(hj.compress(SMALL[:3], N, weights=[16, 3, 1], **options).indices).tolist() == [16, 3, 1]
    assert hj.compress(SMALL[:3], N, **options).indices.tolist() == [0, 1, 2]


def test_a_lengthscale_too_short_to_see_any_neighbour_warns():
    with pytest.warns(UserWarning, match="no two candidates see each other") as caught:
        hj.compress(SMALL, N, kernel=hj.RBF(1e-6), weighting="equal")
    assert caught[0].filename == __file__


def test_a_lengthscale_that_costs_the_variance_warns_and_names_a_better_one():
    rows = 100 * np.random.default_rng(0).normal(size=(2000, 2))
    with pytest.warns(UserWarning, match=r"too short .* of the variance .* Use lengthscale=14\d,"):
        hj.compress(rows, 40, kernel=hj.RBF(8.0), weighting="equal")
    hj.compress(rows, 40, kernel=hj.RBF(140.0), weighting="equal")
    hj.compress(rows[:40], 40, kernel=hj.RBF(1e-6))  # every row is kept, so no harm is done


@pytest.mark.parametrize("weighting", ["free", "sum_to_one", "simplex"])
def test_weights_are_optimal_for_the_given_kernel_on_unscaled_data(weighting):
    summary = hj.compress(SMALL, N, kernel=hj.RBF(1.0), weighting=weighting, effort=0.1)
    gram, means = rbf(summary.data, summary.data), rbf(summary.data, SMALL).mean(1)
    if weighting == "simplex":
        root = np.linalg.cholesky(gram)
        expected = nnls(np.vstack([root.T, np.full(N, 1e5)]), np.append(np.linalg.solve(root, means), 1e5))[0]
    else:
        expected, ones = np.linalg.solve(gram, means), np.linalg.solve(gram, np.ones(N))
        expected += (weighting == "sum_to_one") * ones * (1 - expected.sum()) / ones.sum()
    np.testing.assert_allclose(summary.weights, expected, atol=1e-7)


def test_progress_shows_both_stages_and_changes_nothing(capsys):
    options = {"kernel": hj.RBF(1.0), "weighting": "equal"}
    assert_same(hj.compress(SMALL, N, progress=True, **options), hj.compress(SMALL, N, **options))
    shown = capsys.readouterr().err
    assert "points: 100%" in shown
    assert "sweeps: 100%" in shown


def test_under_jit_and_grad_on_sharded_rows():
    def mean(shift, x):
        summary = hj.compress(x + shift, N)
        return summary.expect(lambda row: row[0]), summary

    x = LARGE.astype(np.float32)
    compiled = jax.jit(jax.grad(mean, has_aux=True)).lower(0.0, sharded(x)).compile()
    assert not [line for line in compiled.as_text().splitlines() if " all-gather(" in line and "6000" in line]
    slope, summary = compiled(0.0, sharded(x))
    assert float(slope) == pytest.approx(1)
    assert summary.weights.dtype == jnp.float32
    assert_same(summary, hj.compress(x, N))
    np.testing.assert_array_equal(summary.data, x[summary.indices])

    _, padded = compiled(0.0, sharded(np.repeat(x[:2], [4500, 1500], axis=0)))
    assert padded.weights.tolist() == [0.75, 0.25] + [0] * (N - 2)
    assert set(padded.indices.tolist()) <= set(range(6000))
    x[5, 1] = np.nan
    assert np.isnan(compiled(0.0, sharded(x))[1].weights).all()


def test_concrete_data_inside_jit():
    mean = jax.jit(lambda scale: hj.compress(SMALL, N).expect(lambda row: scale * row))(2.0)
    np.testing.assert_allclose(mean, 2 * hj.compress(SMALL, N).expect(lambda row: row), rtol=1e-6)


def test_a_gradient_in_the_input_weights_is_refused():
    with pytest.raises(TypeError, match="not to weights"):
        jax.grad(lambda w: hj.compress(SMALL, N, weights=w).expect(jnp.sum))(jnp.ones(200))


def with_value(value):
    x = SMALL.copy()
    x[4, 2] = value
    return x


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"data": with_value(np.nan)}, ValueError, r"Row 4, column 'data\[2\]' of data"),
        ({"data": jnp.asarray(with_value(np.inf))}, ValueError, r"Row 4, column 'data\[2\]' of data"),
        ({"scores": with_value(np.nan)}, ValueError, r"Row 4, column 'data\[2\]' of scores"),
        ({"weights": with_value(np.nan)[:, 2]}, ValueError, "weights must be finite.*row 4"),
        ({"weights": with_value(-1)[:, 2]}, ValueError, "negative.*row 4"),
        ({"weights": np.zeros(200)}, ValueError, "all zero"),
        ({"weights": np.ones(3)}, ValueError, r"shape \(200,\)"),
        ({"data": SMALL[:0]}, ValueError, "empty"),
        ({"data": SMALL[:, :0]}, ValueError, "empty"),
        ({"data": []}, ValueError, "empty"),
        ({"data": {}}, ValueError, "empty"),
        ({"data": 3.0}, ValueError, "an axis of rows"),
        ({"data": [[1, 2], [3]]}, ValueError, "differ in length"),
        ({"data": SMALL * 1j}, TypeError, "real numbers"),
        ({"data": np.ma.masked_greater(SMALL, 3)}, ValueError, "masked"),
        ({"data": {"a": SMALL, "b": SMALL[:9]}}, ValueError, "'b' has shape.*same rows"),
        ({"data": hj.Gaussian(0.0, 1.0)}, TypeError, "must be draws"),
        ({"data": hj.Empirical(SMALL), "weights": np.ones(200)}, ValueError, "its own weights"),
        ({"n": 0}, ValueError, "at least 1"),
        ({"n": 2.5}, TypeError, "integer"),
        ({"weighting": "positive"}, ValueError, "weighting must be one of"),
        ({"scores": SMALL[:, :2]}, ValueError, "same rows and numeric columns"),
        ({"kernel": hj.RBF([1.0, 2.0])}, ValueError, "dimension 3"),
        ({"kernel": "rbf"}, TypeError, "kernel must be"),
        ({"effort": 0}, ValueError, "effort"),
        ({"data": np.arange(10.0**5), "n": 50_000}, ValueError, "GiB.*weighting='equal'"),
        ({"data": np.broadcast_to(0.0, (10**9, 4))}, ValueError, "GiB.*iterator of its batches"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        hj.compress(**({"data": SMALL, "n": N} | arguments))
