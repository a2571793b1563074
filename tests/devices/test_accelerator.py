"""What an accelerator needs, read from programs lowered for CUDA; and agreement with the CPU where one is present."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from workload import CALLS, ROWS, assert_same

import herdjax as hj
from herdjax.numerics import tiles
from herdjax.numerics.device import on_cpu
from herdjax.numerics.float64 import in_float64

MIXTURE = hj.GaussianMixture([1, 2], ROWS[:2], [np.eye(3) + 0.2] * 2)


def pipeline(rows):
    kernel, sample = hj.RBF(rows[0, 0] ** 2), hj.Empirical(rows)
    rule = hj.refine(kernel, MIXTURE, hj.sbq(kernel, MIXTURE, 10, weighting="simplex"))
    summary = hj.compress(rows, 10)
    return rule.integrate(jnp.sin), hj.mmd(kernel, sample, hj.herd(kernel, sample, 10)), summary.expect(jnp.sin)


def test_cuda_program_stays_on_the_device_and_at_full_precision():
    traced = jax.jit(pipeline).trace(jax.ShapeDtypeStruct((50_000, 3), jnp.float32))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in program
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)|lapack", program)
    single_products = [line for line in program.splitlines() if "dot_general" in line and "f32>" in line]
    assert single_products
    assert all("HIGHEST" in line for line in single_products)


def test_programs_follow_the_device_in_use(monkeypatch):
    side = in_float64(tiles.tile_side)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    small = side()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert side() > small
    for device in (jax.devices("cpu")[0], "cpu"):
        with jax.default_device(device):
            assert on_cpu()
            assert side() == small


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")
@pytest.mark.parametrize("name", CALLS)
def test_accelerator_agrees_with_the_cpu(name):
    measure, call = CALLS[name]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = call(measure)
    assert_same(call(measure), expected)
