"""Models of the kinds that applied papers fit, with their usual vague priors.

Of these, dose5, seir5, neuron6 and pumps10 played a part in tuning.
"""

import numpy as np
from scipy import special, stats

from benchmarks.evidence.problems import Problem, log_normal, normal_errors, parameters, rng

_DAYS = np.linspace(0, 20, 28)


def growth(x):
    """Gompertz's curve, with unknown noise."""

    def size(limit, rate, lag):
        return limit * np.exp(-np.exp(np.minimum(-rate * (_DAYS - lag), 50)))

    *shape, deviation = parameters(x)
    return normal_errors(size(48.0, 0.32, 6.5) + 1.8 * rng(70).normal(size=28), size(*shape), deviation)


_PLACES = np.sort(rng(71).uniform(0, 10, 18))
_FIELD = 1.5 * np.sin(_PLACES) + 0.2 * _PLACES - 1 + 0.3 * rng(72).normal(size=18)


def kriging(x):
    """The lengthscale, amplitude and noise of a Matérn 3/2 process."""
    length, amplitude, deviation = (each[..., None] for each in parameters(x))
    gaps = 3**0.5 * np.abs(_PLACES[:, None] - _PLACES) / length
    root = np.linalg.cholesky(amplitude**2 * (1 + gaps) * np.exp(-gaps) + (deviation**2 + 1e-8) * np.eye(18))
    return normal_errors(np.linalg.solve(root, _FIELD), 0, 1) - np.log(np.diagonal(root, axis1=-2, axis2=-1)).sum(-1)


def _arma_series():
    shocks, series = 0.4 * rng(73).normal(size=151), [0.0]
    for before, now in zip(shocks, shocks[1:], strict=False):
        series.append(0.3 + 0.7 * series[-1] + now + 0.45 * before)
    return series


_ARMA = _arma_series()


def arma(x):
    """ARMA(1, 1), whose likelihood is zero where it is not stationary and invertible."""
    level, memory, echo, deviation = np.moveaxis(x, -1, 0)
    error, total = 0, 0
    for before, now in zip(_ARMA, _ARMA[1:], strict=False):
        error = now - level - memory * before - np.clip(echo, -1, 1) * error
        total = total - (error / deviation) ** 2 / 2 - np.log(deviation * np.sqrt(2 * np.pi))
    return np.where((np.abs(memory) < 1) & (np.abs(echo) < 1), total, -np.inf)


_HOURS = np.geomspace(0.1, 36, 16)


def compartments(x):
    """A drug injected into the first of two compartments, with proportional errors."""

    def log_concentration(clearance, central, flow, peripheral):
        out, across, back = clearance / central, flow / central, flow / peripheral
        total = out + across + back
        fast = (total + np.sqrt(total**2 - 4 * out * back)) / 2
        slow = out * back / fast
        share = np.clip((fast - back) / (fast - slow), 1e-12, 1 - 1e-12)
        return np.log(100 / central) + np.logaddexp(np.log(share) - fast * _HOURS, np.log1p(-share) - slow * _HOURS)

    *rates, deviation = parameters(x)
    data = log_concentration(4.0, 12.0, 7.0, 35.0) + 0.12 * rng(74).normal(size=16)
    return normal_errors(data, log_concentration(*rates), deviation)


def _weekly_onsets(x):
    contact, incubation, recovery = np.moveaxis(x[..., :3], -1, 0)
    susceptible, exposed, infectious, weeks = 5e4 + 0 * contact, 0, 10, []
    for _ in range(18):
        weeks.append(0)
        for _ in range(7):
            caught, onsets = susceptible * -np.expm1(-contact * infectious / 5e4), exposed * -np.expm1(-incubation)
            susceptible, exposed = susceptible - caught, exposed + caught - onsets
            infectious, weeks[-1] = infectious * np.exp(-recovery) + onsets, weeks[-1] + onsets
    return np.stack(weeks, -1)


_NOTIFIED = rng(75).negative_binomial(25, 25 / (25 + 0.3 * _weekly_onsets(np.array([0.5, 0.25, 0.22]))))


def outbreak(x):
    """An SEIR epidemic. A share of the cases is notified, with negative binomial counts."""
    means, size = x[..., 3:4] * _weekly_onsets(x) + 0.1, x[..., 4:]
    ways, odds = -special.betaln(size, _NOTIFIED + 1) - np.log(size + _NOTIFIED), np.log(means / size)
    return np.sum(ways + _NOTIFIED * special.log_expit(odds) + size * special.log_expit(-odds), -1)


_TRAITS = np.column_stack([np.ones(120), rng(76).normal(size=(120, 5)) + rng(77).normal(1, 1, size=(120, 1))])
_EARNINGS = _TRAITS @ [3.0, 0.8, -0.4, 0.0, 1.5, 0.2] + 0.9 * rng(78).normal(size=120)


def earnings(x):
    """Linear regression on correlated covariates that are not centred, with unknown noise."""
    return normal_errors(_EARNINGS, x[..., :6] @ _TRAITS.T, x[..., 6:])


def _voltages(x):
    a, b, c, *state = np.moveaxis(x[..., :5], -1, 0)

    def slopes(state):
        voltage, recovery = np.clip(state, -5, 5)
        return np.array([c * (voltage - voltage**3 / 3 + recovery), (a - voltage - b * recovery) / c])

    path = [np.array(state)]
    for _ in range(120):
        path.append(path[-1] + 0.1 * slopes(path[-1] + 0.05 * slopes(path[-1])))
    return np.moveaxis(np.concatenate(path[::6]), 0, -1)


_TRACE = _voltages(np.array([0.2, 0.2, 3.0, -1.0, 1.0])) + 0.3 * rng(79).normal(size=42)


def neuron(x):
    """FitzHugh and Nagumo's oscillator, with unknown start and noise."""
    return normal_errors(_TRACE, _voltages(x), x[..., 5:])


_SERVICE = rng(80).uniform(5, 60, 8)
_FAILURES = rng(81).poisson(_SERVICE * np.exp(-1.2 + 0.6 * rng(82).normal(size=8)))


def pumps(x):
    """Eight failure rates with a common log-normal distribution, not centred."""
    logs = x[..., :1] + x[..., 1:2] * x[..., 2:] + np.log(_SERVICE)
    return np.sum(_FAILURES * logs - np.exp(logs) - special.gammaln(_FAILURES + 1), -1)


REALISTIC = {
    "kriging3": Problem(kriging, [stats.invgamma(4, scale=8), stats.halfnorm(scale=2), stats.halfnorm()]),
    "growth4": Problem(growth, [stats.halfcauchy(scale=50), stats.expon(), stats.norm(10, 5), stats.halfcauchy()]),
    "arma4": Problem(arma, [stats.norm(0, 5), stats.norm(), stats.norm(), stats.halfcauchy(scale=2.5)]),
    "dose5": Problem(compartments, [*(log_normal(median, 1) for median in (5, 20, 5, 20)), stats.halfcauchy()]),
    "seir5": Problem(
        outbreak, [stats.halfnorm(), log_normal(0.2, 0.4), log_normal(0.2, 0.4), stats.beta(2, 2), log_normal(10, 1)]
    ),
    "neuron6": Problem(
        neuron, [*[stats.norm(0, 0.4)] * 2, log_normal(2.5, 0.3), stats.norm(), stats.norm(), log_normal(0.4, 1)]
    ),
    "earnings7": Problem(earnings, [*[stats.norm(0, 10)] * 6, stats.halfcauchy(scale=2.5)]),
    "pumps10": Problem(pumps, [stats.norm(0, 3), stats.halfnorm(), *[stats.norm()] * 8]),
}
