"""Problems that were kept out of the tuning of `evidence`, but for factor4, kalman4 and catches8."""

import numpy as np
from scipy import special, stats

from benchmarks.evidence.problems import Problem, log_normal, normal_errors, parameters, rng

_LITTERS = rng(50).integers(6, 16, 20)
_AFFECTED = rng(51).binomial(_LITTERS, rng(52).beta(1.5, 5, 20))


def litters(x):
    """Beta-binomial counts, by their mean and concentration."""
    mean, concentration = parameters(x)
    first, second = mean * concentration, (1 - mean) * concentration
    return np.sum(special.betaln(first + _AFFECTED, second + _LITTERS - _AFFECTED) - special.betaln(first, second), -1)


def shot(x):
    """Where a shot from a 3 m wall landed, and a rough reading of its speed. A flat and a steep arc both fit."""
    angle, speed = parameters(x)
    up = speed * np.sin(angle)
    reach = speed * np.cos(angle) * (up + np.sqrt(up**2 + 2 * 9.81 * 3)) / 9.81
    return normal_errors(35.0, reach, 0.5) + normal_errors(20.2, speed, 0.4)


def _returns():
    variance, returns = 1.0, []
    for shock in rng(53).normal(size=200):
        returns.append(shock * variance**0.5)
        variance = 0.08 + 0.2 * returns[-1] ** 2 + 0.72 * variance
    return returns


_RETURNS = _returns()


def volatility(x):
    """GARCH(1, 1), whose likelihood is zero where it is not stationary."""
    base, reaction, memory = np.moveaxis(x, -1, 0)
    variance, total = np.ones_like(base), 0
    for each in _RETURNS:
        total = total - (each**2 / variance + np.log(2 * np.pi * variance)) / 2
        variance = base + reaction * each**2 + memory * variance
    return np.where(reaction + memory < 1, total, -np.inf)


_NIGHTS = np.arange(-3, 4) + 0.01 * rng(54).normal(size=7)


def aliased(x):
    """A star's cycle, seen once a night. A frequency f and its alias 1 - f both fit."""

    def brightness(frequency, amplitude, phase):
        return amplitude * np.cos(2 * np.pi * frequency * _NIGHTS + phase)

    return normal_errors(brightness(0.35, 1.0, 0.6) + 0.25 * rng(55).normal(size=7), brightness(*parameters(x)), 0.25)


_SCORES = rng(56).normal(size=(60, 1)) * [0.9, 0.6, -0.7] + 0.6 * rng(57).normal(size=(60, 3))


def one_factor(x):
    """Three loadings, whose signs can flip together, and a residual deviation."""
    loadings, residual = x[..., :3], x[..., 3] ** 2
    total = residual + (loadings**2).sum(-1)
    squares = ((_SCORES**2).sum() - ((loadings @ _SCORES.T) ** 2).sum(-1) / total) / residual
    return -squares / 2 - 30 * (2 * np.log(residual) + np.log(total) + 3 * np.log(2 * np.pi))


_READINGS = (
    2 + np.convolve(0.5 * rng(58).normal(size=159), 0.8 ** np.arange(40), "valid") + 0.4 * rng(59).normal(size=120)
)


def hidden_state(x):
    """An autoregression seen through noise, by the Kalman filter."""
    level, memory, shock, error = np.moveaxis(x, -1, 0)
    mean, variance, total = 0, shock**2 / (1 - memory**2), 0
    for reading in _READINGS:
        surprise, spread = reading - level - mean, variance + error**2
        total = total - (surprise**2 / spread + np.log(2 * np.pi * spread)) / 2
        mean = memory * (mean + variance / spread * surprise)
        variance = memory**2 * variance * error**2 / spread + shock**2
    return total


_MOMENTS = np.linspace(0, 5, 40)


def ringing(x):
    """A damped oscillation with unknown noise."""

    def signal(amplitude, damping, frequency, phase):
        return amplitude * np.exp(-damping * _MOMENTS) * np.cos(frequency * _MOMENTS + phase)

    *shape, deviation = parameters(x)
    return normal_errors(signal(1.5, 0.5, 3.3, 0.4) + 0.15 * rng(60).normal(size=40), signal(*shape), deviation)


_EXPOSURES = np.column_stack([np.ones(70), rng(61).normal(size=(70, 4))])
_CLAIMS = rng(62).negative_binomial(3, 3 / (3 + np.exp(_EXPOSURES @ [1.2, 0.5, -0.4, 0.0, 0.2])))


def claims(x):
    """Negative binomial regression: five coefficients and a dispersion."""
    logs, size = x[..., :5] @ _EXPOSURES.T, x[..., 5:]
    ways, odds = -special.betaln(size, _CLAIMS + 1) - np.log(size + _CLAIMS), logs - np.log(size)
    return np.sum(ways + _CLAIMS * special.log_expit(odds) + size * special.log_expit(-odds), -1)


_SITES = np.column_stack([np.ones(100), rng(63).normal(size=(100, 3))])
_CATCHES = rng(64).poisson(np.exp(_SITES @ [1.0, 0.4, -0.3, 0.2]))
_CATCHES *= rng(65).random(100) < special.expit(_SITES @ [0.7, -0.9, 0.0, 0.6])


def catches(x):
    """Zero-inflated Poisson regression, with four coefficients for each part."""
    logs, odds = x[..., :4] @ _SITES.T, x[..., 4:] @ _SITES.T
    present = special.log_expit(odds) + _CATCHES * logs - np.exp(logs) - special.gammaln(_CATCHES + 1)
    return np.sum(np.where(_CATCHES, present, np.logaddexp(present, special.log_expit(-odds))), -1)


_TRAVELLERS = np.column_stack([np.ones(120), rng(66).normal(size=(120, 4))])
_UTILITIES = np.column_stack([np.zeros(120), _TRAVELLERS @ (0.8 * rng(67).normal(size=(5, 2)))])
_CHOICES = (_UTILITIES + rng(68).gumbel(size=(120, 3))).argmax(1)


def choices(x):
    """A multinomial logit for three alternatives."""
    bus, train = x[..., :5] @ _TRAVELLERS.T, x[..., 5:] @ _TRAVELLERS.T
    return np.sum((_CHOICES == 1) * bus + (_CHOICES == 2) * train - np.logaddexp(0, np.logaddexp(bus, train)), -1)


HELD_OUT = {
    "litters2": Problem(litters, [stats.beta(2, 2), log_normal(10, 1.5)]),
    "shot2": Problem(shot, [stats.uniform(0, np.pi / 2), log_normal(18, 0.3)], modes=2),
    "garch3": Problem(volatility, [stats.expon(scale=0.3), stats.uniform(), stats.uniform()]),
    "alias3": Problem(aliased, [stats.uniform(0.2, 0.6), log_normal(1, 0.5), stats.norm()], modes=2),
    "factor4": Problem(one_factor, [stats.norm(0.2, 1), stats.norm(), stats.norm(), stats.halfnorm()], modes=2),
    "kalman4": Problem(hidden_state, [stats.norm(0, 3), stats.uniform(0, 0.99), *[log_normal(0.5, 0.7)] * 2]),
    "ringing5": Problem(
        ringing, [log_normal(1, 0.7), log_normal(0.4, 0.7), stats.norm(3, 0.5), stats.norm(), stats.expon(scale=0.3)]
    ),
    "claims6": Problem(claims, [*[stats.norm(0, 1.5)] * 5, stats.gamma(2, scale=3)]),
    "catches8": Problem(catches, [stats.norm()] * 4 + [stats.norm(0, 1.5)] * 4),
    "choices10": Problem(choices, [stats.norm(0, 2)] * 10),
}
