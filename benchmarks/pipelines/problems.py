"""Measures, each with the quantile map that plain JAX or SciPy code would use, and functions of standardised points.

None of these functions played a part in tuning, for which benchmarks/cubature/functions.py's TUNING was used.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

import herdjax as hj
from benchmarks.cubature.functions import HELD_OUT
from benchmarks.cubature.rules import sobol


class Problem(NamedTuple):
    measure: Any
    dim: int
    quantiles: Any  # from rows in the unit cube to points
    extra: int = 0  # columns of the cube beyond `dim`

    def sobol(self, n, seed):
        return self.quantiles(sobol(self.dim + self.extra, n, seed))

    def random(self, n, seed):
        return self.quantiles(np.random.default_rng(seed).random((n, self.dim + self.extra)))


def gaussian(dim):
    return Problem(hj.Gaussian(np.zeros(dim), 1.0), dim, special.ndtri)


def box(dim):
    return Problem(hj.Uniform(np.zeros(dim), 1.0), dim, lambda u: u)


def _marginals(dim):
    kinds = [stats.weibull_min(1.4), stats.gumbel_r(), stats.triang(0.2), stats.lognorm(0.4), stats.norm(3, 2)]
    return [kinds[i % len(kinds)] for i in range(dim)]


def _by_column(marginals, u):
    return np.column_stack([each.ppf(column) for each, column in zip(marginals, u.T, strict=True)])


def skewed(dim):
    return Problem(marginals := _marginals(dim), dim, lambda u: _by_column(marginals, u))


def copula(dim):
    marginals, root = _marginals(dim), np.linalg.cholesky(0.5 + 0.5 * np.eye(dim))
    return Problem(
        hj.Copula(marginals, 0.5), dim, lambda u: _by_column(marginals, special.ndtr(special.ndtri(u) @ root.T))
    )


def mixture(dim, count=3):
    rng = np.random.default_rng(dim + count)
    shares, means = rng.dirichlet(np.full(count, 2.0)), 1.5 * rng.normal(size=(count, dim))
    scales = rng.uniform(0.4, 1.2, (count, dim))

    def quantiles(u):
        owners = np.searchsorted(shares.cumsum()[:-1], u[:, 0])
        return means[owners] + scales[owners] * special.ndtri(u[:, 1:])

    return Problem(hj.GaussianMixture(shares, means, scales**2), dim, quantiles, 1)


def cloud(dim):
    return mixture(dim, 100)


def table(dim):
    rows = np.random.default_rng(dim).gamma(3, size=(2000, dim))
    return Problem(hj.Empirical(rows), dim, lambda u: rows[(u[:, 0] * len(rows)).astype(int)])


def families(dim, seed=0):
    """For each kind of function, a list of them. Each maps points (..., d) to values (..., 8), for eight variants."""
    rng = np.random.default_rng(100 + dim + 1000 * seed)
    axes = rng.normal(size=(dim, 8))
    axes /= np.linalg.norm(axes, axis=0)
    inner, bias = rng.normal(size=(dim, 16)) / dim**0.5, rng.normal(size=16) / 2
    outer, centres = rng.normal(size=(16, 8)), rng.normal(size=(dim, 8)) / 2
    columns, cuts = np.arange(8) % dim, rng.uniform(-1, 1, 8)

    def squares(z):
        return ((z**2).sum(-1, keepdims=True) - 2 * z @ centres + (centres**2).sum(0)) / dim

    return {
        "smooth": [
            *(lambda z, g=g: g(z @ axes) for g in HELD_OUT["ridge"]),
            lambda z: np.logaddexp(0, z @ inner + bias) @ outer,
            lambda z: np.tanh(z @ inner + bias) @ outer,
            lambda z: np.log(np.exp(z @ inner + bias) @ np.exp(outer)),
            lambda z: np.log1p(squares(z)),
        ],
        "kinks": [lambda z: np.abs(z @ axes - cuts), lambda z: np.maximum(z @ inner + bias, 0) @ outer],
        "steps": [
            lambda z: 1.0 * (z @ axes > cuts),
            lambda z: 1.0 * (np.abs(z @ axes - cuts) < 0.6),
            lambda z: 1.0 * (squares(z) > 1.25),
            lambda z: (z @ axes > cuts) + z[..., columns] / 2,
        ],
        "one input": [
            *(lambda z, g=g: g(z[..., columns]) for g in HELD_OUT["ridge"][::2]),
            lambda z: np.abs(z[..., columns] - cuts),
        ],
        "steps of one input": [
            lambda z: 1.0 * (z[..., columns] > cuts),
            lambda z: (z[..., columns] > cuts) + z[..., columns[::-1]] / 2,
        ],
    }


class Reference:
    """The means and spreads of functions under a measure, from 2¹⁸ Sobol' points."""

    def __init__(self, problem):
        points = problem.measure.points if isinstance(problem.measure, hj.Empirical) else problem.sobol(2**18, 999)
        self.centre, self.scale = points.mean(0), points.std(0)
        self.points = self.standardised(points)

    def standardised(self, points):
        return (points - self.centre) / self.scale

    def moments(self, function):
        values = function(self.points)
        return values.mean(0), values.std(0)
