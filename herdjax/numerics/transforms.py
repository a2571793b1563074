"""Small tools for steering JAX's transformations."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from herdjax.numerics.unstable import is_traced

Tree = TypeVar("Tree")


def frozen(tree: Tree) -> Tree:
    """`stop_gradient` on the traced leaves alone, so that float64 host arrays stay as they are."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


def tangent_only(value: Array) -> Array:
    """Exactly zero, with the derivatives of `value`."""
    return value - jax.lax.stop_gradient(value)


@jax.custom_jvp
def with_derivatives_of(value: Array, twin: Array) -> Array:
    """`value`, differentiated as `twin`, which equals it to rounding and is computed only if derivatives are taken."""
    return value


with_derivatives_of.defjvp(lambda values, tangents: (with_derivatives_of(*values), tangents[1]))


@jax.custom_jvp
def without_derivative(value: Array, where: Array) -> Array:
    """`value`, whose derivative is NaN in these entries, since none can be found for them."""
    return value


@without_derivative.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    value, where = primals
    # The solve is of the identity, and only gives each mode its own rule: forward mode can spare what does not move.
    return without_derivative(value, where), jax.lax.custom_linear_solve(
        lambda tangent: tangent,
        tangents[0],
        solve=lambda _, tangent: jnp.where(where & (tangent != 0), jnp.nan, tangent),
        transpose_solve=lambda _, cotangent: jnp.where(where, jnp.nan, cotangent),
    )


def tree_where(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def tied_to(value: Array, tree: Any) -> Array:
    """`value`, which JAX now takes to depend on every float array in `tree`, with derivative zero."""
    leaves = filter(eqx.is_inexact_array, jax.tree.leaves(tree))
    return value + 0 * sum(leaf.sum() for leaf in leaves)


def refuse_gradient(tree: Tree, message: str) -> Tree:
    """The identity, but differentiating any leaf through it raises a TypeError."""

    @jax.custom_jvp
    def identity(leaf: Array) -> Array:
        return leaf

    @identity.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    return jax.tree.map(lambda x: identity(x) if is_traced(x) and eqx.is_inexact_array(x) else x, tree)


def refuse_second_derivatives(arrays: list[Array], is_linear: list[bool], message: str) -> list[Array]:
    """The identity, but a second derivative through it raises a TypeError, unless it is within one linear array."""

    @jax.custom_jvp
    def identity(arrays: list[Array]) -> list[Array]:
        return arrays

    def differentiated(primals: Any, tangents: Any) -> tuple[list[Array], Any]:
        moving = [index for index, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)]
        return [
            array if is_linear[index] and moving == [index] else refuse_gradient(array, message)
            for index, array in enumerate(primals[0])
        ], tangents[0]

    identity.defjvp(differentiated, symbolic_zeros=True)
    return identity(arrays)


@jax.custom_batching.custom_vmap
def all_in_batch(flag: Array) -> Array:
    """True if `flag` holds for every member of an enclosing `vmap`, so that a `cond` on it runs one branch only."""
    return flag


@all_in_batch.def_vmap
def _(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return all_in_batch(flag.all()), False
