"""Orthonormal polynomials of each input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy import special

from herdjax.integration.models.families import DEGREES, PolynomialFamily
from herdjax.integration.models.model import Candidate
from herdjax.measures import Dirac, Empirical
from herdjax.measures.charts import line
from herdjax.measures.traced import Splines, spline_through
from herdjax.numerics.sampling import normal_net, widening

_DRAWS, _SKETCH = 2**14, 2**8  # for the means of products of correlated inputs' polynomials, and for a variance


class Axis(NamedTuple):
    """One coordinate: a rule for its distribution, a worse rule on the same nodes, and the variable to expand in."""

    nodes: np.ndarray
    masses: np.ndarray
    coarse_masses: np.ndarray
    variable: Callable[[np.ndarray], np.ndarray] = np.positive
    is_periodic: bool = False  # on [0, 1]


class Polynomials:
    """Maps coordinates to polynomials of degrees 1 to `DEGREES` on each axis, by Stieltjes' recurrence.

    The axes are the coordinates times `mixing`, which may turn some normal coordinates into correlated ones.
    """

    def __init__(self, axes: Sequence[Axis], mixing: np.ndarray | None = None) -> None:
        self.axes, self.recurrences = axes, [_recurrence(axis.variable(axis.nodes), axis.masses) for axis in axes]
        self.mixing = np.eye(len(axes)) if mixing is None else mixing
        is_mixed = self.mixing != np.eye(len(axes))
        self.correlated = np.flatnonzero(is_mixed.any(0) | is_mixed.any(1))

    def __call__(self, coordinates: np.ndarray) -> np.ndarray:
        places = coordinates @ self.mixing if len(self.correlated) else coordinates
        return np.hstack([self._along(index, column) for index, column in enumerate(places.T)])

    def candidate(self) -> Candidate:
        # A product of independent factors has the product of their means: the measure acts as one site that holds them.
        coarse = [axis.coarse_masses @ self._along(index, axis.nodes) for index, axis in enumerate(self.axes)]
        is_tame = all(axis.variable is np.positive for axis in self.axes)
        means: Any = np.concatenate(coarse)
        family = PolynomialFamily(np.ones(len(self.axes)))
        if not len(self.correlated):
            return Candidate(family, self, Dirac(0 * means), coarse=Dirac(means), is_tame=is_tame)
        measure, sketch = self._sampled(_DRAWS, 0, 0 * means), self._sampled(_SKETCH, 0, 0 * means)
        return Candidate(family, self, measure, sketch, coarse=self._sampled(_DRAWS, 1, means), is_tame=False)

    def _sampled(self, count: int, seed: int, means: np.ndarray) -> Empirical:
        """Sites that have these means exactly, and in which only the correlated axes vary.

        So only the products of their polynomials have a sampling error. The draws are wide, to reach the tails.
        """
        own, wide = self.correlated, widening(len(self.correlated)) ** 0.5
        normals = wide * normal_net(count, len(own), seed)
        masses = special.softmax((normals**2).sum(1) * (wide**-2 - 1) / 2)
        sites = np.tile(means.reshape(-1, DEGREES), (count, 1, 1))
        for index, deviates in zip(own.tolist(), self.mixing[np.ix_(own, own)].T @ normals.T, strict=True):
            columns = self._along(index, deviates)
            sites[:, index] += columns - masses @ columns
        return Empirical(sites.reshape(count, -1), masses)

    def _along(self, index: int, coordinates: np.ndarray) -> np.ndarray:
        x = (axis := self.axes[index]).variable(coordinates)
        return np.array(_harmonics(x) if axis.is_periodic else _by_recurrence(x, self.recurrences[index])).T

    def traced(self) -> Any:
        """The same map, as a pytree that JAX can call."""
        variables = [spline_through(line(0.0)) if axis.variable is np.positive else axis.variable for axis in self.axes]
        recurrences = np.transpose(self.recurrences, (1, 2, 0))[:, :, None]  # (degrees, 3, 1, coordinates)
        circles = np.flatnonzero([axis.is_periodic for axis in self.axes])
        return Partial(_sites, self.mixing, Splines.of(variables), recurrences, circles)


def _sites(mixing: Array, variables: Splines, recurrences: Array, circles: Array, coordinates: Array) -> Array:
    x = variables(coordinates @ mixing)
    sites = jnp.stack(_by_recurrence(x, recurrences), axis=2)
    if len(circles):
        sites = sites.at[:, circles].set(jnp.stack(_harmonics(x[:, circles]), axis=2))
    return sites.reshape(len(x), -1)


def _harmonics(turns: Any) -> list[Any]:
    """The trigonometric polynomials, which are the orthonormal ones on a circle."""
    xp = turns.__array_namespace__()
    return [2**0.5 * wave(2 * np.pi * k * turns) for k in range(1, DEGREES // 2 + 1) for wave in (xp.sin, xp.cos)]


def _by_recurrence(x: Any, recurrence: Any) -> list[Any]:
    """The polynomials of degree 1 and up. For NumPy or JAX arrays."""
    xp = x.__array_namespace__()
    columns = [xp.zeros_like(x), xp.ones_like(x)]
    for shift, carry, factor in recurrence:
        columns.append(((x - shift) * columns[-1] - carry * columns[-2]) * factor)
    return columns[2:]


def _recurrence(x: np.ndarray, masses: np.ndarray) -> list[tuple[float, float, float]]:
    steps, previous, current, norm = [], np.zeros_like(x), np.ones_like(x), 0.0
    levels = len(np.unique(x))
    for degree in range(1, DEGREES + 1):
        shift, carry = masses @ (x * current**2), norm
        following = (x - shift) * current - carry * previous
        norm = np.sqrt(masses @ following**2)
        factor = 1 / norm if degree < levels and norm > 0 else 0.0  # k levels have only k − 1 polynomials
        steps.append((shift, carry, factor))
        previous, current = current, following * factor
    return steps
