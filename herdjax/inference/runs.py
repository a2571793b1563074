"""The runs of the log-likelihood as the models see them, each with a note of why its point was chosen."""

import enum
from typing import NamedTuple, Self

import numpy as np

from herdjax.inference.model import RISE
from herdjax.inference.priors import Prior

_FLOOR_DEPTH, _ABYSS = 100.0, 1e25  # nats below the best value
_LEVEL = 0.01  # nats: values this near to the lowest lie on its floor
_LEAST_FLOOR = 0.3  # prior deviations: runs in a tighter cluster are level only because they are close


class Purpose(enum.IntEnum):
    """The first number of a note. Files hold these values."""

    UNKNOWN = 0  # the user's own, or from a file that has no notes
    COVER = 1  # from the prior or the user's start, or a mirror image
    REFINE = 2  # to improve a mode's model
    CLIMB = 3  # the note goes on with the run at which the climb began, and the number of its step
    CHECK = 5  # the note goes on with the density that it was drawn from: see `Checker.draw`. 4 is an earlier kind.


NOTE_SIZE = 3
Noted = tuple[np.ndarray, np.ndarray]  # a point in standard coordinates, and its note


def noted(points: np.ndarray | list[np.ndarray], *note: float) -> list[Noted]:
    return [(point, np.array(note, float)) for point in points]


def first_size(dim: int) -> int:
    """How many runs cover the prior before any model is fitted."""
    return 3 * dim + 4


class Runs(NamedTuple):
    """In order of arrival."""

    points: np.ndarray  # in standard coordinates
    values: np.ndarray  # of the log-likelihood
    log_prior: np.ndarray
    notes: np.ndarray  # padded with zeros

    def where(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(each[rows] for each in self))

    @property
    def purposes(self) -> np.ndarray:
        return self.notes[:, 0]

    @property
    def are_for_modes(self) -> np.ndarray:
        return np.isin(self.purposes, [Purpose.REFINE, Purpose.CHECK])

    @property
    def climbs(self) -> np.ndarray:
        """The start of the climb that chose each run, or -1."""
        return np.where(self.purposes == Purpose.CLIMB, self.notes[:, 1], -1).astype(int)

    @property
    def log_posterior(self) -> np.ndarray:
        return self.values + self.log_prior

    def depths(self) -> np.ndarray:
        """How far the log posterior is below the best run's."""
        heights = self.values - self.values.max() + self.log_prior  # a huge offset would round the prior away
        return heights.max() - heights

    def without_floor(self) -> Self:
        """With -inf for a number that stands for it, such as -1e10: a low floor that recurs, or one absurdly low."""
        values = self.values
        lowest, top = values.min(where=values > -np.inf, initial=np.inf), values.max()
        is_floor = (values == lowest) & ((values == lowest).sum() > 1) & (lowest < top - _FLOOR_DEPTH)
        return self._replace(values=np.where(is_floor | (top - _ABYSS > values), -np.inf, values))

    def is_level(self, prior: Prior) -> bool:
        """Whether most values lie on one floor, as a background term gives, with too few above it to show a peak."""
        if self.values.min() == -np.inf:
            return False
        rises = self.values - self.values.min()
        floor = self.points[rises < _LEVEL]
        is_floor = len(floor) > len(rises) / 2 and floor.std(0).max() > _LEAST_FLOOR
        return is_floor and (rises > RISE).sum() < first_size(prior.dim) and not prior.is_covered_by(self.points)
