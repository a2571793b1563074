"""Pictures of a model's evidence and posterior."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import ndimage

from herdjax.inference import Evidence, EvidenceIntegrator
from herdjax.plot.common import axes, literal

_MOST_COLUMNS = 20
_BINS = 48
_SHOWN = 0.002, 0.998  # the quantiles between which a parameter is drawn
_CONTOURS = 0.95, 0.5  # the shares of the mass that they enclose


def corner(result: Evidence, *, columns: Sequence[Any] | None = None, runs: bool = True) -> Figure:
    """Each parameter's posterior density, and for each pair the regions that hold 50% and 95% of the mass.

    Args:
        result: An `Evidence`.
        columns: Some of `result.names`. By default, all that vary.
        runs: Whether each call is a dot.

    Returns:
        The figure.

    Examples:
        >>> result = hj.evidence(lambda x: stats.norm.logpdf(0.5, x[0], 0.1), stats.norm(), 40)
        >>> plot.corner(result).savefig("corner.png")
    """
    if not isinstance(result, Evidence):
        raise TypeError(f"corner takes the result of hj.evidence, not {type(result)}.")
    posterior, names = result.posterior, result.names
    draws, weights = np.asarray(posterior.points), np.asarray(posterior.weights)
    if missing := [name for name in columns or () if name not in names]:
        raise ValueError(f"There is no parameter {missing[0]!r}. The posterior has {names}.")
    shown: list[int] = (
        np.flatnonzero(np.ptp(draws, axis=0)).tolist() if columns is None else list(map(names.index, columns))
    )
    if not 0 < (size := len(shown)) <= _MOST_COLUMNS:
        raise ValueError(f"One figure takes 1 to {_MOST_COLUMNS} parameters, not {size}: pick some with columns=[...].")
    ends = np.quantile(draws, _SHOWN, axis=0, weights=weights, method="inverted_cdf")
    margins = np.where(ends[1] > ends[0], (ends[1] - ends[0]) / 10, 0.5)
    edges = np.linspace(ends[0] - margins, ends[1] + margins, _BINS + 1).T
    labels = [f"x[{name}]" if names == list(range(len(names))) else literal(name) for name in names]

    figure = plt.figure(figsize=(1.7 * size + 1, 1.7 * size + 0.6), layout="constrained")
    for row, down in enumerate(shown):
        for column, across in enumerate(shown[: row + 1]):
            ax = figure.add_subplot(size, size, row * size + column + 1)
            if row == column:
                ax.stairs(np.histogram(draws[:, down], edges[down], weights=weights)[0], edges[down], fill=True)
                ax.set_yticks([])
            else:
                _regions(ax, draws[:, [across, down]], weights, edges[[across, down]])
                if runs:
                    ax.plot(*result.runs[:, [across, down]].T, ".", color="black", markersize=2)
                ax.set(ylim=edges[down, [0, -1]], ylabel=labels[down])
            ax.set(xlim=edges[across, [0, -1]], xlabel=labels[across])
            ax.label_outer()
    return figure


def log_evidence(
    results: Evidence | EvidenceIntegrator | Mapping[Any, Evidence | EvidenceIntegrator],
    *,
    truth: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """log Z and its 95% interval against the number of calls.

    Args:
        results: An `Evidence` or an `EvidenceIntegrator`, or a dict of them by the models' names.
        truth: A value to mark with a line.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

    Examples:
        >>> result = hj.evidence(lambda x: stats.norm.logpdf(0.5, x[0], 0.1), stats.norm(), 40)
        >>> plot.log_evidence(result).figure.savefig("log_evidence.png")
    """
    tables = {}
    for name, result in (results if isinstance(results, Mapping) else {"estimate": results}).items():
        integrator = result.integrator if isinstance(result, Evidence) else result
        if not isinstance(integrator, EvidenceIntegrator):
            raise TypeError(f"log_evidence takes results of hj.evidence, not {type(result)}.")
        if not (history := integrator.history):
            raise ValueError(f"All {integrator.n} values are -inf, so there is no estimate to draw.")
        tables[name] = np.array([(step.n, step.mean, *step.interval) for step in history])
    ax, ends, lines = axes(ax), [] if truth is None else [truth], []
    for table in tables.values():
        counts, mean, low, high = table.T
        lines += ax.plot(counts, mean, marker=".")
        ax.fill_between(counts, low.clip(-1e300), high.clip(max=1e300), color=lines[-1].get_color(), alpha=0.25, lw=0)
        # The first estimates can be thousands of nats out, and would flatten the rest.
        later = table[counts >= 2 * counts[-1] / 3, 1:]
        ends += list(later[np.isfinite(later)])
    if truth is not None:
        lines.append(ax.axhline(truth, color="black", linestyle="--", linewidth=1))
    margin = max(float(np.ptp(ends)) / 2, 0.05)
    ax.set(xlabel="likelihood calls", ylabel="log evidence", ylim=(min(ends) - margin, max(ends) + margin))
    ax.legend(lines, [*map(literal, tables), "truth"][: len(lines)])
    return ax


def _regions(ax: Axes, pairs: np.ndarray, weights: np.ndarray, edges: np.ndarray) -> None:
    masses = ndimage.gaussian_filter(np.histogramdd(pairs, list(edges), weights=weights)[0], 1.0)
    ordered = np.sort(masses, axis=None)[::-1]
    levels = ordered[np.searchsorted(ordered.cumsum() / ordered.sum(), _CONTOURS)]
    middles = (edges[:, 1:] + edges[:, :-1]) / 2
    ax.contourf(*middles, masses.T, np.unique([*levels, 2 * ordered[0]]), colors=["#c6dbef", "#6baed6"])
