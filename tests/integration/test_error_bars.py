"""Error bars that cover what no run has seen, and answers that are exact when they can be."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import herdjax as hj
from benchmarks.integrate.integrands import problem

pytestmark = pytest.mark.slow

NORMAL, UNIT = stats.norm(), stats.uniform()
FOUR = [NORMAL] * 4


def runs(f, measure, n=64, seeds=4):
    return [hj.integrate(f, measure, n, key=jax.random.key(seed)) for seed in range(seeds)]


def hold(estimates, truth, widest):
    """Whether each is within three of its stds, which are all under `widest`."""
    return all(abs(each.mean - truth) <= 3 * each.std and each.std < widest for each in estimates)


@pytest.mark.parametrize(
    ("f", "measure", "truth", "widest"),
    [
        (lambda x: x[0] ** 2, stats.t(3), 3, 1e-7),  # SciPy 1.15's quantiles are good to 1e-9
        (lambda x: x[0] ** 1.5, stats.pareto(2.5), 2.5, 0.1),
        (lambda x: x[0] ** 0.9, stats.lognorm(2), np.exp(1.62), 0.02),
        (lambda x: x[0] * abs(x[0]) ** 0.5, stats.t(4), 0, 0.05),
    ],
)
def test_heavy_tails(f, measure, truth, widest):
    assert hold(runs(f, measure), truth, widest)


@pytest.mark.parametrize(("probability", "widest"), [(0.0228, 0.035), (0.001, 0.015)])
def test_rare_events(probability, widest):
    edge = NORMAL.isf(probability)
    estimates = runs(lambda x: x[0] > edge, NORMAL) + runs(lambda x: x.sum() / 2 > edge, FOUR)
    assert hold(estimates, probability, widest)
    assert 0.4 < np.median([each.mean for each in estimates]) / probability < 2.5  # the bars alone would let 0 pass


def test_a_penalty_in_a_tail_stops_no_run_early():
    truth = 10 + 100 * (NORMAL.pdf(2) - 2 * NORMAL.sf(2))
    for seed in range(4):
        integrator = hj.Integrator(NORMAL, jax.random.key(seed))
        estimate = integrator.run(lambda x: 10 + x[0] + 100 * max(x[0] - 2, 0), 64, rtol=0.01)
        assert estimate.mean == pytest.approx(truth, rel=0.015)


def test_no_tolerance_is_met_until_the_tails_have_been_probed():
    integrator, points = hj.Integrator(NORMAL), np.linspace(-1.9, 1.9, 20)
    integrator.tell(points, 10 + points)
    assert integrator.estimate().std < 1e-6
    assert not integrator.converged(rtol=0.01)
    integrator.tell([-4.1, 4.1], [5.9, 14.1])
    assert integrator.converged(rtol=1e-6)


def test_points_that_keep_to_part_of_the_measure_get_a_wide_bar():
    integrator, points = hj.Integrator(UNIT), np.linspace(0, 0.6, 20)
    integrator.tell(points, points)
    assert hold([integrator.estimate()], 0.5 - 0.4**2 / 2, 0.05)  # for an f that is flat from 0.6 on


def test_a_rare_level_is_tried():
    inputs = [stats.bernoulli(0.01), NORMAL, NORMAL, NORMAL]
    assert hold(runs(lambda x: 10 + 100 * x[0] + np.sin(x[1]) + x[2] * x[3], inputs), 11, 0.3)


def test_a_level_that_was_never_told_widens_the_bar():
    integrator, x = hj.Integrator([stats.bernoulli(0.02), NORMAL]), np.linspace(-4, 4, 20)
    integrator.tell(np.column_stack([0 * x, x]), 10 + x)
    assert 0.02 * 10 < integrator.estimate().std < 0.5
    assert not integrator.converged(rtol=0.01)


def test_a_region_that_fails_widens_the_bar_and_crashes_at_random_do_not():
    def estimate(fails):
        integrator, calls = hj.Integrator(FOUR), iter(range(200))
        while True:
            try:
                return integrator.run(lambda x: np.nan if fails(x, next(calls)) else np.exp(x[0]) + x[1:].sum(), 64)
            except hj.EvaluationError as error:
                integrator.fail(error.point)

    region, crashes = estimate(lambda x, _: x[0] > 1.28), estimate(lambda _, call: call % 11 == 5)
    assert hold([region, crashes], np.exp(0.5), 0.2)
    assert region.std > 0.03
    assert crashes.std < 0.004


@pytest.mark.parametrize("width", [0.1, 0.02])
def test_a_peak_that_the_first_points_only_graze(width):
    truth = (width / np.hypot(1, width) * np.exp(-0.125 / (1 + width**2))) ** 2
    estimates = runs(lambda x: np.exp(-((x - 0.5) ** 2).sum() / 2 / width**2), [NORMAL] * 2)
    assert hold(estimates, truth, 0.05 * truth)
    assert np.median([each.std for each in estimates]) < 0.02 * truth


def test_the_foot_of_a_peak_says_no_more_than_zeros():
    integrator, points = hj.Integrator(UNIT), np.linspace(0, 1, 16)
    integrator.tell(points, np.exp(-(((points - 0.5) / 0.0015) ** 2)))
    assert hold([integrator.estimate()], 0.0015 * np.pi**0.5, 0.1)


def test_a_heavy_tailed_table():
    rows = np.random.default_rng(0).lognormal(0, 2, size=(5000, 2))
    assert hold(runs(np.sum, hj.Empirical(rows), 32, 1), rows.sum(1).mean(), 1e-9)
    assert hold(runs(np.linalg.norm, hj.Empirical(rows), 32, 1), np.linalg.norm(rows, axis=1).mean(), 1.0)


def test_scored_draws_give_the_shares_of_the_modes():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(2000, 2)) + np.outer(np.where(rng.random(2000) < 0.1, 4, -4), [1, 0])
    scores = np.outer(4 * (2 * special.expit(np.log(1 / 9) + 8 * draws[:, 0]) - 1), [1, 0]) - draws
    assert hold(runs(lambda x: x[0], hj.Scored(draws, scores), 32, 1), -3.2, 0.08)


def test_scores_of_the_wrong_sign_are_refused_before_any_call():
    draws = np.random.default_rng(0).normal(size=(500, 2))
    with pytest.raises(ValueError, match="not its negative"):
        hj.integrate(lambda x: pytest.fail("f was called"), hj.Scored(draws, draws), 16)


def test_points_in_hand_get_an_interval_that_holds():
    points = np.asarray(hj.sbq(hj.RBF(1.0), hj.Gaussian(0.0, 1.0), 30).points, float)
    integrator = hj.Integrator(NORMAL)
    integrator.tell(points, np.exp(points[:, 0]))
    assert hold([integrator.estimate()], np.exp(0.5), 1e-3)


@pytest.mark.parametrize("n", [16, 64])
def test_one_value_so_far_has_the_std_of_the_unseen_mass(n):
    missed = stats.beta(0.5, n + 0.5)  # the posterior of a mass that n runs missed, from Jeffreys' prior
    assert hj.integrate(lambda x: -250, FOUR, n).std == pytest.approx(250 * missed.std(), rel=0.15)
    never = hj.integrate(lambda x: False, FOUR, n).integrator.surrogate().probability(lambda y: y > 0)
    assert never.std == pytest.approx(missed.std(), rel=0.15)


def test_a_constant_output_blocks_a_tolerance_until_a_twentieth_of_the_mass_would_have_shown():
    integrator = hj.Integrator(UNIT)
    integrator.run(lambda x: [np.exp(x[0]), 0.0], 256, rtol=1e-4)
    assert stats.binom.pmf(0, integrator.n, 0.05) < 0.05 < stats.binom.pmf(0, integrator.n // 2, 0.05)


def test_a_finite_support_that_has_been_covered_is_exact():
    estimate = hj.integrate(lambda x: x[0], hj.Empirical([0, 1, 10], [0.9, 0.09, 0.01]), 20)
    assert (estimate.mean, estimate.std) == (pytest.approx(0.19, rel=1e-15), 0)
    integrator = hj.Integrator(stats.bernoulli(0.1))
    integrator.tell([0] * 18 + [1] * 2, [0] * 18 + [1] * 2)
    assert (integrator.estimate().mean, integrator.estimate().std) == (pytest.approx(0.1, rel=1e-15), 0)


def test_the_design_covers_every_combination_of_levels_that_it_can_afford():
    inputs = [stats.bernoulli(0.01), stats.binom(3, 0.05), stats.rv_discrete(values=([-1.5, 7], [0.999, 0.001]))]
    estimate = hj.integrate(lambda x: np.exp(x.sum()), inputs, 16)
    truth = (0.99 + 0.01 * np.e) * (0.95 + 0.05 * np.e) ** 3 * (0.999 * np.exp(-1.5) + 0.001 * np.exp(7))
    assert (estimate.mean, estimate.std) == (pytest.approx(truth, rel=1e-13), 0)


COV = np.array([[2.0, -0.6], [-0.6, 0.5]])
MOMENTS = [
    ([stats.gamma(2), stats.randint(-20, 21)], [2, 0], np.diag([2, 140])),
    (hj.Gaussian([1, -2], COV), [1, -2], COV),
]


@given(st.integers(0, 10**6), st.sampled_from(MOMENTS))
def test_a_quadratic_is_integrated_to_rounding(seed, known):
    (measure, mean, cov), rng = known, np.random.default_rng(seed)
    matrix, slope = rng.normal(size=(2, 2)), rng.normal(size=2)

    def f(x):
        return x @ matrix @ x + slope @ x + 3

    estimate = hj.integrate(f, measure, 14, key=jax.random.key(seed))
    assert hold([estimate], f(np.array(mean)) + (matrix * cov).sum(), 1e-8)


def test_a_product_of_log_normals_is_modelled_by_its_logarithm():
    truth, spread = np.exp(0.5), np.sqrt(np.e * (np.e - 1))
    assert hold(runs(np.prod, [stats.lognorm(0.5)] * 4), truth, spread / 200)


@pytest.mark.parametrize(
    ("measure", "truth"),
    [(stats.truncate(stats.Normal(), 0, 2), stats.truncnorm(0, 2).mean()), (stats.exp(stats.Normal()), np.exp(0.5))],
)
def test_transformed_scipy_distributions(measure, truth):
    assert hj.integrate(lambda x: x[0], measure, 16).mean == pytest.approx(truth, rel=1e-6)


def test_points_stay_strictly_inside_a_bound_that_holds_much_mass():
    integrator = hj.Integrator(stats.beta(2, 0.1))
    estimate = integrator.run(lambda x: np.sqrt(x[0]), 64)
    assert integrator.points.max() < 1
    assert hold([estimate], special.beta(2.5, 0.1) / special.beta(2, 0.1), 1e-3)


def test_a_density_that_needs_float32():
    def log_prob(x):
        return jax.lax.scan(lambda total, each: (total - each**2 / 2, None), jnp.float32(0), x)[0]

    measure = hj.Density(log_prob, np.linspace(-2, 2, 9))
    assert measure.needs_float32
    assert hold(runs(lambda x: np.cos(x[0]), measure, 16, 1), np.exp(-0.5), 0.01)


@pytest.mark.parametrize("cov", [np.eye(3) - 1 / 3, [[1, 0.1], [0.1, 0.01]], [[1, 0], [0, 0]], np.zeros((2, 2))])
def test_singular_gaussians(cov):
    estimates = runs(lambda x: np.cos(x[0]), hj.Gaussian(0.0, np.array(cov)), 32, 1)
    assert hold(estimates, np.exp(-cov[0][0] / 2), 0.002)


@pytest.mark.parametrize(("rate", "error", "widest"), [(1.5, 1e-3, 5e-3), (2.0, 0.02, 0.1), (2.5, 0.3, 0.4)])
def test_levels_too_rare_to_list_leave_the_answer_inexact(rate, error, widest):
    """The steeper f is, the more of its mean lies in those levels. The bounds are shares of the truth."""
    (estimate,), truth = runs(lambda x: np.exp(rate * x[0]), stats.poisson(1), 32, 1), np.exp(np.expm1(rate))
    assert estimate.mean == pytest.approx(truth, rel=error)
    assert hold([estimate], truth, widest * truth)


def test_a_tolerance_is_met_on_a_light_tailed_table():
    integrator = hj.Integrator(hj.Empirical(np.random.default_rng(0).uniform(size=(2000, 2))))
    integrator.run(np.sum, 256, rtol=1e-6)
    assert integrator.n <= 32


@pytest.mark.parametrize("count", [stats.nbinom(0.05, 0.01), stats.zipf(3.5)])
def test_skewed_counts_with_many_levels(count):
    assert hold(runs(lambda x: (x[0] > 1) + 0.1 * x[1], [count, UNIT], 32, 2), count.sf(1) + 0.05, 0.07)


def test_values_that_reach_down_to_nothing_are_not_taken_for_a_peak():
    skewed = stats.gamma(0.1)
    truth = skewed.expect(lambda x: np.tanh(x) ** 2)
    assert hold(runs(lambda x: np.tanh(x[0]) ** 2, skewed, 32, 2), truth, 0.002)


def test_points_on_a_line_do_not_confirm_a_quadratic():
    integrator, x = hj.Integrator([NORMAL] * 2), np.linspace(-4.1, 4.1, 32)
    integrator.tell(np.column_stack([x, x]), 5 + x * x)
    assert not integrator.converged(rtol=0.01)


def test_a_threshold_in_a_kink_that_the_model_rounds_off():
    surrogates = [each.integrator.surrogate() for each in runs(lambda x: abs(x[0] - x[1]), [NORMAL] * 2, seeds=6)]
    chance = 2 * stats.norm.cdf(0.1 / 2**0.5) - 1
    assert hold([each.probability(lambda y: y < 0.1) for each in surrogates], chance, 0.1)
    assert hold([each.quantile(chance) for each in surrogates], 0.1, 1.0)


def test_a_polynomial_that_predicts_nothing_does_not_set_the_mean():
    task = problem("oscillatory", 10, 13)  # here it has the best evidence, and would be half a deviation off
    assert abs(hj.integrate(task.f, task.inputs, 32, key=13).mean - task.mean) < task.spread() / 32**0.5


def test_a_step_that_one_run_has_found():
    assert hold(runs(lambda x: x[0] + (x.sum() > 1.6), [UNIT] * 2, 16, 8), 0.58, 0.12)


def test_nearly_as_many_inputs_as_runs_are_no_worse_than_sobol_points():
    def f(x):
        return np.arange(1, 31) @ x**3

    nets = [f(stats.qmc.Sobol(30, rng=seed).random(32).T).mean() for seed in range(4)]
    errors = np.array([nets, [each.mean for each in runs(f, [UNIT] * 30, 32)]]) - 465 / 4
    assert np.linalg.norm(errors[1]) < 1.5 * np.linalg.norm(errors[0])
