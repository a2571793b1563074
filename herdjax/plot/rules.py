"""Pictures of rules."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes

from herdjax.measures import Gaussian, GaussianMixture, Measure, Rows, as_measure
from herdjax.numerics.float64 import in_float64
from herdjax.plot.common import DRAWS, axes, literal
from herdjax.quadrature import Rule


def points(rule: Rule, measure: Any = None, *, dims: tuple[int, int] = (0, 1), ax: Axes | None = None) -> Axes:
    """A rule's points over the target, with areas in proportion to the weights. Negative weights are hollow.

    Args:
        rule: A `Rule`. In one dimension its weights are stems.
        measure: The target, to draw behind the points.
        dims: The two coordinates to show.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

    Examples:
        >>> target = hj.Gaussian([0.0, 0.0], [[1.0, 0.5], [0.5, 1.0]])
        >>> plot.points(hj.cubature(target, 16), target).figure.savefig("points.png")
    """
    coordinates, weights = np.asarray(rule.points, float), np.asarray(rule.weights, float)
    dim, measure = coordinates.shape[1], None if measure is None else as_measure(measure)
    if measure is not None and measure.dim != dim:
        raise ValueError(f"The rule has dimension {dim} but the measure has dimension {measure.dim}.")
    if dim > 1 and (len(dims) != 2 or not all(0 <= index < dim for index in dims)):
        raise ValueError(f"dims must be two coordinates from 0 to {dim - 1}, not {dims}.")
    ax = axes(ax)
    if dim == 1:
        if measure is not None:
            heights, edges = np.histogram(_draws(measure), 40)
            ax.stairs(heights * weights.max() / heights.max(), edges, fill=True, color="0.85")
        ax.stem(coordinates[:, 0], weights, basefmt=" ")
        ax.set(xlabel="x", ylabel="weight")
        return ax
    if isinstance(measure, Gaussian | GaussianMixture) and dim == 2:
        _contours(ax, measure, dims)
    elif measure is not None:
        background = _draws(measure)
        ax.scatter(background[:, dims[0]], background[:, dims[1]], s=3, color="0.8", linewidths=0, rasterized=True)
    areas = np.abs(weights) * min(2500 / np.abs(weights).sum(), 250 / np.abs(weights).max())
    (x, y), solid = coordinates[:, dims].T, weights >= 0
    ax.scatter(x[solid], y[solid], s=areas[solid], color="tab:blue", zorder=3)
    ax.scatter(x[~solid], y[~solid], s=areas[~solid], facecolors="none", edgecolors="tab:red", zorder=3)
    ax.set(xlabel=f"x[{dims[0]}]", ylabel=f"x[{dims[1]}]")
    return ax


def _draws(measure: Measure) -> np.ndarray:
    with jax.enable_x64(True):
        few = isinstance(measure, Rows) and measure.weights is None and len(measure.points) <= DRAWS
        return np.asarray(measure.points if few else measure.sample(DRAWS))  # type: ignore[attr-defined]


@in_float64
def _log_densities(measure: Measure, grid: Any) -> Array:
    return jax.vmap(jax.vmap(measure.log_density))(grid)


def _contours(ax: Axes, measure: Measure, dims: tuple[int, int]) -> None:
    draws = _draws(measure)
    grid = np.stack(
        np.meshgrid(*np.linspace(draws.min(0) - draws.std(0) / 4, draws.max(0) + draws.std(0) / 4, 150).T), -1
    )
    logs = np.asarray(_log_densities(measure, grid))
    levels = np.geomspace(0.01, 0.8, 6)
    ax.contour(grid[..., dims[0]], grid[..., dims[1]], np.exp(logs - logs.max()), levels, colors="0.65", linewidths=0.7)


def convergence(rules: Rule | Mapping[str, Rule], *, ax: Axes | None = None) -> Axes:
    """The MMD against the number of points, on logarithmic axes.

    Args:
        rules: A `Rule` from `herd` or `sbq`, or a dict of them by name.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

    Examples:
        >>> rule = hj.sbq(hj.RBF(), hj.Gaussian(0.0, 1.0), 12)
        >>> plot.convergence({"SBQ": rule}).figure.savefig("convergence.png")
    """
    named = rules if isinstance(rules, Mapping) else {rules.weighting: rules}
    for name, rule in named.items():
        if rule.mmd_history is None:
            raise ValueError(f"The rule {name!r} has no mmd_history. Pass one from hj.herd or hj.sbq.")
    ax = axes(ax)
    lines = [ax.loglog(np.arange(1, len(rule.weights) + 1), np.asarray(rule.mmd_history))[0] for rule in named.values()]
    ax.legend(lines, map(literal, named))
    ax.set(xlabel="points", ylabel="MMD")
    return ax
