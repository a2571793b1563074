"""An integral's estimate with its uncertainty."""

from statistics import NormalDist
from typing import Any

import equinox as eqx
import jax

from herdjax.numerics.display import brief


class Estimate(eqx.Module):
    """A posterior mean and standard deviation. Both have the structure and shape of one value of the integrand."""

    mean: Any
    std: Any

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The ends of the central interval that holds this share of the posterior."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
        width = NormalDist().inv_cdf((1 + level) / 2)
        low = jax.tree.map(lambda mean, std: mean - width * std, self.mean, self.std)
        return low, jax.tree.map(lambda mean, std: mean + width * std, self.mean, self.std)

    def __repr__(self) -> str:
        return f"Estimate(mean={brief(self.mean, digits=8)}, std={brief(self.std, digits=3)})"
