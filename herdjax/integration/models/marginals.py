"""The embeddings of the `Interacting` kernel, which are products over independent coordinates."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from herdjax.embeddings import embedding, register_embedding
from herdjax.embeddings.dispatch import coordinate_factors
from herdjax.integration.models.interactions import Interacting, product_kernel
from herdjax.measures import Dirac, Empirical, Gaussian, Independent, Measure, Uniform


class Marginals(Measure):
    """Independent coordinates: some uniform on [0, 1], then some standard normal, then some discrete."""

    uniform: int = eqx.field(static=True)
    normal: int = eqx.field(static=True)
    levels: Any  # (discrete coordinates, levels), padded with levels of no mass
    masses: Any

    @property
    def dim(self) -> int:
        return self.uniform + self.normal + len(self.levels)

    def from_uniform(self, u: Array) -> Array:
        raise NotImplementedError("Only the embeddings of Marginals are used.")

    def expectations(self, kernel: Interacting, point: Array | None) -> Array:
        """E kᵢ(Xᵢ, pointᵢ) for each coordinate, or without a point E kᵢ(Xᵢ, Xᵢ′)."""
        groups = [
            (self.uniform, lambda: Uniform(0.0, 1.0), ()),
            (self.normal, lambda: Gaussian(0.0, 1.0), ()),
            (len(self.levels), Empirical, (self.levels, self.masses)),
        ]

        def along(make: Any, lengthscale: Array, x: Array | None, *parameters: Array) -> Array:
            measure, factor = make(*parameters), product_kernel(kernel.smoothness, lengthscale)
            return embedding(factor, measure, measure if x is None else Dirac(x[None]))

        results, start = [], 0
        for count, make, parameters in groups:
            part = slice(start, start := start + count)
            if count:
                own = kernel.reach()[part], None if point is None else point[part]
                results.append(jax.vmap(partial(along, make))(*own, *parameters))
        return jnp.concatenate(results)


@register_embedding(Interacting, Marginals, Dirac)
def at_point(kernel: Interacting, p: Marginals, q: Dirac) -> Array:
    return kernel.joined(p.expectations(kernel, q.point))


@register_embedding(Interacting, Marginals, Marginals)
def with_itself(kernel: Interacting, p: Marginals, q: Marginals) -> Array:
    return kernel.joined(p.expectations(kernel, None))


@register_embedding(Interacting, Independent, Dirac)
@register_embedding(Interacting, Independent, Independent)
def by_factor(kernel: Interacting, p: Independent, q: Any) -> Any:
    """The kernel is a product over coordinates, so its embedding is one over the factors."""
    product, start = jnp.ones(()), 0
    for index, factor in enumerate(p.factors):
        own = slice(start, start := start + factor.dim)
        part = Interacting(product_kernel(kernel.smoothness, kernel.reach()[own]), kernel.strength)
        product *= embedding(part, factor, Dirac(q.point[own]) if isinstance(q, Dirac) else q.factors[index])
    return product


@register_embedding(Interacting, Gaussian, Dirac)
@register_embedding(Interacting, Gaussian, Gaussian)
@register_embedding(Interacting, Uniform, Dirac)
@register_embedding(Interacting, Uniform, Uniform)
def by_coordinate(kernel: Interacting, p: Measure, q: Measure) -> Any:
    factors = coordinate_factors(partial(product_kernel, kernel.smoothness), kernel.reach(), p, q)
    return factors if factors is NotImplemented else kernel.joined(factors)
