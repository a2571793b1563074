"""The inputs of a study as independent groups, and where each lies among the user's columns and the coordinates."""

import copy
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from scipy import linalg, special

from herdjax.integration.spaces.base import Group
from herdjax.integration.spaces.dependent import Native
from herdjax.integration.spaces.marginal import Marginal
from herdjax.integration.spaces.reading import Constant, Part, read_inputs
from herdjax.integration.spaces.summaries import on_host
from herdjax.measures import Gaussian, Independent, Measure, Uniform
from herdjax.tables.points import PointFormat


class Inputs:
    """`blocks` are the groups that vary. Their columns in turn make a row."""

    def __init__(self, measure: Any) -> None:
        self.given, reading = measure, read_inputs(measure)
        self.parts, fixed = reading.parts, np.full(reading.width, np.nan)
        varying = [part for part in self.parts if not isinstance(part.block, Constant)] or [_stand_in(self.parts[0])]
        self.blocks, columns = [part.block for part in varying], np.concatenate([part.columns for part in varying])
        for part in self.parts:
            if isinstance(part.block, Constant):
                fixed[part.columns] = part.block.value
        self.layout = PointFormat(columns, fixed, reading.inputs)
        names = self.layout.column_names
        entries = {tuple(each.column_names): each.label for each in reading.inputs}
        for name in self.layout.names or ():
            entries[tuple(c for each in reading.inputs if each.path[0] == name for c in each.column_names)] = name
        self.groups = []
        for part in self.parts:
            own, is_fixed = tuple(names[column] for column in part.columns), isinstance(part.block, Constant)
            coordinates = np.flatnonzero(np.isin(columns, part.columns) & (not is_fixed))
            name = entries.get(own, own[0] if len(own) == 1 else own)
            self.groups.append(Group(name, tuple(part.columns.tolist()), tuple(coordinates.tolist())))

    def only(self, blocks: list[Any]) -> Self:
        """For the coordinates of some of the blocks."""
        some = copy.copy(self)
        some.blocks = blocks
        return some

    def by_block(self, method: str, rows: np.ndarray) -> np.ndarray:
        """Each block's method of that name, on its own columns."""
        parts = np.split(rows, np.cumsum([block.dim for block in self.blocks[:-1]], dtype=int), axis=1)
        return np.hstack([getattr(block, method)(part) for block, part in zip(self.blocks, parts, strict=True)])

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, covariances = zip(*(block.moments() for block in self.blocks), strict=True)
        return np.concatenate(means), linalg.block_diag(*covariances)

    def fingerprint(self) -> np.ndarray:
        if isinstance(self.given, Measure) and {*map(type, self.given.parts())} - {Independent, Uniform, Gaussian}:
            return digest(on_host(self.given.simplified()))
        is_normal = np.zeros(self.layout.width, bool)
        for columns, block in self.parts:
            is_normal[columns] = block.is_normal
        u = 0.5 + 0.49 * np.cos(np.arange(5 * len(is_normal)) ** 2).reshape(5, -1)
        u = u[:, np.argsort(is_normal, kind="stable").argsort()]
        table = np.where(is_normal, special.ndtri(u), u)
        for columns, block in self.parts:
            table[:, columns] = _at_quantiles(block)(table[:, columns])
        return np.concatenate(
            [table.ravel(), *(digest(each.given) for each in self.blocks if isinstance(each, Native))]
        )


def digest(tree: Any) -> np.ndarray:
    """One number for each array of floats."""
    leaves = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    return np.array([leaf.ravel() @ np.cos(np.arange(leaf.size)) for leaf in leaves])


def _at_quantiles(block: Any) -> Callable[[np.ndarray], Any]:
    return (lambda _: block.value) if isinstance(block, Constant) else getattr(block, "at_quantiles", block.to_user)


def _stand_in(constant: Part) -> Part:
    """Where nothing varies, one constant keeps a coordinate, with one level."""
    from scipy import stats  # slow to import

    return Part(constant.columns, Marginal(stats.rv_discrete(values=([constant.block.value], [1.0])), "measure"))
