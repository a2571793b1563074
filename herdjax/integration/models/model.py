"""One family of kernels, fitted to values on the host: its evidence, predictions and integral. Needs x64 on.

This is Bayesian quadrature with a Gaussian process of unknown constant mean. The integral's posterior mean is wᵀy, for
the values y and the sum-to-one weights w of least MMD, and its variance is that MMD² times the kernel's amplitude. The
log parameters θ are set at their posterior mode. Laplace's approximation about that mode gives the model's evidence,
and a few draws of θ from it add their effect to the variance.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

from herdjax.embeddings import target_for
from herdjax.gp.conditioning import Conditioned
from herdjax.gp.fitting import Fit, Prior, fit_log_params
from herdjax.gp.system import GramSystem
from herdjax.integration.models.families import Family
from herdjax.integration.models.interactions import in_cached_rows
from herdjax.measures import Measure
from herdjax.numerics.cholesky import EPSILON, nugget
from herdjax.numerics.chunks import compiled, in_chunks, padded
from herdjax.numerics.float64 import in_float64

Noise = np.ndarray | Literal["fit"] | None  # each output's known variance, or to be learnt, or none

FEWEST_VALUES = 4  # with fewer, a scale learnt from them leaves the posterior with no finite variance
_STARTING_SHIFTS = (-2.0, -0.7, 0.7)  # of all log lengthscales together
_NEWTON_STEPS, _NEWTON_TOLERANCE = 24, 0.2  # in log posterior: smaller differences in evidence change no choice
_BOUND = 6.0  # prior standard deviations
_TYPICAL_NOISE, _NOISE_DEVIATION = 0.05, 4.0  # a share of the values' variance, and the wide spread of its log
_TYPICAL_AMPLITUDE = math.exp(2)  # at long lengthscales the kernel's variance is several times the values'
_ANTITHETIC_PAIRS = 4  # of draws of the log parameters, each of which costs a solve
_CHI2_MEDIAN = 0.455  # of a standard normal's square


class Candidate(NamedTuple):
    """A family, with the sites and the measure as its kernels see them."""

    family: Family
    sites: Callable[[np.ndarray], np.ndarray]  # of coordinates
    measure: Measure
    sketch: Measure | None = None  # fewer rows, where a pass over all their pairs would be slow
    start: np.ndarray | None = None  # log parameters from a similar problem
    coarse: Measure | None = None  # where `measure` comes from a numerical rule, the same from a worse one
    is_tame: bool = True  # False if the sites grow as fast as a heavy-tailed input


class IntegralMoments(NamedTuple):
    """What one model says of each output's integral."""

    mean: np.ndarray
    variance: np.ndarray  # the posterior's own, with the amplitude and the log parameters integrated out
    jackknife: np.ndarray  # the sum of the squared changes in the mean as each value is left out
    loo_residuals: np.ndarray  # (n, outputs)
    numerical_variance: np.ndarray  # from integrating the model by a numerical rule


class Model:
    """Its log parameters suit one column of `values`, but it models them all. Each has mean 0 and variance 1."""

    def __init__(
        self, candidate: Candidate, coordinates: np.ndarray, values: np.ndarray, fitted_output: int, noise: Noise
    ) -> None:
        self.candidate, self.family, self.values = candidate, candidate.family, values
        count, dim = coordinates.shape
        self.sites, self.padding = padded(candidate.sites(coordinates))
        known = noise[fitted_output] if isinstance(noise, np.ndarray) else 0.0
        # The last log parameter is that of the noise's variance over the kernel's. Exact values ignore it.
        centre, covariance = self.family.prior()
        centre = np.append(centre, np.log((known or _TYPICAL_NOISE) / _TYPICAL_AMPLITUDE))
        covariance = linalg.block_diag(covariance, _NOISE_DEVIATION**2)
        prior = Prior(centre, np.linalg.inv(covariance), _BOUND * np.sqrt(covariance.diagonal()).clip(max=4))
        starts = centre + np.outer(_STARTING_SHIFTS, np.arange(len(centre)) < dim)
        if candidate.start is not None:
            starts[:] = candidate.start
        self.is_noisy = float(noise is not None)
        column = np.resize(values[:, fitted_output], len(self.sites))
        fit = jax.device_get(_fit(self.family, self.sites, self.padding, column, prior, starts, self.is_noisy, known))
        self.log_params, self.curvature = fit.log_params, fit.curvature
        self.noise = self.is_noisy * np.exp(fit.log_params[-1])

        scale = known / self.noise if known else 1.0
        root, level, level_variance, log_volume = fit.conditioned
        log_volume = log_volume - np.log(self.padding[count:]).sum() - (count - 1) * np.log(scale)
        self.padded = Conditioned(root * scale**0.5, level, level_variance / scale, log_volume)
        self.conditioned = self.padded._replace(root=self.padded.root[:count, :count], level=level[:count])
        squares = (self.conditioned.whitened(values) ** 2).sum(0)
        self.amplitude = noise / self.noise if isinstance(noise, np.ndarray) else squares / (count - 1)
        misfit = (count - 1) * np.log(self.amplitude) + squares / self.amplitude + log_volume
        self.loo_errors = (self.conditioned.loo_residuals(values) ** 2).mean(0)
        # Laplace's approximation.
        occam = prior.penalty(fit.log_params) + np.linalg.slogdet(fit.curvature @ covariance)[1] / 2
        self.log_evidence = np.where(np.isfinite(fit.loss + misfit + occam), -misfit / 2 - occam, -np.inf)

    def prediction_weights(self, coordinates: np.ndarray) -> np.ndarray:
        """In shape (n, points)."""
        at = partial(kernel_matrix, self.family, self.log_params, self.sites)
        return self.conditioned.weights(in_chunks(at, self.candidate.sites(coordinates)).T[: len(self.values)])

    def joint(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prediction weights for a few points, and their posterior covariance at amplitude 1."""
        sites = self.candidate.sites(coordinates)
        weights, covariance = jax.device_get(_joint(self.family, self.log_params, self.padded, self.sites, sites))
        return weights[: len(self.values)], covariance

    def predict(self, coordinates: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and variance of one output."""
        values = np.resize(self.values[:, output], len(self.sites))
        at = partial(_predict, self.family, self.log_params, self.padded, self.sites, values)
        mean, variance = in_chunks(at, self.candidate.sites(coordinates)).T
        return mean, variance.clip(0) * self.amplitude[output]

    def rule(self, measure: Measure, log_params: np.ndarray, *, with_variance: bool = True) -> tuple[np.ndarray, float]:
        """The weights of the integral, and its posterior variance at amplitude 1."""
        arguments = self.sites, self.padding, self.is_noisy, with_variance
        weights, variance, _ = _rule(self.family, log_params, measure, *arguments)
        return np.asarray(weights)[: len(self.values)], float(variance)

    def mean_prediction(self, output: int) -> tuple[float, float]:
        """The integral of `predict`, and how far rounding may put the two apart. `rule` rounds differently."""
        # Without a sketch the variance is cheap, and asking for it shares the program that `integral` compiled.
        arguments = self.candidate.measure, self.sites, self.padding, self.is_noisy, self.candidate.sketch is None
        means, values = np.asarray(_rule(self.family, self.log_params, *arguments)[2]), self.values[:, [output]]
        means, duals = means[: len(values), None], self.conditioned.root @ self.conditioned.whitened(values)
        return self.conditioned.predict(means, values).item(), EPSILON * np.abs(means * duals).sum()

    def integral(self) -> IntegralMoments:
        count, candidate = len(self.values), self.candidate
        measure, sketch, coarse = candidate.measure, candidate.sketch, candidate.coarse
        normals = np.random.default_rng(0).normal(size=(len(self.log_params), _ANTITHETIC_PAIRS))
        offsets = linalg.solve_triangular(linalg.cholesky(self.curvature), np.hstack([normals, -normals])).T
        weights, variance = self.rule(sketch or measure, self.log_params)
        others = np.array([self.rule(sketch or measure, self.log_params + each)[0] for each in offsets])
        # Laplace's approximation has draws that the values rule out, so their spread is read from their median.
        shifts = np.nan_to_num((others - weights) @ self.values, nan=np.inf)
        variances = variance * self.amplitude * (count - 1) / (count - 3) + np.median(shifts**2, axis=0) / _CHI2_MEDIAN
        if sketch is not None:
            weights, _ = self.rule(measure, self.log_params, with_variance=False)
        rule_error = 0 * weights
        if coarse is not None:
            rule_error = self.rule(coarse, self.log_params, with_variance=sketch is None)[0] - weights
        residuals = self.conditioned.loo_residuals(self.values)
        jackknife = weights**2 @ residuals**2
        return IntegralMoments(weights @ self.values, variances, jackknife, residuals, (rule_error @ self.values) ** 2)


@compiled
def _fit(
    family: Family, sites: Array, padding: Array, values: Array, prior: Prior, starts: Array, noisy: Array, known: Array
) -> Fit:
    def covariance_row(log_params: Array, index: Array) -> Array:
        row, noise = family.kernel(log_params[:-1]).pairwise(sites[index][None], sites)[0], jnp.exp(log_params[-1])
        own = jnp.arange(len(sites)) == index
        # Known noise fixes the amplitude.
        scale = jnp.where(known > 0, known / noise, 1)
        return scale * (row + own * (nugget(row, len(sites)) + noisy * noise)) + own * padding

    freedom = (padding == 0).sum() - 1
    return fit_log_params(
        covariance_row, values[:, None], freedom, known == 0, prior, starts, _NEWTON_STEPS, _NEWTON_TOLERANCE
    )


@in_float64
def kernel_matrix(family: Family, log_params: Any, sites: Any, others: Any) -> Array:
    """In shape (others, sites). It runs on many points, so it is worth the compiler's costlier passes."""
    return in_cached_rows(lambda some: family.kernel(log_params[:-1]).pairwise(some, sites), others)


@compiled
def _joint(
    family: Family, log_params: Array, conditioned: Conditioned, sites: Array, others: Array
) -> tuple[Array, Array]:
    prior = family.kernel(log_params[:-1]).pairwise(jnp.vstack([sites, others]), others)
    cross = prior[: len(sites)]
    return conditioned.weights(cross), conditioned.covariance(cross, prior[len(sites) :])


@compiled
def _predict(
    family: Family, log_params: Array, conditioned: Conditioned, sites: Array, values: Array, others: Array
) -> Array:
    kernel = family.kernel(log_params[:-1])
    cross = kernel.pairwise(sites, others)
    variance = kernel.diagonal(others) - conditioned.explained(cross)
    return jnp.column_stack([conditioned.predict(cross, values[:, None]), variance])


@compiled
def _rule(
    family: Family, log_params: Array, measure: Measure, sites: Array, padding: Array, noisy: Array, with_variance: bool
) -> tuple[Array, Array, Array]:
    target, noise = target_for(family.base(log_params[:-1]), measure), noisy * jnp.exp(log_params[-1])
    system = GramSystem.at(target, sites)
    weights = system.weights(noise + padding, "sum_to_one")
    return (
        weights,
        system.variance(target.squared_norm() if with_variance else jnp.zeros(()), weights, noise),
        system.means,
    )
