"""A Gaussian process for a peak: a random quadratic, plus a rational quadratic kernel for the rest.

It is fitted in NumPy, with derivatives by hand: all the fits of a run take less time than compiling one would.
"""

import functools
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.distance import cdist

from herdjax.gp.conditioning import Conditioned

_STEPS, _TOLERANCE = 10, 0.5  # the search ends once a Newton step promises less than this in log posterior
_FIRST_RADIUS = 1.5  # of the trust region, in prior deviations
_BOWL = 1 / 16  # the variance of the multiple of |x|², which is -1/2 for a whitened Gaussian
_JITTER, _RELATIVE_JITTER = 1e-6, 1e-11
_LENGTH_BOUND = 3.5  # on the log of each lengthscale, from its centre
_TILT_DEVIATION, _TILT_BOUND = 0.15, 1.5  # a scale parameter that is fitted to n data tilts it by (2 / n)^½
_MOST_GAIN = 3.0  # in the log: the tilt levels off, so that far sites do not set it
# After the log lengthscales and the tilt come the logs of these standard deviations: centre, deviation and bound.
_AMPLITUDES = np.array(
    [
        (-0.5, 3.0, 11.0),  # the even rational quadratic
        (0.0, 3.0, 11.0),  # the tilted one
        (0.5, 2.0, 5.0),  # the linear terms
        (-1.5, 2.0, 6.0),  # the quadratic terms
        (-3.8, 2.0, 1.6),  # the factor on `Noise.slack`: 0.5% to 11%
        (-0.5, 2.0, 8.0),  # the factor on `Noise.unit`
    ]
)


class Noise(NamedTuple):
    """Three standard deviations for each value, which add in squares. The last two have factors that are learnt."""

    known: np.ndarray
    slack: np.ndarray
    unit: np.ndarray


class Kernel(NamedTuple):
    """Part of its rough term grows exponentially along a learnt direction, the tilt.

    A log-likelihood does so wherever a parameter sets the scale of the residuals, and under a log link.
    """

    whitened: np.ndarray  # its parameters, in units that are standard normal under their prior
    rates: np.ndarray  # of each parameter, for a unit of each whitened one
    precisions: np.ndarray
    tilt: np.ndarray
    variances: np.ndarray  # in the order of `_AMPLITUDES`

    @classmethod
    def of(cls, whitened: np.ndarray) -> Self:
        dim = (len(whitened) - len(_AMPLITUDES)) // 2
        centre, root, bound = _prior(dim)
        squashed = np.tanh(root @ whitened / bound)
        logs, tilt, amplitudes = np.split(centre + bound * squashed, [dim, 2 * dim])
        return cls(whitened, (1 - squashed**2)[:, None] * root, np.exp(-2 * logs), tilt, np.exp(2 * amplitudes))

    def __call__(self, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        _, _, linear, quadratic, *_ = self.variances
        rough, dots = self.factors(xs) @ self.factors(ys).T, xs @ ys.T
        rough /= self.spans(xs, ys) ** 2
        rough += dots * (linear + quadratic * dots)
        rough += np.outer(_BOWL * (xs**2).sum(1), (ys**2).sum(1))
        return rough

    def diagonal(self, xs: np.ndarray) -> np.ndarray:
        squares, (_, _, linear, quadratic, *_) = (xs**2).sum(1), self.variances
        return (self.factors(xs) ** 2).sum(1) + squares * (linear + (quadratic + _BOWL) * squares)

    def factors(self, xs: np.ndarray) -> np.ndarray:
        """The standard deviations of the even and the tilted rough term, as columns."""
        return np.sqrt(self.variances[:2]) * np.exp(np.outer(np.tanh(xs @ self.tilt / _MOST_GAIN), [0, _MOST_GAIN]))

    def spans(self, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        """The rough terms' correlation is the inverse square of this."""
        scales = np.sqrt(self.precisions) / 2
        return 1 + cdist(scales * xs, scales * ys, "sqeuclidean")


class Quadratic(NamedTuple):
    """Fitted to values of order 1 to 100, at sites whose spread is about 1."""

    sites: np.ndarray
    values: np.ndarray
    kernel: Kernel
    conditioned: Conditioned
    noise_variances: np.ndarray  # of each value
    loss: float  # minus the log posterior, up to a constant that depends on the number of values

    @classmethod
    def at(cls, sites: np.ndarray, values: np.ndarray, noise: Noise, whitened: np.ndarray) -> Self:
        """With the kernel that has these whitened parameters."""
        covariance = (kernel := Kernel.of(whitened))(sites, sites)
        errors = np.append(1, kernel.variances[-2:]) @ np.square(noise)
        covariance.flat[:: len(sites) + 1] += errors + _JITTER + _RELATIVE_JITTER * covariance.diagonal()
        lower = linalg.cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
        conditioned = Conditioned.of_factor(linalg.lapack.dtrtri(lower, lower=True)[0].T, lower.diagonal(), np)
        residuals = conditioned.whitened(values)
        loss = (residuals @ residuals + conditioned.log_volume + whitened @ whitened) / 2
        return cls(sites, values, kernel, conditioned, errors, float(loss))

    @classmethod
    def fit(cls, sites: np.ndarray, values: np.ndarray, noise: Noise, start: np.ndarray | None) -> "Quadratic":
        """With the likeliest kernel, sought from `start`, or from the prior's centre if that is better."""

        @functools.lru_cache(3)
        def process(whitened: tuple[float, ...]) -> Quadratic:
            return cls.at(sites, values, noise, np.array(whitened))

        @functools.lru_cache(1)
        def derivatives(whitened: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
            return process(whitened).derivatives(noise)

        def stop_if_near(whitened: np.ndarray) -> None:
            gradient, curvature = derivatives(tuple(whitened))
            if gradient @ np.linalg.solve(curvature, gradient) / 2 < _TOLERANCE:
                raise StopIteration

        starts = [np.zeros(2 * sites.shape[1] + len(_AMPLITUDES))] + ([] if start is None else [start])
        found = optimize.minimize(
            lambda whitened: process(tuple(whitened)).loss,
            min(starts, key=lambda whitened: process(tuple(whitened)).loss),
            method="dogleg",
            jac=lambda whitened: derivatives(tuple(whitened))[0],
            hess=lambda whitened: derivatives(tuple(whitened))[1],
            callback=stop_if_near,
            options={"maxiter": _STEPS, "initial_trust_radius": _FIRST_RADIUS},
        )
        return process(tuple(found.x))

    @property
    def noise_factor(self) -> float:
        """What was learnt for `Noise.unit`."""
        return float(np.sqrt(self.kernel.variances[-1]))

    def predict(self, sites: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation."""
        cross, prior = self.kernel(self.sites, sites), self.kernel.diagonal(sites)
        variance = np.maximum(prior - self.conditioned.explained(cross), _RELATIVE_JITTER * prior / 10)
        return self.conditioned.predict(cross, self.values[:, None])[:, 0], np.sqrt(variance)

    def leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """The same at each of its own sites, given only the values at the others."""
        residuals = self.conditioned.loo_residuals(self.values[:, None])[:, 0]
        return self.values - residuals, np.sqrt((self.conditioned.loo_variances - self.noise_variances).clip(0))

    def covariance(self, sites: np.ndarray) -> np.ndarray:
        return self.conditioned.covariance(self.kernel(self.sites, sites), self.kernel(sites, sites))

    def derivatives(self, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """Of `loss`, by the whitened parameters: its gradient, and the average information in place of its Hessian."""
        xs, kernel, root = self.sites, self.kernel, self.conditioned.root
        duals, dots = root @ self.conditioned.whitened(self.values), xs @ xs.T
        factors, inverses = kernel.factors(xs), 1 / kernel.spans(xs, xs)
        even, tilted = (np.outer(each, each) * inverses**2 for each in factors.T)
        steepness = (even + tilted) * inverses
        turns = xs * (1 - np.tanh(xs @ kernel.tilt / _MOST_GAIN) ** 2)[:, None]
        terms = [even, tilted, kernel.variances[2] * dots, kernel.variances[3] * dots**2]
        errors = kernel.variances[-2:] * np.square(noise[1:]).T
        # For the derivative K′ by each parameter: its sum against `entries`, and K′ times the duals.
        entries = root @ root.T - np.outer(duals, duals)
        pulls, loaded = entries * steepness, duals[:, None] * xs
        sums = [
            2 * kernel.precisions * (pulls.sum(1) @ xs**2 - (xs * (pulls @ xs)).sum(0)),
            2 * (entries * tilted).sum(1) @ turns,
            [2 * np.vdot(entries, term) for term in terms],
            2 * entries.diagonal() @ errors,
        ]
        products = [
            kernel.precisions
            * (xs**2 * (steepness @ duals)[:, None] - 2 * xs * (steepness @ loaded) + steepness @ (loaded * xs)),
            turns * (tilted @ duals)[:, None] + tilted @ (turns * duals[:, None]),
            *(2 * term @ duals for term in terms),
            2 * errors * duals[:, None],
        ]
        slopes = self.conditioned.whitened(np.column_stack(products) @ kernel.rates)
        return np.concatenate(sums) @ kernel.rates / 2 + kernel.whitened, slopes.T @ slopes / 2 + np.eye(
            slopes.shape[1]
        )


@functools.cache
def _prior(dim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parameters' centre, the root of their covariance, and how far from the centre each may go."""
    centres, deviations, bounds = _AMPLITUDES.T
    # The lengthscales are within a factor of about 1.6 of each other, and of about e of twice the sites' radius.
    lengths = np.linalg.cholesky(np.eye(dim) / 4 + 1)
    return (
        np.concatenate([np.full(dim, np.log(2 * dim**0.5)), np.zeros(dim), centres]),
        linalg.block_diag(lengths, _TILT_DEVIATION * np.eye(dim), np.diag(deviations)),
        np.concatenate([np.repeat([_LENGTH_BOUND, _TILT_BOUND], dim), bounds]),
    )
