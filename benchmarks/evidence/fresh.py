"""More models of the kinds that applied papers fit, with their usual priors. None played a part in tuning."""

import numpy as np
from scipy import special, stats

from benchmarks.evidence.problems import Problem, log_normal, normal_errors, parameters, rng

_MINUTES = np.array([2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 150, 180, 240, 300.0])


def metabolite(x):
    """A parent compound turns into a metabolite, which is cleared. Both are measured, with proportional errors."""

    def log_amounts(dose, conversion, loss, clearance):
        slower, gap = np.minimum(conversion + loss, clearance), np.abs(conversion + loss - clearance)
        formed = np.log(conversion * _MINUTES * special.exprel(-gap * _MINUTES)) - slower * _MINUTES
        return np.log(dose) + np.concatenate([-(conversion + loss) * _MINUTES, formed], -1)

    *rates, deviation = parameters(x)
    data = log_amounts(80.0, 0.012, 0.007, 0.009) + 0.15 * rng(90).normal(size=28)
    return normal_errors(data, log_amounts(*rates), deviation)


def _log_loads(x):
    infectivity, death, production, first = np.moveaxis(x[..., :4], -1, 0)
    target, infected, virus, days = 1 + 0 * death, 0, first, []
    for _ in range(12):
        for _ in range(12):
            caught = target * -np.expm1(-infectivity * virus / 12)
            target, infected = target - caught, infected * np.exp(-death / 12) + caught
            virus = virus * np.exp(-4 / 12) + production * infected / 12
        days.append(np.log(virus + 1e-9))
    return np.stack(days, -1)


_LOADS = _log_loads(np.array([1.5, 0.9, 14.0, 1e-3])) + 0.4 * rng(91).normal(size=(2, 12))


def infection(x):
    """A virus that is limited by its target cells. Its growth rate fixes little but a product of the parameters."""
    return sum(normal_errors(each, _log_loads(x), x[..., 4:]) for each in _LOADS)


def _concentrations(x):
    feed, rate, speed, *state = np.moveaxis(x[..., :5], -1, 0)

    def slopes(state):
        one, other = np.clip(state, 0, 20)
        return speed * np.array([feed - (rate + 1) * one + one**2 * other, rate * one - one**2 * other])

    path = [np.array(state)]
    for _ in range(130):
        path.append(np.clip(path[-1] + 0.08 * slopes(path[-1] + 0.04 * slopes(path[-1])), 0, 20))
    return np.moveaxis(np.concatenate(path[::10]), 0, -1)


_ASSAYS = _concentrations(np.array([1.0, 2.3, 1.0, 1.4, 1.2])) + 0.2 * rng(92).normal(size=28)


def brusselator(x):
    """Prigogine's chemical oscillator, with unknown start and noise."""
    return normal_errors(_ASSAYS, _concentrations(x), x[..., 5:])


def _log_densities(x):
    first, second, crowding, rivalry, *state = np.moveaxis(x[..., :6], -1, 0)

    def slopes(logs):
        one, other = np.exp(np.minimum(logs, 4))
        return np.array([first - crowding * one - 0.02 * other, second - rivalry * one - 0.05 * other])

    path = [np.log(state)]
    for _ in range(64):
        path.append(path[-1] + 0.25 * slopes(path[-1] + 0.125 * slopes(path[-1])))
    return np.concatenate([np.stack(path[::4], -1)[index] for index in (0, 1)], -1)


_CULTURES = _log_densities(np.array([0.6, 0.9, 0.03, 0.06, 0.5, 0.8])) + np.repeat([0.15, 0.25], 17) * rng(93).normal(
    size=34
)


def competition(x):
    """Gause's two species in one culture, each with its own noise."""
    return normal_errors(_CULTURES, _log_densities(x), np.repeat(x[..., 6:], 17, -1))


_SOWN = rng(94).integers(25, 90, 8)
_GERMINATED = rng(95).binomial(_SOWN, special.expit(-0.3 + 0.6 * rng(96).normal(size=8)))


def seeds(x):
    """Germination on eight plates, whose log odds have a common normal distribution, not centred."""
    return stats.binom.logpmf(_GERMINATED, _SOWN, special.expit(x[..., :1] + x[..., 1:2] * x[..., 2:])).sum(-1)


def _positive_normal(mean, deviation):
    return stats.truncnorm(-mean / deviation, np.inf, mean, deviation)


FRESH = {
    "metabolite5": Problem(metabolite, [log_normal(100, 1), *[log_normal(0.01, 1)] * 3, stats.halfcauchy()]),
    "virus5": Problem(
        infection,
        [log_normal(1, 0.5), stats.halfnorm(scale=2), log_normal(10, 0.5), log_normal(1e-3, 1), stats.expon()],
    ),
    "brusselator6": Problem(
        brusselator,
        [log_normal(1, 0.3), _positive_normal(2, 0.7), log_normal(1, 0.3), *[log_normal(1.5, 0.5)] * 2, stats.expon()],
    ),
    "competition8": Problem(
        competition,
        [*[_positive_normal(1, 0.5)] * 2, *[_positive_normal(0.05, 0.05)] * 2, *[log_normal(1, 1)] * 2]
        + [log_normal(0.3, 1)] * 2,
    ),
    "seeds10": Problem(seeds, [stats.norm(0, 2.5), stats.halfnorm(), *[stats.norm()] * 8]),
}
