"""Where no run can vouch for a prediction, however sure the model is."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.integration.posterior import Posterior
from herdjax.integration.spaces import IndependentSpace
from herdjax.measures.charts import LAST_DEVIATE

_UNBOUNDED = 1e308  # `in_float64` takes an infinity for a fault


class Extent(NamedTuple):
    """What the runs cover, in the coordinates."""

    ends: Any  # of the normal coordinates' splines, and of the levels. Outside a box a model's own doubt grows.
    spread: Any
    runs: Any
    failed: Any  # None unless they mark a region

    @classmethod
    def of(cls, posterior: Posterior) -> Self:
        space, failed = posterior.space, posterior.unseen.failed
        ends = np.outer([-1, 1], np.full(space.dim, _UNBOUNDED))
        for index, chart in enumerate(space.owners if isinstance(space, IndependentSpace) else ()):
            if (levels := getattr(chart, "values", None)) is not None:
                ends[:, index] = 0, len(levels) - 1
            elif chart.is_normal:
                ends[:, index] = -LAST_DEVIATE, LAST_DEVIATE
        if not (len(failed) and posterior.unseen.doubtful_mass):
            return cls(ends, space.spread, None, None)
        return cls(ends, space.spread, posterior.coordinates, failed)

    def squared_doubt(self, coordinates: Array) -> Array:
        """0 among the runs, and 1 at a failure or a unit past the ends."""
        squares = ((coordinates - coordinates.clip(self.ends[:1], self.ends[1:])) ** 2).sum(1)
        if self.failed is None:
            return squares
        to_run, to_failure = (
            (((coordinates[:, None] - each[None]) / self.spread[None, None]) ** 2).sum(2).min(1)
            for each in (self.runs, self.failed)
        )
        return squares + (jnp.maximum(to_run - to_failure, 0) / (to_run + to_failure + 1e-300)) ** 2
