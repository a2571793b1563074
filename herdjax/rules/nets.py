"""Scrambled nets, from a key that may be traced.

The first coordinate has one point in each of n equal cells, as in Hammersley's construction, and the others are Sobol'
points. Their digits are multiplied by a random unit lower triangular matrix and shifted, after Matoušek (1998), "On the
L2-discrepancy for Anchored Boxes". That leaves them as even as before, and makes the mean over them unbiased.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.numerics.float64 import in_float64
from herdjax.numerics.noise import in_opposite_pairs, random_noise
from herdjax.numerics.sampling import MOST_SOBOL_DIMENSIONS


@in_float64
def scrambled_nets(key: Any, count: int, n: int, dim: int) -> Array:
    """Noise of shape (count · n, dim): independent nets of n points, one after another."""
    sobol, digits = jnp.asarray(_sobol_noise(n, dim - 1)), (n - 1).bit_length()
    pairs = (n + 1) // 2
    offsets, scrambles = jnp.split(random_noise(key, (count, pairs + (1 + digits) * (dim - 1))), [pairs], axis=1)
    cells = (jnp.arange(n)[None] * 2**32 + in_opposite_pairs(offsets, n).astype(int)) // n
    shift, *columns = jnp.unstack(scrambles.reshape(count, 1, 1 + digits, dim - 1), axis=2)
    scrambled = jnp.broadcast_to(shift, (count, n, dim - 1))
    for digit, column in enumerate(columns):
        leading = np.uint32(1 << (31 - digit))
        scrambled ^= jnp.where(sobol[None] & leading, leading | (column & (leading - 1)), 0)
    return jnp.concatenate([cells.astype(jnp.uint32)[..., None], scrambled], axis=2).reshape(count * n, dim)


@functools.lru_cache(maxsize=16)
def _sobol_noise(n: int, dim: int) -> np.ndarray:
    """The first n points. Past SciPy's limit the columns repeat, and only their scrambles tell them apart."""
    from scipy.stats import qmc  # slow to import

    points = qmc.Sobol(min(dim + 1, MOST_SOBOL_DIMENSIONS), scramble=False).random_base2((n - 1).bit_length())
    return (points[:n] * 2.0**32).astype(np.uint32).take(np.arange(dim), 1, mode="wrap")
