"""Rough simulators that were written after the error bars were tuned. Each f takes a column for each point.

Every jump and switch has a probability of 1% or more. Tune nothing on these.
"""

import numpy as np
from scipy import stats

from benchmarks.integrate.integrands import NORMAL, UNIT
from benchmarks.integrate.rough_tuning import HEAVY, JUMP, KINK, SWITCH


def overtime(x):
    hours = x[0] + x[1] * (1 + 0.5 * x[2])
    return 20 * hours + 10 * np.maximum(hours - 8, 0) + 10 * np.maximum(hours - 11, 0)


def gap_contact(x):
    """The force on two springs, of which the second is met only once a gap has closed."""
    travel = 2 + 0.6 * x[0] + 0.3 * x[1]
    return x[2] * travel + 4 * x[3] * np.maximum(travel - 2 - x[4], 0)


def bottleneck(x):
    """The flow through two lines of two machines each, up to the demand."""
    return np.minimum(np.minimum(x[0], x[1]) + np.minimum(x[2], 1.2 * x[3]), 1.6 + x[4])


def dead_band(x):
    error = x[0] + 0.5 * x[1]
    return np.sign(error) * np.maximum(np.abs(error) - 0.5, 0) * (1 + x[2]) + 0.3 * np.abs(x[1])


def solar_export(x):
    made = np.minimum(6 * x[0] * (1 - 0.3 * x[1]), 4)
    return 0.05 * np.maximum(made - x[2], 0) - 0.3 * np.maximum(x[2] - made, 0)


def gear_shift(x):
    """The speed of an engine, in the gear that suits the road's."""
    speed = x[0] * (1 + 0.05 * x[1])
    return speed * np.where(speed < 45 + 10 * x[2], 60, 38)


def cracked_beam(x):
    """A section loses most of its stiffness once it cracks."""
    moment = x[0] * (1 + 0.1 * x[1])
    return moment / x[3] * np.where(moment > x[2], 2.5, 1)


def free_delivery(x):
    basket = x[0] + 15 * x[1]
    return 0.25 * basket + (basket < 50) * 5 - 3 - x[2]


def breaker(x):
    current = np.hypot(8 + 2 * x[0], 3 + 1.5 * x[1]) + 2 * x[2]
    return current**2 * (current < 12) / 50 + 0.3 * x[3]


def exam_pass(x):
    mark = 55 + 9 * x[0] + 6 * x[1] + 4 * x[2] + 3 * x[3]
    return 20 + 0.1 * mark + 8 * (mark > 50) + 3 * x[4]


def burst_main(x):
    return 0.5 * x[0] ** 1.2 + x[1] + 18 * x[3] * np.sqrt(x[0]) * (0.5 + x[2])


def rework(x):
    """The time to make a part, which now and then is made twice or three times."""
    return (1 + x[0]) * (x[1] + 0.2 * x[2]) + 0.5 * x[0] ** 2


def frost_night(x):
    """About 3% of nights are both cold and still enough to lose half the crop."""
    return (5 + 0.6 * x[0] + x[2]) * (1 - 0.5 * (x[0] + 2 * x[1] < -1.05))


def default_event(x):
    return 0.05 + 0.02 * x[0] - x[3] * (1 - x[1]) * (1 + 0.1 * x[2])


def power_cut(x):
    """Stock spoils if a cut outlasts the insulation, which fails sooner on a warm day."""
    return 1 + 0.3 * x[0] + 0.05 * x[0] ** 2 + 12 * x[3] * x[2] * (x[1] > 3 - 0.5 * x[0])


def storm_surge(x):
    return x[0] + 0.4 * np.maximum(x[1], 0) ** 2 + 0.3 * np.sin(6 * x[2])


def wildfire(x):
    return x[0] * x[1] * (1 - 0.6 * x[2]) + 0.2 * x[3]


def portfolio_loss(x):
    return np.maximum(-x[0], 0) + 0.5 * np.maximum(-x[0] - x[1], 0) + 0.1 * x[2]


def file_transfer(x):
    return x[0] / np.minimum(x[1], 1.5) + 0.1 * x[2]


def pit_depth(x):
    return x[:4].max(0) * np.sqrt(1 + x[4])


# Each is its family, its inputs and f.
UNTUNED = {
    "overtime": (KINK, [stats.gamma(10, scale=0.5), stats.gamma(3), UNIT], overtime),
    "gap contact": (KINK, [NORMAL, NORMAL, stats.lognorm(0.1), stats.lognorm(0.2), UNIT], gap_contact),
    "bottleneck": (KINK, [*[stats.lognorm(0.3)] * 4, UNIT], bottleneck),
    "dead band": (KINK, [NORMAL, NORMAL, UNIT], dead_band),
    "solar export": (KINK, [stats.beta(2, 2), UNIT, stats.gamma(4, scale=0.5)], solar_export),
    "gear shift": (JUMP, [stats.weibull_min(3, scale=55), NORMAL, UNIT], gear_shift),
    "cracked beam": (
        JUMP,
        [stats.gumbel_r(1, 0.2), NORMAL, stats.lognorm(0.1, scale=1.35), stats.lognorm(0.08)],
        cracked_beam,
    ),
    "free delivery": (JUMP, [stats.lognorm(0.5, scale=35), UNIT, UNIT], free_delivery),
    "breaker": (JUMP, [NORMAL, NORMAL, UNIT, UNIT], breaker),
    "exam pass": (JUMP, [*[NORMAL] * 4, UNIT], exam_pass),
    "burst main": (SWITCH, [stats.gamma(3), UNIT, UNIT, stats.bernoulli(0.02)], burst_main),
    "rework": (SWITCH, [stats.rv_discrete(values=(range(3), [0.93, 0.055, 0.015])), stats.lognorm(0.2), UNIT], rework),
    "frost night": (SWITCH, [NORMAL, UNIT, UNIT], frost_night),
    "default event": (SWITCH, [NORMAL, stats.beta(2, 3), NORMAL, stats.bernoulli(0.012)], default_event),
    "power cut": (SWITCH, [NORMAL, stats.gamma(2, scale=2), stats.beta(4, 2), stats.bernoulli(0.04)], power_cut),
    "storm surge": (HEAVY, [stats.genextreme(-0.15), NORMAL, UNIT], storm_surge),
    "wildfire": (HEAVY, [stats.pareto(6), stats.lognorm(0.7), UNIT, NORMAL], wildfire),
    "portfolio loss": (HEAVY, [stats.t(6), stats.t(6), NORMAL], portfolio_loss),
    "file transfer": (HEAVY, [stats.lognorm(0.9), stats.gamma(8, scale=0.2), stats.expon()], file_transfer),
    "pit depth": (HEAVY, [*[stats.invweibull(6)] * 4, UNIT], pit_depth),
}
