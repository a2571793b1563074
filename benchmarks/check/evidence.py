"""log Z from `evidence`, in nats.

Runs with a fixed n measure the error for so many calls, and often have too few to end the search. So it is mostly the
runs with no n, which stop as soon as they converge, that can be misleading.
"""

from functools import cache, partial

import numpy as np
from scipy import stats

import herdjax as hj
from benchmarks.check.cases import Case, judged
from benchmarks.evidence.accuracy import evidence_of
from benchmarks.evidence.exact import CENTRE, NORMAL, PRIORS, ROWS, WIDTH, conjugate, peak, separable
from benchmarks.evidence.problems import Problem
from benchmarks.evidence.sets import PROBLEMS
from benchmarks.evidence.truths import truth_of

_LEAST_ERROR = 1e-4  # of a truth
_HARMLESS_ERROR = 0.05


def exact(log_likelihood, prior, log_evidence):
    return Problem(log_likelihood, prior, log_evidence=log_evidence)


def half_plane(x):
    return np.where(x.sum(1) < 0, -np.inf, peak(0.0, 0.3)(x))


def disc(x):
    return np.where(np.hypot(*(x - 1).T) < 0.5, 0.0, -np.inf)


def outliers(x):
    return np.logaddexp(stats.norm.logpdf(x, 0.5, 0.1), np.log(0.1) + stats.norm.logpdf(x, 0.5, 1))


EXACT = {
    "cauchy2": exact(*separable(*[stats.cauchy(0.3, 0.1).logpdf] * 2)),
    "cauchy4": exact(*separable(*[stats.cauchy(0.3, 0.1).logpdf] * 4)),
    "laplace3": exact(*separable(*[stats.laplace(0.3, 0.1).logpdf] * 3)),
    "outliers3": exact(*separable(*[outliers] * 3)),
    "half plane2": exact(half_plane, NORMAL, conjugate([0.0, 0.0], 0.3) - np.log(2)),
    "disc2": exact(disc, NORMAL, np.log(stats.ncx2.cdf(0.25, 2, 2))),
    "Gaussian": exact(peak(CENTRE, WIDTH), hj.Gaussian(np.zeros(2), 1.0), conjugate(CENTRE, WIDTH)),
    "Scored": exact(peak(CENTRE, WIDTH), hj.Scored(ROWS, 1 - ROWS), conjugate(CENTRE - 1, WIDTH)),
} | {kind: exact(peak(CENTRE, WIDTH), *known) for kind, known in PRIORS.items()}


@cache
def truth(name):
    """log Z and its standard error."""
    problem = (EXACT | PROBLEMS)[name]
    if problem.log_evidence is not None:
        return problem.log_evidence, _LEAST_ERROR
    known = truth_of(name, problem)
    return known["log_evidence"], max(known["error"], _LEAST_ERROR)


def run(name, calls, is_noisy, seed):
    result, (log_evidence, error) = evidence_of((EXACT | PROBLEMS)[name], calls, seed, is_noisy), truth(name)
    found = judged(result.log_evidence, log_evidence, 1.0, error)
    is_wrong = found["error"] > max(3 * found["width"], _HARMLESS_ERROR)
    return found | {"converged": float(result.converged), "misleading": float(result.converged and is_wrong)}


def case(family, name, calls, runs=10, quick_runs=0):
    is_noisy = family == "noise"
    label = f"{name}, n = {calls or 'none'}" + ", noisy" * is_noisy
    # One process has all the cases of a problem whose truth is written to a file.
    batch = family if name in EXACT else f"{PROBLEMS[name].dim} parameters"
    return Case(family, label, partial(run, name, calls, is_noisy), runs, quick_runs, batch)


CASES = [
    case("smooth", "banana2", 100),
    case("smooth", "decay4", 150, quick_runs=6),
    case("smooth", "logit5", 175),
    case("smooth", "poisson8", 250),
    case("two modes", "modes2", 100, quick_runs=6),
    case("two modes", "mirror3", 125),
    case("few calls", "banana2", 30, runs=20, quick_runs=10),
    case("few calls", "decay4", 70, runs=20, quick_runs=10),
    case("few calls", "rosen4", 80, runs=16, quick_runs=10),
    case("few calls", "logit5", 60, runs=16),
    case("heavy tails", "cauchy2", 100, runs=16, quick_runs=10),
    case("heavy tails", "laplace3", 125, runs=12, quick_runs=8),
    case("heavy tails", "outliers3", 125),
    case("heavy tails", "cauchy4", 150, quick_runs=6),
    case("heavy tails", "student4", 150, runs=12, quick_runs=8),
    case("noise", "narrow2", 100, runs=16, quick_runs=10),
    case("noise", "banana2", 200),
    case("edges", "half plane2", 100, quick_runs=6),
    case("edges", "disc2", 100),
    case("edges", "cut4", 150),
    case("no n", "decay4", None),
    case("no n", "mirror3", None),
    case("no n", "cauchy2", None, quick_runs=6),
    case("no n", "half plane2", None, quick_runs=6),
    *(case("priors", kind, 50) for kind in ("Gaussian", "skewed", "copula", "count", "mixture", "rows", "Scored")),
]
