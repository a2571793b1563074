"""How far from the measure's mass a search may go.

Under a long kernel, far points with tiny weights are the cheapest way to mend a moment. The kernel is bounded and sees
no harm in them, but a user's function may overflow there.
"""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from herdjax.embeddings import Target
from herdjax.measures import Blend, Density, Measure
from herdjax.numerics.whitening import PrincipalAxes

_DEVIATIONS = 5.6  # along any standardised coordinate: a Gaussian has 2e-8 of its mass beyond, below the MMD's floor
_MARGIN = 1.0  # in standard deviations, past the farthest draw of a measure with longer tails
_THINNEST = 1e-10  # the variance of standardised draws below which a direction is rounding, and is left to the support
_DRAWS_PER_COLUMN = 8  # fewer cannot tell the correlations from noise


def scouting_draws(measure: Measure, key: Array, count: int) -> Array:
    """Draws, the last fifth of which give a mixture's light components as many chances as its heavy ones."""

    def weights(measure: Measure) -> list[Array]:
        return [part.weights for part in measure.parts() if isinstance(part, Blend)]

    extra = count // 5
    if not (weights(measure) and extra):
        return measure.draw(key, count)
    levelled = eqx.tree_at(weights, measure, replace_fn=jnp.sign)
    return jnp.vstack([measure.draw(key, count - extra), levelled.draw(key + 1, extra)])


class Region(NamedTuple):
    """A box in the standardised coordinates and, after them, the whitened ones."""

    centre: Array
    scales: Array
    root: Array  # from standardised to whitened coordinates; it has no columns if there are too few draws
    bounds: Array

    @classmethod
    def around(cls, target: Target, draws: Array, also: Array | None = None) -> Self:
        """The region of these draws of the measure, widened to hold `also`."""
        (count, dim), centre = draws.shape, draws.mean(0)
        # A Density's seeds need not show where its mass is.
        varies = (draws != draws[:1]).any(0) & (not isinstance(target.measure, Density))
        scales, root = jnp.where(varies, 1 / draws.std(0), 0), jnp.zeros((dim, 0))
        standard = (draws - centre[None]) * scales[None]
        if 1 < dim <= count / _DRAWS_PER_COLUMN:
            root = PrincipalAxes.of(standard.T @ standard / count).inverse_root(_THINNEST)
        region = cls(centre, scales, root, jnp.full(dim + root.shape[1], _DEVIATIONS))
        bounds = jax.vmap(region._distances)(draws).max(0) + _MARGIN
        if also is not None:
            bounds = jnp.maximum(bounds, jax.vmap(region._distances)(also).max(0))
        return region._replace(bounds=jnp.maximum(bounds, region.bounds))

    def _distances(self, point: Array) -> Array:
        standard = (point - self.centre) * self.scales
        return jnp.abs(jnp.hstack([standard, standard @ self.root]))

    def confine(self, point: Array) -> Array:
        """The point, pulled straight towards the centre until it is inside."""
        excess = (self._distances(point) / self.bounds).max()
        return jnp.where(excess > 1, self.centre + (point - self.centre) / excess, point)
