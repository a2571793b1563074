"""A whole study from the same runs, beside OpenTURNS' sparse polynomial chaos.

A gain is the peer's RMSE over ours. The truths and the peer's runs are appended to files in results/study-runs and are
not repeated: delete a file to measure it again. herdjax is always run afresh.
"""

import argparse
import itertools

import jax
import numpy as np
from scipy import stats
from tqdm import tqdm

import herdjax as hj
from benchmarks.harness import report
from benchmarks.integrate.chaos import chaos_study
from benchmarks.integrate.runs import add_choices, chosen_halves, kept_runs, rms
from benchmarks.integrate.simulators import TUNING, UNTUNED, published
from benchmarks.integrate.truths import truth

SIZES = 64, 256
QUANTITIES = "standard deviation", "quantile", "probability", "total indices"
CAP = 5
Z = stats.norm.ppf(0.975)


def answers(surrogate, threshold):
    """Each quantity's mean and standard deviation. The interval of a standard deviation is that of the variance."""
    variance = surrogate.variance()
    others = surrogate.quantile(0.95), surrogate.probability(lambda value: value < threshold), surrogate.sobol().total
    deviation = variance.mean**0.5, variance.std / (2 * variance.mean**0.5)
    return dict(zip(QUANTITIES, [deviation, *((each.mean, each.std) for each in others)], strict=True))


def our_runs(name, n, seeds):
    task, keys = published(name), tqdm(list(map(jax.random.key, range(seeds))), desc=f"{name}, {n}", disable=None)
    estimates = (hj.integrate(task.f, task.inputs, n, key=key) for key in keys)
    return [answers(each.integrator.surrogate(), truth(name)["threshold"]) for each in estimates]


def peer_runs(name, n, seeds):
    def compute(name, n, seed):
        return chaos_study(published(name), n, seed, truth(name)["threshold"])

    return list(kept_runs("study-runs", "chaos", [(name, n, seed) for seed in range(seeds)], compute).values())


def compared(name, quantity, ours, theirs):
    """No RMSE counts as less than the truth's own standard error, which also widens the intervals."""
    value, doubt = map(np.array, truth(name)[quantity])
    means, stds = np.moveaxis([run[quantity] for run in ours], 1, 0)
    our_error = max(rms(means - value), rms(doubt))
    their_error = max(rms(np.array([run[quantity] for run in theirs]) - value), rms(doubt))
    unit = truth(name)["standard deviation"][0] if quantity in QUANTITIES[:2] else 1
    return {
        "RMSE, herdjax": our_error / unit,
        "RMSE, chaos": their_error / unit,
        "gain": their_error / our_error,
        "std / RMSE": rms(stds) / our_error,
        "held": float(np.mean(np.abs(means - value) <= Z * np.hypot(stds, doubt))),
    }


def summary(rows):
    gains = [row["gain"] for row in rows]
    return {
        f"gain, each at most {CAP}": float(stats.gmean(np.minimum(gains, CAP))),
        "least gain": min(gains),
        "cases over 1.5 times worse": f"{np.sum(np.less(gains, 1 / 1.5))} of {len(gains)}",
        "held": f"{np.mean([row['held'] for row in rows]):.1%}",
    }


def tables(halves, runs, peer_seeds):
    """From `runs(name, n)`: a row for each case, and the summaries."""
    cases, summaries = [], []
    for half, names in halves.items():
        rows = []
        for name, n in itertools.product(names, SIZES):
            ours, theirs = runs(name, n), peer_runs(name, n, peer_seeds)
            label = {"half": half, "simulator": name, "n": n}
            rows += [label | {"quantity": each} | compared(name, each, ours, theirs) for each in QUANTITIES]
        for column, value in [*(("quantity", each) for each in QUANTITIES), *(("n", n) for n in SIZES), ("half", half)]:
            summaries.append({"half": half, "cases": value} | summary([row for row in rows if row[column] == value]))
        cases += rows
    return cases, summaries


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_choices(parser)
    parser.add_argument("--peer-seeds", type=int, help="if not as many as --seeds")
    parser.add_argument("--peers-only", action="store_true", help="make and keep the peer's runs, and stop")
    options = parser.parse_args()
    halves, peer_seeds = chosen_halves(parser, options, TUNING, UNTUNED), options.peer_seeds or options.seeds
    if options.peers_only:
        for name, n in itertools.product(itertools.chain(*halves.values()), SIZES):
            peer_runs(name, n, peer_seeds)
        return
    cases, summaries = tables(halves, lambda name, n: our_runs(name, n, options.seeds), peer_seeds)
    report("study-cases", cases)
    report("study", summaries)


if __name__ == "__main__":
    main()
