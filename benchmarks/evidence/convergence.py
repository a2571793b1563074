"""How `hj.evidence` stops by itself, from the prior or from 100 posterior draws; and how it does with heavy tails.

python -m benchmarks.evidence.convergence [--set realistic] [--start | --tails] [--seeds 10] [names]

The set "published" is read from HERDJAX_REFERENCE_DATA.
"""

import argparse
import os
import runpy
from pathlib import Path

import numpy as np

import herdjax as hj
from benchmarks.evidence.exact import AWKWARD
from benchmarks.evidence.problems import Problem
from benchmarks.evidence.sets import SETS
from benchmarks.evidence.truths import annealed, truth_of
from benchmarks.harness import report

CALLS_FROM_PRIOR, CALLS_FROM_DRAWS, CALLS_FOR_TAILS = 80, 25, 50  # times d + 2


def published():
    """Each problem with its truth."""
    models = runpy.run_path(Path(os.environ["HERDJAX_REFERENCE_DATA"]) / "models/problems.py")["PROBLEMS"]
    return {
        name: (
            Problem(each.log_likelihood, each.prior),
            {"log_evidence": each.log_z, "error": each.se, "mean": each.mean, "covariance": np.diag(each.sd) ** 2},
        )
        for name, each in models.items()
    }


def measured(result, truth):
    """Whether it converged, its error and `std`, its calls over d + 2, and the worst error of a posterior mean."""
    estimate, shift = result.log_evidence, 0.0
    if "mean" in truth:  # the problems with heavy tails are judged on log Z alone
        shift = np.max(np.abs(result.summary().mean - truth["mean"]) / np.sqrt(np.diag(truth["covariance"])))
    std = np.hypot(estimate.std, truth["error"])
    return result.converged, abs(estimate.mean - truth["log_evidence"]), std, result.n / (len(result.names) + 2), shift


def summary(name, runs, allowed):
    converged, errors, stds, calls, shifts = np.transpose(runs)
    converged = converged > 0
    row = {
        "problem": name,
        "converged": int(converged.sum()),
        "in time and right": int((converged & (calls <= allowed) & (errors < 0.1) & (shifts < 0.15)).sum()),
        "median calls / (d + 2)": np.median(calls),
        "median error": np.median(errors),
        "worst if converged": errors[converged].max(initial=0),
        "of those, interval holds": int((converged & (errors < 1.96 * stds)).sum()),
        "misleading": int((converged & (errors > np.maximum(0.05, 3 * stds))).sum()),
    }
    print(*(f"{each:.3g}" if isinstance(each, float) else each for each in row.values()), flush=True)
    return row


def until_converged(problem, truth, seeds, has_start):
    runs = []
    draws = problem.at_scores(annealed(problem, np.random.default_rng(1))) if has_start else None
    for seed in range(seeds):
        start = np.random.default_rng(seed).permutation(draws)[:100] if has_start else None
        keywords = {"start": start, "key": seed, "vectorized": True, "progress": False}
        runs.append(measured(hj.evidence(problem.log_likelihood, problem.prior, **keywords), truth))
    return runs


def with_fixed_calls(log_likelihood, prior, log_evidence, seeds):
    calls, truth = CALLS_FOR_TAILS * (len(prior) + 2), {"log_evidence": log_evidence, "error": 0.0}
    return [
        measured(hj.evidence(log_likelihood, prior, calls, key=key, vectorized=True), truth) for key in range(seeds)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--set", choices=[*SETS, "published"], default="realistic")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--start", action="store_true")
    parser.add_argument("--tails", action="store_true")
    options = parser.parse_args()
    problems = AWKWARD if options.tails else SETS.get(options.set) or published()
    allowed, rows, pooled = CALLS_FROM_DRAWS if options.start else CALLS_FROM_PRIOR, [], []
    for name in options.names or problems:
        if options.tails:
            runs = with_fixed_calls(*problems[name], options.seeds)
        else:
            known = (problems[name], truth_of(name, problems[name])) if options.set in SETS else problems[name]
            runs = until_converged(*known, options.seeds, options.start)
        rows.append(summary(name, runs, allowed))
        pooled += runs
    label = "tails" if options.tails else options.set + "-start" * options.start
    report(f"evidence-convergence-{label}", [*rows, summary("all", pooled, allowed)])
