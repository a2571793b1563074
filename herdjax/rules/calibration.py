"""Improvements to a large standard rule, at a cost linear in its size.

`calibrated` changes the weights by exponential tilting (`numerics/calibration.py`), so that Σ wᵢ f(xᵢ) = E f for some
hundreds of even functions f with known means. `stratified` moves the points, so that each coordinate is evenly spread.
"""

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.numerics.calibration import calibrate
from herdjax.rules.axes import Axes
from herdjax.rules.energy import axis_bumps, radius_bumps

_POINTS_PER_FEATURE = 3  # with fewer, the weights would grow uneven
_MOST_CENTRES = 400  # of RBFs: the cost grows as their square
_MOST_ENTRIES = 2e7  # of the table of features
_FREQUENCY = 1.15  # of the RBFs, in radians per standard deviation
_RIDGE = 1e-9  # wide RBFs are nearly collinear
_TAILS = 0.1  # the share of a normal's mass over which `stratified` fades out: smooth functions need those points
MOST_CALIBRATED = 10  # in more dimensions a few hundred RBFs explain too little to pay for uneven weights


def calibrated(axes: Axes, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The weights nearest to w, in relative entropy, for which pairs ±x integrate many smooth functions exactly."""
    room = int(min(len(x) / _POINTS_PER_FEATURE, _MOST_ENTRIES / len(x)))
    if len(x) <= 2 * axes.dim or not room:
        return w
    columns = [*radius_bumps(axes, (x**2).sum(1, keepdims=True))[0]]
    if 12 * axes.dim <= room:
        columns += [x**2 - 1, *axis_bumps(axes, x**2)[0]]
    if axes.dim <= MOST_CALIBRATED:
        centres, precision = x[: min(room, _MOST_CENTRES)], _FREQUENCY**2 / axes.dim
        bells = sum(np.exp(-precision / 2 * cdist(x, sign * centres, "sqeuclidean")) for sign in (1, -1))
        columns.append(bells / 2 - axes.rbf_means(centres, precision)[0])
    return calibrate(w, np.hstack(columns), 0.0, _RIDGE, "entropy")


def stratified(axes: Axes, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Pairs ±x, with each coordinate in the middle of its weight's share of the mass, as in a Latin hypercube."""
    order, middles = np.argsort(np.abs(x), axis=0), np.empty_like(x)
    np.put_along_axis(middles, order, w[order].cumsum(0) - w[order] / 2, 0)
    fading = np.where(axes.is_normal, ((1 - middles) / _TAILS).clip(0, 1) ** 2, 1)
    return x + fading * (np.sign(x) * axes.quantiles((1 + middles.clip(max=1 - 1e-15)) / 2) - x)
