import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from herdjax.numerics.float64 import in_float64


@in_float64
def cancelling(x):
    """sin(x), by a route that float32 loses entirely, in the value and in every derivative."""
    huge = jax.lax.fori_loop(0, 2, lambda _, total: total + 5e7 * jnp.exp(x), jnp.sin(x))
    return huge - 1e8 * jnp.exp(x)


TRANSFORMS = {  # each maps a scalar function to one, and raises the order of the derivative by the number given
    "jit": (jax.jit, 0),
    "vmap": (lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x + 1]))[0], 0),
    "scan": (lambda f: lambda x: jax.lax.scan(lambda total, _: (total + f(x) / 2, None), 0 * x, length=2)[0], 0),
    "grad": (jax.grad, 1),
    "jvp": (jax.jacfwd, 1),
}


@pytest.mark.parametrize(
    "names",
    [*itertools.product(TRANSFORMS, repeat=2), ("grad", "scan", "grad"), ("vmap", "jvp", "jit", "grad")],
    ids="-".join,
)
def test_every_nesting_computes_in_float64(names):
    function, order = cancelling, 0
    for name in reversed(names):
        function, order = TRANSFORMS[name][0](function), order + TRANSFORMS[name][1]
    result = function(jnp.float32(0.5))
    assert result.dtype == jnp.float32
    assert result == pytest.approx(np.sin(0.5 + order * np.pi / 2), abs=1e-6)


def test_checkpoint_and_cond():
    function = jax.checkpoint(lambda x: jax.lax.cond(x > 0, cancelling, jnp.negative, x))
    assert jax.grad(function)(0.5) == pytest.approx(np.cos(0.5), abs=1e-6)


def test_results_have_the_callers_precision(x64):
    assert cancelling(np.float32(0.5)).dtype == (np.float64 if x64 else np.float32)


def test_host_float64_arrives_unrounded():
    times = 1e9 + np.array([0.0, 0.25])
    gap = in_float64(lambda times, scale: scale * (times[1] - times[0]))
    assert gap(times, 1.0) == 0.25
    assert jax.jit(jax.grad(lambda scale: gap(times, scale)))(1.0) == 0.25


def test_closure_over_a_tracer():
    def outer(slope):
        return in_float64(lambda x: (1e8 + x * slope) - 1e8)(3.0)

    assert jax.jit(jax.grad(outer))(2.0) == 3.0
    np.testing.assert_allclose(jax.vmap(outer)(jnp.arange(3.0)), [0, 3, 6])


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_arrays(axis_type, x64):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (axis_type,))
    x = jax.device_put(jnp.linspace(0, 1, 4 * mesh.size), NamedSharding(mesh, P("rows")))
    np.testing.assert_allclose(cancelling(x), np.sin(x), atol=1e-6)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(jax.jit(jax.grad(lambda x: cancelling(x).sum()))(x), np.cos(x), atol=1e-6)
        np.testing.assert_allclose(jax.vmap(cancelling)(x), np.sin(x), atol=1e-6)
        local = jax.shard_map(cancelling, in_specs=P("rows"), out_specs=P("rows"))
        np.testing.assert_allclose(jax.jit(jax.grad(lambda x: local(x).sum()))(x), np.cos(x), atol=1e-6)


def test_importing_changes_no_setting():
    script = (
        "import jax; old = dict(jax.config.values); import herdjax; assert old.items() <= jax.config.values.items()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
