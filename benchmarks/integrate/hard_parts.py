"""What both halves of the hard cases are built from: their form, and exact or accurate moments."""

import inspect
import itertools
import math
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate

HEAVY, EVENT, LEVEL = "heavy-tailed inputs", "events", "rare levels"
PENALTY, PEAK, FAILING = "tail penalties", "likelihood peaks", "failing regions"
TABLE, MIXTURE, SCORED = "heavy-tailed tables", "mixtures", "Scored"


class Case(NamedTuple):
    family: str
    f: Callable  # of one point (d,)
    measure: Any  # anything that `integrate` takes
    mean: float
    spread: float  # the standard deviation of f, or inf
    log_or_smooth: bool  # whether f or log f is smooth


def builders(*functions):
    """Map each function's name, with spaces, to a cached `build(seed=0)`. Only those that take a seed are given it."""

    def builder(function):
        cached, is_random = cache(function), bool(inspect.signature(function).parameters)
        return wraps(function)(lambda seed=0: cached(seed) if is_random else cached())

    return {function.__name__.replace("_", " "): builder(function) for function in functions}


def failing(f, fails):
    """f, but NaN where `fails` is true. The whole f remains as `__wrapped__`."""
    return wraps(f)(lambda x: np.nan if fails(x) else f(x))


class Moments(NamedTuple):
    mean: float
    spread: float

    @classmethod
    def from_raw(cls, first, second):
        return cls(float(first), math.sqrt(max(second - first**2, 0)))

    @property
    def raw(self):
        return np.array([self.mean, self.mean**2 + self.spread**2])


def event(probability):
    return Moments.from_raw(probability, probability)


def total(*terms):
    """Of a sum of independent terms."""
    return Moments(sum(term.mean for term in terms), math.hypot(*(term.spread for term in terms)))


def product(*factors):
    """Of a product of independent factors."""
    return Moments.from_raw(*math.prod(factor.raw for factor in factors))


def blend(weights, parts):
    """Under a mixture, from the moments under each part."""
    return Moments.from_raw(*np.average([part.raw for part in parts], axis=0, weights=weights))


def over(values, weights=None):
    """Of finitely many values."""
    return Moments.from_raw(*(np.average(np.power(values, power, dtype=float), weights=weights) for power in (1, 2)))


def log_normal(centre, width):
    """Of exp(N(centre, width²))."""
    return Moments.from_raw(np.exp(centre + width**2 / 2), np.exp(2 * centre + 2 * width**2))


def along(g, distribution, *kinks):
    """Of g(X) for one continuous input, by adaptive quadrature between the kinks."""
    edges = sorted({*distribution.support(), distribution.median(), *kinks})

    def moment(power):
        def integrand(x):
            density = distribution.pdf(x)
            return density and density * g(x) ** power  # g may overflow where there is no mass

        pieces = itertools.pairwise(edges)
        return sum(integrate.quad(integrand, *piece, epsabs=0, epsrel=1e-11, limit=200)[0] for piece in pieces)

    return Moments.from_raw(moment(1), moment(2))


def on_gaussian(g, mean, cov, nodes=201):
    """Of an analytic g of columns (d, n) under N(mean, cov), by the trapezoid rule, which converges geometrically."""
    z = np.stack(np.meshgrid(*[np.linspace(-10, 10, nodes)] * len(mean))).reshape(len(mean), -1)
    return over(g((z.T @ np.linalg.cholesky(cov).T + mean).T), np.exp(-(z**2).sum(0) / 2))
