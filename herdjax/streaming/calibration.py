"""The least change to a sample's weights that gives it the moments of the rows that it was drawn from.

This is the regression estimator of survey sampling. Each weight changes by a factor that is linear in the row's terms,
so one solve meets them all to rounding, and keeps each stratum's total as well.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from herdjax.compression.arrays import sum_over_rows

ROWS_PER_TERM = 4  # with fewer rows to move, the weights would change by more than the terms are worth
MOST_TERMS = 400  # besides the means; the solve costs their square for each row of the sample
PAIRED_AXES = 22  # the widest and thinnest, whose products are met. A summary cannot follow those of many more.
_LEAST_FACTOR = 0.25
_RIDGES = 1e-10, 1e-7, 1e-4, 1e-1, 1e10  # tried in turn until no weight falls too far; the last gives the terms up
_MEANS_RIDGE = 1e-13  # the means are never given up: this only covers the rounding of their covariance
_TINY = 1e-100


class Terms(NamedTuple):
    """The functions whose means are met, of standardized rows and of the same rows on their whitened axes."""

    paired: np.ndarray
    groups: int  # how many of `_groups` there is room for

    @staticmethod
    def within(rows: int, dim: int, rank: int) -> "Terms":
        count = min(rank, PAIRED_AXES)
        room = min(MOST_TERMS, rows // ROWS_PER_TERM - rank)
        count *= count * (count + 1) // 2 <= room
        sizes = np.cumsum([count * (count + 1) // 2, 2, dim * (count < rank), dim, dim, dim, dim])
        return Terms(np.r_[: count - count // 2, rank - count // 2 : rank], int(np.sum(sizes[1:] <= room)))

    def values(self, standardized: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        """With a row for each term."""
        paired = whitened.T[self.paired]
        products = (axis * paired[place:] for place, axis in enumerate(paired))
        return np.vstack([whitened.T, *products, *self._groups(standardized, whitened)])

    def sums(self, standardized: np.ndarray, whitened: np.ndarray, weights: np.ndarray) -> np.ndarray:
        paired = whitened.T[self.paired]
        products = ((paired * weights) @ paired.T)[np.tri(len(paired), dtype=bool).T]
        groups = (group @ weights for group in self._groups(standardized, whitened))
        return np.concatenate([weights @ whitened, products, *groups])

    def _groups(self, standardized: np.ndarray, whitened: np.ndarray) -> Iterator[np.ndarray]:
        def groups(z: np.ndarray) -> Iterator[np.ndarray]:
            squares, sizes = z**2, np.abs(z)
            radii = np.sqrt(squares.sum(axis=0)) + _TINY
            yield np.stack([radii, sizes.sum(axis=0)])
            yield squares[: len(z) * (len(self.paired) < whitened.shape[1])]
            # Later rows will shift the centre and the scales. These are the two radii's derivatives by those.
            yield from (sizes, np.sign(z), z / radii, squares / radii)

        return itertools.islice(groups(standardized.T), self.groups)


def calibrated(
    standardized: np.ndarray,
    whitened: np.ndarray,
    masses: np.ndarray,
    sample: np.ndarray,
    weights: np.ndarray,
    strata: np.ndarray,
) -> np.ndarray:
    """New `weights` for the rows at `sample`, whose total in each of their `strata` is already right."""
    rank = whitened.shape[1]
    terms = Terms.within(len(sample), standardized.shape[1], rank)
    values = terms.values(standardized.T[:, sample].T, whitened.T[:, sample].T)
    rows = standardized, whitened
    wanted = sum_over_rows(lambda _, *tile: terms.sums(*tile), None, rows, masses, 3 * standardized.shape[1])
    misfit, roots = wanted - values @ weights, np.sqrt(weights)

    members = sparse.csr_array((weights, (strata, np.arange(len(weights)))))
    totals, sizes = members.sum(axis=1) + _TINY, np.empty(len(values))
    for place, term in enumerate(values):  # in place, since this is the largest array that there is
        sizes[place] = np.sqrt(term**2 @ weights) + _TINY
        term -= (members @ term / totals)[strata]
        term *= roots / sizes[place]
    covariance = values @ values.T

    for ridge in _RIDGES:
        ridges = np.where(np.arange(len(values)) < rank, _MEANS_RIDGE, ridge)
        solved = linalg.lu_solve(linalg.lu_factor(covariance + np.diag(ridges)), misfit / sizes)
        changes = solved @ values / roots
        if 1 + changes.min() >= _LEAST_FACTOR:
            return weights * (1 + changes)
    return weights * (1 + changes * (_LEAST_FACTOR - 1) / changes.min())
