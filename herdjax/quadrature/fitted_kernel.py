"""The kernel that `bq(None, ...)` fits to its values.

It is a sum of RBFs, each with half the lengthscales of the last and a fitted share of its variance, so it can be as
smooth as one RBF or as rough as a Matérn kernel. White noise, the *nugget*, takes up what is rougher still: a step gets
moderate weights, where interpolating it would need huge ones. With scores it is instead the Stein kernel of one RBF in
whitened coordinates, plus the linear and quadratic control variates, and the nugget.

The parameters maximise the marginal likelihood times a weak prior. They are constants under a trace.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

from herdjax.embeddings import Target
from herdjax.embeddings.scale_free import Multiscale, Whitened
from herdjax.embeddings.stein import Stein, SteinPolynomials
from herdjax.gp.fitting import Prior, fit_log_params, lengthscale_prior
from herdjax.gp.residuals import first_copies
from herdjax.kernels import RBF, Kernel
from herdjax.numerics.cholesky import nugget
from herdjax.numerics.padding import PADDING_NOISE
from herdjax.numerics.transforms import frozen

MOST_FITTED = 256  # points: more would hardly move a few lengthscales, and each step costs their cube
_FEWEST_FITTED = 4  # distinct points: a mean, a lengthscale and a variance can fit any three
_SCALES = 5  # with one, a kink is fitted by a short RBF, which falls back to the mean beyond the outermost points
_STEPS, _TOLERANCE = 50, 0.01
_STARTS = ((1.0, 1e-6), (1.0, 1e-2), (0.3, 1e-4), (0.3, 0.1), (0.1, 1e-3))  # times the typical lengthscale; the nugget

# Priors on logarithms: the centre, the standard deviation, and the furthest from the centre.
_VARIANCE = 0.0, 6.0, math.log(1e8)
_NUGGET = math.log(1e-4), *_VARIANCE[1:]  # down to ten times what rounding needs
_DECAY = -4.0, 2.0, 4.0  # of the variance from one scale to the next: Matérn's is 4^−ν, and this is ν = 3 ± 1.5
_LENGTHSCALE_RANGE = math.log(1e3)


class Fitted(NamedTuple):
    """Column j of the values has the covariance variancesⱼ · (k + nugget + noise / noise_unit), for the target's k."""

    target: Target
    nugget: Array
    variances: Array
    noise_unit: Array
    is_blind: Array  # whether there were too few points for the variances to mean anything


def fitted_kernel(target: Target, sites: Array, values: Array, noise: Array) -> Fitted:
    """Fit to the columns of `values`, which share all but their variance. A Stein target brings its whitening."""
    given, sites, values, noise = frozen((target.kernel, sites, values, noise))
    n, dim, has_scores = len(sites), target.measure.dim, target.measure.has_scores
    points, is_exact = target.points(sites), (noise == 0).all()

    # Noise is in the values' own units, so with any, the columns keep their relative sizes.
    values = values - values[:1]  # a constant becomes exactly zero
    pooled = jnp.maximum(values.var(0).mean(), noise.mean())
    units, noise_unit = jnp.where(is_exact, values.var(0), pooled), jnp.where(is_exact, 1, pooled)
    values = (values - values.mean(0, keepdims=True)) / jnp.sqrt(jnp.where(units > 0, units, 1))[None]
    values = values if values.size else jnp.zeros((n, 1))  # a pytree may have an empty leaf

    def parts(log_params: Array) -> tuple[Kernel, Array, Array]:
        """The kernel, the nugget and the variance that multiplies both."""
        lengths, (rough, height), shape = jnp.split(jnp.exp(log_params), [dim, dim + 2])
        kernel = _stein_kernel(given, points, lengths, shape) if has_scores else _plain_kernel(points, lengths, shape)
        return kernel, rough, height

    prior, starts = _prior_and_starts(dim, [_VARIANCE, _VARIANCE] if has_scores else [_DECAY])
    # Copies would show that the values have no noise, and so switch the nugget off.
    is_first = first_copies(parts(starts[-1])[0].pairwise(sites, sites)) == jnp.arange(n)
    ridge = jnp.where(is_first, noise / noise_unit, PADDING_NOISE)

    def covariance_row(log_params: Array, index: Array) -> Array:
        kernel, rough, height = parts(log_params)
        row, own = kernel.pairwise(sites[index][None], sites)[0], jnp.arange(n) == index
        return height * (row + own * (rough + nugget(row, n))) + own * ridge

    freedom = jnp.maximum(is_first.sum() - 1, 1)
    fit = fit_log_params(covariance_row, values, freedom, is_exact, prior, starts, _STEPS, _TOLERANCE)
    kernel, rough, height = parts(fit.log_params)
    amplitudes = jnp.where(is_exact, (fit.conditioned.whitened(values) ** 2).sum(0) / freedom, 1)
    return Fitted(
        dataclasses.replace(target, kernel=kernel),
        rough,
        units * height * amplitudes,
        noise_unit * height,
        is_first.sum() < _FEWEST_FITTED,
    )


def _plain_kernel(points: Array, lengths: Array, decay: Array) -> Kernel:
    spread = jnp.where(jnp.ptp(points, axis=0) > 0, points.std(0), 1)
    return Multiscale(lengths * spread, decay ** jnp.arange(float(_SCALES)))


def _stein_kernel(default: Kernel, points: Array, lengths: Array, variances: Array) -> Kernel:
    """Its terms have variances of about 1 and `variances`, since a whitened score's square is about d."""
    assert isinstance(default, Whitened)
    dim, varies = points.shape[1], jnp.ptp(points, axis=0) > 0
    # Stein's identity fails along a constant column, so nothing may depend on one.
    matrix = default.matrix * jnp.broadcast_to(jnp.tile(varies, 2), default.matrix.shape)
    local = Whitened(Stein(RBF(jnp.where(varies, lengths, 1e30), 1 / dim)), matrix, default.lengthscale)
    return local + SteinPolynomials(jnp.pad(points.mean(0), (0, dim)), matrix, variances / dim, varies.sum())


def _prior_and_starts(dim: int, shape: list[tuple[float, float, float]]) -> tuple[Prior, Array]:
    """For the logs of the lengthscales in standard units, the nugget, the variance, and the kernel's `shape`."""
    typical, covariance = lengthscale_prior(np.ones(dim))
    centres, deviations, ranges = np.transpose([_NUGGET, _VARIANCE, *shape])
    prior = Prior(
        np.r_[typical, centres],
        linalg.block_diag(linalg.inv(covariance), np.diag(deviations**-2)),
        np.r_[np.full(dim, _LENGTHSCALE_RANGE), ranges],
    )
    starts = [np.r_[typical + math.log(length), math.log(rough), centres[1:]] for length, rough in _STARTS]
    return prior, jnp.array(starts)
