"""Errors under N(0, I), against truths by one-dimensional quadrature."""

import functools
import time

import numpy as np
from scipy import special, stats

import herdjax as hj
from benchmarks.cubature.functions import directions
from benchmarks.cubature.rules import ours, whitened_sobol
from herdjax.rules.standard import standard_rule

SCORES = np.linspace(-7.5, 7.5, 6000)
MASSES = special.softmax(-(SCORES**2) / 2)
SIZES = [
    (1, 8),
    (2, 16),
    (2, 100),
    (3, 24),
    (3, 200),
    (4, 32),
    (5, 10),
    (5, 40),
    (5, 41),
    (5, 100),
    (5, 1000),
    (5, 5000),
]
SIZES += [(10, 20), (10, 80), (10, 500), (20, 40), (20, 160), (20, 1000), (50, 100), (50, 400), (50, 2000)]


def normal_errors(make, dim, n, seeds, functions):
    radii = np.where(SCORES < 0, stats.chi2.ppf(special.ndtr(SCORES), dim), stats.chi2.isf(special.ndtr(-SCORES), dim))
    found = []
    for seed in range(seeds):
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


def gaussian(seeds, functions):
    for dim, n in SIZES:
        standard_rule.cache_clear()
        began = time.process_time()
        hj.cubature(hj.Gaussian(np.zeros(dim), 1.0), n)
        built = time.process_time() - began
        yield {"d": dim, "n": n, **against_sobol(ours, dim, n, seeds, functions), "build s": built}


def default_kernel(seeds, functions):
    for dim, n in [(3, 48), (5, 128), (20, 128), (50, 128)]:
        methods = {
            "sbq(None)": functools.partial(hj.sbq, None),
            "sbq(RBF(√d))": functools.partial(hj.sbq, hj.RBF(dim**0.5)),
            "herd(None)": functools.partial(hj.herd, None),
            "refine(None, sbq)": lambda measure, n, key: hj.refine(None, measure, hj.sbq(None, measure, n, key=key)),
        }
        for name, method in methods.items():
            make = functools.cache(functools.partial(ours, method=method))
            row, (x, w) = against_sobol(make, dim, n, min(seeds, 4), functions), make(dim, n, 0)
            yield {"d": dim, "n": n, "method": name, **row, "E z²": (w @ x**2).mean(), "farthest": abs(x).max()}
