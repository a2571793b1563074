"""The kernel that `compress` uses when it is given none: one that matches what people compute from a table.

Its MMD² is a weighted sum of a summary's squared errors: in the means, the squares and products of columns, the shares
of rows beyond many quantiles, and the joint distribution under the kernel exp(−|x − x′|). `Costs` holds the weights,
and `table_kernel.py` the formula.

A search lets any error grow that its kernel leaves out. Above all it favours central rows, since what is left out is
small for those. So shares are matched not only for the columns, but also for the principal axes and for each row's
distance from the centre. Together these are the *watched* values.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from herdjax.compression.plan import Plan
from herdjax.compression.pool import Problem, kernel_sums, landmarks_of, pool_means, tabulated
from herdjax.compression.sampling import Sample, sample_quantiles
from herdjax.compression.scaling import MOST_ROTATED, Scaling, outer_axes, principal_axes
from herdjax.compression.shares import bins_of, histograms, rank_logits, share_levels
from herdjax.compression.table_kernel import Joint, TableKernel, TableSite
from herdjax.numerics.arrays import namespace, narrowed, product, sum_over_rows, take_rows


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
FAR, FARTHEST = 2.0, 14.0  # standard deviations: where far tails start, and a cap that keeps their costs in range
FAR_COST = 2.0  # as much as a column's shares cost one deviation past `FAR`, and growing as the fourth power
ROWS_TO_SPARE = 16.0  # for each column, before any go to its far tails: the bulk would otherwise be left too few
ENTRY = 1.5  # a missing far row costs this many times what adding it would disturb; below 1, none gets in
TIE_MARGIN = 1e-9  # keeps rounding from parting equal rows at a quantile of something computed from them
FLOAT32_TIE_MARGIN = 1e-3  # the same where whitening, which can magnify rounding a thousandfold, is in float32
RADII = 3  # a row's Euclidean, city-block and greatest distances from the centre


class Projections(NamedTuple):
    """What takes a row to the numbers that are watched."""

    scaling: Scaling
    whitening: Array  # a matrix, or a row of factors for a table that is too wide to rotate
    importance: Array  # of each column, as a row
    columns: Array  # how many the table counts as having
    watched: Array  # what each column's shares count for; empty if none are matched
    axes: Array

    def views(self, rows: Array, masses: Array | None = None) -> "Views":
        """The whitening is in the rows' own precision, and the results are float64."""
        standardized = self.scaling.apply(rows, masses)
        is_rotated = rows.shape[1] <= MOST_ROTATED
        points = product(standardized, self.whitening, rows.dtype) if is_rotated else standardized * self.whitening
        return Views(rows[:, : len(self.watched)], standardized, points)


class Views(NamedTuple):
    """The same rows, in three sets of units."""

    given: Array  # the watched columns alone
    standardized: Array
    points: Array  # whitened, in lengthscales


class Sums(NamedTuple):
    """Over all the rows. Pairs are of the first and second powers."""

    shares: Array
    squares: tuple[Array, Array]
    powers: tuple[Array, Array]
    factor_squares: tuple[Array, Array]
    products: Array | None  # of the factors, unless they follow from the columns' correlations
    joint: Array | None  # at the landmarks


def site_width(dim: int) -> int:
    """At most how many numbers describe a row of the pool."""
    return 4 * dim + 2 * RADII + 2 * (dim + min(dim, AXES) + RADII)


def table_problem(
    rows: Array, scaling: Scaling, masses: Array, importance: Array, pool: Sample, plan: Plan, n: Array, equal: bool
) -> Problem:
    """A `TableKernel`, whose means are exact but for the joint term. That has full rank, so every further row helps."""
    xp, costs, dim = namespace(rows), EQUAL if equal else WEIGHTED, rows.shape[1]
    importance = xp.where(scaling.spreads > 0, importance, 0.0)[None]
    columns = xp.maximum(xp.sum(importance**2), 1e-3)  # a table of one repeated row has none
    scale, crowding = importance / xp.sqrt(columns), columns / (columns + n)
    # With few rows for each column, whiten less: they cannot match every direction, and the wide ones matter most.
    whitening, axes, products = _whitening(rows, scaling, masses, WHITENING * (1 - crowding), scale)
    own = dim if plan.watches_columns else 0
    projections = Projections(scaling, whitening / LENGTHSCALE, importance, columns, scale[0, :own] ** 2, axes)
    pooled = projections.views(take_rows(rows, pool.indices).astype(float))

    rarest = RAREST_EQUAL if equal else RAREST_WEIGHTED
    levels, watched = share_levels(rarest / n, rarest / plan.capacity), _watched(projections, pooled)
    knots = sample_quantiles(watched.T, pool._replace(indices=xp.arange(plan.pool)), levels)
    margin = TIE_MARGIN if rows.dtype == np.float64 else FLOAT32_TIE_MARGIN
    knots = knots + margin * (np.arange(len(watched)) >= own)[None]
    landmarks = narrowed(landmarks_of(pooled.points, plan), rows.dtype) if plan.landmarks else None

    def tile_sums(shared: tuple[Projections, Array, Array | None], rows: Array, weights: Array) -> Sums:
        projections, knots, landmarks = shared
        views = projections.views(rows, weights)
        bins, squares, powers, factors = _described(projections, knots, views, equal)

        def moments(values: Array) -> tuple[Array, Array]:
            return weights @ values, weights @ values**2

        weighted = factors * xp.sqrt(weights)[:, None]
        return Sums(
            histograms(bins, weights[None], len(levels) + 1),
            *(moments(squares), moments(powers), moments(factors**2)),
            product(weighted.T, weighted, rows.dtype) if equal or products is None else None,
            None if landmarks is None else kernel_sums(Joint(), landmarks, narrowed(views.points, rows.dtype), weights),
        )

    sums = sum_over_rows(tile_sums, (projections, knots, landmarks), (rows,), masses, len(watched) + dim - own)
    bins, squares, powers, factors = _described(projections, knots, pooled, equal)

    used = xp.any(axes != 0, axis=0).astype(float)
    share_costs = [
        costs.column_shares * projections.watched,
        costs.axis_shares * used / xp.maximum(used.sum(), 1),
        xp.full(RADII, costs.radius_shares * (1 + CROWDED_RADII * crowding) / RADII),
    ]
    heights = xp.concatenate(share_costs)[:, None] * rank_logits(sums.shares, levels)
    if equal:
        heights = xp.vstack([heights[:-RADII], heights[-RADII:] + _entry_costs(knots[:, -RADII:], costs, columns)])
    elif plan.watches_columns:
        far = _far_costs(pooled.standardized.T, bins[:dim], pool.weights, len(levels) + 1)
        heights = xp.vstack([heights[:dim] + xp.exp(-ROWS_TO_SPARE * columns / n) * scale.T**2 * far, heights[dim:]])

    spreads = xp.sqrt(2 * RADII * (xp.maximum(sums.powers[1] - sums.powers[0] ** 2, 0) + TIE_MARGIN))
    features = [  # of mean zero
        costs.means**0.5 * LENGTHSCALE * pooled.points,
        costs.squares**0.5 * (squares - sums.squares[0][None]) * _tail_shrinkage(*sums.squares)[None] ** 2 * scale,
        costs.radius_moments**0.5 * (powers - sums.powers[0][None]) / spreads[None],
    ]
    gains = costs.products**0.25 * _tail_shrinkage(*sums.factor_squares)[None]
    parts = TableSite(
        pooled.points, xp.hstack(features), factors * gains, heights.ravel()[bins.T], bins.T.astype(float)
    )
    kernel, sites = TableKernel(heights, costs.joint, dim), xp.hstack(parts)
    joint = pool_means(Joint(), parts.point, pool.weights, sums.joint, plan)
    products = products if sums.products is None else sums.products
    means = kernel.means(parts, joint, products * gains * gains.T, sums.shares)
    return Problem(*tabulated(kernel, sites), means) if plan.tabulated else Problem(kernel, sites, means)


def _whitening(rows: Array, scaling: Scaling, masses: Array, share: Array, scale: Array) -> tuple[Array, Array, Any]:
    """What stretches the thin directions of standard rows, the axes to watch, and the stretched rows' covariance.

    The stretch is symmetric, so the columns stay put.
    """
    xp, dim = namespace(rows), rows.shape[1]
    if dim > MOST_ROTATED:
        return scale, xp.zeros((dim, 1)), None
    axes = principal_axes(scaling.correlations(rows, masses))
    gains = 1 - share + share / (axes.variances + THINNEST)
    covariance = axes.stretch(gains * axes.variances) * scale * scale.T
    return axes.stretch(xp.sqrt(gains)) * scale, outer_axes(axes, AXES // 2, AXES), covariance


def _watched(projections: Projections, views: Views) -> Array:
    """The columns, the principal axes and the radii, whose shares are matched. Each is a row of the result."""
    xp, (rows, standardized, points) = namespace(views), views
    sizes = xp.abs(standardized) * projections.importance
    radii = (
        LENGTHSCALE * xp.linalg.norm(points, axis=1),
        sizes @ projections.importance[0] / projections.columns,
        sizes.max(1),
    )
    return xp.vstack([rows.T, projections.axes.T @ standardized.T, xp.stack(radii)])


def _described(projections: Projections, knots: Array, views: Views, equal: bool) -> tuple[Array, Array, Array, Array]:
    """The rows' bins, their squares, the powers of their radii, and the factors of their products."""
    xp, watched = namespace(views), _watched(projections, views)
    radii, standardized, factors = watched[-RADII:].T, views.standardized, LENGTHSCALE * views.points
    if equal:  # these cannot hold a row rarer than 1/2n, and would make up for its square by inflating the other tails
        caps = knots[-1:, -RADII:]
        pull = xp.where(radii > caps, caps / radii, 1.0)
        radii, standardized, factors = xp.minimum(radii, caps), standardized * pull[:, -1:], factors * pull[:, :1]
    return bins_of(watched, knots), standardized**2, xp.hstack([radii, radii**2]), factors


def _entry_costs(knots: Array, costs: Costs, columns: Array) -> Array:
    """Further heights for the radii's bins, which grow as fast as a row's own squares and products.

    With equal weights a far row upsets the second moments until other rows have moved, so no single swap would add it.
    """
    xp = namespace(knots)
    tops = xp.vstack([knots, knots[-1:]]).T
    return ENTRY * xp.asarray([costs.products, 0.0, costs.squares / columns])[:, None] * tops**4


def _far_costs(columns: Array, bins: Array, weights: Array, count: int) -> Array:
    """Further heights for the columns' bins, so that a long tail gets several light rows for models to learn from."""
    xp = namespace(columns)
    totals, shares = (histograms(bins, amounts * weights[None], count) for amounts in (columns, 1.0))
    middles = xp.clip(totals / xp.where(shares > 0, shares, 1), -FARTHEST, FARTHEST)
    heights = FAR_COST * xp.sign(middles) * xp.maximum(xp.abs(middles) - FAR, 0) ** 4
    return heights - heights.min(axis=1, keepdims=True)


def _tail_shrinkage(variances: Array, fourth_moments: Array) -> Array:
    """What shrinks each heavy-tailed column until its squares vary no more than at `HEAVY_TAILED`."""
    xp = namespace(variances)
    kurtosis = fourth_moments / xp.where(variances > TIE_MARGIN**2, variances, 1.0) ** 2
    return xp.maximum(kurtosis / HEAVY_TAILED, 1.0) ** -0.25
