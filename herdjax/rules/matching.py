"""The least change to a rule that gives it a measure's mean and covariance.

It solves Σ wᵢ zᵢzᵢᵀ = E zzᵀ, for z = (1, point − mean), by Gauss–Newton steps of least norm. Points move in standard
coordinates and weights by factors, so the first stay in the support and the second positive.

Unlike `numerics/calibration.py`, it moves the points too, since a small rule has fewer weights than moments. And LSQR
finds each step from products with the Jacobian, so the d² / 2 products of coordinates are never tabulated.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.sparse.linalg import LinearOperator, lsqr

from herdjax.numerics.whitening import PrincipalAxes

_TOLERANCE = 1e-11  # in standard deviations
_MOST_STEPS, _MOST_HALVINGS, _MOST_INNER_STEPS = 40, 5, 150
_MOBILITY = 0.3  # of a log weight, against a coordinate: a weight disturbs every coordinate at once
_LARGEST_CHANGE = 0.15  # the mean squared move that exact moments are worth
_DIFFERENCE, _NEAR = 1e-4, 0.05  # the step of a finite difference, and that which looks for a jump
_HEAVY = 2.0  # a rule that misses a variance by this factor has not reached the tails that hold it


class PointMap(NamedTuple):
    """A map from standard coordinates within ±`bounds` to the measure's, in independent blocks of these `sizes`."""

    to_points: Callable[[np.ndarray], np.ndarray]
    bounds: np.ndarray
    sizes: list[int]

    def slopes(self, x: np.ndarray, points: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each k, the derivatives by the k-th coordinate of each block, and the matrix that picks those out."""
        starts, sizes = np.repeat(np.cumsum([0, *self.sizes])[:-1], self.sizes), np.repeat(self.sizes, self.sizes)
        found = []
        for k in range(max(self.sizes, default=0)):
            picks = 1.0 * (np.arange(len(starts))[:, None] == np.where(k < sizes, starts + k, -1))
            fine, ahead, behind = (self._secant(x, points, picks, step) for step in (_DIFFERENCE, _NEAR, -_NEAR))
            # Near a jump, as between levels or between a mixture's components, a coordinate stays where it is.
            bends = np.maximum(np.abs(ahead - fine), np.abs(behind - fine))
            is_smooth = bends <= np.abs(fine) / 2 + _NEAR * points.std(0)
            found.append((np.where((~is_smooth @ picks.T @ picks) > 0, 0, fine), picks))
        return found

    def _secant(self, x: np.ndarray, points: np.ndarray, picks: np.ndarray, step: float) -> np.ndarray:
        steps = np.where(np.abs(x + step) < self.bounds, step, -step)
        return (self.to_points(x + steps * picks.any(1)) - points) / (steps @ picks + ~picks.any(0))


class _Goal(NamedTuple):
    """Σ w z zᵀ = `products` wherever `wanted`, for z = (1, (point − mean) · matrix)."""

    mean: np.ndarray
    matrix: np.ndarray
    products: np.ndarray
    wanted: np.ndarray

    def terms(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(points)), (points - self.mean) @ self.matrix])

    def misfit(self, points: np.ndarray, w: np.ndarray) -> np.ndarray:
        z = self.terms(points)
        return np.where(self.wanted, z.T * w @ z - self.products, 0)


def matched(point_map: PointMap, x: np.ndarray, w: np.ndarray, mean: np.ndarray, cov: np.ndarray) -> tuple[Any, Any]:
    """Points and weights with as many of these moments as a small change can give. An unknown one may be NaN."""
    points = point_map.to_points(x)
    for goal in _goals(points, w, mean, cov):
        with np.errstate(over="ignore", invalid="ignore"):
            if found := _solve(point_map, goal, x, points, w):
                return found
    return points, w


def _goals(points: np.ndarray, w: np.ndarray, mean: np.ndarray, cov: np.ndarray) -> Iterator[_Goal]:
    """From the most to the least: every moment, then none that lies far in a tail, no covariance, and no variance."""
    own, variances = w @ (points - w @ points) ** 2, cov.diagonal()
    has_mean = np.isfinite(mean) & ((np.ptp(points, axis=0) > 0) | (len(w) == 1))
    has_variance = has_mean & np.isfinite(variances) & (variances > 0)
    is_light = has_variance & (_HEAVY * own > variances)
    matrix = np.diag(np.where(has_mean, np.where(has_variance, variances, own + (own == 0)), np.inf) ** -0.5)
    mean, is_known = np.where(has_mean, mean, 0), np.isfinite(cov)
    scaled = matrix @ np.where(is_known, cov, 0) @ matrix
    full, light = (np.outer(each, each) & is_known for each in (has_variance, is_light))
    tried: list[np.ndarray] = []
    for means, pairs in [
        (has_mean, full),
        (has_mean, light),
        (has_mean, np.diag(is_light)),
        (has_mean, np.zeros_like(full)),
        (is_light, np.zeros_like(full)),
    ]:
        wanted = np.block([[np.ones((1, 1), bool), means[None]], [means[:, None], pairs]])
        if any((wanted == each).all() for each in tried):
            continue
        tried.append(wanted)
        turn = np.eye(len(mean))
        if (pairs == np.outer(means, means)).all():  # whitened, strong correlations do not slow the solver
            values, vectors = PrincipalAxes.of(scaled * pairs)
            turn = vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])
            wanted = np.ones((1 + turn.shape[1],) * 2, bool)
        products = np.pad(turn.T @ scaled @ turn, (1, 0))
        products[0, 0] = 1
        yield _Goal(mean, matrix @ turn, products, wanted)


def _solve(point_map: PointMap, goal: _Goal, x: np.ndarray, points: np.ndarray, w: np.ndarray) -> tuple | None:
    """Gauss–Newton steps of least norm, each halved until it helps. None if they stall or go too far."""
    first_x, first_w = x, w
    tolerance = _TOLERANCE + 1e-15 * (np.abs(goal.mean) @ np.abs(goal.matrix)).max(initial=0)
    misfit = goal.misfit(points, w)
    for _ in range(_MOST_STEPS):
        if np.abs(misfit).max() < tolerance:
            return points, w
        moves, logs = _step(goal, point_map.slopes(x, points), points, w, misfit)
        longest = 1 / max(1, np.abs(logs).max() / 2, np.abs(moves).max())
        for length in longest * 0.5 ** np.arange(_MOST_HALVINGS):
            new_x = (x + length * moves).clip(-point_map.bounds, point_map.bounds) if point_map.sizes else x
            new_points, new_w = point_map.to_points(new_x), special.softmax(np.log(w) + length * logs)
            new_misfit = goal.misfit(new_points, new_w)
            if np.linalg.norm(new_misfit) < (1 - length / 10) * np.linalg.norm(misfit):
                break
        else:
            return None
        x, points, w, misfit = new_x, new_points, new_w, new_misfit
        if w @ ((x - first_x) ** 2).mean(1) + special.rel_entr(w, first_w).sum() > _LARGEST_CHANGE:
            return None
    return None


def _step(goal: _Goal, slopes: list, points: np.ndarray, w: np.ndarray, misfit: np.ndarray) -> tuple[np.ndarray, ...]:
    """The moves and the changes of log weight that undo the misfit to first order, least in the weighted norm."""
    z, roots = goal.terms(points), np.sqrt(w)[:, None]

    def unpack(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table = flat.reshape(len(w), -1) / roots
        return table[:, 1:], _MOBILITY * table[:, 0]

    def forward(flat: np.ndarray) -> np.ndarray:
        moves, logs = unpack(flat)
        shifts = sum((slope * (moves @ picks) for slope, picks in slopes), np.zeros_like(points)) @ goal.matrix
        half = z.T * w @ (np.pad(shifts, ((0, 0), (1, 0))) + logs[:, None] * z / 2)
        return ((half + half.T) * goal.wanted).ravel()

    def backward(flat: np.ndarray) -> np.ndarray:
        multipliers = flat.reshape(misfit.shape) * goal.wanted
        pulls = z @ (multipliers + multipliers.T)
        by_points = pulls[:, 1:] @ goal.matrix.T
        by_moves = sum(((slope * by_points) @ picks.T for slope, picks in slopes), np.zeros_like(points))
        return (roots * np.column_stack([_MOBILITY * (pulls * z).sum(1) / 2, by_moves])).ravel()

    jacobian = LinearOperator((misfit.size, points.size + len(w)), forward, backward, dtype=float)
    return unpack(lsqr(jacobian, -misfit.ravel(), atol=1e-6, btol=1e-6, iter_lim=_MOST_INNER_STEPS)[0])
