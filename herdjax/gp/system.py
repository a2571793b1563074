"""The Gram matrix and kernel means at some sites, and the weights and variance that follow from them."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.gp.conditioning import TINY
from herdjax.gp.weights import Weighting, optimal_weights
from herdjax.numerics.cholesky import EPSILON


class GramSystem(NamedTuple):
    """K and μ, in MMD² = z − 2wᵀμ + wᵀKw. Lives inside compiled code."""

    gram: Array
    means: Array

    @classmethod
    def at(cls, target: Target, sites: Array) -> Self:
        return cls(target.kernel.pairwise(sites, sites), target.means(sites))

    def weights(self, noise: Array | float, weighting: Weighting) -> Array:
        return optimal_weights(self.gram, self.means, noise, weighting)

    def excess(self, weights: Array, noise: Array | float = 0.0) -> Array:
        """MMD² + Σ noiseᵢ wᵢ² − z."""
        return weights @ ((self.gram * weights[None]).sum(1) + noise * weights - 2 * self.means)

    def variance(self, squared_norm: Array, weights: Array, noise: Array | float = 0.0) -> Array:
        """MMD² + Σ noiseᵢ wᵢ², given z: the posterior variance of the integral if the weights are optimal."""
        scale = rounding_scale(weights, jnp.diagonal(self.gram))
        return floored(squared_norm, self.excess(weights), scale) + (noise * weights**2).sum()


def rounding_scale(weights: Array, diagonal: Array) -> Array:
    """A bound on the size of the terms that cancel in wᵀKw."""
    return lax.stop_gradient(jnp.abs(weights) @ jnp.sqrt(diagonal)) ** 2


def floored(squared_norm: Array, excess: Array, scale: Array) -> Array:
    """MMD² = z + excess, but no less than its own rounding error."""
    return jnp.maximum(squared_norm + excess, lax.stop_gradient(2 * EPSILON * (squared_norm + scale)) + TINY)
