import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import herdjax as hj

N, ROWS = 16, 1500
RNG = np.random.default_rng(0)
X = np.c_[np.sort(RNG.normal(size=ROWS)), RNG.normal(size=ROWS)]
FRAME = pd.DataFrame(
    {"x": X[:, 0], "y": X[:, 1], "w": np.geomspace(1, 100, ROWS), "side": np.where(X[:, 0] > 2, "a", "b")}
)
PARTS = [slice(0, 500), slice(500, 505), slice(505, 1000), slice(1000, ROWS)]  # sorted, unequal, and one shorter than n


def test_parts_count_by_their_size_and_indices_run_through_them():
    parts = [hj.compress(X[part], 2 * N) for part in PARTS]
    summary = hj.merge(iter([None, *parts[:2], None, *parts[2:]]), N)
    np.testing.assert_array_equal(summary.data, X[summary.indices])
    assert (summary.row_shape, summary.total, summary.from_weights, len(summary.weights)) == ((ROWS,), ROWS, False, N)
    assert summary.quality(X)["means"].gain > 50
    nested = hj.merge([hj.merge(parts[:2], 2 * N), pickle.loads(pickle.dumps(hj.merge(parts[2:], 2 * N)))], N)
    np.testing.assert_array_equal(nested.data, X[nested.indices])
    assert nested.quality(X)["means"].gain > 50


def test_parts_that_fit_keep_exact_weights():
    summary = hj.merge([hj.compress([1, 1, 2], N), hj.compress([2, 3], N, weights=[4, 3])], N)
    assert dict(zip(summary.data, summary.weights, strict=True)) == pytest.approx({1: 0.2, 2: 0.5, 3: 0.3})
    assert (summary.total, summary.from_weights) == (10, True)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.slow
def test_the_parts_keywords_carry_over(named):
    frame = FRAME.assign(f=np.where(X[:, 1] > 1, 10.0, 1.0))

    def summary_of(rows):
        keywords = {"features": ["y"], "weights": "w", "strata": "side", "focus": "f"}
        keywords = keywords if named else {keyword: rows[name].to_numpy() for keyword, name in keywords.items()}
        return hj.compress(rows, 2 * N, keep=[2] if rows.index[0] in (0, 505) else None, **keywords)

    summary = hj.merge([summary_of(frame[part]) for part in PARTS], N)
    pd.testing.assert_frame_equal(summary.data, frame.iloc[summary.indices])
    np.testing.assert_array_equal(summary.indices[summary.kept], [2, 507])
    np.testing.assert_array_equal(summary.focus, summary.data["f"])
    assert summary.weights @ (summary.strata == "a") == pytest.approx(np.average(X[:, 0] > 2, weights=frame["w"]))
    assert summary.weights @ summary.data["y"] == pytest.approx(np.average(X[:, 1], weights=frame["w"]), abs=0.02)
    assert np.mean(summary.data["y"] > 1) > 0.3
    assert (summary.names.features, summary.features is None) == (("y",) if named else None, named)


def test_equal_weights_chains_and_jax_arrays_carry_over():
    draws = jnp.asarray(X[:1000]).reshape(4, 250, 2)
    parts = [hj.compress({"v": half}, N, chains=True, weighting="equal") for half in (draws[:2], draws[2:])]
    summary = hj.merge(parts, N)
    assert isinstance(summary.data["v"], jax.Array)
    np.testing.assert_array_equal(summary.data["v"], draws[np.unravel_index(summary.indices, summary.row_shape)])
    np.testing.assert_allclose(summary.weights, 1 / N)


def test_a_part_that_records_no_total_counts_by_its_rows():
    parts = [dataclasses.replace(hj.compress([1, 1, 1], N), total=None), hj.compress([2], N)]
    np.testing.assert_allclose(hj.merge(parts, N).weights, [0.75, 0.25])


def test_padding_that_repeats_a_kept_row_is_not_kept():
    part = hj.compress(np.arange(3.0), N, keep=[0])
    rows = {name: getattr(part, name)[[0, 1, 2, 0]] for name in ("data", "indices", "kept")}
    summary = hj.merge([dataclasses.replace(part, **rows, weights=np.r_[part.weights, 0])], N)
    assert summary.kept.tolist() == [True, False, False]


def test_chains_that_were_compressed_apart_keep_their_numbers():
    draws = xr.DataArray(X[:6].T, {"chain": [0, 1], "draw": np.arange(6)})
    summary = hj.merge([hj.compress(draws.sel(chain=chain), N) for chain in (0, 1)], N)
    np.testing.assert_array_equal(summary.data, draws.values[summary.data["chain"], summary.data["draw"]])
    assert len(summary.weights) == 12


def test_parts_that_cannot_be_merged():
    part, few = hj.compress(FRAME[:5], N), FRAME[:5]
    for parts, error, message in [
        ([], ValueError, "empty"),
        (part, TypeError, "list of summaries"),
        ([part, FRAME], TypeError, "Part 1 is a DataFrame"),
        ([part, None, hj.compress(few[["x", "y", "w"]], N)], ValueError, "Part 2 has no column 'side'"),
        (
            [part, hj.compress(few, N, strata="side")],
            ValueError,
            "Part 1 had strata='side', but part 0 had strata=None",
        ),
        ([part, dataclasses.replace(part, weighting="free")], ValueError, "pass weighting to merge"),
        ([dataclasses.replace(part, total=None, from_weights=True)], ValueError, "total weight"),
        ([dataclasses.replace(part, weights=part.weights - 0.3)], ValueError, "negative"),
    ]:
        with pytest.raises(error, match=message):
            hj.merge(parts, N)


def test_partitions_are_compressed_on_a_dask_cluster(tmp_path):
    import dask
    import dask.dataframe as dd
    import distributed

    frame = dd.from_pandas(FRAME, npartitions=3)
    frame, whole = frame[~frame["w"].between(4, 22)], FRAME[~FRAME["w"].between(4, 22)]  # empties the second partition
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    cluster = distributed.LocalCluster(
        n_workers=2, processes=False, protocol="tcp://", local_directory=tmp_path, **options
    )
    with cluster, distributed.Client(cluster):
        summarize = dask.delayed(lambda rows: hj.compress(rows, 2 * N, weights="w") if len(rows) else None)
        parts = dask.compute(*map(summarize, frame.to_delayed()))
    assert parts[1] is None
    summary = hj.merge(parts, N)
    pd.testing.assert_frame_equal(summary.data, whole.iloc[summary.indices], check_dtype=False)
    assert summary.quality(whole)["means"].gain > 20
