"""Recognising points that were rounded on their way through a file."""

import numpy as np

# How far rounding may move a point, in standard deviations of the coordinates. Short numbers such as 0.5 are more
# often the user's own than rounded, so they get less room than those that keep four significant digits.
_FOUR_DIGITS = 5e-4
_PRECISE_RADIUS = 0.05
_COARSE_RADIUS = 2e-3
_FLOAT32_DIGITS = 9  # enough to print any float32
_LARGEST_LEVEL = 2**31  # far past this, a continuous input's numbers are often whole too


def originals(
    told: np.ndarray, told_coordinates: np.ndarray, exact: np.ndarray, coordinates: np.ndarray, least_error: np.ndarray
) -> list[np.ndarray]:
    """For each row of `told`, the rows of `exact` that equal it or may have been rounded to it, nearest first.

    The coordinates of both are in standard deviations. Each input may be off by `least_error`, whatever its digits.
    """
    from scipy.spatial import KDTree  # slow to import

    is_level = (exact == exact.round()) & (np.abs(exact) < _LARGEST_LEVEL)
    neighbours = KDTree(coordinates).query_ball_point(told_coordinates, _PRECISE_RADIUS, np.inf, return_sorted=True)
    found = [np.array(indices, int) for indices in neighbours]
    for row in np.flatnonzero(list(map(len, found))):
        point, place, indices = told[row], told_coordinates[row], found[row]
        errors = np.abs(exact[indices] - point)
        distances = np.abs(coordinates[indices] - place).max(1)
        allowed = least_error + [_rounding_error(x) for x in point.tolist()] if errors.any() else 0
        is_rounded = (errors <= np.where(is_level[indices], 0, allowed)).all(1)
        is_near = (distances <= _COARSE_RADIUS) | (errors <= _FOUR_DIGITS * np.abs(point)).all(1)
        order = np.lexsort((distances, errors.any(1)))
        found[row] = indices[order][(is_rounded & is_near)[order]]
    return found


def could_be_rounded(told: float, exact: float) -> bool:
    """Whether `told` is `exact` to its last digit, and to four or more."""
    return abs(told - exact) <= min(_rounding_error(told) + 1e-12 * abs(exact), _FOUR_DIGITS * abs(exact))


def _rounding_error(x: float) -> float:
    """Half a unit in the last digit of x, and float32's error too if x may have been one."""
    with np.errstate(over="ignore"):
        is_float32 = float(np.float32(x)) == x
    mantissa, exponent = (np.format_float_scientific(np.float32(x)) if is_float32 else f"{x:.14e}").split("e")
    decimals = len(mantissa.split(".")[1].rstrip("0"))
    return 0.5 * 10.0 ** (int(exponent) - decimals) + (decimals < _FLOAT32_DIGITS) * 2.0**-22 * abs(x)
