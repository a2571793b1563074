"""Rough simulators on which the error bars of a whole study may be tuned. Each f takes a column for each point."""

import numpy as np
from scipy import stats

from benchmarks.integrate.integrands import NORMAL, UNIT

KINK, JUMP, SWITCH, HEAVY = "kinks", "jumps", "rare switches", "heavy tails"
_LOADS = [stats.lognorm(0.5), NORMAL, UNIT]
_UNITS, _NORMALS = [UNIT] * 7, [NORMAL] * 4
_VALVE = [UNIT, UNIT, UNIT, stats.bernoulli(0.05)]


def _positive(x):
    return np.maximum(x, 0)


def battery(x):
    """The charge left after three hours of net generation, in a store that can be full or empty."""
    charge = 2 * x[3]
    for net in x[:3]:
        charge = np.clip(charge + 0.2 + 0.8 * net, 0, 3)
    return charge


def income_tax(x):
    income = 40 * x[0] + 8 * x[1] - 10 * x[2]
    return 0.2 * np.maximum(income - 12, 0) + 0.2 * np.maximum(income - 50, 0) + 0.05 * np.maximum(income - 100, 0)


def weakest_link(x):
    return np.min(x[:4] * np.array([[1], [1.1], [1.2], [1.4]]), axis=0) - 0.1 * x[4]


def clearance(x):
    """Between a shaft and its bore, given an eccentricity in two directions."""
    return 1 + 0.15 * (x[0] - x[1]) - 0.2 * np.hypot(x[2], x[3])


def friction_slip(x):
    """The acceleration of a block on a slope, which sticks until it overcomes friction."""
    angle = 0.2 + 0.5 * x[0]
    return 9.8 * np.maximum(np.sin(angle) - (0.2 + 0.6 * x[1]) * np.cos(angle), 0)


def pipe_loss(x):
    """Friction is laminar below a Reynolds number of 2,300, and turbulent above."""
    reynolds = 3000 * x[0] * (0.8 + 0.4 * x[1]) / x[2]
    return np.where(reynolds < 2300, 64 / reynolds, 0.316 / reynolds**0.25) * x[0] ** 2


def lorries(x):
    return np.ceil((x[0] + x[1]) / 4) * (3 + x[2]) + 0.2 * x[0]


def digital_coupon(x):
    first, second = np.exp(0.25 * x[0]), np.exp(0.15 * x[0] + 0.2 * x[1])
    return np.minimum(first, second) + 0.3 * (first > 1.1) * (second > 1.1)


def snap_through(x):
    load = x[0] / (1.9 + 0.15 * x[1] + 0.3 * x[2])
    return load * (1 + 0.1 * x[3]) + 2 * (load > 1)


def ignition(x):
    heat = x[:6].T @ np.array([1, 0.8, 0.6, 0.4, 0.2, 0.1])
    return np.where(heat > 2.1, 4 + heat, heat**2 / 2) + 0.3 * x[6]


def blackout(x):
    return x[0] * (1 + 0.2 * x[1]) + 25 * x[2] * np.sqrt(x[0])


def two_guards(x):
    """A release that one of two barriers usually holds back. Both fail one time in fifty."""
    return x[0] * (0.1 + 0.3 * x[2] + 0.2 * x[3] + 5 * x[2] * x[3]) + 0.2 * x[1]


def recall(x):
    """A batch is recalled if it is both contaminated and warm."""
    return 10 + x[0] - 2 * x[1] - 15 * x[3] * (x[2] > 0.6)


def resonance_trip(x):
    """A narrow band of frequencies, with 3% of the mass, trips a damper."""
    return np.sin(2 * x[0]) + 0.4 * x[1] + 3 * (np.abs(x[0] + 0.2 * x[2] - 0.8) < 0.015)


def weather_regime(x):
    return np.array([1, 1.6, 7])[x[0].astype(int)] * x[1] ** 1.5 + np.maximum(x[2], 0)


def reinsurance(x):
    """What an insurer keeps of two losses, with a layer from 2 to 5 ceded on each."""
    return sum(loss - np.clip(loss - 2, 0, 3) for loss in x[:2]) * (0.9 + 0.2 * x[2])


def fatigue_damage(x):
    return (x[0] / x[1]) ** 3 * (0.5 + x[2])


def hedged_return(x):
    return 0.6 * x[0] + 0.4 * x[1] + 0.5 * np.maximum(-x[0] - 1, 0) - 0.1 * x[2] ** 2


def flood_cost(x):
    depth = np.maximum(x[0] * (1 + 0.1 * x[1]) - 1 - x[2], 0)
    return depth**1.5 * x[3] + 0.2 * x[2]


def slowest_server(x):
    return x[:5].max(0) * (1 + 0.3 * x[5])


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


def thermal_runaway(x):
    """About 2% of cells make more heat than they can shed."""
    heat = x[0] ** 2 * x[1] / (1 + 0.4 * x[2])
    return 25 + 10 * heat + 150 * (heat > 1.75)


def tail_latency(x):
    """A request that is sent twice, and waits for the quicker answer and then for a disk."""
    return np.minimum(x[0], 0.5 + x[1]) + x[2] * (0.5 + x[3])


def bird_strike(x):
    """Damage follows only from a strike at speed."""
    return 0.2 * x[0] + 0.1 * x[1] ** 2 + 6 * x[2] * (x[0] > 1) * x[0]


# Each is its family, its inputs and f.
TUNING = {
    "excess load": (KINK, _LOADS, lambda x: _positive(x[0] * np.exp(0.3 * x[1]) * (0.5 + x[2]) - 3)),
    "corner fine": (KINK, _VALVE, lambda x: x[0] + x[3] + 60 * _positive(x[1] + x[2] - 1.7)),
    "critical path": (KINK, [stats.gamma(3)] * 5, lambda x: np.maximum(x[0] + x[1], x[2] + 0.8 * x[3]) + 0.5 * x[4]),
    "newsvendor": (KINK, _LOADS, lambda x: (4 + x[2]) * np.minimum(x[0], 1.2 + 0.1 * x[1]) - 2 * _positive(1 - x[0])),
    "misalignment": (KINK, [NORMAL] * 2, lambda x: np.abs(x[0] - 0.3) + np.abs(x[0] + x[1]) / 2),
    "step on a curve": (JUMP, [NORMAL] * 2, lambda x: np.exp(x[0]) + (x[0] + x[1] > 1)),
    "tripped relay": (JUMP, _LOADS, lambda x: x[1] + x[0] + 1.5 * (x[1] + x[0] * x[2] > 2.5)),
    "tariff bands": (JUMP, _LOADS, lambda x: np.floor(2 * x[0] + x[2]) + 0.3 * x[1]),
    "cut-out": (JUMP, [stats.weibull_min(2), NORMAL], lambda x: np.minimum(x[0], 1.2) ** 3 * (x[0] < 1.8) + 0.1 * x[1]),
    "knock-in": (JUMP, [NORMAL] * 5, lambda x: np.exp(0.2 * x[:3].sum(0)) * (1 + 2 * (x[3] + x[4] > 2.3))),
    "stuck valve": (SWITCH, _VALVE, lambda x: x[0] + 0.5 * x[2] + 20 * x[3] * (x[1] > 0.8)),
    "outage": (SWITCH, [*_LOADS, stats.bernoulli(0.01)], lambda x: x[0] + 0.3 * x[1] + 12 * x[3] * (0.5 + x[2])),
    "bypass": (
        SWITCH,
        [*_LOADS, stats.bernoulli(0.03)],
        lambda x: np.where(x[3] > 0, 3 * x[0] ** 2, x[2] + 0.2 * x[1]),
    ),
    "rare overflow": (SWITCH, _LOADS, lambda x: x[2] + 0.2 * x[1] + 5 * (x[0] * (0.5 + x[2]) > 3.2)),
    "corner trip": (SWITCH, _VALVE, lambda x: x[0] + x[1] * x[2] + x[3] + 4 * (x[0] > 0.8) * (x[1] < 0.15)),
    "queue": (HEAVY, _LOADS, lambda x: x[0] / (1 - 0.98 * x[2]) + x[1]),
    "Student gusts": (HEAVY, [stats.t(6), NORMAL], lambda x: x[0] * np.exp(0.3 * x[1]) + np.abs(x[1])),
    "Pareto losses": (
        HEAVY,
        [stats.pareto(5), NORMAL, UNIT],
        lambda x: _positive(x[0] - 1.2) * (1 + x[2]) + 0.1 * x[1],
    ),
    "largest claim": (HEAVY, [stats.lognorm(0.8)] * 5, lambda x: x.max(0) + 0.1 * x.sum(0)),
    "crack growth": (HEAVY, _LOADS, lambda x: x[0] ** 2 * np.exp(0.4 * x[1]) + 3 * x[2]),
    "worst of eight": (KINK, [NORMAL] * 8, lambda x: (x * np.linspace(0.6, 1.4, 8)[:, None]).max(0)),
    "basket option": (KINK, [stats.lognorm(0.4)] * 12, lambda x: _positive(x.mean(0) - 1.1)),
    "votes": (JUMP, [UNIT] * 12, lambda x: (x > 0.7).sum(0) + x[0]),
    "sum of squares": (HEAVY, [NORMAL] * 20, lambda x: np.abs(x.sum(0)) + (x**2).sum(0) / 2),
    "battery": (KINK, [*_NORMALS[:3], UNIT], battery),
    "income tax": (KINK, [stats.lognorm(0.5), stats.expon(), UNIT], income_tax),
    "weakest link": (KINK, [*[stats.weibull_min(5)] * 4, NORMAL], weakest_link),
    "clearance": (KINK, _NORMALS, clearance),
    "friction slip": (KINK, [UNIT, stats.beta(3, 3)], friction_slip),
    "pipe loss": (JUMP, [stats.lognorm(0.3), UNIT, stats.lognorm(0.15)], pipe_loss),
    "lorries": (JUMP, [stats.gamma(4), stats.gamma(2), UNIT], lorries),
    "digital coupon": (JUMP, _NORMALS[:2], digital_coupon),
    "snap-through": (JUMP, [stats.gumbel_r(1.2, 0.3), NORMAL, UNIT, NORMAL], snap_through),
    "ignition": (JUMP, _UNITS, ignition),
    "blackout": (SWITCH, [stats.gamma(3), NORMAL, stats.bernoulli(0.015)], blackout),
    "two guards": (SWITCH, [stats.lognorm(0.4), UNIT, stats.bernoulli(0.1), stats.bernoulli(0.2)], two_guards),
    "recall": (SWITCH, [*_UNITS[:3], stats.bernoulli(0.04)], recall),
    "resonance trip": (SWITCH, [UNIT, NORMAL, UNIT], resonance_trip),
    "weather regime": (
        SWITCH,
        [stats.rv_discrete(values=(range(3), [0.85, 0.13, 0.02])), stats.weibull_min(2), NORMAL],
        weather_regime,
    ),
    "reinsurance": (HEAVY, [stats.lognorm(0.9), stats.lognorm(0.7), UNIT], reinsurance),
    "fatigue damage": (HEAVY, [stats.gumbel_r(1, 0.25), stats.lognorm(0.2), UNIT], fatigue_damage),
    "hedged return": (HEAVY, [stats.t(5), stats.t(7), NORMAL], hedged_return),
    "flood cost": (HEAVY, [stats.genpareto(0.1), NORMAL, UNIT, stats.lognorm(0.3)], flood_cost),
    "slowest server": (HEAVY, [*[stats.fisk(5)] * 5, UNIT], slowest_server),
    "stall": (JUMP, [NORMAL, UNIT, NORMAL], stall),
    "parcel price": (JUMP, [stats.lognorm(0.7, scale=1.4), UNIT], parcel_price),
    "missed connection": (JUMP, [stats.gamma(2, scale=3), NORMAL, stats.lognorm(0.1)], missed_connection),
    "freezing": (JUMP, [NORMAL, UNIT, NORMAL, stats.uniform(0.9, 0.2), NORMAL], freezing),
    "bonus": (JUMP, [UNIT] * 6, bonus),
    "thermal runaway": (SWITCH, [stats.lognorm(0.15), stats.lognorm(0.15), UNIT], thermal_runaway),
    "tail latency": (HEAVY, [stats.lognorm(1), stats.lognorm(1), stats.invgamma(6, scale=3), UNIT], tail_latency),
    "bird strike": (SWITCH, [stats.lognorm(0.3), NORMAL, stats.bernoulli(0.06)], bird_strike),
}
