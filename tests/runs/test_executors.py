"""Runs on threads, processes and a Dask cluster, and a batch at a time."""

import _thread
import contextlib
import functools
import itertools
import multiprocessing
import threading
import time
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import simulator
from scipy import stats

import herdjax as hj
from herdjax.runs.ledger import Entry

SQUARE = hj.Uniform([0, 0], 1)
MEAN = (np.e - 1) * np.sin(2) / 2
PATIENCE = 60  # seconds: only a test that is failing waits so long
f = simulator.smooth


def is_right(estimate, within=1e-2):
    return abs(estimate.mean - MEAN) < 3 * estimate.std < within


def is_whole(integrator, n, pending=0):
    np.testing.assert_array_equal(integrator.values, [f(point) for point in integrator.points])
    return (len(np.unique(integrator.points, axis=0)), integrator.n, len(integrator.pending)) == (n, n, pending)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def test_one_slow_run_holds_up_no_stage(threads, tmp_path):
    integrator, calls, path = hj.Integrator(SQUARE), itertools.count(), tmp_path / "run"

    def uneven(x):
        if not next(calls):
            wait_for(lambda: hj.Integrator.load(path).n == 31)
        return f(x)

    assert is_right(integrator.run(uneven, 32, executor=threads, checkpoint=path))
    assert is_whole(hj.Integrator.load(path), 32)
    assert next(calls) == 32


@pytest.mark.parametrize("workers", [None, 24])
def test_more_workers_than_a_stage_has_points_are_all_used(workers):
    together = threading.Barrier(24, timeout=PATIENCE)
    with ThreadPoolExecutor(24) as executor:
        estimate = hj.integrate(lambda x: 0 * together.wait() + f(x), SQUARE, 48, executor=executor, workers=workers)
    assert is_right(estimate)


class Silent(ThreadPoolExecutor):
    """Like Dask's, its futures never say that they are running."""

    def submit(self, *call):
        outer = Future()
        super().submit(*call).add_done_callback(lambda done: outer.cancelled() or outer.set_result(done.result()))
        return outer


def test_workers_that_never_show_are_all_used_if_they_are_counted():
    together = threading.Barrier(24, timeout=PATIENCE)
    with Silent(24) as executor:
        assert is_right(hj.integrate(lambda x: 0 * together.wait() + f(x), SQUARE, 48, executor=executor, workers=24))


def test_a_full_executor_that_never_shows_it_is_not_flooded():
    integrator, pending = hj.Integrator(SQUARE), []

    def slow(x):
        time.sleep(0.6 * (not pending))
        pending.append(len(integrator.pending))
        return f(x)

    with Silent(2) as executor:
        integrator.run(slow, 32, executor=executor)
    assert max(pending) <= 10


def test_an_executor_that_runs_in_submit_has_each_result_saved_before_the_next(tmp_path):
    saved = []

    class Inline(Executor):
        def submit(self, function, *arguments):
            saved.append(hj.Integrator.load(tmp_path / "run").n)
            (future := Future()).set_result(function(*arguments))
            return future

    hj.integrate(f, SQUARE, 8, executor=Inline(), checkpoint=tmp_path / "run")
    assert saved == list(range(8))


def test_f_may_return_the_same_array_each_time():
    shared = np.zeros(())

    def reusing(x):
        shared[...] = f(x)
        return shared

    with ThreadPoolExecutor(1) as executor:
        assert is_whole(hj.integrate(reusing, SQUARE, 8, executor=executor).integrator, 8)


def test_results_land_while_a_model_is_fitted(threads, tmp_path):
    path, is_fitting, seen = tmp_path / "run", threading.Event(), []

    class Slow(hj.Integrator):
        def _plan(self, count):
            if self.n and not seen:
                seen.append(self.n)
                is_fitting.set()
                wait_for(lambda: hj.Integrator.load(path).n == 8)
            return super()._plan(count)

    calls = itertools.count()
    Slow(SQUARE).run(
        lambda x: f(x) * (next(calls) < 4 or is_fitting.wait(PATIENCE)), 16, executor=threads, checkpoint=path
    )
    assert is_whole(hj.Integrator.load(path), 16)
    assert seen[0] <= 4


def test_a_stage_planned_early_is_revised_once_more_results_are_in(threads, tmp_path):
    known, calls = [], itertools.count()

    class Marked(hj.Integrator):
        def _plan(self, count):
            """The second coordinate numbers the plan. The second plan is a whole stage."""
            known.append(self.n)
            count = 24 if len(known) == 2 else count
            return [Entry(np.array([first, len(known) / 10])) for first in np.linspace(0.1, 0.9, count)]

    def paced(x):
        call = next(calls)
        wait_for(lambda: call < 4 or len(known) > 1)
        wait_for(lambda: call < 8 or np.load(tmp_path / "run")["points"][-1, 1] > 0.25)
        return f(x)

    integrator = Marked(SQUARE)
    integrator.run(paced, 32, executor=threads, workers=4, checkpoint=tmp_path / "run")
    assert known[:1] + known[2:] == [0, 8]
    assert is_whole(hj.Integrator.load(tmp_path / "run"), 32)
    assert (integrator.points[:, 1] == 0.3).sum() >= 8


def test_failures_keep_the_runs_under_way(threads, tmp_path):
    calls, together, path = itertools.count(), threading.Barrier(4, timeout=PATIENCE), tmp_path / "run"

    def fragile(x):
        if (call := next(calls)) < 4:
            together.wait()
            time.sleep(0.2 * (call > 1))
        return np.nan if call == 1 else f(x) + 0 / call

    with pytest.raises(hj.EvaluationError, match="1 more runs failed") as caught:
        hj.integrate(fragile, SQUARE, 32, executor=threads, checkpoint=path)
    integrator, errors = hj.Integrator.load(path), [caught.value, *caught.value.others]
    assert {type(error.__cause__) for error in errors} == {ZeroDivisionError, ValueError}
    assert 2 <= integrator.n == next(calls) - 2 < 8
    integrator.fail([error.point for error in errors])
    assert is_whole(integrator, integrator.n)
    assert is_right(integrator.run(f, 32, executor=threads))


def test_an_interrupt_returns_at_once_and_late_results_are_still_kept(tmp_path, ctrl_c):
    integrator, calls, may_end, path = hj.Integrator(SQUARE), itertools.count(), threading.Event(), tmp_path / "run"

    def interrupted(x):
        if (call := next(calls)) == 4:
            _thread.interrupt_main()
        return f(x) * (call < 3 or may_end.wait(PATIENCE))

    with ThreadPoolExecutor(2) as executor:
        with pytest.raises(KeyboardInterrupt) as caught:
            integrator.run(interrupted, 32, executor=executor, checkpoint=path)
        assert is_whole(caught.value.integrator, 3, pending=2)
        assert is_whole(hj.Integrator.load(path), 3, pending=2)
        may_end.set()
    assert is_whole(hj.Integrator.load(path), 5)
    assert next(calls) == 5


def test_an_interrupt_cancels_no_run_that_may_have_started(ctrl_c):
    integrator, calls, may_end = hj.Integrator(SQUARE), itertools.count(), threading.Event()

    def interrupted(x):
        if not next(calls):
            _thread.interrupt_main()
        return f(x) * may_end.wait(PATIENCE)

    with Silent(3) as executor:
        with pytest.raises(KeyboardInterrupt):
            integrator.run(interrupted, 32, executor=executor, workers=3)
        may_end.set()
    assert is_whole(integrator, next(calls))


def test_a_point_that_hangs_is_named_and_can_be_given_up(threads, ctrl_c):
    integrator, calls, hung, may_end = hj.Integrator(SQUARE), itertools.count(), [], threading.Event()

    def hanging(x):
        if next(calls) == 2:
            hung.append(x)
            wait_for(lambda: integrator.n == 7)
            _thread.interrupt_main()
            may_end.wait(PATIENCE)
        return f(x)

    with pytest.raises(KeyboardInterrupt, match="under way") as caught:
        integrator.run(hanging, 8, executor=threads)
    np.testing.assert_array_equal([[caught.value.point], integrator.pending], [hung, hung])
    integrator.fail(caught.value.point)
    assert is_whole(integrator.run(f, 8, executor=threads).integrator, 8)
    may_end.set()


def test_a_hung_point_is_named_where_ctrl_c_reaches_its_worker_too(threads):
    integrator, calls, hung = hj.Integrator(SQUARE), itertools.count(), []

    def hanging(x):
        if next(calls) == 1:
            hung.append(x)
            raise KeyboardInterrupt
        return f(x)

    with pytest.raises(KeyboardInterrupt) as caught:
        integrator.run(hanging, 8, executor=threads)
    np.testing.assert_array_equal([[caught.value.point], integrator.pending], [hung, hung])


def test_a_run_stops_waiting_for_a_point_that_is_given_up(threads):
    integrator, calls, may_end = hj.Integrator(SQUARE), itertools.count(), threading.Event()

    def hanging(x):
        if not next(calls):
            integrator.fail(x)
            may_end.wait(PATIENCE)
        return f(x)

    assert is_whole(integrator.run(hanging, 8, executor=threads).integrator, 8)
    may_end.set()
    wait_for(lambda: integrator.n == 9)


def test_each_retry_gets_the_point_as_it_was():
    tries = []

    class Retrying(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            def until_it_works():
                with contextlib.suppress(OSError):
                    return function(*arguments)
                return until_it_works()

            return super().submit(until_it_works)

    def flaky(x):
        tries.append(x.copy())
        if len(tries) % 4:
            x[:] = 0
            raise OSError
        return f(x)

    with Retrying(1) as executor:
        integrator = hj.integrate(flaky, SQUARE, 3, executor=executor).integrator
    np.testing.assert_array_equal(tries, integrator.points.repeat(4, axis=0))


def test_a_shutdown_that_fails_its_futures_is_not_blamed_on_f():
    class Closing(Executor):
        """As loky's does."""

        futures, is_closed = [], False

        def submit(self, *call):
            if self.is_closed:
                raise RuntimeError("It is shut down.")
            self.futures.append(Future())
            self.is_closed = len(self.futures) == 3
            for future in self.futures * self.is_closed:
                future.set_exception(RuntimeError("It was shut down."))
            return self.futures[-1]

    with pytest.raises(RuntimeError, match="was shut down") as caught:
        hj.integrate(f, SQUARE, 8, executor=Closing(), workers=2)
    assert (type(caught.value), len(caught.value.integrator.pending)) == (RuntimeError, 0)


def test_a_tolerance_and_a_progress_bar(threads, capsys):
    integrator = hj.Integrator(SQUARE)
    estimate = integrator.run(lambda x: time.sleep(0.02) or f(x), 64, rtol=1e-2, progress=True, executor=threads)
    count, shown = integrator.n, capsys.readouterr().err
    assert integrator.converged(rtol=1e-2)
    assert f"{count}/64" in shown
    assert f"{estimate.mean:.6g} ±" in shown
    integrator.run(f, 64, rtol=1e-2, executor=threads)
    assert is_whole(integrator, count)
    assert count <= 48


def test_an_executor_that_is_shut_down_leaves_nothing_pending(threads):
    threads.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown") as caught:
        hj.integrate(f, SQUARE, 8, executor=threads)
    assert not len(caught.value.integrator.pending)


def test_a_broken_pool_of_processes_loses_no_result(tmp_path):
    path, spawn = tmp_path / "run", multiprocessing.get_context("spawn")
    dying = functools.partial(simulator.dying_once, tmp_path, 10)
    with ProcessPoolExecutor(2, spawn) as executor, pytest.raises(BrokenExecutor) as caught:
        hj.integrate(dying, SQUARE, 32, executor=executor, checkpoint=path)
    integrator = hj.Integrator.load(path)
    count, calls = integrator.n, simulator.calls(tmp_path)
    assert is_whole(integrator, caught.value.integrator.n, pending=len(integrator.pending))
    assert calls - count <= len(integrator.pending) <= 10
    assert all(caught.match(str(point.tolist())[1:-1]) for point in integrator.pending)
    assert count >= 8
    with ProcessPoolExecutor(2, spawn) as executor:
        assert is_right(integrator.run(dying, 32, executor=executor, checkpoint=path))
    assert simulator.calls(tmp_path) - calls == 32 - count


def test_a_dask_cluster_that_loses_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **options)
    with cluster, distributed.Client(cluster) as client:
        dying, path = functools.partial(simulator.dying_once, tmp_path, 10), tmp_path / "run"
        assert is_right(hj.integrate(dying, SQUARE, 32, executor=client.get_executor(), checkpoint=path))
        assert is_whole(hj.Integrator.load(path), 32)
        assert simulator.calls(tmp_path) > 32
        repeats = hj.Integrator({"only": 1}, noise=1.0)
        repeats.run(simulator.random, 3, executor=client.get_executor())
        assert len(set(repeats.values)) == 3
        needy = functools.partial(simulator.needing, tmp_path / "licence")
        with pytest.raises(hj.EvaluationError, match="FileNotFoundError") as caught:
            hj.integrate(needy, SQUARE, 8, executor=client.get_executor())
        (tmp_path / "licence").touch()
        assert caught.value.integrator.run(needy, 8, executor=client.get_executor()).integrator.n == 8
        with pytest.raises(TypeError, match="get_executor"):
            hj.integrate(f, SQUARE, 8, executor=client)


def test_vectorized_calls_once_a_stage_and_changes_nothing():
    inputs, sizes = {"a": stats.uniform(), "k": 2, "b": stats.uniform()}, []

    def named(x):
        sizes.append(np.shape(x["k"]))
        return {"y": np.exp(x["a"]) * np.cos(x["k"] * x["b"])}

    estimate = hj.integrate(named, inputs, 32, vectorized=True)
    assert sizes == [(8,), (8,), (16,)]
    assert estimate.mean["y"] == pytest.approx(hj.integrate(named, inputs, 32).mean["y"], rel=1e-9)


def test_a_batch_keeps_its_good_rows(tmp_path):
    with pytest.raises(hj.EvaluationError, match="NaN") as caught:
        hj.integrate(
            lambda x: np.where(x[:, 0] < 0.25, np.nan, 1), SQUARE, 8, vectorized=True, checkpoint=tmp_path / "a"
        )
    integrator = hj.Integrator.load(tmp_path / "a")
    np.testing.assert_array_equal(integrator.pending, [caught.value.point, caught.value.others[0].point])
    assert integrator.n == 6
    with pytest.raises(hj.EvaluationError, match="batch of 2 points.*one value for each") as caught:
        integrator.run(np.sum, 8, vectorized=True)
    np.testing.assert_array_equal(integrator.pending, caught.value.point)


def test_keywords_that_do_not_go_together_are_refused(threads):
    with pytest.raises(ValueError, match="vectorized=True"):
        hj.integrate(f, SQUARE, 8, executor=threads, vectorized=True)
    with pytest.raises(ValueError, match="Pass one too"):
        hj.integrate(f, SQUARE, 8, workers=4)
