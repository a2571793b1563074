"""The least change to a sample's weights that gives it the moments of the rows that it was drawn from.

This is the regression estimator of `numerics/calibration.py`. A *term* is a function of a row whose mean is to be met:
a coordinate, a product of two, or a distance from the centre. The terms are centred within each stratum, so that its
total stays as it is, and the ridge is raised until every weight stays well above zero.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from herdjax.numerics.arrays import sum_over_rows
from herdjax.numerics.calibration import calibrate

ROWS_PER_TERM = 4  # with fewer rows to move, the weights would change by more than the terms are worth
MOST_TERMS = 400  # besides the means; the solve costs their square for each row of the sample
PAIRED_AXES = 22  # the widest and thinnest, whose products are met. A summary cannot follow those of many more.
# In a sorted stream, later rows move the centre. These are places that it may reach, in deviations along the trend.
AHEAD = np.array([0.1, 0.25, 0.45, 0.7, 1.0, 1.4, 1.9, 2.6])[:, None]
_SAMPLED = 2.0  # times the mean weight. A heavier row was kept for its weight, and so has no error to make up.
_LEAST_FACTOR = 0.25  # by which a weight may fall: all stay positive, and the sample stays about as even as it was
# The first of these under which no weight falls too far is used. The last gives the terms up.
_RIDGES = np.array([1e-10, 1e-8, 1e-6, 1e-4, 1e-2, 1e10])[:, None]
_MEANS_RIDGE = 1e-13  # the means are never given up: this only covers the rounding of their covariance
_TINY = 1e-100  # keeps a zero from being divided by, even after it is squared


class MatchedFunctions(NamedTuple):
    """The functions whose means are met, of standardized rows and of the same rows on their whitened axes."""

    paired: np.ndarray
    trend: np.ndarray  # a unit vector
    groups: int  # how many of `_groups` there is room for

    def values(self, standardized: np.ndarray, whitened: np.ndarray) -> Iterator[np.ndarray]:
        paired = whitened.T[self.paired]
        products = (axis * paired[place:] for place, axis in enumerate(paired))
        groups = itertools.islice(self._groups(standardized.T), self.groups)
        return itertools.chain.from_iterable(itertools.chain([whitened.T], products, groups))

    def sums(self, standardized: np.ndarray, whitened: np.ndarray, weights: np.ndarray) -> np.ndarray:
        paired = whitened.T[self.paired]
        products = ((paired * weights) @ paired.T)[np.tri(len(paired), dtype=bool).T]
        groups = (group @ weights for group in itertools.islice(self._groups(standardized.T), self.groups))
        return np.concatenate([weights @ whitened, products, *groups])

    def _groups(self, z: np.ndarray) -> Iterator[np.ndarray]:
        """The distances from the centre that the default kernel matches, now and once later rows have moved it."""
        squares, sizes, along = z**2, np.abs(z), self.trend @ z
        radii = np.sqrt(squares.sum(axis=0)) + _TINY
        yield np.stack([radii, sizes.sum(axis=0)])
        yield squares[: len(z) * (len(self.paired) < len(z))]
        yield (offsets := np.abs(along - AHEAD))
        # Rows that move the centre also widen the spread along the trend.
        yield np.sqrt(np.abs(radii**2 - along**2) + offsets**2 / (1 + AHEAD**2))
        yield from (sizes, squares / radii, np.sign(z), z / radii)


def _functions_for(standardized: np.ndarray, masses: np.ndarray, rank: int, size: int) -> MatchedFunctions:
    count, room = min(rank, PAIRED_AXES), min(MOST_TERMS, size // ROWS_PER_TERM - rank)
    count *= count * (count + 1) // 2 <= room
    trend = masses * (np.cumsum(masses) - masses / 2) @ standardized
    paired = np.r_[: count - count // 2, rank - count // 2 : rank]
    terms = MatchedFunctions(paired, trend / (np.linalg.norm(trend) + _TINY), 0)
    sizes = np.cumsum([len(group) for group in terms._groups(standardized[:1].T)])
    return terms._replace(groups=int(np.sum(count * (count + 1) // 2 + sizes <= room)))


def calibrated(
    standardized: np.ndarray,
    whitened: np.ndarray,
    masses: np.ndarray,
    sample: np.ndarray,
    weights: np.ndarray,
    strata: np.ndarray,
) -> np.ndarray:
    """New `weights` for the rows at `sample`, whose total in each of their `strata` is already right."""
    rows, rank = (standardized, whitened), whitened.shape[1]
    terms = _functions_for(standardized, masses, rank, len(sample))
    wanted = sum_over_rows(lambda _, *tile: terms.sums(*tile), None, rows, masses, 3 * standardized.shape[1])
    values = np.empty((len(wanted), len(sample)))
    for place, term in enumerate(terms.values(*(each.T.take(sample, axis=1).T for each in rows))):
        values[place] = term
    misfit = wanted - values @ weights

    # A row's sampling error goes as its weight. So the light far rows, which are nearly all there, hardly move.
    freedoms = weights * np.minimum(weights * len(weights), _SAMPLED)
    freedoms /= freedoms.sum()
    members = sparse.csr_array((freedoms, (strata, np.arange(len(weights)))))
    totals, sizes = members.sum(axis=1) + _TINY, np.empty(len(values))
    for place, term in enumerate(values):  # in place, since this is the largest array that there is
        sizes[place] = term**2 @ freedoms + _TINY
        term -= (members @ term / totals)[strata]  # so no change alters a stratum's total

    # Under `freedoms` every term now has mean 0. The changes that move those means by `misfit` mend `weights`.
    ridges = sizes * np.where(np.arange(len(values)) < rank, _MEANS_RIDGE, _RIDGES)
    for changes in calibrate(freedoms, values.T, misfit, ridges, "chi2") - freedoms:
        if (lowest := np.min(changes / weights)) >= _LEAST_FACTOR - 1:
            return weights + changes
    return weights + changes * (_LEAST_FACTOR - 1) / lowest
