"""Scores can only help: they leave good draws alone, mend biased ones, and are refused if they cannot be right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from summaries import sharded

import herdjax as hj

ROWS, N = 1000, 40
NORMAL = np.random.default_rng(0).normal(size=(ROWS, 3))
BIASED = 0.5 + 1.3 * NORMAL  # for the scores of N(0, I)


def funnel():
    v = 3 * NORMAL[:, :1]
    x = np.exp(v / 2) * NORMAL[:, 1:]
    return np.c_[v, x], np.c_[-v / 9 - 1 + (x**2).sum(1, keepdims=True) * np.exp(-v) / 2, -x * np.exp(-v)]


def two_modes():
    x = NORMAL + np.where(np.arange(ROWS) % 10 == 3, 3, -3)[:, None] * [1, 0, 0]
    return x, np.c_[3 * (2 * special.expit(6 * x[:, 0] - np.log(9)) - 1) - x[:, 0], -x[:, 1:]]


@pytest.mark.parametrize("draw", [funnel, two_modes])
def test_draws_that_agree_with_their_scores_give_the_summary_that_they_would_alone(draw):
    draws, scores = draw()
    scored, plain = hj.compress(draws, N, scores=scores), hj.compress(draws, N)
    np.testing.assert_array_equal(scored.indices, plain.indices)
    np.testing.assert_array_equal(scored.weights, plain.weights)
    assert scored.quality(draws, scores=scores).effective_share == pytest.approx(1)


def test_scores_remove_burn_in():
    scale = np.array([1e-3, 1.0, 1e3])
    draws = (NORMAL + 30 * np.exp(-np.arange(ROWS) / 80)[:, None]) * scale
    summary = hj.compress(draws, N, scores=-draws / scale**2)
    assert np.all(draws.mean(0) / scale > 2)
    np.testing.assert_allclose(summary.expect(lambda x: x / scale), 0, atol=0.05)
    np.testing.assert_allclose(summary.expect(lambda x: (x / scale) ** 2), 1, atol=0.05)


def test_scores_remove_the_burn_in_of_several_chains():
    draws = NORMAL.reshape(4, -1, 3) + 20 * np.exp(-np.arange(ROWS // 4) / 25)[:, None]
    summary = hj.compress({"theta": draws}, N, scores={"theta": -draws}, chains=True)
    np.testing.assert_allclose(summary.expect(lambda draw: np.cos(draw["theta"])), np.exp(-0.5), atol=0.05)


@pytest.mark.parametrize("options", [{}, {"weighting": "equal"}, {"kernel": hj.Matern(0.5, 3.0), "weighting": "free"}])
def test_scores_remove_a_samplers_bias(options):
    summary = hj.compress(hj.Scored(BIASED, -BIASED), N, **options)
    np.testing.assert_allclose(summary.expect(lambda x: x), 0, atol=0.05)
    np.testing.assert_allclose(summary.expect(np.cos), np.exp(-0.5), atol=0.05)


def test_quality_measures_against_the_density_and_reports_the_effective_share():
    quality = hj.compress(BIASED, N, scores=-BIASED).quality(BIASED, scores=-BIASED)
    ratios = np.exp((stats.norm.logpdf(BIASED) - stats.norm.logpdf(BIASED, 0.5, 1.3)).sum(1))
    assert quality.effective_share == pytest.approx(ratios.mean() ** 2 / np.mean(ratios**2), rel=0.1)
    assert "effective share" in repr(quality)
    assert quality["means"].gain > 10
    assert quality["Stein discrepancy"].gain > 2
    assert hj.compress(BIASED, N).quality(BIASED, scores=-BIASED).gain < 0.5


def test_quality_is_not_taken_in_by_a_small_stein_discrepancy():
    draws, scores = funnel()
    rows = np.asarray(hj.herd(hj.IMQ(), hj.Scored(draws, scores), N).indices)
    quality = hj.Summary(draws[rows], np.full(N, 1 / N), rows, "equal", (ROWS,), False).quality(draws, scores=scores)
    assert draws[rows, 0].mean() > 1.5
    assert quality.gain < 0.5
    assert "Stein" not in repr(quality)


def bounded_below(bound):
    """Draws of N(0, I) whose second column is cut off, with scores that do not know it."""
    x = NORMAL.copy()
    x[:, 1] = stats.truncnorm(bound, np.inf).ppf(special.ndtr(x[:, 1]))
    return x, -x


@pytest.mark.parametrize(
    ("draws", "scores", "cause"),
    [
        (NORMAL, NORMAL * [-1, -1, 1], "column 2 have the wrong sign"),
        (NORMAL, -0.01 * NORMAL, "too small"),
        (NORMAL, -1e4 * NORMAL, "too large"),
        (NORMAL, 8 - NORMAL, "far from the draws"),
        (NORMAL, -NORMAL[::-1], "another order"),
        (*bounded_below(0.0), "column 1 ends abruptly"),
        (*bounded_below(-1.0), "column 1 ends abruptly"),  # a tilt could meet the identities here, and do harm
        (special.ndtr(NORMAL), np.zeros_like(NORMAL), "ends abruptly"),
    ],
)
def test_scores_that_cannot_describe_the_draws_are_refused_with_the_likely_cause(draws, scores, cause):
    with pytest.raises(ValueError, match=f"likely cause: [^.]*{cause}"):
        hj.compress(draws, N, scores=scores)


def test_biased_draws_with_edges_are_not_taken_for_a_bounded_parameter():
    draws = 9 * special.ndtr(NORMAL) - 4
    draws[:, 1:] = NORMAL[:, 1:]
    np.testing.assert_allclose(hj.compress(draws, N, scores=-draws).expect(lambda x: x**2), 1, atol=0.05)


def test_under_jit_vmap_and_grad_a_refusal_is_nan():
    def mean(shift, sign):
        summary = hj.compress(BIASED + shift, N, scores=sign * BIASED, weighting="equal")
        return summary.expect(lambda row: row[0]), summary.weights

    both = jax.jit(jax.vmap(jax.value_and_grad(mean, has_aux=True), (None, 0)))
    (means, weights), slopes = both(0.0, jnp.array([-1.0, 1.0]))
    assert float(means[0]) == pytest.approx(0, abs=0.05)
    assert float(slopes[0]) == pytest.approx(1)
    assert np.isnan(weights[1]).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_sharded_draws(wrap):
    draws = sharded(BIASED.astype(np.float32))
    summary = wrap(lambda x: hj.compress(x, ROWS, scores=-x))(draws)  # with every row kept, no search is compiled
    np.testing.assert_allclose(np.asarray(summary.weights) @ np.asarray(summary.data), 0, atol=0.05)


def test_the_numpyro_recipe_of_the_docs():
    numpyro = pytest.importorskip("numpyro")
    from numpyro.infer import MCMC, NUTS
    from numpyro.infer.util import unconstrain_fn

    def model():
        numpyro.deterministic("double", 2 * numpyro.sample("rate", numpyro.distributions.Gamma(3.0, 2.0)))

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=ROWS, progress_bar=False)
    mcmc.run(jax.random.key(0), extra_fields=("z_grad",))
    draws, scores = mcmc.get_samples(), jax.tree.map(jnp.negative, mcmc.get_extra_fields()["z_grad"])
    free = jax.vmap(lambda draw: unconstrain_fn(model, (), {}, draw))({name: draws[name] for name in scores})
    np.testing.assert_allclose(scores["rate"], 3 - 2 * np.exp(free["rate"]), atol=1e-4)

    summary = hj.compress(free, N, scores=scores)
    kept = jax.tree.map(lambda values: values[summary.indices], draws)
    np.testing.assert_allclose(kept["rate"], np.exp(summary.data["rate"]), rtol=1e-5)
    assert float(summary.average(kept)["double"]) == pytest.approx(3, abs=0.25)
