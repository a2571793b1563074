"""The kernel that stands for `None`. It depends on the measure alone, and follows its units and correlations."""

import jax
import jax.numpy as jnp
from jax import Array

from herdjax.embeddings.moments import Moments, components, is_built_in, moments
from herdjax.embeddings.scale_free import Growing, Multiscale, Spread, Whitened
from herdjax.kernels import IMQ, RBF, Kernel
from herdjax.measures import Density, Dirac, Empirical, Gaussian, GaussianMixture, Measure, Mixture, Scored
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.transforms import frozen

# Lengthscales are in standard deviations times √d, which is about the distance from a draw to the centre. These were
# set on the tuning functions of benchmarks/core/cubature.py.
_LONGEST, _VARIANCES = 1.4, (10.0, 0.4, 0.03)  # of the RBFs
_MEANS, _SQUARES, _RADIUS = 0.3, 0.03, 0.3  # the costs of `Spread`, times d
_WITHIN = 0.1  # the variance of an RBF on the scale of a mixture's components
_FASTEST_GROWTH, _GROWTH, _GROWING = 0.4, 1.5, 0.015  # its rate is at most the first, and the second over √d
_STEIN = 1.0
_THINNEST = 1e-6  # the variance below which a direction of the correlations is not stretched further
_MOST_WHITENED = 256  # dimensions
_MOST_SEEDS = 32  # at which a density's curvature is taken


def default_kernel(measure: Measure) -> Kernel:
    """Under a trace it is a constant: gradients are those for the same kernel, given explicitly."""
    return frozen(_default_kernel(frozen(measure)))


@in_float64
def _default_kernel(measure: Measure) -> Kernel:
    whitens = _may_be_correlated(measure)
    found = moments(measure, full=whitens)
    deviations = _curvature_scales(measure, found) if isinstance(measure, Density) else found.deviations()
    units = jnp.where(deviations > 0, deviations, jnp.maximum(jnp.abs(found.mean), 1))
    rank = jnp.maximum((deviations > 0).sum(), 1)
    if isinstance(measure, Density | Scored):
        return IMQ(_STEIN * rank**0.5 * units)
    if whitens:
        variances, axes = jnp.linalg.eigh(found.spread / jnp.outer(units, units))
        variances = jnp.maximum(variances, 0)
        rank = jnp.maximum((variances / (variances + _THINNEST)).sum(), 1)
        # The symmetric root keeps each whitened coordinate nearest to its own.
        matrix = (axes * (variances + _THINNEST)[None] ** -0.5) @ axes.T / units[None]
    else:
        matrix = 1 / units
    kernel: Kernel = Multiscale(_LONGEST * rank**0.5 * (1 if whitens else units), jnp.array(_VARIANCES))
    kernel = Whitened(kernel, matrix, _LONGEST * rank**0.5 * units) if whitens else kernel
    if type(measure) in (GaussianMixture, Mixture):
        within = Moments(found.mean, components(measure)[1]).deviations()
        kernel += RBF(rank**0.5 * jnp.where(within > 0, within, units), _WITHIN)
    if type(measure) is Gaussian:
        rate = jnp.minimum(_FASTEST_GROWTH, _GROWTH / rank**0.5)
        kernel += Growing(found.mean, rate**0.5 * matrix, jnp.log(_GROWING) - rate * rank)
    costs = jnp.array([_MEANS, _SQUARES, _RADIUS]) / rank
    return kernel + Spread(found.mean, matrix, costs) if is_built_in(measure) else kernel


def _may_be_correlated(measure: Measure) -> bool:
    """And whether a linear map keeps it among the measures that have embeddings."""
    turns = all(type(part) in (Dirac, Empirical, Gaussian, GaussianMixture, Mixture) for part in measure.parts())
    is_diagonal = isinstance(measure, Gaussian) and measure.cov.ndim == 1
    return turns and not is_diagonal and 1 < measure.dim <= _MOST_WHITENED


def _curvature_scales(density: Density, seeds: Moments) -> Array:
    """The seeds may be few or far out, so the scales come from −∂² log p, wherever that is positive."""
    rows = density.points[:: -(-len(density.points) // _MOST_SEEDS)]
    curvatures = -jax.lax.map(lambda x: jnp.diagonal(jax.jacfwd(density.score)(x)), rows)
    typical = jnp.nanmedian(jnp.where(curvatures > 0, curvatures, jnp.nan), axis=0)
    return jnp.where(jnp.isfinite(typical), typical**-0.5, seeds.deviations())
