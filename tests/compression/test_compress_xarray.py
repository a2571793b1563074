"""Draws whose axes have names. All of it has three columns, and so shares one program."""

import warnings

import numpy as np
import pytest
import xarray as xr

import herdjax as hj

N = 20
X = np.random.default_rng(0).normal(size=(4, 50, 3))
POSTERIOR = xr.Dataset(
    {
        "theta": (("chain", "draw", "school"), X[..., 1:]),
        "mu": (("chain", "draw"), X[..., 0]),
        "size": ("school", [5, 9]),
    },
    {"chain": [1, 2, 3, 4], "draw": 100 + np.arange(50), "school": ["a", "b"]},
    {"sampler": "NUTS"},
)
STACKED = POSTERIOR.stack(sample=("chain", "draw"))


def expected(**options):
    return hj.compress(X.reshape(200, 3), N, **options)


def assert_are_the_draws(draws, indices):
    assert draws["theta"].dims == ("sample", "school")
    np.testing.assert_array_equal(draws["theta"], X.reshape(200, 3)[indices, 1:])
    np.testing.assert_array_equal(50 * (draws["chain"] - 1) + draws["draw"] - 100, indices)
    assert list(draws["school"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("data", "chains"),
    [
        (POSTERIOR, False),
        (POSTERIOR, True),
        (POSTERIOR.transpose("school", "draw", "chain"), False),
        (STACKED, False),
        (xr.DataTree(POSTERIOR), False),
        ({"mu": POSTERIOR["mu"], "theta": POSTERIOR["theta"]}, False),
    ],
    ids=["dataset", "told", "transposed", "sample last", "tree node", "dict"],
)
def test_draws_are_found_by_name_and_keep_their_coordinates(data, chains):
    summary = hj.compress(data, N, chains=chains)
    np.testing.assert_array_equal(summary.indices, expected().indices)
    assert_are_the_draws(summary.data, summary.indices)
    assert summary.expect(lambda draw: draw["theta"]) == pytest.approx(X[..., 1:].mean((0, 1)), abs=0.02)
    assert summary.quality(data)["means"].gain > 10


@pytest.mark.parametrize(
    ("array", "chains", "dims"),
    [
        (xr.DataArray(X, dims=("chain", "draw", "k")).stack(sample=("chain", "draw")), False, ("sample", "k")),
        (xr.DataArray(X.reshape(200, 3).T, dims=("k", "draw")), False, ("draw", "k")),
        (xr.DataArray(X.reshape(200, 3), dims=("time", "k")), False, ("time", "k")),
        (xr.DataArray(X, dims=("walker", "step", "k")), True, ("sample", "k")),
        (xr.DataArray(X, dims=("chain", "draw", "sample")), False, ("draw", "sample")),
    ],
)
def test_one_array(array, chains, dims):
    summary = hj.compress(array, N, chains=chains)
    assert summary.data.dims == dims
    np.testing.assert_array_equal(summary.data, expected().data)
    np.testing.assert_allclose(summary.expect(lambda row: row), expected().expect(lambda row: row))


@pytest.mark.parametrize("kind", ["DataTree", "InferenceData"])
def test_groups_with_the_same_draws_follow_the_posterior(kind):
    groups = {
        "posterior": POSTERIOR,
        "log_likelihood": POSTERIOR[["theta"]],
        "prior": POSTERIOR + 1,
        "observed_data": POSTERIOR[["size"]],
    }
    if kind == "DataTree":
        data = xr.DataTree.from_dict(groups)
    else:
        with warnings.catch_warnings(action="ignore"):
            import arviz
        if not arviz.__version__.startswith("0."):
            pytest.skip("ArviZ 1 uses DataTree")
        data = arviz.InferenceData(**groups)
    summary = hj.compress(data, N)
    assert type(summary.data) is type(data)
    assert_are_the_draws(summary.data["posterior"], expected().indices)
    assert_are_the_draws(summary.data["log_likelihood"], expected().indices)
    assert summary.data["posterior"].attrs == {"sampler": "NUTS"}
    assert summary.data["prior"]["mu"].shape == (4, 50)
    assert list(summary.data["observed_data"]["size"]) == [5, 9]
    assert summary.expect(lambda draw: draw["mu"]) == pytest.approx(X[..., 0].mean(), abs=0.02)
    assert summary.quality(data)["means"].gain > 10


def test_weights_and_scores_are_aligned_by_name():
    weights = np.exp(POSTERIOR["mu"])
    summary = hj.compress(POSTERIOR, N, weights=weights.T)
    np.testing.assert_array_equal(summary.indices, expected(weights=weights.values.ravel()).indices)
    summary = hj.compress(POSTERIOR, N, scores=-POSTERIOR.transpose("school", "draw", "chain"))
    np.testing.assert_array_equal(summary.indices, expected(scores=-X.reshape(200, 3)).indices)
    with pytest.raises(ValueError, match="different labels"):
        hj.compress(POSTERIOR, N, weights=weights.assign_coords(chain=[2, 3, 4, 5]))


def test_averages_and_quantiles_keep_their_labels():
    summary, plain = hj.compress(POSTERIOR, N), expected()
    means = summary.average(summary.data)
    assert float(means["theta"].sel(school="b")) == pytest.approx(plain.average(plain.data)[2])
    bands = summary.quantile(summary.data["theta"].T, [0.1, 0.9])
    assert float(bands.sel(quantile=0.9, school="a")) == pytest.approx(plain.quantile(plain.data, 0.9)[1])


@pytest.mark.parametrize(
    ("data", "chains", "message"),
    [
        (POSTERIOR.rename(draw="step"), False, "chains=True"),
        (STACKED, True, "Leave it out"),
        (xr.DataTree.from_dict({"prior": POSTERIOR}), False, r"no posterior.*\['prior'\]"),
    ],
)
def test_rows_that_cannot_be_found(data, chains, message):
    with pytest.raises(ValueError, match=message):
        hj.compress(data, N, chains=chains)
