"""The kernel that `compress` uses when it is given none: one that matches what people compute from a table.

A search exploits whatever its kernel does not see. Above all it favours central rows, whose unmatched parts are small.
So the kernel watches not only the columns, but also the principal axes and each row's distance from the centre.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.compression.plan import Plan
from herdjax.compression.pool import Problem, Tabulated, gram, pool_problem
from herdjax.compression.sampling import Sample, sample_quantiles
from herdjax.compression.scaling import MOST_ROTATED, outer_axes, principal_axes
from herdjax.compression.shares import bins_of, histograms, mean_minima, rank_logits, share_levels
from herdjax.kernels import Kernel, Matern
from herdjax.numerics.sharding import take_rows


class Costs(NamedTuple):
    """What a squared error in each kind of average costs. They were set on the tuning part of benchmarks/compress."""

    means: float
    squares: float
    products: float
    radius_moments: float
    column_shares: float
    axis_shares: float
    radius_shares: float
    joint: float


# Weights can meet a moment almost exactly at little cost to the rest. Equal weights meet it only by the choice of rows,
# and at such costs no swap could mend anything else. The joint term pulls rows inwards, so more of it shrinks spreads.
WEIGHTED = Costs(300, 10, 25, 100, column_shares=2, axis_shares=1.5, radius_shares=3, joint=12)
EQUAL = Costs(25, 3, 12, 15, column_shares=6, axis_shares=5, radius_shares=3, joint=80)

LENGTHSCALE = 4.0  # so long that the joint term is near the energy distance, which still tells far rows apart
WHITENING = 0.8  # the part of a squared distance that is Mahalanobis'. The rest keeps wide directions the larger.
THINNEST = 1e-7  # the variance below which a direction is no longer stretched, since it may be only rounding
AXES = 12  # how many principal axes have their shares matched: the widest half, and the thinnest
CROWDED_RADII = 7.0  # how much more the radii's shares cost where columns outnumber rows, and the pull inwards is worst
HEAVY_TAILED = 100.0  # the kurtosis beyond which a column's squares would drown everything else
# The rarest tail that is watched, in rows out of n. Equal weights do best to leave out less than half a row.
RAREST_EQUAL, RAREST_WEIGHTED = 1 / 2, 1 / 16
FAR, FARTHEST = 2.0, 14.0  # standard deviations: a light tail has little beyond the first; the second bounds rounding
FAR_COST = 2.0  # as much as a column's shares cost one deviation past `FAR`, and growing as the fourth power
ROWS_TO_SPARE = 16.0  # for each column, before any go to its far tails: the bulk would otherwise be left too few
ENTRY = 1.5  # a missing far row costs this many times what adding it would disturb; below 1, none gets in
TIE_MARGIN = 1e-9  # keeps rounding from parting equal rows at a quantile of something computed from them


class Marginals(Kernel):
    """f·f′ + (u·u′)² + Σ min(sⱼ, s′ⱼ), on sites (f, u, s): for the means of f, products of u, and shares of s."""

    cuts: tuple[int, int] = eqx.field(static=True)

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]

    def pairwise(self, xs: Array, ys: Array) -> Array:
        (f, u, s), (g, v, t) = jnp.split(xs, self.cuts, axis=1), jnp.split(ys, self.cuts, axis=1)
        return f @ g.T + (u @ v.T) ** 2 + jnp.minimum(s[:, None], t[None]).sum(2)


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


def site_width(dim: int) -> int:
    """About how many numbers describe a row of the pool."""
    return 5 * dim + AXES


def table_problem(
    rows: Array, standardized: Array, masses: Array, importance: Array, pool: Sample, plan: Plan, n: int, equal: bool
) -> Problem:
    """exp(−|x − x′|) plus `Marginals`, whose means are exact. The first has full rank, so every further row helps."""
    costs, dim = EQUAL if equal else WEIGHTED, rows.shape[1]
    importance = jnp.where(masses @ standardized**2 > 0, importance, 0.0)[None]
    columns = jnp.maximum(jnp.sum(importance**2), 1e-3)  # a table of one repeated row has none
    scale, crowding = importance / jnp.sqrt(columns), columns / (columns + n)
    # Too few rows cannot match every direction, and are best spent on the wide ones.
    x, axes = _whitened(standardized, masses, WHITENING * (1 - crowding))
    x, sizes = x * scale, jnp.abs(standardized) * importance
    radii = jnp.stack([jnp.linalg.norm(x, axis=1), jnp.sum(sizes * importance, axis=1) / columns, sizes.max(1)], axis=1)

    watched, used = jnp.hstack([rows, standardized @ axes, radii]), jnp.any(axes != 0, axis=0).astype(float)
    levels = share_levels((RAREST_EQUAL if equal else RAREST_WEIGHTED) / n)
    knots = sample_quantiles(watched, pool, levels) + TIE_MARGIN * (np.arange(watched.shape[1]) >= dim)[None]
    share_costs = [
        costs.column_shares * scale[0] ** 2,
        costs.axis_shares * used / jnp.maximum(used.sum(), 1),
        jnp.full(radii.shape[1], costs.radius_shares * (1 + CROWDED_RADII * crowding) / radii.shape[1]),
    ]
    bins = bins_of(watched, knots)
    shares, pooled_bins = histograms(bins, masses[:, None], levels), take_rows(bins, pool.indices)
    heights = jnp.concatenate(share_costs)[:, None] * rank_logits(shares, levels)
    if equal:
        heights = heights.at[-radii.shape[1] :].add(_entry_costs(knots[:, -radii.shape[1] :], costs, columns))
    else:
        far = _far_costs(take_rows(standardized, pool.indices), pooled_bins[:, :dim], pool.weights, levels)
        heights = heights.at[:dim].add(jnp.exp(-ROWS_TO_SPARE * columns / n) * scale.T**2 * far)
    places = np.arange(len(heights))[None], pooled_bins
    ranks, share_means = heights[places], mean_minima(heights, shares)[places].sum(1)

    # Equal weights cannot hold a row rarer than 1/2n, and would make up for its square by inflating the other tails.
    capped = jnp.minimum(radii, knots[-1:, -radii.shape[1] :]) if equal else radii
    pull = jnp.where(radii > capped, capped / radii, 1.0)
    squares = _tamed(standardized * pull[:, -1:], masses) ** 2 * scale
    powers = _centred(jnp.hstack([capped, capped**2]), masses)
    powers /= jnp.sqrt(powers.shape[1] * (masses @ powers**2 + TIE_MARGIN))[None]
    terms = [(costs.means, x), (costs.squares, _centred(squares, masses)), (costs.radius_moments, powers)]
    features = jnp.hstack([cost**0.5 * take_rows(values, pool.indices) for cost, values in terms])  # of mean zero

    factors = costs.products**0.25 * _tamed(x * pull[:, :1], masses)
    products, factors = (factors * masses[:, None]).T @ factors, take_rows(factors, pool.indices)

    marginals, sites = Marginals((features.shape[1], features.shape[1] + dim)), jnp.hstack([features, factors, ranks])
    joint = pool_problem(Matern(0.5, LENGTHSCALE, costs.joint), x, masses, pool, plan)
    means = joint.means + jnp.sum((factors @ products) * factors, axis=1) + share_means
    if isinstance(joint.kernel, Tabulated):
        return Problem(Tabulated(joint.kernel.matrix + gram(marginals, sites, sites)), joint.sites, means)
    return Problem(SideBySide(joint.kernel, marginals, dim), jnp.hstack([joint.sites, sites]), means)


def _whitened(standardized: Array, masses: Array, whitening: Array) -> tuple[Array, Array]:
    """The rows with their thin directions stretched, and the axes to watch. The root is symmetric: columns stay put."""
    if standardized.shape[1] > MOST_ROTATED:
        return standardized, jnp.zeros((standardized.shape[1], 1))
    axes = principal_axes(standardized, masses)
    stretches = jnp.sqrt(1 - whitening + whitening / (axes.variances + THINNEST))
    return standardized @ ((axes.directions * stretches[None]) @ axes.directions.T), outer_axes(axes, AXES // 2, AXES)


def _entry_costs(knots: Array, costs: Costs, columns: Array) -> Array:
    """Further heights for the radii's bins, which grow as fast as a row's own squares and products.

    With equal weights a far row upsets the second moments until other rows have moved, so no single swap would add it.
    """
    tops = jnp.vstack([knots, knots[-1:]]).T
    return ENTRY * jnp.stack([costs.products, 0.0, costs.squares / columns])[:, None] * tops**4


def _far_costs(values: Array, bins: Array, weights: Array, levels: np.ndarray) -> Array:
    """Further heights for the columns' bins, which buy a long tail several light rows. Trees cannot extrapolate."""
    totals, shares = (histograms(bins, amounts * weights[:, None], levels) for amounts in (values, 1.0))
    middles = jnp.clip(totals / jnp.where(shares > 0, shares, 1), -FARTHEST, FARTHEST)
    heights = FAR_COST * jnp.sign(middles) * jnp.maximum(jnp.abs(middles) - FAR, 0) ** 4
    return heights - heights.min(axis=1, keepdims=True)


def _centred(values: Array, masses: Array) -> Array:
    return values - (masses @ values)[None]


def _tamed(values: Array, masses: Array) -> Array:
    """Centred columns, the heavy-tailed ones shrunk until their squares vary no more than at `HEAVY_TAILED`."""
    variances = masses @ values**2
    kurtosis = masses @ values**4 / jnp.where(variances > TIE_MARGIN**2, variances, 1.0) ** 2
    return values * jnp.maximum(kurtosis / HEAVY_TAILED, 1.0)[None] ** -0.25
