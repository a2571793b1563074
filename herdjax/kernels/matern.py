"""The Matérn correlation as a function of u = z² = 2ν r², with the right derivatives at zero."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.numerics.gamma import gamma_rule

_LARGEST_CLOSED_FORM = 20
_FARTHEST_IN_FLOAT32 = 110  # e⁻ᶻ is zero by then, and the polynomial that it multiplies must not overflow
_LARGEST_AT_ONCE = 2**20  # exponentials; more are summed one node at a time


def is_half_integer(nu: float) -> bool:
    return nu % 1 == 0.5


def has_closed_form(nu: float) -> bool:
    return is_half_integer(nu) and nu < _LARGEST_CLOSED_FORM


def polynomial(nu: float) -> list[float]:
    """For half-integer ν the correlation is e⁻ᶻ Σ cₖ zᵏ. Returns c₀, c₁, ..."""
    p = int(nu)
    return [2**k * math.comb(p, k) / math.perm(2 * p, k) for k in range(p + 1)]


def horner(coefficients: list[float], x: Array) -> Array:
    """Σ coefficientsₖ xᵏ."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], jnp.full_like(x, coefficients[-1]))


def correlation(nu: float, u: Array) -> Array:
    """2¹⁻ᵛ zᵛ Kᵥ(z) / Γ(ν)."""
    if nu > 1:
        return _differentiable(nu, u)
    # Here the slope at zero is infinite. Calling it zero gives coincident points a finite gradient.
    apart = u > 0
    return jnp.where(apart, _value(nu, jnp.where(apart, u, 1)), 1)


def _value(nu: float, u: Array) -> Array:
    if has_closed_form(nu):
        z = jnp.sqrt(jnp.abs(u))
        z = jnp.minimum(z, _FARTHEST_IN_FLOAT32) if z.dtype == jnp.float32 else z
        return horner(polynomial(nu), z) * jnp.exp(-z)
    nodes, weights = (part.astype(u.dtype) for part in gamma_rule(nu))
    if u.size * len(nodes) <= _LARGEST_AT_ONCE:
        return jnp.exp(jnp.outer(jnp.abs(u), -0.25 / nu / nodes)).reshape(*u.shape, -1) @ weights
    term = jax.checkpoint(lambda u, node, weight: weight * jnp.exp(jnp.abs(u) * (-0.25 / nu / node)), prevent_cse=False)
    return lax.scan(lambda total, at: (total + term(u, *at), None), jnp.zeros_like(u), (nodes, weights), unroll=4)[0]


_differentiable = jax.custom_jvp(_value, nondiff_argnums=(0,))


@_differentiable.defjvp
def _(nu: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The slope is the next rougher correlation. Differentiating the square root would lose it at zero.
    return _differentiable(nu, *primals), correlation(nu - 1, *primals) / (4 * (1 - nu)) * tangents[0]
