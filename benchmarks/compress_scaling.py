"""Time and peak memory of `compress` as the number of rows grows. Each size runs in a process of its own.

python -m benchmarks.compress_scaling
"""

import multiprocessing
import resource
import sys

import numpy as np

import herdjax as hj
from benchmarks.compress_scoring import mmd_to_standard_normal
from benchmarks.harness import report, time_call

DIM, LENGTHSCALE = 4, 2.0


def measure(rows, n, with_kernel):
    x = np.random.default_rng(7).normal(size=(rows, DIM))
    options = {"kernel": hj.RBF(LENGTHSCALE), "weighting": "equal"} if with_kernel else {}
    timing = time_call(lambda: hj.compress(x, n, **options), repeats=3)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "N": rows,
        "n": n,
        "options": "RBF, equal weights" if with_kernel else "none",
        "first call s": timing.first,
        "warm s": timing.warm,
        "peak GB": peak / 1e9,
        "MMD to N(0, I)": mmd_to_standard_normal(x, LENGTHSCALE, timing.result.indices, timing.result.weights),
    }


def main():
    cases = [(16384, 128, True), (2**20, 1024, True), (10**7, 1024, True)]
    cases += [(16384, 128, False), (2**20, 128, False), (2**20, 1024, False), (10**7, 128, False)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        report("compress-scaling", pool.starmap(measure, cases, chunksize=1))


if __name__ == "__main__":
    main()
