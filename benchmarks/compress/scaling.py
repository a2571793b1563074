"""Time and peak memory of `compress` as the number of rows grows. Each size runs in a process of its own.

python -m benchmarks.compress.scaling
"""

import numpy as np

import herdjax as hj
from benchmarks.compress.scoring import mmd_to_standard_normal
from benchmarks.harness import in_new_processes, peak_gigabytes, report, time_call

DIM, LENGTHSCALE = 4, 2.0


def measure(rows, n, with_kernel):
    x = np.random.default_rng(7).normal(size=(rows, DIM))
    options = {"kernel": hj.RBF(LENGTHSCALE), "weighting": "equal"} if with_kernel else {}
    timing = time_call(lambda: hj.compress(x, n, **options), repeats=3)
    return {
        "N": rows,
        "n": n,
        "options": "RBF, equal weights" if with_kernel else "none",
        "first call s": timing.first,
        "warm s": timing.warm,
        "peak GB": peak_gigabytes(),
        "MMD to N(0, I)": mmd_to_standard_normal(x, LENGTHSCALE, timing.result.indices, timing.result.weights),
    }


def main():
    cases = [(16384, 128, True), (2**20, 1024, True), (10**7, 1024, True)]
    cases += [(16384, 128, False), (2**20, 128, False), (2**20, 1024, False), (10**7, 128, False)]
    report("compress-scaling", in_new_processes(measure, *zip(*cases, strict=True)))


if __name__ == "__main__":
    main()
