import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import herdjax as hj
from herdjax.integration.design import stage_end

SQUARE = hj.Uniform([0, 0], 1)
NAMED = {"b": stats.uniform(1000, 100), "a": stats.uniform()}
MEAN = (np.e - 1) * np.sin(2) / 2


def f(x):
    return np.exp(x[..., 0]) * np.cos(2 * x[..., 1])


def named(x):
    return np.exp(x["b"] / 100 - 10) * np.cos(2 * x["a"])


def is_right(estimate, within):
    return abs(estimate.mean - MEAN) < 3 * estimate.std < within


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False))
def test_batches_and_order_within_a_stage_change_nothing(random):
    integrator = hj.Integrator(SQUARE, budget=32)
    for size in (8, 8, 16):
        first = random.randint(1, size - 1)
        points = list(np.vstack([integrator.ask(first), integrator.ask(size - first)]))
        random.shuffle(points)
        integrator.tell(points[0], f(points[0]))
        integrator.tell(points[1:], [f(point) for point in points[1:]])
    assert integrator.estimate().mean == hj.integrate(f, SQUARE, 32).mean
    assert len(integrator.pending) == 0


def test_asking_ahead_of_the_results():
    integrator = hj.Integrator(SQUARE)
    queue = list(integrator.ask(11))
    for _ in range(20):
        point = queue.pop(-2)
        integrator.tell(point, f(point))
        queue.extend(integrator.ask())
    np.testing.assert_array_equal(integrator.pending, queue)
    integrator.tell(queue, f(np.array(queue)))
    assert len(np.unique(integrator.points, axis=0)) == integrator.n == 31
    np.testing.assert_allclose(integrator.values, f(integrator.points))
    assert is_right(integrator.estimate(), 1e-3)


def test_new_points_compile_nothing(compilations):
    def one_at_a_time(key):
        integrator = hj.Integrator(SQUARE, key)
        for _ in range(30):
            point = integrator.ask()
            integrator.tell(point, f(point))
            if key is not None or integrator.n in (4, 30):
                integrator.estimate()

    one_at_a_time(None)
    hj.integrate(lambda x: abs(x[0] - 0.4) + x[1], SQUARE, 16)  # any study may come to prefer the kernel for kinks
    key = jax.random.key(1)
    hj.Integrator(SQUARE, key)
    compilations.clear()
    one_at_a_time(key)
    assert compilations == []


def test_own_points_count_and_the_design_makes_up_for_them():
    own = np.random.default_rng(0).uniform(0, [0.5, 1], size=(16, 2))
    integrator = hj.Integrator(SQUARE)
    integrator.tell(own, f(own))
    before = integrator.estimate()
    assert before.std < 0.5
    assert is_right(integrator.run(f, 24), before.std)
    assert integrator.n == 24
    np.testing.assert_array_equal(integrator.points[:16], own)


def test_failed_runs_do_not_count_and_may_still_report():
    integrator = hj.Integrator(SQUARE)
    points = integrator.ask(8)
    integrator.fail(points[:3])
    assert is_right(integrator.run(f, 24), 1e-2)
    np.testing.assert_array_equal(integrator.failed, points[:3])
    assert not {*map(tuple, integrator.points)} & {*map(tuple, points[:3])}
    integrator.tell(points[0], f(points[0]))
    assert (integrator.n, len(integrator.failed)) == (25, 2)
    with pytest.raises(ValueError, match="not pending"):
        integrator.fail(points[5])


@pytest.mark.parametrize(
    "container",
    [dict, pd.DataFrame, pl.DataFrame, lambda x: pd.DataFrame(x).assign(note="x").to_dict("records")],
)
def test_named_points_come_back_in_any_table_even_rounded(container):
    integrator = hj.Integrator(NAMED)
    asked = integrator.ask(16)
    rounded = {name: np.array([float(f"{x:.6g}") for x in asked[name][::-1]]) for name in ("a", "b")}
    integrator.tell(container(rounded), pd.Series(named(rounded)))
    assert (integrator.n, len(integrator.pending["a"])) == (16, 0)
    assert is_right(integrator.estimate(), 1e-2)


@pytest.mark.parametrize(
    "container",
    [dict, pd.DataFrame, lambda x: pd.DataFrame(x).to_dict("records"), lambda x: {k: list(v) for k, v in x.items()}],
)
def test_values_come_by_point_or_by_output(container):
    integrator = hj.Integrator(SQUARE)
    points = integrator.ask(2)
    integrator.tell(points, container({"y": points[:, 1], "x": points[:, 0]}))
    integrator.tell(point := integrator.ask()[0], {"x": point[0], "y": point[1]})
    np.testing.assert_array_equal(np.stack([integrator.values["x"], integrator.values["y"]], 1), integrator.points)


def test_one_input_takes_flat_points_and_scalars():
    integrator = hj.Integrator(stats.beta(2, 2))
    integrator.tell([0.1, 0.0], [1, 2])
    integrator.tell(0.3, 3)
    np.testing.assert_array_equal(integrator.points, [[0.1], [0.0], [0.3]])
    assert integrator.estimate().mean == 2


def test_a_repeat_is_ignored_unless_the_values_are_noisy():
    for noise, count in ((0.0, 1), ("fit", 2)):
        integrator = hj.Integrator(SQUARE, noise=noise)
        integrator.tell([[0.5, 0.5]] * 2, [1.0, 1.0])
        assert integrator.n == count


@pytest.mark.parametrize(
    ("points", "values", "message"),
    [
        ([[0.1, 0.2], [0.3, 0.4]], [1.0, np.nan], r"Row 1, at \[0.3, 0.4\].*NaN"),
        ([[0.1, 0.2], [0.3, 0.4]], [[1, 2], [1, np.inf]], r"Row 1.*\(row 1\)"),
        ([[0.1, 0.2], [0.3, np.nan]], [1, 2], "row 1, column 1"),
        ([[0.1, 0.2], [0.3, 1.4]], [1, 2], "outside the measure's support"),
        ([[0.1, 0.2], [0.3, 0.4]], [1, 2, 3], "each of the 2 points"),
        ([[0.1, 0.2], [0.3, 0.4]], [1, [2, 3]], "shapes"),
        ([[0.1, 0.2], [0.1, 0.2]], [1, 2], "noise='fit'"),
        ([[0.1, 0.2, 0.3]], [1], r"shape \(n, 2\)"),
    ],
)
def test_a_bad_batch_is_refused_whole(points, values, message):
    integrator = hj.Integrator(SQUARE)
    with pytest.raises(ValueError, match=message):
        integrator.tell(points, values)
    with pytest.raises(ValueError, match="no results"):
        integrator.estimate()


def test_a_tolerance_stops_the_run():
    integrator = hj.Integrator(SQUARE)
    assert is_right(integrator.run(f, 64, rtol=1e-3), 1e-3 * MEAN * 3 / 1.96)
    assert 16 <= integrator.n < 64
    assert not integrator.converged(atol=1e-15)


def test_values_that_have_not_varied_yet_do_not_stop_it_early():
    integrator = hj.Integrator(SQUARE)
    estimate = integrator.run(lambda x: float(len(integrator.points) == 50), 256, atol=1.0)
    assert estimate.mean > 0
    assert integrator.n < 256


def test_history_holds_the_estimates_as_they_were():
    integrator = hj.Integrator(SQUARE)
    integrator.run(f, 32)
    history = {step.n: step for step in integrator.history}
    assert list(history) == [4, 6, 8, 11, 16, 23, 32]
    for n in (16, 32):
        estimate = hj.integrate(f, SQUARE, n)
        assert history[n] == (n, estimate.mean, estimate.interval())


@settings(max_examples=200, derandomize=True)
@given(st.integers(1, 5000), st.integers(1, 60))
def test_stages_are_few_and_end_at_the_budget(budget, dim):
    ends = [0]
    while ends[-1] < budget:
        ends.append(stage_end(ends[-1], dim, budget))
        assert len(ends) <= budget.bit_length() + 1
    assert ends[-1] == budget
    assert len(ends) > 2 or budget < 16
