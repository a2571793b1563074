"""Which entry a told point belongs to, and which points count as new."""

import numpy as np
import pytest
from scipy import stats

import herdjax as hj

SQUARE = hj.Uniform([0, 0], 1)


def to_digits(digits):
    return np.vectorize(lambda x: float(f"{x:.{digits}g}"))


def rough(x):
    """Too irregular for a model to place points, so that the design stays on its sequence."""
    return np.sin(1e3 * x[..., 0] * x[..., 1])


@pytest.mark.parametrize(("rows", "through"), [(slice(None), np.array), (slice(1, None, 3), to_digits(4))])
def test_results_of_an_earlier_study_are_not_evaluated_again(tmp_path, rows, through):
    old = hj.Integrator(SQUARE).ask(32)[rows]
    integrator = hj.Integrator(SQUARE)
    integrator.tell(through(old), rough(old))
    integrator.save(tmp_path / "run")
    integrator.run(rough, 64)
    new = integrator.points[len(old) :]
    assert np.abs(new[:, None] - old).max(2).min() > 1e-3
    assert len(np.unique(new, axis=0)) == 64 - len(old)
    assert hj.Integrator.load(tmp_path / "run").run(rough, 64).mean == integrator.estimate().mean


@pytest.mark.parametrize("measure", [stats.randint(0, 5), hj.Empirical(np.arange(5.0))])
def test_points_repeat_only_once_the_support_has_run_out(measure):
    points = hj.Integrator(measure).ask(12)[:, 0]
    assert (sorted(points[:5]), len(points)) == ([0, 1, 2, 3, 4], 12)


@pytest.mark.parametrize("through", [np.array, to_digits(4)])
def test_failing_a_point_twice_spares_its_neighbours(through):
    integrator = hj.Integrator(stats.norm(1000, 10))
    points = integrator.ask(256)[:20]
    points = through(points[np.unique(through(points), return_index=True)[1]])
    for _ in range(2):
        integrator.fail(points)
    assert len(integrator.failed) == len(points)


def test_a_point_of_the_users_own_settles_no_neighbour():
    integrator = hj.Integrator(stats.lognorm(2))
    integrator.ask(32)
    own = [0.01, *stats.lognorm(2).rvs(100, random_state=0)]
    integrator.tell(own, own)
    assert (integrator.n, len(integrator.pending)) == (101, 32)


@pytest.mark.parametrize(
    "through", [np.float32, to_digits(4), to_digits(6), lambda x: np.float32(to_digits(4)(x)), lambda x: x / 0.3 * 0.3]
)
def test_rounded_points_settle_their_own_entries(through):
    integrator = hj.Integrator([stats.lognorm(2), stats.uniform(990, 120), stats.norm(0, 1e-9), stats.poisson(3)])
    points = integrator.ask(256)
    integrator.tell(np.column_stack([through(points[:128, :3]), points[:128, 3]]), points[:128, 0])
    np.testing.assert_array_equal(integrator.pending, points[128:])


def test_a_level_must_match_exactly():
    integrator = hj.Integrator(stats.randint(100_000, 200_000))
    levels = integrator.ask(8)
    others = np.setdiff1d(levels.round(-2), levels)
    integrator.tell(others, others)
    assert len(integrator.pending) == 8
