"""Rough simulators that were written after the error bars were tuned. Each f takes a column for each point.

Every jump and switch has a probability of 1% or more. Tune nothing on these.
"""

import numpy as np
from scipy import stats

from benchmarks.integrate.integrands import NORMAL, UNIT
from benchmarks.integrate.rough_tuning import HEAVY, JUMP, KINK, SWITCH


def reservoir(x):
    """The water delivered over two seasons, from a store that spills when it is full."""
    level, delivered = 3 * x[2], 0
    for inflow in x[:2]:
        level = np.minimum(level + inflow, 5)
        release = np.minimum(level, 2 + x[3])
        level, delivered = level - release, delivered + release
    return delivered + 0.2 * level


def yield_margin(x):
    """Tresca's criterion for plane stress."""
    first, second = 120 + 30 * x[0], 40 + 45 * x[1]
    return x[2] - np.max([np.abs(first), np.abs(second), np.abs(first - second)], axis=0)


def comfort_energy(x):
    """Heating below 16 degrees, and cooling above 23."""
    indoors = 17 + 6 * x[0] + 3 * x[1]
    return (1 + x[2]) * np.maximum(16 - indoors, 0) + 2.2 * np.maximum(indoors - 23, 0) + 0.5 * x[3]


def limiting_nutrient(x):
    return np.minimum(x[0] / (0.6 + x[0]), x[1] / (1.5 + x[1])) * (1 + 0.1 * x[2]) - 0.1 * x[3] * x[4]


def collar(x):
    """A share that is hedged between 0.9 and 1.2, and sold abroad."""
    return np.clip(x[0], 0.9, 1.2) * x[1] + 0.1 * x[0]


def stall(x):
    angle = 9 + 3 * x[0] + 2 * x[1]
    return np.where(angle < 14, 0.11 * angle, 0.7 + 0.01 * angle) * (1 + 0.04 * x[2])


def parcel_price(x):
    """By the band of the weight, and by the distance."""
    return np.array([4, 7, 13])[np.digitize(x[0], [1, 3])] + 2 * x[1] + 0.3 * x[0]


def missed_connection(x):
    """A journey's time, with a wait for the next train if the first leg runs late."""
    first = 30 + x[0] + 2 * x[1]
    return np.where(first < 40, 40, 70) + 25 * x[2] + 0.1 * first


def freezing(x):
    """The heat that is drawn from water, with the latent heat if it ends below zero."""
    end = 3 + 4 * x[0] - 5 * x[1] + 0.5 * x[2]
    return x[3] * (4.2 * (15 + x[4] - end) + 334 * (end < 0))


def bonus(x):
    sales = x[:5].T @ np.array([3, 2, 2, 1, 1])
    return 0.1 * sales + 1.5 * (sales > 5.5) * (x[5] > 0.25)


def spare_engine(x):
    return 2 * x[0] + x[1] ** 2 + x[3] * (9 + 6 * x[2] * x[1])


def lightning(x):
    """A strike does harm only where it passes the arrester's rating."""
    return x[0] + 0.3 * x[1] + 8 * x[3] * np.maximum(x[2] - 0.7, 0)


def sensor_fault(x):
    """A reading that is right, stuck at zero or doubled."""
    return np.array([1, 0, 2])[x[0].astype(int)] * (5 + x[1]) + 0.2 * x[2]


def thermal_runaway(x):
    """About 2% of cells make more heat than they can shed."""
    heat = x[0] ** 2 * x[1] / (1 + 0.4 * x[2])
    return 25 + 10 * heat + 150 * (heat > 1.75)


def strike_delay(x):
    return np.maximum(x[0], x[1]) + x[2] + 14 * x[3] + 4 * x[4] * x[2]


def wave_force(x):
    return x[0] ** 2 * (1 + 0.2 * x[1]) + 1.5 * x[0] / x[2]


def excess_of_loss(x):
    return np.maximum(x[:3].sum(0) - 3, 0) + 0.1 * x[0]


def tail_latency(x):
    """A request that is sent twice, and waits for the quicker answer and then for a disk."""
    return np.minimum(x[0], 0.5 + x[1]) + x[2] * (0.5 + x[3])


def dose_ratio(x):
    return x[0] * x[1] / (0.2 + x[2]) + np.abs(x[3])


def levered_return(x):
    daily = 0.02 * (x[0] + 0.5 * x[1])
    return np.maximum(3 * daily, -0.15) - 0.01 * np.abs(x[2])


# Each is its family, its inputs and f.
UNTUNED = {
    "reservoir": (KINK, [stats.gamma(2), stats.gamma(1.5), UNIT, UNIT], reservoir),
    "yield margin": (KINK, [NORMAL, NORMAL, stats.lognorm(0.07, scale=250)], yield_margin),
    "comfort energy": (KINK, [NORMAL, UNIT, UNIT, stats.expon()], comfort_energy),
    "limiting nutrient": (KINK, [stats.lognorm(0.6), stats.gamma(3), NORMAL, UNIT, UNIT], limiting_nutrient),
    "collar": (KINK, [stats.lognorm(0.25), stats.lognorm(0.08)], collar),
    "stall": (JUMP, [NORMAL, UNIT, NORMAL], stall),
    "parcel price": (JUMP, [stats.lognorm(0.7, scale=1.4), UNIT], parcel_price),
    "missed connection": (JUMP, [stats.gamma(2, scale=3), NORMAL, stats.lognorm(0.1)], missed_connection),
    "freezing": (JUMP, [NORMAL, UNIT, NORMAL, stats.uniform(0.9, 0.2), NORMAL], freezing),
    "bonus": (JUMP, [UNIT] * 6, bonus),
    "spare engine": (SWITCH, [stats.lognorm(0.3), UNIT, UNIT, stats.bernoulli(0.025)], spare_engine),
    "lightning": (SWITCH, [stats.gamma(4, scale=0.5), NORMAL, stats.lognorm(0.5), stats.bernoulli(0.05)], lightning),
    "sensor fault": (SWITCH, [stats.rv_discrete(values=(range(3), [0.96, 0.03, 0.01])), NORMAL, NORMAL], sensor_fault),
    "thermal runaway": (SWITCH, [stats.lognorm(0.15), stats.lognorm(0.15), UNIT], thermal_runaway),
    "strike delay": (
        SWITCH,
        [stats.gamma(8), stats.gamma(6), stats.triang(0.3, 1, 3), stats.bernoulli(0.02), stats.bernoulli(0.08)],
        strike_delay,
    ),
    "wave force": (HEAVY, [stats.weibull_min(1.1), NORMAL, stats.lognorm(0.3)], wave_force),
    "excess of loss": (HEAVY, [stats.lomax(6, scale=5)] * 3, excess_of_loss),
    "tail latency": (HEAVY, [stats.lognorm(1), stats.lognorm(1), stats.invgamma(6, scale=3), UNIT], tail_latency),
    "dose ratio": (HEAVY, [stats.lognorm(0.6), stats.gamma(2), stats.beta(2, 3), stats.laplace()], dose_ratio),
    "levered return": (HEAVY, [stats.t(5), stats.logistic(), NORMAL], levered_return),
}
