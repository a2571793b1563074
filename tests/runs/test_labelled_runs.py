"""Labelled points and values are matched by their labels, or refused by name."""

import datetime
import enum

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import herdjax as hj

INPUTS = {"a": stats.uniform(), "b": stats.uniform()}
SQUARE = hj.Uniform([0, 0], 1)
seeds = st.integers(0, 2**32 - 1)


def f(x):
    return x["a"] ** 2 + 10 * x["b"]


def shuffled(rng, table):
    table = table.iloc[rng.permutation(len(table))]
    return table.iloc[:, rng.permutation(table.shape[1])] if table.ndim == 2 else table


INDEXES = {
    "default": range(9),
    "later": range(40, 49),
    "text": list("tablecups"),
    "dates": pd.date_range("2020", periods=9),
    "pairs": pd.MultiIndex.from_product([list("xyz"), [3, 1, 2]]),
}
VALUES = {
    "series": lambda rng, y: shuffled(rng, y),
    "table": lambda rng, y: shuffled(rng, pd.DataFrame({"y": y, "z": -y})),
    "dict": lambda rng, y: {"y": shuffled(rng, y), "z": shuffled(rng, -y)},
}


@pytest.mark.parametrize("kind", [hj.Integrator, hj.EvidenceIntegrator])
@given(seeds, st.sampled_from(list(INDEXES)), st.sampled_from(list(VALUES)), st.booleans())
def test_tell_matches_shuffled_rows_and_columns(kind, seed, index, form, as_columns):
    rng, study = np.random.default_rng(seed), kind(INPUTS)
    points = pd.DataFrame(study.ask(9), INDEXES[index])
    values = VALUES[form if kind is hj.Integrator else "series"](rng, f(points))
    told = {name: shuffled(rng, points[name]) for name in "ba"} if as_columns else shuffled(rng, points)
    study.tell(told, values)
    got = study.values["y"] if isinstance(study.values, dict) else study.values
    np.testing.assert_allclose(got, f(study.points))
    assert not len(study.pending["a"])


def test_an_index_counts_the_points_as_they_were_asked():
    study = hj.Integrator(INPUTS)
    for _ in range(2):
        points = study.ask(6)
        study.tell(points, f(pd.DataFrame(points)).sort_values())
    np.testing.assert_allclose(study.values, f(study.points))


def test_an_index_that_cannot_be_matched_is_refused():
    study = hj.Integrator(INPUTS)
    points = pd.DataFrame(study.ask(6))
    moved = points.sort_values("a")
    for told, values, message in [
        (points.set_axis(list("uvwxyz")), f(points).set_axis(list("uvwxyq")), r"lacks \['z'\]"),
        (moved.to_dict("list"), f(moved), "no index to match"),
        (points, f(points).set_axis(list("zyxwvu")).sort_index(), "different labels"),
        (points.to_dict("list"), f(points).set_axis(points["a"]).sort_index(), "different labels"),
        (moved, f(points), "old order or the new"),
        (moved.set_axis([1, 1, 0, 2, 3, 4]), f(moved).set_axis([1, 0, 1, 2, 3, 4]), "labels repeat"),
    ]:
        with pytest.raises(ValueError, match=message):
            study.tell(told, values)
    assert study.n == 0


@given(seeds, st.sampled_from(list(VALUES)))
def test_a_vectorized_function_may_reorder_its_rows(seed, form):
    rng, study = np.random.default_rng(seed), hj.Integrator(INPUTS)
    study.run(lambda x: VALUES[form](rng, f(pd.DataFrame(x))), 3, vectorized=True)
    np.testing.assert_allclose(study.values if form == "series" else -study.values["z"], f(study.points))


@given(seeds)
def test_named_outputs_may_come_in_any_order(seed):
    rng = np.random.default_rng(seed)

    def outputs(x):
        row = pd.Series({"sick": x["a"], "well": 1 - x["a"], "other": 5.0})
        return {
            "series": shuffled(rng, row),
            "table": shuffled(rng, pd.DataFrame({"men": row, "women": 2 * row})),
            "polars": pl.DataFrame(shuffled(rng, row).to_dict()),
        }

    study = hj.integrate(outputs, INPUTS, 3).integrator
    values, a = study.values, study.points["a"]
    found = values["series"]["sick"], values["table"]["women"]["sick"] / 2
    np.testing.assert_allclose([*found, values["polars"]["sick"][:, 0]], [a] * 3)


CURVES = {
    "series": lambda times: pd.Series(times, times),
    "row numbers": lambda times: pd.Series(times, [0, 1, 2] if times[0] == 3 else np.argsort(times)),
    "xarray": lambda times: xr.DataArray(times, {"time": times}),
    "dataset": lambda times: xr.Dataset({"y": ("time", times)}, {"time": times}),
    "transposed": lambda times: xr.DataArray(np.ones((2, 2)), dims=[f"axis {time}" for time in times[:2]]),
}


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_coordinates_must_stay_the_same_even_across_a_file(curve, tmp_path):
    hj.integrate(lambda x: curve([3.0, 2.0, 1.5]), SQUARE, 2, checkpoint=tmp_path / "run")
    study = hj.Integrator.load(tmp_path / "run")
    for times in [2.0, 3.0, 1.5], [4.0, 2.0, 1.5]:
        with pytest.raises(hj.EvaluationError, match="labels differ"):
            study.run(lambda x, times=times: curve(times), 3)
    assert study.run(lambda x: curve([3.0, 2.0, 1.5]), 3).integrator.n == 3


def test_a_study_of_arrays_continues_with_names_that_keep_their_order():
    study = hj.integrate(lambda x: [1.0, 2.0], SQUARE, 1).integrator
    study.run(lambda x: pd.Series({"well": 1.0, "sick": 2.0}), 2)
    with pytest.raises(hj.EvaluationError, match="another order"):
        study.run(lambda x: pd.Series({"sick": 2.0, "well": 1.0}), 3)
    np.testing.assert_array_equal(study.values, [[1, 2], [1, 2]])


def test_unnamed_inputs_match_only_the_columns_of_an_array():
    study = hj.Integrator(SQUARE)
    points = study.ask(4)
    with pytest.raises(ValueError, match="Name the inputs"):
        study.fail(pd.DataFrame(points, columns=["load", "length"]))
    study.fail(pd.DataFrame(points[:1])[[1, 0]])
    study.fail(pl.DataFrame(points[1:2], orient="row")[["column_1", "column_0"]])
    study.fail(pd.Series(points[2])[[1, 0]])
    np.testing.assert_array_equal(study.failed, points[:3])


def test_a_surrogate_matches_the_columns_of_its_points():
    surrogate = hj.integrate(f, INPUTS, 8).integrator.surrogate()
    points = pd.DataFrame({"a": [0.1, 0.5, 0.9], "b": [0.7, 0.2, 0.4]}, list("xyz"))
    for given_as in points[["b", "a"]], {"a": points["a"], "b": points["b"][::-1]}:
        np.testing.assert_array_equal(surrogate.predict(given_as).mean, surrogate.predict(points.to_dict("list")).mean)


@pytest.mark.parametrize("keys", [(10.0, 2.5), (True, False), ((1, "a"), (1, "b")), (np.float32(0.5), np.float32(4))])
def test_keys_come_back_from_a_file(keys, tmp_path):
    hj.integrate(lambda x: dict(zip(keys, x, strict=True)), SQUARE, 2, checkpoint=tmp_path / "run")
    study = hj.Integrator.load(tmp_path / "run")
    np.testing.assert_array_equal(np.transpose([study.values[key] for key in keys]), study.points)


class Sex(enum.StrEnum):
    MALE = "m"
    FEMALE = "f"


@pytest.mark.parametrize("keys", [(datetime.date(2021, 1, 1), datetime.date(2020, 1, 1)), tuple(Sex)])
def test_keys_that_a_file_holds_as_text_come_back_with_the_next_value(keys, tmp_path):
    def outputs(x):
        return dict(zip(keys, x, strict=True))

    hj.integrate(outputs, SQUARE, 2, checkpoint=tmp_path / "run")
    study = hj.Integrator.load(tmp_path / "run").run(outputs, 3, checkpoint=tmp_path / "run").integrator
    assert set(map(type, study.values)) == {type(keys[0])}
    np.testing.assert_array_equal(np.transpose([study.values[key] for key in keys]), study.points)


def test_an_older_file_with_numpy_numbers_in_its_keys_continues(tmp_path):
    hj.integrate(lambda x: {"(np.float64(0.5), np.int64(1))": x[0]}, SQUARE, 2, checkpoint=tmp_path / "run")
    estimate = hj.Integrator.load(tmp_path / "run").run(lambda x: {(np.float64(0.5), np.int64(1)): x[0]}, 3)
    assert list(estimate.mean) == [(0.5, 1)]


def test_a_sorted_table_is_matched_by_the_inputs_that_it_repeats():
    study = hj.Integrator(INPUTS)
    study.run(lambda x: pl.DataFrame(x | {"y": f(x)}).sort("y"), 3, vectorized=True)
    points = study.ask(6)
    study.tell(points, pd.DataFrame(points | {"y": f(points)}).sort_values("y", ignore_index=True))
    np.testing.assert_allclose(study.values["y"], f(study.points))
