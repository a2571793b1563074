"""A user's kernel that is too short for any two rows to see each other."""

import warnings

import jax.numpy as jnp
from jax import Array

from herdjax.kernels import Kernel
from herdjax.selection.criterion import Candidates


def is_isolated(kernel: Kernel, pool: Candidates, sites: Array) -> Array:
    """Whether the first few of these candidates see no other."""
    probes = sites[:4]
    shares = jnp.abs(kernel.pairwise(probes, pool.sites)) * (1 / kernel.diagonal(pool.sites))[None]
    # A share of exactly 1 is the site itself, or a copy of it.
    nearest = jnp.where(pool.eligible[None] & (jnp.abs(shares - 1) > 1e-9), shares, -1).max()
    return (nearest >= 0) & (nearest < 1e-8)


def warn_isolated(stacklevel: int = 3) -> None:
    warnings.warn(
        "The lengthscale is so short that no two candidates see each other, so the points are little better "
        "than random. Use one near the typical distance between points.",
        stacklevel=stacklevel,
    )
