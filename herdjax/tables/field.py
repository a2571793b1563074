"""What every container gives its readers: columns, chosen rows, and results in its own form."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from herdjax.numerics.checks import is_traced

Reduction = Callable[[str, Any], Any]  # from a name and an array to that array without its axis of rows


class Field(NamedTuple):
    """One leaf of a pytree or one column of a frame, flattened to (rows, len(names))."""

    names: list[str]
    values: Any
    categorical: bool = False


class Container(Protocol):
    row_shape: tuple[int, ...]  # (rows,) or (chains, draws)
    allows_missing: bool  # in a table NaN means "not recorded"; in a plain array it means that a computation failed

    def fields(self) -> list[Field]: ...

    def take(self, indices: Any) -> Any:
        """Some rows, in the container they came in."""

    def map_rows(self, f: Callable[[Any], Any]) -> Any:
        """`f` of each row, stacked."""

    def reduce(self, f: Reduction, levels: Any = None) -> Any:
        """`f` of each column or leaf. If `f` gives quantiles, `levels` labels their leading axis."""


def as_field(name: str, values: Any, axes: int = 1) -> Field:
    names = [f"{name}{list(index)}" if index else name for index in np.ndindex(values.shape[axes:])]
    return Field(names, values.reshape(math.prod(values.shape[:axes]), len(names)))


def columns_of(fields: list[Field]) -> dict[str, np.ndarray]:
    """Each column's cells by its name, on the host."""
    return {name: cells for x in fields for name, cells in zip(x.names, np.asarray(x.values).T, strict=True)}


def stack(results: list[Any]) -> Any:
    join: Any = jnp.stack if is_traced(results) else np.stack
    return jax.tree.map(lambda *values: join(values), *results)


def on_host(array: Any, what: str) -> np.ndarray:
    if is_traced(array):
        raise TypeError(f"{what} cannot be compressed under jit or vmap. Pass arrays, or call compress outside.")
    return np.asarray(array)
