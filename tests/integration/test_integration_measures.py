import jax
import numpy as np
import pytest
from scipy import stats

import herdjax as hj
from herdjax.integration.spaces import space_for
from herdjax.measures import as_measure

COV = np.array([[2.0, -0.6], [-0.6, 0.5]])
WAVE = np.array([0.7, 0.4])


def wave(x):
    return np.cos(x @ WAVE)


def gaussian_wave(mean, cov):
    return wave(np.asarray(mean)) * np.exp(-WAVE @ cov @ WAVE / 2)


@pytest.mark.parametrize(
    "measure",
    [
        [stats.lognorm(0.4, scale=50), stats.uniform(-3, 1), stats.beta(2, 5), stats.loguniform(1, 100)],
        [stats.Normal(mu=3, sigma=2), stats.Uniform(a=1, b=2), stats.truncnorm(-1, 2), stats.t(9)],
        [stats.poisson(3), stats.bernoulli(0.3), stats.randint(-2, 5)],
        stats.triang(0.3),
    ],
)
def test_scipy_inputs_have_their_distributions_and_map_back(measure):
    space = space_for(as_measure(measure))
    points = space.to_user(space.draws(1024, 0))
    for column, each in zip(points.T, measure if isinstance(measure, list) else [measure], strict=True):
        levels = np.quantile(column, [0.02, 0.3, 0.7, 0.98], method="lower")
        np.testing.assert_allclose((column[:, None] <= levels).mean(0), each.cdf(levels), atol=2e-3)
    np.testing.assert_allclose(space.to_user(space.from_user(points)), points, rtol=1e-9)


def test_correlated_and_singular_gaussians_keep_their_moments_and_support():
    measure = hj.Independent(hj.Gaussian([1, 2], COV), hj.Uniform(2, 5), hj.Gaussian(0, [[1, 2], [2, 4]]))
    space = space_for(as_measure(measure))
    points = space.to_user(space.draws(4096, 0))
    np.testing.assert_allclose(points.mean(0), [1, 2, 3.5, 0, 0], atol=2e-3)
    np.testing.assert_allclose(np.cov(points.T)[:3, :3], [[*COV[0], 0], [*COV[1], 0], [0, 0, 0.75]], atol=1e-2)
    np.testing.assert_allclose(points[:, 4], 2 * points[:, 3], atol=1e-12)
    np.testing.assert_allclose(space.to_user(space.from_user(points)), points, atol=1e-12)


def test_a_mixture_with_far_modes_is_evaluated_only_where_it_has_mass():
    means = np.array([[0.0, 0.0], [14.0, 0.0]])
    integrator = hj.Integrator(hj.GaussianMixture([3, 1], means, [COV / 4, COV / 4]))
    estimate = integrator.run(wave, 28)
    truth = 0.75 * gaussian_wave(means[0], COV / 4) + 0.25 * gaussian_wave(means[1], COV / 4)
    assert abs(estimate.mean - truth) < 3 * estimate.std < 0.01
    assert np.abs(integrator.points[:, None] - means).max(2).min(1).max() < 3.5


def test_many_weighted_rows():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(5000, 2))
    weights = rng.uniform(size=5000) * (rows[:, 0] > -1)
    integrator = hj.Integrator(hj.Empirical(rows + [1e9, 0], weights))
    estimate = integrator.run(lambda x: wave(x - [1e9, 0]), 14)
    assert abs(estimate.mean - np.average(wave(rows), weights=weights)) < 3 * estimate.std < 0.1
    assert len({*map(tuple, integrator.points)} & {*map(tuple, rows[weights > 0] + [1e9, 0])}) == 14


def test_scores_correct_draws_from_the_wrong_distribution():
    rows = np.random.default_rng(0).normal(1.0, 1.5, size=(300, 1))
    estimate = hj.integrate(lambda x: np.cos(x[0]), hj.Scored(rows, -rows), 12)
    assert abs(estimate.mean - np.exp(-0.5)) < 3 * estimate.std < 0.1 < abs(np.cos(rows).mean() - np.exp(-0.5))


def test_a_density_is_not_evaluated_far_out_in_its_tails():
    space = space_for(hj.Density(jax.scipy.stats.norm.logpdf, [0.0, 1.0]))
    with jax.enable_x64(True):
        kept = space.usable(np.array([[-7.0], [-4.1], [0.5], [4.3]]))  # the outer 2.5e-5 starts at 4.21
    np.testing.assert_array_equal(kept, [[-4.1], [0.5]])


def test_a_density_takes_the_users_own_points_and_is_needed_again_to_load(tmp_path):
    points = np.linspace(-3, 4, 14)
    measure = hj.Density(jax.scipy.stats.norm.logpdf, points)
    integrator = hj.Integrator(measure)
    integrator.tell(points, np.cos(points))
    estimate = integrator.estimate()
    assert abs(estimate.mean - np.exp(-0.5)) < 3 * estimate.std < 0.01
    integrator.save(tmp_path / "run")
    with pytest.raises(ValueError, match="holds code"):
        hj.Integrator.load(tmp_path / "run")
    assert hj.Integrator.load(tmp_path / "run", measure).estimate().mean == estimate.mean
