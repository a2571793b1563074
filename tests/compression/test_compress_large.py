"""Large tables, which are read a tile at a time and in their own precision."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from summaries import assert_same

import herdjax as hj
from herdjax.compression import table
from herdjax.compression.scaling import Scaling
from herdjax.numerics.arrays import map_over_rows

BOTH = pytest.mark.parametrize("compiler", [lambda function: function, jax.jit], ids=["NumPy", "JAX"])


@pytest.fixture
def nothing_is_small(monkeypatch):
    """So that tables which are quick to test take the route of large ones."""
    monkeypatch.setattr(table, "SMALL_TABLE", 0)
    monkeypatch.setattr("herdjax.compression.choosing.SMALL_TABLE", 0)


@BOTH
def test_scaling_gives_the_weighted_moments_at_any_origin_and_unit(compiler, wide):
    rng = np.random.default_rng(0)
    plain = rng.gamma(2.0, size=(3001, 4)) @ np.triu(np.ones((4, 4)))
    masses = np.r_[0, rng.dirichlet(np.ones(3000))]
    units = np.array([1, 1e-160, 1e160, 0])
    rows = plain * units + [1e9, 0, 0, 7]
    rows[0] = 1e300  # it has no mass

    def found(rows, masses):
        scaling = Scaling.of(rows, masses)
        return scaling.spreads, scaling.correlations(rows, masses)

    spreads, correlations = compiler(found)(rows, masses)
    covariance = np.cov(plain.T, aweights=masses, ddof=0)
    deviations = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(spreads, deviations * units, rtol=1e-7)
    expected = covariance / np.outer(deviations, deviations) * np.outer(units > 0, units > 0)
    np.testing.assert_allclose(correlations, expected, atol=1e-7)


@BOTH
@pytest.mark.parametrize("length", [1, 64, 1001])
def test_tiles_give_every_row_its_own_value(compiler, length):
    rows = np.arange(2.0 * length).reshape(length, 2)
    found = compiler(lambda rows: map_over_rows(lambda k, rows: k * rows.sum(1), 3, (rows,), width=2**20))(rows)
    np.testing.assert_array_equal(found, 3 * rows.sum(1))


@pytest.mark.parametrize("kernel", [None, hj.RBF(2.0)], ids=["default", "RBF"])
@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.slow
def test_float32_rows_are_summarised_as_well_as_their_float64_copy_wherever_they_lie(kernel):
    rng = np.random.default_rng(1)
    near = rng.standard_t(5, size=(6000, 3))
    near[:, 2] = near[:, 0] + 0.02 * near[:, 2]  # a thin direction, which whitening magnifies
    rows = (near + 5000).astype(np.float32)
    judged = rows.astype(float) - 5000
    means = np.exp(-cdist(judged, judged[::3], "sqeuclidean") / 8)

    def error(rows):
        summaries = [hj.compress(rows, 32, kernel=kernel, weighting="equal", key=key) for key in range(4)]
        return np.mean([np.abs(means[summary.indices].mean(0) - means.mean(0)).mean() for summary in summaries])

    random = np.mean([np.abs(means[rng.choice(6000, 32)].mean(0) - means.mean(0)).mean() for _ in range(20)])
    assert error(rows) < min(1.5 * error(rows.astype(float)), random / 3)


@pytest.mark.usefixtures("cpu")
@pytest.mark.slow
def test_a_huge_numpy_table_is_not_copied_and_gives_the_compiled_summary(monkeypatch):
    rng = np.random.default_rng(2)
    rows, weights = rng.standard_normal((80_000, 100), np.float32), rng.random(80_000)
    options = {"weights": weights, "strata": rows[:, 0] > 1, "effort": 0.02}
    expected = hj.compress(rows, 16, **options)
    monkeypatch.setattr(table, "_LARGEST_SENT", 0)
    monkeypatch.setattr("herdjax.compression.plan.LARGEST_PADDED", 0)
    monkeypatch.setattr("herdjax.compression.summarizing.choose_rows", None)
    tracemalloc.start()
    found = hj.compress(rows, 16, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(found, expected)
    assert peak < rows.nbytes


@pytest.mark.parametrize("call", ["compress", "assign"])
@pytest.mark.usefixtures("cpu")
def test_embeddings_need_less_than_a_copy_of_themselves(call):
    summary = hj.compress(np.random.default_rng(3).standard_normal((32, 256), np.float32), 32)
    calls = {"compress": lambda rows: hj.compress(rows, 64).weights, "assign": lambda rows: summary.assign(rows)}
    program = jax.jit(calls[call]).lower(jax.ShapeDtypeStruct((1_000_000, 256), jnp.float32))
    sizes = program.compile().memory_analysis()
    assert sizes.temp_size_in_bytes < sizes.argument_size_in_bytes / 3


def test_a_crowded_table_gains_on_its_means_and_is_level_with_random_rows_at_worst():
    rng = np.random.default_rng(4)
    rows = rng.gamma(3.0, size=(1500, 64)) @ np.linalg.qr(rng.normal(size=(64, 64)))[0]
    quality = hj.compress(rows, 64).quality(rows)
    assert quality.gain > 0.95
    assert quality["means"].gain > 5


def test_a_category_of_many_labels_does_not_crowd_out_the_quantiles_of_other_columns():
    rng = np.random.default_rng(0)
    numbers, levels = rng.gamma(2.0, size=(2000, 3)), np.linspace(0.05, 0.95, 19)
    summary = hj.compress(pd.DataFrame(numbers).assign(state=pd.Categorical(rng.integers(64, size=2000))), 128)
    below = numbers[summary.indices] <= np.quantile(numbers, levels, axis=0)[:, None]
    assert np.sqrt(np.mean((summary.weights @ below - levels[:, None]) ** 2)) < 0.018  # random rows have 0.037


def test_constant_columns_do_not_crowd_out_the_quantiles_of_the_others():
    numbers = np.random.default_rng(0).gamma(2.0, size=(2000, 3))
    np.testing.assert_array_equal(*(hj.compress(np.pad(numbers, ((0, 0), (0, k))), 128).indices for k in (0, 64)))


@pytest.mark.usefixtures("nothing_is_small")
def test_a_float32_column_of_subnormal_numbers_is_matched():
    rows = np.float32(np.random.default_rng(1).normal(size=(6000, 3)) * [1, 1, 1e-39])
    tiny = rows[:, 2].astype(float) * 1e39
    assert abs(tiny[hj.compress(rows, 32, weighting="equal").indices].mean() - tiny.mean()) < 0.02
