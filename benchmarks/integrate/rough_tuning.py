"""Rough simulators on which the error bars of a whole study may be tuned. Each f takes a column for each point."""

import numpy as np
from scipy import stats

from benchmarks.integrate.integrands import NORMAL, UNIT

KINK, JUMP, SWITCH, HEAVY = "kinks", "jumps", "rare switches", "heavy tails"
_LOADS = [stats.lognorm(0.5), NORMAL, UNIT]
_VALVE = [UNIT, UNIT, UNIT, stats.bernoulli(0.05)]


def _positive(x):
    return np.maximum(x, 0)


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
}
