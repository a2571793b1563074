import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import herdjax as hj
from benchmarks.evidence.exact import CENTRE, NORMAL, PRIORS, WIDTH, conjugate, peak
from benchmarks.evidence.problems import FIRST
from herdjax.inference.geometry import Basis, Frame
from herdjax.inference.model import Hyperparameters, Model
from herdjax.inference.runs import Purpose


def run(log_likelihood, prior=NORMAL, n=None, **keywords):
    return hj.evidence(log_likelihood, prior, n, vectorized=True, progress=False, **keywords)


def assert_near(result, truth, tolerance=0.02):
    assert result.converged, result
    assert abs(result.log_evidence.mean - truth) < min(tolerance, 4 * result.log_evidence.std + 1e-3), result


def assert_near_early(log_likelihood, prior, n, truth, tolerance=0.02, **keywords):
    """After n calls, which may be too few to end the search, and again once it has converged."""
    early = run(log_likelihood, prior, n, **keywords)
    assert abs(early.log_evidence.mean - truth) < min(tolerance, 4 * early.log_evidence.std + 1e-3), early
    assert_near(result := early.integrator.run(log_likelihood, vectorized=True, progress=False), truth, tolerance)
    return result


@settings(max_examples=4)
@given(st.floats(-2, 2), st.floats(-3, 0), st.floats(-1e6, 1e6), st.integers(0, 100))
def test_a_gaussian_of_any_place_width_and_offset(place, log_width, offset, seed):
    centre, width = np.array([place, 0.5]), 10**log_width
    result = run(peak(centre, width, offset), n=100, key=jax.random.key(seed))
    assert_near(result, conjugate(centre, width) + offset)
    points, weights, variance = result.posterior.points, result.posterior.weights, width**2 / (1 + width**2)
    np.testing.assert_allclose(weights @ points, centre / (1 + width**2), atol=0.03 * variance**0.5)
    np.testing.assert_allclose(np.cov(points.T, aweights=weights) / variance, np.eye(2), atol=0.03)


def test_data_far_out_in_the_priors_tail():
    assert_near(run(peak([12.0, -1.0], 0.1), n=100), conjugate([12.0, -1.0], 0.1))


def test_two_modes_get_their_shares():
    left, right = peak([-1.0, 1.0], 0.15, np.log(0.3)), peak([1.0, -1.0], 0.1, np.log(0.7))
    result = run(lambda x: np.logaddexp(left(x), right(x)), n=100)
    masses = np.log([0.7, 0.3]) + [conjugate([1.0, 1.0], 0.1), conjugate([1.0, 1.0], 0.15)]
    assert_near(result, special.logsumexp(masses))
    np.testing.assert_allclose([mode.share for mode in result.modes], special.softmax(masses), atol=0.01)
    np.testing.assert_allclose([mode.mean for mode in result.modes], [[1, -1], [-1, 1]], atol=0.04)


@pytest.mark.parametrize("other", [[-1.5, 0.8], [-0.8, -1.5], [-1.1, 0.3]], ids=["swapped", "flipped", "neither"])
def test_a_second_narrow_mode_is_found(other):
    first = [0.8, -1.5]
    result = run(lambda x: np.logaddexp(peak(first, 0.03)(x), peak(other, 0.03)(x)), n=100)
    assert_near(result, np.logaddexp(conjugate(first, 0.03), conjugate(other, 0.03)))


def test_signs_flip_together_beside_a_scale():
    centres = np.array([[0.8, -1.2, 0.4, 0.5], [-0.8, 1.2, -0.4, 0.5]])
    result = run(
        lambda x: np.logaddexp(*(peak(each, 0.03)(x) for each in centres)), [*NORMAL, NORMAL[0], stats.halfnorm()], 110
    )
    assert [mode.share for mode in result.modes] == pytest.approx([0.5, 0.5], abs=0.1)


@pytest.mark.parametrize("seed", range(2))
def test_a_second_mode_that_is_no_image_of_the_first(seed):
    first, other = [0.9, -1.2, 0.3], [-0.5, 0.1, 1.45]
    widths = [0.05, 0.1, 0.15], [0.12, 0.07, 0.1]
    parts = peak(first, widths[0]), peak(other, widths[1])
    result = run(lambda x: np.logaddexp(parts[0](x), parts[1](x)), [stats.norm()] * 3, 125, key=seed)
    assert_near(result, np.logaddexp(conjugate(first, widths[0]), conjugate(other, widths[1])))


def test_starts_that_the_model_predicts_need_no_climb_but_many_are_seen():
    result = run(peak(CENTRE, WIDTH))
    with jax.enable_x64(True):
        purposes = result.integrator._runs().purposes
    assert result.converged
    assert (purposes == Purpose.COVER).sum() > 40 > 3 * (purposes == Purpose.CLIMB).sum()


def test_a_rare_level_does_not_hide_the_units_of_the_other_parameters():
    assert len(hj.EvidenceIntegrator([stats.bernoulli(0.001), stats.gamma(3)])._prior.units) == 3


def test_a_ridge_that_bends_is_one_mode():
    truth = integrate.quad(lambda x: stats.norm.pdf(x) * stats.norm.pdf(x**2 - 1, 0, np.hypot(1, 0.1)), -6, 6)[0]
    result = assert_near_early(lambda x: stats.norm.logpdf(x[:, 1], x[:, 0] ** 2 - 1, 0.1), NORMAL, 100, np.log(truth))
    assert len(result.modes) == 1


def test_a_ridge_on_which_a_product_is_fixed_is_modelled_in_logs():
    result = run(lambda x: stats.norm.logpdf(np.log(x.prod(1)), 0, 0.02), [stats.gamma(3, scale=0.4)] * 2, 100)
    truth = integrate.quad(lambda x: stats.gamma.pdf([x, 1 / x], 3, scale=0.4).prod() / x, 0, 50)[0]
    assert abs(result.log_evidence.mean - np.log(truth)) < 0.02
    assert result.log_evidence.errors["check"] < 0.002


def test_principal_axes_whiten_and_put_the_thinnest_direction_last():
    rng, ridge = np.random.default_rng(0), np.array([[1, 1, 0], [0.1, -0.1, 0], [0, 0, 1e-4]])
    points = rng.normal(size=(4000, 3)) @ ridge
    with jax.enable_x64(True):
        prior = hj.EvidenceIntegrator([stats.norm(0, 1), stats.norm(0, 100), stats.norm(0, 1e6)])._prior
        sites = Frame.of(prior, Basis(is_principal=True), points, np.full(4000, 1 / 4000))(points)
    np.testing.assert_allclose(
        np.abs(np.corrcoef(sites.T, np.linalg.solve(ridge.T, points.T))[:3, 3:]), np.eye(3), atol=0.05
    )
    np.testing.assert_allclose(np.cov(sites.T), np.eye(3), atol=0.01)


def test_a_regression_with_unknown_noise_matches_its_conjugate_form():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(12, 3))
    data = design @ [1.0, -0.5, 0.2] + 0.3 * rng.normal(size=12)

    def given(deviation):
        return stats.multivariate_normal.pdf(data, cov=design @ design.T + deviation**2 * np.eye(12))

    truth = np.log(integrate.quad(lambda each: given(each) * stats.lognorm.pdf(each, 1), 0.02, 5, epsabs=0)[0])
    prior = [*[stats.norm()] * 3, stats.lognorm(1)]
    result = run(lambda x: stats.norm.logpdf(data, x[:, :3] @ design.T, x[:, 3:]).sum(1), prior)
    assert_near(result, truth, 0.01)


@pytest.mark.parametrize("nothing", [-np.inf, -1e10])
def test_a_region_of_no_likelihood_through_the_posterior(nothing):
    truth = conjugate([0.0, 0.0], 0.3) - np.log(2)
    assert_near_early(lambda x: np.where(x.sum(1) < 0, nothing, peak(0.0, 0.3)(x)), NORMAL, 100, truth, 0.03)


def test_a_likelihood_that_is_zero_over_most_of_the_prior():
    def disc(x):
        return np.where(np.hypot(*(x - 1).T) < 0.5, 0.0, -np.inf)

    result, truth = run(disc, n=128), np.log(stats.ncx2.cdf(0.25, 2, 2))
    assert abs(result.log_evidence.mean - truth) < min(0.2, 3 * result.log_evidence.std)
    assert result.log_evidence.std < 0.15
    assert_near(result.integrator.run(disc, vectorized=True, progress=False), truth, 0.1)


def test_no_likelihood_anywhere():
    result = run(lambda x: np.full(len(x), -np.inf), n=30)
    assert (result.log_evidence.mean, result.log_evidence.std, result.converged) == (-np.inf, np.inf, False)
    assert result.log_evidence.interval() == (-np.inf, np.inf)
    with pytest.raises(ValueError, match="All 30 values are -inf"):
        result.sample(3)


@pytest.mark.parametrize(
    "prior",
    [
        [stats.bernoulli(0.02)] * 5,
        [stats.poisson(0.2)] * 6,
        hj.Empirical(np.arange(40.0)[:, None], 0.7 ** np.arange(40)),
    ],
)
def test_no_point_of_a_discrete_prior_is_run_twice_while_there_are_others(prior):
    assert len(np.unique(run(lambda x: np.full(len(x), -np.inf), prior, 32).runs, axis=0)) == 32


def test_a_constant_likelihood_may_be_a_floor_unless_every_point_has_been_run():
    result = run(lambda x: np.full(len(x), 3.0), n=30)
    assert result.log_evidence.mean == pytest.approx(3, abs=0.01)
    assert (result.doubts[0], result.log_evidence.std) == ("nearly all the values are the same", np.inf)
    assert_near(run(lambda x: np.full(len(x), 3.0), [stats.randint(0, 2)] * 2, 30), 3.0)


@pytest.mark.slow
def test_a_peak_above_a_background_is_followed_from_its_foot_or_doubted():
    def background(x):
        return np.logaddexp(peak(1.0, 0.1)(x), -8)

    truth = np.logaddexp(2 * stats.norm.logpdf(1, 0, np.hypot(3, 0.1)), -8)
    results = [run(background, [stats.norm(0, 3)] * 2, 100, key=key) for key in range(5)]
    found = [each.log_evidence for each in results if "nearly all the values are the same" not in each.doubts]
    assert len(found) >= 4
    assert all(abs(each.mean - truth) < min(0.1, 3 * each.std) for each in found), results
    assert np.median([each.std for each in found]) < 0.1


@pytest.mark.parametrize("other", [stats.poisson(3), stats.norm()])
def test_data_past_the_last_level_of_a_count(other):
    result = run(peak([40.0, 1.0], 0.5), [stats.poisson(5), other], 80)
    assert "the posterior is at the end of the prior's tail" in result.doubts
    assert result.log_evidence.std == np.inf


def test_an_angle_has_no_seam():
    def log_likelihood(x):
        return 100 * (np.cos(x["angle"] - 0.02) - 1) + stats.norm.logpdf(x["b"], 0.5, 0.2)

    result = run(log_likelihood, {"angle": hj.Periodic(0, 2 * np.pi), "b": stats.norm()})
    assert_near(result, np.log(special.i0e(100)) + conjugate([0.5], 0.2), 0.01)
    table, angles = result.summary(), result.sample(4000)["angle"]
    assert len(result.modes) == 1
    np.testing.assert_allclose([np.sin(table.mean[0]), table.std[0]], [0.02, 0.1], atol=0.005)
    assert 0 <= angles.min() < angles.max() <= 2 * np.pi
    assert (angles > np.pi).mean() == pytest.approx(stats.norm.cdf(-0.2), abs=0.03)


def test_a_ridge_that_winds_round_two_angles():
    result = run(lambda x: 30 * (np.cos(x[:, 0] - x[:, 1]) - 1), [hj.Periodic(0, 2 * np.pi)] * 2, key=1)
    assert_near(result, np.log(special.i0e(30)))


def test_the_table_and_the_bayes_factor():
    wide, narrow = (run(lambda x: peak(0.5, 0.2)(x["a"][:, None]), {"a": stats.norm(0, s), "g": 9.81}) for s in (5, 1))
    posterior, table = stats.norm(0.5 / 1.04, 0.2 / 1.04**0.5), narrow.summary(0.9)
    expected = [posterior.mean(), posterior.std(), *posterior.interval(0.9)]
    np.testing.assert_allclose([table.mean[0], table.std[0], table.low[0], table.high[0]], expected, atol=0.003)
    assert [line.split() for line in str(table).splitlines()] == [
        ["mean", "std", "5%", "95%"],
        ["a", "0.48", "0.20", "0.16", "0.80"],
        ["g", "9.81", "0", "9.81", "9.81"],
    ]
    factor = narrow - wide
    assert factor.mean == pytest.approx(np.subtract(*stats.norm.logpdf(0.5, 0, np.hypot([1, 5], 0.2))), abs=0.005)
    assert factor.std == pytest.approx(np.hypot(narrow.log_evidence.std, wide.log_evidence.std))
    early = run(peak(0.5, 0.2), n=20)
    assert str(early.summary()).endswith(f"\nNot converged: {'; '.join(early.doubts)}.")
    with pytest.warns(UserWarning, match="there are too few random checks"):
        _ = narrow - early
    with pytest.raises(ValueError, match="between 0 and 1"):
        narrow.summary(95)


@pytest.mark.parametrize("noise", [0.25, "fit"])
def test_noise(noise):
    rng = np.random.default_rng(0)

    def noisy(x):
        return peak(0.5, 0.2)(x) + 0.5 * rng.normal(size=len(x))

    result = assert_near_early(noisy, NORMAL, 128, conjugate([0.5, 0.5], 0.2), 0.2, noise=noise)
    assert result.log_evidence.std > 0.5 / result.n**0.5


def test_too_few_calls_are_not_taken_for_an_answer():
    def cusp(x):
        return -np.abs(x - 0.7).sum(1) / 1e-3  # thousands of nats down over most of the prior

    truth, results = 2 * (np.log(2e-3) + stats.norm.logpdf(0.7)), [run(cusp, n=n) for n in (1, 3, 14, 24, 100)]
    errors, stds = np.array([(abs(each.log_evidence.mean - truth), each.log_evidence.std) for each in results]).T
    assert not any(each.converged for each in results[:4])
    assert (errors < 1.96 * stds).all()
    assert np.isinf(stds[:2]).all()
    assert (errors[2:] < [200, 20, 0.3]).all(), results
    assert stds[-1] < 1


def test_noise_that_was_not_declared_is_not_converged():
    rng = np.random.default_rng(0)
    result = run(lambda x: peak(0.5, 0.2)(x) + 2 * rng.normal(size=len(x)), n=60)
    assert not result.converged
    # Taken as exact, the values have a mean exponential that is higher by half their variance.
    assert abs(result.log_evidence.mean - conjugate([0.5, 0.5], 0.2) - 2) < min(2.5, 3 * result.log_evidence.std)


def test_noise_does_not_lower_a_warped_model():
    rng, errors = np.random.default_rng(0), []
    sites = rng.normal(size=(150, 2))
    truth = -10 * np.expm1((sites**2).sum(1) / 10)  # a logarithmic warp makes it a quadratic
    for noise in rng.normal(size=(3, 150)):
        for values in truth + noise, truth - noise:  # so that only a bias is left
            drops = values.max() - values
            model = Model.fit(sites, drops, drops, 1.0, Hyperparameters(power=0.1))
            errors.append((values.max() + model.height(model.process.predict(sites)[0]) - truth)[truth > -3].mean())
    assert -0.01 < np.mean(errors) < 0.08  # the bend of the warp alone adds 0.04


@pytest.mark.slow
def test_noise_does_not_hide_the_far_end_of_a_ridge():
    rng, problem = np.random.default_rng(1), FIRST["rosen4"]
    result = run(lambda x: problem.log_likelihood(x) + rng.normal(size=len(x)), problem.prior, 300, key=1, noise="fit")
    assert abs(result.log_evidence.mean + 6.309) < 0.3  # from 400,000 importance samples


@pytest.mark.parametrize("spread", [[0.2, 0.0], [0.01, 0.01]], ids=["a slice", "a cluster"])
def test_told_runs_that_do_not_span_the_posterior_are_doubted_until_there_are_more(spread):
    integrator, points = hj.EvidenceIntegrator(NORMAL), 0.5 + spread * np.random.default_rng(0).normal(size=(40, 2))
    integrator.tell(points, peak(0.5, 0.2)(points))
    assert "there are too few random checks" in integrator.result().doubts
    assert_near(integrator.run(peak(0.5, 0.2), 100), conjugate([0.5, 0.5], 0.2))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # SciPy's, as its quantiles overflow
def test_a_prior_with_mass_past_the_largest_float():
    variance = stats.invgamma(0.001, scale=0.001)
    truth = np.log(integrate.quad(lambda v: variance.pdf(v) * v**-10 * np.exp(-10 / v), 0.05, 30, epsabs=0)[0])
    result = run(lambda x: -10 * np.log(x[:, 0]) - 10 / x[:, 0] + peak(0.5, 0.2)(x[:, 1:]), [variance, NORMAL[0]], 120)
    assert result.converged
    assert result.log_evidence.mean == pytest.approx(truth + conjugate([0.5], 0.2), abs=0.01)


@pytest.mark.parametrize("kind", PRIORS)
def test_each_kind_of_prior(kind):
    prior, truth = PRIORS[kind]
    assert_near_early(peak(CENTRE, WIDTH), prior, 50, truth)


def test_named_parameters_and_a_posterior_that_feeds_the_other_jobs():
    prior = {"slope": stats.norm(), "g": 9.81, "shift": stats.norm()}
    result = hj.evidence(lambda x: peak(CENTRE, WIDTH)([x["slope"], x["shift"]]), prior, 40)
    mean = np.insert(CENTRE / (1 + WIDTH**2), 1, 9.81)
    draws = result.sample(4000, jax.random.key(1))
    assert result.names == list(draws) == list(prior)
    np.testing.assert_allclose([each.mean() for each in draws.values()], mean, atol=0.02)
    assert not np.array_equal(result.sample(5)["slope"], draws["slope"][:5])
    rule = hj.cubature(result.posterior, 8)
    np.testing.assert_allclose(rule.weights @ rule.points, mean, atol=0.01)


def test_a_traced_key_is_refused():
    with pytest.raises(TypeError, match="evidence and EvidenceIntegrator cannot be traced"):
        jax.jit(lambda key: hj.evidence(np.sum, NORMAL, 10, key=key))(jax.random.key(0))


def test_no_results_give_no_history():
    assert hj.EvidenceIntegrator(NORMAL).history == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hj.evidence(np.sum, [stats.norm()] * 21, 10), "nested sampling"),
        (lambda: hj.evidence(np.sum, NORMAL, 10, noise="yes"), "variance or 'fit'"),
        (lambda: hj.evidence(np.sum, NORMAL, 10**6), "memory limit"),
        (lambda: hj.evidence(np.sum, NORMAL, start=[0.0, 1.0, 2.0]), "start must be"),
        (lambda: hj.evidence(np.sum, NORMAL, start=[[0.0, np.nan]]), "start must be"),
        (lambda: hj.evidence(np.sum, [stats.expon()] * 2, start=[1.0, -1.0]), "outside the prior's support"),
        (lambda: hj.EvidenceIntegrator(NORMAL).result(), "no results yet"),
        (lambda: hj.EvidenceIntegrator(NORMAL).tell([0, 0], np.inf), "finite or -inf"),
        (lambda: hj.EvidenceIntegrator(NORMAL).tell([[0, 0]], [np.ones(3)]), "summed over the data"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
