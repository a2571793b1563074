"""Gaussian process models of the values so far: one for each kernel family, with fitted lengthscales."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg, special

from herdjax.embeddings.stein import Stein
from herdjax.gp.weights import ridge_for
from herdjax.integration.compiling import compiled
from herdjax.integration.spaces import Family, Space
from herdjax.kernels import RBF
from herdjax.quadrature.fitting import whitened_residuals

Noise = float | Literal["fit"]

# A padded point is an observation with so much noise that it tells nothing, so it needs no mask.
PADDING_NOISE = 1e30
LEADING_OUTPUTS = 8  # how many outputs get lengthscales of their own

# The prior on log lengthscales: a shift that all inputs share, and a smaller one for each.
_TYPICAL_LENGTHSCALE = 3.0  # times √d times the coordinate's spread
_SHARED_DEVIATION, _OWN_DEVIATION, _NOISE_DEVIATION = 1.5, 0.7, 4.0
_STARTING_SHIFTS = (-2.0, -1.0, 0.0, 1.0)
_NEWTON_STEPS = 16


def padded(rows: np.ndarray, least: int = 64) -> tuple[np.ndarray, np.ndarray]:
    """The rows repeated up to a power of two, so that few sizes are compiled, and the noise that hides the repeats."""
    size = max(least, 1 << (len(rows) - 1).bit_length())
    return np.resize(rows, (size, *rows.shape[1:])), np.where(np.arange(size) < len(rows), 0, PADDING_NOISE)


class Model(NamedTuple):
    """A kernel of unit variance plus noise, at the mode of its hyperparameters, with what it says of each output."""

    family: Family
    logs: np.ndarray  # log lengthscales, then the log of the noise's variance over the kernel's if there is noise
    curvature: np.ndarray  # the inverse covariance of `logs`
    log_evidence: np.ndarray  # (outputs,)
    amplitude: np.ndarray  # (outputs,): the variance that multiplies the kernel
    misses: np.ndarray  # (n, outputs): the error in predicting each value from all the others
    miss_variances: np.ndarray  # (n,): what the model expects their squares to be, at amplitude 1


class Surrogate:
    """Fits values of shape (n, outputs), each output having mean 0 and variance 1. Needs x64 on.

    `noise` holds each output's known noise variance, or is "fit", or is None for exact values.
    """

    def __init__(
        self, space: Space, coordinates: np.ndarray, values: np.ndarray, noise: np.ndarray | Literal["fit"] | None
    ) -> None:
        self.space, self.values, self.count = space, values, len(values)
        self.is_noisy = noise is not None
        self.known_noise = noise if isinstance(noise, np.ndarray) else None
        self.sites, self.padding = padded(space.sites(coordinates))
        leaders = np.arange(values.shape[1])
        if len(leaders) > LEADING_OUTPUTS:
            leaders = linalg.qr(values, mode="r", pivoting=True)[1][:LEADING_OUTPUTS]
        self.models = [self._fit(family, output) for output in leaders.tolist() for family in space.families]
        # Many equal values mean a flat region. No analytic function has one, but an RBF fits a few spikes too well.
        self.has_plateau = (np.diff(np.sort(values, axis=0), axis=0) == 0).sum(0) >= max(2, self.count / 8)
        ruled_out = np.outer([model.family is RBF for model in self.models], self.has_plateau)
        evidence = np.where(ruled_out, -np.inf, [model.log_evidence for model in self.models])
        self.probabilities = special.softmax(evidence, axis=0)

    def unpack(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lengthscales, and the noise's variance over the kernel's."""
        return np.exp(logs[: self.space.dim]), np.asarray(np.exp(logs[-1]) if self.is_noisy else 0.0)

    def _fit(self, family: Family, output: int) -> Model:
        """Newton's method on the log posterior, with the average information matrix as its curvature."""
        centre, precision = self._prior(output)
        is_lengthscale = np.arange(len(centre)) < self.space.dim
        reach = np.where(is_lengthscale, 6.0, 24.0)

        def at(logs: np.ndarray) -> _Trial:
            return self._trial(family, output, logs.clip(centre - reach, centre + reach), centre, precision)

        best = min((at(centre + shift * is_lengthscale) for shift in _STARTING_SHIFTS), key=lambda trial: trial.loss)
        longest = 1.0
        for _ in range(_NEWTON_STEPS):
            step = np.linalg.solve(best.curvature, best.gradient)
            step *= longest / max(longest, np.abs(step).max())
            if not step @ best.gradient > 0.05:
                break
            trial = at(best.logs - step)
            best, longest = (trial, min(2 * longest, 2)) if trial.loss < best.loss else (best, np.abs(step).max() / 3)

        root = np.asarray(best.root)[: self.count]
        whitened = self.values.T @ root
        amplitude, misfit = self._misfit((whitened**2).sum(1), best.logs, slice(None))
        log_evidence = -misfit - best.penalty - np.linalg.slogdet(best.curvature)[1] / 2
        variances = 1 / (root**2).sum(1)
        misses = root @ whitened.T * variances[:, None]
        return Model(family, best.logs, best.curvature, log_evidence, amplitude, misses, variances)

    def _prior(self, output: int) -> tuple[np.ndarray, np.ndarray]:
        centre = np.log(typical_lengthscales(self.space))
        covariance = _SHARED_DEVIATION**2 + _OWN_DEVIATION**2 * np.eye(len(centre))
        if self.is_noisy:
            share = 0.05 if self.known_noise is None else self.known_noise[output]
            centre, covariance = (
                np.append(centre, np.log(share) - 2),
                linalg.block_diag(covariance, _NOISE_DEVIATION**2),
            )
        return centre, np.linalg.inv(covariance)

    def _misfit(self, squares: np.ndarray, logs: np.ndarray, outputs: int | slice) -> tuple[np.ndarray, np.ndarray]:
        """The amplitude, which known noise fixes and is otherwise the likeliest, and its part of −log likelihood."""
        freedom = self.count - 1
        amplitude = squares / freedom if self.known_noise is None else self.known_noise[outputs] / np.exp(logs[-1])
        return amplitude, (freedom * np.log(amplitude) + squares / amplitude) / 2

    def _trial(
        self, family: Family, output: int, logs: np.ndarray, centre: np.ndarray, precision: np.ndarray
    ) -> "_Trial":
        values = np.resize(self.values[:, output], len(self.sites))
        root, *terms = _likelihood_terms(family, *self.unpack(logs), self.sites, self.padding, values)
        log_volume, whitened, traces, pulls = map(np.array, terms)
        traces, pulls, squares = traces[: len(logs)], pulls[: len(logs)], whitened @ whitened
        amplitude, misfit = self._misfit(squares, logs, output)
        if self.known_noise is not None:  # the last parameter then scales the kernel down, not the noise up
            traces[-1] -= self.count - 1
            pulls[-1] -= whitened
        gradient = (traces - pulls @ whitened / amplitude) / 2 + precision @ (logs - centre)
        if self.known_noise is None:
            pulls -= np.outer(pulls @ whitened, whitened / squares)
        penalty = (log_volume + (logs - centre) @ precision @ (logs - centre)) / 2
        loss = np.nan_to_num(misfit + penalty, nan=np.inf)
        return _Trial(logs, loss, penalty, gradient, pulls @ pulls.T / (2 * amplitude) + precision, root)


def typical_lengthscales(space: Space) -> np.ndarray:
    return _TYPICAL_LENGTHSCALE * space.dim**0.5 * space.spread


class _Trial(NamedTuple):
    logs: np.ndarray
    loss: float
    penalty: float  # the part of the loss that does not depend on the values
    gradient: np.ndarray
    curvature: np.ndarray
    root: Array


@compiled
def _likelihood_terms(
    family: Family, lengthscales: Array, noise: Array, sites: Array, padding: Array, values: Array
) -> tuple[Array, ...]:
    """With P = RRᵀ the precision of the values once their mean is removed, and K′ the slope of their covariance in
    each log lengthscale and the log noise: R, the log volume, Rᵀy, tr PK′ and RᵀK′Py.
    """
    gram, slopes = _gram_and_slopes(family, jnp.log(lengthscales), sites)
    ridge = ridge_for(jnp.diagonal(gram), noise + padding)
    root, log_volume = whitened_residuals(gram + jnp.diag(ridge), jnp.eye(len(sites)))
    whitened = values @ root
    precision, dual = root @ root.T, root @ whitened
    traces = jnp.append(slopes.reshape(len(slopes), -1) @ precision.ravel(), noise * jnp.trace(precision))
    return root, log_volume, whitened, traces, jnp.vstack([slopes @ dual, noise * dual]) @ root


def _gram_and_slopes(family: Family, logs: Array, sites: Array) -> tuple[Array, Array]:
    """The Gram matrix, and its derivative in each log lengthscale."""
    has_scores = sites.shape[1] > len(logs)
    if has_scores or family(jnp.exp(logs)).factor(0, 1) is None:

        def entry(logs: Array, x: Array, y: Array) -> Array:
            kernel = family(jnp.exp(logs))
            return (Stein(kernel) if has_scores else kernel).evaluate(x, y)

        row = jax.vmap(jax.value_and_grad(entry), (None, None, 0), (0, 1))
        return jax.vmap(row, (None, 0, None), (0, 1))(logs, sites, sites)

    # Taking a product apart by coordinate runs up to four times as fast, and compiles in half the time.
    def factor(log: Array, column: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda log: family(jnp.exp(log)).pairwise(column, column), (log,), (1.0,))

    factors, slopes = jax.vmap(factor)(logs, sites.T[:, :, None])
    gram = factors.prod(0)
    return gram, gram[None] * slopes / jnp.maximum(factors, 1e-300)
