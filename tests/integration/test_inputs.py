"""Inputs and values as people have them. Most cases have two uniform coordinates, and so share compiled programs."""

import itertools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import herdjax as hj
from herdjax.integration.spaces import space_for
from herdjax.measures import as_measure

UNIT = stats.uniform()
MEAN = (np.e - 1) * np.sin(2) / 2
DATA = np.random.default_rng(0).normal(size=(2, 200)) * [[1], [0.2]] + np.linspace(0, 3, 200)
KDE = stats.gaussian_kde(DATA, weights=np.linspace(1, 2, 200))
SOIL = hj.Copula({"c": stats.lognorm(0.3), "depth": 2, "phi": stats.uniform(20, 15)}, {("phi", "c"): -0.5})
EVERY_KIND = {
    "k": stats.randint(1, 4),
    "g": 9.81,
    "wind": stats.multivariate_normal([0, 1, 2], [[1, 0, 0.5], [0, 0, 0], [0.5, 0, 1]], allow_singular=True),
    "soil": SOIL,
    "flaw": KDE,
    "box": hj.Uniform([0, 0], 1),
    "axis": hj.Dirac(np.array([0.0, 1.0])),
    "on": True,
}


def smooth(x):
    return np.exp(x[..., 0]) * np.cos(2 * x[..., 1])


def drawn(measure, count=4096):
    with jax.enable_x64(True):
        space = space_for(as_measure(measure))
        return space.layout.filled(space.to_user(space.draws(count, 0)))


def test_f_gets_each_input_in_its_own_type_and_shape():
    with pytest.raises(hj.EvaluationError, match="'k': [123], 'g': 9.81") as caught:
        hj.integrate(lambda x: 1 / 0, EVERY_KIND | {"half": stats.poisson(2, loc=0.5), "flaw": UNIT}, 1)
    x = caught.value.point
    assert [type(each) for each in (x["k"], x["soil"]["depth"], x["on"], x["half"])] == [int, int, bool, np.float64]
    assert (x["g"], x["wind"][1], x["soil"]["depth"], x["axis"].tolist(), x["half"] % 1) == (9.81, 1, 2, [0, 1], 0.5)
    assert (x["wind"].shape, x["box"].shape, list(x["soil"])) == ((3,), (2,), ["c", "depth", "phi"])


def test_groups_are_the_independent_parts_in_the_users_order():
    with jax.enable_x64(True):
        space = space_for(as_measure(EVERY_KIND))
    assert [(group.name, group.coordinates) for group in space.groups] == [
        *[("k", (0,)), ("g", ()), (("wind[0]", "wind[2]"), (1, 2)), ("wind[1]", ())],
        *[(("soil.c", "soil.phi"), (3, 4)), ("soil.depth", ()), ("flaw", (5, 6)), ("box[0]", (7,)), ("box[1]", (8,))],
        *[("axis[0]", ()), ("axis[1]", ()), ("on", ())],
    ]
    assert [group.name for group in space_for(as_measure([UNIT, 3, hj.Gaussian(0, [[2, 1], [1, 2]])])).groups] == [
        0,
        1,
        (2, 3),
    ]


@pytest.mark.parametrize(
    "constant",
    [3, np.array(3.0), stats.norm(3, 0), stats.uniform(3, scale=0), stats.lognorm(0, 1, 2), stats.randint(3, 4)],
)
def test_a_constant_is_held_fixed_and_changes_nothing(constant):
    estimate = hj.integrate(lambda x: smooth(x[::2]) * (x[1] == 3), [UNIT, constant, UNIT], 16)
    assert estimate.mean == hj.integrate(smooth, [UNIT, UNIT], 16).mean


def test_a_box_of_zero_width_is_held_fixed():
    box = hj.Uniform([0, 3, 0], [1, 3, 1])
    estimate = hj.integrate(lambda x: smooth(x[::2]) * (x[1] == 3), box, 16)
    assert estimate.mean == hj.integrate(smooth, hj.Uniform([0, 0], 1), 16).mean
    flat = hj.kernel_mean(hj.RBF(), hj.Uniform([0, 0], 1), np.zeros((1, 2)))
    np.testing.assert_allclose(hj.kernel_mean(hj.RBF(), box, np.array([[0.0, 4, 0]])), flat * np.exp(-0.5), rtol=1e-6)


def test_where_nothing_varies_the_answer_is_exact():
    estimate = hj.integrate(lambda x: x["a"] * x["b"], {"a": stats.norm(2.5, 0), "b": 3}, 5)
    assert (estimate.mean, estimate.std) == (7.5, 0)


def test_a_constant_may_be_left_out_or_rounded_but_not_changed():
    integrator = hj.Integrator({"a": UNIT, "pi": np.pi})
    a = integrator.ask(4)["a"]
    integrator.tell({"a": a[:2]}, [1, 2])
    integrator.tell({"a": a[2:], "pi": 3.1416}, [3, 4])
    assert (integrator.points["pi"].tolist(), len(integrator.pending["a"])) == ([np.pi] * 4, 0)
    with pytest.raises(ValueError, match="'pi' is held fixed"):
        integrator.tell({"a": 0.5, "pi": 3}, 5, allow_outside=True)


def test_vectors_and_nested_inputs_come_back_in_any_form(tmp_path):
    inputs = {name: each for name, each in EVERY_KIND.items() if name != "flaw"}
    integrator = hj.Integrator(inputs)
    asked = integrator.ask(6)
    assert (asked["k"].dtype, asked["wind"].shape) == (np.int64, (6, 3))
    table = {name: asked[name][:2] for name in ("k", "g")} | {f"soil.{k}": v[:2] for k, v in asked["soil"].items()}
    table |= {f"{name}[{i}]": column[:2] for name in ("wind", "box") for i, column in enumerate(asked[name].T)}
    integrator.tell(pd.DataFrame(table)[:1], [0])
    integrator.tell(pd.DataFrame(table).assign(box=list(asked["box"][:2]))[1:], [1])
    integrator.tell(jax.tree.map(lambda x: x[2], asked), 2)
    integrator.tell([jax.tree.map(lambda x: x[3], asked)], [3])
    integrator.tell(jax.tree.map(lambda x: x[4:], asked), [4, 5])
    integrator.save(tmp_path / "run")
    np.testing.assert_equal(hj.Integrator.load(tmp_path / "run").points, asked)
    np.testing.assert_array_equal(np.load(tmp_path / "run")["points"][:6, 2:5], asked["wind"])
    with pytest.raises(ValueError, match=r"'wind' has shape \(3,\)"):
        integrator.tell(asked | {"wind": asked["wind"].T}, np.arange(6))


def test_every_kind_of_input_is_saved_and_told_from_another(tmp_path):
    narrow = stats.gaussian_kde(DATA, 0.1)
    hj.Integrator(inputs := EVERY_KIND | {"flaw": narrow}).save(tmp_path / "run")
    np.testing.assert_equal(hj.Integrator.load(tmp_path / "run").ask(8), hj.Integrator(inputs).ask(8))
    for change in ({"g": 9.8}, {"flaw": stats.gaussian_kde(DATA, 0.2)}, {"soil": hj.Copula(SOIL.marginals, -0.4)}):
        with pytest.raises(ValueError, match="another measure"):
            hj.Integrator.load(tmp_path / "run", inputs | change)


def test_a_density_estimate_beside_another_input():
    kde = stats.gaussian_kde(DATA[0], weights=KDE.weights)
    estimate = hj.integrate(lambda x: np.cos(x["flaw"][0] / 2) * (1 + x["u"]), {"flaw": kde, "u": UNIT}, 14)
    truth = 1.5 * kde.weights @ np.cos(DATA[0] / 2) * np.exp(-kde.covariance.item() / 8)
    assert abs(estimate.mean - truth) < 3 * estimate.std < 0.05


def test_a_density_estimate_keeps_its_moments():
    points, covariance = drawn(KDE), np.cov(DATA, aweights=KDE.weights, ddof=0) + KDE.covariance
    np.testing.assert_allclose(points.mean(0), DATA @ KDE.weights, atol=0.02)
    np.testing.assert_allclose(np.cov(points.T), covariance, atol=0.03)
    np.testing.assert_allclose(space_for(as_measure(KDE)).moments()[1], covariance)


@given(st.floats(-1, 1), st.floats(-0.9, 0.9))
def test_a_copula_has_its_marginals_and_the_correlation_of_its_scores(first, second):
    marginals = [stats.gamma(2), stats.norm(5, 2), stats.uniform(3, 1), stats.gumbel_r()]
    copula = hj.Copula(marginals, {(0, 2): first, (3, 1): second})
    scores = special.ndtri([each.cdf(column) for each, column in zip(marginals, drawn(copula).T, strict=True)])
    np.testing.assert_allclose(scores.mean(1), 0, atol=0.01)
    np.testing.assert_allclose(np.cov(scores), copula.correlation, atol=0.01)


def test_a_copula_of_log_normals():
    copula = hj.Copula({"a": stats.lognorm(0.3), "b": stats.lognorm(0.5)}, 0.6)
    estimate = hj.integrate(lambda x: np.array([x["a"] * x["b"], x["a"] + x["b"]]), copula, 24)
    truth = np.exp((0.09 + 0.25) / 2 + 0.6 * 0.15), np.exp(0.045) + np.exp(0.125)
    assert (np.abs(estimate.mean - truth) < 3 * estimate.std).all()
    assert (estimate.std < [1e-3, 1e-12]).all()


def test_a_copula_of_uniform_inputs_is_modelled_in_their_own_units():
    """E uv follows from Spearman's correlation."""
    estimate = hj.integrate(lambda x: 5 * x[0] * x[1] + np.exp(x[0]), hj.Copula([UNIT, UNIT], 0.7), 32)
    truth = 5 * (0.25 + np.arcsin(0.35) / (2 * np.pi)) + np.e - 1
    assert abs(estimate.mean - truth) < 3 * estimate.std < 1e-4


def test_correlated_levels_have_their_joint_probabilities():
    points = drawn(hj.Copula([stats.bernoulli(0.5), stats.bernoulli(0.5), stats.norm()], 0.6), 2**14)
    assert np.mean(points[:, 0] * points[:, 1]) == pytest.approx(0.25 + np.arcsin(0.6) / (2 * np.pi), abs=0.01)
    assert np.mean(points[:, 0] * points[:, 2]) == pytest.approx(0.6 / np.sqrt(2 * np.pi), abs=0.015)


def test_correlated_levels_that_are_all_tried_are_summed():
    estimate = hj.integrate(np.prod, hj.Copula([stats.bernoulli(0.5)] * 2, 0.6), 4)
    assert abs(estimate.mean - 0.25 - np.arcsin(0.6) / (2 * np.pi)) < estimate.std <= 1e-3


def test_a_table_of_correlations_is_read_by_its_labels():
    table = pd.DataFrame([[1, 0.1, 0.2], [0.1, 1, 0.3], [0.2, 0.3, 1]], list("abc"), list("abc"))
    assert hj.Copula({"c": UNIT, "a": UNIT}, table).correlation.tolist() == [[1, 0.2], [0.2, 1]]


@pytest.mark.parametrize(
    ("correlation", "message"),
    [
        (np.eye(2), r"shape \(3, 3\)"),
        (2 * np.eye(3), "ones on its diagonal"),
        (1.5, "between -1 and 1"),
        (-0.6, "eigenvalue -0.2"),
        (np.nan, "finite"),
        (np.triu(np.ones((3, 3))), "symmetric"),
        ({(0, 3): 0.5}, "a pair of two"),
        ({(0, 1): 0.5, (1, 0): 0.4}, "two values"),
    ],
)
def test_a_bad_correlation_is_refused(correlation, message):
    with pytest.raises(ValueError, match=message):
        hj.Copula([UNIT] * 3, correlation)


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        ([0.1, 0.5, 0.7], "only numbers"),
        ({"a": np.zeros(100)}, "hj.Empirical"),
        ([SOIL], "has named inputs"),
        ([UNIT, hj.Scored([0.0, 1.0], [0.0, -1.0])], "only input that varies"),
    ],
)
def test_bad_inputs_are_refused(measure, message):
    with pytest.raises(TypeError, match=message):
        hj.Integrator(measure)


def test_a_copula_takes_only_marginals_with_quantiles():
    with pytest.raises(TypeError, match=r"marginals\[1\]"):
        hj.Copula([UNIT, KDE], 0.1)


@pytest.mark.parametrize("each", [stats.zipf(2), stats.zipf(1.3), stats.skellam(900, 400), stats.geom(1e-3, loc=0.5)])
def test_unbounded_discrete_inputs_have_their_quantiles(each):
    (block,), levels = pickle.loads(pickle.dumps(space_for(as_measure(each)))).charts, np.array([0.01, 0.3, 0.7, 0.9])
    found = block.quantile(levels)
    assert ((each.cdf(found - 1) < levels) & (levels <= each.cdf(found))).all()
    np.testing.assert_array_equal(block.functions.upper_quantile(1 - levels), found)


def test_complex_values_have_a_complex_mean_and_a_real_std(tmp_path):
    calls = itertools.count()

    def f(x):
        wave = np.exp(2j * x[1] + x[0])
        return {"wave": wave, "parts": np.array([1e-9, 1e-9j]) * smooth(x), "late": 1j if next(calls) else 1, "y": x[1]}

    estimate = hj.integrate(f, [UNIT, UNIT], 32, checkpoint=tmp_path / "run")
    mean, std = estimate.mean, estimate.std
    assert abs(mean["wave"] - (np.e - 1) * (np.exp(2j) - 1) / 2j) < 3 * std["wave"] < 1e-3
    assert (np.abs(mean["parts"] - np.array([1e-9, 1e-9j]) * MEAN) < 3 * std["parts"]).all()
    assert std["parts"].max() < 1e-12
    assert not any(map(np.iscomplexobj, [mean["y"], *std.values()]))
    loaded = hj.Integrator.load(tmp_path / "run")
    assert (loaded.n, loaded.values["late"][:2].tolist(), loaded.values["y"].dtype) == (32, [1, 1j], np.float64)


@pytest.mark.parametrize("inputs", [[UNIT, UNIT], hj.Uniform([0, 0], 1)])
def test_runs_from_outside_the_support_are_evidence(inputs, tmp_path):
    old = stats.qmc.Sobol(2, rng=0).random(64) * 1.6 - 0.3
    outside, integrator = old[(np.abs(old - 0.5) > 0.5).any(1)], hj.Integrator(inputs)
    with pytest.raises(ValueError, match="allow_outside=True"):
        integrator.tell(outside, smooth(outside))
    integrator.tell([1e6, 0], 1e300, allow_outside=True)
    with pytest.raises(ValueError, match="in or near the support"):
        integrator.estimate()
    integrator.tell(outside, smooth(outside), allow_outside=True)
    integrator.save(tmp_path / "run")
    estimate = hj.Integrator.load(tmp_path / "run").run(smooth, len(outside) + 5)
    assert abs(estimate.mean - MEAN) < 3 * estimate.std < 0.1 * hj.integrate(smooth, inputs, 4).std < 0.1


def test_a_run_that_no_coordinate_can_place_is_kept_but_changes_nothing():
    integrator = hj.Integrator({"a": stats.lognorm(0.3), "k": stats.randint(0, 3)})
    points = integrator.ask(3)
    integrator.tell(points, points["a"])
    before = integrator.estimate().mean
    integrator.tell({"a": -1.0, "k": 0.5}, 100.0, allow_outside=True)
    assert (integrator.estimate().mean, integrator.points["k"][-1]) == (before, 0.5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # SciPy's quantiles overflow
def test_an_input_with_mass_past_the_largest_float():
    vague = stats.invgamma(0.001, scale=0.001)
    truth = 1 + np.mean(1 / (1 + vague.ppf((np.arange(10**4) + 0.5) / 10**4)))
    estimate = hj.integrate(lambda x: 1 / (1 + x[0]) + x[1] ** 2, [vague, stats.norm()], 48)
    assert abs(estimate.mean - truth) < 3 * estimate.std < 0.05
