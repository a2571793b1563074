"""Weighted rows, and their mean and covariance, in NumPy on the host or in JAX inside compiled code."""

from typing import Any, NamedTuple

import jax.numpy as jnp

_ROUNDING = 1e-14  # of a constant's size: the standard deviation that summing may give it


class Sample(NamedTuple):
    points: Any
    masses: Any  # they sum to 1


class Moments(NamedTuple):
    mean: Any
    spread: Any  # the variances, or the covariance matrix

    @classmethod
    def of(cls, mean: Any, spread: Any, full: bool, xp: Any) -> "Moments":
        """With the whole matrix if `full`, whichever form `spread` has."""
        spread = xp.asarray(spread, float)
        return cls(xp.asarray(mean, float), spread if (spread.ndim == 2) == full else xp.diag(spread))

    def deviations(self, xp: Any = jnp) -> Any:
        """Standard deviations, exactly zero for a constant coordinate."""
        deviations = xp.sqrt(self.spread if self.spread.ndim == 1 else xp.diagonal(self.spread))
        return xp.where(deviations > _ROUNDING * xp.abs(self.mean), deviations, 0)


def pooled(rows: Any, weights: Any, *, full: bool = False, xp: Any = jnp) -> Moments:
    """Those of weighted rows."""
    rows = xp.asarray(rows, float)
    masses = xp.ones_like(rows[:, 0]) if weights is None else xp.asarray(weights, float)
    masses = masses / masses.sum()
    mean = masses @ rows
    mean = mean + masses @ (rows - mean[None])  # a second pass makes a constant's mean exact
    offsets = rows - mean[None]
    return Moments(mean, (offsets * masses[:, None]).T @ offsets if full else masses @ offsets**2)
