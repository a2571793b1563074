"""Stein thinning against the stein-thinning package, and weighted Stein summaries against GoodPoints' Stein Cholesky.

python -m benchmarks.compress.stein [--data DIR]

DIR holds stein_thinning/ (smp.csv, scr.csv and expected.json) and eight_schools/derived_scores.npz (x and score).
Both sides have the base kernel (1 + r²)^−½, on draws in units of their mean absolute deviation.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from goodpoints.jax.dtc import sc
from goodpoints.jax.kernel.precond_stein import PrecondSteinKernel
from goodpoints.jax.kernel.scalar import imq
from stein_thinning.thinning import thin

import herdjax as hj
from benchmarks.harness import output_path, report, time_call


def standardized(draws, scores):
    unit = np.mean(np.abs(draws - draws.mean(axis=0)), axis=0)
    return draws / unit, scores * unit


def stein_discrepancy(draws, scores, indices, weights):
    """In float64 NumPy, for the base kernel (1 + r²)^−½."""
    x, s, weights = draws[np.asarray(indices)], scores[np.asarray(indices)], np.asarray(weights, np.float64)
    gaps = x[:, None] - x[None]
    squared = np.sum(gaps**2, axis=2)
    drift = x.shape[1] + np.sum((s[:, None] - s[None]) * gaps, axis=2)
    gram = s @ s.T * (1 + squared) ** -0.5 + drift * (1 + squared) ** -1.5 - 3 * squared * (1 + squared) ** -2.5
    return float(np.sqrt(weights @ gram @ weights))


def published_orders(folder):
    chain = standardized(*(np.loadtxt(folder / name, delimiter=",") for name in ("smp.csv", "scr.csv")))
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    for exponent in (0.5, 0.75):
        order = hj.herd(hj.IMQ(exponent=exponent), hj.Scored(*chain), 40).indices
        yield {"exponent": exponent, "same order": np.array_equal(order, expected[f"thin_40_beta_-{exponent}"])}


def thinning_speed(dim, rows=20_000, n=200):
    """Draws that are too wide and off centre for the standard normal that gives the scores."""
    draws = 0.5 + 1.3 * np.random.default_rng(dim).normal(size=(rows, dim))
    draws, scores = standardized(draws, -draws)
    theirs = time_call(lambda: thin(draws, scores, n, standardize=False), repeats=2)
    ours = time_call(lambda: hj.herd(hj.IMQ(), hj.Scored(draws, scores), n).indices)
    return {
        "N": rows,
        "d": dim,
        "n": n,
        "herd s": ours.warm,
        "stein-thinning s": theirs.warm,
        "speed-up": theirs.warm / ours.warm,
        "same order": np.array_equal(ours.result, theirs.result),
    }


def stein_cholesky(draws, scores, n):
    with jax.enable_x64(True):
        kernel = PrecondSteinKernel(imq, np.eye(draws.shape[1]), 1.0)
        points = kernel.prepare_input(jnp.asarray(draws), jnp.asarray(scores))
        timing = time_call(lambda: sc(kernel, points, n, seed=0), repeats=1)
    weights, support = map(np.asarray, timing.result)
    return timing.warm, stein_discrepancy(draws, scores, support, weights[support])


def eight_schools(path, n=100):
    with np.load(path) as arrays:
        draws, scores = standardized(arrays["x"], arrays["score"])

    def ours(call):
        timing = time_call(call)
        return timing.warm, stein_discrepancy(draws, scores, timing.result.indices, timing.result.weights)

    found = {
        "GoodPoints' Stein Cholesky": stein_cholesky(draws, scores, n),
        "herd": ours(lambda: hj.herd(hj.IMQ(), hj.Scored(draws, scores), n)),
        "sbq, sum-to-one": ours(lambda: hj.sbq(hj.IMQ(), hj.Scored(draws, scores), n)),
    }
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for (method, point), marker in zip(found.items(), "sv^", strict=True):
        axes.semilogx(*point, marker, label=method)
    axes.set(title=f"Eight schools, {len(draws):,} draws to {n}", xlabel="seconds, warm", ylabel="Stein discrepancy")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(output_path("stein-eight-schools.png"), dpi=130)
    peer_seconds = found["GoodPoints' Stein Cholesky"][0]
    return [
        {
            "method": method,
            "warm s": seconds,
            "speed-up": peer_seconds / seconds,
            "Stein discrepancy": f"{discrepancy:.4f}",
        }
        for method, (seconds, discrepancy) in found.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    folder = parser.parse_args().data
    report("stein-thinning", [thinning_speed(dim) for dim in (2, 10, 50)])
    if folder:
        report("stein-orders", list(published_orders(folder / "stein_thinning")))
        report("stein-eight-schools", eight_schools(folder / "eight_schools" / "derived_scores.npz"))


if __name__ == "__main__":
    main()
