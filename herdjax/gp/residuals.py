"""The error of a weighted sum Σ wᵢyᵢ, measured from the values and not from the kernel.

If the weights are a Gaussian process's, dropping point i and solving again moves the sum by exactly wᵢeᵢ, where eᵢ is
the error in predicting yᵢ from the other values. So Σ (wᵢeᵢ)² is the jackknife's variance, from one factorisation. For
equal weights, with the mean of the others as the prediction, it is the usual squared standard error.
"""

from statistics import NormalDist

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.gp.conditioning import Conditioned
from herdjax.gp.weights import Weighting, ridge_for
from herdjax.numerics.cholesky import nugget
from herdjax.numerics.padding import PADDING_NOISE

_Z = NormalDist().inv_cdf(0.975)


def first_copies(gram: Array) -> Array:
    """For each point, the first one that the kernel cannot tell from it, which is usually itself."""
    diagonal = jnp.diagonal(gram)
    sizes = diagonal[:, None] + diagonal[None]
    rows = jnp.arange(len(gram), dtype=jnp.int32)
    return jnp.where(sizes - 2 * gram <= nugget(sizes, len(gram)), rows[None], rows[:, None]).min(1)


def leave_one_out_shifts(gram: Array, noise: Array, weights: Array, values: Array, weighting: Weighting) -> Array:
    """wᵢeᵢ for each point and each column of `values`.

    Copies of a point would predict each other, so they are left out together, in the row of the first. Simplex weights
    are solved again on the points that have weight.
    """
    n, firsts = len(gram), first_copies(lax.stop_gradient(gram))

    def totals(each: Array) -> Array:
        return jax.ops.segment_sum(each, firsts, n)

    counts, weights = totals(jnp.ones(n)), totals(weights)
    used = weights > 0 if weighting == "simplex" else counts > 0
    counts = jnp.maximum(counts, 1)
    if weighting != "free":  # an offset would only add rounding
        values = values - values.mean(0, keepdims=True)
    values = totals(values) / counts[:, None]
    if weighting == "equal":
        residuals = values * (n / jnp.maximum(n - counts, 1))[:, None]
    else:
        unit = lax.stop_gradient(jnp.diagonal(gram).max()) + 1e-150
        ridge = ridge_for(jnp.diagonal(gram), totals(jnp.broadcast_to(noise, (n,))) / counts**2)
        covariance = gram / unit + jnp.diag(jnp.where(used, ridge / unit, PADDING_NOISE))
        residuals = Conditioned.on(covariance, zero_mean=weighting == "free").loo_residuals(values)
    can_predict = used.sum() > (weighting != "free")
    return jnp.where(used[:, None] & can_predict, weights[:, None] * residuals, 0)


def jackknife_variance(shifts: Array) -> Array:
    """The jackknife's squared error for each column, widened so that ± 1.96 of its root is Student's 95% interval.

    It is the variance Σ shifts² plus the squared bias (Σ shifts)², which shows where the outermost points are all
    predicted too high or too low. The degrees of freedom are Satterthwaite's, with each square's variance estimated
    from the squares: about the number of rows for normal shifts, and 1 where the sum rests on one shift.
    """
    squares = shifts**2
    total = squares.sum(0)
    is_positive = total > 1e-150
    shares = jnp.where(is_positive[None], squares, 1) / jnp.where(is_positive, total, 1)[None]
    freedom = jnp.clip(3 / (shares**2).sum(0) - 2, 1, max(len(shifts) - 1, 1))
    return (total + shifts.sum(0) ** 2) * _student_factor(freedom) ** 2


def _student_factor(freedom: Array) -> Array:
    """Student's 97.5% quantile over the normal one: Fisher's expansion, to second order in 1 / freedom."""
    return 1 + (_Z**2 + 1) / (4 * freedom) + (5 * _Z**4 + 16 * _Z**2 + 3) / (96 * freedom**2)
