"""The random check, where no smooth model can be right."""

import jax
import numpy as np
import pytest
from scipy import stats

import herdjax as hj
from benchmarks.evidence.exact import AWKWARD, CENTRE, NORMAL, conjugate, peak
from herdjax.inference.assessment import assess
from herdjax.inference.check import Cauchy, Checker
from herdjax.inference.mode import Mode
from herdjax.measures import as_measure


def run(log_likelihood, prior, n=None, **keywords):
    return hj.evidence(log_likelihood, prior, n, vectorized=True, progress=False, **keywords)


def test_the_density_of_the_draws_matches_scipy():
    root, centre = np.array([[1.0, 0.5], [-0.2, 2.0]]), np.array([3.0, -1.0])
    z = np.random.default_rng(0).standard_cauchy((5, 2))
    expected = stats.cauchy.logpdf(z).sum(1) - np.log(2.1)
    np.testing.assert_allclose(Cauchy(centre, root).log_density(centre + z @ root), expected)


@pytest.mark.parametrize(
    "prior", [NORMAL, hj.Mixture([1, 1], [hj.Uniform([-1, -1], [1, 3]), hj.Uniform([0, 1], [1.1, 1.6])])]
)
def test_the_weights_integrate_a_function_that_the_model_never_saw(prior):
    integrator, other = run(peak(CENTRE, 0.2), prior, 30).integrator, peak(CENTRE - 0.1, 0.3)
    with jax.enable_x64(True):
        (mode,) = integrator._final()[0].modes
        rng = np.random.default_rng(0)
        checks = [each for _ in range(20) for each in Checker(mode, rng).draw(mode.runs.points, 150, rng)]
        points, notes = map(np.array, zip(*checks, strict=True))
        ratios = np.exp(other(mode.prior.to_user(points)) - notes[:, 1])
    truth = np.exp(other(np.asarray(as_measure(prior).sample(200_000, jax.random.key(0))))).mean()
    assert ratios.mean() == pytest.approx(truth, rel=0.12)


def test_a_model_that_is_wrong_by_half_a_nat_is_corrected(monkeypatch):
    heights = Mode.heights
    monkeypatch.setattr(Mode, "heights", lambda *args, **keywords: heights(*args, **keywords) - 0.5)
    estimate = run(peak(CENTRE, 0.2), NORMAL, 150).log_evidence
    assert abs(estimate.mean - conjugate(CENTRE, 0.2)) < min(0.15, 3 * estimate.std)
    assert estimate.errors["check"] > 0.9 * estimate.std


@pytest.mark.parametrize(
    "name", ["laplace2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cauchy4", "plateau2", "plateau6"))]
)
def test_heavy_tails_and_cusps(name):
    log_likelihood, prior, truth = AWKWARD[name]
    results = [run(log_likelihood, prior, 50 * (len(prior) + 2), key=key) for key in range(5)]
    errors = [abs(each.log_evidence.mean - truth) for each in results]
    assert np.median(errors) < 0.2
    for result, error in zip(results, errors, strict=True):
        assert error < max(0.05, 3 * result.log_evidence.std) or not result.converged
    assert np.median([each.log_evidence.std for each in results]) < 0.25


@pytest.mark.slow
def test_the_posterior_has_its_heavy_tails():
    draws = run(*AWKWARD["cauchy2"][:2], 300).sample(20_000)
    grid = np.linspace(-15, 15, 60001)
    density = stats.cauchy.pdf(grid, 0.3, 0.1) * stats.norm.pdf(grid, 0, 2)
    assert (np.abs(draws - 0.3) > 0.6).mean() == pytest.approx(
        density[np.abs(grid - 0.3) > 0.6].sum() / density.sum(), rel=0.25
    )


@pytest.mark.parametrize(
    "penalty",
    [
        lambda excess: 1e6 * (excess > 0),
        lambda excess: 1e8 * excess.clip(0) ** 2,
        lambda excess: 1e10 * (excess > 0) * (1 + excess),
    ],
    ids=["a step", "a wall", "a slope"],
)
def test_a_penalty_counts_as_zero_likelihood(penalty):
    result = run(lambda x: peak(0.45, 0.1)(x) - penalty(x.sum(1) - 1), [stats.uniform()] * 2, 100)
    assert result.log_evidence.mean == pytest.approx(AWKWARD["penalty2"][2], abs=0.03)
    assert (result.sample(10_000).sum(1) > 1).mean() < 0.02


@pytest.mark.parametrize("floor", [-1e10, -1e300])
def test_runs_that_all_lie_on_a_huge_floor_do_not_converge(floor):
    result = run(lambda x: np.full(len(x), floor), NORMAL, 40)
    assert "nearly all the values are the same" in result.doubts


@pytest.mark.parametrize("key", [3, *(pytest.param(key, marks=pytest.mark.slow) for key in range(3))])
def test_a_spike_at_the_top_of_a_mode_is_integrated_or_doubted(key):
    centre = np.full(5, 0.3)
    result = run(lambda x: np.logaddexp(peak(centre, 0.05)(x), peak(centre, 0.5)(x)), [stats.norm()] * 5, 250, key=key)
    error = abs(result.log_evidence.mean - np.logaddexp(conjugate(centre, 0.05), conjugate(centre, 0.5)))
    assert result.integrator.values.max() > peak(centre, 0.5)(centre) + 3
    assert error < 2.5 * result.log_evidence.std < 5
    assert error < 0.15 or not result.converged


def test_a_narrow_core_at_the_top_of_a_smooth_peak_is_run():
    result = run(lambda x: np.logaddexp(peak(1.0, 0.02)(x), peak(1.0, 0.7)(x)), [stats.uniform(-5, 10)] * 2, 100, key=2)
    assert result.integrator.values.max() > 2  # the broad peak's top is -1.1


@pytest.mark.parametrize("is_by_place", [True, False])
def test_failed_calls_are_a_doubt_if_they_fill_a_region(is_by_place):
    integrator, rng = hj.EvidenceIntegrator(NORMAL), np.random.default_rng(0)
    while integrator.n < 80:
        for point in integrator.ask(5):
            if point[0] > 0.55 if is_by_place else rng.random() < 0.2:
                integrator.fail(point)
            else:
                integrator.tell(point, peak(0.5, 0.2)(point))
    assert ("the calls fail in part of the posterior" in integrator.result().doubts) == is_by_place


def test_checks_that_take_away_more_than_the_whole_are_a_doubt():
    with jax.enable_x64(True):
        stage = run(peak(CENTRE, 0.2), NORMAL, 40).integrator._final()[0]
        stage.check = stage.check._replace(terms=np.array([-0.7, -0.6]))
        assessment = assess(stage, np.empty((0, 2)), is_quick=True)
    assert ("the corrected evidence is not positive" in assessment.doubts, assessment.std) == (True, np.inf)
    assert assessment.mean == pytest.approx(conjugate(CENTRE, 0.2), abs=0.02)


@pytest.mark.slow
def test_noise_does_not_raise_the_checks():
    rng = np.random.default_rng(0)
    result = run(lambda x: peak(CENTRE, 0.2)(x) + rng.normal(size=len(x)), NORMAL, 300, noise=1.0)
    with jax.enable_x64(True):
        check = result.integrator._final()[0].check
    assert abs(check.terms.sum()) < 0.3  # it would be exp(1/2) - 1 = 0.65
