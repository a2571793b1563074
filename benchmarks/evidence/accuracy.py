"""Errors, intervals and modes of `hj.evidence` at 25(d + 2) calls, and with noise at twice as many.

python -m benchmarks.evidence.accuracy [--set first|further|held-out|realistic|fresh] [--seeds 10] [--noise] [names]
"""

import argparse
import time

import jax
import numpy as np

import herdjax as hj
from benchmarks.evidence.sets import SETS
from benchmarks.evidence.truths import truth_of
from benchmarks.harness import report

MISSES_A_MODE = "pk4"


def symmetric_divergence(posterior, truth):
    """The mean of the two KL divergences between the Gaussians with the same moments."""
    points, weights, true = np.asarray(posterior.points), np.asarray(posterior.weights), np.array(truth["covariance"])
    ours, gap = np.atleast_2d(np.cov(points.T, aweights=weights)), weights @ points - truth["mean"]
    pairs = (ours, true), (true, ours)
    return sum(np.trace(np.linalg.solve(a, b + np.outer(gap, gap))) - len(gap) for a, b in pairs) / 4


def evidence_of(problem, calls, seed, is_noisy):
    """With noise, even seeds are told its variance, and odd ones learn it."""
    rng = np.random.default_rng(seed)
    return hj.evidence(
        lambda x: problem.log_likelihood(x) + is_noisy * rng.normal(size=len(x)),
        problem.prior,
        calls,
        key=jax.random.key(seed),
        noise="fit" if is_noisy and seed % 2 else float(is_noisy),
        vectorized=True,
        progress=False,
    )


def run(problem, truth, seed, is_noisy):
    began = time.process_time()
    result = evidence_of(problem, problem.calls * (1 + is_noisy), seed, is_noisy)
    return (
        abs(result.log_evidence.mean - truth["log_evidence"]),
        result.log_evidence.std,
        symmetric_divergence(result.posterior, truth),
        result.converged,
        len(result.modes) >= problem.modes,
        time.process_time() - began,
    )


def summary(runs):
    errors, stds, _, converged, *_ = runs.T
    return {
        "median error": np.median(errors),
        "worst": errors.max(),
        "worst if converged": errors[converged > 0].max(initial=0),
        "median std": np.median(stds),
        "interval holds": f"{(errors <= 1.96 * stds).sum()}/{len(runs)}",
        "converged": int(converged.sum()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--set", choices=SETS, default="held-out")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--noise", action="store_true")
    options = parser.parse_args()
    rows, pooled = [], []
    for name in options.names or SETS[options.set]:
        problem = SETS[options.set][name]
        truth = truth_of(name, problem)
        runs = np.array([run(problem, truth, seed, options.noise) for seed in range(options.seeds)])
        rows.append(
            {"problem": name, **summary(runs), "median KL": np.median(runs[:, 2])}
            | {"all modes": int(runs[:, 4].sum()), "seconds": np.median(runs[:, 5]), "truth's error": truth["error"]}
        )
        print(*(f"{each:.2g}" if isinstance(each, float) else each for each in rows[-1].values()), flush=True)
        pooled += [runs] * (name != MISSES_A_MODE)
    rows.append({"problem": f"all but {MISSES_A_MODE}", **summary(np.vstack(pooled))})
    report(f"evidence-{options.set}" + "-noise" * options.noise, rows)
