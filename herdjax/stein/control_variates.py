"""A mean from many draws, with Stein control variates, in JAX.

Every function k₀(·, z) of a Stein kernel has mean zero under p. So if the values are regressed on some of them,

    y(x) ≈ c + Σⱼ βⱼ k₀(x, zⱼ),

the intercept c estimates E y, with only the residual's variance left (Oates, Girolami and Chopin, "Control functionals
for Monte Carlo integration", 2017). With every draw as a *landmark* z this is Bayesian quadrature. With a fixed number
m of them it is Nyström's approximation to it, and n draws cost n·m².

Neighbours in a chain predict each other, so draws are held out in consecutive blocks: to choose each column's ridge,
and to see how far the intercept moves without each block. A ridge whose intercept moves clearly more than
the plain mean is never chosen.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.kernels import Kernel
from herdjax.numerics import linalg
from herdjax.numerics.cholesky import nugget
from herdjax.numerics.interrupt import polled_scan
from herdjax.numerics.jackknife import jackknife_variance
from herdjax.numerics.tiles import split_rows

LANDMARKS = 512  # they span the cubic control variates of 10 parameters, at a second for 30,000 draws
_BLOCKS = 16  # enough for Student's factor to be small, and few enough for each to outlast a chain's memory
_RIDGES = np.r_[np.logspace(-12, 0, 9), 1e12]  # of the features' total squares. The last leaves the plain mean.
_CLEARLY_WORSE = 2.0  # times the plain mean's variance, which the blocks measure roughly, and too low in a slow chain


class Regression(NamedTuple):
    """Each has a last axis for the columns of the values."""

    mean: Array
    shifts: Array  # how far it moves without each block
    residual_variance: Array  # of one draw, when its block is held out
    correction: Array  # its difference from the plain mean
    plain_shifts: Array  # the plain mean's `shifts`


def in_blocks(rows: Array) -> Array:
    """Consecutive rows in blocks, along a new first axis, with zeros after the last row."""
    return split_rows(rows, min(_BLOCKS, len(rows)), weightless=True)


def regression_floats(n: int, dim: int, columns: int) -> float:
    """The sites and values with their copies in blocks, one block's features, and every block's moments twice."""
    landmarks = min(n, LANDMARKS)
    return 2 * n * (2 * dim + columns) + 3 * landmarks * n / _BLOCKS + 2 * _BLOCKS * landmarks * (landmarks + columns)


def regress(kernel: Kernel, landmarks: Array, sites: Array, masses: Array, values: Array) -> Regression:
    """Ridge regression of each column of `values` on the Stein `kernel` at the landmarks. The masses sum to 1."""
    plain = masses @ values
    products, cross, squares = _block_moments(kernel, landmarks, sites, masses, values - plain[None])
    all_products, all_cross = products.sum(0), cross.sum(0)
    size = lax.stop_gradient(jnp.trace(all_products[1:, 1:])) + 1e-150
    penalty = jnp.diag(jnp.full(len(all_products), size).at[0].set(1e-150))
    # Holding out one more block, an empty one, gives the fit to all the draws.
    blocks = jax.tree.map(_with_empty_block, (products, cross, squares))

    def with_ridge(_: None, ridge: Array) -> tuple[None, tuple[Array, Array]]:
        def without(block: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            own_products, own_cross, own_squares = block
            factor = linalg.cholesky(all_products - own_products + ridge * penalty, symmetrize_input=False)
            slopes = linalg.cho_solve(factor, all_cross - own_cross)
            return slopes[0], own_squares + (slopes * (own_products @ slopes - 2 * own_cross)).sum(0)

        intercepts, losses = lax.map(jax.checkpoint(without), blocks)
        return None, (intercepts, losses.sum(0))

    intercepts, losses = polled_scan(with_ridge, None, jnp.asarray(_RIDGES))[1]
    # A fit can predict every draw and still leave its intercept loose, as when it tells separate modes apart.
    # That error rests on the few draws between them, so it needs Student's factor.
    variances = jax.vmap(jackknife_variance)(lax.stop_gradient(intercepts[:, -1:] - intercepts[:, :-1]))
    is_usable = jnp.isfinite(losses) & (variances <= _CLEARLY_WORSE * variances[-1:])
    best = jnp.argmin(jnp.where(is_usable, losses, jnp.inf), axis=0)
    chosen = jnp.take_along_axis(intercepts, best[None, None], axis=0)[0]
    loss = jnp.take_along_axis(losses, best[None], axis=0)[0]
    return Regression(plain + chosen[-1], chosen[-1:] - chosen[:-1], loss, chosen[-1], -intercepts[-1, :-1])


def _block_moments(
    kernel: Kernel, landmarks: Array, sites: Array, masses: Array, values: Array
) -> tuple[Array, Array, Array]:
    """ΦᵀΦ, Φᵀy and yᵀy for each block, weighted by mass. Φ holds a 1, and features whose slopes have equal priors."""
    gram = kernel.pairwise(landmarks, landmarks)
    # Repeated landmarks make it singular, and one nugget would leave their differences as features of pure rounding.
    factor = linalg.cholesky(gram + jnp.diag(10 * nugget(jnp.diagonal(gram), len(gram))), symmetrize_input=False)

    def moments(_: None, block: tuple[Array, Array, Array]) -> tuple[None, tuple[Array, Array, Array]]:
        sites, masses, values = block
        features = linalg.triangular_solve(factor, kernel.pairwise(sites, landmarks).T)
        features = jnp.vstack([jnp.ones_like(masses)[None], features])
        weighted = features * masses[None]
        return None, (weighted @ features.T, weighted @ values, masses @ values**2)

    return polled_scan(moments, None, jax.tree.map(in_blocks, (sites, masses, values)))[1]


def _with_empty_block(blocks: Array) -> Array:
    return jnp.concatenate([blocks, jnp.zeros_like(blocks[:1])])
