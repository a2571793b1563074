"""Rules for Gaussians and boxes: the standard rule, moved and scaled."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.measures import Gaussian, Independent, Measure, Transformed, Uniform
from herdjax.measures.parametric import HALF_WIDTH, without_rounding
from herdjax.numerics import linalg
from herdjax.numerics.arrays import namespace
from herdjax.numerics.checks import is_sound, is_traced
from herdjax.numerics.float64 import in_float64, nan_if_rounded, on_host_unless_traced, returns_float32
from herdjax.numerics.memory import require_memory
from herdjax.numerics.transforms import all_in_batch
from herdjax.quadrature.rule import Rule
from herdjax.rules.standard import standard_columns

_NULL = 1e-5  # a column of a Cholesky factor of correlations that is shorter than this is only the jitter


def placed(affine_map: tuple[Any, Any, Any], x: Any) -> Any:
    """Rows of standard coordinates, through a measure's `affine_map`."""
    shift, scale, root = affine_map
    return shift[None] + scale[None] * (x if root is None else x @ root.T)


def affine_rule(measure: Measure, n: int) -> Rule:
    used = varying_columns(measure)
    n = n if used.any() else 1
    require_room(n, measure.dim)
    x, weights = standard_columns(measure.normal_columns()[used], n)
    return Rule(from_standard(measure, x, used, returns_float32()), weights, "simplex")


def varying_columns(measure: Measure) -> np.ndarray:
    """The standard coordinates that need a rule: for a concrete singular Gaussian, only those of its subspace."""
    if is_traced(measure):
        return np.full(measure.dim, True)
    _, scale, root = on_host_unless_traced(_affine_map, measure)
    return scale > 0 if root is None else np.linalg.norm(root[scale > 0], axis=0) > _NULL


def from_standard(measure: Measure, x: Any, used: np.ndarray, float32_out: bool = False) -> Any:
    """The points for rows that hold the `used` standard coordinates. `float32_out` is that of `nan_if_rounded`."""
    if not used.all():
        x = namespace(x).pad(x, ((0, 0), (1, 0)))[:, used * used.cumsum()]
    if not is_traced(measure):
        affine_map = on_host_unless_traced(_affine_map, measure)
        return _placed(affine_map, x, float32_out) if is_traced(x) else placed(affine_map, x)
    if isinstance(measure, Gaussian) and measure.cov.ndim == 2:
        return _coloured(measure.mean, measure.cov, x, float32_out)
    return _placed(_affine_map(measure), x, float32_out)


def with_traced_parts_mapped(measure: Measure) -> Measure:
    """The same product, with each traced Gaussian or box as a transform of its standard coordinates."""

    def is_factor(node: Any) -> bool:
        return isinstance(node, Measure) and not isinstance(node, Independent)

    def as_transformed(factor: Any) -> Any:
        if not (is_traced(factor) and factor.is_affine):
            return factor
        standard = (Gaussian() if each else Uniform(-HALF_WIDTH, HALF_WIDTH) for each in factor.normal_columns())
        affine_map = _affine_map(factor)
        return Transformed(Independent(*standard), lambda x: placed(affine_map, x[None])[0])

    return jax.tree.map(as_transformed, measure, is_leaf=is_factor)


def require_room(n: int, dim: int) -> None:
    require_memory(4 * n * dim, f"A rule of {n} points", "Ask for fewer points")


_affine_map = in_float64(lambda measure: measure.affine_map())


@in_float64
def _placed(affine_map: tuple[Array, Array, Array | None], x: Array, float32_out: bool) -> Array:
    return nan_if_rounded(placed(affine_map, x), float32_out, affine_map[1])


@in_float64
def _coloured(mean: Array, cov: Array, x: Array, float32_out: bool) -> Array:
    """The same for a covariance matrix, whose eigenvalues would double a filter step: only a doubt asks for them."""
    held = lax.stop_gradient(cov)
    pivots = jnp.diagonal(linalg.cholesky(held))
    deviations = jnp.sqrt(jnp.diagonal(held))
    scales = jnp.outer(deviations, deviations)
    is_plain = (pivots > _NULL * deviations).all() & (abs(held - held.T) <= _NULL * scales).all()

    def carefully() -> Array:
        gaussian = Gaussian(mean, without_rounding(cov, jnp))
        return placed(gaussian.affine_map(), x) * jnp.where(is_sound(gaussian), 1, jnp.nan)

    points = lax.cond(all_in_batch(is_plain), lambda: mean[None] + x @ linalg.cholesky(cov).T, carefully)
    return nan_if_rounded(points, float32_out, deviations)
