"""Every distribution in `scipy.stats`, shifted and scaled, through `cubature` and `integrate`.

Each must give its mean within 1% of its standard deviation. Where that is not finite, the mean of a bounded function
stands in. A truth comes from SciPy's formula, or else from summing over cells. It exits with an error on a miss.
"""

import argparse
import sys
import time
import warnings

import numpy as np
from scipy import stats
from scipy.stats._distr_params import distcont, distdiscrete  # the shapes with which SciPy tests its own

import herdjax as hj
from benchmarks.harness import report

N, ALLOWED = 64, 0.01
LOC, SCALE = 2.7, 1.9
CELLS = 400


def distributions():
    for name, shapes in dict(distcont).items():
        yield name, getattr(stats, name)(*shapes, loc=LOC, scale=SCALE)
    for name, shapes in dict(each for each in distdiscrete if isinstance(each[0], str)).items():
        yield name, getattr(stats, name)(*shapes, loc=LOC)


def problem(distribution):
    """A function of the input, and its mean and standard deviation."""
    low, median, high = distribution.ppf([0.25, 0.5, 0.75])
    has_formula = any("_stats" in vars(kind) for kind in type(distribution.dist).__mro__[:-3])
    if has_formula and np.isfinite(std := distribution.std()):
        return np.positive, distribution.mean(), std
    width = max(high - low, 1)
    if hasattr(distribution, "pmf"):
        edges = LOC + 0.5 + np.arange(-1000, 1001)
    else:
        edges = median + width * np.sinh(np.sinh(np.linspace(-3, 3, CELLS + 1)))
        edges = np.unique(edges.clip(*distribution.ppf([1e-7, 1 - 1e-7])))
    points, masses = (edges[1:] + edges[:-1]) / 2, np.diff(distribution.cdf(edges))
    is_light = not has_formula and np.abs(points[masses > 0] - median).max() < 1e3 * width
    function = np.positive if is_light else lambda x: np.tanh((x - median) / width)
    values = function(points)
    mean = np.average(values, weights=masses)
    return function, mean, np.average((values - mean) ** 2, weights=masses) ** 0.5


def row(name, distribution):
    with warnings.catch_warnings(action="ignore"):
        function, mean, std = problem(distribution)
    began = time.perf_counter()
    rule = hj.cubature(distribution, N)
    between = time.perf_counter()
    estimate = hj.integrate(lambda x: function(x[0]), distribution, N)
    return {
        "distribution": name,
        "bounded": function is not np.positive,
        "cubature error": abs(rule.weights @ function(rule.points[:, 0]) - mean) / std,
        "integrate error": abs(estimate.mean - mean) / std,
        "cubature (s)": between - began,
        "integrate (s)": time.perf_counter() - between,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="all by default")
    names = parser.parse_args().names
    rows = [row(name, distribution) for name, distribution in distributions() if name in names or not names]
    report("scipy-distributions", rows)
    missed = [each for each in rows if not np.max([each["cubature error"], each["integrate error"]]) < ALLOWED]
    print(
        f"{len(rows) - len(missed)} of {len(rows)} are within {ALLOWED:.0%}.",
        *(each["distribution"] for each in missed),
    )
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
