"""`Transformed`, `Periodic`, other libraries' distributions, and the rules that stand in for formulas."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import herdjax as hj
from herdjax.measures import as_measure
from herdjax.measures.families import FAMILIES
from herdjax.numerics.quantiles import beta_quantile, gamma_quantile, student_quantile

ONE_PARAMETER = "Exponential", "HalfCauchy", "HalfNormal"


@pytest.mark.parametrize(
    ("quantile", "family", "parameters"),
    [
        (gamma_quantile, stats.gamma, [[0.02, 0.7, 3.0, 900.0]]),
        (beta_quantile, stats.beta, [[0.1, 2.0, 80.0, 1.0], [0.1, 5.0, 0.2, 3e3]]),
        (student_quantile, stats.t, [[0.6, 1.0, 7.0, 200.0]]),
    ],
)
def test_quantiles_and_their_derivatives_are_scipys(quantile, family, parameters, wide):
    z, (first, *rest) = np.array([[-5.0], [-0.7], [0.2], [4.5]]), np.array(parameters)

    def truth(first):
        return np.where(z < 0, family.ppf(special.ndtr(z), first, *rest), family.isf(special.ndtr(-z), first, *rest))

    value, slope = jax.jvp(lambda first: quantile(jnp.asarray(z), first, *rest), [first], [first])
    np.testing.assert_allclose(value, truth(first), rtol=1e-8, atol=1e-300)
    np.testing.assert_allclose(slope, (truth(first * 1.00001) - truth(first * 0.99999)) / 2e-5, rtol=1e-4, atol=1e-9)


# A measure of one parameter, and E[X₀²] as a function of that.
SQUARES = {
    "normal": (lambda a: dist.Normal(a, 2 * a), lambda a: 5 * a**2),
    "multivariate normal": (lambda a: dist.MultivariateNormal(jnp.zeros(2), a * jnp.eye(2) + 0.5), lambda a: a + 0.5),
    "log-normal": (lambda a: dist.LogNormal(a / 4, 0.2), lambda a: jnp.exp(a / 2 + 0.08)),
    "gamma": (lambda a: dist.Gamma(a, 2.0), lambda a: a * (a + 1) / 4),
    "beta": (lambda a: dist.Beta(a, 2.0).expand([2]).to_event(), lambda a: a * (a + 1) / (a + 2) / (a + 3)),
    "student": (lambda a: dist.StudentT(5 * a, 0.0, a), lambda a: a**2 * 5 * a / (5 * a - 2)),
    "dirichlet": (lambda a: dist.Dirichlet(jnp.array([a, 1, 1])), lambda a: a * (a + 1) / (a + 2) / (a + 3)),
    "half-normal": (lambda a: dist.HalfNormal(a), lambda a: a**2),
    "by quantiles": (lambda a: dist.TruncatedNormal(0.0, a, low=0.0), lambda a: a**2),
    "distrax": (lambda a: pytest.importorskip("distrax").Normal(a, 1.0), lambda a: a**2 + 1),
    "closure": (lambda a: hj.Transformed(hj.Uniform(), lambda u: a * u), lambda a: a**2 / 3),
    "beside scipy": (lambda a: {"x": dist.Normal(a, 1.0), "y": stats.gamma(2), "z": 3}, lambda a: a**2 + 1),
}


@pytest.mark.parametrize(("measure", "truth"), SQUARES.values(), ids=SQUARES)
def test_gradients_reach_traced_parameters(measure, truth):
    found = jax.jit(jax.value_and_grad(lambda a: hj.cubature(measure(a), 64).integrate(lambda x: x[0] ** 2)))(3.0)
    np.testing.assert_allclose(found, jax.value_and_grad(truth)(3.0), rtol=0.02)


def test_gradients_pass_through_selection_and_the_mmd():
    def both(a):
        measure = dist.Gamma(a, 2.0)
        return jnp.array([hj.sbq(hj.RBF(), measure, 12).integrate(jnp.sum), hj.mmd(hj.RBF(), measure, [1.0, 2.0])])

    above, below = (hj.mmd(hj.RBF(), stats.gamma(a, scale=0.5), [1.0, 2.0]) for a in (3.51, 3.49))
    np.testing.assert_allclose(jax.jacrev(both)(3.5), [0.5, (above - below) / 0.02], rtol=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hj.cubature(dist.LKJ(3), 8), "a LKJ, has no quantile function"),
        (lambda: hj.cubature({"k": dist.Geometric(0.3)}, 8), r"measure\['k'\], a Geometric"),
        (lambda: jax.grad(lambda a: hj.cubature(dist.Poisson(a), 8).points.sum())(2.0), "Poisson, is discrete"),
        (lambda: jax.jit(lambda a: hj.integrate(np.sum, dist.Gamma(a), 8).mean)(2.0), "cannot be traced"),
        (lambda: jax.jit(lambda a: hj.Copula([stats.norm()] * 2, a).dim)(0.5), "cannot be traced"),
        (lambda: hj.Transformed(jnp.exp, hj.Gaussian()), "a measure first"),
    ],
)
def test_what_has_no_usable_map_is_refused_by_name(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def hierarchy(x):
    return {"tau": x["tau"], "theta": x["tau"] * x["z"]}


@pytest.mark.slow
def test_a_transformed_study_takes_its_own_points_and_continues_from_a_file(tmp_path):
    measure = hj.Transformed({"tau": stats.lognorm(0.4), "z": hj.Gaussian([0.0])}, hierarchy)

    def f(x):
        return np.cos(x["theta"][..., 0] / x["tau"]) + np.log(x["tau"]) ** 2

    study = hj.Integrator(measure)
    study.tell(own := {"tau": 1.7, "theta": np.array([-0.4])}, f(own))
    with pytest.raises(ValueError, match="outside the measure's support"):
        study.tell({"tau": -1.0, "theta": [0.0]}, 1.0)
    study.run(f, 16, checkpoint=tmp_path / "run")
    estimate = pickle.loads(pickle.dumps(hj.Integrator.load(tmp_path / "run", measure))).run(f, 32)
    assert abs(estimate.mean - np.exp(-0.5) - 0.16) < 3 * estimate.std < 0.01
    predict = estimate.integrator.surrogate().predict
    slope = jax.grad(lambda theta: predict({"tau": 1.2, "theta": theta}).mean)(jnp.array([0.6]))
    assert slope[0] == pytest.approx(-np.sin(0.5) / 1.2, abs=0.01)


def test_a_transform_without_an_inverse_is_integrated_over_draws():
    squares = hj.Transformed(hj.Gaussian(np.zeros(3)), lambda z: jnp.array([z[0] ** 2 + z[1] ** 2, jnp.floor(z[2])]))
    estimate = hj.integrate(lambda x: np.exp(-x[0] / 2) + 0.1 * x[1], squares, 32)
    assert abs(estimate.mean - 0.45) < 3 * estimate.std < 0.05


def test_a_prior_on_the_unit_cube():
    prior = hj.Transformed(hj.Uniform([0, 0], 1), lambda u: jnp.array([2 * jax.scipy.special.ndtri(u[0]), 10 * u[1]]))
    result = hj.evidence(lambda x: stats.norm.logpdf(x, [7, 3], 0.05).sum(), prior, 100)
    assert result.converged
    assert result.log_evidence.mean == pytest.approx(stats.norm.logpdf(7, 0, np.hypot(2, 0.05)) + np.log(0.1), abs=0.02)


def test_a_circle_has_no_seam():
    estimate = hj.integrate(
        lambda x: np.cos(2 * x["angle"] + 1) * x["r"], {"angle": hj.Periodic(0, 2 * np.pi), "r": stats.uniform()}, 32
    )
    assert abs(estimate.mean) < 3 * estimate.std < 1e-4
    predicted = estimate.integrator.surrogate().predict({"angle": np.array([-0.01, 0.01, 7.0]), "r": np.full(3, 0.5)})
    np.testing.assert_allclose(predicted.mean, np.cos(2 * np.array([-0.01, 0.01, 7.0]) + 1) / 2, atol=1e-3)


@pytest.mark.parametrize(
    ("kernel", "distribution", "error"),
    [
        (hj.RBF(0.1), stats.gamma(2), 1e-7),
        (hj.Matern(1.5), stats.beta(0.5, 2), 1e-7),
        (hj.Matern(0.5), stats.t(3), 1e-5),
        (hj.Brownian(), stats.norm(), 1e-5),
    ],
)
def test_the_rule_in_one_dimension_is_as_accurate_as_the_docs_say(kernel, distribution, error, wide):
    at = jax.jit(lambda y: kernel(jnp.array([0.6]), jnp.array([y])))
    truth = integrate.quad(lambda u: at(distribution.ppf(u)), 0, 1, points=distribution.cdf([0, 0.6]), epsabs=1e-9)[0]
    assert hj.kernel_mean(kernel, distribution, [0.6])[0] == pytest.approx(truth, abs=error)


@pytest.mark.parametrize("dim", [2, 10])
def test_the_rule_in_several_dimensions_is_as_accurate_as_the_docs_say(dim):
    points, kernel = np.random.default_rng(0).normal(size=(8, dim)), hj.RBF(dim**0.5)
    found = hj.kernel_mean(kernel, hj.Transformed(hj.Gaussian(np.zeros(dim)), lambda z: z + 1), points)
    np.testing.assert_allclose(found, hj.kernel_mean(kernel, hj.Gaussian(np.ones(dim)), points), atol=3e-4)


def test_refined_points_stay_in_the_support():
    rule = hj.refine(hj.RBF(3.0), stats.expon(), hj.Rule(np.linspace(0.1, 2, 6), weighting="sum_to_one"))
    assert rule.points.min() >= 0


def test_a_mixture_with_no_formula_for_its_pairs():
    mixture = hj.Mixture([1, 1], [hj.Uniform([0, 0], 1), hj.Gaussian(0, [[2, 1], [1, 2]])])
    estimate = hj.integrate(lambda x: np.cos(x[0]), mixture, 32)
    assert abs(estimate.mean - (np.sin(1) + np.exp(-1)) / 2) < 3 * estimate.std < 0.05


def test_rare_levels_of_a_transformed_measure_keep_their_mass():
    measure = hj.Transformed([stats.bernoulli(0.3), stats.bernoulli(3e-6)], lambda x: x[0] + 1e6 * x[1])
    assert hj.integrate(np.sum, measure, 8).mean == pytest.approx(3.3)


def test_bq_counts_the_error_of_the_rule():
    measure, x = hj.Transformed(hj.Gaussian(np.zeros(5)), lambda z: z.sum() / 5**0.5), np.linspace(-6, 6, 30)
    estimate = hj.bq(hj.RBF(), measure, x, np.exp(-(x**2) / 2))
    assert abs(estimate.mean - 0.5**0.5) < estimate.std < 0.002


def test_names_are_matched_or_refused():
    named = {"a": stats.norm(), "b": stats.norm(3)}
    assert hj.mmd(hj.RBF(), named, {"b": [3.0], "a": [0.5]}) == hj.mmd(hj.RBF(), named, [[0.5, 3.0]])
    with pytest.raises(ValueError, match="same names"):
        hj.Mixture([1, 1], [named, dict(reversed(named.items()))])


def test_a_mixture_of_scipy_priors_has_a_narrow_posterior():
    parts = stats.gamma(2), stats.expon()
    result = hj.evidence(lambda x: stats.norm.logpdf(x[0], 2, 1e-3), hj.Mixture([1, 3], parts), 100)
    assert result.converged
    assert result.log_evidence.mean == pytest.approx(np.log(parts[0].pdf(2) / 4 + 0.75 * parts[1].pdf(2)), abs=0.01)


def test_a_rare_level_keeps_its_mass_beside_a_traced_parameter():
    def loss(mean):
        return hj.cubature([stats.bernoulli(0.001), dist.Normal(mean, 1.0)], 32).integrate(lambda x: x[0] * x[1])

    assert jax.jit(jax.grad(loss))(1.0) == pytest.approx(0.001, rel=1e-4)


@pytest.mark.parametrize("wrap", [lambda q: q, lambda q: {"z": q}], ids=["alone", "named"])
def test_a_draw_with_several_axes_keeps_its_shape(wrap):
    means = jnp.arange(6.0).reshape(3, 2)

    def f(point):
        return (jax.tree.leaves(point)[0] ** 2).sum(-1)

    def loss(means):
        return hj.expect(f, wrap(dist.Normal(means, 1.0).to_event(1)), 32, key=0).mean

    np.testing.assert_allclose(loss(means), (means**2).sum(1) + 2, rtol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda means: loss(means).sum())(means), 2 * means, atol=1e-4)
    transposed = hj.Transformed(wrap(dist.Normal(means, 1.0)), lambda point: jax.tree.leaves(point)[0].T)
    np.testing.assert_allclose(hj.expect(lambda x: x, transposed, 32, key=0).mean, means.T, atol=1e-5)


@pytest.mark.slow
def test_a_study_takes_and_gives_a_matrix_in_its_shape():
    study = hj.Integrator({"w": dist.Normal(jnp.arange(4.0).reshape(2, 2), 1.0)})
    points = study.ask(24)
    study.tell(points, points["w"][:, 1, 0])
    surrogate = study.surrogate()
    assert surrogate.sobol(groups={"corner": ["w[1, 0]"]}).total.mean["corner"] == pytest.approx(1, abs=1e-3)
    for predict in (surrogate.predict, jax.jit(surrogate.predict)):
        assert predict({"w": np.array([[0, 1], [2.5, 3]])}).mean == pytest.approx(2.5, abs=1e-3)


def test_a_transform_gets_integers_as_f_does():
    choices = {
        "k": dist.Categorical(np.array([0.2, 0.3, 0.5])),
        "pair": dist.Categorical(np.array([0.5, 0.5])).expand([2]),
    }
    rule = hj.cubature(hj.Transformed(choices, lambda x: jnp.array([1.0, 2.0, 6.0])[x["k"]] + x["pair"].sum()), 12)
    assert rule.weights @ rule.points[:, 0] == pytest.approx(4.8)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.quantile])
def test_traced_quantiles_are_those_of_the_library(name, wide):
    parameters, z = (
        [3.0, 0.7, 1.5][: 3 if name == "StudentT" else 1 if name in ONE_PARAMETER else 2],
        np.array([-2, 0.1, 3]),
    )
    points = FAMILIES[name].quantile(*parameters, z)
    np.testing.assert_allclose(getattr(dist, name)(*parameters).cdf(points), special.ndtr(z), rtol=1e-6)
    own = as_measure(getattr(dist, name)(*parameters)).charts()[0].chart
    np.testing.assert_allclose(own.at_deviates(z), points, rtol=1e-7)
