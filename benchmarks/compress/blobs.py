"""Coreax's published benchmark: equal-weight subsets of 1,024 points in ten blobs, mean MMD over five data sets.

python -m benchmarks.compress.blobs [--efforts 1 100]
"""

import argparse

import numpy as np
from sklearn.datasets import make_blobs

import herdjax as hj
from benchmarks.compress.scoring import median_lengthscale, mmd_to_rows
from benchmarks.harness import report, time_once

# The lowest unweighted MMD at each size in blobs_benchmark_results.json, github.com/gchq/coreax at c2a568f.
BEST_PUBLISHED = {25: 0.004543, 50: 0.001733, 100: 0.000805, 200: 0.000582}
SEEDS = (42, 45, 46, 47, 48)


def run(seed, n, effort):
    x = make_blobs(1024, n_features=2, centers=10, random_state=seed)[0]
    lengthscale = median_lengthscale(x)
    summary, seconds = time_once(
        lambda: hj.compress(x, n, kernel=hj.RBF(lengthscale), weighting="equal", effort=effort)
    )
    assert len(set(summary.indices)) == n
    return mmd_to_rows(x, lengthscale, summary.indices), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--efforts", type=float, nargs="+", default=[1, 100])
    table = []
    for effort in parser.parse_args().efforts:
        for n, published in BEST_PUBLISHED.items():
            errors, seconds = np.transpose([run(seed, n, effort) for seed in SEEDS])
            table.append(
                {
                    "effort": effort,
                    "n": n,
                    "MMD": errors.mean(),
                    "Coreax's best": published,
                    "times lower": published / errors.mean(),
                    "warm s": np.median(seconds[1:]),
                }
            )
    report("compress-blobs", table)


if __name__ == "__main__":
    main()
