"""A summary against the data it came from."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from herdjax.compression import Summary
from herdjax.compression.features import matched
from herdjax.compression.options import Options
from herdjax.measures import Rows
from herdjax.plot.common import DRAWS, literal
from herdjax.tables import Container
from herdjax.tables.missing import empty_rows
from herdjax.tables.picking import Columns

_MOST_PANELS = 24
_MOST_LABELS = 20


def marginals(summary: Summary, data: Any, *, weights: Any = None, columns: Sequence[str] | None = None) -> Figure:
    """Each column's distribution in the summary against the full data.

    Numbers and dates get distribution functions, and labels get bars for the commonest. A distribution function stops
    short of 1 by the share that is missing.

    Args:
        summary: A `Summary`.
        data: All the rows, as `compress` had them.
        weights: As `compress` had them, unless they were the name of a column.
        columns: The names of up to 24 columns. By default they are those that were matched.

    Returns:
        The figure, with a panel for each column.

    Examples:
        >>> data = np.random.default_rng(0).normal(size=(1000, 2))
        >>> plot.marginals(hj.compress(data, 20), data).savefig("marginals.png")
    """
    named = summary.names
    options = Options(weights=named.weights, features=named.features, focus=named.focus, chains=summary.chains)
    table, source, _ = matched(data.points if isinstance(data, Rows) else data, options)
    own, features, _ = matched(summary.data, options._replace(chains=False))
    full, kept = _columns(table, source, columns), _columns(own, features, columns)
    names = list(full) if columns is None else [str(name) for name in columns]
    if missing := [name for name in names if name not in full or name not in kept]:
        raise ValueError(f"There is no column {missing[0]!r}. The summary has {list(kept) or own.names()}.")
    if not 0 < len(names) <= _MOST_PANELS:
        raise ValueError(
            f"One figure takes 1 to {_MOST_PANELS} columns, not {len(names)}: pick some with columns=[...]."
        )
    given = table.numbers(named.weights if weights is None else weights, "weights")
    if summary.from_weights and given is None:
        raise ValueError("This summary came from weighted rows: pass the same weights.")
    masses = np.ones(len(full[names[0]])) if given is None else np.array(given, float)
    is_labelled = summary.strata is not None and named.strata is None  # then no row is empty
    if source.allows_missing and source is table.source and summary.features is None and not is_labelled:
        masses[empty_rows(source.fields())] = 0
    across = min(len(names), 4)
    down = -(-len(names) // across)
    figure = plt.figure(figsize=(3.2 * across, 2.5 * down + 0.3), layout="constrained")
    for place, name in enumerate(names, 1):
        ax = figure.add_subplot(down, across, place)
        sides = (full[name], masses / masses.sum()), (kept[name], np.asarray(summary.weights))
        (_distribution_functions if full[name].dtype.kind in "fiumM" else _bars)(ax, *sides)
        ax.set_title(literal(name), fontsize=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def _columns(table: Columns, source: Container, wanted: Sequence[str] | None) -> dict[str, np.ndarray]:
    """Those of `source`, or else the wanted ones, which may be elements such as `theta[2]`. No others are read."""
    if wanted is not None:
        stems = {stem for name in map(str, wanted) for stem in (name, name.rpartition("[")[0])}
        source = table.only([name for name in table.names() if str(name) in stems], "columns")
    return {
        name: x for field in source.fields() for name, x in zip(field.names, np.asarray(field.values).T, strict=True)
    }


_SIDES: Any = {"label": "all rows", "color": "0.7"}, {"label": "summary", "color": "tab:blue"}


def _distribution_functions(ax: Axes, *sides: tuple[np.ndarray, np.ndarray]) -> None:
    for (values, weights), style, width in zip(sides, _SIDES, (4, 1.2), strict=True):
        order = np.argsort(values)
        shown = np.unique(np.linspace(0, len(values) - 1, DRAWS).astype(int))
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
    ax.set_xticks(range(len(labels)), map(literal, labels), rotation=45, ha="right")
