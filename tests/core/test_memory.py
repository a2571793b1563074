"""The memory model against real peaks. A call that states its buffers gets a row in `BUFFERS`."""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import herdjax as hj

MIB = 2**20
SMALL_LIMIT = 32 * MIB


class Features(hj.Kernel):
    """A user's kernel with a long formula."""

    lengthscale: jax.Array

    def evaluate(self, x, y):
        return jnp.cos(jnp.outer(jnp.arange(40.0), (x - y) / self.lengthscale)).mean(0).prod()


def box(x):
    return hj.Uniform(np.zeros(x.shape[1]), 1.0)


def correlated_mixture(x, count):
    means = x[:count]
    return hj.GaussianMixture(np.ones(count), means, means[:, :, None] * means[:, None] + jnp.eye(x.shape[1])[None])


# name: a function of one array, and its shape. The buffers should take 0.5 to 4 GiB. Nothing is run.
BUFFERS = {
    "gram": (lambda x: hj.ProductMatern(2.5).gram(x), (10_000, 20)),
    "sample": (lambda x: hj.GaussianMixture(x[:, 0], x, 1.0).sample(10**7), (100, 4)),
    "bq": (lambda x: hj.bq(hj.RBF() + hj.Matern(2.5) + hj.IMQ(), box(x), x, x[:, 0]), (8000, 20)),
    "control variates": (lambda x: hj.bq(None, hj.Scored(x, -x), x, x), (1_000_000, 10)),
    "simplex weights": (lambda x: hj.bq_weights(hj.RBF(), box(x), x, weighting="simplex"), (6000, 2)),
    "sbq": (lambda x: hj.sbq(hj.RBF(), box(x), 4000, weighting="free", noise=x[0, 0]), (1, 4)),
    "sbq on rows": (lambda x: hj.sbq(hj.RBF(), hj.Empirical(x), 2000, weighting="simplex"), (20_000, 4)),
    "fit": (lambda x: hj.fit(hj.Matern(1.7), x, x[:, 0]), (4000, 2)),
}

# These have no buffers to speak of, so they fit any limit, as do their gradients.
TILED = {
    "product kernel": (lambda x: hj.kernel_mean(hj.ProductMatern(0.5, x[0]), hj.Empirical(x), x).sum(), (3000, 24)),
    "user's kernel": (lambda x: hj.kernel_mean(Features(x[0]), hj.Empirical(x), x).sum(), (3000, 3)),
    "stein": (lambda x: hj.mmd(hj.Matern(2.7, x[0]), hj.Density(lambda y: -y @ y, x), x), (3000, 2)),
    "mixture": (lambda x: hj.kernel_mean(hj.Matern(1.5, x[0]), correlated_mixture(x, 40), x).sum(), (500, 30)),
}


@contextlib.contextmanager
def memory_limit(limit):
    previous = hj.set_memory_limit(limit)
    try:
        yield
    finally:
        hj.set_memory_limit(previous)


def traced(call, shape, limit):
    with memory_limit(limit):
        return jax.jit(lambda x: call(x)).trace(jax.ShapeDtypeStruct(shape, jnp.float32))


def peak(program):
    sizes = program.lower().compile().memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes


@pytest.mark.parametrize("name", BUFFERS)
@pytest.mark.usefixtures("cpu")
@pytest.mark.slow
def test_the_least_limit_that_accepts_a_call_is_near_its_peak(name):
    with pytest.raises(ValueError, match="over the memory limit") as refusal:
        traced(*BUFFERS[name], SMALL_LIMIT)
    stated = float(str(refusal.value).split("needs about ")[1].split()[0]) * 2**30
    assert 0.6 * stated < peak(traced(*BUFFERS[name], 1.01 * stated)) < 1.5 * stated


@pytest.mark.parametrize("name", TILED)
def test_gradients_of_sums_keep_to_a_small_limit(name):
    call, shape = TILED[name]
    assert peak(traced(jax.value_and_grad(call), shape, SMALL_LIMIT)) < 1.5 * SMALL_LIMIT


def test_the_limit_changes_the_tiles_and_not_the_result(wide):
    x = np.random.default_rng(0).normal(size=(150, 12))
    mixture = hj.GaussianMixture(np.ones(23), x[:23], x[:23, :, None] * x[:23, None])

    def results():
        kernel = hj.Matern(1.7, 4.0)
        return kernel.gram(x), hj.kernel_mean(kernel, mixture, x)

    with memory_limit(MIB):
        tiled = results()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-11, equal_nan=False), tiled, results())


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident memory")
@pytest.mark.slow
def test_resident_memory_stays_near_the_limit():
    script = """
import numpy as np
import herdjax as hj

def peak():
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))

x = np.random.default_rng(0).normal(size=(3300, 40))
kernel = hj.Matern(1.5, 10.0)
mixture = hj.GaussianMixture(np.ones(100), x[:100], x[:100, :, None] * x[:100, None] + np.eye(40))
kernel.gram(x[:4]).block_until_ready()
before = peak()
hj.set_memory_limit(2**28)
hj.kernel_mean(kernel, mixture, x[:4]).block_until_ready()
hj.bq_weights(kernel + hj.RBF(), hj.Empirical(x[:10]), x).block_until_ready()
print((peak() - before) / 2**28)
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert 0.5 < float(output) < 1.6
