"""Nearby sizes share programs, and the programs that are kept are few."""

import gc
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import herdjax as hj
from herdjax.numerics import programs
from herdjax.numerics.float64 import in_float64

ROWS = np.random.default_rng(0).normal(size=(60, 2))
WEIGHTS = np.linspace(1, 2, 60)
KERNEL = hj.RBF(1.0)
TABLES = {
    "plain": lambda count: hj.Empirical(ROWS[:count]),
    "weighted": lambda count: hj.Empirical(*jax.device_put((ROWS[:count], WEIGHTS[:count]))),
    "scored": lambda count: hj.Scored(ROWS[:count], -ROWS[:count]),
    "dict": lambda count: {"a": hj.Empirical(ROWS[:count]), "b": stats.gamma(2)},
    "density estimate": lambda count: stats.gaussian_kde(ROWS[:count].T),
}


def live_programs():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.fixture
def three_programs(monkeypatch):
    monkeypatch.setattr(programs, "_programs", OrderedDict())
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 3)
    gc.freeze()  # or each count would first search all that earlier tests left
    yield in_float64(lambda x: (x**2).sum())
    gc.unfreeze()


@pytest.mark.parametrize("name", TABLES)
def test_integrate_shares_programs_between_nearby_lengths(name, compilations, cpu):
    for count in (59, 60):
        compilations.clear()
        estimate = hj.integrate(lambda x: sum(map(np.sum, jax.tree.leaves(x))), TABLES[name](count), 7)
    assert np.isfinite(estimate.std)
    assert not compilations


@pytest.mark.parametrize(("method", "kernel", "name"), [(hj.sbq, KERNEL, "scored"), (hj.herd, None, "plain")])
def test_selection_shares_programs_between_nearby_lengths_and_starts(method, kernel, name, compilations, cpu):
    for count, given in ((59, 2), (60, 3)):
        compilations.clear()
        start = hj.Rule(ROWS[:given].astype(np.float32), indices=np.arange(given))
        rule = method(kernel, TABLES[name](count), 8, start=start)
    assert not compilations
    np.testing.assert_array_equal(rule.indices[:3], [0, 1, 2])


@pytest.mark.parametrize(("method", "block"), [(hj.herd, None), (hj.sbq, None), (hj.sbq, 4)])
def test_padding_changes_no_choice(method, block, wide):
    def choose(rows):  # the pool's size lies between the length and the padded length
        return method(KERNEL, hj.Empirical(rows), 12, start=ROWS[:5] / 2, search=hj.Pool(62), block=block)

    padded, plain = choose(ROWS), jax.jit(choose)(ROWS)
    np.testing.assert_array_equal(padded.points, plain.points)
    np.testing.assert_allclose(padded.weights, plain.weights, atol=1e-8)


@pytest.mark.parametrize("block", [1, 8])
def test_padding_is_not_chosen_when_the_rows_run_out(block):
    assert np.max(hj.sbq(KERNEL, hj.Empirical(ROWS[:5]), 20, block=block).indices) == 4


def test_the_least_recently_used_program_is_freed_and_the_users_are_kept(three_programs, compilations):
    own = jax.jit(lambda x: x + 1)
    own(1.0)
    before = live_programs()
    for size in range(2, 10):
        three_programs(np.ones(1)), three_programs(np.ones(size))
    assert live_programs() <= before + 3
    own(1.0)
    assert len(compilations) == 1 + 9


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_fewer_programs_are_kept_when_memory_maps_are_short(three_programs, monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "FEWEST_PROGRAMS", 2)
    monkeypatch.setattr(programs, "_MAP_LIMIT", tmp_path / "limit")
    before = live_programs()
    for limit, sizes, kept in ((10**7, [1, 2, 3], 3), (100, [4], 2)):
        (tmp_path / "limit").write_text(f"{limit}\n")
        for size in sizes:
            three_programs(np.ones(size))
        assert live_programs() - before == kept


def test_threads_may_drop_each_others_programs(three_programs):
    sizes, before = [1, 2, 3, 4, 5] * 4, live_programs()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda size: int(three_programs(np.ones(size))), sizes)) == sizes
    assert live_programs() - before == 3


def test_a_design_leaves_the_warning_filters_of_other_threads_alone(monkeypatch):
    before, seen, finish = list(warnings.filters), [], hj.selection.methods.search_and_finish

    def watched(*arguments):
        seen.append(warnings.filters == before)
        return finish(*arguments)

    monkeypatch.setattr(hj.selection.methods, "search_and_finish", watched)
    hj.Integrator(hj.Empirical(ROWS)).ask(7)
    assert seen == [True]
