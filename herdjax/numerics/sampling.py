"""Even samples in NumPy: Sobol' points as normal draws, and systematic resampling."""

import numpy as np
from scipy import special

MOST_SOBOL_DIMENSIONS = 21201  # SciPy's limit


def normal_net(count: int, dim: int, seed: int) -> np.ndarray:
    """Scrambled Sobol' points, as standard normal draws."""
    from scipy.stats import qmc  # slow to import

    # Half of the generator's step keeps every point inside the open cube.
    return special.ndtri(qmc.Sobol(dim, rng=seed).random_base2((count - 1).bit_length())[:count] + 2.0**-31)


def widening(dim: int) -> float:
    """The factor on normal draws that costs half of their effective number as importance samples, but at most 2."""
    efficiency = 0.5 ** (2 / dim)
    return min(2.0, ((1 + (1 - efficiency) ** 0.5) / efficiency) ** 0.5)


def resampled(weights: np.ndarray, count: int, offset: float = 0.5) -> np.ndarray:
    """Indices, one from `offset` of the way through each of `count` equal shares of the weight."""
    return np.searchsorted(weights.cumsum(), (np.arange(count) + offset) / count * weights.cumsum()[-1])


def effective_size(weights: np.ndarray) -> float:
    """Kish's number of equally weighted draws that are as precise as draws with these weights, which sum to 1."""
    return 1 / (weights @ weights)
