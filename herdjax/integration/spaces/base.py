"""What every space offers."""

import abc
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from herdjax.integration.models.model import Candidate, Model
from herdjax.measures.charts import EDGE
from herdjax.measures.coordinates import Coordinates

_MOST_CATEGORIES = 16  # an input with more levels is a count or a measurement, whose neighbouring levels are alike
_HEAVY_LEVEL = 0.02  # more than a run's share of 64


class SamplingError(NamedTuple):
    correction: np.ndarray  # weights on the values y, to add to the integral's
    covariance: np.ndarray  # Q, for the variance yᵀQy that remains


class Space(Coordinates, abc.ABC):
    is_exact = True  # False if draws stand in for the measure
    is_product = False  # whether every model's sites have one independent factor for each coordinate
    has_sample = True  # whether `from_normal` or `support` follows the measure

    @property
    @abc.abstractmethod
    def model_sequences(self) -> list[list[Candidate]]:
        """The models to try, as `Fits` takes them."""

    @abc.abstractmethod
    def beyond(self, coordinates: np.ndarray) -> np.ndarray:
        """The mass past these points at each end of each coordinate, as far out as a design may go."""

    @property
    def measure_error(self) -> float:
        """Draws or bins that stand in for the measure err by this many standard deviations of what is averaged."""
        return self.precision

    @cached_property
    def categories(self) -> dict[int, np.ndarray]:
        """For some coordinates, the levels that must each be tried, the likeliest first."""
        return {index: found for index in self.levels if (found := self._categories(index)) is not None}

    @property
    def too_rare_to_try(self) -> float:
        """The mass of the levels that are no category, in the tail of a count whose other levels are."""
        rest = (np.delete(self.levels[index].masses, levels) for index, levels in self.categories.items())
        return sum(masses[masses < EDGE].sum() for masses in rest)

    def untried(self, coordinates: np.ndarray) -> float:
        """The mass of the declared levels that none of these points has."""
        is_level, mass = self.project(coordinates) == coordinates, 0.0  # a run from outside the support tries none
        for index, levels in self.categories.items():
            tried = self.levels_at(coordinates[is_level[:, index]], index)
            mass += self.levels[index].masses[np.setdiff1d(levels, tried)].sum()
        return mass

    def is_balanced(self, coordinates: np.ndarray) -> bool:
        """Whether these points spread over each input as evenly as a Sobol' net does."""
        return False

    def sampling_error(self, model: Model) -> SamplingError:
        """Unless it `is_exact`, what its draws do to a model's integral."""
        raise NotImplementedError

    def sites(self, coordinates: np.ndarray) -> np.ndarray:
        """What the first sequence's kernels act on."""
        return coordinates

    def traced(self, sites: Any) -> Any:
        """One of its own methods that gives sites, as a pytree that JAX can call."""
        return Partial(jnp.asarray)

    def _categories(self, index: int) -> np.ndarray | None:
        """Of many levels, any few that stand out."""
        masses = self.levels[index].masses
        levels = np.flatnonzero((self.owners[index].is_bounded and len(masses) <= _MOST_CATEGORIES) | (masses >= EDGE))
        if len(levels) > _MOST_CATEGORIES:
            levels = np.flatnonzero(masses >= _HEAVY_LEVEL)
            if not 0 < len(levels) <= _MOST_CATEGORIES / 4:
                return None
        return levels[np.argsort(-masses[levels], kind="stable")]
