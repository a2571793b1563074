"""The pool as the greedy loop sees it: a kernel, and the candidates' sites and kernel means.

The kernel mean at x is μ(x) = Σᵢ mᵢ k(x, rowᵢ), over all the rows and their masses m. `pool_means` approximates it as
μ̂(x) + k(x, Z) k(Z, Z)⁻¹ (μ(Z) − μ̂(Z)), where μ̂ is the same sum over the pool alone and Z are a few landmarks. The
correction is Nyström's interpolation.

Source: Williams and Seeger, "Using the Nyström method to speed up kernel machines" (2001).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from herdjax.compression.plan import Plan
from herdjax.compression.sampling import Sample
from herdjax.kernels import Kernel
from herdjax.kernels.float32 import suits_float32, with_float32_tiles
from herdjax.numerics.arrays import linear_algebra, namespace, sum_over_rows, take_rows
from herdjax.numerics.memory import tile_floats
from herdjax.numerics.tiles import map_tiles, tile_count, tile_side, weighted_self_sums, weighted_sums

_RIDGE = 1e-10  # of the landmarks' diagonal: under a smooth kernel their matrix is singular to rounding
_LEAST_RIDGE = 1e-150  # for a landmark where the kernel vanishes, as the Brownian one does at the origin
_LEAST_BLOCK = 8  # rows of a Gram matrix at a time; kernels take fewer by their slower route for single points
_HOST_BLOCK = 32  # columns at a time in NumPy, whose temporaries then stay in the cache


class Problem(NamedTuple):
    kernel: Kernel
    sites: Array
    means: Array


class Tabulated(Kernel):
    """A kernel on positions in the pool, read from its Gram matrix. Sweeps need each column many times."""

    matrix: Array

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.matrix[x[0], y[0]]

    def pairwise(self, xs: Array, ys: Array) -> Array:
        # One flat index: XLA gathers rows and then columns ten times more slowly.
        return (
            self.matrix.ravel()
            .at[xs * len(self.matrix) + ys.T]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
        )

    def row_sums(self, xs: Array, ys: Array, weights: Array) -> Array:
        return _at(weights @ _at(self.matrix, ys), xs) if len(xs) > len(ys) else self.pairwise(xs, ys) @ weights


def _at(values: Array, positions: Array) -> Array:
    return values.at[positions[:, 0]].get(mode="promise_in_bounds")


def tabulated(kernel: Kernel, sites: Array) -> tuple[Tabulated, Array]:
    """The same kernel on the same sites, as a matrix and positions in it."""
    xp, size = namespace(sites), len(sites)

    def block(xs: Array, ys: Array) -> Array:
        return kernel.reduce_tile(xs, ys, lambda values: values)

    if xp is jnp:
        entries = int(min(tile_side() ** 2 / 2, tile_floats() / kernel.pair_floats(sites.shape[1])))
        matrix = map_tiles(lambda some: block(some, sites), sites, max(_LEAST_BLOCK, entries // size))
    else:  # shapes may vary, so only half need be computed
        matrix = xp.empty((size, size))
        for start in range(0, size, _HOST_BLOCK):
            some = slice(start, start + _HOST_BLOCK)
            matrix[start:, some] = values = block(sites[start:], sites[some])
            matrix[some, start:] = values.T
    return Tabulated(matrix), xp.arange(size, dtype=xp.int32)[:, None]


def pool_problem(kernel: Kernel, rows: Array, masses: Array, pool: Sample, plan: Plan, equal: bool) -> Problem:
    """With equal weights, whose error is far above float32's rounding, float32 rows are summed in float32."""
    in_float32 = equal and suits_float32(kernel, rows)
    sites = take_rows(rows, pool.indices).astype(float)
    exact = None
    if plan.landmarks:
        marks = landmarks_of(sites, plan)
        shared = (with_float32_tiles(kernel), marks.astype(rows.dtype)) if in_float32 else (kernel, marks)
        exact = sum_over_rows(_sums_at_landmarks, shared, (rows,), masses, rows.shape[1])
    if not plan.tabulated:
        return Problem(kernel, sites, pool_means(kernel, sites, pool.weights, exact, plan))
    table, positions = tabulated(kernel, sites)
    return Problem(table, positions, pool_means(kernel, sites, pool.weights, exact, plan, table.matrix))


def _sums_at_landmarks(shared: tuple[Kernel, Array], rows: Array, masses: Array) -> Array:
    return kernel_sums(*shared, rows.astype(shared[1].dtype), masses)


def landmarks_of(values: Array, plan: Plan) -> Array:
    """Of values for each row of the pool."""
    return values[:: tile_count(len(values), plan.landmarks)]


def pool_means(
    kernel: Kernel,
    sites: Array,
    weights: Array,
    exact: Array | None,
    plan: Plan,
    matrix: Array | None = None,
) -> Array:
    """Kernel means at the pool's sites, from the `exact` ones at its landmarks. `matrix` is the sites' Gram matrix.

    The pool is itself a sample of the rows, so it estimates the means. The error of that is known at the landmarks, and
    interpolated to the rest: a control variate. What is left is the sampling error of only the part of the kernel that
    the landmarks do not span.
    """
    xp = namespace(sites)
    estimates = kernel_sums(kernel, sites, sites, weights) if matrix is None else matrix @ weights
    if exact is None:
        return estimates
    marks, of_marks = landmarks_of(sites, plan), None if matrix is None else landmarks_of(matrix, plan)
    among = kernel.reduce_tile(marks, marks, lambda v: v) if of_marks is None else landmarks_of(of_marks.T, plan)
    errors = exact - landmarks_of(estimates, plan)
    mends = linear_algebra(sites).solve(among + xp.diag(_RIDGE * xp.diag(among) + _LEAST_RIDGE), errors)
    return estimates + (kernel_sums(kernel, sites, marks, mends) if of_marks is None else mends @ of_marks)


def kernel_sums(kernel: Kernel, xs: Array, ys: Array, weights: Array) -> Array:
    """Σⱼ weightsⱼ k(xᵢ, yⱼ), in NumPy or JAX."""
    if namespace(xs) is jnp:
        return weighted_self_sums(kernel, xs, weights) if xs is ys else weighted_sums(kernel, xs, ys, weights)
    return sum_over_rows(kernel.row_sums, xs, (ys,), weights, len(xs))
