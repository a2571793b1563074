"""`cubature` and the default kernel under N(0, I), over a range of sizes."""

import functools
import time

import numpy as np

import herdjax as hj
from benchmarks.cubature.errors import against_sobol
from benchmarks.cubature.rules import fixed, with_key
from herdjax.rules.standard import standard_rule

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


def gaussian(seeds, functions):
    for dim, n in SIZES:
        standard_rule.cache_clear()
        began = time.process_time()
        hj.cubature(hj.Gaussian(np.zeros(dim), 1.0), n)
        built = time.process_time() - began
        yield {"d": dim, "n": n, **against_sobol(fixed, dim, n, range(seeds), functions), "build s": built}


def default_kernel(seeds, functions):
    for dim, n in [(3, 48), (5, 128), (20, 128), (50, 128)]:
        methods = {
            "sbq(None)": functools.partial(hj.sbq, None),
            "sbq(RBF(√d))": functools.partial(hj.sbq, hj.RBF(dim**0.5)),
            "herd(None)": functools.partial(hj.herd, None),
            "refine(None, sbq)": lambda measure, n, key: hj.refine(None, measure, hj.sbq(None, measure, n, key=key)),
        }
        for name, method in methods.items():
            make = functools.cache(functools.partial(with_key, method=method))
            row, (x, w) = against_sobol(make, dim, n, range(min(seeds, 4)), functions), make(dim, n, 0)
            yield {"d": dim, "n": n, "method": name, **row, "E z²": (w @ x**2).mean(), "farthest": abs(x).max()}
