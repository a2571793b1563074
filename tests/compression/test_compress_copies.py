"""Rows that are equal: distinct copies for equal weights, and the gradients of merged rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from summaries import sharded

import herdjax as hj

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("codes", [RNG.integers(0, 32, 20_000), np.arange(20_000) // 625], ids=["random", "balanced"])
def test_equal_weights_take_distinct_copies(codes):
    summary = hj.compress((codes[:, None] >> np.arange(5)) & 1, 500, weighting="equal")
    assert len(summary.indices) == 500
    assert (np.diff(summary.indices) > 0).all()
    np.testing.assert_allclose(summary.weights, 1 / 500)
    np.testing.assert_allclose(np.bincount(codes[summary.indices]), np.bincount(codes) / 40, atol=1.5)
    # The copies come from all over the data, not from the start of each run.
    assert np.mean(summary.indices % 625) == pytest.approx(312, abs=30)


def test_an_index_repeats_only_when_its_copies_run_out():
    summary = hj.compress([5, 5, 5, 5, 8, 8], 10, weights=[3, 3, 0, 1, 1.5, 1.5], weighting="equal")
    uses = np.bincount(summary.indices)
    assert sorted(uses[[0, 1, 3]]) == [2, 2, 3]
    assert sorted(uses[4:]) == [1, 2]
    assert uses[2] == 0
    assert hj.compress([5, 8, 5, 8], 10, weighting="equal").indices.tolist() == [0, 1, 2, 3]
    assert len(hj.compress([5, 8, 5, 8], 10).indices) == 2


def test_sharded_rows_under_jit_get_the_same_copies_without_a_gather():
    x = RNG.integers(0, 3, (6000, 1)).astype(np.float32)
    compiled = jax.jit(lambda x: hj.compress(x, 20, weighting="equal")).lower(sharded(x)).compile()
    assert not [line for line in compiled.as_text().splitlines() if " all-gather(" in line and "6000" in line]
    indices = compiled(sharded(x)).indices
    assert len(set(indices.tolist())) == 20
    np.testing.assert_array_equal(indices, hj.compress(x, 20, weighting="equal").indices)
    x[5] = np.nan
    assert np.isnan(compiled(sharded(x)).weights).all()


def test_a_merged_row_has_the_mean_gradient_of_its_copies():
    slopes, weights = RNG.normal(size=(4, 50, 3)), RNG.integers(0, 4, (4, 50))
    levels = RNG.integers(0, 3, (4, 50))

    def value(w):
        draws = {"gain": levels + jnp.asarray(slopes) @ w, "level": levels}
        return hj.compress(draws, 5, weights=weights, chains=True).expect(lambda draw: draw["gain"] ** 2)

    expected = np.average(2 * levels[..., None] * slopes, (0, 1), weights)
    np.testing.assert_allclose(jax.jit(jax.grad(value))(jnp.zeros(3)), expected, rtol=1e-4)
