"""Squared distances in float32, in lengthscales, to a few units of rounding wherever the points lie.

The fast formula, |x|² + |y|² − 2x·y, loses about 1e-7·R² for points R lengthscales from their centre. So each tile
takes the fastest of three routes that its spread allows: that product, a product in two parts, or subtraction. Every
route takes differences before it scales them, and scales them before it squares, so the data's units cannot overflow.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.numerics.pairs import UNROLL_LIMIT, centre_of, expanded, suits_product
from herdjax.numerics.transforms import all_in_batch, tangent_only, with_derivatives_of

Distances = Callable[[Array, Array, Array], Array]  # of xs and ys, given 1 / lengthscale: one, or one per coordinate

_ONE_PRODUCT = 4.0  # lengthscales from the centre, within which a product is off by about 1e-6
# Within 128 lengthscales of the centre, squared distances on this grid are integers below 2²⁴ times its square, which
# float32 holds exactly. The rest of the 128 is room for the move on to the grid.
_TWO_PRODUCTS, _GRID = 100.0, 2.0**-4


def with_fastest_distances(compute: Callable[[Distances], Any], xs: Array, ys: Array, inverse: Array) -> Any:
    """`compute(route)` for the fastest route that is accurate on these rows."""
    if not suits_product(xs, ys):
        return compute(by_subtraction)
    passed = [~_lie_within(limit, ys, inverse) for limit in (_ONE_PRODUCT, _TWO_PRODUCTS)]
    # Without checkpoints, a gradient would have each branch fill in zeros for all that the others save.
    routes = [jax.checkpoint(functools.partial(compute, way)) for way in (by_product, by_split_product, by_subtraction)]
    return lax.switch(jnp.stack(passed).sum(dtype=jnp.int32), routes)


def for_columns(xs: Array, ys: Array, inverse: Array) -> Array:
    """The fastest accurate route for one point after another against `ys`, once the work on `ys` is hoisted."""
    if ys.shape[1] <= UNROLL_LIMIT:
        return by_subtraction(xs, ys, inverse)
    x, y = _centred(xs, ys, inverse), _centred(ys, ys, inverse)
    left, right = expanded(x, y, x, y, same=True)
    return lax.cond(
        _lie_within(_ONE_PRODUCT, ys, inverse),
        lambda: jnp.matmul(right, left[0], precision="highest")[None],
        lambda: by_subtraction(xs, ys, inverse),
    )


def by_product(xs: Array, ys: Array, inverse: Array) -> Array:
    xs, ys = _centred(xs, ys, inverse), _centred(ys, ys, inverse)
    return _product(xs, ys, xs, ys)


def by_split_product(xs: Array, ys: Array, inverse: Array) -> Array:
    """With g for x rounded to a grid, |x − x′|² = |g − g′|² + ((x + g) − (x′ + g′))·((x − g) − (x′ − g′)).

    The first term, where the large numbers cancel, is exact, and the second is small.
    """
    x, y = lax.stop_gradient((_centred(xs, ys, inverse), _centred(ys, ys, inverse)))
    g, h = (jnp.round(side / _GRID) * _GRID for side in (x, y))
    squared = _product(g, h, g, h) + _product(x + g, y + h, x - g, y - h)
    # One product's gradient loses only 1e-7·R in the points, but 1e-7·R² in the lengthscales. So the derivative in a
    # single one is taken from the accurate distances, and that in several by subtraction.
    held = lax.stop_gradient(inverse)
    if len(inverse) == 1:
        return (inverse / held)[0] ** 2 * with_derivatives_of(squared, by_product(xs, ys, held))
    in_lengthscales = tangent_only(by_subtraction(*lax.stop_gradient((xs, ys)), inverse))
    return with_derivatives_of(squared, by_product(xs, ys, held) + in_lengthscales)


def by_subtraction(xs: Array, ys: Array, inverse: Array) -> Array:
    if len(xs) == 1 and xs.shape[1] > UNROLL_LIMIT:
        return (((ys - xs) * inverse[None]) ** 2).sum(1)[None]

    def add(squared: Array, coordinate: tuple[Array, Array, Array]) -> tuple[Array, None]:
        x, y, scale = coordinate
        return squared + ((x[:, None] - y[None]) * scale) ** 2, None

    # Unrolled, a large tile's gradient would hold a matrix for each coordinate.
    zeros, unroll = jnp.zeros((len(xs), len(ys)), xs.dtype), 1 if suits_product(xs, ys) else UNROLL_LIMIT
    coordinates = xs.T, ys.T, jnp.broadcast_to(inverse, xs.shape[1:])
    return lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, coordinates, unroll=unroll)[0]


def _lie_within(radius: float, rows: Array, inverse: Array) -> Array:
    return all_in_batch(lax.stop_gradient((_centred(rows, rows, inverse) ** 2).sum(1).max()) < radius**2)


def _centred(rows: Array, about: Array, inverse: Array) -> Array:
    return (rows - centre_of(about)) * inverse[None]


def _product(a: Array, b: Array, c: Array, d: Array) -> Array:
    left, right = expanded(a, b, c, d, same=a is c)
    return jnp.matmul(left, right.T, precision="highest")
