"""Columns brought to a common scale."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from herdjax.numerics.sharding import take_rows


class Standardized(NamedTuple):
    rows: Float[Array, "rows dim"]  # mean 0 and variance 1; zero in constant columns and in rows of no weight
    spread: Float[Array, " dim"]  # the standard deviations; zero for constant columns


def standardize(rows: Float[Array, "rows dim"], weights: Float[Array, " rows"]) -> Standardized:
    counted = weights[:, None] > 0
    # Measuring from a row makes a constant column exactly zero, and dividing by the extent keeps squares in range.
    offsets = jnp.where(counted, rows - take_rows(rows, jnp.argmax(weights, keepdims=True)), 0.0)
    extent = jnp.max(jnp.abs(offsets), axis=0, keepdims=True)
    offsets = offsets / jnp.where(extent > 0, extent, 1.0)
    centred = jnp.where(counted, offsets - (weights @ offsets)[None], 0.0)
    spread = jnp.sqrt(weights @ centred**2)[None]
    return Standardized(centred / jnp.where(spread > 0, spread, 1.0), (spread * extent)[0])
