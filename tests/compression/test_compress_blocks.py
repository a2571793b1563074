"""Summaries of more than 256 rows, which are chosen and swept in blocks."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import herdjax as hj

ROWS = np.random.default_rng(0).gamma(3.0, size=(1500, 4))
GRAM = np.exp(-cdist(ROWS, ROWS, "sqeuclidean") / 8)


def mmd(summary):
    weights = np.bincount(summary.indices, summary.weights, len(ROWS)) - 1 / len(ROWS)
    return (weights @ GRAM @ weights) ** 0.5


@pytest.mark.parametrize(("weighting", "effort"), [("equal", 1.0), ("simplex", 2.0)])
@pytest.mark.slow
def test_sweeps_in_blocks_improve_on_the_exact_greedy_order(weighting, effort):
    options = {"kernel": hj.RBF(2.0), "weighting": weighting, "effort": effort}
    summary = hj.compress(ROWS, 300, **options)
    assert len(set(summary.indices)) == 300
    assert summary.weights.min() > 0
    assert summary.weights.sum() == pytest.approx(1)
    greedy = hj.sbq(hj.RBF(2.0), hj.Empirical(ROWS), 300, weighting=weighting, block=1, search=hj.Pool(unique=True))
    assert mmd(summary) < mmd(greedy)
