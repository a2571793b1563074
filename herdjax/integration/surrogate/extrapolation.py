"""How far a point lies beyond the runs or inside a failing region, where a model's own variance is too small."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.gp.conditioning import TINY
from herdjax.integration.posterior import Posterior
from herdjax.integration.spaces import IndependentSpace
from herdjax.measures.charts import LAST_DEVIATE


class Extent(NamedTuple):
    """What the runs cover, in the coordinates."""

    ends: Any  # of each coordinate's support or spline, or of the runs where they go further
    spread: Any
    runs: Any
    failed: Any  # None unless they mark a region

    @classmethod
    def of(cls, posterior: Posterior) -> Self:
        space, failed = posterior.space, posterior.unseen.failed
        runs = posterior.unseen.coordinates
        ends = np.outer([-1, 1], np.full(space.dim, 1 / TINY))
        if isinstance(space, IndependentSpace):
            reach = np.vstack([runs, space.from_normal(np.outer([-1, 1], np.full(space.dim, LAST_DEVIATE)))])
            ends = np.where([chart.is_periodic for chart in space.owners], ends, [reach.min(0), reach.max(0)])
        if not (len(failed) and posterior.unseen.doubtful_mass):
            return cls(ends, space.spread, None, None)
        return cls(ends, space.spread, runs, failed)

    def squared_doubt(self, coordinates: Array) -> Array:
        """0 among the runs, and 1 at a failure or a standard deviation past the ends."""
        squares = (((coordinates - coordinates.clip(self.ends[:1], self.ends[1:])) / self.spread[None]) ** 2).sum(1)
        if self.failed is None:
            return squares
        to_run, to_failure = (
            (((coordinates[:, None] - each[None]) / self.spread[None, None]) ** 2).sum(2).min(1)
            for each in (self.runs, self.failed)
        )
        return squares + (jnp.maximum(to_run - to_failure, 0) / (to_run + to_failure + TINY)) ** 2
