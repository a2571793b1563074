"""What every space offers."""

import abc
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from herdjax.integration.models.model import Candidate
from herdjax.numerics.sampling import normal_net
from herdjax.tables.points import PointFormat

if TYPE_CHECKING:
    from herdjax.integration.spaces.inputs import Inputs

# No point goes further into a tail, or nearer to a bound, than where this much probability is left. Simulators are
# seldom valid beyond it: a normal modulus turns negative.
EDGE = 2.5e-5
LAST_SCORE = 5.25  # of a spline: a quantile function that integrates a density numerically is good to about 1e-8
SAMPLE_SIZE = 2048  # rows that stand in for a measure where all its pairs, or all distances to it, are needed
MOST_COMBINATIONS = 2**16  # of levels, for a support to count as finite
_SLACK = 1e-4  # of an input's range: what rounding to four or five digits may do


class Sample(NamedTuple):
    coordinates: np.ndarray
    masses: np.ndarray  # they sum to 1


class SamplingError(NamedTuple):
    correction: np.ndarray  # weights on the values y, to add to the integral's
    covariance: np.ndarray  # Q, for the variance yᵀQy that remains


class Group(NamedTuple):
    """Inputs that are independent of the rest."""

    name: Any  # the name of a whole entry of a dict; otherwise its column's name or position, or a tuple of those
    columns: tuple[int, ...]  # the user's
    coordinates: tuple[int, ...]  # none for a constant


class Space(abc.ABC):
    """Its methods take and return NumPy float64 rows, and need x64 on. `layout` turns rows into the user's points."""

    inputs: "Inputs"
    spread: np.ndarray  # the scale of each coordinate
    is_exact = True  # False if draws stand in for the measure
    is_listed_whole = True  # False if `support` leaves out levels that are too rare to list
    precision = 0.0  # the error, in standard deviations of f, of any bins that stand in for the measure
    is_product = False  # whether every model's sites have one independent factor for each coordinate
    has_sample = True  # whether `from_normal` or `support` follows the measure

    @property
    def dim(self) -> int:
        return len(self.spread)

    @property
    def layout(self) -> PointFormat:
        return self.inputs.layout

    @property
    def groups(self) -> list[Group]:
        """In the user's order."""
        return self.inputs.groups

    @property
    @abc.abstractmethod
    def model_sequences(self) -> list[list[Candidate]]:
        """The models to try, as `Ensemble` takes them."""

    @abc.abstractmethod
    def from_normal(self, normals: np.ndarray) -> np.ndarray:
        """Turn standard normal draws into coordinates that follow the measure."""

    def fingerprint(self) -> np.ndarray:
        """A few numbers that tell this measure from another. Saved files hold them, so they must not change."""
        return self.inputs.fingerprint()

    def moments(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The exact mean and covariance matrix of the user's inputs, if they are known. An entry may be NaN."""
        return self.inputs.moments()

    @abc.abstractmethod
    def beyond(self, coordinates: np.ndarray) -> np.ndarray:
        """The mass past these points at each end of each coordinate, as far out as a design may go."""

    @property
    def support(self) -> Sample | None:
        """All the measure's distinct points, if they can be listed."""
        return None

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.draws(SAMPLE_SIZE, 0), np.full(SAMPLE_SIZE, 1 / SAMPLE_SIZE))

    @cached_property
    def slack(self) -> np.ndarray:
        """How far outside the support rounding may put each of the user's inputs."""
        points = self.to_user(self.draws(64, 0))
        return _SLACK * np.ptp(points, axis=0) + 1e-12 * np.abs(points).max(0)

    def draws(self, count: int, seed: int) -> np.ndarray:
        """The start of one sequence of coordinates that covers the measure."""
        return self.from_normal(normal_net(count, self.dim, seed))

    def untried(self, coordinates: np.ndarray) -> float:
        """The mass of the declared levels that none of these points has."""
        return 0.0

    def is_balanced(self, coordinates: np.ndarray) -> bool:
        """Whether these points spread over each input as evenly as a Sobol' net does."""
        return False

    def sampling_error(self, weights_at: Callable[[np.ndarray], np.ndarray]) -> SamplingError | None:
        """Where draws stand in for the measure, what that does to a model with these prediction weights."""
        return None

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.inputs.by_block("to_user", coordinates)

    def from_user(self, points: np.ndarray) -> np.ndarray:
        """The coordinates of the nearest points that the model can use. They may lie outside the support."""
        return self.inputs.by_block("from_user", points)

    def project(self, coordinates: np.ndarray) -> np.ndarray:
        """The nearest coordinates inside the support."""
        return self.inputs.by_block("project", coordinates)

    def sites(self, coordinates: np.ndarray) -> np.ndarray:
        """What the first sequence's kernels act on."""
        return coordinates


def combinations(parts: list[Sample]) -> Sample | None:
    """The support of independent parts, unless it is too large to list."""
    if np.prod([float(len(part.masses)) for part in parts]) > MOST_COMBINATIONS:
        return None
    picks = np.indices([len(part.masses) for part in parts]).reshape(len(parts), -1)
    chosen = [Sample(part.coordinates[pick], part.masses[pick]) for part, pick in zip(parts, picks, strict=True)]
    return Sample(np.hstack([each.coordinates for each in chosen]), np.prod([each.masses for each in chosen], axis=0))
