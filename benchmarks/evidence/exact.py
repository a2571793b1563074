"""Likelihoods whose evidence is a formula or a product of one-dimensional integrals, for the tests and the check."""

import numpy as np
from scipy import integrate, special, stats

import herdjax as hj

NORMAL = [stats.norm()] * 2


def peak(centre, width, offset=0.0):
    return lambda x: stats.norm.logpdf(x, centre, width).sum(-1) + offset


def conjugate(centre, width):
    """log Z for `peak` under the standard normal prior."""
    return stats.norm.logpdf(centre, 0, np.hypot(1, width)).sum()


def separable(*factors):
    """The log-likelihood that sums these, with a prior, and its log Z by the trapezoid rule."""
    grid = np.linspace(-15, 15, 60001)
    truth = sum(special.logsumexp(each(grid) + stats.norm.logpdf(grid, 0, 2), b=30 / 60000) for each in factors)
    prior = [stats.norm(0, 2)] * len(factors)
    return lambda x: sum(each(column) for each, column in zip(factors, x.T, strict=True)), prior, truth


def by_quadrature(marginal, centre, width):
    ends = centre - 8 * width, centre + 8 * width
    return np.log(integrate.quad(lambda x: marginal.pdf(x) * stats.norm.pdf(x, centre, width), *ends)[0])


def plateau(x):
    """A Gaussian core, with a tenth of the mass in outliers."""
    return np.logaddexp(np.log(0.9) + stats.norm.logpdf(x, 0.3, 0.1), np.log(0.1) + stats.norm.logpdf(x, 0.3, 1.5))


def penalised(dim):
    """A Gaussian in the unit cube, less a huge penalty where the first two parameters sum to over 1."""
    smooth, truth = peak(0.45, 0.1), stats.norm.logcdf(1, 0.9, 0.1 * 2**0.5)  # the cube cuts off under 1e-4
    return lambda x: smooth(x) - 1e6 * (x[:, :2].sum(1) > 1), [stats.uniform()] * dim, truth


_FACTORS = {
    "cauchy": stats.cauchy(0.3, 0.1).logpdf,
    "student": stats.t(3, 0.3, 0.1).logpdf,
    "laplace": stats.laplace(0.3, 0.1).logpdf,
    "plateau": plateau,
}
# Likelihoods that no smooth model follows, each with its prior and log Z.
AWKWARD = {f"{name}{dim}": separable(*[factor] * dim) for name, factor in _FACTORS.items() for dim in (2, 4, 6)}
AWKWARD |= {f"penalty{dim}": penalised(dim) for dim in (2, 4, 6)}

ROWS = np.random.default_rng(0).normal(1, 1, size=(3000, 2))
KDE, COUNTS = stats.gaussian_kde(ROWS[:50, 0]), np.arange(40)
CENTRE, WIDTH = np.array([1.0, 1.5]), 0.2
TILTED = np.array([[1, 0.6], [0.6, 1]])
SECOND = conjugate(CENTRE[1:], WIDTH)
LATTICE = np.indices((4, 4)).reshape(2, -1).T
# Each kind of prior, with log Z for `peak(CENTRE, WIDTH)`.
PRIORS = {
    "skewed": (
        [stats.lognorm(1), stats.uniform(0, 1.6)],
        by_quadrature(stats.lognorm(1), 1.0, WIDTH) + np.log(stats.norm.cdf(0.1 / WIDTH) / 1.6),
    ),
    "copula": (
        hj.Copula(NORMAL, 0.6),
        stats.multivariate_normal.logpdf(CENTRE, cov=TILTED + WIDTH**2 * np.eye(2)),
    ),
    "count": (
        [stats.poisson(3), stats.norm()],
        np.log(stats.poisson.pmf(COUNTS, 3) @ stats.norm.pdf(COUNTS, 1.0, WIDTH)) + SECOND,
    ),
    "finite": ([stats.randint(0, 4)] * 2, special.logsumexp(peak(CENTRE, WIDTH)(LATTICE), b=1 / 16)),
    "rows": (hj.Empirical(ROWS), special.logsumexp(peak(CENTRE, WIDTH)(ROWS), b=1 / len(ROWS))),
    "kde": ([KDE, stats.norm()], np.log(KDE.integrate_gaussian(1.0, WIDTH**2)) + SECOND),
    "mixture": (
        hj.Mixture([1, 3], [hj.Uniform([-1, -1], [1, 3]), hj.Gaussian(np.zeros(2), 1.0)]),
        np.log(1 / 4 / 8 / 2 + 3 / 4 * np.exp(conjugate(CENTRE, WIDTH))),
    ),
    "density": (hj.Density(lambda x: 7 - x @ x / 2, 3 * ROWS[:20]), conjugate(CENTRE, WIDTH)),
}
