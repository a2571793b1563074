"""Points of their own for rare levels, which the standard rule would not reach and matching cannot move a point to."""

from typing import NamedTuple

import numpy as np
from scipy import special

from herdjax.rules.axes import HALF_WIDTH
from herdjax.rules.matching import PointMap

_CUTS = np.linspace(-7, 7, 1402)  # normal deviates: cells out to a mass of 1e-12
_DEVIATES, _MASSES = (_CUTS[1:] + _CUTS[:-1]) / 2, np.diff(special.ndtr(_CUTS))
_MATCHED = 1e-6  # of a standard deviation
_NEGLIGIBLE = 1e-9  # of a coordinate's variance


class Tails(NamedTuple):
    """Points in standard coordinates, their masses, and the bounds that keep all other points off their levels."""

    x: np.ndarray
    masses: np.ndarray
    low: np.ndarray
    high: np.ndarray


def missed(points: np.ndarray, w: np.ndarray, mean: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """The coordinates whose mean is wrong, or that have few levels and under half their variance."""
    own, variances = w @ (points - w @ points) ** 2, cov.diagonal()
    has_levels = (np.diff(np.sort(points, axis=0), axis=0) == 0).sum(0) >= len(points) / 2
    is_off = np.abs(w @ points - mean) > _MATCHED * variances**0.5 + 1e-14 * np.abs(mean)
    return (variances > 0) & (is_off | (has_levels & (2 * own < variances)))


def tails_of(point_map: PointMap, is_normal: np.ndarray, columns: np.ndarray, n: int) -> Tails:
    """For these columns, two points beyond each of the quantiles 1/n and 1 − 1/n: one each side of that tail's mean."""
    dim = len(columns)
    room = max(n // 2, n - 2 - 2 * int((~columns).sum()))
    low, high, found = np.full(dim, -np.inf), np.full(dim, np.inf), []
    for column in np.flatnonzero(columns)[:room]:
        x = np.zeros((len(_DEVIATES), dim))
        x[:, column] = _DEVIATES if is_normal[column] else (2 * special.ndtr(_DEVIATES) - 1) * HALF_WIDTH
        values = point_map.to_points(x)[:, column]
        if not np.isfinite(values).all():
            continue
        shares = _MASSES * (values - _MASSES @ values) ** 2
        inner = values[np.abs(_DEVIATES) <= -special.ndtri(1 / max(n, 4))]
        common = x[(values >= inner.min()) & (values <= inner.max()), column]
        low[column], high[column] = common.min(), common.max()
        for tail in (values < inner.min(), values > inner.max()):
            distances = np.abs(values - inner.mean())
            is_near = distances * (_MASSES @ tail) <= (1 + _NEGLIGIBLE) * (_MASSES * tail) @ distances
            for cells in map(np.flatnonzero, (tail & is_near, tail & ~is_near)):
                if shares[cells].sum() > _NEGLIGIBLE * shares.sum():
                    gaps = np.abs(values[cells] - np.average(values[cells], weights=_MASSES[cells]))
                    nearest = cells[gaps == gaps.min()]
                    found.append((shares[cells].sum() / shares.sum(), x[nearest[0]], _MASSES[cells].sum()))
    kept = sorted(found, key=lambda each: -each[0])[:room]
    return Tails(np.reshape([x for _, x, _ in kept], (-1, dim)), np.array([mass for *_, mass in kept]), low, high)
