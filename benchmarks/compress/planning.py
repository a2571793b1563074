"""A capacity-planning program on typical days: solar, wind, a battery, backup and a price for lost load.

The battery ends each day as it began, on typical days and in the whole year alike, so regret comes from the days alone.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, sparse

EFFICIENCY, HOURS_STORED = 0.9, 4


class Costs(NamedTuple):
    solar: float = 50e3  # for each MW and year
    wind: float = 120e3
    battery: float = 20e3  # for each MWh and year
    backup: float = 60e3
    fuel: float = 120.0  # for each MWh
    lost_load: float = 3000.0


# These were all written down before any result.
TUNING = {
    "base": Costs(),
    "dear fuel": Costs(fuel=250.0),
    "cheap battery": Costs(battery=8e3, solar=35e3),
}
HELD_OUT = {
    "cheap fuel": Costs(fuel=70.0),
    "dear lost load": Costs(lost_load=10e3),
    "cheap lost load": Costs(lost_load=1000.0, fuel=150.0),
    "cheap wind": Costs(wind=80e3, solar=70e3),
    "dear backup": Costs(backup=120e3, battery=14e3),
    "nearly all renewable": Costs(solar=40e3, wind=100e3, battery=12e3, fuel=400.0, lost_load=5000.0),
}


def year(path):
    """Hourly load in MW, and what a MW of solar and of wind gives, from tsam's testdata.csv."""
    raw = pd.read_csv(path, index_col=0, parse_dates=True)
    speed = 1.7 * raw["Wind"]  # at the hub, from that at 10 m
    wind = ((speed**3 - 3**3) / (12**3 - 3**3)).clip(0, 1)
    return pd.DataFrame({"load": raw["Load"], "solar": raw["GHI"] / 1000, "wind": wind})


def solve(days, counts, costs, capacities=None):
    """The least yearly cost and its capacities, for days of shape (days, 24, 3) that each occur `counts` times."""
    load, solar, wind = days.reshape(-1, 3).T
    hours, weights = len(load), np.repeat(counts, 24)
    eye, ones = sparse.eye_array(hours), np.ones((hours, 1))
    step = eye - sparse.kron(sparse.eye_array(len(days)), np.roll(np.eye(24), 1, axis=0))
    none = 0 * eye
    # Solar, wind, battery and backup; then each hour's backup, lost load, charge, discharge and level.
    at_most = sparse.block_array(
        [
            [-solar[:, None], -wind[:, None], None, None, -eye, -eye, eye, -eye, None],
            [None, None, None, -ones, eye, None, None, None, None],
            [None, None, -ones / HOURS_STORED, None, None, None, eye, eye, None],
            [None, None, -ones, None, None, None, None, None, eye],
        ]
    )
    stored = sparse.hstack([np.zeros((hours, 4)), none, none, -EFFICIENCY * eye, eye, step])
    prices = np.r_[costs[:4], costs.fuel * weights, costs.lost_load * weights, np.zeros(3 * hours)]
    bounds = [(0, None)] * 4 if capacities is None else [(size, size) for size in capacities]
    limits = np.r_[-load, np.zeros(3 * hours)]
    found = optimize.linprog(prices, at_most, limits, stored, np.zeros(hours), bounds + [(0, None)] * (5 * hours))
    return found.fun, np.maximum(found.x[:4], 0)
