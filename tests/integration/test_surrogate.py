"""A whole study from the same runs, against formulas and brute force. Three inputs throughout, to share programs."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import herdjax as hj

INPUTS = {"load": stats.lognorm(0.3, scale=2), "fixed": 5.0, "angle": stats.uniform(0, 2), "gap": stats.norm(1, 0.2)}
CUBE = [stats.uniform()] * 3


def beam(x):
    return {
        "stress": x["load"] * np.exp(x["gap"]),
        "sway": np.stack([np.sin(2 * x["angle"]) + x["gap"] - 1, 0 * x["gap"] + 3], -1),
    }


def told(f, inputs, n, **options):
    """The surrogate of n Sobol' points, for a function of columns."""
    integrator = hj.Integrator(inputs, **options)
    points = integrator.ask(n)
    integrator.tell(points, f(points if isinstance(points, dict) else points.T))
    return integrator.surrogate()


def assert_holds(estimate, truth, widest):
    assert np.all(np.abs(estimate.mean - truth) <= 3 * estimate.std), (estimate, truth)
    assert np.all(estimate.std <= widest), estimate


def part(estimate, pick):
    return hj.Estimate(pick(estimate.mean), pick(estimate.std))


@pytest.fixture(scope="module")
def study():
    return told(beam, INPUTS, 64)


def test_a_product_of_log_normals_has_its_exact_distribution(study):
    exact, stress = stats.lognorm(np.hypot(0.3, 0.2), scale=2 * np.e), lambda value: value["stress"]
    assert_holds(part(study.variance(), stress), exact.var(), 0.01)
    assert_holds(part(study.quantile([0.05, 0.5, 0.95]), stress), exact.ppf([0.05, 0.5, 0.95]), 0.01)
    assert_holds(study.probability(lambda value: value["stress"] > 12), exact.sf(12), 1e-3)
    assert_holds(study.expect(lambda value: jnp.log(value["stress"])), 1 + np.log(2), 1e-3)
    assert study.loo_error["stress"] < 1e-4


def test_indices_go_by_name_and_a_constant_has_none(study):
    first, total = study.sobol()
    assert list(first.mean) == study.groups == list(INPUTS)
    whole = np.expm1(0.3**2 + 0.2**2)
    assert_holds(part(first, lambda tree: tree["load"]["stress"]), np.expm1(0.3**2) / whole, 1e-3)
    assert_holds(part(total, lambda tree: tree["load"]["stress"]), 1 - np.expm1(0.2**2) / whole, 1e-3)
    sine = 0.5 - np.sin(8) / 16 - ((1 - np.cos(4)) / 4) ** 2
    assert_holds(part(total, lambda tree: tree["angle"]["sway"][0]), sine / (sine + 0.04), 1e-3)
    assert total.mean["fixed"]["stress"] == total.std["fixed"]["stress"] == 0


def test_what_was_never_seen_is_not_certain(study):
    chance = study.probability(lambda value: {"far": value["stress"] > 1e3, "steady": value["sway"][1] != 3})
    assert chance.mean == {"far": 0, "steady": 0}
    assert 0 < min(chance.std.values()) <= max(chance.std.values()) < 0.02
    for answer, value in [
        (study.variance(), 0),
        (study.quantile(0.9), 3),
        (study.predict({"load": 2, "angle": 1, "gap": 1}), 3),
    ]:
        assert answer.mean["sway"][1] == value
        assert 0 < answer.std["sway"][1] < 0.5


def test_predictions_are_in_the_users_units_under_every_transformation(study):
    points = {"load": np.array([1.0, 2.5, 4.0]), "angle": np.array([0.1, 1.0, 1.9]), "gap": np.array([1.3, 0.9, 0.7])}
    eager, truth = study.predict(points), beam(points)
    assert eager.mean["sway"].dtype == np.float64
    assert_holds(part(eager, lambda value: value["sway"][:, 0]), truth["sway"][:, 0], 1e-3)
    np.testing.assert_allclose(eager.mean["stress"], truth["stress"], rtol=1e-6)

    def both(point):
        value = study.predict(point).mean
        return value["stress"] + value["sway"][0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(both)))(points)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, eager.mean["stress"] + eager.mean["sway"][:, 0], rtol=1e-6)
    np.testing.assert_allclose(slopes["load"], np.exp(points["gap"]), rtol=1e-3)
    np.testing.assert_allclose(slopes["angle"], 2 * np.cos(2 * points["angle"]), atol=1e-2)


def test_ishigamis_indices_are_the_exact_ones():
    def ishigami(x):
        return np.sin(x[0]) * (1 + 0.1 * x[2] ** 4) + 7 * np.sin(x[1]) ** 2

    alone, sine, joint = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.01 * np.pi**8 * (1 / 18 - 1 / 50)
    first, total = told(ishigami, [stats.uniform(-np.pi, 2 * np.pi)] * 3, 128).sobol()
    assert_holds(first, np.array([alone, sine, 0]) / (alone + sine + joint), 0.01)
    assert_holds(total, np.array([alone + joint, sine, joint]) / (alone + sine + joint), 0.015)


def test_the_g_functions_indices_are_the_exact_ones():
    a = np.array([0, 1, 9])
    first, total = told(lambda x: ((np.abs(4 * x.T - 2) + a) / (1 + a)).prod(1), CUBE, 128).sobol()
    parts = 1 / (3 * (1 + a) ** 2)
    whole = np.prod(1 + parts) - 1
    assert_holds(first, parts / whole, 0.03)
    assert_holds(total, parts * np.prod(1 + parts) / (1 + parts) / whole, 0.03)


def test_where_nothing_can_be_predicted_the_answers_are_the_plain_samples():
    surrogate = told(lambda x: stats.expon.ppf((997 * x[0] + 1531 * x[1] + 733 * x[2]) % 1) - 0.5, CUBE, 64)
    values = surrogate.values
    assert surrogate.loo_error > 0.9
    assert surrogate.variance().mean == pytest.approx(values.var(ddof=1), rel=0.1)
    assert_holds(surrogate.quantile(0.05), -np.log(0.95) - 0.5, 0.1)  # a Gaussian's would be near -1.1
    assert_holds(surrogate.probability(lambda y: y > 1), np.exp(-1.5), 0.08)
    np.testing.assert_allclose(surrogate.sobol().total.std, 0.4, atol=0.1)


def test_repeated_values_keep_their_mass():
    surrogate = told(lambda x: {"failed": x[0] + x[1] > 1.4, "excess": np.maximum(x[0] + x[1] - 1, 0)}, CUBE, 64)
    assert_holds(surrogate.probability(lambda value: value["failed"]), 0.18, 0.06)
    assert_holds(surrogate.probability(lambda value: value["excess"] == 0), 0.5, 0.08)
    quantiles = surrogate.quantile([0.2, 0.98]).mean
    assert quantiles["failed"].tolist() == [0, 1]
    assert quantiles["excess"][0] == 0


def test_a_rounded_output_stays_on_its_steps():
    surrogate = told(lambda x: np.round(x[0] + x[1], 1), CUBE, 64)
    assert_holds(surrogate.probability(lambda y: y > 1.7), 0.25**2 / 2, 0.01)
    rare = surrogate.probability(lambda y: y == 1.9)
    assert_holds(rare, (0.15**2 - 0.05**2) / 2, 0.008)  # that of 64 random values is 0.012
    assert 0.005 < rare.mean < 0.02
    assert set(surrogate.quantile(np.linspace(0.005, 0.995, 9)).mean) <= set(np.arange(21) / 10)


def test_a_quantile_on_the_edge_of_a_step_is_unsure():
    surrogate = told(lambda x: x[0] + x[1] > 1.4, CUBE, 64)
    share = surrogate.probability(lambda y: y == 0)
    assert_holds(share, 0.82, 0.05)
    near, far = (surrogate.quantile(share.mean + np.array([-away, away]) * share.std) for away in (1, 4))
    assert near.mean.tolist() == far.mean.tolist() == [0, 1]
    assert ((near.std >= 1 / 1.96) & (near.std < 0.7)).all()  # the interval reaches the other value, and little more
    assert (far.std < 1e-3).all()


def test_a_jump_that_a_smooth_model_blurs_widens_what_lies_near_it():
    inputs = [stats.norm(), stats.lognorm(0.5), stats.uniform()]

    def f(x):
        return x[0] + x[1] + 1.5 * (x[0] + x[1] * x[2] > 2.5)

    cube = stats.qmc.Sobol(3, rng=0).random(2**16)
    truth = np.quantile(f([each.ppf(column) for each, column in zip(inputs, cube.T, strict=True)]), 0.95)
    surrogate = hj.integrate(f, inputs, 64, key=jax.random.key(8)).integrator.surrogate()
    assert_holds(surrogate.quantile(0.95), truth, 0.3)
    assert_holds(surrogate.probability(lambda y: y > truth), 0.05, 0.016)
    assert surrogate.quantile(0.5).std < 0.05


def test_a_prediction_outside_the_support_is_unsure(study):
    found = study.predict({"load": np.array([-1.0, 0, 2]), "angle": np.ones(3), "gap": np.ones(3)})
    assert_holds(part(found, lambda value: value["stress"]), np.e * np.array([-1, 0, 2]), [200, 50, 1e-3])


def test_noise_is_left_out_of_the_answers():
    noise = np.random.default_rng(0).normal(0, 0.2, 64)
    surrogate = told(lambda x: x[0] + x[1] + noise, CUBE, 64, noise=0.04)
    assert_holds(surrogate.variance(), 1 / 6, 0.08)
    assert surrogate.values.var() - surrogate.variance().mean == pytest.approx(0.04, abs=0.015)


def test_a_random_count_has_a_mean_between_its_values():
    counts = np.random.default_rng(0).poisson
    surrogate = told(lambda x: counts(2 + x[0]), CUBE, 64, noise=2.5)
    median = surrogate.quantile(0.5)
    assert_holds(median, 2.5, 0.7)
    assert 2 < median.mean < 3


def test_a_region_where_runs_fail_widens_a_probability():
    integrator = hj.Integrator(CUBE)
    points = integrator.ask(64)
    fails = points[:, 0] > 0.8
    integrator.fail(points[fails])
    integrator.tell(points[~fails], np.sin(points[~fails].sum(1)) - 0.5)
    assert_holds(integrator.surrogate().probability(lambda y: y > 10), 0.2, 0.15)
    inside, outside = integrator.surrogate().predict([[0.97, 0.5, 0.5], [0.4, 0.5, 0.5]]).std
    assert 1 > inside > 0.02 > 100 * outside


def test_a_covered_support_is_exact_and_too_few_runs_say_nothing():
    coins = told(lambda x: x[0] + 2 * x[1] * x[2], [stats.bernoulli(0.25)] * 3, 8)
    assert coins.variance().mean == pytest.approx(3 / 16 + 4 * 15 / 256)
    assert (coins.quantile(0.95).mean, coins.quantile(0.95).std) == (2, 0)
    assert coins.probability(lambda y: y == 3).mean == pytest.approx(1 / 64)
    assert_holds(part(coins.sobol().first, lambda rows: rows[0]), 4 / 9, 1e-3)
    few = told(lambda x: x.sum(0), CUBE, 3)
    assert few.variance().mean > few.values.var() / 2
    answers = few.variance(), few.quantile(0.5), few.expect(jnp.sin), few.sobol().first, few.predict([0.5] * 3)
    assert all(np.isfinite(each.mean).all() and np.isinf(each.std).all() for each in answers)


def test_dependent_inputs_have_one_index_and_complex_outputs_one_variance():
    pair = hj.Copula({"a": stats.norm(1, 2), "b": stats.lognorm(0.5)}, [[1, 0.5], [0.5, 1]])

    def f(x):
        return x["pair"]["a"] + 2 * np.log(x["pair"]["b"]) + 1j * x["turn"]

    surrogate = told(f, {"pair": pair, "turn": stats.uniform(0, 6)}, 32)
    assert_holds(surrogate.variance(), 7 + 3, 1e-2)
    assert_holds(part(surrogate.sobol().first, lambda tree: tree["pair"]), 0.7, 1e-2)
    point = {"pair": {"a": 0.3, "b": 2.0}, "turn": 1.5}
    assert jax.jit(surrogate.predict)(point).mean == pytest.approx(f(point), abs=1e-4)
    with pytest.raises(TypeError, match="no quantiles"):
        surrogate.quantile(0.5)
    median = told(lambda x: {"real": x[0], "wave": x[1] + 1j * x[2]}, CUBE, 64).quantile(0.5).mean
    assert median == pytest.approx({"real": 0.5, "wave": np.nan}, abs=1e-3, nan_ok=True)
    with pytest.raises(ValueError, match="need independent inputs"):
        told(lambda x: x[0], hj.Gaussian([0, 0, 0], 0.5 + 0.5 * np.eye(3)), 3).sobol()


def test_an_estimate_keeps_its_runs_and_a_surrogate_is_a_snapshot():
    estimate = hj.integrate(lambda x: np.sin(3 * x.sum()), CUBE, 8)
    surrogate = estimate.integrator.surrogate()
    twin = pickle.loads(pickle.dumps(surrogate))
    expected = twin.predict([0.2] * 3).mean
    assert pickle.loads(pickle.dumps(estimate)).integrator.n == copy.deepcopy(estimate).integrator.n == 8
    estimate.integrator.tell([0.2] * 3, 100.0)
    assert surrogate.predict([0.2] * 3).mean == expected != 100
    plain = hj.Estimate(1.0, 2.0)
    assert plain.integrator is None
    assert jax.tree.structure(estimate) == jax.tree.structure(hj.Estimate.from_errors(1.0, estimate.errors))
    assert jax.jit(lambda each: each)(estimate).mean == pytest.approx(estimate.mean)
    assert "Integrator" not in repr(estimate)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.quantile(95), "between 0 and 1"),
        (lambda s: s.probability(0.05), "must be a function"),
        (lambda s: s.probability(lambda value: value["stress"]), "must return booleans"),
        (lambda s: s.expect(lambda value: max(value["stress"], 1)), "must be a JAX function"),
        (lambda s: s.expect(lambda value: jnp.log(-value["stress"])), "NaN or infinite"),
        (lambda s: s.predict({"load": 1.0}), "must be a dict"),
        (lambda s: jax.jit(s.predict)({"load": 1.0}), "must be a dict"),
        (lambda _: hj.Integrator(CUBE).surrogate(), "no results yet"),
    ],
)
def test_bad_requests_are_refused_by_name(study, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(study)
