"""Charts: maps between some of a measure's columns and coordinates in which it is simple. They work in NumPy.

Coordinates are standard normal, uniform on [0, 1], or the index of a level. Where no such map is known, the chart
gives the `measure` of its coordinates instead. A *deviate* is a coordinate's quantile on the standard normal scale.
"""

import abc
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial
from scipy import special

from herdjax.numerics.moments import Sample
from herdjax.numerics.quantile_table import FARTHEST_DEVIATE
from herdjax.numerics.whitening import SINGULAR, PrincipalAxes, correlations

# No point of a design goes further into a tail, or nearer to a bound, than where this much probability is left.
# Simulators are seldom valid beyond it: a normal modulus turns negative.
EDGE = 2.5e-5
LAST_DEVIATE = 5.25  # of a spline: a quantile function that integrates a density numerically is good to about 1e-8
LAST_UNIFORM_DEVIATE = 8.0  # further out, a probability rounds to 1
KNOTS = np.linspace(-LAST_DEVIATE, LAST_DEVIATE, 513)  # a smooth distribution's spline on these is good to 1e-8


class Curve(NamedTuple):
    """Some points of the function that takes one column towards its coordinate."""

    x: np.ndarray
    y: np.ndarray
    is_smooth: bool = True


class Chart(abc.ABC):
    """For columns that are independent of the rest. Its maps take and return (n, dim) arrays, and need x64 on."""

    dim = 1
    is_normal = False  # whether the coordinates are normal, unless they are levels or have a `measure`
    is_periodic = False
    is_product = True  # whether each coordinate stands for one column
    measure: Any = None
    precision = 0.0  # the error, in standard deviations of f, of any bins or draws that stand in for the measure
    levels: dict[int, Sample] = {}  # of the coordinates that are discrete, or that a singular measure holds at zero
    is_listed_whole = True  # False if those leave out levels that are too rare to list
    is_bounded = False
    reach = np.array([-FARTHEST_DEVIATE, FARTHEST_DEVIATE])  # the deviates at which its tails are cut off
    fingerprinted: Any = ()  # the arrays that a fingerprint needs besides `at_probes`

    # In JAX, `from_user` is either `traced_from_user`, or a spline through each of `curves` and then `whiten`.
    traced_from_user: Any = None
    whiten = np.eye(1)

    @abc.abstractmethod
    def to_user(self, coordinates: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def from_user(self, points: np.ndarray) -> np.ndarray:
        """The coordinates may lie outside the support."""

    def project(self, coordinates: np.ndarray) -> np.ndarray:
        """Into the support."""
        return coordinates if self.is_normal or self.measure is not None else coordinates.clip(0, 1)

    def to_normal(self, points: np.ndarray) -> np.ndarray:
        """The deviates of continuous coordinates, as far out as they are known."""
        coordinates = self.from_user(points)
        return coordinates if self.is_normal else special.ndtri(coordinates.clip(1e-300, 1 - 1e-16))

    def is_at_end(self, coordinates: np.ndarray) -> np.ndarray:
        """Whether each point is where a tail was cut off."""
        return self.is_normal & (coordinates.clip(self.reach[0] + 0.5, self.reach[1] - 0.5) != coordinates).any(1)

    def curves(self) -> list[Curve]:
        return [line(0.0)] * self.dim

    @property
    def has_normal_probes(self) -> bool:
        return self.is_normal

    def at_probes(self, probes: np.ndarray) -> Any:
        """Points for a fingerprint, from normal or uniform probes. Saved files hold them, so they must not change."""
        return self.to_user(probes)


class Part(NamedTuple):
    """Some of a measure's columns, and their `Chart` or `Constant`."""

    columns: np.ndarray
    chart: Any


class Constant(NamedTuple):
    """A column that is held fixed, and so has no coordinate."""

    value: float
    has_normal_probes: bool = False
    fingerprinted: Any = ()

    def quantiles(self, deviates: np.ndarray) -> np.ndarray:
        return np.full(deviates.shape, self.value, float)

    def at_probes(self, probes: np.ndarray) -> float:
        return self.value


class Affine(Chart):
    """x = origin + coordinates · colour."""

    def __init__(self, origin: np.ndarray, colour: np.ndarray, whiten: np.ndarray) -> None:
        self.origin, self.colour, self.whiten, self.dim = origin, colour, whiten, len(origin)

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.origin + coordinates @ self.colour

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) @ self.whiten

    def curves(self) -> list[Curve]:
        return list(map(line, self.origin))


class Identity(Affine):
    """For a mixture, rows, or any other measure that keeps the user's own coordinates."""

    def __init__(self, measure: Any) -> None:
        super().__init__(np.zeros(measure.dim), np.eye(measure.dim), np.eye(measure.dim))
        self.measure = self.fingerprinted = measure


class Interval(Affine):
    def __init__(self, low: float, high: float) -> None:
        super().__init__(np.array([low]), np.array([[high - low]]), np.array([[1 / (high - low)]]))


class Circle(Interval):
    is_periodic = True

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return _turns(self.origin, self.colour, points)

    @property
    def traced_from_user(self) -> Any:  # type: ignore[override]
        return Partial(_turns, self.origin, self.colour)


def _turns(origin: Any, period: Any, points: Any) -> Any:
    return (points - origin[None]) / period % 1


class Normal(Affine):
    """A Gaussian, through the symmetric root of its correlations, which keeps each coordinate nearest to its column."""

    is_normal = True

    def __init__(self, mean: np.ndarray, cov: np.ndarray) -> None:
        matrix, units = correlations(cov)
        axes = PrincipalAxes.of(matrix)
        self.root, kept = axes.root() * units, axes.directions[:, axes.variances > SINGULAR]
        # A singular one has only its principal axes to move along. Its other coordinates stay at zero.
        dim, rank = kept.shape
        turn = np.eye(dim) if rank == dim else np.eye(dim, rank) @ kept.T
        super().__init__(mean, turn @ self.root, axes.inverse_root() @ turn.T / units[:, None])
        self.levels = held_at_zero(rank, dim)

    def at_probes(self, probes: np.ndarray) -> np.ndarray:
        return self.origin + probes @ self.root


def held_at_zero(start: int, stop: int) -> dict[int, Sample]:
    return dict.fromkeys(range(start, stop), Sample(np.zeros((1, 1)), np.ones(1)))


def line(origin: float) -> Curve:
    """x − origin."""
    x = np.array([origin, origin + 1 + abs(origin)])
    return Curve(x, x - origin)


def connected(matrix: np.ndarray, varies: np.ndarray) -> list[np.ndarray]:
    """The columns of each block of a covariance, in order of their first. A constant depends on nothing."""
    from scipy.sparse.csgraph import connected_components  # slow to import

    count, labels = connected_components((matrix != 0) & np.outer(varies, varies), directed=False)
    return [np.flatnonzero(labels == label) for label in range(count)]


def in_turn(charts: list[Any]) -> list[Part]:
    """Those of one column each."""
    return [Part(np.array([column]), chart) for column, chart in enumerate(charts)]
