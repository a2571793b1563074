"""Atoms: values that an output takes with positive probability, such as 0, True or a count.

A smooth model never predicts one exactly, so predictions near an atom are moved to it.
"""

from typing import NamedTuple, Self

import numpy as np

from herdjax.integration.unseen import is_event

_FEWEST_STEPS, _LEAST_STEP_SHARE = 3, 0.25  # of the gaps between values: so many must be one step, to show a lattice
_MOST_STEPS = 2**12  # across the values: a finer lattice is as good as none
_OFF_LATTICE = 1e-3  # of a step: what float32 may do to a value
_DIGITS = 9  # kept past a step's first, so that 24 steps of 0.1 are the user's 2.4


class Atoms(NamedTuple):
    places: np.ndarray
    radii: np.ndarray  # within which a prediction counts as each
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray, predictions: np.ndarray) -> Self:
        """`predictions` are of each of the values from the others."""
        places, counts = np.unique(values, return_counts=True)
        if is_event(values[:, None])[0]:
            return cls(places, np.full(len(places), np.inf), places[0], places[-1])
        # An end that three runs share is a floor or a ceiling.
        low, high = np.where(counts[[0, -1]] > 2, places[[0, -1]], [-np.inf, np.inf])
        if (lattice := _lattice(places)) is not None:
            lattice = lattice[(low <= lattice) & (lattice <= high)]
            return cls(lattice, np.full(len(lattice), np.diff(places).min()), low, high)
        places, counts = places[counts > 1], counts[counts > 1]
        # Each takes in as many of the predictions as it has runs.
        distances = np.sort(np.abs(predictions.clip(low, high) - places[:, None]))
        return cls(places, distances[np.arange(len(places)), counts - 1], low, high)

    def snapped(self, values: np.ndarray) -> np.ndarray:
        nearest = np.searchsorted((self.places[1:] + self.places[:-1]) / 2, values)
        is_near = np.abs(values - self.places[nearest]) <= self.radii[nearest]
        return np.where(is_near, self.places[nearest], values.clip(self.low, self.high))


def _lattice(places: np.ndarray) -> np.ndarray | None:
    """The evenly spaced values that a count or a rounded output takes, as far again to each side as those seen."""
    gaps = np.diff(places)
    steps = (gaps / gaps.min()).round()
    if steps.sum() > _MOST_STEPS or (steps == 1).sum() < max(_FEWEST_STEPS, _LEAST_STEP_SHARE * len(gaps)):
        return None
    count, seen = int(steps.sum()), np.append(0, steps.cumsum()).astype(int)
    step = np.ptp(places) / count
    lattice = (places[0] + step * np.arange(-count, 2 * count + 1)).round(_DIGITS - int(np.floor(np.log10(step))))
    if not np.abs(lattice[count + seen] - places).max() <= _OFF_LATTICE * step:
        return None
    lattice[count + seen] = places
    return lattice
