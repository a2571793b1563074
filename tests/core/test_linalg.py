"""Batches of matrices reach LAPACK in chunks that jaxlib does not share out, since sharing out can deadlock."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import herdjax as hj
from herdjax.numerics import linalg

pytestmark = pytest.mark.usefixtures("wide")

# jaxlib's estimates of the work, from the rows and columns of the first result.
WORK = {
    "potrf": lambda m, n: m**3 // 3,
    "trsm": lambda m, n: m * n * m,
    "syevd": lambda m, n: 5 * m**3,
    "getrf": lambda m, n: m * n * min(m, n),
    "geqrf": lambda m, n: 2 * m * n * min(m, n) - 2 * min(m, n) ** 3 // 3,
    "orgqr": lambda m, n: 2 * m * n * n - 2 * n**3 // 3,
}


def shared_out(function, *args):
    """The LAPACK calls in the program that jaxlib would split over its threads."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r"custom_call @lapack_[sd](\w+)_ffi(.*) -> \(?tensor<([\dx]+)xf", text)
    assert calls
    found = []
    for name, attributes, shape in calls:
        *batch, m, n = map(int, shape.split("x"))
        work = m * n * n if f"side = {ord('R')}" in attributes else WORK[name](m, n)
        if math.prod(batch) > math.ceil(200_000 / max(work, 1)):
            found.append((name, shape))
    return found


def covariances(*shape):
    roots = np.random.default_rng(0).normal(size=(*shape, shape[-1]))
    return roots @ roots.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])


def ours(a):
    root = linalg.cholesky(a)
    solved = linalg.triangular_solve(root, a[0]) + linalg.cho_solve(root, a[1] ** 2) + linalg.solve(a, a[2] ** 2)
    return solved @ (linalg.eigvalsh(a) + linalg.qr(a)[0][0]) + linalg.log_abs_det(a)


def plain(a):
    root = jnp.linalg.cholesky(a)
    solved = jax.scipy.linalg.solve_triangular(root, a[0], lower=True) + jnp.linalg.solve(a, a[2] ** 2)
    solved += jax.scipy.linalg.cho_solve((root, True), a[1] ** 2)
    return solved @ (jnp.linalg.eigvalsh(a) + jnp.linalg.qr(a)[0][0]) + jnp.linalg.slogdet(a)[1]


def curved(function):
    return lambda a: jax.jvp(jax.grad(function), (a,), (a**2,))[1]


STACK = covariances(23, 40)  # a prime, so that the last chunk overlaps


def test_jax_alone_would_share_these_out():
    assert {name for name, _ in shared_out(jax.vmap(plain), STACK)} == set(WORK) - {"trsm"}
    assert "trsm" in dict(shared_out(jax.vmap(jax.grad(plain)), STACK))


@pytest.mark.parametrize(
    ("batched", "single"),
    [
        (lambda a: jax.vmap(jax.vmap(ours), in_axes=1)(jnp.stack([2 * a, a]))[:, 1], plain),
        (jax.grad(lambda a: jax.vmap(ours)(a).sum()), jax.grad(plain)),
        (jax.vmap(curved(ours)), curved(plain)),
    ],
    ids=["nested", "gradient of a batch", "batch of second derivatives"],
)
def test_chunks_give_the_values_and_derivatives_of_one_matrix_at_a_time(batched, single):
    assert not shared_out(batched, STACK)
    np.testing.assert_allclose(jax.jit(batched)(STACK), list(map(jax.jit(single), STACK)), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(("platform", "count"), [("cpu", 9), ("cuda", 23)])
def test_a_small_batch_and_a_gpu_take_no_loop(platform, count):
    traced = jax.jit(jax.vmap(linalg.cholesky)).trace(STACK[:count])
    assert "while" not in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("how", ["auto", "explicit", "manual"])
def test_each_device_keeps_its_own_matrices(how):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Explicit if how == "explicit" else AxisType.Auto,))
    stack = covariances(11 * mesh.size, 40)
    spread, function = jax.device_put(stack, NamedSharding(mesh, P("rows"))), jax.vmap(linalg.cholesky)
    if how == "manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    assert not shared_out(function, spread)
    compiled = jax.jit(function).lower(spread).compile()
    assert "all-gather" not in compiled.as_text()
    np.testing.assert_allclose(compiled(spread), np.linalg.cholesky(stack), atol=1e-12)


@pytest.mark.parametrize("kernel", [hj.RBF(1.0) + hj.RBF(2.0), hj.Matern(2.5), None], ids=["sum", "Matern", "default"])
def test_a_large_mixture_shares_nothing_out(kernel):
    def distance(covs, points):
        return hj.mmd(kernel, hj.GaussianMixture(np.ones(200), np.zeros((200, 8)), covs), points)

    assert not shared_out(jax.value_and_grad(distance), covariances(200, 8), np.ones((5, 8)))


def test_a_batch_of_fits_shares_nothing_out():
    points = np.random.default_rng(0).normal(size=(6, 30))
    assert not shared_out(jax.vmap(lambda values: hj.fit(hj.RBF(), points, values)), np.ones((100, 6)))


def test_a_batch_of_problems_shares_nothing_out():
    def weights(cov):
        return hj.sbq(None, hj.Gaussian(np.zeros(4), cov), 24, key=jax.random.key(0)).weights

    assert not shared_out(jax.vmap(weights), covariances(4000, 4))
