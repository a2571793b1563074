"""The default kernel's formula, on sites that `default_kernel.py` makes from the rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.sparse import csr_array

from herdjax.compression.shares import histograms, mean_minima
from herdjax.kernels import Kernel
from herdjax.numerics.arrays import namespace, product
from herdjax.numerics.pairs import UNROLL_LIMIT, total
from herdjax.numerics.tiles import split_rows, tile_count

# A matrix product leaves less than so many roundings of |x|² + |y|² in a squared distance. Taking that off puts a
# point at distance zero from itself, where the root would have magnified the error.
_ROUNDING = 32
_FUSED_COLUMNS = 32  # in one pass over a block; more would take longer to compile and run no faster
_LEAST_BLOCK = 8  # with fewer sites on one side, a plain sum is as fast and far quicker to compile
_PAIR_FLOATS = 6  # whatever the width: three matrix products, the minima, the joint term and their sum


class Joint(Kernel):
    """exp(−|x − x′|), for points centred on the origin. Its sums take a matrix product, in NumPy or JAX."""

    def pair_floats(self, dim: int) -> float:
        return _PAIR_FLOATS

    def evaluate(self, x: Array, y: Array) -> Array:
        return jnp.exp(-jnp.linalg.norm(x - y))

    def pairwise(self, xs: Array, ys: Array) -> Array:
        if xs.shape[1] > UNROLL_LIMIT and min(len(xs), len(ys)) >= _LEAST_BLOCK:
            return self.reduce_tile(xs, ys, lambda values: values)
        return jnp.exp(-jnp.sqrt(_summed(_squared_difference, xs, ys)))

    def reduce_tile(self, xs: Array, ys: Array, reduce: Callable[[Array], Any]) -> Any:
        xp = namespace(xs, ys)
        kept = 1 - _ROUNDING * float(np.finfo(xs.dtype).eps)
        own, other = (kept * (points * points).sum(axis=1, keepdims=True) for points in (xs, ys))
        left, right = xp.hstack([xs, own, xp.ones_like(own)]), xp.hstack([-2 * ys, xp.ones_like(other), other])
        if xp is jnp:
            halves = jnp.matmul(left, (right / 2).T, precision="highest")
            return reduce(jnp.exp(-jnp.sqrt(halves + abs(halves))))  # XLA fuses this, but not a maximum with zero
        block = left @ right.T  # reused, since fresh memory for each step would double the time
        np.sqrt(np.maximum(block, 0, out=block), out=block)
        return reduce(np.exp(np.negative(block, out=block), out=block))

    def row_sums(self, xs: Array, ys: Array, weights: Array) -> Array:
        if len(xs) > len(ys):  # the longer side runs along the rows of the block
            return self.reduce_tile(ys, xs, lambda values: product(weights, values, xs.dtype))
        return self.reduce_tile(xs, ys, lambda values: product(values, weights, xs.dtype))


class TableSite(NamedTuple):
    """A site is these, side by side."""

    point: Array
    features: Array
    factors: Array
    ranks: Array
    bins: Array  # the places of the ranks among the kernel's flattened heights


class TableKernel(Kernel):
    """joint · exp(−|x − x′|) + f·f′ + (u·u′)² + Σ min(sⱼ, s′ⱼ): of points x, features f, factors u and ranks s."""

    heights: Array  # the rank of each bin of each watched column
    joint: float = eqx.field(static=True)
    dim: int = eqx.field(static=True)

    def parts(self, sites: Array) -> TableSite:
        watched, width = len(self.heights), sites.shape[1]
        cuts = [self.dim, width - 2 * watched - self.dim, width - 2 * watched, width - watched]
        return TableSite(*namespace(sites).split(sites, cuts, axis=1))

    def pair_floats(self, dim: int) -> float:
        return _PAIR_FLOATS

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]

    @jax.jit  # a search has many calls with the same shapes, which are then traced once
    def pairwise(self, xs: Array, ys: Array) -> Array:
        a, b = self.parts(xs), self.parts(ys)
        return self.joint * Joint().pairwise(a.point, b.point) + self._marginal(a, b)

    def column(self, x: Array, ys: Array) -> Array:
        """Not through the jitted `pairwise`, inside which the work on `ys` could not be hoisted out of a loop."""
        a, b = self.parts(x[None]), self.parts(ys)
        return (self.joint * Joint().pairwise(a.point, b.point) + self._marginal(a, b))[0]

    def reduce_tile(self, xs: Array, ys: Array, reduce: Callable[[Array], Any]) -> Any:
        a, b = self.parts(xs), self.parts(ys)
        return Joint().reduce_tile(a.point, b.point, lambda joint: reduce(self.joint * joint + self._marginal(a, b)))

    def _marginal(self, a: TableSite, b: TableSite) -> Array:
        moments = a.features @ b.features.T + (a.factors @ b.factors.T) ** 2
        if namespace(a, b) is jnp:
            return moments + _summed(_lesser, a.ranks, b.ranks)
        # NumPy fuses nothing, but a sparse product that picks each site's bins is one pass.
        bins, starts = a.bins.astype(np.int32).ravel(), np.arange(0, a.bins.size + 1, len(self.heights), dtype=np.int32)
        picks = csr_array((np.ones(len(bins)), bins, starts), (len(a.bins), self.heights.size))
        minima = np.minimum(self.heights[:, :, None], np.ascontiguousarray(b.ranks.T)[:, None])
        return moments + picks @ minima.reshape(self.heights.size, -1)

    def diagonal(self, xs: Array) -> Array:
        own = self.parts(xs)
        return self.joint + (own.features**2).sum(1) + (own.factors**2).sum(1) ** 2 + own.ranks.sum(1)

    def row_sums(self, xs: Array, ys: Array, weights: Array) -> Array:
        """Several times faster than `pairwise` for a block, since only the first term needs every pair."""
        a, b = self.parts(xs), self.parts(ys)
        shares = histograms(b.bins.T.astype(np.int32), weights[None], self.heights.shape[1])
        joint, products = Joint().row_sums(a.point, b.point, weights), (b.factors.T * weights[None]) @ b.factors
        return self.means(a, joint, products, shares) + a.features @ (weights @ b.features)

    def means(self, at: TableSite, joint: Array, products: Array, shares: Array) -> Array:
        """Over rows whose features average zero, from their means of `Joint` and of uuᵀ, and their shares of bins."""
        minima = mean_minima(self.heights, shares).ravel()[at.bins.astype(np.int32)]
        terms = (at.factors @ products) * at.factors, minima
        # As products, since XLA sums along a short axis several times more slowly.
        return self.joint * joint + total(term @ np.ones(term.shape[1]) for term in terms)


def _squared_difference(first: Array, second: Array) -> Array:
    return (first - second) ** 2


def _lesser(first: Array, second: Array) -> Array:
    return jnp.where(first < second, first, second)  # `minimum` spends time on NaN


def _summed(term: Callable[[Array, Array], Array], xs: Array, ys: Array) -> Array:
    """Σₖ term(xsᵢₖ, ysⱼₖ) for all pairs i, j, for a term that is zero at (0, 0)."""
    if min(len(xs), len(ys)) < _LEAST_BLOCK:
        return term(xs[:, None], ys[None]).sum(2)

    def fused(left: Array, right: Array) -> Array:
        return total(term(x[:, None], y[None]) for x, y in zip(jnp.unstack(left), jnp.unstack(right), strict=True))

    # Without the barrier XLA folds the transpose into the pass, which then reads with a stride.
    columns, passes = (xs.T, lax.optimization_barrier(ys.T)), tile_count(xs.shape[1], _FUSED_COLUMNS)
    if passes == 1:
        return fused(*columns)
    groups = tuple(split_rows(side, passes, weightless=True) for side in columns)
    return lax.scan(lambda sums, group: (sums + fused(*group), None), jnp.zeros((len(xs), len(ys))), groups)[0]
