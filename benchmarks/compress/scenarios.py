"""A 95% CVaR portfolio from 64 scenarios, against forward selection, twinning and Compress++.

python -m benchmarks.compress.scenarios [--seeds 8] [--first-seed 200] [--tuning]

Regret is the CVaR of that portfolio on all the days, over the least possible. Each seed draws other days, and every
method gets the same ones. The peers' regrets are kept in results/.
"""

import argparse

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import herdjax as hj
from benchmarks.compress.cache import cached
from benchmarks.compress.jobs import investing, prices
from benchmarks.compress.tasks import compress_plus_plus, twinning
from benchmarks.harness import report

SCENARIOS, FIRST_HALF = 64, 4200
TUNING = {"S&P 500, 1990–2006": lambda rng: investing(prices("sp500")[:FIRST_HALF], 4096, SCENARIOS, rng)}
HELD_OUT = {
    "S&P 500, 2006–2022": lambda rng: investing(prices("sp500")[FIRST_HALF:], 4096, SCENARIOS, rng),
    "the same, ten of the shares": lambda rng: investing(
        prices("sp500")[FIRST_HALF:, rng.permutation(20)[:10]], 4096, SCENARIOS, rng
    ),
    "factor funds": lambda rng: investing(prices("factors"), 1024, SCENARIOS, rng),
}


def forward_selection(returns, n):
    """Heitsch and Römisch's: greedy on the Wasserstein distance, each day's weight going to its nearest scenario."""
    distances, chosen = cdist(returns, returns).astype(np.float32), []
    nearest = np.full(len(returns), np.inf, np.float32)
    for _ in range(n):
        chosen.append(np.minimum(distances, nearest).sum(axis=1).argmin())
        nearest = np.minimum(nearest, distances[chosen[-1]])
    return np.array(chosen), np.bincount(distances[chosen].argmin(axis=0), minlength=n) / len(returns)


def worst_days(returns, portfolio):
    gains = returns @ portfolio
    return np.where(gains < np.quantile(gains, 0.12), 30, 1)


def regrets(name, job, seed):
    def regret(indices, weights):
        return job.losses(indices, weights)["CVaR regret"]

    def peers():
        z = np.ascontiguousarray((job.rows - job.rows.mean(0)) / job.rows.std(0))
        return {
            "forward selection": regret(*forward_selection(job.rows, job.n)),
            "twinning": regret(*twinning(z, job.n, seed)),
            "Compress++": regret(*compress_plus_plus(z, job.n, seed)),
        }

    def ours(focus):
        summary = hj.compress(job.rows, job.n, focus=focus, key=seed)
        return regret(summary.indices, summary.weights)

    even = np.ones(job.rows.shape[1])
    return cached("scenarios", f"{name} {seed}", peers) | {
        "no focus": ours(None),
        "focus by the market": ours(worst_days(job.rows, even)),
        "focus": ours(worst_days(job.rows, np.linalg.solve(np.cov(job.rows.T), even))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=200, help="those below were used in tuning")
    parser.add_argument("--tuning", action="store_true", help="use the years that were used in tuning")
    arguments, rows = parser.parse_args(), []
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name, make in (TUNING if arguments.tuning else HELD_OUT).items():
        runs = pd.DataFrame([regrets(name, make(np.random.default_rng(seed)), seed) for seed in seeds])
        means = runs.mean()
        extras = {"its SE": float(runs["focus"].sem()), "over the best peer": float(means["focus"] / means[:3].min())}
        rows.append({"data": name} | means.to_dict() | extras)
    report(f"compress-scenarios-{'tuning' if arguments.tuning else 'held-out'}", rows)


if __name__ == "__main__":
    main()
