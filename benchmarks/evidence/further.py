"""Further problems that `evidence` was tuned on. Six have two modes."""

import numpy as np
from scipy import special, stats

from benchmarks.evidence.problems import ERRORS, TIMES, Problem, log_normal, normal_errors, oral_dose, parameters, rng

_LIFETIMES = 3 * rng(21).weibull(1.7, 30)


def survival(x):
    """Weibull lifetimes, censored at 4."""
    shape, scale = parameters(x)
    ages = np.minimum(_LIFETIMES, 4) / scale
    return np.sum((_LIFETIMES < 4) * (np.log(shape / scale) + (shape - 1) * np.log(ages)) - ages**shape, axis=-1)


_SUBSTRATE = np.geomspace(0.05, 3, 14)


def enzyme(x):
    """Michaelis and Menten's rate, with unknown noise."""
    most, half, deviation = parameters(x)
    rates = 2 * _SUBSTRATE / (0.6 + _SUBSTRATE) + 0.08 * rng(22).normal(size=14)
    return normal_errors(rates, most * _SUBSTRATE / (half + _SUBSTRATE), deviation)


_SENSORS = np.array([-2.0, -0.7, 0.6, 2.0])


def ranging(x):
    """Ranges with a common bias, from sensors on a line. The source may be on either side, which gives two modes."""
    along, across, bias = parameters(x)
    ranges = np.hypot(0.4 - _SENSORS, 1.3) + 0.1 + 0.08 * rng(36).normal(size=4)
    return normal_errors(ranges, np.hypot(along - _SENSORS, across) + bias, 0.08)


def _new_cases(x):
    contact, recovery, infected = np.moveaxis(x[..., :3], -1, 0)
    susceptible, cases = np.maximum(1000 - infected, 0), []
    for _ in range(24):
        cases.append(susceptible * -np.expm1(-contact * infected / 1000))
        susceptible, infected = susceptible - cases[-1], infected * np.exp(-recovery) + cases[-1]
    return np.stack(cases, -1)


_REPORTS = rng(25).poisson(0.4 * _new_cases(np.array([0.7, 0.25, 4.0])))


def epidemic(x):
    """Daily counts, of which an unknown share is reported."""
    means = x[..., 3:] * _new_cases(x) + 0.01
    return np.sum(special.xlogy(_REPORTS, means) - means - special.gammaln(_REPORTS + 1), axis=-1)


_FLOODS = stats.genextreme.rvs(0.15, 10, 2, size=40, random_state=26)


def extremes(x):
    """The generalised extreme value distribution, whose likelihood is zero once its end passes a datum."""
    return stats.genextreme.logpdf(_FLOODS, *parameters(x)).sum(-1)


_DOSES = np.repeat(np.linspace(-3, 3, 9), 3)


def dose_response(x):
    floor, ceiling, middle, slope, deviation = parameters(x)
    data = 0.2 + 1.5 * special.expit(1.4 * (_DOSES - 0.3)) + 0.1 * rng(27).normal(size=27)
    return normal_errors(data, floor + (ceiling - floor) * special.expit(slope * (_DOSES - middle)), deviation)


def robust_regression(x):
    """Five coefficients and a scale, with Student errors."""
    design = rng(28).normal(size=(50, 5))
    data = design @ [1.0, -0.5, 0.0, 2.0, 0.3] + 0.5 * rng(29).standard_t(4, 50)
    return stats.t.logpdf(data, 4, x[..., :5] @ design.T, x[..., 5:]).sum(-1)


def counts(x):
    """Poisson regression on eight correlated covariates."""
    design = 0.4 * (rng(30).normal(size=(80, 8)) + 0.6 * rng(31).normal(size=(80, 1)))
    data, logs = rng(32).poisson(np.exp(design @ (0.6 * rng(33).normal(size=8)))), x @ design.T
    return np.sum(data * logs - np.exp(logs) - special.gammaln(data + 1), axis=-1)


def tournament(x):
    """Ten players' strengths, from six games between each pair, by a probit link."""
    first, second = np.triu_indices(10, 1)
    strengths = 0.7 * rng(34).normal(size=10)
    wins, leads = (
        rng(35).binomial(6, special.ndtr(strengths[first] - strengths[second])),
        x[..., first] - x[..., second],
    )
    return np.sum(wins * special.log_ndtr(leads) + (6 - wins) * special.log_ndtr(-leads), axis=-1)


_CLUSTERED = np.concatenate([rng(23).normal(-1.2, 0.6, 18), rng(24).normal(1.4, 0.6, 22)])


def swapped_labels(x):
    """Two clusters whose means can swap, which gives two modes."""
    first, second, deviation = parameters(x)
    logs = [-(((_CLUSTERED - mean) / deviation) ** 2) / 2 for mean in (first, second)]
    return np.sum(np.logaddexp(*logs) - np.log(2 * deviation * np.sqrt(2 * np.pi)), axis=-1)


def two_rates(x):
    """The sum of two decays, whose rates and amplitudes can swap."""
    times = np.geomspace(0.05, 8, 25)
    first, second, fast, slow = parameters(x)
    data = 1.2 * np.exp(-3 * times) + 0.8 * np.exp(-0.3 * times) + 0.05 * ERRORS
    return normal_errors(data, first * np.exp(-fast * times) + second * np.exp(-slow * times), 0.05)


def two_lines(x):
    """Two spectral lines of one height and width, whose places can swap."""

    def intensity(first, second, height, width):
        return height * sum(1 / (1 + ((TIMES - centre) / width) ** 2) for centre in (first, second))

    return normal_errors(intensity(1.2, 2.7, 1.0, 0.35) + 0.12 * ERRORS, intensity(*parameters(x)), 0.12)


_SERIES = np.convolve(rng(40).normal(size=121), [1, 0.5], "valid")


def moving_average(x):
    """Whittle's likelihood for MA(1), which is the same for a coefficient and its inverse."""
    coefficient, deviation = parameters(x)
    powers, angles = np.abs(np.fft.rfft(_SERIES)[1:60]) ** 2 / 120, np.arange(1, 60) * np.pi / 60
    spectrum = deviation**2 * (1 + coefficient**2 + 2 * coefficient * np.cos(angles))
    return -np.sum(np.log(spectrum) + powers / spectrum, axis=-1)


FURTHER = {
    "weibull2": Problem(survival, [stats.gamma(2), log_normal(2, 1)]),
    "enzyme3": Problem(enzyme, [stats.uniform(0, 10), stats.expon(), stats.loguniform(0.01, 1)]),
    "mirror3": Problem(ranging, [stats.uniform(-3, 6), stats.norm(0.3, 1.5), stats.norm(0, 0.2)], modes=2),
    "gev3": Problem(extremes, [stats.norm(0, 0.3), stats.norm(10, 3), log_normal(2, 0.6)]),
    "sir4": Problem(epidemic, [log_normal(0.6, 0.5), log_normal(0.3, 0.5), log_normal(5, 0.8), stats.beta(3, 3)]),
    "hill5": Problem(
        dose_response,
        [stats.norm(0, 0.5), stats.norm(2, 1), stats.uniform(-3, 6), log_normal(1, 0.6), stats.halfnorm(scale=0.3)],
    ),
    "robust6": Problem(robust_regression, [*[stats.norm(0, 2)] * 5, stats.halfcauchy()]),
    "poisson8": Problem(counts, [stats.norm()] * 8),
    "probit10": Problem(tournament, [stats.norm()] * 10),
    "labels3": Problem(swapped_labels, [stats.norm(0, 2), stats.norm(0.3, 2), log_normal(0.7, 0.5)], modes=2),
    "inverse2": Problem(moving_average, [stats.norm(1, 1), log_normal(0.7, 0.7)], modes=2),
    "rates4": Problem(two_rates, [log_normal(1, 0.5)] * 2 + [log_normal(1.2, 1.2), log_normal(0.9, 1.2)], modes=2),
    "lines4": Problem(two_lines, [stats.uniform(0, 4)] * 2 + [log_normal(1, 0.5), log_normal(0.4, 0.5)], modes=2),
    "flip4": Problem(oral_dose, [log_normal(median, 1) for median in (0.6, 0.5, 1, 0.3)], modes=2),
}
