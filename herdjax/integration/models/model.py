"""One family of kernels, fitted to values on the host: its evidence, predictions and integral. Needs x64 on.

This is Bayesian quadrature (O'Hagan, "Bayes–Hermite quadrature", 1991) with a process of unknown constant mean.
The integral's posterior mean is wᵀy, for the values y and the sum-to-one weights w of least MMD, and its variance is
that MMD² times the kernel's amplitude. The log parameters θ are set at their posterior mode. Laplace's approximation
about that mode gives the model's evidence.

Only kernels and their means are compiled. The linear algebra is NumPy's, since compiling it costs more than it saves.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import linalg
from scipy.linalg import lapack

from herdjax.embeddings import target_for
from herdjax.gp.conditioning import Conditioned
from herdjax.gp.fitting import Prior, by_rows, newton
from herdjax.integration.models.families import Family
from herdjax.measures import Dirac, Measure
from herdjax.numerics.cholesky import EPSILON, nugget
from herdjax.numerics.chunks import compiled, in_chunks, padded

Noise = np.ndarray | Literal["fit"] | None  # each output's known variance, or to be learnt, or none

FEWEST_VALUES = 4  # with fewer, a scale learnt from them leaves the posterior with no finite variance
_STARTING_SHIFTS = (-2.0, -0.5, 1.0)  # of all log lengthscales together
_NEWTON_STEPS, _NEWTON_TOLERANCE = 24, 0.2  # in log posterior: smaller differences in evidence change no choice
_SOLVES = 3  # the first may be off by a thousandth, and each gains as much again
_BOUND = 6.0  # prior standard deviations, each of at most `_NOISE_DEVIATION`
_TYPICAL_NOISE, _NOISE_DEVIATION = 0.05, 4.0  # a share of the values' variance, and the wide spread of its log


class Candidate(NamedTuple):
    """A family, with the sites and the measure as its kernels see them."""

    family: Family
    sites: Callable[[np.ndarray], np.ndarray]  # of coordinates
    measure: Measure
    sketch: Measure | None = None  # fewer rows, where a pass over all their pairs would be slow
    start: np.ndarray | None = None  # log parameters from a similar problem
    coarse: Measure | None = None  # where `measure` comes from a numerical rule, the same from a worse one
    is_tame: bool = True  # False if the sites grow as fast as a heavy-tailed input


class Integral(NamedTuple):
    """What one model says of the integral of each column of its values."""

    weights: np.ndarray
    variance: np.ndarray
    sampling_error: np.ndarray  # from a measure that is itself a numerical rule


class Model:
    """Its log parameters suit one column of `values`, but it models them all. Each has mean 0 and variance 1."""

    def __init__(
        self, candidate: Candidate, coordinates: np.ndarray, values: np.ndarray, fitted_output: int, noise: Noise
    ) -> None:
        self.candidate, self.family, self.values = candidate, candidate.family, values
        self.sites, (count, dim) = padded(candidate.sites(coordinates))[0], coordinates.shape
        self._is_noisy = noise is not None
        self._known = noise[fitted_output] if isinstance(noise, np.ndarray) else 0.0
        # The last log parameter is that of the noise's variance over the kernel's. Exact values ignore it.
        # At long lengthscales the kernel's variance is several times the values', so it starts e² times lower.
        centre, covariance = self.family.prior()
        centre = np.append(centre, np.log(self._known or _TYPICAL_NOISE) - 2)
        covariance = linalg.block_diag(covariance, _NOISE_DEVIATION**2)
        bounds = _BOUND * np.sqrt(covariance.diagonal()).clip(max=_NOISE_DEVIATION)
        prior = Prior(centre, np.linalg.inv(covariance), bounds)
        starts = centre + np.outer(_STARTING_SHIFTS, np.arange(len(centre)) < dim)
        if candidate.start is not None:
            starts[:, :-1] = candidate.start
        settings = count - 1, not self._known, prior, starts, _NEWTON_STEPS, _NEWTON_TOLERANCE
        with np.errstate(all="ignore"):  # a step that gives NaN is rejected
            fit = newton(self._linearised, values[:, [fitted_output]], *settings)
        self.log_params, self.noise = fit.log_params[:-1], self._is_noisy * np.exp(fit.log_params[-1])

        self.conditioned = fit.conditioned
        if self._known:  # the fit's covariance was scaled
            self.conditioned = Conditioned.on(self._with_noise(self._gram(self.log_params), self.noise))
        squares = (self.conditioned.whitened(values) ** 2).sum(0)
        amplitude = noise / self.noise if isinstance(noise, np.ndarray) else squares / (count - 1)
        self.amplitude = amplitude * (count - 1) / (count - 3)  # Student's t, since it is itself estimated
        self.residuals = self.conditioned.loo_residuals(values)
        self.loo_errors = (self.residuals**2).mean(0)
        misfit = (count - 1) * np.log(amplitude) + squares / amplitude + self.conditioned.log_volume
        occam = prior.penalty(fit.log_params) + np.linalg.slogdet(fit.curvature @ covariance)[1] / 2
        self.log_evidence = np.where(np.isfinite(fit.loss + misfit + occam), -misfit / 2 - occam, -np.inf)

    def kernel_matrix(self, sites: np.ndarray, others: np.ndarray, log_params: Any = None) -> np.ndarray:
        """In shape (sites, others). One program serves every number of sites up to its own, and any of others."""
        log_params, size = self.log_params if log_params is None else log_params, len(self.sites)
        at = partial(_kernel_matrix, self.family, log_params, padded(sites, size)[0])
        return in_chunks(at, others, size).T[: len(sites)]

    def cross(self, coordinates: np.ndarray) -> np.ndarray:
        """The prior covariance of the values with f at some points, in shape (values, points)."""
        return self.kernel_matrix(self.sites[: len(self.values)], self.candidate.sites(coordinates))

    def predict(self, coordinates: np.ndarray, columns: Any) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and variance of some outputs, in shape (columns, points)."""
        sites = self.candidate.sites(coordinates)
        cross = self.kernel_matrix(self.sites[: len(self.values)], sites)
        prior = in_chunks(lambda some: self.kernel_matrix(some, some).diagonal(), sites, len(self.sites))
        variance = (prior - self.conditioned.explained(cross)).clip(0)
        coefficients, constants = (each[columns] for each in self.interpolant)
        return coefficients @ cross + constants, self.amplitude[columns, None] * variance

    @cached_property
    def interpolant(self) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean's coefficient at each site, and its constant, with a row for each output.

        The explicit root loses as many digits as the covariance's condition number has. Iterative refinement regains
        them: each pass solves for what the last one left of the values.
        """
        conditioned, covariance = self.conditioned, self._with_noise(self._gram(self.log_params), self.noise)
        coefficients, constants = np.zeros_like(self.values), np.zeros(self.values.shape[1])
        for _ in range(_SOLVES):
            left = self.values - covariance @ coefficients - constants
            coefficients += conditioned.root @ conditioned.whitened(left)
            constants += conditioned.level @ left
        return coefficients.T, constants[:, None]

    def embedding(self, measure: Measure, *, with_norm: bool = True) -> tuple[np.ndarray, float]:
        """The kernel's mean at each site, as a column, and over pairs of draws."""
        if isinstance(measure, Dirac):  # this needs no program of its own
            point = np.asarray(measure.point)[None]
            return self.kernel_matrix(self.sites[: len(self.values)], point), self.kernel_matrix(point, point).item()
        means, norm = jax.device_get(_embedding(self.family, self.log_params, measure, self.sites, with_norm))
        return means[: len(self.values), None], norm

    @cached_property
    def kernel_means(self) -> np.ndarray:
        # Without a sketch the norm is cheap, and asking for it shares the program that `integral` compiles.
        return self.embedding(self.candidate.measure, with_norm=self.candidate.sketch is None)[0]

    @cached_property
    def integral(self) -> Integral:
        candidate, gram = self.candidate, self._gram(self.log_params)
        factor = lapack.dpotrf(self._with_noise(gram, self.noise))[0], False

        def weights_for(means: np.ndarray) -> np.ndarray:
            # The explicit root in `conditioned` would lose digits that a nearly constant kernel needs.
            free, level = linalg.cho_solve(factor, np.column_stack([means, np.ones(len(gram))]), check_finite=False).T
            return free + level * (1 - free.sum()) / level.sum()

        means, norm = self.embedding(candidate.sketch or candidate.measure)
        weights = weights_for(means)
        # The MMD² is stationary in the weights, so this form hardly feels their rounding. Its own is the floor.
        rounding = 2 * EPSILON * (norm + (np.abs(weights) @ np.sqrt(gram.diagonal())) ** 2)
        variance = max(norm + weights @ (gram @ weights - 2 * means[:, 0]), rounding) + self.noise * weights @ weights
        weights = coarse = weights_for(self.kernel_means)
        if candidate.coarse is not None:
            coarse = weights_for(self.embedding(candidate.coarse, with_norm=candidate.sketch is None)[0])
        return Integral(weights, variance * self.amplitude, (coarse - weights) @ self.values)

    def _gram(self, log_params: np.ndarray) -> np.ndarray:
        own = self.sites[: len(self.values)]
        return self.kernel_matrix(own, own, log_params)

    def _with_noise(self, gram: Any, noise: float) -> np.ndarray:
        return gram + np.diag(nugget(gram.diagonal(), len(self.sites)) + noise)

    def _linearised(self, log_params: np.ndarray) -> Any:
        """The covariance of the values, as `newton` takes it. Known noise fixes its amplitude."""
        noise, count = self._is_noisy * np.exp(log_params[-1]), len(self.values)
        scale = self._known / noise if self._known else 1.0
        covariance = scale * self._with_noise(self._gram(log_params[:-1]), noise)

        def pull_back(stack: np.ndarray) -> np.ndarray:
            wide = np.zeros((len(stack), len(self.sites), len(self.sites)))
            wide[:, :count, :count] = scale * stack
            slopes = np.asarray(_slopes(self.family, log_params[:-1], self.sites, wide))[:, :count]
            by_noise = scale * noise * stack.diagonal(0, 1, 2) - bool(self._known) * (stack * covariance).sum(2)
            return np.dstack([slopes, by_noise])

        return covariance, pull_back


@compiled
def _kernel_matrix(family: Family, log_params: Any, sites: Any, others: Any) -> Array:
    return family.kernel(log_params).pairwise(others, sites)


@compiled
def _slopes(family: Family, log_params: Any, sites: Any, stack: Any) -> Array:
    def row(log_params: Array, index: Array) -> Array:
        return family.kernel(log_params).pairwise(sites[index][None], sites)[0]

    return by_rows(row, len(sites))(log_params)[1](stack)


@compiled
def _embedding(family: Family, log_params: Any, measure: Measure, sites: Any, with_norm: bool) -> tuple[Array, Any]:
    target = target_for(family.base(log_params), measure)
    return target.means(sites), target.squared_norm() if with_norm else 0.0
