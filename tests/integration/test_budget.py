"""One ensemble and one error budget behind every answer. Most studies have three inputs, to share programs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import herdjax as hj

NORMAL, UNIT = stats.norm(), stats.uniform()
CUBE, VALVE = [UNIT] * 3, [UNIT] * 3 + [stats.bernoulli(0.05)]


def told(f, inputs, points):
    """`points` are an array, or how many to ask for. f takes a column for each."""
    integrator = hj.Integrator(inputs)
    points = integrator.ask(points) if isinstance(points, int) else points
    integrator.tell(points, f(points if isinstance(points, dict) else points.T))
    return integrator


def run(f, inputs, n, key):
    return hj.integrate(lambda x: f(x.T), inputs, n, key=key, vectorized=True)


def holds(estimate, truth):
    low, high = estimate.interval(0.99)
    return bool(np.all((low <= truth) & (truth <= high)))


def step(x):
    return x[0] + x[2] + (x[0] + x[1] > 1.3)


@pytest.fixture(scope="module")
def rough():
    return told(step, CUBE, 64)


@pytest.fixture(scope="module")
def surrogate(rough):
    return rough.surrogate()


def test_every_answer_has_the_same_parts_and_prints_the_largest(rough, surrogate):
    answers = surrogate.variance(), surrogate.quantile(0.9), surrogate.probability(lambda y: y > 2)
    for each in rough.estimate(), *answers, surrogate.sobol().total, surrogate.leave_one_out():
        assert list(each.errors) == ["model", "misfit", "unseen", "sampling"]
        np.testing.assert_allclose(np.linalg.norm(list(each.errors.values()), axis=0), each.std, rtol=1e-12)
    for each in rough.estimate(), *answers:
        assert repr(each).endswith(f"mostly {max(each.errors, key=each.errors.get)})")


def test_an_affine_function_has_the_mean_and_the_error_of_the_estimate(rough, surrogate):
    estimate, same, scaled = rough.estimate(), surrogate.expect(lambda y: y), surrogate.expect(lambda y: 1 - 3 * y)
    assert (same.mean, same.std) == pytest.approx((estimate.mean, estimate.std), rel=1e-12)
    assert (scaled.mean, scaled.std) == pytest.approx((1 - 3 * estimate.mean, 3 * estimate.std), rel=1e-12)


def test_a_quantiles_interval_is_where_the_probabilitys_holds_its_level(surrogate):
    quantile = surrogate.quantile(np.array([0.2, 0.9]))
    low, high = quantile.interval()
    places = np.array([low, quantile.mean, high])
    below = surrogate.probability(lambda y: y <= places)
    found = [below.interval()[1][0], below.mean[1], below.interval()[0][2]]
    np.testing.assert_allclose(found, [[0.2, 0.9]] * 3, atol=0.01)
    np.testing.assert_allclose(1.96 * quantile.std, np.maximum(quantile.mean - low, high - quantile.mean), rtol=1e-3)


@given(st.lists(st.floats(1e-4, 1 - 1e-4), min_size=2, max_size=2).map(sorted))
def test_quantiles_rise_with_their_level_and_lie_in_their_intervals(surrogate, levels):
    quantile = surrogate.quantile(levels)
    low, high = quantile.interval()
    assert quantile.mean[0] <= quantile.mean[1]
    assert ((low <= quantile.mean) & (quantile.mean <= high)).all()


def test_a_tail_that_the_runs_cannot_see_has_an_infinite_end(surrogate):
    quantile = surrogate.quantile(0.999)
    assert 2 < quantile.interval()[0] < quantile.mean <= surrogate.values.max()
    assert quantile.interval()[1] == quantile.std == quantile.errors["unseen"] == np.inf


def total_with_a_step(x):
    return x.sum(0) + 5 * (x.sum(0) > 1.9)


def test_no_prediction_falls_between_the_two_sides_of_a_jump():
    surrogate = told(total_with_a_step, CUBE, 64).surrogate()
    points = np.random.default_rng(0).uniform(size=(500, 3))
    errors = surrogate.predict(points).mean - total_with_a_step(points.T)
    assert np.mean(np.abs(errors) < 0.2) > 0.95
    assert surrogate.probability(lambda y: (y > 2.2) & (y < 6.6)).mean == 0
    total = stats.irwinhall(3)
    quantile, truths = surrogate.quantile([0.5, 0.9]), total.ppf([0.5, 0.9]) + [0, 5]
    assert holds(quantile, truths)
    np.testing.assert_allclose(quantile.mean, truths, atol=0.05)
    assert holds(surrogate.expect(lambda y: y), 1.5 + 5 * total.sf(1.9))
    assert (np.abs(errors) < 8 * surrogate.predict(points).std).all()
    np.testing.assert_allclose(jax.jit(surrogate.predict)(points).mean, errors + total_with_a_step(points.T), atol=1e-4)


@pytest.mark.parametrize("key", [1, 2, 10])
def test_a_jump_may_lie_anywhere_between_the_runs_of_a_tail(key):
    estimate = run(lambda x: x[0] + 0.5 * x[1] + 0.3 * x[2] + 20 * (x[0] > 2), [NORMAL] * 3, 32, key)
    assert holds(estimate, 20 * NORMAL.sf(2))
    assert estimate.std < 0.5  # that of 32 random values is 0.62


@pytest.mark.slow
def test_a_rare_switch_keeps_its_known_mass_though_the_rest_is_rough():
    inputs = [*CUBE, stats.bernoulli(0.002)]
    estimate = run(lambda x: np.abs(x[0] - x[1]) + 1000 * x[3] * (1 + 0.01 * x[2]), inputs, 64, 0)
    assert holds(estimate, 1 / 3 + 2.01)
    assert estimate.std < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("key", [4, 13, 19])
def test_a_polynomial_that_fits_the_common_level_does_not_swing_at_the_rare_one(key):
    speed = stats.lognorm(0.3)
    inputs = [speed, NORMAL, stats.bernoulli(0.06)]
    estimate = run(lambda x: 0.2 * x[0] + 0.1 * x[1] ** 2 + 6 * x[2] * (x[0] > 1) * x[0], inputs, 64, key)
    assert estimate.mean == pytest.approx(0.2 * speed.mean() + 0.1 + 0.36 * speed.expect(lb=1), abs=0.1)


def test_first_order_indices_leave_out_the_interactions_of_a_warped_output():
    ratio = np.expm1(6) / 6 / (np.expm1(3) / 3) ** 2  # each factor's mean square over its squared mean
    first = told(lambda x: np.exp(3 * x.sum(0)), CUBE, 16).surrogate().sobol().first
    np.testing.assert_allclose(first.mean, (ratio - 1) / (ratio**3 - 1), atol=0.02)
    upper = stats.irwinhall(2).sf(1.9 - (grid := np.linspace(0, 1, 1001)))
    variance = total_with_a_step(stats.qmc.Sobol(3, rng=0).random(2**14).T).var()
    first = told(total_with_a_step, CUBE, 64).surrogate().sobol().first
    np.testing.assert_allclose(first.mean, (grid + 5 * upper).var() / variance, atol=0.04)


def test_noise_is_no_part_of_a_skewed_outputs_tail():
    integrator, points = hj.Integrator(CUBE, noise=1.0), stats.qmc.Sobol(3, rng=0).random(64)
    integrator.tell(points, np.exp(12 * points[:, 0] - 8) + points[:, 1] + np.random.default_rng(0).normal(size=64))
    assert holds(integrator.surrogate().probability(lambda y: y < -0.3), 0)


def test_a_band_that_no_value_meets_is_as_unsure_as_a_tail(surrogate):
    band, tail = surrogate.probability(lambda y: jnp.array([(y > 50) & (y < 51), y > 50])).std
    assert band == pytest.approx(tail)
    assert band > 1e-3


def test_a_few_outliers_leave_the_median_to_the_model():
    median = told(lambda x: x[0] + x[1] + 50 * (x[2] > 0.95), CUBE, 64).surrogate().quantile(0.5)
    assert holds(median, stats.irwinhall(2).ppf(0.5 / 0.95))
    assert median.std < 0.04  # that of 64 random values is 0.066


def test_an_output_that_is_not_read_widens_nothing():
    both = told(lambda x: {"smooth": x[0] + x[1], "noise": (997 * x[2]) % 1}, CUBE, 64).surrogate()
    chances = both.probability(lambda y: jnp.array([y["smooth"] > 1.5, y["noise"] > 0.875]))
    assert holds(chances, 0.125)
    assert chances.std[0] < 1e-3 < 0.02 < chances.std[1]


def test_named_groups_have_the_indices_of_their_terms():
    surrogate = told(lambda x: 4 * (x["a"] - 0.5) * (x["b"] - 0.5) + x["c"], dict.fromkeys("abc", UNIT), 32).surrogate()
    first, total = surrogate.sobol(groups={"pair": ["a", "b"], "c": "c"})
    for each in first, total:
        assert each.mean == pytest.approx({"pair": 4 / 7, "c": 3 / 7}, abs=1e-4)
    first, total = surrogate.sobol(groups={"mixed": ["a", "c"]})
    assert (first.mean["mixed"], total.mean["mixed"]) == pytest.approx((3 / 7, 1), abs=1e-4)
    for groups, message in [
        ({"g": ["a", "z"]}, r"must list some of the inputs.*\['z'\]"),
        ({"g": ["a"], "h": ["a", "b"]}, "shares an input"),
        (["a"], "must be a dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            surrogate.sobol(groups=groups)


def test_zeros_have_no_scale_and_meet_no_tolerance():
    integrator = told(lambda x: 0 * x[0], CUBE, 64)
    assert integrator.estimate().std == integrator.surrogate().variance().std == np.inf
    assert not integrator.converged(atol=100)
    assert integrator.surrogate().probability(lambda y: y > 0).std < 0.02


def test_the_corners_of_a_box_say_nothing_of_its_middle():
    corners = np.array(list(itertools.product([0.0, 1.0], repeat=3)))
    estimate = told(lambda x: ((x - 0.2) ** 2).sum(0), CUBE, corners).estimate()
    assert holds(estimate, 3 * (1 / 12 + 0.3**2))
    assert repr(estimate).endswith("mostly unseen)")


def test_a_prediction_beyond_a_bounded_input_is_unsure():
    surrogate = told(lambda x: x[0] + np.sin(3 * x[1]), CUBE, 32).surrogate()
    places = np.array([1.5, 2, 3])
    assert holds(surrogate.predict(np.column_stack([0 * places, places, 0 * places])), np.sin(3 * places))


@pytest.mark.slow
def test_a_step_on_a_curve_has_one_mean():
    estimate = run(lambda x: np.exp(x[0]) + (x[0] + x[1] > 1), [NORMAL] * 2, 32, 0)
    again = estimate.integrator.surrogate().expect(lambda y: y)
    assert (again.mean, again.std) == pytest.approx((estimate.mean, estimate.std), rel=1e-12)
    assert holds(estimate, np.exp(0.5) + NORMAL.sf(0.5**0.5))


@pytest.mark.slow
@pytest.mark.parametrize("key", [2, 13, 14, 15])
def test_the_runs_at_a_rare_level_are_spread_over_the_other_inputs(key):
    estimate = run(lambda x: x[0] + 0.5 * x[2] + 20 * x[3] * (x[1] > 0.8), VALVE, 64, key)
    points = estimate.integrator.points
    rare = points[points[:, 3] == 1, :3]
    assert (rare.min(0) < 0.2).all()
    assert (rare.max(0) > 0.8).all()
    total = estimate.integrator.surrogate().sobol().total
    assert holds(estimate, 0.95)
    assert abs(total.mean[3] - 0.97) < 3 * total.std[3]


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, 5, 6])
def test_a_bounded_function_has_a_variance_near_its_own(key):
    estimate = run(lambda x: x[0] + x[3] + 60 * np.maximum(x[1] + x[2] - 1.7, 0), VALVE, 64, key)
    assert 1 / 3 < estimate.integrator.surrogate().variance().mean / 2.49 < 2


@pytest.mark.slow
def test_a_variance_that_lies_in_a_rare_level():
    shares, costs = np.array([0.8, 0.17, 0.028, 0.002]), np.array([1, 2.5, 12, 150])
    inputs, size = [stats.rv_discrete(values=(range(4), shares)), stats.gamma(6)], stats.gamma(6).expect
    truth = shares @ costs**2 * size(lambda x: x**1.6) - (shares @ costs * size(lambda x: x**0.8)) ** 2
    for key in range(4):
        variance = (
            run(lambda x: costs[x[0].astype(int)] * x[1] ** 0.8, inputs, 64, key).integrator.surrogate().variance()
        )
        assert holds(variance, truth)
        assert variance.std < 0.03 * truth


@pytest.mark.slow
def test_results_past_the_memory_limit_check_a_model_of_the_rest():
    points = np.random.default_rng(0).uniform(size=(2500, 3))
    previous = hj.set_memory_limit(2**28)
    try:
        integrator = told(step, CUBE, points)
        estimate, chance = integrator.estimate(), integrator.surrogate().probability(lambda y: y > 2)
    finally:
        hj.set_memory_limit(previous)
    assert holds(estimate, 1 + 0.7**2 / 2)
    assert estimate.std < step(points.T).std() / 50 / 2
    assert holds(chance, np.mean(step(stats.qmc.Sobol(3, rng=0).random(2**18).T) > 2))


@pytest.mark.slow
def test_held_out_results_need_not_follow_the_measure():
    points = np.random.default_rng(0).uniform(-4, 4, (2500, 2))
    previous = hj.set_memory_limit(2**25)
    try:
        estimate = told(
            lambda x: [*zip(x[0] + x[1] > 1, 997 * x[0] % 1 * x[0] ** 2, strict=True)], [NORMAL] * 2, points
        )
        estimate = estimate.estimate()
    finally:
        hj.set_memory_limit(previous)
    assert holds(hj.Estimate(np.array(estimate.mean), np.array(estimate.std)), [NORMAL.sf(0.5**0.5), 0.5])
    assert max(estimate.std) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("n", "key"), [(32, None), (64, 2), (64, 3)])
def test_a_variance_that_lies_in_a_far_tail(n, key):
    variance = run(lambda x: np.exp(2 * x[0]) * (0.5 + x[1]), [NORMAL, UNIT], n, key).integrator.surrogate().variance()
    truth = np.exp(8) * 13 / 12 - np.exp(4)
    assert holds(variance, truth)
    assert variance.mean == pytest.approx(truth, rel=0.3)  # a plain sample typically has under a tenth of it


def test_a_function_of_the_outputs_needs_no_derivative(rough, surrogate):
    doubled = jax.custom_vjp(lambda y: 2 * y)
    doubled.defvjp(lambda y: (2 * y, None), lambda _, cotangent: (2 * cotangent,))  # so it has no forward mode

    assert surrogate.expect(doubled).mean == pytest.approx(2 * rough.estimate().mean, rel=1e-12)


def test_the_chance_of_a_boolean_output_is_its_mean():
    integrator = told(lambda x: {"flag": x[0] > 0.8, "level": x[1] + x[2]}, CUBE, 32)
    estimate, surrogate = integrator.estimate(), integrator.surrogate()
    chance = surrogate.probability(lambda y: y["flag"] > 0.5)
    assert (chance.mean, chance.std) == pytest.approx((estimate.mean["flag"], estimate.std["flag"]), rel=1e-12)
    assert surrogate.probability(lambda y: (y["flag"] > 0.5) & (y["level"] > 0.1)).errors["unseen"] > 0.01


def test_a_zero_in_an_array_takes_its_size_from_the_rest_and_constants_err_apart():
    def f(x):
        return {"curve": np.outer(1e6 * (x[0] + x[1]), [0, 0.5, 1]), "fixed": np.full((x.shape[1], 2), 5.0)}

    surrogate = told(f, CUBE, 32).surrogate()
    average = surrogate.expect(lambda y: y["curve"].mean())
    assert holds(average, 5e5)
    assert 1e3 < average.std < 2e4
    for g in (lambda y: y["fixed"][0] - y["fixed"][1], lambda y: abs(y["fixed"][0] - y["fixed"][1])):
        assert surrogate.expect(g).std > 0.01
