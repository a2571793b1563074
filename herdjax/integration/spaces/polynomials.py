"""Orthonormal polynomials of independent inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from herdjax.gp.families import DEGREES, PolynomialFamily
from herdjax.gp.model import Candidate
from herdjax.measures import Dirac


class Axis(NamedTuple):
    """One coordinate: a rule for its distribution, a worse rule on the same nodes, and the variable to expand in."""

    nodes: np.ndarray
    masses: np.ndarray
    coarse_masses: np.ndarray
    variable: Callable[[np.ndarray], np.ndarray] = np.positive


class Polynomials:
    """Maps coordinates to each one's polynomials of degrees 1 to `DEGREES`, by Stieltjes' recurrence."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes, self.recurrences = axes, [_recurrence(axis.variable(axis.nodes), axis.masses) for axis in axes]

    def __call__(self, coordinates: np.ndarray) -> np.ndarray:
        return np.hstack([self._along(index, column) for index, column in enumerate(coordinates.T)])

    def candidate(self) -> Candidate:
        # A product of independent factors has the product of their means: the measure acts as one site that holds them.
        coarse = [axis.coarse_masses @ self._along(index, axis.nodes) for index, axis in enumerate(self.axes)]
        is_tame = all(axis.variable is np.positive for axis in self.axes)
        means: Any = np.concatenate(coarse)
        return Candidate(
            PolynomialFamily(np.ones(len(self.axes))), self, Dirac(0 * means), coarse=Dirac(means), is_tame=is_tame
        )

    def _along(self, index: int, coordinates: np.ndarray) -> np.ndarray:
        x = self.axes[index].variable(coordinates)
        columns = [np.zeros_like(x), np.ones_like(x)]
        for shift, carry, factor in self.recurrences[index]:
            columns.append(((x - shift) * columns[-1] - carry * columns[-2]) * factor)
        return np.array(columns[2:]).T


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
