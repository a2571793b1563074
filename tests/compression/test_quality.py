"""`Summary.quality`, against NumPy."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import herdjax as hj

ROWS, N = 200, 20
TABLE = np.random.default_rng(0).gamma(2.0, size=(ROWS, 3)) @ np.triu(np.ones((3, 3)))


def subset(x, rows):
    return hj.Summary(x[rows], np.full(len(rows), 1 / len(rows)), rows, "equal", (len(x),), False)


def functions(x, masses):
    def standard(values):
        centred = values - masses @ values
        return centred / np.sqrt(masses @ centred**2)

    def quantiles(levels):
        return np.quantile(x, levels, axis=0, weights=masses, method="inverted_cdf")

    z, tails = standard(x), np.array([0.025, 0.05, 0.1])
    thin = standard(z @ np.linalg.eigh(z.T * masses @ z)[1][:, 0])
    return {
        "means": z,
        "second moments": z**2,
        "cross moments": z * np.roll(z, 1, axis=1),
        "quartile shares": np.hstack(x <= quantiles([0.25, 0.5, 0.75])[:, None]) * 1.0,
        "tail shares": standard(np.hstack([*(x < quantiles(tails)[:, None]), *(x > quantiles(1 - tails)[:, None])])),
        "spread": standard(np.c_[np.linalg.norm(z, axis=1), np.abs(z).sum(1)]),
        "thin directions": np.c_[thin, thin**2],
        "local densities": np.exp(-cdist(z, z, "sqeuclidean") / 3),
    }


def test_the_summarys_errors():
    weights = np.random.default_rng(3).uniform(size=ROWS)
    summary, masses = hj.compress(TABLE, N, weights=weights), weights / weights.sum()
    quality = summary.quality(TABLE, weights=weights)
    expected = {
        kind: np.sqrt(np.mean((summary.weights @ values[summary.indices] - masses @ values) ** 2))
        for kind, values in functions(TABLE, masses).items()
    }
    assert {kind: errors.summary for kind, errors in quality.items()} == pytest.approx(expected, rel=1e-5)
    assert quality.gain == min(errors.gain for errors in quality.values())
    assert quality.effective_share is None
    assert "random rows" in repr(quality)
    with pytest.raises(ValueError, match="same weights"):
        summary.quality(TABLE)
    with pytest.raises(ValueError, match=r"rows \(200,\), not \(100,\)"):
        summary.quality(TABLE[:100])


@pytest.mark.parametrize("n", [N, 180])
def test_random_rows_are_drawn_without_replacement(n):
    chosen = np.random.default_rng(1).permuted(np.tile(np.arange(ROWS) < n, (4000, 1)), axis=1)
    quality = subset(TABLE, np.flatnonzero(chosen[0])).quality(TABLE)
    for kind, values in functions(TABLE, np.full(ROWS, 1 / ROWS)).items():
        if n == N or kind != "tail shares":  # whose levels depend on n
            simulated = np.sqrt(np.mean((chosen / n @ values - values.mean(0)) ** 2))
            assert quality[kind].random == pytest.approx(simulated, rel=0.05), kind


def test_every_row_is_as_good_as_every_row():
    assert subset(TABLE[:N], np.arange(N)).quality(TABLE[:N]).gain == pytest.approx(1)


def test_a_summary_of_central_rows_shows_as_worse_than_random():
    z = (TABLE - TABLE.mean(0)) / TABLE.std(0)
    quality = subset(TABLE, np.argsort(np.linalg.norm(z, axis=1))[:N]).quality(TABLE)
    assert quality["spread"].gain < 0.25
    assert quality["tail shares"].gain < 1


def test_missing_the_row_that_holds_all_the_variance_is_no_great_gain():
    x = np.random.default_rng(2).normal(size=(20_000, 1))
    x[0] = 1e4
    errors = subset(x, np.arange(1, N + 1)).quality(x)["second moments"]
    assert errors.summary > 0.99
    assert errors.gain < 2.1  # the root mean square of random rows is 32


def test_kinds_that_a_table_lacks_are_left_out():
    x = np.c_[TABLE[:, 0], np.ones((ROWS, 2))]
    assert "cross moments" not in subset(x, np.arange(N)).quality(x)
