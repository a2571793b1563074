"""`cubature`. A gain is the error of as many Sobol' points over ours, for one kind of function.

The Sobol' points are mirrored and whitened where that keeps them in the support.
"""

from functools import cache, partial

import jax
import numpy as np

import herdjax as hj
from benchmarks.check.cases import Case
from benchmarks.compress.scoring import clustered
from benchmarks.cubature.errors import against_sobol
from benchmarks.cubature.functions import HELD_OUT
from benchmarks.cubature.measures import INPUTS, comparison, random_mixture
from benchmarks.cubature.rules import arrays, fixed, with_key

_KINDS = "ridge", "one input", "rough", "radius"
# Each has its family, its dimension, and a function that makes it.
_MEASURES = {
    "box, d = 2": ("boxes", 2, lambda: hj.Uniform(np.zeros(2), 1.0)),
    "box, d = 5": ("boxes", 5, lambda: hj.Uniform(np.zeros(5), 1.0)),
    "3 Gaussians": ("mixtures", 2, lambda: random_mixture(3, 2, 2.0)),
    "4 Gaussians": ("mixtures", 5, lambda: random_mixture(4, 5, 1.0)),
    "skewed": ("SciPy inputs", 4, lambda: INPUTS["skewed"]),
    "heavy tails": ("SciPy inputs", 4, lambda: INPUTS["heavy tails"]),
    "discrete": ("SciPy inputs", 4, lambda: INPUTS["discrete"]),
    "mixed": ("SciPy inputs", 5, lambda: INPUTS["mixed"]),
    "copula": ("Copula", 3, lambda: INPUTS["copula"]),
    "rows": ("Empirical", 3, lambda: hj.Empirical(clustered(4000, 3, 0))),
}


def gains(ratios):
    return {f"{kind} gain": 1 / ratios[kind] for kind in _KINDS if kind in ratios}


def from_scores(dim, n, seed):
    """From 2,000 draws that are too high and too wide, with the scores of N(0, I)."""
    draws = np.random.default_rng(seed).normal(0.3, 1.3, (2000, dim))
    return arrays(hj.cubature(hj.Scored(draws, -draws), n, key=jax.random.key(seed)))


@jax.enable_x64(True)
def run_gaussian(make, dim, n, seed):
    ratios = against_sobol(make, dim, n, [seed], HELD_OUT)
    # A rule with no key is the same for every seed. Only errors along the seed's directions vary as the test assumes.
    return gains({kind: ratios[kind] for kind in ("ridge", "rough")} if make is fixed else ratios)


@cache
def prepared(name):
    family, dim, make = _MEASURES[name]
    measure = make()
    return measure, comparison(measure, dim, HELD_OUT, whitens=family in ("boxes", "mixtures"))


@jax.enable_x64(True)
def run(name, n, seed):
    measure, ratios = prepared(name)
    return gains(ratios([arrays(hj.cubature(measure, n, key=jax.random.key(seed)))], n, [seed]))


@jax.enable_x64(True)
def run_fixed(name, seed):
    """The seed sets the size, since that is the only way to get another rule."""
    (measure, ratios), n = prepared(name), 48 + 2 * (seed % 16)
    return gains(ratios([arrays(hj.cubature(measure, n))], n, [seed]))


CASES = [
    *(
        Case(family, f"{family}, d = {dim}, n = {n}", partial(run_gaussian, make, dim, n), 16, 16, "Gaussian")
        for family, make in [("Gaussian", with_key), ("Gaussian with no key", fixed)]
        for dim, n in [(2, 16), (5, 40), (20, 160)]
    ),
    Case("Scored", "Scored", partial(run_gaussian, from_scores, 3, 64), 16, 16, "Gaussian"),
    *(Case(family, name, partial(run, name, 64), 16, 16, "others") for name, (family, *_) in _MEASURES.items()),
    *(
        Case(f"{family} with no key", f"{name} with no key", partial(run_fixed, name), 16, 16, "others with no key")
        for name, (family, *_) in _MEASURES.items()
    ),
]
