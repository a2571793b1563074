"""Blocks against the exact greedy order, side by side: `sbq` and `herd` on N(0, I), and `compress` of a large table."""

import argparse

import jax
import numpy as np

import herdjax as hj
from benchmarks.compress.scoring import clustered
from benchmarks.harness import report, time_call

# weighting, dimension, lengthscale, n. The first three were used in tuning.
CASES = [
    ("sum_to_one", 4, 1.0, 400),
    ("sum_to_one", 4, 1.0, 2000),
    ("equal", 4, 1.0, 1000),
    ("sum_to_one", 2, 0.3, 600),
    ("sum_to_one", 7, 2.0, 800),
    ("sum_to_one", 30, 5.0, 800),
    ("simplex", 3, 0.7, 600),
    ("equal", 12, 3.0, 5000),
]
GROWTH = 1500, 5000
SUMMARIES = ("simplex", 128), ("equal", 256), ("simplex", 2000), ("equal", 5000)


def timed(weighting, dim, lengthscale, n, block):
    kernel, measure = hj.RBF(lengthscale), hj.Gaussian(np.zeros(dim), 1.0)
    timing = time_call(lambda: hj.sbq(kernel, measure, n, weighting=weighting, block=block))
    jax.clear_caches()
    return timing.first, timing.warm, float(hj.mmd(kernel, measure, timing.result))


def compare(case, exact):
    first, warm, mmd = timed(*case, None)
    row = dict(zip(("weighting", "d", "lengthscale", "n"), case, strict=True)) | {"first s": first, "warm s": warm}
    if not exact:
        return row | {"MMD": mmd}
    _, exact_warm, exact_mmd = timed(*case, 1)
    return row | {"MMD": mmd, "block=1 s": exact_warm, "faster by": exact_warm / warm, "MMD ratio": mmd / exact_mmd}


def summarise(rows, weighting, n):
    timing = time_call(lambda: hj.compress(rows, n, weighting=weighting).weights)
    return {"weighting": weighting, "n": n, "first s": timing.first, "warm s": timing.warm}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-exact", action="store_true", help="skip block=1, which takes most of the time")
    exact = not parser.parse_args().no_exact
    growth = [compare(("sum_to_one", 4, 1.0, n), exact=False) for n in GROWTH]
    report("blocks", [compare(case, exact) for case in CASES] + growth)
    report("blocks_compress", [summarise(clustered(50_000, 10, seed=1), *summary) for summary in SUMMARIES])


if __name__ == "__main__":
    main()
