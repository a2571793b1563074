"""Pictures of rules, summaries and estimates. Needs matplotlib, which the `plot` extra installs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from herdjax.compression import Summary
from herdjax.integration import Integrator
from herdjax.measures import Gaussian, GaussianMixture, Measure, Rows
from herdjax.numerics.float64 import in_float64
from herdjax.quadrature import Rule
from herdjax.tables import Labelled, container, named_columns
from herdjax.tables.missing import empty_rows

_DRAWS = 5000
_MOST_PANELS = 24
_MOST_LABELS = 20


def _axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(layout="constrained")[1]


def _literal(text: Any) -> str:
    """Text that matplotlib shows as it is, without reading dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def points(
    rule: Rule, measure: Measure | None = None, *, dims: tuple[int, int] = (0, 1), ax: Axes | None = None
) -> Axes:
    """A rule's points over the target, with areas in proportion to the weights. Negative weights are hollow.

    `dims` picks two coordinates. In one dimension the weights are stems.
    """
    coordinates, weights = np.asarray(rule.points, float), np.asarray(rule.weights, float)
    dim = coordinates.shape[1]
    if measure is not None and measure.dim != dim:
        raise ValueError(f"The rule has dimension {dim} but the measure has dimension {measure.dim}.")
    if dim > 1 and (len(dims) != 2 or not all(0 <= index < dim for index in dims)):
        raise ValueError(f"dims must be two coordinates from 0 to {dim - 1}, not {dims}.")
    ax = _axes(ax)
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
        few = isinstance(measure, Rows) and measure.weights is None and len(measure.points) <= _DRAWS
        return np.asarray(measure.points if few else measure.sample(_DRAWS))  # type: ignore[attr-defined]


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
    """The MMD against the number of points, for one rule or for several by name."""
    named = rules if isinstance(rules, Mapping) else {rules.weighting: rules}
    for name, rule in named.items():
        if rule.mmd_history is None:
            raise ValueError(f"The rule {name!r} has no mmd_history. Pass one from hj.herd or hj.sbq.")
    ax = _axes(ax)
    lines = [ax.loglog(np.arange(1, len(rule.weights) + 1), np.asarray(rule.mmd_history))[0] for rule in named.values()]
    ax.legend(lines, map(_literal, named))
    ax.set(xlabel="points", ylabel="MMD")
    return ax


def marginals(summary: Summary, data: Any, *, weights: Any = None, columns: Sequence[str] | None = None) -> Figure:
    """Each column's distribution in the summary against the full data, given the `data` and `weights` it came from.

    Numbers and dates get distribution functions, and labels get bars for the commonest. `columns` picks some by name.
    A distribution function stops short of 1 by the share that is missing.
    """
    rows = data.points if isinstance(data, Rows) else data
    full, kept = named_columns(rows, summary.chains), named_columns(summary.data)
    names = list(full) if columns is None else [str(name) for name in columns]
    if missing := [name for name in names if name not in full or name not in kept]:
        raise ValueError(f"There is no column {missing[0]!r}. The summary has {list(kept)}.")
    if not 0 < len(names) <= _MOST_PANELS:
        raise ValueError(
            f"One figure takes 1 to {_MOST_PANELS} columns, not {len(names)}: pick some with columns=[...]."
        )
    if summary.from_weights and weights is None:
        raise ValueError("This summary came from weighted rows: pass the same weights.")
    source = container(rows, summary.chains)
    weights = source.aligned(weights, "weights") if isinstance(source, Labelled) else weights
    masses = np.ones(len(full[names[0]])) if weights is None else np.array(weights, float).ravel()
    if source.allows_missing:
        masses[empty_rows(source.fields())] = 0
    across = min(len(names), 4)
    down = -(-len(names) // across)
    figure = plt.figure(figsize=(3.2 * across, 2.5 * down + 0.3), layout="constrained")
    for place, name in enumerate(names, 1):
        ax = figure.add_subplot(down, across, place)
        sides = (full[name], masses / masses.sum()), (kept[name], np.asarray(summary.weights))
        (_distribution_functions if full[name].dtype.kind in "fiumM" else _bars)(ax, *sides)
        ax.set_title(_literal(name), fontsize=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


_SIDES: Any = {"label": "all rows", "color": "0.7"}, {"label": "summary", "color": "tab:blue"}


def _distribution_functions(ax: Axes, *sides: tuple[np.ndarray, np.ndarray]) -> None:
    for (values, weights), style, width in zip(sides, _SIDES, (4, 1.2), strict=True):
        order = np.argsort(values)
        shown = np.unique(np.linspace(0, len(values) - 1, _DRAWS).astype(int))
        ax.step(values[order][shown], np.cumsum(weights[order])[shown], where="post", linewidth=width, **style)
    if sides[0][0].dtype.kind == "M":
        ax.tick_params("x", labelrotation=45)


def _bars(ax: Axes, *sides: tuple[np.ndarray, np.ndarray]) -> None:
    (values, weights), _ = sides
    labels, codes = np.unique(values.astype(str), return_inverse=True)
    labels = labels[np.argsort(-np.bincount(codes, weights))[:_MOST_LABELS]]
    for (values, weights), style, shift in zip(sides, _SIDES, (-0.2, 0.2), strict=True):
        text = values.astype(str)
        ax.bar(np.arange(len(labels)) + shift, [weights[text == label].sum() for label in labels], 0.4, **style)
    ax.set_xticks(range(len(labels)), map(_literal, labels), rotation=45, ha="right")


def estimates(
    integrator: Integrator,
    output: Callable[[Any], Any] = lambda value: value,
    *,
    truth: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The estimate and its 95% interval against the number of results.

    If the integrand has several outputs, `output` picks one from a value, as in `lambda value: value["flow"]`.
    """
    history = integrator.history
    if not history:
        raise ValueError(f"An interval takes four results, and the integrator has {integrator.n}.")
    if sum(map(np.size, jax.tree.leaves(output(history[0].mean)))) != 1:
        raise ValueError("The integrand has several outputs. Pick one, as in estimates(integrator, lambda v: v[0]).")
    counts = [step.n for step in history]
    picked = [jax.tree.leaves([output(value) for value in (step.mean, *step.interval)]) for step in history]
    table: np.ndarray = np.array(picked).reshape(-1, 3)
    mean, low, high = table[:, 0], table[:, 1], table[:, 2]
    ax = _axes(ax)
    (line,) = ax.plot(counts, mean, marker="o", label="estimate")
    ax.fill_between(counts, low, high, color=line.get_color(), alpha=0.25, linewidth=0, label="95% interval")
    if truth is not None:
        ax.axhline(truth, color="black", linestyle="--", linewidth=1, label="truth")
    # The first intervals are often a thousand times as wide as the last, and would flatten the rest.
    later = slice(len(counts) // 2, None)
    ends = np.concatenate([low[later], high[later], [] if truth is None else [truth]])
    if np.ptp(ends) > 0:
        ax.set_ylim(ends.min() - np.ptp(ends) / 2, ends.max() + np.ptp(ends) / 2)
    ax.set_xscale("log")
    ax.set_xticks(counts, map(str, counts))
    ax.set_xticks([], minor=True)
    ax.set(xlabel="evaluations", ylabel="integral")
    ax.legend()
    return ax
