"""Pictures of what the runs of an expensive function say."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from matplotlib.axes import Axes
from scipy import special

from herdjax.integration import Integrator
from herdjax.integration.surrogate import Surrogate
from herdjax.plot.common import axes, literal
from herdjax.quadrature import Estimate

_LEVELS = special.ndtr(np.linspace(-3, 3, 61))
_MOST_GROUPS = 30
_BAND: dict[str, Any] = {"alpha": 0.25, "linewidth": 0, "label": "95% interval"}


def estimates(
    integrator: Integrator,
    output: Callable[[Any], Any] = lambda value: value,
    *,
    truth: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The estimate and its 95% interval against the number of results.

    Args:
        integrator: An `Integrator`, such as `estimate.integrator`.
        output: Picks one number from a value of f that has several, as in `lambda value: value["flow"]`.
        truth: A value to mark with a line.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

    Examples:
        >>> estimate = hj.integrate(lambda x: np.exp(x["a"]), {"a": stats.uniform(0, 1)}, 16)
        >>> plot.estimates(estimate.integrator, truth=np.e - 1).figure.savefig("estimates.png")
    """
    history = integrator.history
    if not history:
        raise ValueError(f"An interval takes four results, and the integrator has {integrator.n}.")
    if _size(output(history[0].mean)) != 1:
        raise ValueError("The integrand has several outputs. Pick one, as in estimates(integrator, lambda v: v[0]).")
    counts = [step.n for step in history]
    picked = [jax.tree.leaves([output(value) for value in (step.mean, *step.interval)]) for step in history]
    table: np.ndarray = np.array(picked).reshape(-1, 3)
    mean, low, high = table[:, 0], table[:, 1], table[:, 2]
    ax = axes(ax)
    (line,) = ax.plot(counts, mean, marker="o", label="estimate")
    if truth is not None:
        ax.axhline(truth, color="black", linestyle="--", linewidth=1, label="truth")
    # The first intervals are often a thousand times as wide as the last, and would flatten the rest.
    later = slice(len(counts) // 2, None)
    ends = np.concatenate([mean[later], low[later], high[later], [] if truth is None else [truth]])
    if np.ptp(ends := ends[np.isfinite(ends)]) > 0:
        ax.set_ylim(ends.min() - np.ptp(ends) / 2, ends.max() + np.ptp(ends) / 2)
    ax.fill_between(counts, *_to_edges(low, high, ax.set_ylim(ax.get_ylim())), color=line.get_color(), **_BAND)
    ax.set_xscale("log")
    ax.set_xticks(counts, map(str, counts))
    ax.set_xticks([], minor=True)
    ax.set(xlabel="evaluations", ylabel="integral")
    ax.legend()
    return ax


def distribution(
    surrogate: Surrogate, output: Callable[[Any], Any] = lambda value: value, *, ax: Axes | None = None
) -> Axes:
    """An output's distribution function, with its 95% band and a tick for each run.

    Args:
        surrogate: A `Surrogate`.
        output: Picks one number from a value of f that has several.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

    Examples:
        >>> estimate = hj.integrate(lambda x: np.exp(x["a"]), {"a": stats.uniform(0, 1)}, 16)
        >>> plot.distribution(estimate.integrator.surrogate()).figure.savefig("distribution.png")
    """
    picked = _Output.of(surrogate, output)
    runs, (mean, low, high) = picked(surrogate.values), picked.with_interval(surrogate.quantile(_LEVELS))
    ax = axes(ax)
    if len(places := np.unique(mean)) == len(mean):
        (line,) = ax.plot(mean, _LEVELS, label="estimate")
        limits = ax.set_xlim(ax.get_xlim())
        ax.fill_betweenx(_LEVELS, *_to_edges(low, high, limits), color=line.get_color(), **_BAND)
    else:  # the doubt is in the height of each step, which no quantile's interval shows
        masses = surrogate.probability(lambda value: jax.tree.leaves(value)[picked.leaf][picked.place] <= places)
        (line,) = ax.step(np.append(places[0], places), np.append(0, masses.mean), where="post", label="estimate")
        low, high = np.clip(masses.interval(), 0, 1)
        ax.fill_between(places, low, high, step="post", color=line.get_color(), **_BAND)
    ax.plot(runs, np.zeros_like(runs), "|", color="black", label="runs", scalex=False)
    ax.set(xlabel=literal(picked.name), ylabel="cumulative probability")
    ax.legend()
    return ax


def indices(
    surrogate: Surrogate, output: Callable[[Any], Any] = lambda value: value, *, ax: Axes | None = None
) -> Axes:
    """An output's first-order and total Sobol' indices with their 95% intervals, for the 30 largest totals.

    Args:
        surrogate: A `Surrogate`.
        output: Picks one number from a value of f that has several.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

    Examples:
        >>> estimate = hj.integrate(lambda x: np.exp(x[0]) + x[1], hj.Uniform([0, 0], 1), 16)
        >>> plot.indices(estimate.integrator.surrogate()).figure.savefig("indices.png")
    """
    picked, groups, found = _Output.of(surrogate, output, may_be_complex=True), surrogate.groups, surrogate.sobol()

    def by_group(estimate: Estimate) -> np.ndarray:
        if not surrogate.has_names:
            return picked.with_interval(estimate)
        return np.transpose([picked.with_interval(Estimate(estimate.mean[k], estimate.std[k])) for k in groups])

    first, total = by_group(found.first).clip(0, 1), by_group(found.total).clip(0, 1)
    shown = np.argsort(-total[0], kind="stable")[:_MOST_GROUPS]
    ax = axes(ax)
    for (mean, low, high), label, shift in ((first[:, shown], "first-order", -0.2), (total[:, shown], "total", 0.2)):
        ax.barh(np.arange(len(shown)) + shift, mean, 0.4, xerr=[mean - low, high - mean], label=label)
    names = [group if surrogate.has_names else f"x[{', '.join(map(str, np.ravel(group)))}]" for group in groups]
    ax.set_yticks(range(len(shown)), [literal(names[index]) for index in shown])
    ax.set(xlabel=f"share of the variance of {literal(picked.name)}", ylim=(len(shown) - 0.4, -0.6))
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)  # inside, it would hide a wide interval
    return ax


def leave_one_out(
    surrogate: Surrogate, output: Callable[[Any], Any] = lambda value: value, *, ax: Axes | None = None
) -> Axes:
    """Each run's prediction from the other runs, with its 95% interval, against its value.

    Args:
        surrogate: A `Surrogate`.
        output: Picks one number from a value of f that has several.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

    Examples:
        >>> estimate = hj.integrate(lambda x: np.exp(x["a"]), {"a": stats.uniform(0, 1)}, 16)
        >>> plot.leave_one_out(estimate.integrator.surrogate()).figure.savefig("leave_one_out.png")
    """
    picked = _Output.of(surrogate, output)
    runs, (mean, low, high) = picked(surrogate.values), picked.with_interval(surrogate.leave_one_out())
    ax = axes(ax)
    ax.errorbar(runs, mean, [mean - low, high - mean], fmt="o", markersize=3, linewidth=0.8)
    ax.axline((runs[0], runs[0]), slope=1, color="black", linestyle="--", linewidth=1)
    ax.set(xlabel=literal(picked.name), ylabel="predicted from the other runs")
    ax.set_title(f"leave-one-out error {picked(surrogate.loo_error):.2g}", fontsize=10)
    return ax


class _Output(NamedTuple):
    """One number in a value of f. Calling it picks that number from a value, or from each of several rows."""

    leaf: int
    place: tuple[int, ...]
    name: str

    @classmethod
    def of(cls, surrogate: Surrogate, output: Callable[[Any], Any], *, may_be_complex: bool = False) -> Self:
        if not isinstance(surrogate, Surrogate):
            raise TypeError(f"This takes a Surrogate, as from estimate.integrator.surrogate(), not {type(surrogate)}.")
        # Each number gets a tag of its own, which shows which one the function picks.
        rng = np.random.default_rng(0)
        tags = jax.tree.map(lambda rows: rng.uniform(1, 2, rows.shape[1:])[()], surrogate.values)
        chosen = np.ravel(jax.tree.leaves(output(tags))[:1]) if _size(output(tags)) == 1 else np.nan
        for leaf, (path, own) in enumerate(jax.tree.leaves_with_path(tags)):
            if np.any(own == chosen):
                if np.iscomplexobj(jax.tree.leaves(surrogate.values)[leaf]) and not may_be_complex:
                    raise TypeError("This output is complex. Have f return its modulus or its parts.")
                index = tuple(map(int, np.unravel_index(np.argmax(own == chosen), np.shape(own))))
                name = jax.tree_util.keystr(path, simple=True, separator=".") or "f"
                return cls(leaf, index, name + (str(list(index)) if index else ""))
        raise ValueError('output must pick one number of a value as it is, as lambda value: value["flow"][0] does.')

    def __call__(self, tree: Any) -> np.ndarray:
        rows: Any = np.asarray(jax.tree.leaves(tree)[self.leaf])
        return rows[..., *self.place]

    def with_interval(self, estimate: Estimate) -> np.ndarray:
        return np.array([self(each) for each in (estimate.mean, *estimate.interval())])


def _to_edges(low: np.ndarray, high: np.ndarray, limits: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """A band whose infinite ends reach the edges of the picture. Matplotlib would leave them out."""
    return np.where(np.isinf(low), min(limits), low), np.where(np.isinf(high), max(limits), high)


def _size(tree: Any) -> int:
    return sum(map(np.size, jax.tree.leaves(tree)))
