"""How far from the measure's mass a search may go.

Under a long kernel, far points with tiny weights are the cheapest way to mend a moment. The kernel is bounded and sees
no harm in them, but a user's function may overflow there.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from herdjax.embeddings import Target
from herdjax.measures import Density

_DEVIATIONS = 5.6  # along any standardised coordinate: a Gaussian has 2e-8 of its mass beyond, below the MMD's floor
_MARGIN = 1.0  # in standard deviations, past the farthest draw of a measure with longer tails
_THINNEST = 1e-10  # the variance of standardised draws below which a direction is rounding, and is left to the support
_DRAWS_PER_COLUMN = 8  # fewer cannot tell the correlations from noise


class Region(NamedTuple):
    """A box in whitened coordinates."""

    centre: Array
    whitener: Array  # a matrix, or its diagonal
    bounds: Array

    @classmethod
    def around(cls, target: Target, draws: Array) -> Self:
        centre, varies = draws.mean(0), (draws != draws[:1]).any(0)
        # A Density's seeds need not show where its mass is.
        whitener = jnp.where(varies & (not isinstance(target.measure, Density)), 1 / draws.std(0), 0)
        whitened = (draws - centre[None]) * whitener[None]
        if 1 < draws.shape[1] <= len(draws) / _DRAWS_PER_COLUMN:
            variances, axes = jnp.linalg.eigh(whitened.T @ whitened / len(draws))
            root = (axes * jnp.where(variances > _THINNEST, variances**-0.5, 0)[None]) @ axes.T
            whitener, whitened = root * whitener[None], whitened @ root
        return cls(centre, whitener, jnp.maximum(jnp.abs(whitened).max(0) + _MARGIN, _DEVIATIONS))

    def confine(self, point: Array) -> Array:
        """The point, pulled straight towards the centre until it is inside."""
        offset = point - self.centre
        whitened = self.whitener @ offset if self.whitener.ndim == 2 else self.whitener * offset
        excess = (jnp.abs(whitened) / self.bounds).max()
        return jnp.where(excess > 1, self.centre + offset / excess, point)
