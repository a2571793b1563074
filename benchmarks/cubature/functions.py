"""The functions of a projection or of the radius whose means are estimated."""

import numpy as np
from scipy import special

TUNING = {
    "ridge": [
        lambda t: np.logaddexp(0, 1.5 * t + 0.5),
        lambda t: np.exp(0.7 * t),
        lambda t: special.expit(2 * t + 1),
        lambda t: np.cos(t + 0.3),
    ],
    "rough": [lambda t: np.maximum(t - 0.5, 0), lambda t: 1.0 * (t > 0.7)],
    "radius": [
        lambda s, d: np.sqrt(s),
        lambda s, d: np.log1p(s),
        lambda s, d: np.exp(-s / 2 / d),
        lambda s, d: 1 / (1 + s),
    ],
}
HELD_OUT = {
    "ridge": [
        lambda t: np.logaddexp(0, t - 1),
        lambda t: np.exp(t),
        lambda t: np.tanh(t + 0.5),
        lambda t: np.sqrt(1 + (t - 0.4) ** 2),
        lambda t: t * np.sin(1.3 * t),
        lambda t: special.log_ndtr(t + 1),
    ],
    "rough": [lambda t: np.abs(t + 0.8), lambda t: 1.0 * (t < -1.2)],
    "radius": [
        lambda s, d: (s / d) ** 1.5,
        lambda s, d: np.cos(2 * np.sqrt(s / d)),
        lambda s, d: np.tanh(s / d),
        lambda s, d: (2 + s) ** -0.5,
    ],
}


def directions(dim, seed, count=128):
    found = np.random.default_rng(seed).normal(size=(dim, count))
    return found / np.linalg.norm(found, axis=0)
