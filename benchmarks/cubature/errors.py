"""A rule's errors under N(0, I), against truths by one-dimensional quadrature."""

import numpy as np
from scipy import special, stats

from benchmarks.cubature.functions import directions
from benchmarks.cubature.rules import whitened_sobol

SCORES = np.linspace(-7.5, 7.5, 6000)
MASSES = special.softmax(-(SCORES**2) / 2)


def normal_errors(make, dim, n, seeds, functions):
    radii = np.where(SCORES < 0, stats.chi2.ppf(special.ndtr(SCORES), dim), stats.chi2.isf(special.ndtr(-SCORES), dim))
    found = []
    for seed in seeds:
        x, w = make(dim, n, seed)
        t = x @ directions(dim, seed)
        kinds = {
            "ridge": (t, "ridge"),
            "one input": (x, "ridge"),
            "rough": (t, "rough"),
            "rough, one input": (x, "rough"),
        }
        row = {
            k: [np.mean((w @ g(at) - MASSES @ g(SCORES)) ** 2) for g in functions[of]] for k, (at, of) in kinds.items()
        }
        row["radius"] = [(w @ g((x**2).sum(1), dim) - MASSES @ g(radii, dim)) ** 2 for g in functions["radius"]]
        found.append(row)
    return {kind: np.sqrt(np.mean([row[kind] for row in found], 0)) for kind in found[0]}


def against_sobol(make, dim, n, seeds, functions):
    mine, theirs = (normal_errors(each, dim, n, seeds, functions) for each in (make, whitened_sobol))
    row = {kind: float(stats.gmean(mine[kind] / theirs[kind])) for kind in mine}
    return row | {f"worst {kind}": float((mine[kind] / theirs[kind]).max()) for kind in ("ridge", "radius")}
