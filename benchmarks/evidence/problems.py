"""The first sixteen problems that `evidence` was tuned on. Each log-likelihood takes points of shape (..., d)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats


class Problem(NamedTuple):
    log_likelihood: Callable
    prior: list  # one SciPy distribution for each parameter
    modes: int = 1
    log_evidence: float | None = None  # if it has a closed form

    @property
    def dim(self):
        return len(self.prior)

    @property
    def calls(self):
        return 25 * (self.dim + 2)

    def at_scores(self, scores):
        """The parameters whose normal scores under the prior these are."""
        scores = np.moveaxis(np.clip(scores, -8, 8), -1, 0)
        tails = special.ndtr(-np.abs(scores))
        columns = [np.where(z < 0, p.ppf(t), p.isf(t)) for p, z, t in zip(self.prior, scores, tails, strict=True)]
        return np.stack(columns, -1)


def rng(seed):
    return np.random.default_rng(seed)


def parameters(x):
    """Each with a last axis of length 1, to broadcast against data."""
    return [x[..., [index]] for index in range(x.shape[-1])]


def log_normal(median, shape):
    return stats.lognorm(shape, scale=median)


def normal_errors(data, mean, deviation):
    return -(((data - mean) / deviation) ** 2 / 2 + np.log(deviation * np.sqrt(2 * np.pi))).sum(-1)


def rotated(deviations, seed):
    """A covariance with these principal deviations along random axes."""
    axes = np.linalg.qr(rng(seed).normal(size=(len(deviations), len(deviations))))[0]
    return axes @ np.diag(np.square(deviations)) @ axes.T


def gaussian(mean, covariance, offset=0.0):
    density = stats.multivariate_normal(mean, covariance)
    return lambda x: density.logpdf(x) + offset


def rosenbrock(bend, pull):
    def log_likelihood(x):
        head, tail = x[..., :-1], x[..., 1:]
        return -np.sum(bend * (tail - head**2) ** 2 + pull * (head - 1) ** 2, axis=-1)

    return log_likelihood


def conjugate(*components):
    """A sum of Gaussians, each a mean, a covariance and a log weight, under a standard normal prior."""
    parts, dim = [gaussian(*each) for each in components], len(components[0][0])
    logs = [gaussian(mean, covariance + np.eye(dim), offset)(np.zeros(dim)) for mean, covariance, offset in components]
    return Problem(
        lambda x: np.logaddexp.reduce([part(x) for part in parts]),
        [stats.norm()] * dim,
        len(parts),
        np.logaddexp.reduce(logs),
    )


def two_modes(dim):
    centre = np.array([1.0, -0.8, 0.5, 0.3])[:dim]
    major = centre, rotated(np.linspace(0.1, 0.25, dim), 1), np.log(0.6)
    return conjugate(major, (0.2 - centre, rotated(np.linspace(0.12, 0.2, dim), 2), np.log(0.4)))


def student():
    density = stats.multivariate_t(np.full(4, 0.4), rotated([0.05, 0.1, 0.15, 0.2], 3), df=3)
    peak = density.logpdf(density.loc)
    return lambda x: density.logpdf(x) - peak


def logistic(dim, rows, seed):
    draws = rng(seed)
    design = draws.normal(size=(rows, dim)) + 0.7 * draws.normal(size=(rows, 1))
    design[:, 0] = 1
    signs = 2 * (draws.random(rows) < special.expit(design @ draws.normal(size=dim))) - 1
    return lambda x: special.log_expit(signs * (x @ design.T)).sum(-1)


TIMES, ERRORS = np.linspace(0, 4, 25), rng(5).normal(size=25)


def decay(x):
    """The offset presses against its bound at zero."""
    amplitude, rate, offset, deviation = parameters(x)
    data = 2 * np.exp(-0.8 * TIMES) + 0.1 * ERRORS
    return normal_errors(data, amplitude * np.exp(-rate * TIMES) + offset, deviation)


def cut_decay(x):
    """A solver fails across part of the posterior."""
    return np.where(x[..., 0] * x[..., 1] <= 1.8, decay(x), -np.inf)


def oral_dose(x):
    """Absorption and elimination can swap, which gives a second mode with 4% of the mass."""
    hours = 6 * TIMES[1:13]

    def concentration(absorption, elimination, volume):
        slower, gap = np.minimum(absorption, elimination), np.abs(absorption - elimination)
        return 10 * absorption * hours / volume * np.exp(-slower * hours) * special.exprel(-gap * hours)

    *rates, deviation = parameters(x)
    return normal_errors(concentration(1.2, 0.2, 2.0) + 0.15 * ERRORS[:12], concentration(*rates), deviation)


def spectral_line(x):
    def intensity(height, centre, width, background, slope):
        return height / (1 + ((TIMES - centre) / width) ** 2) + background * np.exp(slope * (TIMES - 2))

    counts, means = rng(6).poisson(intensity(30, 2.3, 0.4, 10, -0.2)), intensity(*parameters(x))
    return (special.xlogy(counts, means) - means - special.gammaln(counts + 1)).sum(-1)


def eight_schools(x):
    effects, errors = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18]) / 2
    return normal_errors(effects, x[..., [0]] + x[..., [1]] * x[..., 2:], errors)


def _log_populations(x):
    birth, predation, death, gain, *start = np.moveaxis(x, -1, 0)

    def slopes(logs):
        prey, predators = np.exp(np.minimum(logs, 9))
        return np.array([birth - predation * predators, gain * prey - death])

    path = [np.log(start)]
    for _ in range(40):
        path.append(path[-1] + 0.2 * slopes(path[-1] + 0.1 * slopes(path[-1])))
    return np.moveaxis(np.concatenate(path[4::4]), 0, -1)


_CENSUS = _log_populations(np.array([0.8, 0.5, 0.9, 0.4, 3.5, 0.9])) + 0.15 * ERRORS[:20]


def predator_prey(x):
    return normal_errors(_CENSUS, _log_populations(x), 0.15)


STANDARD = stats.norm()
_DECAY = [log_normal(1, 1), log_normal(1, 1), stats.uniform(), stats.halfnorm(scale=0.5)]
_LINE = [
    stats.uniform(0, 100),
    stats.uniform(0, 4),
    stats.loguniform(0.1, 2),
    stats.gamma(2, scale=10),
    stats.norm(0, 0.5),
]
FIRST = {
    "narrow2": conjugate(([0.7, -0.4], 0.05**2 * np.eye(2), -1000)),
    "banana2": Problem(rosenbrock(10, 0.5), [stats.norm(0, 2)] * 2),
    "modes2": two_modes(2),
    "rosen4": Problem(rosenbrock(3, 0.2), [stats.norm(0, 2)] * 4),
    "modes4": two_modes(4),
    "student4": Problem(student(), [STANDARD] * 4),
    "decay4": Problem(decay, _DECAY),
    "cut4": Problem(cut_decay, _DECAY),
    "pk4": Problem(oral_dose, [log_normal(median, 1) for median in (1, 0.3, 2, 0.3)], modes=2),
    "logit5": Problem(logistic(5, 40, 4), [stats.norm(0, 2.5)] * 5),
    "peak5": Problem(spectral_line, _LINE),
    "gauss6": Problem(
        gaussian(rng(1).uniform(-1.5, 1.5, 6), rotated(np.geomspace(0.01, 0.5, 6), 6)),
        [stats.uniform(-5, 10)] * 6,
        log_evidence=-6 * np.log(10),  # the box is over seven standard deviations away
    ),
    "lotka6": Problem(predator_prey, [log_normal(median, 0.5) for median in (1, 0.5, 1, 0.5, 3, 1)]),
    "gauss10": conjugate((0.7 * rng(2).normal(size=10), rotated(np.geomspace(0.01, 0.5, 10), 10), 0)),
    "logit10": Problem(logistic(10, 100, 7), [stats.norm(0, 2.5)] * 10),
    "schools10": Problem(eight_schools, [stats.norm(0, 5), stats.halfnorm(scale=5), *[STANDARD] * 8]),
}
