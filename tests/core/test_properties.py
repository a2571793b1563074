"""Facts that hold for any input. Shapes are fixed, so that each example reuses the compiled programs."""

import itertools

import jax
import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st

import herdjax as hj

pytestmark = pytest.mark.usefixtures("wide")
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
lengthscales = st.floats(0.3, 5)


@pytest.fixture(scope="module")
def wide():
    with jax.enable_x64(True):
        yield


def sample(rng):
    return rng.normal(size=(50, 3)), rng.uniform(size=50)


@given(seeds, lengthscales, st.floats(-1e4, 1e4), st.integers(-6, 6), st.sampled_from(["equal", "sum_to_one"]))
def test_a_rule_follows_shifts_and_rescaling_and_ignores_row_order(rng, lengthscale, shift, power, weighting):
    rows, masses = sample(rng)
    order, units = rng.permutation(50), 10.0 ** (power * np.array([1, 0, -1]))
    rule = hj.sbq(hj.RBF(np.full(3, lengthscale)), hj.Empirical(rows, masses), 8, weighting=weighting)
    moved = hj.Empirical((rows[order] + shift) * units, 7 * masses[order])
    other = hj.sbq(hj.RBF(lengthscale * units), moved, 8, weighting=weighting)
    np.testing.assert_array_equal(order[other.indices], rule.indices)
    np.testing.assert_allclose(other.weights, rule.weights, atol=1e-7, equal_nan=False)


@given(seeds, lengthscales)
def test_each_constraint_on_the_weights_can_only_raise_the_mmd(rng, lengthscale):
    kernel, measure, points = hj.RBF(lengthscale), hj.Empirical(*sample(rng)), rng.normal(size=(15, 3))
    weightings = "free", "sum_to_one", "simplex", "equal"
    mmds = [hj.mmd(kernel, measure, points, hj.bq_weights(kernel, measure, points, weighting=w)) for w in weightings]
    assert all(looser <= tighter + 1e-9 for looser, tighter in itertools.pairwise(mmds))


@given(seeds, lengthscales, st.sampled_from(["free", "sum_to_one", "simplex"]))
def test_sbq_variance_never_rises_and_bounds_the_error(rng, lengthscale, weighting):
    rows, masses = sample(rng)
    rule = hj.sbq(hj.RBF(np.full(3, lengthscale)), hj.Empirical(rows, masses), 8, weighting=weighting)
    assert np.diff(rule.mmd_history).max() <= 1e-9
    centres, heights = rng.normal(size=(6, 3)), rng.normal(size=6)
    truth = masses @ references.rbf(rows, centres, lengthscale) @ heights / masses.sum()
    estimate = np.asarray(rule.weights) @ references.rbf(rule.points, centres, lengthscale) @ heights
    norm = np.sqrt(heights @ references.rbf(centres, centres, lengthscale) @ heights)
    assert abs(estimate - truth) <= rule.mmd_history[-1] * norm


@given(seeds, lengthscales)
def test_repeated_rows_act_as_weights(rng, lengthscale):
    rows, counts = rng.normal(size=(20, 3)), rng.multinomial(50, np.full(20, 0.05))
    repeated = hj.Empirical(np.repeat(rows, counts, axis=0), np.ones(50))
    kernel = hj.RBF(np.full(3, lengthscale))
    rule, other = hj.sbq(kernel, hj.Empirical(rows, counts), 8), hj.sbq(kernel, repeated, 8)
    np.testing.assert_array_equal(other.points, rule.points)
    np.testing.assert_allclose(other.weights, rule.weights, atol=1e-8, equal_nan=False)
