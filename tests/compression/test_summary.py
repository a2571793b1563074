"""What a summary computes from values at its rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.linear_model import Ridge

import herdjax as hj

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
LEVELS = np.array([0, 0.05, 0.33, 0.5, 0.95, 1])


def with_weights(weights, rows=200):
    return hj.Summary(None, weights, np.arange(len(weights)), "free", (rows,), False)


def test_sample_weight_leaves_a_learners_penalty_as_it_was_meant():
    y, summary = X @ [1, 2, 3], hj.compress(X, 20)
    np.testing.assert_allclose(summary.sample_weight, 20 * summary.weights)

    def score(weights):
        return Ridge().fit(summary.data, y[summary.indices], sample_weight=weights).score(X, y)

    assert score(summary.sample_weight) > 0.99 > 0.8 > score(summary.weights)
    assert with_weights(np.array([1.0, 3.0])).sample_weight.tolist() == [0.5, 1.5]


def test_average_takes_any_container():
    summary = with_weights(np.array([0.5, 0.25, 0.25]))
    assert summary.average([1, 2, 4]) == summary.average(pd.Series([1, 2, 4])) == 2
    assert summary.average(np.ones((3, 2, 5))).shape == (2, 5)
    assert summary.average({"a": np.array([True, False, False]), "b": (jnp.arange(3),)}) == {"a": 0.5, "b": (0.75,)}
    days = pd.to_datetime(["2020-01-01", None, "2020-01-04"])
    table = pd.DataFrame({"a": [1, np.nan, 4], "day": days})
    assert summary.average(table) == {"a": 2, "day": np.datetime64("2020-01-02")}
    assert summary.average([{"a": 1}, {}, {"a": 4}]) == {"a": 2}
    assert summary.quantile(table, 1) == {"a": 4, "day": np.datetime64("2020-01-04")}
    for values in np.array([1, np.nan, 4]), pd.Series([np.nan] * 3):
        assert np.isnan([summary.average(values), summary.quantile(values, 0.1)]).all()


def test_all_the_rows_give_hazens_quantiles_and_weightless_rows_play_no_part():
    values = RNG.normal(size=(12, 2, 3))
    expected = np.quantile(values[:10], LEVELS, axis=0, method="hazen")
    values[10], values[11] = -99, np.nan
    summary = with_weights(np.r_[np.full(10, 0.1), 0, 0], rows=12)
    np.testing.assert_allclose(summary.quantile(values, LEVELS), expected)
    np.testing.assert_allclose(summary.quantile(values, 0.5), expected[3])
    np.testing.assert_allclose(jax.jit(hj.Summary.quantile)(summary, values, LEVELS), expected, atol=1e-5)
    slopes = jax.grad(lambda x: summary.quantile(x, 0.5))(jnp.arange(12.0))
    np.testing.assert_allclose(slopes, np.isin(np.arange(12), [4, 5]) / 2, atol=1e-5)


def test_quantiles_are_closer_than_the_rows_own_values():
    x = norm.ppf((np.arange(200) + 0.5) / 200)
    summary, levels = hj.compress(x, 20), np.linspace(0.1, 0.9, 81)
    steps = np.quantile(summary.data, levels, weights=summary.weights, method="inverted_cdf")
    errors = [np.abs(found - norm.ppf(levels)).mean() for found in (summary.quantile(summary.data, levels), steps)]
    assert errors[0] < errors[1] / 3


def test_smoothing_beats_interpolation_alone_and_keeps_quantiles_in_order():
    values, levels = RNG.normal(size=(50, 2000)), np.linspace(0, 1, 21)
    found = with_weights(np.full(50, 0.02), rows=10**6).quantile(values, levels)
    errors = [(x[10] ** 2).mean() for x in (found, np.quantile(values, levels, axis=0, method="hazen"))]
    assert errors[0] < 0.93 * errors[1]
    assert (np.diff(found, axis=0) >= 0).all()


def test_a_repeated_value_is_its_own_quantile():
    summary = hj.compress(np.repeat([1, 3], [25, 75]), 20)
    assert summary.quantile(summary.data, [0.1, 0.5, 0.9]).tolist() == [1, 3, 3]
    assert with_weights(np.full(20, 0.05)).quantile(np.arange(20) >= 12, [0.55, 0.65]).tolist() == [0, 1]


def test_quantiles_rise_even_with_negative_weights():
    found = with_weights(np.array([-0.1, 0.6, -0.2, 0.8, -0.1])).quantile(np.arange(5), np.linspace(0.01, 0.99, 50))
    assert (np.diff(found) >= 0).all()
    assert 1 < found[25] < 3


def test_bad_values_and_levels_are_refused():
    summary = with_weights(np.array([0.5, 0.5]))
    with pytest.raises(ValueError, match=r"2 rows, not rows \(200,\).*summary.indices"):
        summary.average(X)
    with pytest.raises(TypeError, match="'shop' does not hold numbers"):
        summary.average(pd.DataFrame({"shop": ["a", "b"]}))
    for q in 95, np.nan, [[0.5]]:
        with pytest.raises(ValueError, match="from 0 to 1"):
            summary.quantile([1, 2], q)
