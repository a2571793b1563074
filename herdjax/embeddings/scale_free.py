"""The parts of the default kernel, with their embeddings."""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.embeddings.dispatch import embedding, register_embedding
from herdjax.kernels import Kernel, Radial
from herdjax.kernels.base import Formula
from herdjax.measures import Dirac, Empirical, Gaussian, GaussianMixture, Independent, Measure, Mixture, Uniform
from herdjax.numerics import linalg


def _times(matrix: Array, xs: Array) -> Array:
    """matrix · x, for one point or each row. A vector stands for a diagonal matrix."""
    return xs @ matrix.T if matrix.ndim == 2 else xs * jnp.broadcast_to(matrix, xs.shape)


class Multiscale(Radial):
    """A sum of RBFs, each with half the lengthscale of the last, so that one exponential serves them all."""

    shares: Array

    def __init__(self, lengthscale: Array, variances: Array) -> None:
        super().__init__(lengthscale, variances.sum())
        self.shares = variances / variances.sum()

    def profile(self, squared: Array) -> Array:
        term, total = jnp.exp(-0.5 * squared), jnp.zeros_like(squared)
        for share in self.shares:
            term, total = term**4, total + share * term
        return total

    def scale_mixture(self) -> tuple[Array, Array]:
        return jnp.asarray(0.5 ** np.arange(len(self.shares))), self.variance * self.shares


class Whitened(Kernel):
    """base(matrix · x, matrix · y). Its `lengthscale` only tells a search how far to step along each coordinate."""

    base: Kernel
    matrix: Array
    lengthscale: Array

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.base.evaluate(_times(self.matrix, x), _times(self.matrix, y))

    def pairwise(self, xs: Array, ys: Array) -> Array:
        return self.base.pairwise(_times(self.matrix, xs), _times(self.matrix, ys))

    def column(self, x: Array, ys: Array) -> Array:
        return self.base.column(_times(self.matrix, x), _times(self.matrix, ys))

    def diagonal(self, xs: Array) -> Array:
        return self.base.diagonal(_times(self.matrix, xs))

    def by_fastest_formula(self, compute: Callable[[Formula], Any], xs: Array, ys: Array) -> Any:
        def on_images(formula: Formula) -> Any:
            return compute(lambda own, xs, ys: formula(own.base, _times(own.matrix, xs), _times(own.matrix, ys)))

        return self.base.by_fastest_formula(on_images, _times(self.matrix, xs), _times(self.matrix, ys))

    def image(self, measure: Dirac | Gaussian) -> Measure:
        if isinstance(measure, Dirac):
            return Dirac(self.matrix @ measure.point)
        half = self.matrix @ measure.cov if measure.cov.ndim == 2 else self.matrix * measure.cov[None]
        return Gaussian(self.matrix @ measure.mean, half @ self.matrix.T)


@register_embedding(Whitened, Gaussian, Dirac)
@register_embedding(Whitened, Gaussian, Gaussian)
def whitened_gaussian(kernel: Whitened, p: Gaussian, q: Dirac | Gaussian) -> Array:
    return embedding(kernel.base, kernel.image(p), kernel.image(q))


class Centred(Kernel):
    """A kernel of z = matrix · (x − centre). It writes `pairwise`."""

    centre: Array
    matrix: Array

    def standardised(self, xs: Array) -> Array:
        return _times(self.matrix, xs - self.centre[None])

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]


class Spread(Centred):
    """The inner product of z, z² and |z|², since a bounded kernel hardly sees a rule's spread."""

    costs: Array  # of a squared error in each of the three

    def features(self, xs: Array, variances: Array | float = 0.0) -> Array:
        """Of each row, or their means over a measure with that mean and these standardised variances."""
        z = self.standardised(xs)
        squares, roots = z**2 + variances - 1, jnp.sqrt(self.costs)
        return jnp.hstack([roots[0] * z, roots[1] * squares, roots[2] * squares.sum(1, keepdims=True)])

    def pairwise(self, xs: Array, ys: Array) -> Array:
        return self.features(xs) @ self.features(ys).T

    def diagonal(self, xs: Array) -> Array:
        return (self.features(xs) ** 2).sum(1)

    def feature_means(self, measure: Measure) -> Array:
        if isinstance(measure, Dirac):
            return self.features(measure.point[None])[0]
        mean, spread = measure.moments(full=self.matrix.ndim == 2)
        variances = (self.matrix @ spread * self.matrix).sum(1) if spread.ndim == 2 else spread * self.matrix**2
        return self.features(mean[None], variances[None])[0]


def spread_means(kernel: Spread, p: Measure, q: Measure) -> Array:
    return kernel.feature_means(p) @ kernel.feature_means(q)


_WITH_MOMENTS: tuple[Any, ...] = Dirac, Empirical, Gaussian, GaussianMixture, Independent, Mixture, Uniform
for _p, _q in itertools.combinations_with_replacement(_WITH_MOMENTS, 2):
    register_embedding(Spread, _p, _q)(spread_means)


class Growing(Centred):
    """exp(z·z′ + log_variance): the covariance of exp(a·z) over random directions a.

    Under bounded and polynomial kernels, a far point of tiny weight mends a moment at no cost. Here it has one.
    """

    log_variance: Array

    def pairwise(self, xs: Array, ys: Array) -> Array:
        return jnp.exp(self.standardised(xs) @ self.standardised(ys).T + self.log_variance)

    def image(self, measure: Gaussian) -> tuple[Array, Array]:
        cov = self.matrix @ measure.cov @ self.matrix.T if self.matrix.ndim == 2 else self.matrix**2 * measure.cov
        return self.standardised(measure.mean[None])[0], cov


@register_embedding(Growing, Gaussian, Dirac)
def growing_point(kernel: Growing, p: Gaussian, q: Dirac) -> Array:
    (mean, cov), z = kernel.image(p), kernel.standardised(q.point[None])[0]
    return jnp.exp(z @ (mean + (cov @ z if cov.ndim == 2 else cov * z) / 2) + kernel.log_variance)


@register_embedding(Growing, Gaussian, Gaussian)
def growing_gaussian(kernel: Growing, p: Gaussian, q: Gaussian) -> Array:
    (m, a), (n, b) = kernel.image(p), kernel.image(q)
    if a.ndim == 1:
        slope = m + a * n
        logs = n * (m + slope) + b * slope**2 / (1 - a * b) - jnp.log1p(-a * b)
        return jnp.exp(logs.sum() / 2 + kernel.log_variance)
    slope, shrink = m + a @ n, jnp.eye(len(m)) - b @ a
    logs = n @ (m + slope) + slope @ linalg.solve(shrink, b @ slope) - linalg.log_abs_det(shrink)
    return jnp.exp(logs / 2 + kernel.log_variance)
