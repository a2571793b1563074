"""Embeddings of the product Matérn kernel."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from herdjax.embeddings.boxes import over_interval
from herdjax.embeddings.dispatch import coordinate_factors, register_embedding
from herdjax.kernels import Matern, ProductMatern, matern
from herdjax.kernels.product import magnitude
from herdjax.measures import Dirac, Gaussian, Measure, Uniform


@register_embedding(ProductMatern, Uniform, Dirac)
def box_point(kernel: ProductMatern, p: Uniform, q: Dirac) -> Array:
    # ∫₀ᶻ P(s) e⁻ˢ ds = Q(0) − Q(z) e⁻ᶻ, where Q is the sum of P and all its derivatives.
    terms = matern.polynomial(kernel.nu)
    constant, *rest = [sum(c * math.perm(k, k - j) for k, c in enumerate(terms) if k >= j) for j in range(len(terms))]
    rate = math.sqrt(2 * kernel.nu) / kernel.lengthscale

    def integral(t: Array) -> Array:
        z = rate * magnitude(t)
        area = -constant * jnp.expm1(-z) - matern.horner([0.0, *rest], z) * jnp.exp(-z)
        return jnp.where(t >= 0, area, -area) / rate

    return kernel.variance * over_interval(integral, p, q.point).prod()


@register_embedding(ProductMatern, Gaussian, Dirac)
@register_embedding(ProductMatern, Gaussian, Gaussian)
@register_embedding(ProductMatern, Gaussian, Uniform)
@register_embedding(ProductMatern, Uniform, Uniform)
def by_coordinate(kernel: ProductMatern, p: Measure, q: Measure) -> Any:
    """In one dimension the kernel is a plain Matérn, and so a scale mixture of RBFs."""
    factors = coordinate_factors(partial(Matern, kernel.nu), kernel.lengthscale, p, q)
    return factors if factors is NotImplemented else kernel.variance * factors.prod()
