"""`compress` judged by the user's result, against random rows, k-means medoids, twinning and Compress++.

python -m benchmarks.compress.tasks [--only NAME] [--first-seed 200] [--seeds 8]

The two posteriors are read from HERDJAX_REFERENCE_DATA. Each seed draws other rows from a data set, and every method
gets the same ones. The peers' losses are kept in results/, so delete compress-peers.json after changing a job.
Seeds below 200 were used in tuning.
"""

import argparse
import json
import os

import jax
import numpy as np
import pandas as pd
from goodpoints import compressc, kt
from goodpoints.compress import compress_kt
from scipy.spatial.distance import pdist
from sklearn.cluster import KMeans
from twinning import twin

import herdjax as hj
from benchmarks.compress.jobs import HELD_OUT, POSTERIORS, TUNING
from benchmarks.harness import output_path, report

RANDOM_DRAWS = 3  # for each seed


def equally(indices):
    return np.asarray(indices, int), np.full(len(indices), 1 / len(indices))


def medoids(z, n, seed):
    """The member nearest to each centre, with its cluster's share."""
    clusters = KMeans(n, n_init=1, max_iter=30, random_state=seed).fit(z)
    distances = pd.Series(np.sum((z - clusters.cluster_centers_[clusters.labels_]) ** 2, axis=1))
    members = distances.groupby(clusters.labels_)
    return members.idxmin().to_numpy(), members.size().to_numpy() / len(z)


def twinning(z, n, seed):
    return equally(twin(z, len(z) // n, u1=seed))


def compress_plus_plus(z, n, seed):
    """The two stages of `compresspp_kt` at g = 4, which itself stops only at √N rows. The median heuristic's RBF."""
    widths = np.array([np.median(pdist(z[:1000], "sqeuclidean"))])
    rows = compress_kt(z, b"gaussian", k_params=widths, g=4, num_bins=4, seed=seed)
    gram = np.empty((len(rows), len(rows)))
    compressc.compute_K(z, rows, b"gaussian", widths, gram)
    return equally(rows[kt.thin_K(gram, gram, (len(rows) // n).bit_length() - 1, seed=seed)])


PEERS = {"k-means": medoids, "twinning": twinning, "Compress++": compress_plus_plus}


def peer_losses(name, job, seed):
    path = output_path("compress-peers.json")
    known = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if name not in known:
        z, rng = np.ascontiguousarray((job.rows - job.rows.mean(0)) / job.rows.std(0)), np.random.default_rng(seed)
        random = [job.losses(*equally(rng.choice(len(z), job.n, replace=False))) for _ in range(RANDOM_DRAWS)]
        known[name] = {"random": pd.DataFrame(random).mean().to_dict()}
        known[name] |= {peer: job.losses(*choose(z, job.n, seed)) for peer, choose in PEERS.items()}
        path.write_text(json.dumps(known), encoding="utf-8")
    return known[name]


def own_losses(job, seed):
    found = {}
    for method, weighting in [("default", "simplex"), ("equal", "equal")]:
        summary = hj.compress(job.rows, job.n, weighting=weighting, key=jax.random.key(seed))
        found[method] = job.losses(summary.indices, summary.weights)
    return found


def standard_errors_behind(ours, theirs):
    """The mean of the paired differences over its standard error. Below zero, ours is ahead."""
    return float((ours - theirs).mean() / (ours - theirs).sem())


def rows_for(data_set, runs):
    for task in runs[0]["random"]:
        losses = pd.DataFrame([{method: found[task] for method, found in run.items()} for run in runs])
        row = {"data": data_set, "task": task} | losses.mean().to_dict()
        row["default's SE"] = float(losses["default"].sem())
        if task != "bias of spread":
            best = losses[["random", *PEERS]].mean().idxmin()
            row["default − random, SE"] = standard_errors_behind(losses["default"], losses["random"])
            row["equal − random, SE"] = standard_errors_behind(losses["equal"], losses["random"])
            row["default − best peer, SE"] = standard_errors_behind(losses["default"], losses[best])
        yield row


def run(data_sets, seeds):
    for data_set, makers in data_sets.items():
        if data_set in POSTERIORS and "HERDJAX_REFERENCE_DATA" not in os.environ:
            print(f"Skipping {data_set}: HERDJAX_REFERENCE_DATA is not set.")
            continue
        for place, make in enumerate(makers):
            jobs = ((seed, make(np.random.default_rng(seed))) for seed in seeds)
            runs = [peer_losses(f"{data_set} {place} {seed}", job, seed) | own_losses(job, seed) for seed, job in jobs]
            yield from rows_for(data_set, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="the start of one data set's name")
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=8)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for part, data_sets in {"tuning": TUNING, "held-out": HELD_OUT}.items():
        if chosen := {name: jobs for name, jobs in data_sets.items() if name.startswith(arguments.only or "")}:
            report(f"compress-tasks-{arguments.only or part}", list(run(chosen, seeds)))


if __name__ == "__main__":
    main()
