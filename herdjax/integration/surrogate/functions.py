"""The user's function of one value of f, as a compiled function of many. Needs x64 on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.integration.budget import ROUNDING
from herdjax.numerics.chunks import in_chunks
from herdjax.runs.complex import Parts
from herdjax.runs.formats import ValueFormat

_GROUPS = 16


class OfColumns:
    """Takes and returns real arrays with a column for each point. `layout` and `parts` shape its rows as g does."""

    def __init__(self, g: Callable[[Array], Any], runs: np.ndarray, name: str, width: int) -> None:
        self._width = width  # so many points go to the one compiled program at a time
        try:
            shapes = jax.eval_shape(g, runs[:, 0])
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"{name} must be a JAX function: use jax.numpy, and &, | and jnp.where for and, or and if."
            ) from error
        except TypeError as error:
            error.add_note(f"Every output reaches {name} as a float, so test a boolean one with y > 0.5.")
            raise
        leaves = jax.tree.leaves(shapes)
        if not sum(leaf.size for leaf in leaves):
            raise ValueError(f"{name} returned {shapes!r}, which holds no numbers.")
        self.layout = ValueFormat(jax.tree.map(lambda x: np.zeros(x.shape, np.result_type(x.dtype, float)), shapes))
        is_complex = np.concatenate([np.full(leaf.size, leaf.dtype.kind == "c") for leaf in leaves])
        self.parts = Parts(np.zeros_like(is_complex), np.flatnonzero(is_complex), bool(is_complex.any()))
        low, high = runs.min(1), runs.max(1)

        def flat(column: Array) -> Array:
            values = jnp.concatenate([jnp.ravel(leaf).astype(self.layout.dtype) for leaf in jax.tree.leaves(g(column))])
            return jnp.concatenate([values.real, values.imag[self.parts.has_both]])

        def finite(column: Array) -> Array:
            # A path may stray to where g is undefined, as below zero for a logarithm.
            values = flat(column)
            return jnp.where(jnp.isfinite(values), values, flat(column.clip(low, high)))

        self._compiled = jax.jit(jax.vmap(finite))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return in_chunks(self._compiled, values.T, self._width).T

    def largest_read(self, values: np.ndarray, others: np.ndarray, marks: np.ndarray) -> np.ndarray:
        """For each row, the largest of the outputs' `marks` among those that change it by taking their `others`.

        Many outputs are tried a group at a time, and share the group's largest mark. A row that none changes, such as
        an event that no value meets, may read any.
        """
        before, largest = self(values), np.full(1, np.nan)
        for group in np.array_split(np.argsort(marks), min(len(marks), _GROUPS)):
            moved = np.where(np.isin(np.arange(len(marks)), group)[:, None], others, values)
            largest = np.where((self(moved) != before).any(1), marks[group].max(), largest)
        return np.where(np.isnan(largest), marks.max(), largest)

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """The Jacobian of each row that is an affine function of the outputs at these values. The others are zero."""
        # By differences, since g may have no derivative.
        found, low, high = self(values), values.min(1, keepdims=True), values.max(1, keepdims=True)
        with np.errstate(all="ignore"):
            changes = self(np.where(np.eye(len(values), dtype=bool), high, low)) - self(low)
            jacobian = np.nan_to_num(changes / (high - low).T, posinf=0, neginf=0)
            misfit = np.ptp(found - jacobian @ (values - low), axis=1)
        return jacobian * (misfit <= ROUNDING * np.ptp(found, axis=1))[:, None]
