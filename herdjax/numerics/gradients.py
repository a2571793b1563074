"""Scalar functions whose gradient is best found along with their value.

Reverse mode would run a loop over tiles twice, since no tile is kept. A function that adds up its gradient as it goes
needs one pass, and its derivative in any direction is then an inner product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from herdjax.numerics.unstable import is_traced

Wanted = tuple[bool, ...]  # for each leaf of the arguments, whether its gradient is
Gradients = list[Any]  # for each leaf, or None where it is not wanted


def value_and_gradients(function: Callable[..., Array], wanted: Wanted, *args: Any) -> tuple[Array, Gradients]:
    """`jax.value_and_grad` in some leaves of the arguments."""
    leaves, structure = jax.tree.flatten(args)
    return jax.value_and_grad(lambda some: function(*jax.tree.unflatten(structure, _merged(some, leaves))))(
        _only(leaves, wanted)
    )


def with_gradients(value: Callable[..., Array], both: Callable[..., tuple[Array, Gradients]], *args: Any) -> Array:
    """`value(*args)`, differentiated by `both(wanted, *args)`. Higher derivatives are those of `both`."""
    leaves, structure = jax.tree.flatten(args)
    traced = list(map(is_traced, leaves))
    concrete = _only(leaves, [not each for each in traced])  # as operands, float64 host arrays would be rounded

    @jax.custom_jvp
    def function(operands: list[Any]) -> Array:
        return value(*jax.tree.unflatten(structure, _merged(operands, concrete)))

    def differentiated(primals: Any, tangents: Any) -> tuple[Array, Array]:
        wanted = tuple(not isinstance(tangent, SymbolicZero | None) for tangent in tangents[0])
        result, gradients = both(wanted, *jax.tree.unflatten(structure, _merged(primals[0], concrete)))
        pairs = [(slope, step) for slope, step in zip(gradients, tangents[0], strict=True) if slope is not None]
        return result, sum(((slope * step.astype(slope.dtype)).sum() for slope, step in pairs), jnp.zeros_like(result))

    function.defjvp(differentiated, symbolic_zeros=True)
    return function(_only(leaves, traced)) if any(traced) else value(*args)


def _only(leaves: list[Any], kept: Sequence[bool]) -> list[Any]:
    return [leaf if is_kept else None for leaf, is_kept in zip(leaves, kept, strict=True)]


def _merged(some: list[Any], others: list[Any]) -> list[Any]:
    return [other if leaf is None else leaf for leaf, other in zip(some, others, strict=True)]
