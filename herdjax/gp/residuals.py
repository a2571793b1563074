"""The error of a weighted sum Σ wᵢyᵢ, measured from the values and not from the kernel.

If the weights are a Gaussian process's, dropping point i and solving again moves the sum by exactly wᵢeᵢ, where eᵢ is
the error in predicting yᵢ from the other values. So Σ (wᵢeᵢ)² is the jackknife's variance, from one factorisation. For
equal weights, with the mean of the others as the prediction, it is the usual squared standard error.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.gp.conditioning import Conditioned
from herdjax.gp.weights import Weighting, ridge_for
from herdjax.numerics.cholesky import nugget
from herdjax.numerics.padding import PADDING_NOISE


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
