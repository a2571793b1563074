"""Averages over boxes, and the embeddings of the Brownian and periodic Sobolev kernels."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from herdjax.embeddings.dispatch import register_embedding
from herdjax.kernels import Brownian, PeriodicSobolev
from herdjax.kernels.product import magnitude
from herdjax.measures import Dirac, Uniform

# Of the gap between two boxes. Rounding in a second difference costs ε (gap / width)², and widening a box to this share
# costs about its square over 24. Here both are near 3e-9.
_NARROWEST = 3e-4


def over_interval(integral: Callable[[Array], Array], box: Uniform, x: Array) -> Array:
    """Per coordinate, the mean of g(Y − x) over the box, given an antiderivative of g."""
    return (integral(box.high - x) - integral(box.low - x)) / (box.high - box.low)


def over_intervals(second_integral: Callable[[Array], Array], p: Uniform, q: Uniform) -> Array:
    """Per coordinate, the mean of g(X − Y) over two boxes, given a second antiderivative of g."""
    least = _NARROWEST * jnp.maximum(p.low - q.high, q.low - p.high)
    (a, b), (c, d) = _widened(p, least), _widened(q, least)
    from_low, from_high = (second_integral(b - end) - second_integral(a - end) for end in (c, d))
    return (from_low - from_high) / (b - a) / (d - c)


def _widened(box: Uniform, least: Array) -> tuple[Array, Array]:
    margin = jnp.maximum(least - (box.high - box.low), 0) / 2
    return box.low - margin, box.high + margin


def _mean_distance(box: Uniform, x: Array) -> Array:
    return over_interval(lambda t: t * magnitude(t) / 2, box, x)


# In each coordinate the Brownian kernel is (|x| + |y| − |x − y|) / 2.
@register_embedding(Brownian, Uniform, Dirac)
def brownian_point(kernel: Brownian, p: Uniform, q: Dirac) -> Array:
    factors = _mean_distance(p, 0 * p.low) + magnitude(q.point) - _mean_distance(p, q.point)
    return kernel.variance * (factors / 2).prod()


@register_embedding(Brownian, Uniform, Uniform)
def brownian_box(kernel: Brownian, p: Uniform, q: Uniform) -> Array:
    apart = over_intervals(lambda t: magnitude(t) ** 3 / 6, p, q)
    return kernel.variance * ((_mean_distance(p, 0 * p.low) + _mean_distance(q, 0 * q.low) - apart) / 2).prod()


@register_embedding(PeriodicSobolev, Uniform, Dirac)
def sobolev_point(kernel: PeriodicSobolev, p: Uniform, q: Dirac) -> Array:
    return (1 + over_interval(lambda t: kernel.series(t, integrals=1), p, q.point)).prod()


@register_embedding(PeriodicSobolev, Uniform, Uniform)
def sobolev_box(kernel: PeriodicSobolev, p: Uniform, q: Uniform) -> Array:
    return (1 + over_intervals(lambda t: kernel.series(t, integrals=2), p, q)).prod()
