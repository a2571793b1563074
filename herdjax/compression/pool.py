"""The pool as the greedy loop sees it: a kernel, and the candidates' sites and kernel means."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from herdjax.compression.plan import Plan
from herdjax.compression.sampling import Sample
from herdjax.kernels import Kernel
from herdjax.numerics.cholesky import Cholesky, nugget
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.tiles import map_tiles, weighted_self_sums, weighted_sums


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
        return self.matrix.at[xs[:, 0]].get(mode="promise_in_bounds").at[:, ys[:, 0]].get(mode="promise_in_bounds")


def pool_problem(kernel: Kernel, rows: Array, masses: Array, pool: Sample, plan: Plan) -> Problem:
    """Kernel means at the pool's rows, for much less than a sum over all rows at each.

    The pool is itself a sample of the rows, so it estimates the means. The error of that is measured exactly at a few
    landmarks and interpolated to the rest: a control variate. What is left is the sampling error of only the part of
    the kernel that the landmarks do not span.
    """
    sites, weights, size = take_rows(rows, pool.indices), pool.weights, len(pool.indices)
    matrix = gram(kernel, sites, sites) if plan.tabulated else None
    if size < len(rows):
        marked = slice(None, None, -(-size // plan.landmarks))
        near = gram(kernel, sites[marked], sites) if matrix is None else matrix[marked]
        errors = weighted_sums(kernel, sites[marked], rows, masses) - near @ weights
        among = near[:, marked]
        factor = Cholesky.of(among + jnp.diag(1e3 * nugget(jnp.diag(among), len(among))), errors[None])
        weights = weights.at[marked].add(factor.backward(factor.whitened)[0])
    if matrix is None:
        return Problem(kernel, sites, weighted_self_sums(kernel, sites, weights))
    return Problem(Tabulated(matrix), jnp.arange(size, dtype=jnp.int32)[:, None], matrix @ weights)


def gram(kernel: Kernel, xs: Array, ys: Array) -> Array:
    return map_tiles(lambda some: kernel.reduce_tile(some, ys, lambda values: values), xs, max(8, 2**19 // len(ys)))
