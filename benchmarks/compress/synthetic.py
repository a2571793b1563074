"""`compress` against random rows on 200 seeded tables, for functions that it was not asked to match.

python -m benchmarks.compress.synthetic [--first-seed 200] [--seeds 5]

A figure is the root mean square of each function's error over that of as many rows drawn without replacement, so
random rows score 1. Seeds below 200 were used in tuning.
"""

import argparse
import collections

import jax
import numpy as np

import herdjax as hj
from benchmarks.harness import report

ROWS = 4000
SHAPES = [(1, 32), (2, 128), (5, 32), (10, 64), (10, 256), (30, 128), (100, 32), (500, 64)]  # columns, rows kept
WEIGHTINGS = ("simplex", "equal")


def heavy_columns(rng, dim):
    return np.where(rng.random(dim) < 0.5, rng.standard_t(3, (ROWS, dim)), rng.lognormal(size=(ROWS, dim)))


def heavy_rows(rng, dim):
    """Like returns: a common factor, and a volatility that all columns share."""
    normal = rng.normal(size=(ROWS, dim)) + rng.normal(size=(ROWS, 1)) * rng.uniform(0, 0.7, dim)
    return normal / np.sqrt(rng.chisquare(4, (ROWS, 1)) / 4)


def clusters(rng, dim):
    cluster = rng.choice(8, ROWS, p=rng.dirichlet(np.ones(8)))
    centres, spreads = 3 * rng.normal(size=(8, dim)), rng.uniform(0.3, 2, (8, 1))
    return centres[cluster] + spreads[cluster] * rng.normal(size=(ROWS, dim))


def correlated(rng, dim):
    """The thinnest direction is 30 times narrower than the widest."""
    rotation = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    return rng.normal(size=(ROWS, dim)) * np.geomspace(1, 1 / 30, dim) @ rotation


def ties(rng, dim):
    """Counts, flags, and amounts that are mostly zero. The first column is always an amount."""
    activity = rng.gamma(4, 0.25, (ROWS, 1))
    amounts = np.round(rng.lognormal(size=(ROWS, dim)), 1) * (rng.random((ROWS, dim)) < 0.3 * activity)
    counts = rng.poisson(activity * rng.uniform(0.2, 5, dim))
    flags = rng.random((ROWS, dim)) < rng.uniform(0.02, 0.5, dim)
    return np.choose(np.arange(dim) % 3, [amounts, counts, flags]).astype(float)


FAMILIES = [heavy_columns, heavy_rows, clusters, correlated, ties]


def standard(values):
    return (values - values.mean(0)) / values.std(0)


def functions(family, x, n, rng):
    """For each kind of function, a column of values for each function."""
    z, dim = standard(x), x.shape[1]
    some, levels = z[:, :40], np.array([0.1, 0.05, 0.02, 1 / n])
    low, high = np.quantile(some, [levels, 1 - levels], axis=0)
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    white = z @ axes / np.sqrt(variances)
    radii = np.c_[np.linalg.norm(z, axis=1), np.abs(z).sum(1), np.abs(z).max(1), np.linalg.norm(white, axis=1)]
    ridge = standard(z @ rng.normal(size=(dim, 16)))
    first, second = rng.integers(dim, size=(2, 64))
    found = {
        "tail shares": [*(some < knot for knot in low), *(some > knot for knot in high)],
        "radii": [radii, radii**2, radii > np.quantile(radii, 0.9, axis=0)],
        "ridges": [np.tanh(ridge), np.abs(ridge), np.cos(2 * ridge), np.logaddexp(0, 2 * ridge - 2), ridge > 1],
        "products": [z[:, first] * z[:, second]],
    }
    if family is correlated and 2 <= dim <= 10:
        thin = white[:, : -(-dim // 3)]
        found["thin directions"] = [thin, thin**2, np.abs(thin), np.cos(thin), thin > 1]
    found = {kind: np.hstack(parts).astype(float) for kind, parts in found.items()}
    return {kind: standard(values[:, values.std(0) > 1e-9]) for kind, values in found.items()}


def make_table(family, dim, n, seed):
    rng = np.random.default_rng([seed, dim, n, FAMILIES.index(family)])
    x = family(rng, dim)
    return x, functions(family, x, n, rng)


def squared_ratios(values, n, indices, weights):
    random = (ROWS - n) / (ROWS - 1) / n
    return {kind: np.mean((weights @ columns[indices]) ** 2) / random for kind, columns in values.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    by_family, by_shape = (collections.defaultdict(list) for _ in range(2))
    for dim, n in SHAPES:
        for family in FAMILIES:
            for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
                x, values = make_table(family, dim, n, seed)
                for weighting in WEIGHTINGS:
                    summary = hj.compress(x, n, weighting=weighting, key=jax.random.key(seed))
                    ratios = squared_ratios(values, n, summary.indices, summary.weights)
                    by_family[weighting, family.__name__.replace("_", " ")].append(ratios)
                    by_shape[weighting, f"d = {dim}, n = {n}"].append(ratios)
    for name, groups in [("families", by_family), ("shapes", by_shape)]:
        ordered = sorted(groups.items(), key=lambda group: WEIGHTINGS.index(group[0][0]))
        report(f"compress-synthetic-{name}", [{"weights": w, "tables": g} | pooled(runs) for (w, g), runs in ordered])


def pooled(runs):
    kinds = dict.fromkeys(kind for run in runs for kind in run)
    return {kind: float(np.sqrt(np.mean([run[kind] for run in runs if kind in run]))) for kind in kinds}


if __name__ == "__main__":
    main()
