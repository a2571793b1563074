"""One study in several threads, processes or copies."""

import collections
import copy
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import herdjax as hj

SQUARE = hj.Uniform([0, 0], 1)


def f(x):
    return np.exp(x[..., 0]) * np.cos(2 * x[..., 1])


def distinct(points):
    return len(np.unique(points, axis=0))


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as executor:
        yield executor
    sys.setswitchinterval(interval)


def test_threads_ask_tell_and_fail_without_loss(pool):
    integrator = hj.Integrator(SQUARE)

    def work(points):
        integrator.fail(points[0])
        integrator.tell(points[1:], f(points[1:]))

    list(pool.map(work, list(pool.map(integrator.ask, [16] * 16))))
    assert (distinct(integrator.points), distinct(integrator.failed), len(integrator.pending)) == (240, 16, 0)


def test_two_threads_in_run_share_the_calls(pool):
    integrator, calls, both = hj.Integrator(SQUARE), [], threading.Barrier(2, timeout=60)

    def together(x):
        calls.append(x)
        both.wait()  # breaks if f runs under the lock
        return f(x)

    estimates = list(pool.map(lambda _: integrator.run(together, 16), range(2)))
    assert len(calls) == distinct(calls) == 16
    assert estimates[0].mean == estimates[1].mean == hj.integrate(f, SQUARE, 16).mean


def test_two_threads_saving_to_one_path_leave_a_whole_file(pool, tmp_path):
    def save_and_load(count):
        integrator = hj.Integrator(SQUARE)
        integrator.ask(count)
        for _ in range(15):
            integrator.save(tmp_path / "run")
            assert len(hj.Integrator.load(tmp_path / "run").pending) in (8, 64)

    list(pool.map(save_and_load, [8, 64]))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_on_its_own(clone):
    integrator = hj.Integrator(SQUARE)
    integrator.run(f, 8)
    integrator.ask(2)
    estimate = clone(integrator).run(f, 16)
    assert (integrator.n, len(integrator.pending)) == (8, 2)
    assert estimate.mean == integrator.run(f, 16).mean


def test_an_error_pickles_with_outputs_rebuilt_from_a_file(tmp_path):
    pair = collections.namedtuple("Pair", "low high")
    hj.integrate(lambda x: pair(*x), SQUARE, 2, checkpoint=tmp_path / "run")
    with pytest.raises(hj.EvaluationError) as caught:
        hj.Integrator.load(tmp_path / "run").run(lambda x: 1 / 0, 3)
    error = pickle.loads(pickle.dumps(caught.value))
    np.testing.assert_array_equal(error.integrator.pending, [error.point])
    np.testing.assert_array_equal(error.integrator.values.high, error.integrator.points[:, 1])


WORKER = """
import os, sys
import herdjax as hj
from herdjax.runs import storage
with storage.locked(path := storage.resolved(sys.argv[1])):
    integrator = hj.Integrator.load(path)
    print("locked", flush=True)
    input()
    integrator.tell([0.5, 0.5], 7.0)
    integrator.save(path)
    os._exit(0)
"""


def test_a_result_is_merged_under_the_lock_of_another_process(pool, tmp_path):
    workers = []

    def release():
        time.sleep(0.5)
        workers[0].communicate("\n")

    def slow(x):
        if not workers:
            command = [sys.executable, "-c", WORKER, tmp_path / "run"]
            workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            workers[0].stdout.readline()
            pool.submit(release)
        return 1.0

    hj.integrate(slow, SQUARE, 3, checkpoint=tmp_path / "run")
    workers[0].wait()
    assert sorted(hj.Integrator.load(tmp_path / "run").values) == [1, 1, 7]


@pytest.mark.parametrize(("noise", "count"), [(0.0, 16), (1e-4, 17)])
def test_a_run_that_was_overtaken_erases_nothing(tmp_path, noise, count):
    path, calls = tmp_path / "run", []

    def overtaken(x):
        calls.append(x)
        if len(calls) == 3:
            hj.Integrator.load(path).run(f, 16, checkpoint=path)
        return f(x) + noise

    hj.integrate(overtaken, SQUARE, 8, noise=noise, checkpoint=path)
    assert (len(calls), hj.Integrator.load(path).n) == (3, count)


def test_runs_on_one_checkpoint_split_the_points(pool, tmp_path):
    path, calls, both = tmp_path / "run", [], threading.Barrier(2, timeout=60)

    def together(x):
        calls.append(x)
        if len(calls) <= 8:
            both.wait()
        return f(x)

    hj.Integrator(SQUARE).save(path)
    list(pool.map(lambda _: hj.Integrator.load(path).run(together, 16, checkpoint=path), range(2)))
    assert hj.Integrator.load(path).n == distinct(calls) == 16
    assert len(calls) <= 18


def test_a_checkpoint_does_not_bring_back_a_point_that_was_told_rounded(tmp_path):
    integrator = hj.Integrator(SQUARE)
    second = integrator.ask(2)[1].astype(np.float32)

    def telling(x):
        integrator.tell(second, 1.0)
        return 2.0

    integrator.run(telling, 2, checkpoint=tmp_path / "run")
    assert len(integrator.pending) == 0


def test_repeated_points_survive_a_checkpoint(tmp_path):
    coin, checked, plain = stats.bernoulli(0.5), [], []
    hj.integrate(lambda x: checked.append(x) or x[0], coin, 12, checkpoint=tmp_path / "run")
    hj.integrate(lambda x: plain.append(x) or x[0], coin, 12)
    np.testing.assert_array_equal(checked, plain)
    assert hj.Integrator.load(tmp_path / "run").n == 12


@pytest.mark.parametrize("measure", [SQUARE, hj.Uniform([0, 0], 2)], ids=["outputs", "measure"])
def test_a_run_whose_checkpoint_is_replaced_saves_itself_beside_it(tmp_path, measure):
    def replacing(x):
        other = hj.Integrator(measure)
        other.tell([0.5, 0.5], {"other": 7.0})
        other.save(tmp_path / "run.npz")
        return 1.0

    with pytest.raises(FileExistsError) as caught:
        hj.integrate(replacing, SQUARE, 3, checkpoint=tmp_path / "run.npz")
    (spare,) = tmp_path.glob("run.*.npz")
    assert spare.name in str(caught.value)
    assert hj.Integrator.load(spare).values == [1]
    assert hj.Integrator.load(tmp_path / "run.npz").values == {"other": [7]}


@pytest.mark.parametrize("start", ["new", "copy", "loaded from another file"])
def test_a_checkpoint_is_one_studys_before_its_first_result(tmp_path, start):
    template, path = hj.Integrator(SQUARE), tmp_path / "run"
    template.save(tmp_path / "base")
    starts = {"new": lambda: hj.Integrator(SQUARE), "copy": lambda: copy.copy(template)}
    first, second = (starts.get(start, lambda: hj.Integrator.load(tmp_path / "base"))() for _ in range(2))

    def intruded(x):
        with pytest.raises(FileExistsError, match="another study"):
            second.run(lambda x: 2.0, 3, checkpoint=path)
        return 1.0

    first.run(intruded, 3, checkpoint=path)
    assert (list(hj.Integrator.load(path).values), second.n) == ([1, 1, 1], 0)


def test_two_functions_on_one_checkpoint_stop_both_runs_and_lose_nothing(pool, tmp_path):
    path, both = tmp_path / "run", threading.Barrier(2, timeout=60)
    first = hj.Integrator(SQUARE)
    first.ask(), first.save(path)

    def job(scale):
        calls = []

        def scaled(x):
            if not calls:
                both.wait()
            calls.append(x)
            time.sleep(0.05)
            return scale * f(x)

        with pytest.raises(ValueError, match="different values at"):
            hj.Integrator.load(path).run(scaled, 64, checkpoint=path)
        return len(calls)

    calls = sum(pool.map(job, [1, 2]))
    study = hj.Integrator.load(path)
    assert study.n == calls < 64
    for use in study.estimate, study.surrogate, lambda: study.run(f, 64):
        with pytest.raises(ValueError, match="more than one function"):
            use()


def test_machines_that_round_differently_run_one_function(tmp_path):
    path, calls = tmp_path / "run", []

    def overtaken(x):
        calls.append(x)
        if len(calls) == 1:
            hj.Integrator.load(path).run(lambda x: [f(x) * (1 + 1e-9), -2e-16], 1, checkpoint=path)
        return [f(x), 1e-16]

    assert hj.integrate(overtaken, SQUARE, 3, checkpoint=path).integrator.n == 3


def test_a_run_stops_if_another_study_of_the_same_kind_is_saved_over_its_checkpoint(tmp_path):
    with pytest.raises(FileExistsError, match="another study"):
        hj.integrate(
            lambda x: hj.Integrator(SQUARE).save(tmp_path / "run") or 1, SQUARE, 3, checkpoint=tmp_path / "run"
        )
    assert [hj.Integrator.load(path).n for path in sorted(tmp_path.glob("run*"))] == [0, 1]


def test_saving_an_older_state_of_a_study_loses_no_result(tmp_path):
    newer, path = hj.Integrator(SQUARE), tmp_path / "run"
    points = newer.ask(3)
    newer.save(path)
    older = hj.Integrator.load(path)
    newer.run(f, 2, checkpoint=path)
    older.fail(points[2]), older.save(path)
    saved = hj.Integrator.load(path)
    np.testing.assert_array_equal([*saved.points, *saved.failed], points)
