"""The kernel that `compress` uses when it is given none: one that matches what people compute from a table."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.compression.plan import Plan
from herdjax.compression.pool import Problem, Tabulated, gram, pool_problem
from herdjax.compression.sampling import Sample, sample_quantiles
from herdjax.embeddings.stein import Stein
from herdjax.kernels import IMQ, Kernel, Matern
from herdjax.measures import Scored
from herdjax.numerics.pairs import total
from herdjax.numerics.sharding import take_rows

# What an error in each kind of average costs, next to an error in the joint distribution.
MEANS, SQUARES, PRODUCTS, SHARES = 100.0, 3.0, 3.0, 5.0
HEAVY_TAILED = 100.0  # the kurtosis beyond which a column's squares would drown everything else
SHARE_LEVELS = np.arange(1, 16) / 16
STEIN_WIDTH = 2.0  # the mean squared distance between two draws, per column in standard units


class Marginals(Kernel):
    """MEANS x·x′ + SQUARES Σ uⱼ² u′ⱼ² + PRODUCTS (u·u′)² + SHARES Σ min(sⱼ, s′ⱼ), on sites (x, u, s).

    x is a row in standard units, u is x shrunk in the heavy-tailed columns, and sⱼ counts the quantiles of column j
    that the row passes.
    """

    columns: Array  # how many columns vary, each counted by its importance squared

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]

    def pairwise(self, xs: Array, ys: Array) -> Array:
        (x, u, s), (y, v, t) = jnp.split(xs, 3, axis=1), jnp.split(ys, 3, axis=1)
        moments = jnp.hstack([MEANS * x, SQUARES * self.columns * u**2]) @ jnp.hstack([y, v**2]).T
        return moments + PRODUCTS * (u @ v.T) ** 2 + SHARES * jnp.minimum(s[:, None], t[None]).sum(2)


class SideBySide(Kernel):
    """The sum of two kernels, on sites that hold the first one's `cut` numbers and then the second one's."""

    first: Kernel
    second: Kernel
    cut: int = eqx.field(static=True)

    def evaluate(self, x: Array, y: Array) -> Array:
        cut = self.cut
        return self.first.evaluate(x[:cut], y[:cut]) + self.second.evaluate(x[cut:], y[cut:])

    def pairwise(self, xs: Array, ys: Array) -> Array:
        cut = self.cut
        return self.first.pairwise(xs[:, :cut], ys[:, :cut]) + self.second.pairwise(xs[:, cut:], ys[:, cut:])


def table_problem(
    rows: Array, standardized: Array, masses: Array, importance: Array, pool: Sample, plan: Plan
) -> Problem:
    """exp(−|x − x′|) plus `Marginals`, whose means are exact. The first has full rank, so every further row helps."""
    fourth_moments = masses @ standardized**4
    importance = jnp.where(fourth_moments > 0, importance, 0.0)
    columns = jnp.maximum(importance @ importance, 1e-3)
    scale = (importance / jnp.sqrt(columns))[None]
    shrink = jnp.maximum(fourth_moments / HEAVY_TAILED, 1.0)[None] ** -0.25
    x = standardized * scale

    passed = total((rows > knot[None]).astype(jnp.int32) for knot in sample_quantiles(rows, pool, SHARE_LEVELS))
    every_column, counts = np.arange(x.shape[1])[None], np.arange(len(SHARE_LEVELS) + 1.0)
    histograms = jnp.zeros((x.shape[1], len(counts))).at[every_column, passed].add(masses[:, None])
    mean_minimum = histograms @ np.minimum.outer(counts, counts)
    step = scale**2 / len(counts)

    products = shrink.T * ((x * masses[:, None]).T @ x) * shrink
    pooled, levels = take_rows(x, pool.indices), take_rows(passed, pool.indices)
    u = pooled * shrink
    terms = (  # the term in x·x′ has mean zero
        SQUARES * columns * u**2 * jnp.diag(products)[None]
        + PRODUCTS * (u @ products) * u
        + SHARES * step * mean_minimum[every_column, levels]
    )
    marginals, sites = Marginals(columns), jnp.hstack([pooled, u, step * levels])
    joint = pool_problem(Matern(0.5), x, masses, pool, plan)
    means = joint.means + terms.sum(1)
    if isinstance(joint.kernel, Tabulated):
        return Problem(Tabulated(joint.kernel.matrix + gram(marginals, sites, sites)), joint.sites, means)
    return Problem(SideBySide(joint.kernel, marginals, x.shape[1]), jnp.hstack([joint.sites, sites]), means)


def stein_problem(measure: Scored, sample: Sample, spread: Array) -> tuple[Kernel, Callable[[Array], Array]]:
    """The Stein kernel for draws with scores, and the sites of given rows, which are in standard units.

    Burn-in inflates a standard deviation without limit, so a column's unit comes from its quartiles where they differ.
    """
    lower, upper = sample_quantiles(measure.points, sample, np.array([0.25, 0.75]))[:, None]
    unit = jnp.where(upper > lower, (upper - lower) / 1.349, spread[None])

    def sites(indices: Array) -> Array:
        points = (take_rows(measure.points, indices) - lower) / jnp.where(unit > 0, unit, jnp.inf)
        return jnp.hstack([points, take_rows(measure.scores, indices) * unit])

    lengthscale = jnp.sqrt(STEIN_WIDTH * jnp.maximum(jnp.sum(unit > 0), 1))
    return Stein(IMQ(jnp.where(unit[0] > 0, lengthscale, 1e30))), sites
