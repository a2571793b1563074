"""Rules and summaries that an earlier release pickled still load and work."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pickled import FOLDER, FRAME, KERNEL, NORMAL, ROWS, RULES, SUMMARIES, WIDE_DRAWS, N, X

import herdjax as hj


def loaded(name):
    if name == "frame" and int(pd.__version__.split(".")[0]) < 3:
        pytest.skip("pandas 3 wrote its rows")
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", RULES)
def test_a_rule_integrates_and_can_be_continued(name):
    rule, measure = loaded(name), hj.Empirical(X) if name == "herd_rows" else NORMAL
    assert rule.integrate(lambda x: jnp.cos(x[0])) == pytest.approx(np.exp(-0.5), abs=0.04)
    longer = hj.sbq(KERNEL, measure, N + 6, start=rule)
    np.testing.assert_allclose(longer.points[:N], rule.points, atol=1e-6)
    assert hj.mmd(KERNEL, measure, longer) < hj.mmd(KERNEL, measure, rule)


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_summary_averages_assigns_reports_and_merges(name):
    summary, data = loaded(name), {"frame": FRAME, "scores": WIDE_DRAWS}.get(name, X)
    # The scores are those of a density with mean zero.
    given, mean = ({"scores": -data}, 0) if name == "scores" else ({}, X.mean(0))

    def means(summary):
        return summary.average(summary.data[["x", "y"]].to_numpy() if name == "frame" else summary.data)

    np.testing.assert_allclose(means(summary), mean, atol=0.01)
    assert summary.quality(data, **given)["means"].gain > 10

    nearest = summary.assign(data)
    np.testing.assert_array_equal(nearest[summary.indices], np.arange(N))
    if name == "frame":
        np.testing.assert_array_equal(summary.strata[nearest], FRAME["site"])
    else:
        assert np.mean((summary.data[nearest] - data) ** 2) < 0.2 * data.var()

    merged = hj.merge([summary, SUMMARIES[name]()], N)
    assert merged.row_shape == (2 * ROWS,)
    np.testing.assert_allclose(means(merged), mean, atol=0.01)


def test_an_estimate_has_errors_and_subtracts():
    estimate = loaded("estimate")
    np.testing.assert_array_equal(estimate.errors["model"]["a"], [0.1, 0.2])
    np.testing.assert_array_equal((estimate - 1).mean["a"], [0, 1])


def test_an_estimate_keeps_its_named_errors():
    estimate = loaded("itemised")
    assert (type(estimate), estimate.std, estimate.errors) == (hj.Estimate, 5, {"model": 3, "misfit": 4})
