"""Embeddings of the RBF kernel. Those of every scale mixture of RBFs follow from them."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erf

from herdjax.embeddings.boxes import over_interval, over_intervals
from herdjax.embeddings.dispatch import register_embedding
from herdjax.kernels import RBF
from herdjax.measures import Dirac, Gaussian, Uniform
from herdjax.numerics import linalg


def _smoothed(kernel: RBF, offset: Array, cov: Array) -> Array:
    """E k(offset + Z, 0) for Z ~ N(0, cov)."""
    lengthscale = jnp.broadcast_to(kernel.lengthscale, offset.shape)
    if cov.ndim == 1:
        widened = lengthscale**2 + cov
        log_height = -0.5 * jnp.log1p(cov / lengthscale**2).sum()
        return kernel.variance * jnp.exp(log_height - (offset**2 * (0.5 / widened)).sum())
    # The relative jitter is one rounding error; it keeps a singular covariance definite at tiny lengthscales.
    scaled = cov / jnp.outer(lengthscale, lengthscale)
    root = linalg.cholesky(scaled + jnp.diag(1 + 4e-16 * len(cov) * jnp.diagonal(scaled)))
    whitener = linalg.triangular_solve(root, jnp.diag(1 / lengthscale))
    log_height = -jnp.log(jnp.diagonal(root)).sum()
    return kernel.variance * jnp.exp(log_height - 0.5 * ((whitener @ offset) ** 2).sum())


@register_embedding(RBF, Gaussian, Dirac)
def gaussian_point(kernel: RBF, p: Gaussian, q: Dirac) -> Array:
    return _smoothed(kernel, q.point - p.mean, p.cov)


@register_embedding(RBF, Gaussian, Gaussian)
def gaussian_gaussian(kernel: RBF, p: Gaussian, q: Gaussian) -> Array:
    first, second = (jnp.diag(cov) if cov.ndim < max(p.cov.ndim, q.cov.ndim) else cov for cov in (p.cov, q.cov))
    return _smoothed(kernel, q.mean - p.mean, first + second)


def _integral(t: Array, lengthscale: Array) -> Array:
    """∫₀ᵗ exp(−s²/2ℓ²) ds."""
    return math.sqrt(math.pi / 2) * lengthscale * erf(t / (math.sqrt(2) * lengthscale))


@register_embedding(RBF, Uniform, Dirac)
def box_point(kernel: RBF, p: Uniform, q: Dirac) -> Array:
    return kernel.variance * over_interval(lambda t: _integral(t, kernel.lengthscale), p, q.point).prod()


@register_embedding(RBF, Uniform, Uniform)
def box_box(kernel: RBF, p: Uniform, q: Uniform) -> Array:
    def second_integral(t: Array) -> Array:
        return t * _integral(t, kernel.lengthscale) + kernel.lengthscale**2 * jnp.expm1(
            -0.5 * (t / kernel.lengthscale) ** 2
        )

    return kernel.variance * over_intervals(second_integral, p, q).prod()


@register_embedding(RBF, Uniform, Gaussian)
def box_gaussian(kernel: RBF, p: Uniform, q: Gaussian) -> Any:
    """An RBF averaged over a Gaussian is a wider, lower RBF at its mean. A correlated one does not factor."""
    if q.cov.ndim == 2:
        return NotImplemented
    widened = jnp.sqrt(kernel.lengthscale**2 + q.cov)
    return box_point(RBF(widened, kernel.variance * (kernel.lengthscale / widened).prod()), p, Dirac(q.mean))
