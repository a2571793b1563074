"""Data and the judge that the compression benchmarks share. The judge is float64 NumPy, with no herdjax code."""

import hashlib

import numpy as np
from scipy.spatial.distance import pdist

from benchmarks.harness import output_path

TILE = 256


def clustered(rows, dim, seed):
    """Ten Gaussian clusters of unequal mass and spread, in random order."""
    rng = np.random.default_rng([seed, dim])
    centres, spreads = 3.0 * rng.normal(size=(10, dim)), rng.uniform(0.5, 1.5, size=(10, 1))
    cluster = rng.choice(10, size=rows, p=rng.dirichlet(np.full(10, 3.0)))
    return centres[cluster] + spreads[cluster] * rng.normal(size=(rows, dim))


def median_lengthscale(x):
    """The median heuristic in Coreax's form, √(median squared distance / 2), over 1,000 rows."""
    rows = np.random.default_rng(45).choice(len(x), 1000, replace=False)
    return float(np.sqrt(np.median(pdist(x[rows], "sqeuclidean")) / 2))


def rbf_sum(x, x_weights, y, y_weights, lengthscale):
    """Σᵢ Σⱼ uᵢ vⱼ exp(−|xᵢ − yⱼ|² / 2ℓ²)."""
    x, y = (x - x[0]) / lengthscale, (y - x[0]) / lengthscale
    left = np.column_stack([x, -0.5 * np.sum(x**2, axis=1), np.ones(len(x))])
    right = np.column_stack([y, np.ones(len(y)), -0.5 * np.sum(y**2, axis=1)])
    total = np.longdouble(0)
    for i in range(0, len(x), TILE):
        for j in range(0, len(y), TILE):
            tile = np.exp(left[i : i + TILE] @ right[j : j + TILE].T)
            total += x_weights[i : i + TILE] @ tile @ y_weights[j : j + TILE]
    return total


def mean_over_pairs(x, lengthscale):
    """The mean kernel value over all N² pairs of rows. Slow, so it is kept in results/ by a hash of its inputs."""
    path = output_path(f"pairs-{hashlib.sha256(x.tobytes() + np.float64(lengthscale).tobytes()).hexdigest()[:16]}.npy")
    if not path.exists():
        weights, total = np.full(len(x), 1 / len(x)), np.longdouble(0)
        for i in range(0, len(x), TILE):
            block, later = slice(i, i + TILE), slice(i + TILE, None)
            total += rbf_sum(x[block], weights[block], x[block], weights[block], lengthscale)
            total += 2 * rbf_sum(x[block], weights[block], x[later], weights[later], lengthscale)
        np.save(path, total)
    return np.load(path)


def as_rule(x, indices, weights):
    indices = np.asarray(indices)
    weights = np.full(len(indices), 1 / len(indices)) if weights is None else np.asarray(weights, np.float64)
    return np.asarray(x[indices], np.float64), weights


def mmd_to_rows(x, lengthscale, indices, weights=None):
    """The RBF MMD between the chosen rows and all the rows."""
    points, weights = as_rule(x, indices, weights)
    cross = rbf_sum(points, weights, x, np.full(len(x), 1 / len(x)), lengthscale)
    square = mean_over_pairs(x, lengthscale) - 2 * cross + rbf_sum(points, weights, points, weights, lengthscale)
    return float(np.sqrt(abs(square)))


def mmd_to_standard_normal(x, lengthscale, indices, weights=None):
    """The RBF MMD between the chosen rows and N(0, I), in closed form."""
    points, weights = as_rule(x, indices, weights)
    dim, width = x.shape[1], lengthscale**2
    means = (width / (width + 1)) ** (dim / 2) * np.exp(-0.5 * np.sum(points**2, axis=1) / (width + 1))
    pairs = (width / (width + 2)) ** (dim / 2)
    return float(np.sqrt(pairs - 2 * weights @ means + rbf_sum(points, weights, points, weights, lengthscale)))
