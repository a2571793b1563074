"""Memory maps and resident memory of one process that makes 300 calls, each of a new shape. Needs Linux."""

import itertools
import time
from pathlib import Path

import jax
import numpy as np

import herdjax as hj
from benchmarks.harness import report

LENGTHS, DIMENSIONS = (300, 600, 1200, 1800), (2, 3, 4, 5, 6)
NEARBY = 5  # tables for each of those, which differ by a few rows and in n
CALLS = (
    lambda rows, n: hj.integrate(lambda x: np.sin(x.sum()), hj.Empirical(rows), n),
    lambda rows, n: hj.compress(rows, n),
    lambda rows, n: hj.sbq(hj.RBF(rows.shape[1] ** 0.5), hj.Empirical(rows), n),
)


def usage():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text(encoding="utf-8").splitlines())
    return {
        "programs": len(jax.devices()[0].client.live_executables()),
        "memory maps": Path("/proc/self/maps").read_bytes().count(b"\n"),
        "resident MB": int(status["VmRSS"].split()[0]) // 1000,
    }


def main():
    rng, began, table = np.random.default_rng(0), time.perf_counter(), [{"calls": 0} | usage()]
    shapes = itertools.product(DIMENSIONS, LENGTHS, range(NEARBY), CALLS)
    for count, (dim, length, step, call) in enumerate(shapes, 1):
        call(rng.normal(size=(length + 3 * step, dim)), 16 + 2 * step)
        if count % 30 == 0:
            table.append({"calls": count} | usage() | {"seconds": round(time.perf_counter() - began)})
            print(table[-1], flush=True)
    report("long_lived", table)


if __name__ == "__main__":
    main()
