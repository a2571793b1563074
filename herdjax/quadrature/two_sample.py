"""The squared MMD between two samples, as a loss (Gretton et al., "A kernel two-sample test", 2012).

For n rows x and m rows y, the unbiased estimate of MMD² between their distributions is

    Σ_{i≠j} k(xᵢ, xⱼ) / n(n − 1) + Σ_{i≠j} k(yᵢ, yⱼ) / m(m − 1) − 2 Σᵢⱼ k(xᵢ, yⱼ) / nm.

With the terms i = j kept, and n² and m² below the first two sums, it is MMD² between the samples themselves.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike

from herdjax.kernels import RBF, Kernel
from herdjax.kernels.float32 import suits_float32, with_float32_tiles
from herdjax.measures import Measure
from herdjax.numerics.checks import as_points, require_finite, require_valid
from herdjax.numerics.float64 import in_callers_precision, in_float64
from herdjax.numerics.gradients import Gradients, Wanted, value_and_gradients, with_gradients
from herdjax.numerics.totals import Side, cross_total, own_total
from herdjax.quadrature.rule import Rule
from herdjax.tables.labels import aligned_axes

_MEDIAN_PAIRS = 2048  # their median is within a few percent of that of all pairs


def mmd_squared(kernel: Kernel | None, x: ArrayLike, y: ArrayLike, *, unbiased: bool = True) -> Array:
    """MMD² = E k(X, X′) + E k(Y, Y′) − 2 E k(X, Y), from a sample of each.

    It works under `jit`, `vmap` and derivatives of any order, in the rows and in the kernel. The value and its gradient
    take one pass over the pairs, and memory is linear in the rows. Use `mmd` for weights, for a distribution, or to
    measure an MMD below 1e-3 on float32 rows.

    Args:
        kernel: Any kernel, or None for an RBF whose lengthscale is the median distance between distinct rows of both
            samples together, from at most 2,048 pairs. Derivatives hold that lengthscale fixed.
        x: n rows, of shape (n, d), or (n,) in one dimension.
        y: m rows of the same dimension.
        unbiased: Whether to leave out each row's pair with itself. The estimate is then unbiased for independent draws,
            may be negative, and needs two rows on each side. Otherwise it is the square of
            `mmd(kernel, Empirical(y), x)`.

    Returns:
        A scalar. If both samples are float32 and the kernel supports it, the work is in float32, and the result is
        within 1e-6 · k(x, x) plus 1e-4 of itself. Otherwise the work is in float64.

    Examples:
        >>> print(hj.mmd_squared(hj.RBF(1.0), [0.0, 0.0], [9.0, 9.0]))
        2.0

    References:
        Gretton, Borgwardt, Rasch, Schölkopf and Smola, "A kernel two-sample test" (2012).
    """
    if not isinstance(kernel, Kernel | None):
        raise TypeError(
            "The first argument must be a kernel, such as hj.RBF(1.0), or None for an RBF of the median distance; not "
            f"{type(kernel)}."
        )
    if not isinstance(unbiased, bool | np.bool_):
        raise TypeError(
            f"unbiased selects a formula, so it must be True or False and cannot be traced; not {unbiased!r}."
        )
    xs, ys = _as_sample(x, "x", unbiased), _as_sample(aligned_axes(y, x, "y", "x", rows=False), "y", unbiased)
    if xs.shape[1] != ys.shape[1]:
        raise ValueError(f"x and y must have the same number of columns, not shapes {xs.shape} and {ys.shape}.")
    if kernel is not None:
        require_valid(kernel)
        kernel.check_dimension(xs.shape[1])
    is_narrow = suits_float32(RBF() if kernel is None else kernel, xs, ys)
    value, both = _IN_FLOAT32 if is_narrow else _IN_FLOAT64
    options: dict[str, Any] = {"unbiased": bool(unbiased), "is_narrow": is_narrow}
    return with_gradients(functools.partial(value, **options), functools.partial(both, **options), kernel, xs, ys)


def _as_sample(rows: Any, name: str, unbiased: bool) -> Any:
    if isinstance(rows, Measure | Rule):
        raise TypeError(f"{name} must be an array of rows. For a measure or weighted points, use hj.mmd.")
    points = as_points(rows, name, keeps_float32=True)
    if unbiased and len(points) < 2:
        raise ValueError(f"The unbiased estimate needs two or more rows, but {name} has one. Pass unbiased=False.")
    require_finite(points, name)
    return points


def _estimate(kernel: Kernel | None, xs: Array, ys: Array, *, unbiased: bool, is_narrow: bool) -> Array:
    # XLA would take seconds to fold the pairs of a sample that the caller's jit closes over.
    xs, ys = lax.optimization_barrier(xs), lax.optimization_barrier(ys)
    if is_narrow:
        xs, ys = xs.astype(jnp.float32), ys.astype(jnp.float32)  # from half precision
    kernel = RBF(_median_distance(jnp.vstack([xs, ys]))) if kernel is None else kernel
    kernel = with_float32_tiles(kernel) if is_narrow else kernel
    return kernel.by_terms(lambda term: _of_term(term, xs, ys, unbiased))


def _of_term(kernel: Kernel, xs: Array, ys: Array, unbiased: bool) -> Array:
    def own_mean(rows: Array) -> Array:
        left_out = kernel.diagonal(rows).sum() if unbiased else 0
        return (own_total(kernel, Side(rows)) - left_out) / float(len(rows) * (len(rows) - unbiased))

    return own_mean(xs) + own_mean(ys) - 2 * cross_total(kernel, Side(xs), Side(ys)) / float(len(xs) * len(ys))


def _median_distance(rows: Array) -> Array:
    """Of the pairs that differ, since most may be equal in discrete data. It is 1 if there are none."""
    rows, count = lax.stop_gradient(rows), len(rows)
    if count * (count - 1) // 2 <= _MEDIAN_PAIRS:
        first, second = np.triu_indices(count, 1)
    else:
        first, second = np.random.default_rng(0).integers(count, size=(2, _MEDIAN_PAIRS))
    differences = rows[first] - rows[second]
    sizes = jnp.abs(differences).max(1)  # squares in the data's own units could overflow
    distances = sizes * jnp.linalg.norm(differences / sizes[:, None], axis=1)  # NaN for equal rows
    return jnp.where(sizes.any(), jnp.nanmedian(distances), 1)


def _estimate_and_gradients(wanted: Wanted, *args: Any, **options: Any) -> tuple[Array, Gradients]:
    return value_and_gradients(functools.partial(_estimate, **options), wanted, *args)


_IN_FLOAT64 = in_float64(_estimate), in_float64(_estimate_and_gradients)
_IN_FLOAT32 = in_callers_precision(_estimate), in_callers_precision(_estimate_and_gradients)
