import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import herdjax as hj
from herdjax import plot

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _off_screen():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "measure", [hj.Gaussian([0, 0], 1), hj.Empirical(rng.normal(size=(9, 2)))], ids=["contours", "rows"]
)
def test_points_are_sized_by_weight(measure):
    rule = hj.Rule([[0, 1], [2, 3], [4, 5]], [0.3, 0.9, -0.2])
    target, positive, negative = plot.points(rule, measure, dims=(1, 0)).collections
    np.testing.assert_array_equal(positive.get_offsets(), [[1, 0], [3, 2]])
    np.testing.assert_allclose(positive.get_sizes() / negative.get_sizes(), [1.5, 4.5])
    assert target.get_paths()


def test_one_dimension_shows_stems():
    (stems,) = plot.points(hj.Rule([0.0, 1.0], [0.25, 0.75]), hj.Empirical([0, 1, 1])).containers
    np.testing.assert_array_equal(stems.markerline.get_ydata(), [0.25, 0.75])


def test_convergence_shows_each_history_under_its_name():
    ax = plot.convergence({r"_cost $\x$": hj.Rule([0, 1], mmd_history=np.array([0.5, 0.1]))})
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[1, 0.5], [2, 0.1]])
    assert ax.get_legend().get_texts()[0].get_text() == r"_cost \$\x\$"
    with pytest.raises(ValueError, match="no mmd_history"):
        plot.convergence(hj.Rule([0, 1]))


def test_marginals_of_a_table_keep_its_names_as_text():
    table = pd.DataFrame(
        {
            r"$\bad$": [1.0, 2, 2, 2],
            "kind": [r"$\a$", "b", "b", "b"],
            "day": pd.to_datetime(["2020-01-01"] + ["2021-01-01"] * 3),
        }
    )
    figure = plot.marginals(hj.compress(table, 2), table)
    figure.canvas.draw()  # which would raise on any name read as mathematics
    numbers, labels, _ = figure.axes
    np.testing.assert_allclose(numbers.lines[1].get_xydata(), [[1, 0.25], [2, 1]])
    assert [bar.get_height() for bar in labels.patches] == pytest.approx([0.75, 0.25, 0.75, 0.25])
    with pytest.raises(ValueError, match="no column 'size'"):
        plot.marginals(hj.compress(table, 2), table, columns=["size"])


def test_estimates_end_at_the_current_one():
    integrator = hj.Integrator(hj.Uniform(0, 1))
    points = np.linspace(0, 1, 8)[:, None]
    integrator.tell(points, np.exp(points[:, 0]))
    line = plot.estimates(integrator, truth=np.e - 1).lines[0]
    np.testing.assert_allclose(line.get_xydata()[-1], [8, integrator.estimate().mean])


def test_a_study_is_drawn_in_the_users_names_and_units():
    integrator = hj.Integrator({r"$\a$": stats.uniform(10, 1), "b": stats.uniform(0, 2), "c": stats.uniform()})
    points = integrator.ask(32)
    integrator.tell(points, {r"$\y$": np.column_stack([points[r"$\a$"], points[r"$\a$"] + points["b"]])})
    surrogate = integrator.surrogate()

    ax = plot.distribution(surrogate, lambda value: value[r"$\y$"][0])
    quantiles, levels = ax.lines[0].get_data()
    np.testing.assert_allclose(quantiles, 10 + levels, atol=1e-3)
    assert ax.get_xlabel() == r"\$\y\$[0]"

    ax = plot.indices(surrogate, lambda value: value[r"$\y$"][1])
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b", r"\$\a\$", "c"]
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([0.8, 0.2, 0] * 2, abs=1e-3)

    runs, predictions = plot.leave_one_out(surrogate, lambda value: value[r"$\y$"][1]).lines[0].get_data()
    np.testing.assert_allclose(np.array([runs, predictions], float), [points[r"$\a$"] + points["b"]] * 2, atol=1e-3)
    with pytest.raises(ValueError, match="must pick one number"):
        plot.distribution(surrogate)


def test_an_infinite_interval_is_drawn_to_the_edge():
    integrator = hj.Integrator([stats.uniform()] * 3)
    points = integrator.ask(32)
    integrator.tell(points, {"zero": np.zeros(32), "rough": (997 * points[:, 0]) % 1})
    band = plot.distribution(integrator.surrogate(), lambda value: value["rough"]).collections[0]
    assert band.get_paths()[0].vertices[:, 1].max() > 0.998
    ax = plot.estimates(integrator, lambda value: value["zero"])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == set(ax.get_ylim())


def test_the_distribution_of_an_event_has_steps_of_unsure_height():
    integrator = hj.Integrator([stats.uniform()] * 3)
    points = integrator.ask(64)
    integrator.tell(points, points[:, 0] + points[:, 1] > 1)
    ax = plot.distribution(integrator.surrogate())
    np.testing.assert_allclose(ax.lines[0].get_data(), [[0, 0, 1], [0, 0.5, 1]], atol=0.1)
    corners = ax.collections[0].get_paths()[0].vertices
    low, high = corners[corners[:, 0] == 0, 1].min(), corners[corners[:, 0] == 0, 1].max()
    assert 0.2 < low < 0.5 < high < 0.8
