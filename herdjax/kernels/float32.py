"""Kernel values in float32, for jobs on float32 rows whose results lie far above that rounding.

A job asks `suits_float32`, which looks at types alone, and then runs its usual loops with `with_float32_tiles(kernel)`.
Only the inside of a tile changes. Its result is widened, so totals across tiles keep the program's precision.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.kernels.base import Combination, Formula, Kernel, Scaled
from herdjax.kernels.radial import Radial
from herdjax.numerics.distances32 import Distances, by_subtraction, for_columns, with_fastest_distances
from herdjax.numerics.pairs import total
from herdjax.numerics.transforms import tangent_only


def suits_float32(kernel: Kernel, *tables: Any) -> bool:
    """Whether float32 holds these rows exactly, and the kernel's formula is accurate in it."""
    is_supported = all(isinstance(term, Radial) and term.supports_float32 for _, term in _terms(kernel))
    return is_supported and all(table.dtype.itemsize <= 4 for table in tables)


def with_float32_tiles(kernel: Kernel) -> Kernel:
    """The same kernel. Its variance stays outside the tiles, since float32 may not hold it."""

    def joined(terms: list[tuple[Any, Any]]) -> Kernel:
        variances = [coefficient * term.variance for coefficient, term in terms]
        shares = [variance / total(variances) for variance in variances] if len(terms) > 1 else [1]
        return Scaled(total(variances), Float32Correlation([term for _, term in terms], shares))

    terms = _terms(kernel)
    share_distances = all(term.reach().ndim == 0 for _, term in terms)
    return joined(terms) if share_distances else total(joined([term]) for term in terms)


def _terms(kernel: Kernel) -> list[tuple[Any, Kernel]]:
    if not isinstance(kernel, Combination):
        return [(1.0, kernel)]
    return [(outer * inner, leaf) for outer, term in kernel.terms() for inner, leaf in _terms(term)]


class Float32Correlation(Kernel):
    """Σ shareᵢ profileᵢ(r²) in float32, for radial kernels whose lengthscales are multiples of each other."""

    radials: list[Radial]
    shares: list[Any]  # they sum to 1

    def _of_squares(self, squares: list[Array]) -> Array:
        radials, shares = _narrowed((self.radials, self.shares))
        values = [radial.profile(squared) for radial, squared in zip(radials, squares, strict=True)]
        return values[0] if len(values) == 1 else total(s * value for s, value in zip(shares, values, strict=True))

    def _term_by_term(self, xs: Array, ys: Array, distances: Distances) -> Array:
        return self._of_squares([distances(xs, ys, _inverse(radial.lengthscale)) for radial in self.radials])

    def _values(self, xs: Array, ys: Array, distances: Distances) -> Array:
        # Rows that need subtraction may lie too far apart to be measured in the shortest lengthscale.
        if distances is by_subtraction or len(self.radials) == 1:
            return self._term_by_term(xs, ys, distances)
        shortest = lax.stop_gradient(self.reach())
        squared = distances(xs, ys, _inverse(shortest))
        return self._of_squares([squared * _narrowed((shortest / each.lengthscale) ** 2) for each in self.radials])

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]

    def pairwise(self, xs: Array, ys: Array) -> Array:
        distances = for_columns if len(xs) == 1 < len(ys) else by_subtraction
        return self._term_by_term(_narrowed(xs), _narrowed(ys), distances).astype(float)

    def by_fastest_formula(self, compute: Callable[[Formula], Any], xs: Array, ys: Array) -> Any:
        def by_route(distances: Distances) -> Any:
            return compute(lambda kernel, xs, ys: kernel._values(_narrowed(xs), _narrowed(ys), distances))

        results = with_fastest_distances(by_route, _narrowed(xs), _narrowed(ys), _inverse(self.reach()))
        return jax.tree.map(lambda result: result.astype(float), results)

    def diagonal(self, xs: Array) -> Array:
        return jnp.ones(len(xs))

    def pair_floats(self, dim: int) -> float:
        return sum(radial.pair_floats(dim) for radial in self.radials)

    def fuses_sums(self, dim: int) -> bool:
        return True

    def reach(self) -> Array:
        return jnp.stack([radial.reach() for radial in self.radials]).min(0)

    @property
    def smoothness(self) -> float:
        return min(radial.smoothness for radial in self.radials)


def _inverse(lengthscale: Array) -> Array:
    """1 / lengthscale, as a vector. It stays finite, so that a row's distance from itself is zero."""
    length = jnp.maximum(jnp.atleast_1d(lengthscale), jnp.finfo(jnp.float32).tiny)
    # Differentiated through the log, since float32 may not hold the 1 / lengthscale² in a quotient's derivative.
    return _narrowed(lax.stop_gradient(1 / length) * jnp.exp(-tangent_only(jnp.log(length))))


def _narrowed(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if eqx.is_inexact_array(leaf) else leaf, tree)
