"""An integral's estimate with its uncertainty."""

import functools
import numbers
import pickle
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from herdjax.numerics.checks import is_traced
from herdjax.numerics.display import brief


class Estimate(eqx.Module):
    """A mean and its standard deviation, as `expect`, `bq`, `integrate` and others return them. It is a pytree.

    `errors` breaks `std` down into named parts, and printing names the largest. An interval may be asymmetric, as a
    quantile's is. `std` then covers its longer side.

    `a - b` is the difference of two independent estimates, such as the log of a Bayes factor: their errors add in
    quadrature, name by name. A number or an array on either side is taken as exact.

    Attributes:
        mean: The estimate, with the structure and shape of one value of the function.
        std: Its standard deviation, in the same form. For a complex mean it is real: the root mean square of the
            error's modulus.

    Examples:
        >>> difference = hj.Estimate(5.0, 0.3) - hj.Estimate(2.0, 0.4)
        >>> print(f"{difference.mean:.1f} ± {difference.std:.1f}, from {difference.interval()[0]:.2f}")
        3.0 ± 0.5, from 2.02
    """

    __slots__ = ("_integrator",)  # in the instance's dict, it would change the pytree's structure
    __array_ufunc__ = None  # so that NumPy leaves `array - estimate` to `__rsub__`

    mean: Any
    std: Any
    _errors: dict[str, Any] | None = None
    _sides: tuple[Any, Any] | None = None  # the standard deviations below the mean and above it

    @staticmethod
    def from_errors(mean: Any, errors: Mapping[str, Any]) -> "Estimate":
        """The estimate with std = √Σ errors², for named standard deviations that each have the structure of `mean`."""
        if not isinstance(errors, Mapping) or not errors or not all(isinstance(name, str) for name in errors):
            raise TypeError("errors must be a dict of one or more named standard deviations, such as {'model': 0.1}.")
        for name, part in errors.items():
            _require_same_structure(mean, part, f"mean and errors[{name!r}]")
        return Estimate(mean, jax.tree.map(_in_quadrature, *errors.values()), dict(errors))

    @property
    def errors(self) -> dict[str, Any]:
        """Named standard deviations that add in quadrature to `std`. One that is not broken down is all "model"."""
        return dict(self._errors or {"model": self.std})

    def with_sides(self, below: Any, above: Any) -> "Estimate":
        """With an asymmetric interval, from the standard deviation on each side of the mean."""
        return Estimate(self.mean, self.std, self._errors, (below, above))

    def made_by(self, integrator: Any) -> "Estimate":
        """The same, with this as its `integrator`."""
        return estimate_by(integrator, self.mean, self.std, self._errors, self._sides)

    @property
    def integrator(self) -> Any:
        """The `Integrator` that made it, with all its runs, or None.

        It is no part of the pytree, so `jit` and `jax.tree.map` neither see it nor pass it on.
        """
        return getattr(self, "_integrator", None)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central interval that holds the truth with this probability.

        Args:
            level: Between 0 and 1.

        Returns:
            The lower end and the upper one, each shaped like `mean`. For a complex mean they are corners.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
        width = NormalDist().inv_cdf((1 + level) / 2)

        def end(sign: int, mean: Any, std: Any) -> Any:
            half = sign * width * std * (1 + 1j if np.iscomplexobj(mean) else 1)
            return _interval_centre(mean, half) + half

        below, above = self._sides or (self.std, self.std)
        return jax.tree.map(functools.partial(end, -1), self.mean, below), jax.tree.map(
            functools.partial(end, 1), self.mean, above
        )

    def __sub__(self, other: Any) -> "Estimate":
        return _difference(self, other)

    def __rsub__(self, other: Any) -> "Estimate":
        return _difference(other, self)

    def __reduce__(self) -> tuple[Any, ...]:
        integrator = self.integrator
        try:
            pickle.dumps(integrator)
        except (pickle.PicklingError, AttributeError, TypeError):  # its measure holds a lambda, or the like
            integrator = None
        return estimate_by, (integrator, self.mean, self.std, self._errors, self._sides)

    def __repr__(self) -> str:
        text = f"mean={brief(self.mean, digits=8)}, std={brief(self.std, digits=3)}"
        if self._sides is not None and _has_numbers(self):
            text += ", 95% from {} to {}".format(*(brief(end, digits=8) for end in self.interval()))
        if len(self.errors) > 1 and _has_numbers(self) and (leader := _leading_part(self)):
            text += f", mostly {leader}"
        return f"Estimate({text})"


def _stored_as(name: str) -> Any:
    """A stand-in for a class with fewer fields, by whose name pickles and exports hold an estimate. It loads as one."""
    kind = type(name, (), {"__new__": lambda _, *fields: estimate_by(None, *fields)})
    jax.tree_util.register_pytree_node(kind, lambda _: ((), None), lambda _, fields: estimate_by(None, *fields))
    _register_for_export(kind, name, None)
    return kind


def _register_for_export(kind: type, name: str, static: Any) -> None:
    jax.export.register_pytree_node_serialization(
        kind, serialized_name=f"herdjax.{name}", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: static
    )


_register_for_export(Estimate, "Estimate.2", jax.tree.structure(Estimate(0.0, 0.0)).node_data()[1])  # type: ignore[attr-defined]
_stored_as("Estimate")
ItemisedEstimate = _stored_as("ItemisedEstimate")


class Step(NamedTuple):
    """The estimate from the first n results of a study."""

    n: int
    mean: Any
    interval: tuple[Any, Any]


def estimate_by(integrator: Any, *fields: Any) -> Estimate:
    estimate = Estimate(*fields)
    object.__setattr__(estimate, "_integrator", integrator)
    return estimate


def _has_numbers(estimate: Estimate) -> bool:
    """False under a trace, and where `jax.tree.map` has put other things in their place."""
    leaves = jax.tree.leaves(estimate)
    return not is_traced(leaves) and all(isinstance(leaf, float) or eqx.is_inexact_array(leaf) for leaf in leaves)


def _leading_part(estimate: Estimate) -> str | None:
    """The one with the largest share of the variance, on average over the outputs. None if there is no error."""
    table = np.array([np.concatenate([*map(np.ravel, jax.tree.leaves(part)), []]) for part in estimate.errors.values()])
    with np.errstate(invalid="ignore"):
        shares = np.nansum(np.where(np.isinf(table), 1, table / np.hypot.reduce(table)) ** 2, axis=1)
    return list(estimate.errors)[shares.argmax()] if shares.any() else None


def _interval_centre(mean: Any, half_width: Any) -> Any:
    """The mean, or zero if the interval is unbounded: a log evidence can be −∞ ± ∞, and ∞ − ∞ is NaN."""
    if isinstance(mean, jax.Array):
        return jnp.where(jnp.isinf(half_width), 0, mean)
    return 0.0 if isinstance(mean, float) and np.isinf(half_width) else mean


def _in_quadrature(*parts: Any) -> Any:
    """√Σ parts², whose gradient is zero where all parts are. NumPy's numbers stay in NumPy, and so in float64."""
    if len(parts) == 1:
        return parts[0]
    if not any(isinstance(part, jax.Array) for part in parts):
        return functools.reduce(np.hypot, parts)
    return _jax_in_quadrature(parts)


@functools.partial(jax.jit, inline=True)
def _jax_in_quadrature(parts: tuple[Any, ...]) -> jax.Array:
    # The squares are taken in units of the largest part, where they neither overflow nor underflow.
    stack = jnp.stack(jnp.broadcast_arrays(*parts))
    largest = jax.lax.stop_gradient(jnp.abs(stack).max(0))
    is_ordinary = (largest > 0) & jnp.isfinite(largest)
    ratios = jnp.where(is_ordinary[None], stack, 1) / jnp.where(is_ordinary, largest, 1)[None]
    return jnp.where(is_ordinary, jnp.where(is_ordinary, largest, 1) * jnp.sqrt((ratios**2).sum(0)), largest)


def _difference(first: Any, second: Any) -> Estimate:
    estimates = [side for side in (first, second) if isinstance(side, Estimate)]

    def mean_of(side: Any) -> Any:
        if isinstance(side, Estimate):
            return side.mean
        if isinstance(side, numbers.Number) or eqx.is_array(side):
            return jax.tree.map(lambda _: side, estimates[0].mean)
        return side

    means = mean_of(first), mean_of(second)
    if not all(hasattr(leaf, "__sub__") for leaf in jax.tree.leaves(means)):
        return NotImplemented
    _require_same_structure(*means, "The two sides of a difference")
    with np.errstate(invalid="ignore"):  # two log evidences of −∞ differ by NaN ± ∞
        mean = jax.tree.map(lambda a, b: a - b, *means)

    def combined(leaf: Any, *parts: Any) -> Any:
        std = _in_quadrature(*parts)
        if np.shape(std) == np.shape(leaf):
            return std
        return (jnp if isinstance(std, jax.Array) else np).broadcast_to(std, np.shape(leaf))

    names = dict.fromkeys(name for each in estimates for name in each.errors)
    errors = {
        name: jax.tree.map(combined, mean, *(each.errors[name] for each in estimates if name in each.errors))
        for name in names
    }
    if all(each._errors is None for each in estimates):
        difference = Estimate(mean, errors["model"])
    else:
        difference = Estimate.from_errors(mean, errors)
    if all(each._sides is None for each in estimates):
        return difference
    # What lies above the second lies below the difference.
    sides = [
        (side._sides or (side.std, side.std))[::order]
        for side, order in ((first, 1), (second, -1))
        if isinstance(side, Estimate)
    ]
    return difference.with_sides(*(jax.tree.map(combined, mean, *own) for own in zip(*sides, strict=True)))


def _require_same_structure(first: Any, second: Any, names: str) -> None:
    one, other = jax.tree.structure(first), jax.tree.structure(second)
    if one != other:  # type: ignore[operator]
        raise ValueError(f"{names} must have the same structure, not {one} and {other}.")
