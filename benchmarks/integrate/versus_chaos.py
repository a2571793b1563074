"""Accuracy of `integrate` on published simulators, beside OpenTURNS' sparse polynomial chaos and Smolyak grids.

A gain is the peer's RMSE over ours. The peers' runs are appended to results/chaos-runs/PEER.jsonl and are not
repeated: delete a file to measure that peer again. herdjax is always run afresh.
"""

import argparse

import jax
import numpy as np
from scipy import stats
from tqdm import tqdm

import herdjax as hj
from benchmarks.harness import report
from benchmarks.integrate.chaos import chaos_mean, smolyak_mean
from benchmarks.integrate.runs import add_choices, chosen_halves, holds, kept_runs, rms
from benchmarks.integrate.simulators import TUNING, UNTUNED, published

N = 64
CAP = 15
ROUNDING = 1e-12  # of f's spread: smaller errors count as this, so that two exact methods tie
PEERS = {"chaos": chaos_mean, "Smolyak": lambda task, n, _: smolyak_mean(task, n)}
RIVALS = [*PEERS, "the better"]


def peer_error(peer, name, seeds):
    """The peer's RMSE over f's spread. A Smolyak grid is not random, so it is run once."""
    task = published(name)

    def compute(_, n, seed):
        return float((PEERS[peer](task, n, seed) - task.mean) / task.spread())

    wanted = [(name, N, seed) for seed in range(1 if peer == "Smolyak" else seeds)]
    return rms(list(kept_runs("chaos-runs", peer, wanted, compute).values()))


def measure(name, seeds):
    """Each method's RMSE over f's spread, and the share of herdjax's intervals that held."""
    task = published(name)
    keys = tqdm([jax.random.key(seed) for seed in range(seeds)], desc=name, disable=None)
    estimates = [hj.integrate(task.f, task.inputs, N, key=key) for key in keys]
    errors = {"herdjax": float(rms([each.mean - task.mean for each in estimates]) / task.spread())}
    errors |= {peer: peer_error(peer, name, seeds) for peer in PEERS}
    return errors, np.mean([holds(each, task.mean) for each in estimates])


def gain(errors, rival):
    theirs = errors[rival] if rival in PEERS else min(errors[peer] for peer in PEERS)
    return max(theirs, ROUNDING) / max(errors["herdjax"], ROUNDING)


def simulator_row(name, errors, held):
    return {
        "simulator": name,
        "d": len(published(name).inputs),
        **{f"RMSE / spread, {method}": error for method, error in errors.items()},
        **{f"gain on {rival}": gain(errors, rival) for rival in RIVALS},
        "held": f"{held:.1%}",
    }


def summary(results, least):
    """Geometric means of the gains, each kept between `least` and CAP."""
    gains = {rival: np.clip([gain(errors, rival) for errors, _ in results], least, CAP) for rival in RIVALS}
    return {
        **{f"gain on {rival}": float(stats.gmean(each)) for rival, each in gains.items()},
        "held": f"{np.mean([held for _, held in results]):.1%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_choices(parser)
    parser.add_argument("--peers-only", action="store_true", help="make and keep the peers' runs, and stop")
    options = parser.parse_args()
    halves = chosen_halves(parser, options, TUNING, UNTUNED)
    chosen = [(half, name) for half, names in halves.items() for name in names]
    if options.peers_only:
        for _, name in chosen:
            print(name, {peer: peer_error(peer, name, options.seeds) for peer in PEERS}, flush=True)
        return

    results = {name: measure(name, options.seeds) for _, name in chosen}
    report("integration-chaos-cases", [{"half": half} | simulator_row(name, *results[name]) for half, name in chosen])

    # Where a peer is exact the gain is all but 0, and decides a mean that is capped only from above.
    limits = {f"at most {CAP}": 0, f"1/{CAP} to {CAP}": 1 / CAP}
    rows = [
        {"half": half, "each gain": label} | summary([results[name] for name in names], least)
        for half, names in halves.items()
        for label, least in limits.items()
    ]
    report("integration-chaos", rows)


if __name__ == "__main__":
    main()
