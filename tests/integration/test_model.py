"""The fitter, conditioning and the kernels of `integrate`, against dense NumPy and brute force."""

import itertools
import math

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.polynomial import hermite_e, legendre
from scipy import optimize, stats

import herdjax as hj
from herdjax.embeddings import Target
from herdjax.gp.fitting import newton
from herdjax.integration.ensemble import Ensemble
from herdjax.integration.models import model as gp_model
from herdjax.integration.models.families import InteractingFamily, PolynomialFamily, ProductFamily
from herdjax.integration.models.fits import standardised
from herdjax.integration.models.interactions import _SHARED
from herdjax.integration.models.marginals import Marginals
from herdjax.integration.models.model import Candidate, Model
from herdjax.integration.spaces import space_for
from herdjax.measures import Uniform, as_measure

pytestmark = pytest.mark.usefixtures("wide")

POINTS = np.random.default_rng(0).uniform(size=(20, 2))
VALUES = standardised((np.abs(POINTS - 0.4).sum(1) + 0.03 * np.random.default_rng(1).normal(size=20))[:, None]).values
FAMILY = ProductFamily(np.full(2, 0.3), 1.5)


@pytest.fixture(params=[None, "fit", np.array([0.02])], ids=["exact", "fitted noise", "known noise"])
def noise(request):
    return request.param


@pytest.fixture
def model(noise, wide):
    return Model(Candidate(FAMILY, np.positive, Uniform([0, 0], 1)), POINTS, VALUES, 0, noise)


def matern(xs, ys, log_params):
    z = 3**0.5 * np.abs(xs[:, None] - ys) / np.exp(log_params[:2])
    return ((1 + z) * np.exp(-z)).prod(2)


def covariance(model):
    return matern(POINTS, POINTS, model.log_params) + model.noise * np.eye(20)


def kriging(matrix, cross):
    """The weights and the Lagrange multiplier, from the bordered system."""
    ones = np.ones((len(matrix), 1))
    solution = np.linalg.solve(np.block([[matrix, ones], [ones.T, 0]]), np.append(cross, 1))
    return solution[:-1], solution[-1]


def test_the_fit_ends_near_the_mode_of_the_dense_posterior_and_at_it_given_the_time(model, noise, monkeypatch):
    def recorded(*arguments):
        priors.append(arguments[4])
        return newton(*arguments)

    known, priors = 0.02 if isinstance(noise, np.ndarray) else None, []
    monkeypatch.setattr(gp_model, "_NEWTON_TOLERANCE", 1e-9)
    monkeypatch.setattr(gp_model, "newton", recorded)
    patient = Model(model.candidate, POINTS, VALUES, 0, noise)
    centre, spread = priors[0].centre, np.linalg.inv(priors[0].precision)

    def loss(log_params):
        contrasts = np.diff(np.eye(20), axis=0)  # differences do not see the constant mean
        dense = matern(POINTS, POINTS, log_params) + (noise is not None) * np.exp(log_params[2]) * np.eye(20)
        matrix, differences = contrasts @ dense @ contrasts.T, contrasts @ VALUES[:, 0]
        squares = differences @ np.linalg.solve(matrix, differences)
        amplitude = known / np.exp(log_params[2]) if known else squares / 19
        prior = stats.multivariate_normal.logpdf(log_params, centre, spread)
        return (np.linalg.slogdet(amplitude * matrix)[1] + squares / amplitude) / 2 - prior

    best = optimize.minimize(loss, centre, method="Nelder-Mead")
    quick, slow = (np.append(each.log_params, np.log(each.noise or np.exp(centre[2]))) for each in (model, patient))
    assert loss(quick) - best.fun < 0.3
    np.testing.assert_allclose(slow, best.x, atol=0.01)


def test_leave_one_out_residuals_are_those_of_refitting(model):
    matrix, residuals = covariance(model), model.conditioned.loo_residuals(VALUES)
    for left_out in (0, 7, 19):
        rest = np.arange(20) != left_out
        weights, _ = kriging(matrix[rest][:, rest], matrix[left_out, rest])
        assert residuals[left_out] == pytest.approx(VALUES[left_out] - weights @ VALUES[rest], abs=1e-6)


def test_predictions_are_those_of_kriging(model):
    new = np.array([[0.3, 0.9], [1.5, -0.2]])
    (means,), (variances,) = model.predict(new, [0])
    crosses = matern(new, POINTS, model.log_params)
    solved = [kriging(covariance(model), cross) for cross in crosses]
    weights, multipliers = map(np.array, zip(*solved, strict=True))
    expected = matern(new, new, model.log_params) - weights @ crosses.T - multipliers[:, None]
    np.testing.assert_allclose(means, weights @ VALUES[:, 0], atol=1e-6)
    np.testing.assert_allclose(variances, model.amplitude * expected.diagonal(), rtol=1e-5)
    np.testing.assert_allclose(
        model.conditioned.covariance(crosses.T, model.kernel_matrix(new, new)), expected, atol=1e-8
    )


def test_the_integral_is_that_of_the_predictions(model):
    nodes, masses = legendre.leggauss(100)
    grid = np.array(list(itertools.product((nodes + 1) / 2, repeat=2)))
    expected = np.outer(masses, masses).ravel() / 4 @ model.predict(grid, [0])[0][0]
    assert model.integral.weights @ VALUES[:, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("nu", [0.5, 1.5, math.inf])
def test_the_interacting_kernel_has_the_embeddings_of_a_fine_grid(nu):
    log_params, masses = np.array([-0.5, 0.3, 0.1, 0.4]), np.array([0.7, 0.29, 0.01])
    kernel = InteractingFamily(np.ones(3), nu).base(log_params)
    target = Target(kernel, Marginals(1, 1, np.arange(3.0)[None], masses[None]))
    middles = (np.arange(1500) + 0.5) / 1500
    rules = [(middles, 1 + 0 * middles), (14 * middles - 7, stats.norm.pdf(14 * middles - 7)), (np.arange(3), masses)]

    def factor(distance):
        z = 3**0.5 * distance
        plain = {0.5: np.exp(-distance), 1.5: (1 + z) * np.exp(-z), math.inf: np.exp(-(distance**2) / 2)}[nu]
        return 1 + (plain - 1) / (1 + np.exp(-0.4))

    point, mean, norm = np.array([0.2, -1.3, 2.0]), 1, 1
    for x, (nodes, weights), lengthscale in zip(point, rules, np.exp(log_params), strict=False):
        mean *= np.average(factor(abs(nodes - x) / lengthscale), weights=weights)
        norm *= weights @ factor(abs(nodes[:, None] - nodes) / lengthscale) @ weights / weights.sum() ** 2
    assert jax.jit(Target.means)(target, point[None])[0] == pytest.approx(mean, rel=1e-4)
    assert jax.jit(Target.squared_norm)(target) == pytest.approx(norm, rel=1e-4)


def test_the_polynomial_kernel_sums_over_every_set_of_inputs():
    rng = np.random.default_rng(0)
    kernel, (x, y) = PolynomialFamily(np.ones(4)).base(rng.normal(0, 0.3, 14)), rng.normal(size=(2, 4, 8))
    factors = (kernel.variances * x * y).sum(1)
    sets = (each for size in range(2, 5) for each in itertools.combinations(factors, size))
    expected = sum(math.prod(each) * (kernel.higher if len(each) > 2 else 1) for each in sets)
    for degree, roots in enumerate(np.sqrt(kernel.alone).T, start=1):
        covariance = np.outer(roots, roots) * (np.eye(4) + _SHARED * (degree % 2 == 0))
        expected += x[:, degree - 1] @ covariance @ y[:, degree - 1]
    expected /= kernel.unit
    assert kernel.evaluate(x.ravel(), y.ravel()) == pytest.approx(float(expected), rel=1e-12)


def test_the_polynomials_are_legendres_and_hermites():
    sites = space_for(as_measure([stats.uniform(), stats.norm()])).model_sequences[1][0].sites(np.array([[0.8, 1.7]]))
    degrees = range(1, 9)
    uniform = [legendre.legval(0.6, np.eye(9)[p]) * (2 * p + 1) ** 0.5 for p in degrees]
    normal = [hermite_e.hermeval(1.7, np.eye(9)[p]) / math.factorial(p) ** 0.5 for p in degrees]
    np.testing.assert_allclose(sites[0], uniform + normal, atol=1e-4)


@pytest.mark.parametrize(("transform", "log_wins"), [(np.exp, True), (np.positive, False)])
def test_evidence_picks_the_scale_that_the_values_were_made_on(transform, log_wins):
    points = stats.qmc.Sobol(2, rng=0).random(32)
    values = transform(3 * np.sin(5 * points[:, :1]) * np.cos(4 * points[:, 1:]) + 3.05)
    ensemble = Ensemble(space_for(Uniform([0, 0], 1)), points, values.T, 0.0, np.abs(values).max(0))
    plain, *warped = (
        max(member.log_evidence[0] for member in group.each(group.fits.first))
        for group in (ensemble.plain, *ensemble.warped)
    )
    assert (max(warped) > plain) == log_wins


def test_the_memory_check_covers_what_the_compiler_allots_to_the_fitter(monkeypatch):
    def measured(*arguments):
        sizes.append(eqx.filter_jit(fit.__wrapped__).lower(*arguments).compile().compiled.memory_analysis())
        return fit(*arguments)

    fit, sizes, points = gp_model._slopes, [], np.random.default_rng(0).uniform(size=(128, 6))
    monkeypatch.setattr(gp_model, "_slopes", measured)
    Model(
        space_for(Uniform(np.zeros(6), 1)).model_sequences[0][0],
        points,
        standardised(points[:, :1] ** 3).values,
        0,
        None,
    )
    previous = hj.set_memory_limit(sizes[0].temp_size_in_bytes)
    try:
        with pytest.raises(ValueError, match="memory limit"):
            hj.Integrator(Uniform(np.zeros(6), 1), budget=128)
    finally:
        hj.set_memory_limit(previous)
