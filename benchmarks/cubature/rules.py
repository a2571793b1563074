"""The rules that are compared for N(0, I), as NumPy points and weights."""

import warnings

import jax
import numpy as np
from scipy import special, stats

import herdjax as hj


def sobol(dim, n, seed):
    with warnings.catch_warnings(action="ignore"):  # n need not be a power of two
        return stats.qmc.Sobol(dim, rng=seed).random(n) + 2.0**-31


def whitened(x):
    x = x - x.mean(0)
    values, vectors = np.linalg.eigh(x.T @ x / len(x))
    return x @ (vectors / np.sqrt(values)) @ vectors.T, np.full(len(x), 1 / len(x))


def whitened_sobol(dim, n, seed, quantiles=special.ndtri):
    half = quantiles(sobol(dim, n // 2, seed))
    return whitened(np.vstack([half, -half]))


def axis_rule(dim, n, seed):
    return dim**0.5 * np.vstack([np.eye(dim), -np.eye(dim)]), np.full(2 * dim, 0.5 / dim)


def arrays(rule):
    return np.asarray(rule.points, float), np.asarray(rule.weights, float)


def with_key(dim, n, seed, method=hj.cubature):
    return arrays(method(hj.Gaussian(np.zeros(dim), 1.0), n, key=jax.random.key(seed)))


def fixed(dim, n, _):
    return arrays(hj.cubature(hj.Gaussian(np.zeros(dim), 1.0), n))


RULES = {"cubature": fixed, "Sobol'": whitened_sobol, "2d points": axis_rule}
