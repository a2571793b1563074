"""`compress` of float32 embeddings: time against scikit-learn's MiniBatchKMeans, and peak memory.

python -m benchmarks.compress.embeddings speed
python -m benchmarks.compress.embeddings memory
"""

import argparse

import jax
import numpy as np
from sklearn.cluster import MiniBatchKMeans

import herdjax as hj
from benchmarks.harness import in_new_processes, peak_gigabytes, report, time_call, time_once

KEPT, TOPICS, BATCH = 512, 300, 10_000


def embeddings(rows, dim):
    """Unit vectors around topics of unequal size, with a spectrum that falls as a power. Made with no second copy."""
    rng = np.random.default_rng(dim)
    mixing = np.linalg.qr(rng.normal(size=(dim, dim)))[0] * np.arange(1, dim + 1)[:, None] ** -0.4
    topics, sizes = rng.normal(size=(TOPICS, dim)) + 0.5, rng.dirichlet(np.full(TOPICS, 0.7))
    result = np.empty((rows, dim), np.float32)
    for start in range(0, rows, BATCH):
        some = (topics[rng.choice(TOPICS, BATCH, p=sizes)] + rng.normal(size=(BATCH, dim))) @ mixing
        result[start : start + BATCH] = some / np.linalg.norm(some, axis=1, keepdims=True)
    return result


def errors(x, points, weights):
    """In the mean and the covariance, as shares of the data's spread."""
    covariance = np.cov(x.T)
    found = np.cov(np.asarray(points, float).T, aweights=np.asarray(weights, float), ddof=0)
    return {
        "mean": np.linalg.norm(weights @ points - x.mean(0, dtype=float)) / np.trace(covariance) ** 0.5,
        "covariance": np.linalg.norm(found - covariance) / np.linalg.norm(covariance),
    }


def speed():
    x = embeddings(100_000, 384)
    on_device, compiled = jax.device_put(x), jax.jit(lambda x: hj.compress(x, KEPT))
    table = []
    for name, call in [("compress", lambda: hj.compress(x, KEPT)), ("under jit", lambda: compiled(on_device))]:
        timing = time_call(call, repeats=3, patience=6)
        found = errors(x, np.asarray(timing.result.data), np.asarray(timing.result.weights))
        table.append({"method": name, "first call s": timing.first, "warm s": timing.warm} | found)
    for batch in (256, 1024, 4096):  # it stops early at random, so its time is a median over seeds
        fits = [
            time_once(lambda s=s, b=batch: MiniBatchKMeans(KEPT, batch_size=b, random_state=s).fit(x)) for s in range(3)
        ]
        model = fits[0][0]
        found = errors(x, model.cluster_centers_, np.bincount(model.labels_, minlength=KEPT) / len(x))
        table.append({"method": f"MiniBatchKMeans, batch {batch}", "warm s": np.median([t for _, t in fits])} | found)
    table.append({"method": "random rows"} | errors(x, x[:KEPT], np.full(KEPT, 1 / KEPT)))
    report("compress-embeddings", table)


def peak(rows, dim):
    x = embeddings(rows, dim)
    seconds = time_once(lambda: hj.compress(x, KEPT))[1]
    return {"N": rows, "d": dim, "first call s": seconds, "data GB": x.nbytes / 1e9, "peak GB": peak_gigabytes()}


def memory():
    report("compress-embeddings-memory", in_new_processes(peak, [100_000, 1_000_000], [384, 768]))


if __name__ == "__main__":
    parts = {"speed": speed, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
