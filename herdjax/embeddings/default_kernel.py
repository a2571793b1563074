"""The kernel that stands for `None`. It depends on the measure alone, and follows its units and correlations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from herdjax.embeddings.scale_free import Growing, Multiscale, Spread, Whitened
from herdjax.embeddings.stein import Stein
from herdjax.embeddings.widths import widths
from herdjax.kernels import IMQ, RBF, Kernel
from herdjax.measures import Density, Dirac, Empirical, Gaussian, GaussianMixture, Measure, Mixture, Scored
from herdjax.measures.samples import with_padded_rows
from herdjax.numerics import linalg
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.moments import Moments
from herdjax.numerics.padding import LONGEST_PAIRED
from herdjax.numerics.transforms import frozen
from herdjax.numerics.whitening import PrincipalAxes

# Lengthscales are in standard deviations times √d, which is about the distance from a draw to the centre. These were
# set on the tuning functions of benchmarks/cubature.
_LONGEST, _VARIANCES = 1.4, (10.0, 0.4, 0.03)  # the first RBF's lengthscale, which then halves; and their variances
_MEANS, _SQUARES, _RADIUS = 0.3, 0.03, 0.3  # d times the cost of a squared error in E z, E z² and E |z|²
_WITHIN = 0.1  # the variance of the RBFs on the scales of a mixture's components
_CORE = (0.1, 0.05, 0.02)  # the variances of RBFs at the width of the rows' dense core, its half and its quarter
_ATOM = 0.01  # the width that stands for zero, as a share of the widest
_FASTEST_GROWTH, _GROWTH = 0.4, 1.5  # c in the growing term exp(c z·z′) is the second over √d, and at most the first
_GROWING = 0.015  # that term's variance at a typical draw, where |z|² = d
_STEIN = 1.0  # the lengthscale of the IMQ
_CAN_TURN = Dirac, Empirical, Gaussian, GaussianMixture, Mixture  # a rotated box has no embedding
_ROWS_PER_COLUMN = 4  # with fewer, the rows' correlations are mostly chance
_THINNEST = 1e-6  # the variance below which a direction of the correlations is not stretched further
_MOST_WHITENED = 256  # dimensions
_MOST_SEEDS = 32  # at which a density's curvature is taken


def default_kernel(measure: Measure) -> Kernel:
    """It acts on sites, so with scores it is the whole Stein kernel. Under a trace it is a constant."""
    build = _stein_kernel if measure.has_scores else _plain_kernel
    return frozen(build(with_padded_rows(frozen(measure), LONGEST_PAIRED), _may_be_correlated(measure)))


class _Scaling(NamedTuple):
    mean: Array
    units: Array  # standard deviations, or a harmless length for a constant
    matrix: Array  # that whitens; a vector stands for a diagonal one
    rank: Array  # the number of directions that vary, which stands for d


def _scaling(found: Moments) -> _Scaling:
    """The map to whitened coordinates, and their number.

    A principal axis of variance v counts as v / (v + `_THINNEST`) of a dimension, so the rank does not jump where
    rounding decides whether a direction is flat.
    """
    deviations = found.deviations()
    units = jnp.where(deviations > 0, deviations, jnp.maximum(jnp.abs(found.mean), 1))
    if found.spread.ndim == 1:
        return _Scaling(found.mean, units, 1 / units, jnp.maximum((deviations > 0).astype(float).sum(), 1))
    axes = PrincipalAxes.of(found.spread / jnp.outer(units, units))
    stretches = 1 / (jnp.abs(axes.variances) + _THINNEST)
    # The symmetric root keeps each whitened coordinate nearest to its own.
    matrix = axes.stretch(jnp.sqrt(stretches)) / units[None]
    return _Scaling(found.mean, units, matrix, jnp.maximum(jnp.abs(axes.variances) @ stretches, 1))


@in_float64
def _plain_kernel(measure: Measure, may_be_correlated: bool) -> Kernel:
    """For a measure without scores: a sum of up to four terms, each against one way in which a rule can be poor.

    1. RBFs at three scales of the whole measure, for smooth functions and then finer detail.
    2. For mixtures and rows, RBFs as narrow as the places where the mass lies, which the overall spread may hide.
    3. For a Gaussian, a kernel that grows outwards, so that far points are costly. Only there has it an embedding.
    4. Linear and quadratic features, for the mean and the spread, wherever the exact moments are known.
    """
    pooled = measure.moments(full=may_be_correlated)
    mean, units, matrix, rank = _scaling(pooled)
    longest, variances = _LONGEST * rank**0.5, jnp.array(_VARIANCES)
    kernel: Kernel = Multiscale(longest * units, variances)
    if matrix.ndim == 2 and all(type(part) in _CAN_TURN for part in measure.parts()):
        kernel = Whitened(Multiscale(longest, variances), matrix, longest * units)
    if any(type(part) in (Empirical, GaussianMixture, Mixture) for part in measure.parts()):
        found = widths(measure)
        widest = jnp.where(found[-1] > 0, found[-1], units)
        atom = jnp.where(pooled.deviations() > 0, _ATOM * widest, units)
        for width in found:  # a mixture has three widths; rows have one, which may hide narrower mass
            length = rank**0.5 * jnp.where(width > 0, width, atom)
            kernel += RBF(length, _WITHIN / len(found)) if len(found) > 1 else Multiscale(length, jnp.array(_CORE))
    if type(measure) is Gaussian:
        rate = jnp.minimum(_FASTEST_GROWTH, _GROWTH / rank**0.5)
        kernel += Growing(mean, rate**0.5 * matrix, jnp.log(_GROWING) - rate * rank)
    costs = jnp.array([_MEANS, _SQUARES, _RADIUS]) / rank
    return kernel + Spread(mean, matrix, costs) if measure.has_exact_moments else kernel


@in_float64
def _stein_kernel(measure: Density | Scored, may_be_correlated: bool) -> Kernel:
    """That of an IMQ in whitened coordinates, where a score is multiplied by the inverse of the transposed matrix."""
    found = measure.moments(full=may_be_correlated)
    _, units, matrix, rank = _scaling(_laplace(measure, found) if isinstance(measure, Density) else found)
    if matrix.ndim == 1:
        on_sites = jnp.concatenate([matrix, units])
    else:
        on_sites = block_diag(matrix, linalg.inv(matrix * units[None]).T * units[None])
    return Whitened(Stein(IMQ(_STEIN * rank**0.5)), on_sites, _STEIN * rank**0.5 * units)


def _may_be_correlated(measure: Measure) -> bool:
    if isinstance(measure, Empirical | Scored) and len(measure.points) < _ROWS_PER_COLUMN * measure.dim:
        return False
    is_product = measure.cuts() == set(range(1, measure.dim))
    return not is_product and measure.dim <= _MOST_WHITENED


def _laplace(density: Density, seeds: Moments) -> Moments:
    """The seeds may be few or far out, so the spread comes from −∇² log p, wherever it curves down."""
    rows = density.points[:: -(-len(density.points) // _MOST_SEEDS)]

    def curvatures(x: Array) -> tuple[Array, Array | None]:
        hessian = -jax.jacfwd(density.score)(x)
        roots = jnp.sqrt(jnp.where(jnp.diagonal(hessian) > 0, jnp.diagonal(hessian), jnp.nan))
        return roots, jnp.clip(hessian / jnp.outer(roots, roots), -1, 1) if seeds.spread.ndim == 2 else None

    roots, ties = jax.lax.map(curvatures, rows)
    scales = 1 / jnp.nanmedian(roots, axis=0)
    scales = jnp.where(jnp.isfinite(scales), scales, seeds.deviations())
    if ties is None:
        return Moments(seeds.mean, scales**2)
    values, axes = linalg.eigh(jnp.where(jnp.eye(density.dim, dtype=bool), 1, jnp.nan_to_num(ties).mean(0)))
    # Along a direction that does not curve down, nothing suggests a wider spread than that of one coordinate.
    values = jnp.where(values > _THINNEST, values, 1)
    return Moments(seeds.mean, (axes / values[None]) @ axes.T * jnp.outer(scales, scales))
