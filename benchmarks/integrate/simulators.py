"""Published test simulators, with the input distributions that their sources give."""

from functools import cache
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.integrate.integrands import NORMAL, SIMULATORS, Problem, simulator


def with_mean(f, inputs):
    """The problem, with its mean from 2²² scrambled Sobol' points."""
    problem, net = Problem(f, inputs, np.nan), stats.qmc.Sobol(len(inputs), rng=0, bits=52)
    return problem._replace(mean=np.mean([f(problem.from_cube(net.random(2**17))).mean() for _ in range(32)]))


def sulfur():
    """The direct radiative forcing of sulfate aerosols: Charlson et al. (1992), with Penner et al.'s (1994) inputs."""
    medians = np.array([71, 0.5, 5.5, 5, 0.3, 1.7, 0.58, 0.39, 0.72])
    widths = np.log([1.15, 1.5, 1.5, 1.4, 1.3, 1.2, 1.4, 1.1, 1.2])
    constant = -0.5 * 1361 * 3e12 / 5.1e14 / 365
    inputs = [stats.lognorm(width, scale=median) for width, median in zip(widths, medians, strict=True)]
    return Problem(lambda x: constant * np.prod(x, axis=0), inputs, constant * np.prod(medians * np.exp(widths**2 / 2)))


def welch():
    """Welch et al. (1992)."""
    slopes = np.array([0, 5, 8, 0, 100, -3, 3, 0, -9, -1, -7, 0, 0, -4, 6, 0, -1, -3, -500, 0]) / 100

    def f(x):
        return 5 * x[11] / (1 + x[0]) + 5 * (x[3] - x[19]) ** 2 + 40 * x[18] ** 3 + x[12] ** 2 / 4 + slopes @ x

    return Problem(f, [stats.uniform(-0.5, 1)] * 20, 41 / 48)


def oakley_ohagan():
    """Oakley and O'Hagan (2004)."""
    a, b, c, *rows = np.loadtxt(Path(__file__).with_name("oakley_ohagan.txt"))
    matrix = np.array(rows)

    def f(x):
        return a @ x + b @ np.sin(x) + c @ np.cos(x) + (x * (matrix @ x)).sum(0)

    return Problem(f, [NORMAL] * 15, c.sum() * np.exp(-0.5) + matrix.trace())


TUNING = {name: lambda name=name: simulator(name) for name in SIMULATORS}
TUNING |= {"sulfur": sulfur, "Welch": welch, "Oakley–O'Hagan": oakley_ohagan}
UNTUNED = {}


@cache
def published(name):
    return (TUNING | UNTUNED)[name]()
