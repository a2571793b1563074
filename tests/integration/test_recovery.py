"""No evaluation is lost: errors, interrupts, kills, and the saved format."""

import collections
import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import herdjax as hj

SQUARE = hj.Uniform([0, 0], 1)
VERSION_1 = Path(__file__).with_name("integrator_version_1.npz")


def f(x):
    return np.exp(x[0]) * np.cos(2 * x[1])


def breaking_at(call, action):
    calls = []

    def wrapped(x):
        calls.append(x)
        return action() if len(calls) == call else f(x)

    return wrapped, calls


def interrupt():
    raise KeyboardInterrupt


def same(first, second):
    return (first.mean, first.std) == (second.mean, second.std)


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda: 1 / 0, hj.EvaluationError, "ZeroDivisionError"),
        (lambda: np.nan, hj.EvaluationError, "NaN"),
        (lambda: None, hj.EvaluationError, "shapes"),
        (lambda: [1.0, 2.0], hj.EvaluationError, "shapes"),
        (lambda: "diverged", hj.EvaluationError, "real numbers"),
        (interrupt, KeyboardInterrupt, "interrupted"),
    ],
)
def test_the_error_names_the_point_and_the_run_continues(action, kind, message):
    flaky, calls = breaking_at(12, action)
    with pytest.raises(kind, match=message) as caught:
        hj.integrate(flaky, SQUARE, 32)
    error = caught.value
    assert caught.match(str(calls[-1].tolist())[1:-1])
    np.testing.assert_array_equal(error.point, calls[-1])
    assert error.integrator.n == 11
    assert same(error.integrator.run(flaky, 32), hj.integrate(f, SQUARE, 32))
    assert len(calls) == 33


@pytest.mark.parametrize("call", [1, 9, 21, 32])
def test_a_checkpoint_resumes_to_the_same_estimate(tmp_path, call):
    path, key = tmp_path / "run", jax.random.key(5)
    flaky, calls = breaking_at(call, interrupt)
    with pytest.raises(KeyboardInterrupt):
        hj.integrate(flaky, SQUARE, 32, key=key, checkpoint=path)
    assert same(hj.Integrator.load(path).run(flaky, 32, checkpoint=path), hj.integrate(f, SQUARE, 32, key=key))
    assert len(calls) == 33
    assert {each.name for each in tmp_path.iterdir()} <= {"run", ".run.lock"}


KILLED = """
import itertools, os, sys
import numpy as np
import herdjax as hj
calls = itertools.count(1)
f = lambda x: os._exit(9) if next(calls) == 7 else np.exp(x[0]) * np.cos(2 * x[1])
hj.integrate(f, hj.Uniform([0, 0], 1), 32, checkpoint=sys.argv[1])
"""


def test_a_process_that_dies_loses_nothing(tmp_path):
    path = tmp_path / "run"
    assert subprocess.run([sys.executable, "-c", KILLED, path], check=False).returncode == 9
    integrator = hj.Integrator.load(path)
    assert integrator.n == 6
    assert same(integrator.run(f, 32), hj.integrate(f, SQUARE, 32))


def test_a_checkpoint_never_overwrites_other_work(tmp_path):
    hj.integrate(f, SQUARE, 3, checkpoint=tmp_path / "run")
    (tmp_path / "notes").write_text("mine")
    unused, calls = breaking_at(0, None)
    for name, error in (("run", FileExistsError), ("notes", ValueError), ("missing/run", FileNotFoundError)):
        with pytest.raises(error):
            hj.integrate(unused, SQUARE, 3, checkpoint=tmp_path / name)
    assert not calls
    assert hj.Integrator.load(tmp_path / "run").n == 3
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    integrator = hj.Integrator(SQUARE)
    integrator.save(tmp_path / "run")
    integrator.tell([0.5, 0.5], 1.0)

    def disk_full(file, **arrays):
        file.write(b"PK")
        raise OSError("disk full")

    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="disk full"):
        integrator.save(tmp_path / "run")
    assert hj.Integrator.load(tmp_path / "run").n == 0
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


@pytest.mark.parametrize(
    "measure",
    [
        [stats.gamma(2, scale=3), stats.binom(n=5, p=0.3)],
        hj.Independent(hj.Gaussian([0, 1], [[2, 1], [1, 2]]), hj.Uniform(1e9, 1e9 + 1)),
        hj.Mixture([1, 2], [hj.Empirical([0, 1, 3]), hj.GaussianMixture([1, 1], [0, 5], 0.5)]),
    ],
)
def test_the_measure_is_saved_too(tmp_path, measure):
    integrator = hj.Integrator(measure, jax.random.key(3))
    integrator.save(tmp_path / "run")
    np.testing.assert_array_equal(hj.Integrator.load(tmp_path / "run").ask(5), integrator.ask(5))


def test_another_measure_is_refused(tmp_path):
    hj.Integrator({"a": stats.Normal(), "b": stats.Normal()}).save(tmp_path / "run")
    assert hj.Integrator.load(tmp_path / "run", {"a": stats.norm(), "b": stats.norm()}).n == 0
    for other in ({"a": stats.norm(), "b": stats.norm(0, 1.01)}, {"b": stats.norm(), "a": stats.norm()}, SQUARE):
        with pytest.raises(ValueError, match="another measure"):
            hj.Integrator.load(tmp_path / "run", other)


def test_the_structure_of_the_values_survives(tmp_path):
    pair = collections.namedtuple("Pair", "second first")

    def value(x):
        return {"z": pair(x[0], x[1]), "a": (collections.OrderedDict([(2, x), (1, None), (0, 7)]), [{"b": 1}])}

    integrator = hj.Integrator(SQUARE)
    integrator.run(value, 2)
    integrator.save(tmp_path / "run")
    mean, expected = hj.Integrator.load(tmp_path / "run").run(value, 3).mean, integrator.run(value, 3).mean
    np.testing.assert_equal(mean, expected)
    assert mean["z"].first == expected["z"].first


def test_damaged_and_newer_files_are_named(tmp_path):
    (tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        hj.Integrator.load(tmp_path / "cut")
    np.savez(tmp_path / "newer.npz", header=json.dumps({"format": "herdjax.Integrator", "version": 5}))
    with pytest.raises(ValueError, match="version 5"):
        hj.Integrator.load(tmp_path / "newer.npz")


def test_a_file_of_format_version_1_opens_whole():
    """It was saved after one point of the user's own and ask(6): three told in reverse, one failed, two pending."""
    integrator = hj.Integrator.load(VERSION_1)
    inputs = {"load": stats.uniform(10, 5), "angle": stats.uniform(0, 2)}
    twin = hj.Integrator(inputs, jax.random.key(7), noise=1e-6, budget=32)

    def value(x):
        return {"force": x["load"] * np.cos(x["angle"]), "at": np.stack([x["load"], x["angle"]], -1)}

    twin.tell(own := {"load": 12.0, "angle": 1.0}, value(own))
    asked = twin.ask(6)
    told = {name: column[2::-1] for name, column in asked.items()}
    twin.tell(told, value(told))
    twin.fail({name: column[3] for name, column in asked.items()})
    for view in ("points", "values", "pending", "failed"):
        jax.tree.map(np.testing.assert_allclose, getattr(integrator, view), getattr(twin, view))
    estimate, expected = integrator.run(value, 32), twin.run(value, 32)
    assert abs(estimate.mean["force"] - expected.mean["force"]) < estimate.std["force"]
    assert abs(estimate.mean["force"] - 12.5 * np.sin(2) / 2) < 3 * estimate.std["force"] < 0.01


@pytest.mark.parametrize(
    ("name", "function", "truth"),
    [
        ("discrete", lambda x: np.cos(x[1] / 2) * x[0] + x[2] * x[3], 1.5 * np.cos(0.5) * np.exp(-0.5) + 1),
        ("singular", lambda x: np.cos(x[0]), np.exp(-1 / 3)),
        ("scored", lambda x: np.cos(x[0]), np.exp(-0.5)),
    ],
)
def test_version_1_files_of_other_measures_open_and_continue(name, function, truth):
    path = VERSION_1.with_name(f"{name}_version_1.npz")
    integrator, saved = hj.Integrator.load(path), np.load(path)
    np.testing.assert_array_equal(integrator.points, saved["points"][saved["status"] == 2])
    np.testing.assert_array_equal(integrator.values, saved["values"][:, 0])
    assert len(integrator.pending) == 2
    estimate = integrator.run(function, 48)
    assert abs(estimate.mean - truth) < 3 * estimate.std < 0.2


def test_a_file_of_format_version_2_opens_whole(tmp_path):
    """Saved as the file of version 1 was. Its input `only` has one level, and had a coordinate then."""
    path = Path(shutil.copy(VERSION_1.with_name("named_version_2.npz"), tmp_path))
    integrator, saved = hj.Integrator.load(path), dict(np.load(path))
    done = np.argsort(saved["arrival"])[-4:]
    for view, rows in (("points", done), ("pending", saved["status"] == 1), ("failed", saved["status"] == 3)):
        assert list(getattr(integrator, view)) == ["load", "k", "only"]
        np.testing.assert_array_equal(np.transpose([*getattr(integrator, view).values()]), saved["points"][rows])
    assert (len(integrator.pending["k"]), len(integrator.failed["k"])) == (2, 1)
    np.testing.assert_array_equal(np.c_[integrator.values["at"], integrator.values["force"]], saved["values"])
    estimate = integrator.run(
        lambda x: {"force": x["load"] * np.cos(x["k"]), "at": [x["k"], x["only"]]}, 32, checkpoint=path
    )
    assert abs(estimate.mean["force"] - 12.5 * np.cos([1, 2, 3]).mean()) < 3 * estimate.std["force"] < 0.5
    np.testing.assert_array_equal(hj.Integrator.load(path).points["load"][:6], saved["points"][[*done, 5, 6], 0])


def test_a_version_2_file_of_a_gaussian_with_a_constant_opens_and_continues():
    """Its first and last columns are correlated, and its second has no variance."""
    path = VERSION_1.with_name("fixed_version_2.npz")
    integrator, saved = hj.Integrator.load(path), np.load(path)
    np.testing.assert_array_equal(integrator.points, saved["points"][saved["status"] == 2])
    np.testing.assert_array_equal(integrator.pending, saved["points"][saved["status"] == 1])
    estimate = integrator.run(lambda x: np.cos(x[0] + x[3]) * x[1], 32)
    assert abs(estimate.mean - 3 * np.exp(-1.5)) < 3 * estimate.std < 0.5


def test_a_loaded_run_takes_in_what_was_saved_since(tmp_path):
    first, path = hj.Integrator(SQUARE), tmp_path / "run"
    first.run(f, 3, checkpoint=path)
    second = hj.Integrator.load(path)
    first.fail(first.ask())
    first.run(f, 5, checkpoint=path)
    counted, calls = breaking_at(0, None)
    second.run(counted, 6, checkpoint=path)
    assert (len(calls), len(hj.Integrator.load(path).failed)) == (1, 1)


def test_a_failed_level_is_not_tried_again():
    integrator = hj.Integrator(stats.binom(3, 0.1))
    while integrator.n < 12:
        try:
            integrator.run(lambda x: 1 / float(x[0]), 12)
        except hj.EvaluationError as error:
            integrator.fail(error.point)
    assert len(integrator.failed) == 1


def test_runs_that_never_come_back_count_as_failed_ones_do():
    integrator = hj.Integrator(SQUARE, 3, budget=64)
    for _ in range(2):
        points = integrator.ask(32)
        back = points[points[:, 0] < 0.75]
        integrator.tell(back, f(back.T))
    pending, surrogate = integrator.estimate(), integrator.surrogate()
    assert 0.02 < pending.std < 0.15
    assert not integrator.converged(rtol=0.02)
    further = copy.copy(integrator)
    further.ask(40)
    assert further.estimate().std > 0.02
    integrator.fail(lost := integrator.pending)
    assert same(pending, integrator.estimate())
    integrator.tell(lost, f(lost.T))
    assert integrator.estimate().std < 1e-4
    assert 0.02 < surrogate.expect(lambda y: y).std < 0.2


def documented(start):
    page = (Path(hj.__file__).parents[1] / "docs" / "running.md").read_text(encoding="utf-8")
    return page[page.index(start) :].split("```")[0]


def test_the_documented_loop_stops_if_f_always_fails():
    names = {"hj": hj, "inputs": {"load": hj.Uniform(0.0, 1.0)}, "fragile": lambda x: 1 / 0}
    with pytest.raises(hj.EvaluationError):
        exec(documented("integrator = hj.Integrator(inputs)\nwhile"), names)
    assert len(names["integrator"].failed["load"]) == 16


def test_the_documented_way_to_resume_notices_edited_inputs(tmp_path):
    hj.integrate(f, SQUARE, 2, checkpoint=tmp_path / "run")
    line = documented("hj.Integrator.load(path").splitlines()[0]
    with pytest.raises(ValueError, match="another measure"):
        eval(line, {"hj": hj, "path": tmp_path / "run", "inputs": hj.Uniform([0, 0], 2)})


def named_outputs(x):
    return {0.5: x["load"] * x["soil"]["a"], 2.0: [1j * x["k"], x["wind"][0]]}


def test_a_file_of_format_version_3_opens_whole_and_continues(tmp_path):
    """It has ten results, one failed point and two pending. Its outputs' keys are saved as text."""
    path = Path(shutil.copy(VERSION_1.with_name("named_version_3.npz"), tmp_path))
    first, second = hj.Integrator.load(path), hj.Integrator.load(path)
    assert (first.n, len(first.failed["k"]), len(first.pending["k"])) == (10, 1, 2)
    np.testing.assert_array_equal(first.values["0.5"], first.points["load"] * first.points["soil"]["a"])
    first.run(named_outputs, 12, checkpoint=path)
    mean = second.run(named_outputs, 16, checkpoint=path).mean
    assert (second.n, len(second.pending["k"])) == (16, 0)
    np.testing.assert_allclose(mean[2.0], [3j, 1], atol=0.05)
