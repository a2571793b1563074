"""Whether the error bars of `integrate` hold on hard integrands, and how wide they are, at 64 runs.

SE is plain Monte Carlo's standard error at as many runs. Where f has no variance there is none, and the case counts
only towards "held" and "std finite". A group's ratios are the median, and the worst, of its cases' ratios.
"""

import argparse
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import herdjax as hj
from benchmarks.harness import report
from benchmarks.integrate.hard_cases import TUNING, UNTUNED
from benchmarks.integrate.hard_parts import FAILING
from benchmarks.integrate.runs import add_choices, chosen_halves, holds, rms

N = 64
CASES = TUNING | UNTUNED


class Result(NamedTuple):
    family: str
    log_or_smooth: bool
    held: float  # the share of 95% intervals
    is_finite: bool  # every std
    ratios: dict  # to Monte Carlo's standard error, if it has one


def estimate(case, seed, n=N):
    """From n results. Runs that fail are not counted, as in the documented loop."""
    key = jax.random.key(seed)
    if case.family != FAILING:
        return hj.integrate(case.f, case.measure, n, key=key)
    integrator = hj.Integrator(case.measure, key)
    for _ in range(10 * n):
        try:
            return integrator.run(case.f, n)
        except hj.EvaluationError as error:
            integrator.fail(error.point)
    raise RuntimeError(f"{10 * n} runs failed before {n} had succeeded.")


def measure(name, seeds):
    estimates = [estimate(CASES[name](seed), seed) for seed in tqdm(range(seeds), desc=name, disable=None)]
    case = CASES[name]()  # the truth is the same for every seed
    errors, stds = np.array([(each.mean - case.mean, each.std) for each in estimates], float).T
    standard_error = case.spread / np.sqrt(N)
    ratios = {"median std / SE": float(np.median(stds) / standard_error), "RMSE / SE": rms(errors / standard_error)}
    held = np.mean([holds(each, case.mean) for each in estimates])
    ratios = ratios if np.isfinite(case.spread) else {}
    return Result(case.family, case.log_or_smooth, held, np.isfinite(stds).all(), ratios)


def summary(results):
    row = {
        "held": f"{np.mean([result.held for result in results]):.1%}",
        "std finite": "yes" if all(result.is_finite for result in results) else "no",
    }
    ratios = [result.ratios for result in results if result.ratios]
    return row | {column: float(np.median([each[column] for each in ratios])) for column in ratios and ratios[0]}


def worst(results):
    ratios = [result.ratios for result in results if result.ratios]
    return {f"worst {column}": float(np.max([each[column] for each in ratios])) for column in ratios and ratios[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_choices(parser)
    options = parser.parse_args()
    halves = chosen_halves(parser, options, TUNING, UNTUNED, lambda name: f"{CASES[name]().family}: {name}")

    case_rows, group_rows = [], []
    for half, names in halves.items():
        results, groups = [measure(name, options.seeds) for name in names], {}
        for name, result in zip(names, results, strict=True):
            labels = {"half": half, "family": result.family, "case": name}
            case_rows.append(labels | {"smooth": "yes" if result.log_or_smooth else "no"} | summary([result]))
            groups.setdefault(result.family, []).append(result)
        groups |= {"f or log f smooth": [result for result in results if result.log_or_smooth], "all": results}
        for label, group in groups.items():
            if group:
                group_rows.append({"half": half, "cases": label, "count": len(group)} | summary(group) | worst(group))
    report("integration-hard-cases", case_rows)
    report("integration-hard", group_rows)


if __name__ == "__main__":
    main()
