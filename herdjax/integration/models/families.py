"""Families of kernels: each turns a vector of log parameters into a kernel, and has a prior on that vector."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg, special

from herdjax.embeddings.stein import Stein
from herdjax.gp.fitting import SHARED_DEVIATION, lengthscale_prior
from herdjax.integration.models.interactions import Interacting, Polynomial, product_kernel
from herdjax.kernels import RBF, Kernel, Matern

SMOOTHNESS = (math.inf, 1.5)  # the values of ν to try: for smooth functions, and for kinks and jumps
DEGREES = 8  # of each coordinate's polynomials: their prior variance has fallen below rounding by then


class Family(eqx.Module):
    """The first `len(spread)` log parameters are one for each coordinate, and a larger one means a smoother kernel."""

    spread: Any  # the standard deviation of each coordinate
    nu: float = eqx.field(static=True, default=math.inf)

    @abc.abstractmethod
    def base(self, log_params: Array) -> Kernel:
        """The kernel to pair with a measure."""

    def kernel(self, log_params: Array) -> Kernel:
        """The covariance of two sites."""
        return self.base(log_params)

    def prior(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of the log parameters."""
        return lengthscale_prior(self.spread)


class ProductFamily(Family):
    def base(self, log_params: Array) -> Kernel:
        return product_kernel(self.nu, jnp.exp(log_params))


class RadialFamily(Family):
    def base(self, log_params: Array) -> Kernel:
        return RBF(jnp.exp(log_params)) if self.nu == math.inf else Matern(self.nu, jnp.exp(log_params))


class SteinFamily(RadialFamily):
    def kernel(self, log_params: Array) -> Kernel:
        return Stein(self.base(log_params))


class InteractingFamily(Family):
    """Its last parameter is the log odds of the strength."""

    def base(self, log_params: Array) -> Kernel:
        return Interacting(product_kernel(self.nu, jnp.exp(log_params[:-1])), jax.nn.sigmoid(log_params[-1]))

    def prior(self) -> tuple[np.ndarray, np.ndarray]:
        centre, covariance = super().prior()
        return np.append(centre, 1.0), linalg.block_diag(covariance, 2.0**2)  # strengths from 0.05 to 0.99


class PolynomialFamily(Family):
    """Degree p of coordinate i has log variance g − 2aᵢ + (p − 1)(r − 2c·aᵢ − 2bᵢ) − q·log p!.

    That is an RBF's expansion, with a log lengthscale aᵢ, at r = b = g = 0 and c = q = 1. So bᵢ frees the coordinate's
    curvature from its importance, and g sets how much coordinates interact. A term in one coordinate alone gains
    (p − 1)·s more, since a function may bend sharply in each input and still join them simply.
    """

    def base(self, log_params: Array) -> Kernel:
        dim, degrees = len(self.spread), np.arange(1, DEGREES + 1)
        (a, b), (r, g, q, c, higher, s) = log_params[: 2 * dim].reshape(2, dim, 1), log_params[2 * dim :]
        decay = (degrees - 1)[None] * (r - 2 * c * a - 2 * b) - q * special.gammaln(degrees + 1)[None]
        variances = jnp.exp(g - 2 * a + decay)
        return Polynomial(variances, variances * jnp.exp((degrees - 1) * s)[None], jnp.exp(higher), jnp.exp(g))

    def prior(self) -> tuple[np.ndarray, np.ndarray]:
        # Chosen for the least error on the tuning simulators, among widths that differ by factors of about 1.5.
        dim = len(self.spread)
        centre = np.concatenate([np.full(dim, np.log(1.5 * dim**0.5)), np.zeros(dim), [0, 0, 0.5, 0.7, 0, 0]])
        importance = SHARED_DEVIATION**2 + 1.2**2 * np.eye(dim)
        return centre, linalg.block_diag(importance, np.eye(dim), np.diag([1.5, 1.5, 0.5, 0.3, 2.0, 1.0]) ** 2)
