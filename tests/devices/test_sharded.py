import functools
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import workload
from jax.sharding import AxisType
from workload import CALLS, KERNEL, ROWS, SAMPLE, assert_same

import herdjax as hj

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="uses simulated CPU devices"),
]


@functools.cache
def on_one_device(name):
    measure, call = CALLS[name]
    return call(measure)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "compress"])  # which tests/compression has
def test_four_devices_give_the_same_result_and_gather_no_rows(name):
    measure, call = CALLS[name]
    sharded = jax.tree.map(lambda leaf: leaf.astype("float32"), measure.shard(jax.make_mesh((4,), ("rows",))))
    compiled = jax.jit(call).lower(sharded).compile()
    assert_same(compiled(sharded), on_one_device(name))
    program = compiled.as_text()
    assert re.search(r"[\[,]251[\],]", program)
    assert not re.search(r"[\[,]1004[\],]", program)


def test_automatic_axes_in_two_dimensions_with_a_gradient():
    mesh = jax.make_mesh((2, 2), ("hosts", "devices"), (AxisType.Auto,) * 2)

    def gradient(measure):
        return jax.grad(lambda scale: hj.mmd(hj.RBF(scale), measure, ROWS[:5]))(1.5)

    assert_same(gradient(SAMPLE.shard(mesh)), gradient(SAMPLE))


def test_sharding_keeps_float64_rows():
    far = hj.Empirical(ROWS + 1e9, workload.WEIGHTS).shard(jax.make_mesh((4,), ("rows",)))
    assert_same(hj.kernel_mean(KERNEL, far, ROWS[:5] + 1e9), on_one_device("kernel_mean"))


def test_a_rule_herded_from_sharded_float32_rows_can_be_measured_against_them():
    sample = hj.Empirical(np.vstack([ROWS, ROWS + 1]).astype(np.float32))
    sharded = sample.shard(jax.make_mesh((4,), ("rows",)))
    rule = hj.herd(KERNEL, sharded, 8)
    assert_same(rule.indices, hj.herd(KERNEL, sample, 8).indices)
    assert_same(hj.mmd(KERNEL, sharded, rule), rule.mmd_history[-1])


@pytest.mark.slow
def test_two_processes_give_the_same_result(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"XLA_FLAGS": re.sub(r"\S+device_count=\d+", "", os.environ["XLA_FLAGS"])}
    outputs = [tmp_path / f"{process}.npz" for process in range(2)]
    workers = [
        subprocess.Popen([sys.executable, workload.__file__, str(port), str(process), output], env=environment)
        for process, output in enumerate(outputs)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for output in outputs:
        assert_same(list(np.load(output).values()), jax.tree.leaves([on_one_device(name) for name in CALLS]))
