"""The rule for standard coordinates. It is built in NumPy, so that no size compiles anything, and then kept.

It minimises `energy` by L-BFGS, over the points and the log weights. The points are whitened inside the objective, so
that Σ wᵢ xᵢ = 0 and Σ wᵢ xᵢxᵢᵀ = I hold at every step. A rule too large for that keeps its Sobol' points, and has its
weights calibrated instead.

From 2d points on it is made of pairs ±x, which integrate every odd function exactly; an odd n adds the centre.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize, special

from herdjax.numerics.memory import require_memory
from herdjax.numerics.sampling import MOST_SOBOL_DIMENSIONS, normal_net
from herdjax.numerics.whitening import PrincipalAxes
from herdjax.rules.axes import Axes
from herdjax.rules.calibration import MOST_CALIBRATED, calibrated, stratified
from herdjax.rules.energy import energy

_MOST_STEPS, _USEFUL_STEPS, _FEWEST_STEPS = 300, 30, 8  # of the descent, as far as the work below allows
_USUAL_WORK, _MOST_WORK = 6e7, 2.2e8  # in entries of a Gram matrix, each about 10 ns
_WALL = 0.995  # of the bounds: where a penalty starts, so that the descent ends inside them
_WIDENING = 0.7  # the starting points' extra variance, times √d: about a sixth of their effective number is lost
_FEWEST_STRATIFIED = 1000  # with fewer points the descent has time to do it, and the moves would be too large
_MOST_CLIPS = 500  # points that have not fitted their box by then give way to `_harmonic`'s, which do


def standard_columns(is_normal: np.ndarray, n: int) -> tuple[Any, Any]:
    """A copy of the standard rule, with its normal and uniform columns in this order."""
    x, w = standard_rule(Axes.of(is_normal), n)
    return x[:, np.argsort(~is_normal, kind="stable").argsort()], w.copy()


@functools.lru_cache(maxsize=128)
def standard_rule(axes: Axes, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights with mean 0; from 2 points, variances 1; and from d + 1 points, covariance I."""
    require_memory(20 * n * axes.dim + 8 * min(n, axes.dim) ** 2, f"A rule of {n} points", "Ask for fewer points")
    if n == 1 or not axes.dim:
        x, w = np.zeros((n, axes.dim)), np.full(n, 1 / n)
    else:
        mirrored = n >= 2 * axes.dim
        steps = _affordable_steps(n // 2 if mirrored else n, n, axes.dim)
        x, w = _start(axes, n, mirrored, widen=bool(steps) or axes.dim <= MOST_CALIBRATED)
        if steps:
            x, w = _descend(axes, x, w, mirrored, steps)
        elif mirrored:
            x = _whitened(x, w, mirrored)[0]
            w = calibrated(axes, x, w)
        if mirrored and n >= max(_FEWEST_STRATIFIED, 16 * axes.dim):
            x = stratified(axes, _whitened(x, w, mirrored)[0], w)
        x, w = _inside(axes, x, w, mirrored) or _harmonic(axes, len(x), n, mirrored)
        if mirrored:
            pairs = n // 2
            x, w = np.vstack([x, -x[:pairs]]), np.concatenate([w[:pairs] / 2, w[pairs:], w[:pairs] / 2])
    return x, w


def _affordable_steps(rows: int, n: int, dim: int) -> int:
    cost = rows * n * (1 + dim / 25) + 12 * rows * dim + (n > dim) * dim**3 / 15
    steps = int(min(max(_USUAL_WORK / cost, _USEFUL_STEPS), _MOST_WORK / cost, _MOST_STEPS))
    # In few dimensions calibration does nearly as well as a short descent.
    return steps if steps >= (_USEFUL_STEPS if dim <= MOST_CALIBRATED else _FEWEST_STEPS) else 0


def _start(axes: Axes, n: int, mirrored: bool, widen: bool) -> tuple[np.ndarray, np.ndarray]:
    """Sobol' points, from a normal somewhat too wide: the tails, where most of the error arises, get more of them."""
    count = n // 2 if mirrored else n
    if count > 2 * axes.dim and axes.dim <= MOST_SOBOL_DIMENSIONS:
        u = special.ndtr(normal_net(count, axes.dim, 0))
    else:  # so few Sobol' points can have equal columns
        rng = np.random.default_rng(0)
        u = (rng.random((count, axes.dim)).argsort(0) + rng.uniform(0.25, 0.75, (count, axes.dim))) / count
    x = axes.quantiles(u)
    extra = widen * _WIDENING / max(axes.normal, 1) ** 0.5 * max(0, 1 - 2 * axes.dim / count)
    w = special.softmax(-extra / 2 * (x[:, : axes.normal] ** 2).sum(1))
    x[:, : axes.normal] *= (1 + extra) ** 0.5
    if mirrored and n % 2:
        x, w = np.vstack([x, np.zeros(axes.dim)]), np.append(w * (1 - 1 / n), 1 / n)
    return x.clip(-axes.bounds, axes.bounds), w


def _whitened(y: np.ndarray, w: np.ndarray, mirrored: bool) -> tuple[np.ndarray, Callable[[np.ndarray], tuple]]:
    """The nearest points with the right moments, and the map from a gradient by them to gradients by y and w."""
    y = y if mirrored else y - w @ y
    is_full = mirrored or len(y) > y.shape[1]
    axes = PrincipalAxes.of(y.T * w @ y) if is_full else PrincipalAxes(w @ y**2, None)
    vectors, roots = axes.directions, np.sqrt(np.maximum(axes.variances, 1e-300))

    def whiten(rows: np.ndarray) -> np.ndarray:
        return rows @ axes.stretch(1 / roots) if is_full else rows / roots

    def pull_back(by_x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if is_full:
            by_root = vectors.T @ (y.T @ by_x) @ vectors
            by_cov = -(by_root + by_root.T) / (2 * np.outer(roots, roots) * np.add.outer(roots, roots))
            pushed = y @ (vectors @ by_cov @ vectors.T)
        else:
            pushed = -y * (y * by_x).sum(0) / (2 * roots**3)
        by_y, by_w = whiten(by_x) + 2 * w[:, None] * pushed, (pushed * y).sum(1)
        return (by_y, by_w) if mirrored else (by_y - np.outer(w, by_y.sum(0)), by_w - y @ by_y.sum(0))

    return whiten(y), pull_back


def _descend(axes: Axes, x: np.ndarray, w: np.ndarray, mirrored: bool, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Move points and weights together by L-BFGS, among the rules that have the right moments."""
    units = (len(w) * w[:, None]) ** -0.5  # a light point must move further to matter as much
    moves = np.ones((len(w), 1 + axes.dim))
    moves[:, 0] = len(w) > axes.dim or not mirrored  # d pairs are an orthogonal frame, at its best with equal weights
    moves[:, 1:] = x.any(1, keepdims=True)  # the centre has no mirror image, so it stays

    def unpack(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table = flat.reshape(len(w), -1) * units
        return table[:, 1:], special.softmax(table[:, 0])

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        y, weights = unpack(flat)
        points, pull_back = _whitened(y, weights, mirrored)
        held = points.clip(-_WALL * axes.bounds, _WALL * axes.bounds)
        value, by_x, by_w = energy(axes, held, weights, mirrored)
        beyond = points - held
        by_y, through_points = pull_back(np.where(beyond == 0, by_x / value, 2 * beyond))
        by_w = by_w / value + through_points
        gradient = np.column_stack([weights * (by_w - weights @ by_w), by_y]) * units * moves
        return np.log(value) + (beyond**2).sum(), gradient.ravel()

    first = np.column_stack([np.log(w), _whitened(x, w, mirrored)[0]]) / units
    options = {"maxfun": steps, "maxiter": steps, "ftol": 1e-8, "gtol": 1e-7}
    return unpack(optimize.minimize(objective, first.ravel(), jac=True, method="L-BFGS-B", options=options).x)


def _inside(axes: Axes, x: np.ndarray, w: np.ndarray, mirrored: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """Whiten and clip in turn, until the points have the right moments within the bounds."""
    for _ in range(_MOST_CLIPS):
        x = _whitened(_whitened(x, w, mirrored)[0], w, mirrored)[0]  # the second pass removes the first's rounding
        excess = np.maximum(np.abs(x) - axes.bounds, 0)
        if not excess.any():
            return x, w
        # Whitening undoes part of each clip, so go past the bound.
        x = np.sign(x) * np.where(excess > 0, np.maximum(axes.bounds - excess - 1e-3, axes.bounds / 2), np.abs(x))
    return None


def _harmonic(axes: Axes, rows: int, n: int, mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
    """Columns of the discrete Hartley transform: orthogonal, and within ±√2, so they fit any box."""
    count = n // 2 if mirrored else n
    angles = 2 * np.pi / count * np.outer(np.arange(count), 1 + np.arange(axes.dim) % (count - (not mirrored)))
    x, w = np.pad(np.cos(angles) + np.sin(angles), ((0, rows - count), (0, 0))), np.ones(rows)
    w[count:] = 0.5
    return _whitened(x, w / w.sum(), mirrored)[0], w / w.sum()
