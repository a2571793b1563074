"""Data and values that are easy to misread."""

import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import herdjax as hj

EVEN = hj.compress(np.arange(64.0), 64)


def test_variables_that_disagree_on_the_rows_are_refused():
    data = xr.Dataset({"depth": ("level", np.arange(5.0)), "heat": ("time", np.arange(100.0))})
    with pytest.raises(ValueError, match="'level', 'time'"):
        hj.compress(data, 4)


def test_a_masked_cell_is_missing():
    text = io.StringIO("a,b\n50,1.5\n,2.5\n52,3.5\n")
    summary = hj.compress(np.genfromtxt(text, delimiter=",", names=True, dtype=None, usemask=True), 3)
    assert summary.average(summary.data)["a"] == pytest.approx(51)


def test_a_total_of_rounded_cells_is_refused():
    amounts = np.random.default_rng(0).uniform(1, 9, 20)
    table = pd.DataFrame({"name": [*"abcdefghijklmnopqrst", "Total"], "amount": np.r_[amounts, amounts.sum()].round()})
    with pytest.raises(ValueError, match="Row 20.*total"):
        hj.compress(table, 4)


def test_quantiles_are_not_dragged_across_a_gap():
    summary = hj.Summary(None, EVEN.weights, EVEN.indices, "equal", (10**5,), False, 64)
    scores = stats.norm.ppf((np.arange(64) + 0.5) / 64)
    assert summary.quantile(scores + 1e4 * (np.arange(64) >= 60), 0.9) == pytest.approx(1.28, abs=0.15)
    assert set(summary.quantile(np.arange(64) >= 60, [0.93, 0.9375, 0.94])) == {0, 1}


def test_the_extra_copies_of_a_balanced_design_are_chosen_and_not_drawn():
    design = np.tile(np.indices((2,) * 5).reshape(5, -1).T, (8, 1)).astype(float)
    summary = hj.compress(design, 40, weighting="equal")
    assert len(set(summary.indices.tolist())) == 40
    np.testing.assert_allclose(summary.data.mean(0), 0.5, atol=0.026)
