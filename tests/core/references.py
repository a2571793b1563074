"""Plain NumPy versions of the mathematics, written without herdjax."""

import numpy as np
from scipy.spatial.distance import cdist


def rbf(xs, ys, lengthscale=1.0):
    xs, ys = (np.asarray(a, float).reshape(len(a), -1) / lengthscale for a in (xs, ys))
    return np.exp(-cdist(xs, ys, "sqeuclidean") / 2)


def normal_means(xs):
    """RBF(1) against N(0, I)."""
    xs = np.asarray(xs, float).reshape(len(xs), -1)
    return 2 ** (-xs.shape[1] / 2) * np.exp(-(xs**2).sum(1) / 4)


def normal_norm(dim):
    return 3 ** (-dim / 2)


def best_weights(gram, means, weighting):
    n = len(means)
    if weighting == "equal":
        return np.full(n, 1 / n)
    if weighting == "free":
        return np.linalg.solve(gram, means)
    bordered = np.block([[gram, np.ones((n, 1))], [np.ones((1, n)), np.zeros((1, 1))]])
    return np.linalg.solve(bordered, np.append(means, 1))[:n]


def squared_mmd(xs, weights=None, weighting=None):
    """To N(0, I) under RBF(1), with the given weights or the best ones."""
    xs = np.asarray(xs, float).reshape(len(xs), -1)
    gram, means = rbf(xs, xs), normal_means(xs)
    weights = best_weights(gram, means, weighting) if weights is None else np.asarray(weights, float)
    return normal_norm(xs.shape[1]) - 2 * weights @ means + weights @ gram @ weights


def directional_difference(function, point, direction, step=1e-5):
    """A fourth-order central difference."""
    values = [np.asarray(function(point + k * step * direction), float) for k in (-2, -1, 1, 2)]
    return (values[0] - 8 * values[1] + 8 * values[2] - values[3]) / (12 * step)
