"""An integral's estimate with its uncertainty."""

import pickle
from statistics import NormalDist
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from herdjax.numerics.display import brief


class Estimate(eqx.Module):
    """A posterior mean and standard deviation. Both have the structure and shape of one value of the integrand."""

    __slots__ = ("_integrator",)  # in the instance's dict, it would change the pytree's structure

    mean: Any
    std: Any

    @property
    def integrator(self) -> Any:
        """The `Integrator` that made it, with all its runs, or None.

        It is no part of the pytree, so `jit` and `jax.tree.map` neither see it nor pass it on.
        """
        return getattr(self, "_integrator", None)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The ends of the central interval that holds this share of the posterior: corners, for a complex mean."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
        width = NormalDist().inv_cdf((1 + level) / 2)
        half = jax.tree.map(
            lambda mean, std: width * std * (1 + 1j if np.iscomplexobj(mean) else 1), self.mean, self.std
        )
        low = jax.tree.map(lambda mean, half: mean - half, self.mean, half)
        return low, jax.tree.map(lambda mean, half: half if _is_minus_inf(mean) else mean + half, self.mean, half)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.integrator)
        except (pickle.PicklingError, AttributeError, TypeError):  # its measure holds a lambda, or the like
            return Estimate, (self.mean, self.std)
        return estimate_by, (self.integrator, self.mean, self.std)

    def __repr__(self) -> str:
        return f"Estimate(mean={brief(self.mean, digits=8)}, std={brief(self.std, digits=3)})"


class Step(NamedTuple):
    """The estimate from the first n results of a study."""

    n: int
    mean: Any
    interval: tuple[Any, Any]


def _is_minus_inf(mean: Any) -> bool:
    """As the log of an evidence can be, whose error is then infinite."""
    return isinstance(mean, float) and mean == -np.inf


def estimate_by(integrator: Any, mean: Any, std: Any) -> Estimate:
    estimate = Estimate(mean, std)
    object.__setattr__(estimate, "_integrator", integrator)
    return estimate
