"""A Gaussian process for a peak: a random quadratic, plus a rational quadratic kernel for the rest. Needs x64 on."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

from herdjax.gp.conditioning import Conditioned
from herdjax.gp.fitting import Fit, Prior, fit_log_params
from herdjax.gp.model import compiled, padded
from herdjax.numerics.padding import padded_size

_SIZE_STEP = 128  # a smaller fit would save less time than it takes to compile
_STEPS, _TOLERANCE = 10, 0.3
_BOWL = 1 / 16  # the variance of the multiple of |x|², which is -1/2 for a whitened Gaussian
_JITTER, _RELATIVE_JITTER = 1e-6, 1e-11
# After the log lengthscales come the logs of these standard deviations, each with its centre, deviation and bound.
_AMPLITUDES = np.array(
    [
        (0.0, 3.0, 9.0),  # the rational quadratic
        (0.5, 2.0, 4.5),  # the linear terms
        (-1.5, 2.0, 5.0),  # the quadratic terms
        (-3.45, 2.0, 1.15),  # the factor on `Noise.slack`: 1% to 10%
        (-0.5, 2.0, 7.0),  # the factor on `Noise.unit`
    ]
)


class Noise(NamedTuple):
    """Three standard deviations for each value, which add in squares. The last two have factors that are learnt."""

    known: Any
    slack: Any
    unit: Any


class Quadratic(NamedTuple):
    """Fitted to values of order 1 to 100, at sites whose spread is about 1."""

    sites: np.ndarray
    values: np.ndarray
    log_params: np.ndarray
    conditioned: Conditioned
    loss: float  # minus the log posterior, up to a constant that depends on the number of values

    @classmethod
    def fit(
        cls, sites: np.ndarray, values: np.ndarray, noise: Noise, start: np.ndarray | None, *, search: bool = True
    ) -> Self:
        """From the log parameters `start`, or the prior's if those do better. Without `search`, they are kept."""
        count, dim = sites.shape
        prior = _prior(dim)
        start = prior.centre if start is None else start
        rows, padding = padded(np.column_stack([values, *noise, sites]), size=padded_size(count, _SIZE_STEP))
        starts = np.array([start, prior.centre if search else start])
        arguments = rows[:, 4:], rows[:, :1], Noise(*rows[:, 1:4].T), padding, prior, starts
        fit = jax.device_get(_fit(*arguments, _TOLERANCE if search else 1e300))
        root, level, *rest = fit.conditioned
        conditioned = Conditioned(root[:count, :count].copy(), level[:count], *rest)
        return cls(sites, values, fit.log_params, conditioned, float(fit.loss))

    @property
    def noise_factor(self) -> float:
        """What was learnt for `Noise.unit`."""
        return float(np.exp(self.log_params[-1]))

    def predict(self, sites: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation."""
        cross, squares = _kernel(self.log_params, self.sites, sites), (sites**2).sum(1)
        prior = _from_products(self.log_params, 0.0, squares, squares**2)
        variance = np.maximum(prior - self.conditioned.explained(cross), _RELATIVE_JITTER * prior / 10)
        return self.conditioned.predict(cross, self.values[:, None])[:, 0], np.sqrt(variance)

    def covariance(self, sites: np.ndarray) -> np.ndarray:
        cross, prior = _kernel(self.log_params, self.sites, sites), _kernel(self.log_params, sites, sites)
        return self.conditioned.covariance(cross, prior)


def rough_log_params(dim: int) -> np.ndarray:
    """For values of unit spread with several peaks: short lengthscales, and next to no trend."""
    return np.append(np.full(dim, np.log(0.7 * dim**0.5)), [0.3, -2.0, -4.0, *_AMPLITUDES[3:, 0]])


def _prior(dim: int) -> Prior:
    centres, deviations, bounds = _AMPLITUDES.T
    # The lengthscales are within a factor of about 1.6 of each other, and of about e of twice the sites' radius.
    covariance = linalg.block_diag(np.eye(dim) / 4 + 1, np.diag(deviations**2))
    centre = np.append(np.full(dim, np.log(2 * dim**0.5)), centres)
    return Prior(centre, np.linalg.inv(covariance), np.append(np.full(dim, 3.3), bounds))


def _kernel(log_params: Any, xs: Any, ys: Any) -> Any:
    """For NumPy or JAX arrays."""
    precisions = log_params.__array_namespace__().exp(-2 * log_params[: xs.shape[1]])
    distances = (xs**2 @ precisions)[:, None] + ys**2 @ precisions - (2 * precisions * xs) @ ys.T
    return _from_products(log_params, distances, xs @ ys.T, (xs**2).sum(1)[:, None] * (ys**2).sum(1))


def _from_products(log_params: Any, distances: Any, dots: Any, squares: Any) -> Any:
    rough, linear, quadratic = log_params.__array_namespace__().exp(2 * log_params[-5:-2])
    return 16 * rough / (4 + distances) ** 2 + dots * (linear + quadratic * dots) + _BOWL * squares


@compiled
def _fit(
    sites: Array, values: Array, noise: Noise, padding: Array, prior: Prior, starts: Array, tolerance: float
) -> Fit:
    def covariance_row(log_params: Array, index: Array) -> Array:
        row, (slack, unit) = _kernel(log_params, sites[index][None], sites)[0], jnp.exp(2 * log_params[-2:])
        own = noise.known[index] ** 2 + slack * noise.slack[index] ** 2 + unit * noise.unit[index] ** 2
        return row + (jnp.arange(len(sites)) == index) * (own + _JITTER + _RELATIVE_JITTER * row + padding)

    freedom = (padding == 0).sum() - 1
    return fit_log_params(covariance_row, values, freedom, jnp.array(False), prior, starts, _STEPS, tolerance)
