"""The mean from `integrate`. Errors and widths are in units of Monte Carlo's standard error at as many runs."""

from functools import cache, partial

import numpy as np
from scipy import stats

import herdjax as hj
from benchmarks.check.cases import Case, judged
from benchmarks.integrate import hard, hard_parts
from benchmarks.integrate.integrands import NORMAL, genz, other
from benchmarks.integrate.rough_tuning import TUNING
from benchmarks.integrate.simulators import published

_TRUTH_ERROR = 1e-7  # in standard deviations of f


def of_problem(problem, inputs=None):
    return hard_parts.Case("", problem.f, inputs or problem.inputs, problem.mean, problem.spread(), True)


def correlated_loads():
    """The larger of two log-normal loads in a copula. Margrabe's formula gives the moments."""
    widths, correlation = np.array([0.3, 0.5]), 0.6
    covariance = correlation * widths.prod()
    gap = np.sqrt(widths @ widths - 2 * covariance)
    raw = [np.exp((k * widths) ** 2 / 2) @ NORMAL.cdf(k * (widths**2 - covariance) / gap) for k in (1, 2)]
    copula = hj.Copula([stats.lognorm(width) for width in widths], correlation)
    return hard_parts.Case("", lambda x: x.max(0), copula, *hard_parts.Moments.from_raw(*raw), False)


@cache
def ignition():
    """Heat that jumps past a threshold. Its moments are by brute force, to a thousandth of a standard error."""
    _, inputs, f = TUNING["ignition"]
    values = f(stats.qmc.Sobol(len(inputs), rng=0).random(2**20).T)
    return hard_parts.Case("", f, inputs, values.mean(), values.std(), False)


def radius(dim):
    return hard_parts.Case("", np.linalg.norm, [NORMAL] * dim, stats.chi.mean(dim), stats.chi.std(dim), True)


# Each maps a seed to a `hard_parts.Case`. The seed draws the integrand of those from `genz` and `other`.
PROBLEMS = hard.CASES | {
    "oscillatory": lambda seed: of_problem(genz("oscillatory", 2, seed)),
    "product peak": lambda seed: of_problem(genz("product peak", 2, seed), hj.Uniform(np.zeros(2), 1.0)),
    "kinked": lambda seed: of_problem(genz("kinked", 2, seed)),
    "discontinuous": lambda seed: of_problem(genz("discontinuous", 2, seed)),
    "call option": lambda seed: of_problem(other("call option", seed), hj.Gaussian(np.zeros(3), 1.0)),
    "ishigami": lambda seed: of_problem(other("ishigami", seed)),
    "borehole": lambda _: of_problem(published("borehole")),
    "Oakley–O'Hagan": lambda _: of_problem(published("Oakley–O'Hagan")),
    "correlated loads": lambda _: correlated_loads(),
    "ignition": lambda _: ignition(),
    "radius": lambda _: radius(8),
}


def run(name, n, seed):
    problem = PROBLEMS[name](seed)
    return judged(hard.estimate(problem, seed, n), problem.mean, problem.spread / n**0.5, _TRUTH_ERROR * problem.spread)


def case(family, name, batch, n=64, runs=16, quick_runs=0):
    return Case(family, f"{name}, n = {n}", partial(run, name, n), runs, quick_runs, batch)


# Compiling for a new kind of measure or number of inputs costs as much as fifty runs, so most cases have two or three.
CASES = [
    case("smooth", "oscillatory", 2, quick_runs=10),
    case("smooth", "product peak", 2),
    case("smooth", "ishigami", 3),
    case("many inputs", "borehole", 8, runs=12),
    case("many inputs", "Oakley–O'Hagan", 15, n=256, runs=10),
    case("few runs", "radius", 8, n=16),
    case("few runs", "oscillatory", 2, n=16, quick_runs=10),
    case("few runs", "discontinuous", 2, n=16, quick_runs=10),
    case("kinks and jumps", "kinked", 2, quick_runs=10),
    case("kinks and jumps", "discontinuous", 2, quick_runs=10),
    case("kinks and jumps", "call option", 3),
    case("kinks and jumps", "correlated loads", "2, skewed", quick_runs=10),
    case("heavy tails", "gust drag", 3),
    case("heavy tails", "storm runoff", 1),
    case("events", "levee overtopped", "2, skewed", quick_runs=10),
    case("events", "near miss", 3),
    case("rare levels", "damage state", "2, skewed", quick_runs=10),
    case("rare levels", "retried request", "2, skewed"),
    case("tail penalties", "late delivery", 1),
    case("tail penalties", "frost damage", "2, skewed", quick_runs=10),
    case("peaks", "lighthouse", 1),
    case("peaks", "enzyme evidence", 2, quick_runs=10),
    case("failing regions", "diverges under load", "2, skewed"),
    case("failing regions", "equal rates", 2, quick_runs=10),
    case("mixtures", "contaminated sensor", "mixtures", runs=12),
    case("mixtures", "three sea states", "mixtures", runs=12),
    case("Empirical", "claims table", "rows", runs=12, quick_runs=8),
    case("Scored", "banana", "rows", runs=12),
    case("Scored", "two modes", "rows", runs=12),
]
