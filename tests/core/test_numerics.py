import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import rbf

import herdjax as hj
from herdjax.numerics import tiles
from herdjax.numerics.cholesky import Cholesky
from herdjax.numerics.totals import Side, cross_total, own_total
from herdjax.numerics.unstable import hoist

rng = np.random.default_rng(0)


def test_incremental_factor_equals_the_batch_one(wide):
    points, columns = rng.normal(size=(9, 2)), rng.normal(size=(2, 9))
    gram = rbf(points, points)

    def assert_factors(factor, kept):
        lower = np.linalg.cholesky(gram[np.ix_(kept, kept)])
        padded = np.eye(9)
        padded[: len(kept), : len(kept)] = lower
        whitened = np.linalg.solve(lower, columns[:, kept].T).T
        np.testing.assert_allclose(factor.upper.T, padded, atol=1e-11)
        np.testing.assert_allclose(factor.whitened, np.pad(whitened, [(0, 0), (0, 9 - len(kept))]), atol=1e-9)
        np.testing.assert_allclose(factor.products, whitened @ whitened.T, rtol=1e-9)

    factor, kept = Cholesky.empty(9, 2), []
    for start, size in ((0, 4), (4, 1), (5, 2), (7, 2)):
        block = np.arange(start, start + (1 if size == 1 else 4)) % 9
        own, ridge = gram[np.ix_(block, block)], np.zeros(len(block))
        factor = jax.jit(Cholesky.append)(factor, gram[block], own, ridge, columns[:, block], np.int32(size))
        kept += range(start, start + size)
        assert_factors(factor, kept)
    for position in (3, 0, 6, 2):
        factor = jax.jit(Cholesky.remove)(factor, position)
        del kept[position]
        assert_factors(factor, kept)


@pytest.mark.parametrize("count", [23, 3301])  # one tile, and five of which the last is padded
def test_tiled_sums_count_every_pair_once(count, wide, cpu):
    rows, weights = rng.normal(size=(count, 2)), rng.uniform(size=count)

    @jax.jit
    def sums(kernel, rows, weights):
        return tiles.weighted_sums(kernel, rows[:7], rows, weights), tiles.weighted_self_sums(kernel, rows, weights)

    some, every = sums(hj.RBF(), rows, weights)
    np.testing.assert_allclose(every, rbf(rows, rows) @ weights, rtol=1e-13)
    np.testing.assert_allclose(some, every[:7], rtol=1e-13)


def test_weighted_totals_and_their_gradients_are_those_of_the_whole_matrix(wide, monkeypatch):
    monkeypatch.setattr(tiles, "tile_side", lambda: 8)
    rows, weights = jnp.asarray(rng.normal(size=(29, 2))), jnp.asarray(rng.normal(size=29))
    used = np.arange(29) % 17 < 5  # leaves two whole tiles empty

    def in_tiles(kernel, rows, weights):
        few = Side(rows[:5] + 1, weights[:5])
        return own_total(kernel, Side(rows, weights)) + cross_total(kernel, few, Side(rows, jnp.asarray(used)))

    def whole(kernel, rows, weights):
        def gram(xs):
            return kernel.variance * jnp.exp(-(((xs[:, None] - rows[None]) / kernel.lengthscale) ** 2).sum(-1) / 2)

        return weights @ gram(rows) @ weights + weights[:5] @ gram(rows[:5] + 1) @ used.astype(float)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(hj.RBF(1.3), rows, weights) for f in (in_tiles, whole))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-13), found, expected)


@pytest.mark.parametrize(("offset", "outlier"), [(0, 0), (1e9, 0), (0, 1e8)])
def test_large_sums_are_accurate_wherever_the_rows_lie(offset, outlier, wide):
    rows = rng.normal(size=(2100, 5)) + offset
    rows[0] += outlier
    centred = rows - offset
    np.testing.assert_allclose(
        hj.kernel_mean(hj.RBF(), hj.Empirical(rows), rows[:100]), rbf(centred[:100], centred).mean(1), rtol=1e-11
    )


def test_kinked_kernel_is_exact_at_the_rows_themselves(wide):
    rows = rng.normal(size=(2100, 5))
    distances = np.linalg.norm(rows[:100, None] - rows[None], axis=2)
    means = hj.kernel_mean(hj.Matern(0.5), hj.Empirical(rows), rows[:100])
    np.testing.assert_allclose(means, np.exp(-distances).mean(1), rtol=1e-11)


@pytest.mark.parametrize("outlier", [0, 1e8])
def test_columns_in_many_dimensions(outlier, wide):
    rows = rng.normal(size=(7000, 20))
    rows[0] += outlier
    column = jax.jit(lambda kernel, rows: kernel.column(rows[1], rows))(hj.Matern(0.5, 4.0), rows)
    np.testing.assert_allclose(column, np.exp(-np.linalg.norm(rows - rows[1], axis=1) / 4), atol=1e-13)


@pytest.mark.usefixtures("cpu")
def test_gradient_of_a_large_sum_stores_no_matrix():
    rows = jnp.zeros((20_000, 3))
    gradient = jax.grad(lambda rows, scale: hj.mmd(hj.RBF(scale), hj.Empirical(rows), rows[:2000]), argnums=(0, 1))
    scratch = jax.jit(gradient).lower(rows, 1.0).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 8 * len(rows) ** 2 / 20


def test_hoist_leaves_only_the_varying_work():
    matrix = jnp.array([[2.0, 1.0], [1.0, 2.0]])
    hoisted = hoist(lambda x: jnp.linalg.cholesky(matrix) @ x, jnp.ones(2))
    assert "cholesky" not in str(jax.make_jaxpr(hoisted)(jnp.ones(2)))
    np.testing.assert_allclose(hoisted(jnp.array([1.0, 2.0])), np.linalg.cholesky(matrix) @ [1, 2], rtol=1e-6)
