import json

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import special

import herdjax as hj
from herdjax.embeddings.stein import Stein

DRAWS = np.random.default_rng(8).normal(size=(400, 2))


def standard_normal(x):
    return -(x**2).sum() / 2


def test_stein_kernel_against_mpmath(wide):
    x, y, x_score, y_score = [0.3, -0.2], [1.0, 0.5], [0.7, 1.1], [-0.4, 2.0]

    def base(*both):
        return 2 * (1 + (both[0] - both[2]) ** 2 / 0.25 + (both[1] - both[3]) ** 2 / 4) ** -0.7

    def derivative(*which):
        return mpmath.diff(base, x + y, [int(i in which) for i in range(4)])

    terms = (
        derivative(i, i + 2)
        + x_score[i] * derivative(i + 2)
        + y_score[i] * derivative(i)
        + x_score[i] * y_score[i] * derivative()
        for i in range(2)
    )
    assert Stein(hj.IMQ([0.5, 2], 2, 0.7))(x + x_score, y + y_score) == pytest.approx(float(sum(terms)), rel=1e-12)


@pytest.mark.parametrize(
    "base", [hj.RBF([0.7, 1.5]), hj.Matern(1.5), hj.IMQ() + hj.ProductMatern(2.5)], ids=["rbf", "matern", "sum"]
)
def test_fast_forms_match_automatic_differentiation(base, wide):
    @jax.jit
    def forms(kernel, sites):
        few = sites[:4]
        sums = kernel.reduce_tile(sites[:200], sites, lambda values: values.sum(1))
        return hj.Kernel.pairwise(kernel, few, sites), kernel.pairwise(few, sites), kernel.diagonal(few), sums[:4]

    expected, pairwise, diagonal, sums = forms(Stein(base), np.hstack([DRAWS, np.sin(DRAWS)]))
    np.testing.assert_allclose(pairwise, expected, atol=1e-11, equal_nan=False)
    np.testing.assert_allclose(diagonal, np.diagonal(expected), atol=1e-11)
    np.testing.assert_allclose(sums, expected.sum(1), atol=1e-6)


def test_discrepancy_vanishes_only_for_the_true_density(wide):
    nodes, weights = special.roots_hermitenorm(60)
    weights /= weights.sum()
    assert hj.mmd(hj.RBF(), hj.Density(standard_normal, nodes), nodes, weights) < 1e-7
    # For a shift δ the score is off by δ everywhere, so the squared discrepancy is δ² E k(X, X′).
    shifted = hj.mmd(hj.RBF(), hj.Density(standard_normal, nodes), nodes + 0.5, weights)
    assert shifted == pytest.approx(0.5 * 3**-0.25, rel=1e-9)


def test_weights_remove_the_bias_of_bad_draws():
    draws = 1.5 * DRAWS + 1
    measure = hj.Scored(draws, -draws)
    rule = hj.sbq(hj.IMQ(2.0), measure, 60)
    np.testing.assert_allclose(rule.integrate(lambda x: jnp.stack([x, x**2])), [[0, 0], [1, 1]], atol=0.05)
    assert hj.mmd(hj.IMQ(2.0), measure, rule) == pytest.approx(float(rule.mmd_history[-1]), rel=1e-3)
    with pytest.raises(ValueError, match="must be a Rule chosen from them"):
        hj.mmd(hj.IMQ(2.0), hj.Scored(DRAWS, -DRAWS), rule)


def test_stein_points_leave_their_seeds():
    measure = hj.Density(standard_normal, [[3.0, 3.0]])
    rule = hj.herd(hj.IMQ(), measure, 40)
    refined = hj.refine(hj.IMQ(), measure, rule)
    np.testing.assert_allclose(refined.integrate(lambda x: jnp.stack([x, x**2])), [[0, 0], [1, 1]], atol=0.15)
    assert hj.mmd(hj.IMQ(), measure, refined) < rule.mmd_history[-1] < 0.2


def test_gradient_in_a_parameter_that_log_prob_closes_over():
    def discrepancy(mean):
        return hj.mmd(hj.RBF(), hj.Density(lambda x: standard_normal(x - mean), [0.0]), [1.0]) ** 2

    # For one point the squared discrepancy is 1 + score².
    assert jax.jit(jax.grad(discrepancy))(0.25) == pytest.approx(-1.5)


def test_log_prob_may_read_a_changing_variable_and_carry_float32():
    settings, start = {"mean": 0.0}, jnp.zeros(())

    def log_prob(x):
        return jax.lax.fori_loop(0, 1, lambda _, total: total + standard_normal(x - settings["mean"]), start)

    measure = hj.Density(log_prob, [0.0])
    assert hj.mmd(hj.RBF(), measure, [1.0]) ** 2 == pytest.approx(2)
    settings["mean"] = 3.0
    assert hj.mmd(hj.RBF(), measure, [1.0]) ** 2 == pytest.approx(5)


def test_no_point_goes_where_the_density_is_zero():
    gamma = hj.Density(lambda x: (2 * jnp.log(x) - x).sum(), [1.0, 3.0, 5.0])
    assert hj.herd(hj.IMQ(), gamma, 20).points.min() > 0


def test_published_thinning_orders(reference_data):
    folder = reference_data / "stein_thinning"
    draws, scores = (np.loadtxt(folder / name, delimiter=",") for name in ("smp.csv", "scr.csv"))
    spread = np.abs(draws - draws.mean(0)).mean(0)
    expected = json.loads((folder / "expected.json").read_text())
    for exponent in (0.5, 0.75):
        rule = hj.herd(hj.IMQ(exponent=exponent), hj.Scored(draws / spread, scores * spread), 40)
        assert rule.indices.tolist() == expected[f"thin_40_beta_-{exponent}"]
    case = json.loads((reference_data / "coreax/expected.json").read_text())["stein_thinning"]
    measure = hj.Scored(case["x"], -np.array(case["x"]))
    assert hj.herd(hj.IMQ(), measure, 10).indices.tolist() == case["repeats"]
    assert hj.herd(hj.IMQ(), measure, 10, search=hj.Pool(unique=True)).indices.tolist() == case["unique"]
