"""The mean and standard deviation of each output's integral."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

from herdjax.embeddings.target import target_for
from herdjax.gp.system import floored, rounding_scale
from herdjax.gp.weights import ridge_for, solve
from herdjax.integration.compiling import compiled
from herdjax.integration.spaces import Family, Space
from herdjax.integration.surrogate import Model, Noise, Surrogate
from herdjax.measures import Measure
from herdjax.numerics.cholesky import EPSILON

_FEWEST_VALUES = 4  # with fewer, a scale learnt from them leaves the posterior with no finite variance
_NEGLIGIBLE = 1e-4  # a model less probable than this is left out
_ANTITHETIC_PAIRS = 4

# Chosen on tuning integrands: docs/integration.md, "Calibration".
_JACKKNIFE_SHARE = 0.4
_SURPRISE_POWER = 0.75
_WIDENING = 1.1


class Posterior:
    """What values of shape (n, outputs), n ≥ 1, say about their integrals. Needs x64 on.

    `surrogate` is None if there are too few values to fit one, or none of them vary.
    """

    def __init__(self, space: Space, coordinates: np.ndarray, values: np.ndarray, noise: Noise) -> None:
        if noise == 0:  # a repeated point would predict itself, and make the model look better than it is
            distinct = np.sort(np.unique(coordinates, axis=0, return_index=True)[1])
            coordinates, values = coordinates[distinct], values[distinct]
        count = len(values)
        # Subtracting a value first is exact for close values, and the first division keeps the squares in range.
        offsets = values - values[0]
        self.varies = varies = offsets.any(0)
        self.centre = values[0] + offsets.mean(0)
        reach = np.abs(offsets[:, varies]).max(0)
        self.scale = reach * (offsets[:, varies] / reach).std(0)
        self.least_std = 0.0 if noise == "fit" else (noise / count) ** 0.5
        self.count, self.surrogate = count, None
        if count >= _FEWEST_VALUES and varies.any():
            standardised = (offsets - offsets.mean(0))[:, varies] / self.scale
            scaled_noise = noise if noise == "fit" else (noise**0.5 / self.scale) ** 2 if noise else None
            self.surrogate = Surrogate(space, coordinates, standardised, scaled_noise)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = self.centre.copy(), np.full_like(self.centre, np.inf if self.count < _FEWEST_VALUES else 0)
        if self.surrogate is not None:
            shift, variance = _averaged(self.surrogate)
            mean[self.varies] += self.scale * shift
            std[self.varies] = np.maximum(self.scale * np.sqrt(variance), EPSILON * np.abs(mean[self.varies]))
        return mean, np.maximum(std, self.least_std)


def _averaged(surrogate: Surrogate) -> tuple[np.ndarray, np.ndarray]:
    """The moments of the mixture of all models, weighted by their evidence."""
    kept = np.flatnonzero(surrogate.probabilities.max(1) > _NEGLIGIBLE)
    shares = np.where(surrogate.probabilities > _NEGLIGIBLE, surrogate.probabilities, 0)[kept]
    shares /= shares.sum(0)
    opinions = [opinion_of(surrogate, surrogate.models[index]) for index in kept]
    means, variances = np.array([(opinion.mean, _calibrated(opinion)) for opinion in opinions]).swapaxes(0, 1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(0)


class Opinion(NamedTuple):
    """One model's view of each output's integral."""

    mean: np.ndarray
    variance: np.ndarray  # the posterior's own, with the amplitude and the lengthscales integrated out
    jackknife: np.ndarray  # the sum of the squared changes in the mean as each value is left out
    surprise: np.ndarray  # the mean square of the leave-one-out errors, over what the model expects


def opinion_of(surrogate: Surrogate, model: Model) -> Opinion:
    space, count = surrogate.space, surrogate.count

    def rule(logs: np.ndarray, measure: Measure, with_variance: bool = True) -> tuple[np.ndarray, float]:
        arguments = *surrogate.unpack(logs), measure, surrogate.sites, surrogate.padding, with_variance
        weights, variance = _rule(model.family, *arguments)
        return np.asarray(weights)[:count], float(variance)

    normals = np.random.default_rng(0).normal(size=(len(model.logs), _ANTITHETIC_PAIRS))
    offsets = linalg.solve_triangular(linalg.cholesky(model.curvature), np.hstack([normals, -normals])).T
    weights, _ = rule(model.logs, space.sketch)
    others, variances = map(np.array, zip(*(rule(model.logs + each, space.sketch) for each in offsets), strict=True))
    variance = np.nanmean(variances) * model.amplitude * (count - 1) / (count - 3)
    variance += np.nanmean(((others - weights) @ surrogate.values) ** 2, axis=0)
    if space.sketch is not space.measure:
        weights, _ = rule(model.logs, space.measure, with_variance=False)
    surprise = (model.misses**2 / model.miss_variances[:, None]).mean(0) / model.amplitude
    return Opinion(weights @ surrogate.values, variance, weights**2 @ model.misses**2, surprise)


def _calibrated(opinion: Opinion) -> np.ndarray:
    """Points placed to suit a model make its own variance too small. The jackknife owes nothing to the model's being
    right, but credits nothing to the design, so it is too large. This lies between them.
    """
    own = opinion.variance * opinion.surprise**_SURPRISE_POWER
    return _WIDENING**2 * own ** (1 - _JACKKNIFE_SHARE) * opinion.jackknife**_JACKKNIFE_SHARE


@compiled
def _rule(
    family: Family,
    lengthscales: Array,
    noise: Array,
    measure: Measure,
    sites: Array,
    padding: Array,
    with_variance: bool,
) -> tuple[Array, Array]:
    """The weights, and the posterior variance at amplitude 1."""
    target = target_for(family(lengthscales), measure)
    gram, means = target.kernel.pairwise(sites, sites), target.means(sites)
    weights = solve(gram, means, ridge_for(jnp.diagonal(gram), noise + padding), "sum_to_one").weights
    norm = target.squared_norm() if with_variance else jnp.zeros(())
    variance = floored(norm, weights @ (gram @ weights - 2 * means), rounding_scale(weights, jnp.diagonal(gram)))
    return weights, variance + noise * weights @ weights
