"""Rules for any measure that can be drawn from: the standard rule through its quantiles, with its moments matched."""

import warnings
from typing import Any

import numpy as np
from jax import Array
from scipy import special

from herdjax.measures import Measure
from herdjax.measures.coordinates import Coordinates
from herdjax.numerics.checks import require_finite
from herdjax.numerics.float64 import in_float64, nan_if_rounded, returns_float32
from herdjax.quadrature.coverage import with_coverage_checked
from herdjax.quadrature.rule import Rule
from herdjax.rules.axes import FARTHEST, HALF_WIDTH, to_cube
from herdjax.rules.matching import PointMap, matched
from herdjax.rules.standard import standard_columns
from herdjax.rules.tails import missed, tails_of

_MOST_ROUNDS = 3  # of giving points to tails: the smaller rule that is left may miss other levels
_MOST_LOST = 0.2  # of the variance of the sum of the rare inputs, before that is worth a warning


def traced_rule(measure: Measure, n: int) -> Rule:
    """Its moments are not matched, since that is done on the host."""
    x, weights = standard_columns(is_normal := measure.normal_columns(), n)
    return Rule(*_carried(measure, to_cube(x, is_normal), weights, returns_float32()), "simplex")


def matched_rule(space: Coordinates, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the inputs that vary, and their weights. Needs x64 on."""
    is_normal = (space.is_normal & ~space.is_discrete) | ~space.is_standard
    point_map = PointMap(
        lambda x: space.to_user(space.from_normal(special.ndtri(to_cube(x, is_normal)))),
        np.where(is_normal, FARTHEST, HALF_WIDTH * (1 - 1e-6)),
        [each.dim for each in space.charts],
    )
    points, weights = _matched_with_tails(point_map, is_normal, space.moments(), n)
    require_finite(points, "The measure's draws")
    # Discrete inputs can give one point twice, and f need not be run twice.
    _, first, copies = np.unique(points, axis=0, return_index=True, return_inverse=True)
    return points[np.sort(first)], np.bincount(copies, weights)[np.argsort(first)]


def _matched_with_tails(point_map: PointMap, is_normal: np.ndarray, known: Any, n: int) -> tuple[Any, Any]:
    best = matched(point_map, *standard_columns(is_normal, n), *known)
    wrong, columns = missed(*best, *known), np.zeros_like(is_normal)
    for _ in range(_MOST_ROUNDS if n > 1 else 0):
        if not (wrong & ~columns).any():
            break
        columns |= wrong
        tails = tails_of(point_map, is_normal, columns, n)
        x, w = standard_columns(is_normal, n - len(tails.x))
        x, w = np.vstack([x.clip(tails.low, tails.high), tails.x]), np.r_[w * (1 - tails.masses.sum()), tails.masses]
        rule = matched(point_map._replace(bounds=np.maximum(point_map.bounds, np.abs(x).max(0))), x, w, *known)
        wrong = missed(*rule, *known)
        if wrong.sum() < missed(*best, *known).sum():
            best = rule
    _warn_if_apart(*best, known, columns & ~missed(*best, *known))
    return best


def _warn_if_apart(points: np.ndarray, weights: np.ndarray, known: Any, columns: np.ndarray) -> None:
    """A point of a tail has one rare value, so with many such inputs the rule lacks the cases that have two."""
    if columns.sum() > 1 and not np.triu(cov := known.spread[np.ix_(columns, columns)], 1).any():
        z = (points[:, columns] - known.mean[columns]) / np.sqrt(cov.diagonal())
        if weights @ z.sum(1) ** 2 < (1 - _MOST_LOST) * weights @ (z**2).sum(1):
            warnings.warn(
                f"{len(points)} points are too few for {columns.sum()} inputs with rare values: too few of them have "
                "two rare values at once, so sums of those inputs vary too little. Raise n.",
                stacklevel=7,
            )


@in_float64
def _carried(measure: Measure, u: Any, weights: Array, float32_out: bool) -> tuple[Array, Array]:
    points, weights = with_coverage_checked(Measure.at_uniform, measure, u, weights)
    return nan_if_rounded(points, float32_out), weights
