"""What a `Surrogate` says from 64 runs, against brute force.

Errors and widths are in units of f's standard deviation for a quantile, of the truth for a variance and a
probability, and of 1 for the total Sobol' indices.
"""

from functools import cache, partial

import jax
import numpy as np

import herdjax as hj
from benchmarks.check.cases import Case, judged
from benchmarks.check.integrate import PROBLEMS
from benchmarks.cubature.measures import drawn
from benchmarks.cubature.rules import sobol
from benchmarks.integrate import hard
from benchmarks.integrate.integrands import Problem
from benchmarks.integrate.truths import REPLICATES, spreads, with_errors

_LEAST_ERROR = 1e-6  # of a truth, in the units above


def problem_of(name, seed):
    """The integrand is the same for every seed, so that its truths are found once. Scored draws are not."""
    fixed = PROBLEMS[name](0)
    return PROBLEMS[name](seed) if isinstance(fixed.measure, hj.Scored) else fixed


def samples(name):
    """Values of f that stand for its distribution, with a row for each independent set."""
    problem = PROBLEMS[name](0)
    measure = problem.measure
    if isinstance(measure, hj.Scored):  # the draws are exact, and each seed has others
        draws = np.vstack([PROBLEMS[name](seed).measure.points for seed in range(128)])
        return problem.f(draws.T).reshape(REPLICATES, -1)
    if isinstance(measure, hj.Empirical):  # two equal sets, since the rows give the exact answers
        return np.tile(problem.f(np.asarray(measure.points).T), (2, 1))
    dim = getattr(measure, "dim", None) or len(getattr(measure, "marginals", measure))
    with jax.enable_x64(True):
        return np.array([problem.f(drawn(measure)(sobol(dim, 2**16, seed)).T) for seed in range(REPLICATES)])


@cache
def truths(name):
    """Each quantity's value and standard error, and the threshold of the probability."""
    problem = PROBLEMS[name](0)
    values = samples(name)
    threshold = np.quantile(values, 0.9)
    known = with_errors(
        {
            "variance": values.var(1),
            "quantile": np.quantile(values, 0.95, axis=1),
            "probability": (values > threshold).mean(1),
        }
    )
    if name in hard.CASES:  # these know their variance, which a sample puts too low under heavy tails
        known["variance"] = [problem.spread**2, 0.0]
    if isinstance(problem.measure, list):
        known["indices"] = spreads(Problem(problem.f, problem.measure, problem.mean), 2, 2)["total indices"]
    return known, threshold


def run(name, seed):
    problem, (known, threshold) = problem_of(name, seed), truths(name)
    surrogate = hard.estimate(problem, seed).integrator.surrogate()
    answers = {
        "variance": (surrogate.variance(), known["variance"][0]),
        "quantile": (surrogate.quantile(0.95), problem.spread),
        "probability": (surrogate.probability(lambda value: value > threshold), known["probability"][0]),
    }
    if "indices" in known:
        answers["indices"] = surrogate.sobol().total, 1.0
    found = {}
    for quantity, (estimate, unit) in answers.items():
        truth, error = map(np.array, known[quantity])
        measured = judged(estimate, truth, unit, np.maximum(error, _LEAST_ERROR * unit))
        found |= {f"{quantity} {kind}": value for kind, value in measured.items()}
    return found


def case(family, name, batch, runs=10, quick_runs=0):
    return Case(family, name, partial(run, name), runs, quick_runs, batch)


CASES = [
    case("smooth", "oscillatory", 2, quick_runs=8),
    case("smooth", "ishigami", 3),
    case("smooth", "gust drag", 3),
    case("rough", "kinked", 2, quick_runs=8),
    case("rough", "discontinuous", 2, quick_runs=8),
    case("rough", "ignition", 7),
    case("rough", "frost damage", "2, skewed", quick_runs=8),
    case("rough", "damage state", "2, skewed"),
    case("other measures", "correlated loads", "2, skewed", quick_runs=8),
    case("other measures", "contaminated sensor", "mixture"),
    case("other measures", "claims table", "rows"),
    case("other measures", "banana", "rows"),
]
