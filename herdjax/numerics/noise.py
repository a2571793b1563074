"""Noise: uniform numbers held as 32 binary digits, which pass unrounded between NumPy and JAX in any precision."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.numerics.checks import is_traced, typed_key
from herdjax.numerics.float64 import in_float64


@in_float64
def random_noise(key: Any, shape: tuple[int, ...]) -> Array:
    """Independent entries, from what `as_key` gave."""
    return jax.random.bits(typed_key(key), shape, jnp.uint32)


def to_unit(noise: Any) -> Any:
    """Numbers inside (0, 1). In JAX it needs x64 on."""
    return (noise.astype(float) + 0.5) / 2.0**32


def in_opposite_pairs(noise: Array, count: int) -> Array:
    """Each column and then its complement, up to `count` columns. As offsets in neighbouring strata, errors cancel."""
    return jnp.stack([noise, ~noise], -1).reshape(*noise.shape[:-1], -1)[..., :count]


def mapped_on_host(function: Callable[[np.ndarray], np.ndarray], noise: Any) -> Any:
    """A NumPy function from rows of numbers in (0, 1) to points of that shape. Traced noise calls it back."""
    if not is_traced(noise):
        return function(to_unit(np.asarray(noise)))

    # A callback may run on another thread, with another x64 setting, so its floats travel as bits.
    def called(noise: Any) -> np.ndarray:
        points = mapped_on_host(function, np.reshape(np.asarray(noise), (-1, noise.shape[-1])))
        return np.ascontiguousarray(points, np.float64).view(np.uint32).reshape(*noise.shape, 2)

    bits = jax.ShapeDtypeStruct((*noise.shape, 2), jnp.uint32)
    return _from_bits(jax.pure_callback(called, bits, noise, vmap_method="expand_dims"))


@in_float64
def _from_bits(bits: Array) -> Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float64)
