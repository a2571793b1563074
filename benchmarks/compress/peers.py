"""`compress` against GoodPoints' Compress++, with the same RBF kernel on both sides, and plots of MMD against time.

python -m benchmarks.compress.peers clustered [--rows 16384 65536] [--dims 2 10 50] [--seeds 1]
python -m benchmarks.compress.peers gaussian [--seeds 3] [--dtype float64]
python -m benchmarks.compress.peers curves
"""

import argparse
import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
from goodpoints.compress import compresspp_kt

import herdjax as hj
from benchmarks.compress.scoring import clustered, median_lengthscale, mmd_to_rows, mmd_to_standard_normal
from benchmarks.harness import output_path, report, time_call, time_once

# The last is the call with no options. It is scored by the peer's kernel too, though it does not aim at that.
WAYS = {"equal": {"weighting": "equal"}, "simplex": {}, "own kernel": {"kernel": None}}


def goodpoints(x, lengthscale, g, seed):
    """Indices of √N rows, and the time taken."""
    widths = np.array([2 * lengthscale**2])
    return time_once(lambda: compresspp_kt(x, b"gaussian", k_params=widths, g=g, seed=seed))


def ours(x, lengthscale, seed, repeats=3, **options):
    options = {"kernel": hj.RBF(lengthscale), "key": jax.random.key(seed)} | options
    timing = time_call(lambda: hj.compress(x, int(len(x) ** 0.5), **options), repeats, 1.0)
    return timing.result, timing.warm


def side_by_side(x, lengthscale, g, seed, judge, ways):
    wide = x.astype(float)  # the only type that the peer takes
    indices, seconds = goodpoints(wide, lengthscale, g, seed)
    figures = {"Compress++ s": seconds, "Compress++ MMD": judge(wide, lengthscale, indices)}
    for way in ways:
        summary, figures[f"{way} s"] = ours(x, lengthscale, seed, **WAYS[way])
        figures[f"{way} MMD"] = judge(wide, lengthscale, summary.indices, summary.weights)
    return figures


def averaged(runs, ways):
    means = {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}
    for way in ways:
        means[f"{way}: speed-up"] = means["Compress++ s"] / means[f"{way} s"]
        means[f"{way}: MMD ratio"] = means[f"{way} MMD"] / means["Compress++ MMD"]
    return means


def clustered_table(arguments):
    table, ways = [], list(WAYS)
    for rows in arguments.rows:
        for dim in arguments.dims:
            x = clustered(rows, dim, seed=1)
            lengthscale = median_lengthscale(x)
            runs = [side_by_side(x, lengthscale, 4, seed, mmd_to_rows, ways) for seed in range(arguments.seeds)]
            table.append({"N": rows, "d": dim} | averaged(runs, ways))
    report("compress-clustered", table)


def gaussian_table(arguments):
    """The kernel is that of the Compress++ paper's Gaussian experiments: exp(−|x − y|² / 2d)."""
    table = []
    for dim in (2, 4, 10):
        draws = (np.random.default_rng([seed, dim]).normal(size=(2**20, dim)) for seed in range(arguments.seeds))
        draws = (x.astype(arguments.dtype) for x in draws)
        runs = [side_by_side(x, dim**0.5, 0, s, mmd_to_standard_normal, ["equal"]) for s, x in enumerate(draws)]
        table.append({"d": dim} | averaged(runs, ["equal"]))
    report("compress-gaussian", table)


def curves(arguments):
    figure, panels = plt.subplots(1, len(arguments.dims), figsize=(4 * len(arguments.dims), 3.6), squeeze=False)
    for panel, dim in zip(panels[0], arguments.dims, strict=True):
        x = clustered(arguments.rows[0], dim, seed=1)
        lengthscale = median_lengthscale(x)
        judge = functools.partial(mmd_to_rows, x, lengthscale)
        runs = [goodpoints(x, lengthscale, g, 0) for g in range(5)]
        panel.loglog([t for _, t in runs], [judge(i) for i, _ in runs], "s-", color="0.4", label="Compress++, g 0 to 4")
        for weighting in ("equal", "simplex"):
            runs = [ours(x, lengthscale, 0, 1, weighting=weighting, effort=effort) for effort in (0.25, 1, 4)]
            errors = [judge(summary.indices, summary.weights) for summary, _ in runs]
            panel.loglog([t for _, t in runs], errors, "o-", label=f"{weighting} weights, effort ¼, 1, 4")
        panel.set(title=f"{len(x):,} rows to {int(len(x) ** 0.5)}, d = {dim}", xlabel="seconds, warm", ylabel="MMD")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="lower center", ncols=3, frameon=False)
    figure.tight_layout(rect=(0, 0.07, 1, 1))
    figure.savefig(output_path("compress-curves.png"), dpi=130)


def main():
    parts = {"clustered": clustered_table, "gaussian": gaussian_table, "curves": curves}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, nargs="+", default=[16384, 65536], help="powers of 4")
    parser.add_argument("--dims", type=int, nargs="+", default=[2, 10, 50])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
