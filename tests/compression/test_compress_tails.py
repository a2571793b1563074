"""The default kernel keeps what an MMD easily loses: tails, distances from the centre, and thin directions."""

import numpy as np
import pytest

import herdjax as hj

ROWS, N = 2000, 64
both_weightings = pytest.mark.parametrize("weighting", ["simplex", "equal"])


def over_random(summary, values):
    """Each column's error over that of as many rows drawn without replacement."""
    values, n = np.asarray(values, float), len(summary.weights)
    random = values.std(0) * np.sqrt((len(values) - n) / (len(values) - 1) / n)
    return (summary.weights @ values[summary.indices] - values.mean(0)) / random


def root_mean_square(values):
    return np.sqrt(np.mean(np.square(values)))


@both_weightings
def test_heavy_tails_are_there_in_their_share(weighting):
    errors = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.lognormal(size=(ROWS, 1)) * rng.lognormal(0, 0.5, size=(ROWS, 4))
        summary = hj.compress(x, N, weighting=weighting)
        errors += [over_random(summary, x > np.quantile(x, 1 - rows / N, axis=0)) for rows in (1, 2, 4, 8)]
    assert root_mean_square(errors) < 0.7
    assert abs(np.mean(errors)) < 0.3


def test_equal_weights_take_far_rows_rather_than_many_moderate_ones():
    x = np.random.default_rng(0).standard_t(3, size=(ROWS, 10))
    radii = np.linalg.norm(x / x.std(0), axis=1)
    kept = radii[hj.compress(x, 256, weighting="equal").indices]
    for rows in (3, 8, 25):
        assert np.sum(kept > np.quantile(radii, 1 - rows / 256)) == pytest.approx(rows, abs=rows**0.5)


@both_weightings
@pytest.mark.parametrize("thinness", [0.1, 1e-3])
def test_thin_directions_are_matched(weighting, thinness):
    rng = np.random.default_rng(1)
    hidden = rng.normal(size=(ROWS, 4))
    x = hidden * [1, 1, thinness, thinness] @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    summary, thin = hj.compress(x, N, weighting=weighting), hidden[:, 2:]
    assert root_mean_square(over_random(summary, np.c_[thin, thin**2, np.abs(thin), np.cos(thin)])) < 1 / 4


@both_weightings
def test_wide_heavy_rows_are_not_pulled_inwards(weighting):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(500, 200)) / np.sqrt(rng.chisquare(4, (500, 1)) / 4)
    summary = hj.compress(x, 30, weighting=weighting)
    assert root_mean_square(over_random(summary, np.c_[np.abs(x).mean(1), (x > 2).mean(1), x.std(1) > 2])) < 1


def test_an_exact_relation_between_columns_is_not_stretched():
    x = np.random.default_rng(3).normal(size=(ROWS, 3))
    summary = hj.compress(np.c_[x, x.sum(1)].astype(np.float32), N)
    assert root_mean_square(over_random(summary, np.c_[x, x**2])) < 0.02


def test_a_table_too_wide_to_rotate():
    x = np.random.default_rng(4).normal(size=(100, 1030)) * np.linspace(1, 3, 100)[:, None]
    summary = hj.compress(x, 10, weighting="equal")
    assert abs(over_random(summary, np.abs(x).mean(1))) < 1
    assert "thin directions" not in summary.quality(x)
