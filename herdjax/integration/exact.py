"""Integrals that need no model: a finite support that has been covered, and quadratics."""

from collections.abc import Iterator

import numpy as np
from scipy import linalg

from herdjax.integration.budget import ROUNDING
from herdjax.integration.spaces import Space
from herdjax.numerics.cholesky import EPSILON

_ARITHMETIC = 1e-11  # of the values' range: a misfit below this is the function's own arithmetic


def places_in(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """For each of the rows, the index of an equal point, or −1."""
    labels = np.unique(np.vstack([points, rows]), axis=0, return_inverse=True)[1]
    places = np.full(labels.max() + 1, -1)
    places[labels[: len(points)]] = np.arange(len(points))
    return places[labels[len(points) :]]


def covering_weights(space: Space, coordinates: np.ndarray) -> np.ndarray | None:
    """The mass of each of some distinct points, if they include the whole support."""
    if space.support is None or len(space.support.masses) > len(coordinates):
        return None
    places = places_in(space.support.points, coordinates)
    return np.bincount(places, space.support.masses, len(coordinates)) if places.min() >= 0 else None


def quadratic_integrals(
    space: Space, coordinates: np.ndarray, runs: np.ndarray, centres: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The integral of each output that is a quadratic in the user's inputs, and its rounding error. Otherwise NaN."""
    values, rounding = runs.T - centres, 16 * EPSILON * np.abs(runs).max(1)  # they were rounded before being centred
    points = space.to_user(coordinates)
    centre, units = np.median(points, axis=0), np.ptp(points, axis=0)
    units = np.where(units > 0, units, 1)
    x = np.column_stack([np.ones(len(points)), (points - centre) / units])
    means, errors = np.full((2, values.shape[1]), np.nan)
    for left, right in _terms(space.dim):
        if len(left) >= len(points):
            break
        terms = x[:, left] * x[:, right]
        basis, singular, directions = linalg.svd(terms, full_matrices=False)
        kept = singular > ROUNDING * singular[0]  # a two-level input equals its square
        basis, singular, directions = basis[:, kept], singular[kept], directions[kept]
        misfit = np.abs(values - basis @ (basis.T @ values)).max(0)
        fits = np.isnan(means) & values.any(0) & (misfit <= _ARITHMETIC * np.ptp(values, axis=0) + rounding)
        # A run of leverage 1 is fitted whatever its value, so nothing confirms the terms that rest on it.
        if not fits.any() or (basis**2).sum(1).max() > 1 - ROUNDING or not space.inputs.has_exact_moments:
            continue
        moments = space.moments()
        sample = space.to_user(space.draws(len(x), 0))
        if _rank(x) < _rank(np.column_stack([x[:, 0], (sample - centre) / units])):
            break  # the points lie on a quadric, along which many functions agree
        first = np.append(1, (moments[0] - centre) / units)
        with np.errstate(invalid="ignore"):  # a heavy tail's moments are infinite
            second = np.outer(first, first) + linalg.block_diag(0, moments[1] / np.outer(units, units))
            weights = basis @ (directions @ second[left, right] / singular)
            if np.allclose(weights @ terms, second[left, right], rtol=ROUNDING, atol=ROUNDING):
                means[fits] = centres[fits] + weights @ values[:, fits]
                errors[fits] = np.abs(weights).sum() * (misfit + rounding)[fits]
    return means, errors


def _rank(x: np.ndarray) -> int:
    """Of all products of two columns, each row on a scale of its own."""
    x = x / np.linalg.norm(x, axis=1, keepdims=True)
    left, right = np.triu_indices(x.shape[1])
    return int(np.linalg.matrix_rank(x[:, left] * x[:, right], rtol=_ARITHMETIC))


def _terms(dim: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of columns of [1, x]: for a linear function, then with squares, and then with all products."""
    every, ones = np.arange(dim + 1), np.zeros(dim + 1, int)
    yield ones, every
    yield np.append(ones, every[1:]), np.append(every, every[1:])
    if dim > 1:
        yield np.triu_indices(dim + 1)  # type: ignore[misc]
