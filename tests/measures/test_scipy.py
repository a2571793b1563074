"""SciPy's distributions, where SciPy's own functions are slow or give out."""

import numpy as np
import pytest
from scipy import special, stats

import herdjax as hj
from herdjax.measures import as_measure


def chart_of(distribution):
    return as_measure(distribution).charts()[0].chart


@pytest.mark.parametrize(
    "levels",
    [
        stats.bernoulli(0.3, loc=0.7),
        stats.poisson(2, loc=1e3 / 3),
        stats.rv_discrete(values=([0.1, 0.7], [0.4, 0.6]))(0.3),
    ],
)
def test_shifted_levels_keep_their_masses(levels):
    rule = hj.cubature(levels, 64)
    assert rule.weights @ rule.points[:, 0] == pytest.approx(levels.mean(), abs=1e-9)


def test_the_lowest_level_is_a_true_end():
    result = hj.evidence(lambda x: -30.0 * x["k"], {"k": stats.binom(24, 0.5)}, 40)
    assert result.converged
    assert result.log_evidence.mean == pytest.approx(24 * np.log(0.5), abs=0.01)


@pytest.mark.parametrize(
    "distribution",
    [
        stats.f(29, 18),
        stats.betaprime(5, 6, scale=3),
        stats.pearson3(0.1),
        stats.moyal(2),
        stats.genlogistic(0.4),
        stats.mielke(10.4, 4.6),
        stats.rice(0.5),
        stats.Mixture([stats.Normal(mu=-1, sigma=2), stats.Normal(mu=3, sigma=0.5)]),
    ],
)
def test_far_tails_have_the_mass_that_the_density_gives(distribution):
    chart, deviates = chart_of(distribution), np.array([6.5, 9.0, 12.0])
    points = chart.at_deviates(deviates)
    for deviate, point in zip(deviates, points, strict=True):
        x = point * np.exp(np.linspace(0, 3, 100_001) ** 2)
        log_mass = special.logsumexp(distribution.logpdf((x[1:] + x[:-1]) / 2) + np.log(np.diff(x)))
        assert log_mass == pytest.approx(special.log_ndtr(-deviate), abs=0.01)
    np.testing.assert_allclose(chart.to_normal(points), deviates, atol=1e-3)


def test_a_posterior_ten_deviations_out_in_a_tail_without_quantiles():
    prior = stats.rice(1.2)
    result = hj.evidence(lambda x: stats.norm.logpdf(11.5, x[0], 0.003), prior, progress=False)
    assert result.converged
    assert result.log_evidence.mean == pytest.approx(prior.logpdf(11.5), abs=0.01)


def test_a_posterior_past_a_tail_that_is_cut_is_doubted():
    prior = hj.Transformed(hj.Gaussian(), lambda z: 2 * z)
    assert (
        "the posterior is at the end of the prior's tail"
        in hj.evidence(lambda x: -((x[0] - 22) ** 2) * 50, prior, 64).doubts
    )


class TwoBoxes(stats.rv_continuous):
    calls = 0

    def _cdf(self, x):
        TwoBoxes.calls += np.size(x)
        return 0.3 * x.clip(0, 1) + 0.7 * (x - 3).clip(0, 1)


def test_quantiles_across_a_gap_come_from_few_values_of_the_distribution_function():
    levels = np.random.default_rng(0).uniform(size=100_000)
    points = chart_of(TwoBoxes(a=0, b=4)()).at_deviates(special.ndtri(levels))
    np.testing.assert_allclose(points, np.where(levels < 0.3, levels / 0.3, 3 + (levels - 0.3) / 0.7), atol=1e-4)
    assert TwoBoxes.calls < 5000


def test_von_mises_has_its_moments():
    angles = stats.vonmises(3.0, loc=1)
    rule = hj.cubature(angles, 16)
    assert rule.weights @ np.cos(rule.points[:, 0] - 1) == pytest.approx(special.i1(3) / special.i0(3), abs=0.003)


@pytest.mark.parametrize(
    "measure",
    [
        {"a": stats.Normal(), "b": stats.Normal(mu=1, sigma=3), "c": stats.Uniform(a=2, b=5)},
        {"shares": stats.dirichlet([1, 2, 3]), "angle": hj.Periodic(0, 360), "inner": {"k": stats.poisson(2, loc=1)}},
        hj.Mixture([1, 2], [stats.gamma(2), hj.Independent(stats.beta(2, 3))]),
    ],
)
def test_a_file_holds_the_measure(measure, tmp_path):
    study = hj.Integrator(measure)
    study.save(tmp_path / "run")
    np.testing.assert_equal(hj.Integrator.load(tmp_path / "run").ask(3), study.ask(3))


def test_a_dirichlet_has_its_moments_and_its_evidence():
    prior, counts = stats.dirichlet([0.7, 2, 3]), np.array([40, 10, 25])
    rule = hj.cubature(prior, 12)
    np.testing.assert_allclose(rule.points.sum(1), 1)
    np.testing.assert_allclose(np.cov(rule.points.T, aweights=rule.weights, bias=True), prior.cov(), atol=1e-9)
    result = hj.evidence(lambda x: stats.multinomial.logpmf(counts, 75, x / x.sum()), prior, 100)
    assert result.converged
    assert result.log_evidence.mean == pytest.approx(
        stats.dirichlet_multinomial.logpmf(counts, prior.alpha, 75), abs=0.02
    )


def test_too_few_points_for_many_rare_inputs_are_warned_of():
    with pytest.warns(UserWarning, match="two rare values at once"):
        hj.cubature([stats.bernoulli(0.008)] * 50, 64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_variance_that_only_rounding_made_negative_is_zero(dtype):
    for seed in range(20):
        root = np.random.default_rng(seed).normal(size=(5, 5)).astype(dtype)
        before = root @ root.T + 3 * np.eye(5, dtype=dtype)
        after = before - before[:, :2] @ np.linalg.solve(before[:2, :2], before[:2])
        rule = hj.cubature(hj.Gaussian(np.zeros(5), after), 10)
        np.testing.assert_allclose(rule.points.T * rule.weights @ rule.points, after, atol=1e-4)
    with pytest.raises(ValueError, match="negative"):
        hj.Gaussian(np.zeros(2), np.diag([1, -1e-3]))
