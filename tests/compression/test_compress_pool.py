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
from herdjax.compression.scaling import standardize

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
        return pool, pool_problem(hj.RBF(2.0), rows, masses, pool, Plan(256, 64, 0, tabulated)).means

    pool, means = estimate(ROWS, MASSES)
    gram = np.exp(-cdist(ROWS[pool.indices], ROWS, "sqeuclidean") / 8)
    uncorrected = gram[:, pool.indices] @ pool.weights
    assert np.abs(means - gram @ MASSES).mean() < np.abs(uncorrected - gram @ MASSES).mean() / 100


@pytest.mark.parametrize(("tabulated", "equal"), [(False, True), (True, False)])
def test_the_default_kernel_is_positive_definite_and_its_means_are_exact(tabulated, equal):
    @jax.jit
    def problem(rows, masses):
        pool = sample_distinct(rows, masses, masses, 100, jnp.uint64(0))
        standardized = standardize(rows, masses).rows
        plan = Plan(100, 100, 0, tabulated)
        found = table_problem(rows, standardized, masses, jnp.array([1, 0.5]), pool, plan, 20, equal)
        return (
            found.kernel.pairwise(found.sites, found.sites),
            found.kernel.diagonal(found.sites),
            found.means,
            pool.mass,
        )

    gram, diagonal, means, mass = problem(ROWS[:100], MASSES[:100] / MASSES[:100].sum())
    assert np.linalg.eigvalsh(gram).min() > 1e-4
    np.testing.assert_allclose(diagonal, np.diag(gram), rtol=1e-12)
    np.testing.assert_allclose(means, gram @ mass, rtol=1e-10)
