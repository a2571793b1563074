"""Σₖ scaleₖ (aᵢₖ − bⱼₖ)(cᵢₖ − dⱼₖ) for all pairs i, j: squared distances and their relatives."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from herdjax.numerics.memory import tile_floats
from herdjax.numerics.tiles import map_tiles
from herdjax.numerics.transforms import all_in_batch

# XLA fuses a written-out sum into one fast loop, but reduces a short last axis five times slower.
UNROLL_LIMIT = 16
# A matrix product loses about 1e-16·|x|² in a squared distance, so it serves only points this close to their centre.
# In few dimensions the limit is tighter: Gram matrices there are often singular enough to magnify the loss.
MAX_SQUARED_RADIUS = 1e4
_MAX_SQUARED_RADIUS_TO_3D = 400
# A gradient is taken from offsets about a centre, and one of 10ᵏ lengthscales costs it k of its 16 digits.
_WILD_OFFSET = 1e11  # lengthscales: a longer one is cut, or a wild row's pair with itself would have a gradient
_SMALL_TILE = 2**17  # coordinates of pairs: for fewer, a product saves less than its extra branch costs
_FEWEST_FOR_PRODUCT = 8  # rows: for fewer, preparing the other side costs as much as subtracting
_SUBTRACTION_COPIES = 16  # a Stein kernel's gradient takes several differences at once, inside a tile of its own

Differences = Callable[[Array, Array, Array, Array, Array], Array]


def total(terms: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, terms)


def by_subtraction(a: Array, b: Array, c: Array, d: Array, scale: Array) -> Array:
    """Exact to rounding wherever the points lie."""
    scale = jnp.broadcast_to(scale, a.shape[1:])
    return _squared_distances(a, b, scale) if a is c and b is d else _subtracted(a, b, c, d, scale)


@jax.custom_jvp
def _squared_distances(xs: Array, ys: Array, scale: Array) -> Array:
    return _subtracted(xs, ys, xs, ys, scale)


@functools.partial(_squared_distances.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array, Array], tangents: tuple[Any, Any, Any]) -> tuple[Array, Array]:
    # Derivatives in the points lose little in a matrix product, and reverse mode then needs no pass per coordinate.
    (xs, ys, scale), (dxs, dys, dscale) = primals, tangents
    xs_about, ys_about = _offsets(xs, ys, scale)

    def moving(own: Array, tangents: Array, others: Array) -> Array:
        tangents = tangents * (2 * scale)[None]
        left = jnp.hstack([(own * tangents).sum(1, keepdims=True), -tangents])
        return jnp.matmul(left, jnp.hstack([jnp.ones_like(others[:, :1]), others]).T, precision="highest")

    terms = [] if isinstance(dxs, SymbolicZero) else [moving(xs_about, dxs, ys_about)]
    terms += [] if isinstance(dys, SymbolicZero) else [moving(ys_about, dys, xs_about).T]
    terms += [] if isinstance(dscale, SymbolicZero) else [_subtracted(xs, ys, xs, ys, dscale)]
    return _squared_distances(xs, ys, scale), total(terms)


def _offsets(xs: Array, ys: Array, scale: Array) -> tuple[Array, Array]:
    """From the point of the box around `ys` that is nearest to the origin.

    None of `ys` is further from there than from the origin. So however many are wild, as fill values are, the others'
    offsets lose no more digits than storing them did.
    """
    held, most = lax.stop_gradient((ys, _WILD_OFFSET * lax.rsqrt(scale)[None]))
    centre = jnp.clip(0, held.min(0, keepdims=True, initial=jnp.inf), held.max(0, keepdims=True, initial=-jnp.inf))
    return (xs - centre).clip(-most, most), (ys - centre).clip(-most, most)


def _subtracted(a: Array, b: Array, c: Array, d: Array, scale: Array) -> Array:
    dim = a.shape[1]
    same = a is c and b is d
    if dim <= UNROLL_LIMIT:
        first = _differences(a, b)
        second = first if same else _differences(c, d)
        return total(s * (u * v) for s, u, v in zip(jnp.unstack(scale), first, second, strict=True))

    def some_rows(rows: Array) -> Array:
        first = rows[:, None, :dim] - b[None]
        return (scale[None, None] * first * (first if same else rows[:, None, dim:] - d[None])).sum(-1)

    return map_tiles(
        some_rows, a if same else jnp.hstack([a, c]), max(1, tile_floats() // _SUBTRACTION_COPIES // b.size)
    )


def _differences(xs: Array, ys: Array) -> list[Array]:
    return [x[:, None] - y[None, :] for x, y in zip(jnp.unstack(xs, axis=1), jnp.unstack(ys, axis=1), strict=True)]


def by_matrix_product(a: Array, b: Array, c: Array, d: Array, scale: Array) -> Array:
    left, right = _factors(a, b, c, d, scale)
    return jnp.matmul(left, right.T, precision="highest")


def _factors(a: Array, b: Array, c: Array, d: Array, scale: Array) -> tuple[Array, Array]:
    same = a is c and b is d
    scale = jnp.broadcast_to(scale, a.shape[1:])[None]
    first_centre, second_centre = centre_of(b), centre_of(d)
    a, b, c, d = (a - first_centre) * scale, (b - first_centre) * scale, c - second_centre, d - second_centre
    return expanded(a, b, c, d, same=same)


def expanded(a: Array, b: Array, c: Array, d: Array, *, same: bool) -> tuple[Array, Array]:
    """Two matrices whose rows have the inner products (aᵢ − bⱼ)·(cᵢ − dⱼ). `same` says that a·d equals c·b."""
    left, right = ([-2 * a], [d]) if same else ([-a, -c], [d, b])
    own_left, own_right = (a * c).sum(1, keepdims=True), (b * d).sum(1, keepdims=True)
    left += [own_left, jnp.ones_like(own_left)]
    right += [jnp.ones_like(own_right), own_right]
    return jnp.hstack(left), jnp.hstack(right)


def centre_of(rows: Array) -> Array:
    return lax.stop_gradient(rows.mean(0, keepdims=True))


def suits_product(xs: Array, ys: Array) -> bool:
    """Whether a tile is large enough for a matrix product to be faster than subtraction."""
    return len(xs) >= _FEWEST_FOR_PRODUCT and len(xs) * ys.size >= _SMALL_TILE


def with_fastest_differences(compute: Callable[[Differences], Any], xs: Array, ys: Array, lengthscale: Array) -> Any:
    """`compute(by_matrix_product)` where that is both faster and accurate, else `compute(by_subtraction)`."""
    if not suits_product(xs, ys):
        return compute(by_subtraction)
    # Without checkpoints, a gradient would have each branch fill in zeros for all that the other saves.
    branches = (jax.checkpoint(functools.partial(compute, way)) for way in (by_matrix_product, by_subtraction))
    return lax.cond(_is_compact(ys, lengthscale), *branches)


def for_columns(ys: Array, lengthscale: Array) -> Differences:
    """The fastest accurate way to take one point after another against `ys`, once the work on `ys` is hoisted."""
    if ys.shape[1] <= UNROLL_LIMIT or ys.size < _SMALL_TILE:
        return by_subtraction
    compact = _is_compact(ys, lengthscale)

    def differences(*operands: Array) -> Array:
        left, right = _factors(*operands)
        return lax.cond(
            compact, lambda: jnp.matmul(right, left[0], precision="highest")[None], lambda: by_subtraction(*operands)
        )

    return differences


def squared_radius(rows: Array, lengthscale: Array) -> Array:
    return lax.stop_gradient((((rows - centre_of(rows)) / jnp.reshape(lengthscale, (1, -1))) ** 2).sum(1).max())


def _is_compact(rows: Array, lengthscale: Array) -> Array:
    limit = MAX_SQUARED_RADIUS if rows.shape[1] > 3 else _MAX_SQUARED_RADIUS_TO_3D
    return all_in_batch(squared_radius(rows, lengthscale) < limit)


def inner_products(xs: Array, ys: Array) -> Array:
    if len(xs) < _FEWEST_FOR_PRODUCT and xs.shape[1] <= UNROLL_LIMIT:
        return total(
            x[:, None] * y[None] for x, y in zip(jnp.unstack(xs, axis=1), jnp.unstack(ys, axis=1), strict=True)
        )
    return jnp.matmul(xs, ys.T, precision="highest")
