"""Draws parted into modes, at the valleys that their scores show.

With the draws sorted along one axis, the trapezoid rule on their scores gives the log density along it, up to a
constant. A deep dip in that, where the draws also thin out, separates two modes. Each side is then split again.
"""

from collections.abc import Iterator

import numpy as np
from scipy import linalg

_SMALLEST_MODE = 10  # draws
_VALLEY_DEPTH = 5.0  # in log density: what is cut off there disturbs no identity
_VALLEY_THINNING = 3.0  # how many times sparser the draws are there than at the peaks


def split_modes(x: np.ndarray, s: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of each mode that a valley along a coordinate, or along the longest axis, parts from the rest."""
    if len(rows) > 2 * _SMALLEST_MODE:
        spread = x[rows].std(0)
        z, slopes = (x[rows] - x[rows].mean(0)) / np.where(spread > 0, spread, 1), s[rows] * spread
        axis = linalg.eigh(z.T @ z)[1][:, -1]
        for places, along in [*zip(z.T, slopes.T, strict=True), (z @ axis, slopes @ axis)]:
            if (cut := _valley(places, along)) is not None:
                yield from split_modes(x, s, rows[places <= cut])
                yield from split_modes(x, s, rows[places > cut])
                return
    yield rows


def _valley(places: np.ndarray, slopes: np.ndarray) -> float | None:
    """The last draw before a valley on one axis: the scores, summed along it, dip, and the draws thin out."""
    order, k = np.argsort(places), _SMALLEST_MODE
    places, slopes = places[order], slopes[order]
    gaps = np.diff(places)
    heights = np.r_[0, np.cumsum(gaps * (slopes[:-1] + slopes[1:]) / 2)]
    left, right = np.maximum.accumulate(heights)[:-1], np.maximum.accumulate(heights[::-1])[::-1][1:]
    depths = np.where(gaps > 0, np.minimum(left, right) - (heights[:-1] + gaps * slopes[:-1] / 2), 0)
    last = k - 1 + int(depths[k - 1 : 1 - k].argmax())
    if depths[last] < _VALLEY_DEPTH:
        return None
    # Where coordinates are correlated the sum is noisy, so a dip alone is not enough.
    k = max(k, min(last + 1, len(places) - last - 1) // 5)
    spans = places[k - 1 :] - places[: 1 - k]  # of k draws in a row
    tightest = max(spans[: last - k + 2].min(), spans[last + 1 :].min())
    return places[last] if spans[last - k // 2 + 1] > _VALLEY_THINNING * tightest else None
