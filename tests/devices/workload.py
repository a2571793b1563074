"""Every call that takes sharded rows. As a script, one of two processes that run them together."""

import sys

import jax
import numpy as np

import herdjax as hj

COUNT = 1003  # not a multiple of the device count
rng = np.random.default_rng(0)
ROWS, WEIGHTS = rng.normal(size=(COUNT, 3)), rng.uniform(size=COUNT)
SAMPLE, SCORED = hj.Empirical(ROWS, WEIGHTS), hj.Scored(ROWS, -ROWS)
KERNEL = hj.RBF(1.5)


def chosen(rule):
    return rule.indices, rule.weights


# name: the measure, and the call
CALLS = {
    "kernel_mean": (SAMPLE, lambda measure: hj.kernel_mean(KERNEL, measure, ROWS[:5])),
    "mmd": (SAMPLE, lambda measure: hj.mmd(KERNEL, measure, ROWS[:5])),
    "herd": (SAMPLE, lambda measure: chosen(hj.herd(KERNEL, measure, 12))),
    "sbq": (SAMPLE, lambda measure: chosen(hj.sbq(KERNEL, measure, 12, search=hj.Pool(100)))),
    "blocks": (SAMPLE, lambda measure: chosen(hj.sbq(KERNEL, measure, 12, search=hj.Pool(unique=True), block=4))),
    "stein": (SCORED, lambda measure: chosen(hj.sbq(hj.IMQ(), measure, 12, weighting="simplex"))),
    "compress": (SAMPLE, lambda measure: chosen(hj.compress(measure.points, 12, weights=measure.weights))),
}


def assert_same(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=False), got, expected)


if __name__ == "__main__":
    port, process, output = sys.argv[1:]
    jax.distributed.initialize(f"127.0.0.1:{port}", num_processes=2, process_id=int(process))
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    results = [call(measure.shard(mesh)) for measure, call in CALLS.values()]
    np.savez(output, *map(np.asarray, jax.tree.leaves(results)))
