import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import herdjax as hj
from benchmarks.evidence.exact import CENTRE, WIDTH, conjugate, peak

matplotlib.use("Agg")

import matplotlib.pyplot as plt

from herdjax import plot
from herdjax.numerics.threads import one_blas_thread

VERSION_1 = Path(__file__).with_name("evidence_version_1.npz")
PRIOR = {"$a$": stats.norm(), "b": stats.norm()}
TRUTH = 2 * stats.norm.logpdf(0.5, 0, np.hypot(1, 0.1))


def log_likelihood(x):
    value = stats.norm.logpdf(x["$a$"], 0.5, 0.1) + stats.norm.logpdf(x["b"], 0.5, 0.1)
    return np.where(x["b"] < -1, -np.inf, value)


@pytest.fixture(scope="module")
def whole():
    return hj.evidence(log_likelihood, PRIOR, 50)


def test_a_failure_keeps_the_runs_and_a_resumed_run_is_the_unbroken_one(whole, tmp_path):
    values = iter(range(100))
    with pytest.raises(hj.EvaluationError, match="finite or -inf, not nan") as caught:
        hj.evidence(lambda x: np.nan if next(values) == 27 else log_likelihood(x), PRIOR, 50, checkpoint=tmp_path / "a")
    assert caught.value.integrator.n == 27
    resumed = hj.EvidenceIntegrator.load(tmp_path / "a").run(log_likelihood, 50, checkpoint=tmp_path / "a")
    assert resumed.log_evidence.mean == whole.log_evidence.mean
    np.testing.assert_array_equal(resumed.runs, whole.runs)


def test_a_run_continues_with_a_larger_n(whole, capsys):
    more = pickle.loads(pickle.dumps(whole)).integrator.run(log_likelihood, 60, progress=True)
    np.testing.assert_array_equal(more.runs[:50], whole.runs)
    assert more.n == 60
    assert more.log_evidence.mean == pytest.approx(TRUTH, abs=0.01)
    assert "log Z = -2.09" in capsys.readouterr().err


def test_ask_and_tell_in_large_batches_with_failures():
    integrator = hj.EvidenceIntegrator(PRIOR)
    for _ in range(4):
        integrator.fail(integrator.ask())
        points = integrator.ask(16)
        integrator.tell(points, log_likelihood(points))
    result = integrator.result()
    assert len(np.unique(result.runs, axis=0)) == 64
    assert result.log_evidence.mean == pytest.approx(TRUTH, abs=0.01)


def test_an_executor():
    with ThreadPoolExecutor(4) as executor:
        assert hj.evidence(log_likelihood, PRIOR, 30, executor=executor).n == 30
        result = hj.evidence(log_likelihood, PRIOR, executor=executor, progress=False)
    assert result.converged
    assert result.log_evidence.mean == pytest.approx(TRUTH, abs=0.05)


def test_a_run_compiles_nothing(whole, compilations):
    hj.evidence(lambda x: -(x**4).sum(), [stats.norm(), stats.gamma(2)], 40, noise="fit")
    assert not compilations


def blas_threads(*_):
    return max(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")


def test_blas_has_its_threads_back_after_fits_that_nest_or_raise():
    with threadpool_limits(2, "blas"):
        with one_blas_thread():
            with one_blas_thread():
                pass
            assert blas_threads() == 1
        assert blas_threads() == 2
        with pytest.raises(ValueError, match="no results yet"):
            hj.EvidenceIntegrator(PRIOR).result()
        assert blas_threads() == 2


@pytest.mark.parametrize("has_executor", [False, True])
def test_a_likelihood_keeps_its_blas_threads_while_another_thread_fits(has_executor):
    seen = set()

    def during_a_fit():
        with one_blas_thread():
            return blas_threads()

    def f(x):
        seen.update([blas_threads(), other.submit(during_a_fit).result()])
        return log_likelihood(x)

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other, ThreadPoolExecutor(2) as pool:
        hj.evidence(f, PRIOR, 16, executor=pool if has_executor else None)
        assert (seen, during_a_fit(), blas_threads()) == ({2}, 1, 2)


def test_a_likelihood_in_another_thread_keeps_its_blas_threads_while_the_main_one_fits():
    called, fitting, seen = threading.Event(), threading.Event(), set()

    def f(x):
        called.set()
        assert fitting.wait(60)
        seen.add(blas_threads())
        return log_likelihood(x)

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        run = other.submit(hj.evidence, f, PRIOR, 16)
        assert called.wait(60)
        with one_blas_thread():
            fitting.set()
            run.result(60)
    assert seen == {2}


def test_blas_has_its_threads_back_when_the_first_of_two_threads_to_start_is_the_first_to_finish():
    with ThreadPoolExecutor(1) as setter:  # threadpoolctl ignores other threads while the one that set a limit lives
        limit = setter.submit(threadpool_limits, 2, "blas").result()
    first, second = one_blas_thread(), one_blas_thread()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result(), other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result(), other.submit(second.__exit__, None, None, None).result()
    with limit:
        assert blas_threads() == 2


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_is_forked_during_a_fit_has_its_blas_threads():
    with threadpool_limits(2, "blas"), one_blas_thread(), ProcessPoolExecutor(1, get_context("fork")) as pool:
        assert (pool.submit(blas_threads).result(60), blas_threads()) == (2, 1)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_file_opens_whole_and_is_checked_as_it_runs_on(version):
    integrator = hj.EvidenceIntegrator.load(VERSION_1.with_name(f"evidence_version_{version}.npz"))
    assert (integrator.n, len(integrator.pending["b"]), len(integrator.failed["b"])) == (40, 2, 1)
    np.testing.assert_allclose(integrator.values, log_likelihood(integrator.points))
    assert np.isneginf(integrator.values).any()
    stored, before, after = integrator.values, integrator.result(), integrator.run(log_likelihood, progress=False)
    assert (before.converged, after.converged) == (False, True)
    assert [before.log_evidence.mean, after.log_evidence.mean] == pytest.approx([TRUTH] * 2, abs=0.01)
    np.testing.assert_array_equal(integrator.values[:40], stored)


def test_a_file_with_an_earlier_kind_of_check_keeps_them_and_gets_new_ones(tmp_path):
    path = VERSION_1.with_name("evidence_version_3_with_checks.npz")
    integrator, truth = hj.EvidenceIntegrator.load(path), conjugate(CENTRE, WIDTH)
    assert integrator.result().log_evidence.mean == pytest.approx(truth, abs=0.01)
    result = integrator.run(peak(CENTRE, WIDTH), vectorized=True, progress=False)
    assert (result.converged, result.searched) == (True, False)
    assert result.log_evidence.mean == pytest.approx(truth, abs=0.01)
    integrator.save(tmp_path / "a.npz")
    with np.load(path) as old, np.load(tmp_path / "a.npz") as new:
        np.testing.assert_array_equal(new["notes"][: len(old["notes"])], old["notes"])


def test_a_file_that_has_lost_its_notes_is_refused(tmp_path):
    with np.load(VERSION_1.with_name("evidence_version_3.npz")) as arrays:
        np.savez(tmp_path / "a.npz", **{name: arrays[name] for name in arrays if name != "notes"})
    with pytest.raises(ValueError, match="lacks .*notes"):
        hj.EvidenceIntegrator.load(tmp_path / "a.npz")


def test_with_no_n_it_stops_once_converged_and_says_why_it_goes_on(capsys):
    result = hj.evidence(log_likelihood, PRIOR)
    shown = capsys.readouterr().err
    assert result.converged
    assert result.n < 150
    assert shown.index("the search for other modes is not over") < shown.rindex("; converged")
    assert result.integrator.run(log_likelihood, progress=False).n == result.n


def test_with_no_n_it_stops_at_the_cap():
    result = hj.evidence(lambda x: np.full(len(x), -np.inf), stats.norm(), vectorized=True, progress=False)
    assert (result.n, result.converged) == (150 * 3, False)


def test_the_two_kinds_of_file_are_told_apart(tmp_path):
    hj.Integrator(PRIOR).save(path := tmp_path / "integral.npz")
    with pytest.raises(ValueError, match="holds a herdjax.Integrator, not a herdjax.EvidenceIntegrator"):
        hj.EvidenceIntegrator.load(path)
    with pytest.raises(ValueError, match="holds a herdjax.Integrator"):
        hj.evidence(log_likelihood, PRIOR, 10, checkpoint=path)
    with pytest.raises(ValueError, match="holds a herdjax.EvidenceIntegrator, not a herdjax.Integrator"):
        hj.Integrator.load(VERSION_1)


def test_the_corner_plot(whole):
    first, pair, _ = plot.corner(whole).axes
    assert (pair.get_xlabel(), pair.get_ylabel()) == (r"\$a\$", "b")
    heights, edges, _ = first.patches[0].get_data()
    np.testing.assert_allclose(heights, np.diff(stats.norm.cdf(edges, 0.5 / 1.01, 0.1 / 1.01**0.5)), atol=0.004)
    np.testing.assert_array_equal(pair.lines[0].get_xydata(), whole.runs)
    with pytest.raises(ValueError, match="no parameter 'c'"):
        plot.corner(whole, columns=["c"])
    plt.close("all")


def test_the_plot_of_log_evidence(whole):
    ax = plot.log_evidence({"_one": whole}, truth=TRUTH)
    assert tuple(ax.lines[0].get_xydata()[-1]) == (50, whole.log_evidence.mean)
    assert [text.get_text() for text in ax.get_legend().texts] == ["_one", "truth"]
    assert ax.get_ylim()[0] < TRUTH < ax.get_ylim()[1]
    ax.figure.canvas.draw()
    plt.close("all")
