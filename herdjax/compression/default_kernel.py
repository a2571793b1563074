"""The kernel that `compress` uses when it is given none: one that matches what people compute from a table."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.compression.sampling import Sample, sample_quantiles
from herdjax.embeddings.stein import Stein
from herdjax.kernels import IMQ, Kernel, Matern
from herdjax.measures import Scored
from herdjax.numerics.pairs import inner_products

# What an error in each kind of average costs, next to an error in the joint distribution.
MEANS, SQUARES, PRODUCTS, SHARES = 100.0, 5.0, 6.0, 5.0
SHARE_LEVELS = np.arange(1, 16) / 16
STEIN_WIDTH = 2.0  # the mean squared distance between two draws, per column in standard units


class TableKernel(Kernel):
    """exp(−|x − x′|) + MEANS x·x′ + SQUARES Σ uⱼ² u′ⱼ² + PRODUCTS (u·u′)² + SHARES Σ min(sⱼ, s′ⱼ), on sites (x, u, s).

    x is a row in standard units, u is x shrunk in the heavy-tailed columns, and sⱼ counts the quantiles of column j
    that the row passes. The first term has full rank, so every further row improves the match.
    """

    columns: Array  # how many columns vary, each counted by its importance squared

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]

    def pairwise(self, xs: Array, ys: Array) -> Array:
        (x, u, s), (y, v, t) = jnp.split(xs, 3, axis=1), jnp.split(ys, 3, axis=1)
        return (
            joint_kernel().pairwise(x, y)
            + MEANS * inner_products(x, y)
            + SQUARES * self.columns * inner_products(u**2, v**2)
            + PRODUCTS * inner_products(u, v) ** 2
            + SHARES * jnp.minimum(s[:, None], t[None]).sum(2)
        )


def joint_kernel() -> Kernel:
    return Matern(0.5)


def table_problem(
    rows: Array, standardized: Array, masses: Array, importance: Array, sample: Sample, pool_size: int
) -> tuple[TableKernel, Array, Array, Array]:
    """The kernel, all the rows as its first term sees them, the pool's sites, and the other terms' exact means there."""
    fourth_moments = masses @ standardized**4
    importance = jnp.where(fourth_moments > 0, importance, 0.0)
    columns = jnp.maximum(importance @ importance, 1e-3)
    scale = (importance / jnp.sqrt(columns))[None]
    shrink = jnp.maximum(fourth_moments, 1.0)[None] ** -0.25
    x, pool = standardized * scale, sample.indices[:pool_size]

    knots = sample_quantiles(rows, sample, SHARE_LEVELS)
    passed = sum((rows > knot[None]).astype(jnp.int32) for knot in knots)
    every_column, counts = jnp.arange(x.shape[1])[None], jnp.arange(len(SHARE_LEVELS) + 1)
    histograms = jnp.zeros((x.shape[1], len(counts))).at[every_column, passed].add(masses[:, None])
    mean_minimum = histograms @ jnp.minimum(counts[:, None], counts[None]).astype(float)
    step = scale**2 / len(counts)

    products = shrink.T * ((x * masses[:, None]).T @ x) * shrink
    u = x[pool] * shrink
    means = (  # the term in x·x′ has mean zero
        SQUARES * columns * u**2 @ jnp.diag(products)
        + PRODUCTS * jnp.sum(u @ products * u, axis=1)
        + SHARES * jnp.sum(step * mean_minimum[every_column, passed[pool]], axis=1)
    )
    return TableKernel(columns), x, jnp.hstack([x[pool], u, step * passed[pool]]), means


def stein_problem(measure: Scored, sample: Sample, spread: Array) -> tuple[Kernel, Callable[[Array], Array]]:
    """The Stein kernel for draws with scores, and the sites of given rows, which are in standard units.

    Burn-in inflates a standard deviation without limit, so a column's unit comes from its quartiles where they differ.
    """
    lower, upper = sample_quantiles(measure.points, sample, np.array([0.25, 0.75]))[:, None]
    unit = jnp.where(upper > lower, (upper - lower) / 1.349, spread[None])

    def sites(indices: Array) -> Array:
        points = (measure.points[indices] - lower) / jnp.where(unit > 0, unit, jnp.inf)
        return jnp.hstack([points, measure.scores[indices] * unit])

    lengthscale = jnp.sqrt(STEIN_WIDTH * jnp.maximum(jnp.sum(unit > 0), 1))
    return Stein(IMQ(jnp.where(unit[0] > 0, lengthscale, 1e30))), sites
