"""Kernel means at the pool's rows, for much less than a sum over all rows at each."""

import jax.numpy as jnp
from jax import Array

from herdjax.compression.sampling import Sample
from herdjax.kernels import Kernel
from herdjax.numerics.cholesky import Cholesky, nugget
from herdjax.numerics.tiles import weighted_sums


def pool_means(kernel: Kernel, rows: Array, masses: Array, sample: Sample, pool: int, landmarks: int) -> Array:
    """E k(x, Y) at the first `pool` rows of the sample.

    The sample's estimate is corrected by a control variate: its error is measured exactly at the first `landmarks`
    rows and interpolated to the others. What is left is the sampling error of the part of the kernel that the
    landmarks do not span, which is small in both senses at once.
    """
    sampled = rows[sample.indices]
    means = weighted_sums(kernel, sampled[:pool], sampled, sample.weights)
    if len(sampled) >= len(rows):
        return means
    points = sampled[:landmarks]
    errors = weighted_sums(kernel, points, rows, masses) - means[:landmarks]
    gram = kernel.reduce_tile(points, points, lambda values: values)
    factor = Cholesky.of(gram + jnp.diag(1e3 * nugget(kernel.diagonal(points), landmarks)), errors[None])
    return means + weighted_sums(kernel, sampled[:pool], points, factor.backward(factor.whitened)[0])
