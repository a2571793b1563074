"""Rules for Gaussians and boxes: the standard rule, moved and scaled."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.measures import Gaussian, Independent, Measure, Transformed, Uniform
from herdjax.measures.parametric import HALF_WIDTH, without_rounding
from herdjax.numerics import linalg
from herdjax.numerics.checks import is_sound, is_traced, typed_key
from herdjax.numerics.float64 import COARSEST_ROUNDING, in_float64, returns_float32
from herdjax.numerics.memory import require_memory
from herdjax.numerics.transforms import all_in_batch
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.rule import Rule
from herdjax.rules.standard import standard_columns

_NULL = 1e-5  # a column of a Cholesky factor of correlations that is shorter than this is only the jitter


def placed(affine_map: tuple[Any, Any, Any], x: Any) -> Any:
    """Rows of standard coordinates, through a measure's `affine_map`."""
    shift, scale, root = affine_map
    return shift[None] + scale[None] * (x if root is None else x @ root.T)


def affine_rule(measure: Measure, n: int, key: Any) -> Rule:
    is_normal = measure.normal_columns()
    if is_traced((measure, key)):
        x, weights = standard_columns(is_normal, n)
        shuffled = None if key is None else shuffle(is_normal, key)
        if isinstance(measure, Gaussian) and measure.cov.ndim == 2:
            return Rule(_coloured(measure.mean, measure.cov, x, shuffled, returns_float32()), weights, "simplex")
        return Rule(_placed(measure, x, shuffled, returns_float32()), weights, "simplex")
    with eager_float64():
        shift, scale, root = jax.device_get(_affine_map(measure))
    # A singular Gaussian needs a rule only for its own subspace.
    varies = scale > 0
    used = varies if root is None else np.linalg.norm(root[varies], axis=0) > _NULL
    n = n if used.any() else 1
    require_room(n, measure.dim)
    x = np.zeros((n, measure.dim))
    x[:, used], weights = host_columns(is_normal[used], n, key)
    return Rule(placed((shift, scale, root), x), weights, "simplex")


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


def nan_if_rounded(points: Array, float32_out: bool, deviations: Array | None = None) -> Array:
    """The points, with NaN for any coordinate whose spread the caller's precision cannot hold."""
    if not float32_out:
        return points
    held = lax.stop_gradient(points)
    spread = (held - held[:1]).std(0) if deviations is None else deviations
    return (
        points * jnp.where((spread > 0) & (COARSEST_ROUNDING * spread < 2.0**-24 * jnp.abs(held[0])), jnp.nan, 1)[None]
    )


def host_columns(is_normal: np.ndarray, n: int, key: Any) -> tuple[np.ndarray, np.ndarray]:
    """`standard_columns`, shuffled by a concrete key."""
    x, weights = standard_columns(is_normal, n)
    if key is None:
        return x, weights
    with eager_float64():
        order, signs = jax.device_get(shuffle(is_normal, key))
    return x[:, order] * signs, weights


@in_float64
def shuffle(is_normal: Any, key: Any) -> tuple[Array, Array]:
    """An order and signs for the columns. It keeps each one's kind, so the rule stays as good as it was."""
    ranks, flips = jax.random.uniform(typed_key(key), (2, len(is_normal)))
    places = jnp.argsort(jnp.argsort(is_normal.astype(int)))
    return jnp.argsort(is_normal.astype(float) + ranks)[places], jnp.where(flips < 0.5, -1.0, 1.0)


_affine_map = in_float64(lambda measure: measure.affine_map())


def turned(x: Array, shuffled: tuple[Array, Array] | None) -> Array:
    return x if shuffled is None else x[:, shuffled[0]] * shuffled[1][None]


@in_float64
def _placed(measure: Measure, x: Array, shuffled: Any, float32_out: bool) -> Array:
    shift, scale, root = measure.affine_map()
    return nan_if_rounded(placed((shift, scale, root), turned(x, shuffled)), float32_out, scale)


@in_float64
def _coloured(mean: Array, cov: Array, x: Array, shuffled: Any, float32_out: bool) -> Array:
    """The same for a covariance matrix, whose eigenvalues would double a filter step: only a doubt asks for them."""
    held = lax.stop_gradient(cov)
    pivots, x = jnp.diagonal(linalg.cholesky(held)), turned(x, shuffled)
    deviations = jnp.sqrt(jnp.diagonal(held))
    scales = jnp.outer(deviations, deviations)
    is_plain = (pivots > _NULL * deviations).all() & (abs(held - held.T) <= _NULL * scales).all()

    def carefully() -> Array:
        gaussian = Gaussian(mean, without_rounding(cov, jnp))
        return placed(gaussian.affine_map(), x) * jnp.where(is_sound(gaussian), 1, jnp.nan)

    points = lax.cond(all_in_batch(is_plain), lambda: mean[None] + x @ linalg.cholesky(cov).T, carefully)
    return nan_if_rounded(points, float32_out, deviations)
