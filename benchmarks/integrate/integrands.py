"""Integrands with known means: the Genz families, standard simulators, and a few more."""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special, stats


class Problem(NamedTuple):
    f: Callable  # of one point (d,), or of many (d, n)
    inputs: list  # one SciPy distribution per input
    mean: float

    def from_cube(self, u):
        """Rows of the unit cube as columns of inputs."""
        return np.stack([each.ppf(column) for each, column in zip(self.inputs, u.T, strict=True)])

    def spread(self):
        """The standard deviation of f, which puts the errors of different integrands on one scale."""
        return self.f(self.from_cube(stats.qmc.Sobol(len(self.inputs), rng=0).random(4096))).std()


UNIT, NORMAL = stats.uniform(), stats.norm()

# The sum of each family's coefficients, which sets how hard it is.
GENZ_DIFFICULTY = {
    "oscillatory": 9.0,
    "product peak": 7.25,
    "corner peak": 1.85,
    "gaussian": 7.03,
    "kinked": 20.4,
    "discontinuous": 4.3,
}


def genz(family, d, seed):
    """A random member of a Genz family on the unit cube."""
    rng = np.random.default_rng([seed, d, list(GENZ_DIFFICULTY).index(family)])
    a, u = rng.uniform(size=d), rng.uniform(0.05, 0.95, size=d)
    a *= GENZ_DIFFICULTY[family] / a.sum()
    cut = np.where(np.arange(d) < 2, u, 1.0)
    f, mean = {
        "oscillatory": (
            lambda x: np.cos(2 * np.pi * u[0] + x.T @ a),
            lambda: np.cos(2 * np.pi * u[0] + a.sum() / 2) * np.prod(np.sin(a / 2) / (a / 2)),
        ),
        "product peak": (
            lambda x: np.prod(1 / (a**-2 + (x.T - u) ** 2), axis=-1),
            lambda: np.prod(a * (np.arctan(a * (1 - u)) + np.arctan(a * u))),
        ),
        "corner peak": (lambda x: (1 + x.T @ a) ** -(d + 1.0), lambda: _corner_peak_mean(a)),
        "gaussian": (
            lambda x: np.exp(-((x.T - u) ** 2) @ a**2),
            lambda: np.prod(np.sqrt(np.pi) / (2 * a) * (special.erf(a * (1 - u)) + special.erf(a * u))),
        ),
        "kinked": (
            lambda x: np.exp(-np.abs(x.T - u) @ a),
            lambda: np.prod(-(np.expm1(-a * u) + np.expm1(-a * (1 - u))) / a),
        ),
        "discontinuous": (
            lambda x: np.exp(x.T @ a) * np.all(cut >= x.T, axis=-1),
            lambda: np.prod(np.expm1(a * cut) / a),
        ),
    }[family]
    return Problem(f, [UNIT] * d, float(mean()))


def _corner_peak_mean(a):
    # The alternating sum over the cube's corners cancels badly, so its terms carry 60 digits.
    exact = [Fraction(each) for each in a]
    corners = itertools.chain.from_iterable(itertools.combinations(exact, size) for size in range(len(a) + 1))
    total = sum((-1) ** len(corner) * (10**60 // (1 + sum(corner))) for corner in corners)
    return Fraction(total, 10**60) / (math.factorial(len(a)) * math.prod(exact))


def _borehole(x):
    rw, r, tu, hu, tl, hl, length, kw = x
    log_ratio = np.log(r / rw)
    return 2 * np.pi * tu * (hu - hl) / (log_ratio * (1 + 2 * length * tu / (log_ratio * rw**2 * kw) + tu / tl))


def _otl_circuit(x):
    rb1, rb2, rf, rc1, rc2, beta = x
    gain = beta * (rc2 + 9)
    return ((12 * rb2 / (rb1 + rb2) + 0.74) * gain + 11.35 * rf + 0.74 * rf * gain / rc1) / (gain + rf)


def _piston(x):
    mass, area, v0, k, p0, ta, t0 = x
    force, gas = p0 * area + 19.62 * mass - k * v0 / area, p0 * v0 * ta / t0
    volume = area / (2 * k) * (np.sqrt(force**2 + 4 * k * gas) - force)
    return 2 * np.pi * np.sqrt(mass / (k + area**2 * gas / volume**2))


def _wing_weight(x):
    sw, wfw, aspect, sweep, q, taper, tc, nz, wdg, wp = x
    cos = np.cos(np.radians(sweep))
    shape = (aspect / cos**2) ** 0.6 * taper**0.04 * (100 * tc / cos) ** -0.3
    return 0.036 * sw**0.758 * wfw**0.0035 * q**0.006 * shape * (nz * wdg) ** 0.49 + sw * wp


def _between(lows, highs):
    return [stats.uniform(low, high - low) for low, high in zip(lows, highs, strict=True)]


def _on_box(f, lows, highs, nodes):
    """The problem on a box, its mean by a Gauss-Legendre product rule with `nodes` points in each input."""
    rules = [np.polynomial.legendre.leggauss(count) for count in nodes]
    axes = [low + (high - low) * (x + 1) / 2 for (x, _), low, high in zip(rules, lows, highs, strict=True)]
    mean = f(np.meshgrid(*axes, indexing="ij", sparse=True))
    for _, weights in reversed(rules):
        mean = mean @ weights / 2
    return Problem(f, _between(lows, highs), float(mean))


@cache
def simulator(name):
    if name == "borehole":
        bounded = _between([63070, 990, 63.1, 700, 1120, 9855], [115600, 1110, 116, 820, 1680, 12045])
        return Problem(
            _borehole, [stats.norm(0.1, 0.0161812), stats.lognorm(1.0056, 0, np.exp(7.71)), *bounded], 73.738935
        )
    if name == "otl circuit":
        return _on_box(_otl_circuit, [50, 25, 0.5, 1.2, 0.25, 50], [150, 70, 3, 2.5, 1.2, 300], [12] * 6)
    if name == "piston":
        lows, highs = [30, 0.005, 0.002, 1000, 9e4, 290, 340], [60, 0.02, 0.01, 5000, 11e4, 296, 360]
        return _on_box(_piston, lows, highs, [10, 28, 20, 20, 6, 3, 4])
    lows, highs = [150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1700, 0.025], [200, 300, 10, 10, 45, 1, 0.18, 6, 2500, 0.08]
    return _on_box(_wing_weight, lows, highs, [4, 3, 5, 5, 6, 6, 7, 7, 4, 1])


SIMULATORS = {"borehole": 8, "otl circuit": 6, "piston": 7, "wing weight": 10}
OTHERS = {"ishigami": 3, "lognormal sum": 4, "g-function": 6, "call option": 3, "half-space": 2}


def other(name, seed):
    """Integrands unlike the Genz families: interactions, Gaussian inputs, kinks and jumps off the axes."""
    d = OTHERS[name]
    rng = np.random.default_rng([seed, d])
    a, level = rng.normal(size=d), rng.uniform(-1, 1)
    a /= np.linalg.norm(a)
    if name == "ishigami":
        inputs = _between([-np.pi] * 3, [np.pi] * 3)
        return Problem(lambda x: np.sin(x[0]) * (1 + 0.1 * x[2] ** 4) + 7 * np.sin(x[1]) ** 2, inputs, 3.5)
    if name == "g-function":
        damping = np.array([0, 0.5, 3, 9, 99, 99])
        return Problem(lambda x: np.prod((np.abs(4 * x.T - 2) + damping) / (1 + damping), axis=-1), [UNIT] * d, 1.0)
    if name == "lognormal sum":
        return Problem(lambda x: np.exp(x.T * a).sum(axis=-1), [NORMAL] * d, np.exp(a**2 / 2).sum())
    if name == "call option":
        mean = NORMAL.pdf(level) - level * NORMAL.sf(level)
        return Problem(lambda x: np.maximum(x.T @ a - level, 0.0), [NORMAL] * d, mean)
    return Problem(lambda x: 1.0 * (x.T @ a > level), [NORMAL] * d, NORMAL.sf(level))


def problem(name, d, seed):
    if name in GENZ_DIFFICULTY:
        return genz(name, d, seed)
    return simulator(name) if name in SIMULATORS else other(name, seed)
