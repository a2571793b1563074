"""Accuracy and calibration of `integrate`, beside Monte Carlo, scrambled Sobol', QMCPy and Emukit.

Every finished run is appended to results/integration-runs/METHOD.jsonl and is not repeated: delete a file to measure
that method again.
"""

import argparse

import jax
import numpy as np
from scipy import stats

import herdjax as hj
from benchmarks.harness import report
from benchmarks.integrate.integrands import GENZ_DIFFICULTY, OTHERS, SIMULATORS, problem
from benchmarks.integrate.peers import PEERS, Z95
from benchmarks.integrate.runs import kept_runs, rms

DIMENSIONS = (1, 2, 4, 7, 10)
CASES = [*SIMULATORS.items(), *((family, d) for d in DIMENSIONS for family in GENZ_DIFFICULTY), *OTHERS.items()]
ROUGH = {"kinked", "discontinuous", "g-function", "call option", "half-space"}


def herdjax(task, n, seed):
    """With this key, its Sobol' points have the same scramble as the Sobol' method's, so the two are paired."""
    estimate = hj.integrate(task.f, task.inputs, n, key=jax.random.key(seed))
    return estimate.mean, Z95 * estimate.std


METHODS = {"herdjax": herdjax, **PEERS}


def runs(method, wanted):
    """Map each wanted (name, d, n, seed) to the error and the 95% half-width, in units of f's standard deviation."""

    def compute(name, d, n, seed):
        task = problem(name, d, seed)
        mean, half_width = METHODS[method](task, n, seed)
        return list(np.array([mean - task.mean, half_width]) / task.spread())

    return kept_runs("integration-runs", method, wanted, compute)


def measure(method, cases, seeds, emukit_seeds):
    """Map each case to the method's errors and half-widths. Emukit takes seconds a run, so it gets fewer."""

    def count(name, _, n):
        if method != "Emukit":
            return seeds
        return 0 if n > 64 else seeds if (name, n) == ("borehole", 64) and emukit_seeds else emukit_seeds

    results = runs(method, [(*case, seed) for case in cases for seed in range(count(*case))])
    return {case: np.array([results[*case, seed] for seed in range(count(*case))]).T for case in cases if count(*case)}


def gain(results, peer, cases):
    """The geometric mean of the peer's RMSE over ours, on the seeds that the peer ran."""
    pairs = [(results[peer][case][0], results["herdjax"][case][0]) for case in cases if case in results[peer]]
    return float(stats.gmean([rms(theirs) / rms(ours[: len(theirs)]) for theirs, ours in pairs])) if pairs else ""


def coverage(results, cases):
    held = [np.abs(results[case][0]) <= results[case][1] for case in cases if case in results]
    return f"{np.concatenate(held).mean():.1%}" if held else ""


def padding(results, case):
    errors, half_widths = results[case]
    return float(np.median(half_widths) / Z95 / rms(errors))


def summary(results, cases):
    ours = results["herdjax"]
    return {
        **{f"gain on {peer}": gain(results, peer, cases) for peer in PEERS},
        **{f"held by {method}": coverage(results[method], cases) for method in ("herdjax", "QMCPy", "Emukit")},
        "median std / RMSE": float(np.median([padding(ours, case) for case in cases])),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--emukit-seeds", type=int, default=3, help="0 leaves Emukit out")
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 32, 256])
    options = parser.parse_args()
    cases = [(name, d, n) for n in options.sizes for name, d in CASES]
    results = {method: measure(method, cases, options.seeds, options.emukit_seeds) for method in METHODS}

    rows = [{"integrand": c[0], "d": c[1], "n": c[2], "RMSE / spread": rms(results["herdjax"][c][0])} for c in cases]
    report("integration-cases", [row | summary(results, [case]) for row, case in zip(rows, cases, strict=True)])

    groups = {name: [case for case in cases if case[0] == name] for name, _ in CASES}
    for n in sorted(options.sizes):
        groups[f"smooth, n = {n}"] = [case for case in cases if case[2] == n and case[0] not in ROUGH]
        groups[f"rough, n = {n}"] = [case for case in cases if case[2] == n and case[0] in ROUGH]
    groups["all"] = cases
    report("integration", [{"integrands": name} | summary(results, group) for name, group in groups.items()])

    case, spread = ("borehole", 8, 64), problem("borehole", 8, 0).spread()
    rows = [
        {
            "method": method,
            "RMSE": spread * rms(each[case][0]),
            "held": coverage(each, [case]) * ("Sobol" not in method),
        }
        for method, each in results.items()
        if case in each
    ]
    report("integration-borehole", rows)


if __name__ == "__main__":
    main()
