"""The pool's two estimates, against sums over all the rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import herdjax as hj
from herdjax.compression.default_kernel import table_problem
from herdjax.compression.plan import Plan
from herdjax.compression.pool import pool_problem
from herdjax.compression.sampling import sample_distinct
from herdjax.compression.scaling import Scaling
from herdjax.numerics.arrays import sum_over_rows

ROWS = np.random.default_rng(0).gamma(3.0, size=(1500, 2))
MASSES = np.random.default_rng(1).dirichlet(np.ones(1500))


pytestmark = pytest.mark.usefixtures("wide")


def test_sample_weights_are_unbiased_whatever_the_rates_and_copies():
    rows = ROWS[np.arange(1500) ** 2 // 4000]  # early rows have many copies
    rates = MASSES * rows[:, 0] ** 2
    draw = jax.jit(jax.vmap(lambda seed: sample_distinct(jnp.asarray(rows), MASSES, rates, 200, seed)))
    indices, mass, weights = map(np.asarray, draw(np.arange(100, dtype=np.uint64)))
    assert all(len(np.unique(rows[some], axis=0)) == 200 for some in indices)
    np.testing.assert_allclose(mass[0], [MASSES[(rows == rows[i]).all(1)].sum() for i in indices[0]])
    estimates = np.sum(weights * rows[indices, 0], axis=1)
    assert estimates.mean() == pytest.approx(MASSES @ rows[:, 0], abs=0.4 * estimates.std())


@pytest.mark.parametrize("tabulated", [False, True])
def test_landmarks_cut_the_error_of_the_kernel_means(tabulated):
    @jax.jit
    def estimate(rows, masses):
        pool = sample_distinct(rows, masses, masses, 256, jnp.uint64(0))
        return pool, pool_problem(hj.RBF(2.0), rows, masses, pool, Plan(32, 256, 64, 0, tabulated), False).means

    pool, means = estimate(ROWS, MASSES)
    gram = np.exp(-cdist(ROWS[pool.indices], ROWS, "sqeuclidean") / 8)
    uncorrected = gram[:, pool.indices] @ pool.weights
    assert np.abs(means - gram @ MASSES).mean() < np.abs(uncorrected - gram @ MASSES).mean() / 100


def default_problem(rows, masses, tabulated, equal):
    """In NumPy or in JAX, as the arrays are. The pool is every row."""
    pool = sample_distinct(rows, masses, masses, len(rows), np.uint64(0))
    plan, importance = Plan(32, len(rows), 0, 0, tabulated), np.linspace(1, 0.5, rows.shape[1])
    return table_problem(rows, Scaling.of(rows, masses), masses, importance, pool, plan, 20.0, equal), pool.mass


@pytest.mark.parametrize(("dim", "equal"), [(2, True), (20, False)])  # the second is too wide for one fused pass
def test_every_route_to_the_default_kernel_gives_its_formula_and_its_means_are_exact(dim, equal):
    @jax.jit
    def routes(rows, masses):
        (kernel, sites, means), mass = default_problem(rows, masses, False, equal)
        blocks = kernel.pairwise(sites, sites), kernel.reduce_tile(sites, sites, lambda values: values)
        vectors = kernel.column(sites[3], sites), kernel.diagonal(sites), kernel.row_sums(sites, sites[:9], mass[:9])
        return kernel.parts(sites), kernel.joint, mass, blocks, (*vectors, means)

    rows, masses = np.random.default_rng(dim).gamma(3.0, size=(100, dim)), MASSES[:100] / MASSES[:100].sum()
    (x, f, u, s, _), joint, mass, blocks, vectors = jax.device_get(routes(rows, masses))
    gram = joint * np.exp(-cdist(x, x)) + f @ f.T + (u @ u.T) ** 2 + np.minimum(s[:, None], s[None]).sum(2)
    assert np.linalg.eigvalsh(gram).min() > 1e-4
    with np.errstate(all="ignore"):
        (table, positions, means), _ = default_problem(rows, masses, True, equal)
    assert isinstance(table.matrix, np.ndarray)
    table = jax.device_put(table)
    for block in (*blocks, table.pairwise(positions, positions)):
        np.testing.assert_allclose(block, gram, atol=1e-8)
    sums = gram[:, :9] @ mass[:9]
    found = *vectors, means, table.row_sums(positions, positions[:9], mass[:9])
    for vector, expected in zip(found, [gram[3], np.diag(gram), sums, gram @ mass, gram @ mass, sums], strict=True):
        np.testing.assert_allclose(vector, expected, atol=1e-8)


@pytest.mark.parametrize("compiler", [lambda function: function, jax.jit], ids=["NumPy", "JAX"])
def test_tiles_count_every_row_once(compiler):
    def moments(power, rows, masses):
        return masses @ rows**power, masses.sum()

    width = 2**20  # so that tiles are as short as they come, and the last of them overlaps
    sums, total = compiler(lambda rows, masses: sum_over_rows(moments, 2, (rows,), masses, width))(ROWS, MASSES)
    np.testing.assert_allclose(sums, MASSES @ ROWS**2, rtol=1e-12)
    assert total == pytest.approx(1, abs=1e-12)
