"""JAX's other modes: strict promotion, other generators and export."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import herdjax as hj

POINTS = np.random.default_rng(0).normal(size=(12, 2))
NORMAL = hj.Gaussian(0.0, 1.0)


def mixture(scale):
    return hj.GaussianMixture([scale, 1], POINTS[:2], 1)


def by_weights(scale):
    return hj.bq(hj.Matern(1.7, scale), mixture(scale), POINTS, np.arange(12)).mean


def by_selection(scale):
    return hj.sbq(hj.RBF(scale), mixture(scale), 4).integrate(lambda x: (x**2).sum().astype("float16"))


# name: a function of one positive number
STRICT = {
    "gradient of bq": jax.grad(by_weights),
    "gradient of sbq": jax.grad(lambda scale: by_selection(scale).astype(float)),
    "stein": lambda scale: hj.mmd(hj.IMQ(scale), hj.Density(lambda x: -x @ x, POINTS), POINTS),
    "sample": lambda scale: hj.Empirical(jnp.arange(3), [scale, jnp.int32(1), 2]).sample(3),
}


@pytest.mark.parametrize("name", STRICT)
def test_strict_dtype_promotion_is_accepted(name, x64):
    with jax.numpy_dtype_promotion("strict"):  # it raises while tracing, so nothing need be compiled
        result = jax.eval_shape(STRICT[name], 1.5)
    assert result.dtype == (np.float64 if x64 else np.float32)


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_keys_of_any_generator_typed_or_raw(generator):
    with jax.default_prng_impl(generator):
        keys = [*map(jax.random.key, range(3)), *jax.random.split(jax.random.key(0), 3)[1:]]
        draws = [NORMAL.sample(1, key).item() for key in keys]
        assert len(set(draws)) == len(keys)
        assert NORMAL.sample(1, jax.random.PRNGKey(1)).item() == draws[1]
        np.testing.assert_allclose(jax.vmap(lambda key: NORMAL.sample(1, key))(jnp.stack(keys)).ravel(), draws, 1e-6)


def test_every_word_of_a_long_key_counts():
    assert len({NORMAL.sample(1, key).item() for key in np.eye(5, 4, dtype=np.uint32)}) == 5


def test_an_exported_function_takes_and_returns_rules_and_estimates():
    def reweighted(rule):
        weights = hj.bq_weights(hj.RBF(), NORMAL, rule)
        return hj.Rule(rule.points, weights, "sum_to_one"), hj.bq(hj.RBF(), NORMAL, rule, rule.points[:, 0])

    rule = hj.Rule(jnp.array([-1.0, 0.0, 2.0]), indices=jnp.arange(3))
    stored = jax.export.export(jax.jit(reweighted))(rule).serialize()
    results = jax.export.deserialize(stored).call(rule)
    assert results[0].weighting == "sum_to_one"
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, equal_nan=False), results, reweighted(rule))
