"""Statistical checks of `integrate` that take too long for the tests. It exits with an error if one fails."""

import sys

import numpy as np
from scipy import stats

import herdjax as hj
from benchmarks.integrate.simulators import oakley_ohagan


def errors_with_gaussian_inputs_take_both_signs():
    task = oakley_ohagan()  # a·x + b·sin x + c·cos x + xᵀMx, in 15 inputs
    means = np.array([hj.integrate(task.f, task.inputs, 256, key=seed).mean for seed in range(6)])
    errors = (means - task.mean) / task.spread()
    return -1e-3 < errors.min() < 0 < errors.max() < 1e-3


def few_runs_in_many_dimensions_are_no_worse_than_monte_carlo():
    estimates = [hj.integrate(np.linalg.norm, [stats.norm()] * 8, 16, key=seed) for seed in range(4)]
    widest = 2 * stats.chi.std(8) / 16**0.5
    return all(abs(each.mean - stats.chi.mean(8)) <= 3 * each.std < 3 * widest for each in estimates)


if __name__ == "__main__":
    checks = errors_with_gaussian_inputs_take_both_signs, few_runs_in_many_dimensions_are_no_worse_than_monte_carlo
    results = {check.__name__.replace("_", " "): check() for check in checks}
    for name, holds in results.items():
        print("holds:" if holds else "FAILS:", name)
    sys.exit(not all(results.values()))
