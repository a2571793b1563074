"""A summary's kernel Stein discrepancy, which `quality` gives on request.

Its square is Σᵢⱼ wᵢwⱼ kₚ(xᵢ, xⱼ), where the Stein kernel kₚ is built from the scores and has mean zero under their
density. The base kernel is the inverse multiquadric, as in Gorham and Mackey, "Measuring sample quality with kernels"
(2017).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.compression.sampling import SORTED_ROWS, sample_distinct, sample_quantiles
from herdjax.compression.scaling import Scaling
from herdjax.compression.table import Table
from herdjax.embeddings.stein import Stein
from herdjax.kernels import IMQ
from herdjax.measures import Scored
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.tiles import weighted_sums
from herdjax.stein.identities import NORMAL_IQR


@in_float64
def squared_stein_discrepancies(table: Table, indices: Array, weights: Array) -> Array:
    """The summary's KSD², and its mean for as many rows drawn with replacement.

    The base kernel is IMQ(√(2d)), in standard units.
    """
    measure = table.measure()
    assert isinstance(measure, Scored)
    rows, masses = measure.points, measure.masses()
    sample = sample_distinct(rows, masses, masses, SORTED_ROWS, jnp.uint64(1))
    # Burn-in inflates a standard deviation without limit, so a column's unit comes from its quartiles if they differ.
    lower, upper = sample_quantiles(rows, sample, np.array([0.25, 0.75]))[:, None]
    unit = jnp.where(upper > lower, (upper - lower) / NORMAL_IQR, Scaling.of(rows, masses).spreads[None])
    # A constant column gets a huge lengthscale, so that it adds nothing to the divergence.
    kernel = Stein(IMQ(jnp.where(unit[0] > 0, jnp.sqrt(2.0 * jnp.maximum(jnp.sum(unit > 0), 1)), 1e30)))

    def sites(indices: Array) -> Array:
        points = (take_rows(rows, indices) - lower) / jnp.where(unit > 0, unit, jnp.inf)
        return jnp.hstack([points, take_rows(measure.scores, indices) * unit])

    chosen, sampled = sites(indices), sites(sample.indices)
    diagonal = kernel.diagonal(sampled)
    # Among all the rows a pair is the same row with probability Σ mass², which the sample's own pairs overstate.
    overstated = sample.weights * (sample.weights - sample.mass) @ diagonal
    pairs = sample.weights @ weighted_sums(kernel, sampled, sampled, sample.weights) - overstated
    # Of the n² pairs of n draws, n are a draw with itself.
    random = pairs + (sample.weights @ diagonal - pairs) / len(indices)
    return jnp.stack([weights @ weighted_sums(kernel, chosen, chosen, weights), random])
