"""One summary from the summaries of parts."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import numpy as np

from herdjax.compression.options import Options
from herdjax.compression.streams.stand_ins import StandIns
from herdjax.compression.summarizing import summarize
from herdjax.compression.summary import Summary
from herdjax.gp.weights import Weighting
from herdjax.kernels import Kernel
from herdjax.numerics.checks import Key, as_count, is_traced
from herdjax.tables import container
from herdjax.tables.joining import joined, on_devices
from herdjax.tables.schema import Schema

_AS_VALUES = object()  # how a keyword was given, if not by name


def merge(
    summaries: Iterable[Summary | None],
    n: int,
    *,
    kernel: Kernel | None = None,
    weighting: Weighting | None = None,
    key: Key = None,
    effort: float = 1.0,
    progress: bool = False,
) -> Summary:
    """n of the rows of several summaries, with weights, that stand for all of their data laid end to end.

    Each part counts by its total weight, or its number of rows, so give all parts weights on one scale. The parts must
    have had the same `features`, `weights`, `strata` and `focus`. Those carry over, as do their kept rows.

    Args:
        summaries: Of parts with the same columns, each best of 2n rows or more. None stands for a part with no rows.
        n: How many rows to keep.
        kernel: By default, the one that the parts had.
        weighting: By default, the one that the parts had.
        key: A JAX key or an integer, as for `compress`.
        effort: Trades time for accuracy, as for `compress`.
        progress: Show a progress bar.

    Returns:
        A `Summary`, which can be merged again. Its `indices` count through the parts' data in the order given.

    Examples:
        >>> parts = [hj.compress(np.full(30, 1.0), 4), hj.compress(np.full(10, 5.0), 4)]
        >>> summary = hj.merge(parts, 2)
        >>> print(summary.data, summary.weights)
        [1. 5.] [0.75 0.25]

    Notes:
        - Compress the parts with the default weighting, and pass any other here. Negative weights are refused, and
          equal ones pass on each stratum's share as they rounded it.
        - `compress` refuses a part whose weights are all zero, so filter those rows out first.
        - It cannot run under `jit`.
    """
    as_count(n)
    numbered = _parts(summaries)
    parts = list(numbered.values())
    options = _options(numbered)._replace(
        kernel=kernel or _shared(numbered, "kernel", lambda part: part._metric and part._metric.kernel),
        weighting=weighting or _shared(numbered, "weighting", lambda part: part.weighting),
        key=key,
        effort=effort,
        progress=progress,
    )
    starts = np.cumsum([0] + [math.prod(part.row_shape) for part in parts])
    positions = [np.asarray(part.indices, np.int64) + start for part, start in zip(parts, starts, strict=False)]
    draws = {part.row_shape[1:] for part in parts}  # chains of one length are still chains when joined
    row_shape = (sum(part.row_shape[0] for part in parts), *draws.pop()) if len(draws) == 1 else (int(starts[-1]),)
    data = _joined({number: part.data for number, part in numbered.items()})
    from_weights = any(part.from_weights for part in parts)
    devices = np.all([on_devices(container(part.data)) for part in parts], axis=0)
    rows = StandIns(data, options, np.concatenate(positions), row_shape, from_weights, devices)
    return rows.placed(summarize(data, n, options))


def _parts(summaries: Iterable[Summary | None]) -> dict[int, Summary]:
    if not isinstance(summaries, Iterable):
        raise TypeError(f"summaries must be a list of summaries, not a {type(summaries).__name__}.")
    parts = {number: part for number, part in enumerate(summaries) if part is not None}
    if not parts:
        raise ValueError("summaries is empty. Give at least one.")
    for number, part in parts.items():
        if not isinstance(part, Summary):
            raise TypeError(
                f"Part {number} is a {type(part).__name__}, but merge takes what compress returns. "
                "Compute delayed parts first, or delay merge as well."
            )
        if is_traced(part):
            raise TypeError("merge counts rows on the host, so call it outside jit, vmap and grad.")
        if np.ndim(part.weights) > 1:
            raise ValueError(
                f"Part {number} is a batch, as jax.vmap returns. Pass each summary, as jax.tree.map(lambda x: x[i], "
                "batch) gives it."
            )
        if part.total is None and part.from_weights:
            raise ValueError(
                f"Part {number} does not record the total weight of its rows. Compress it again, or set that, as "
                "dataclasses.replace(part, total=weights.sum()) does."
            )
        if not (np.asarray(part.weights) >= 0).all():
            raise ValueError(
                f"Part {number} has negative or NaN weights. Compress the parts with weighting='simplex', "
                "and pass any other weighting to merge."
            )
    return parts


def _options(numbered: dict[int, Summary]) -> Options:
    """What was named is named again, and what was given as values is given at the parts' rows."""
    parts, given = list(numbered.values()), {}
    for keyword in "features", "weights", "strata", "focus":
        given[keyword] = _shared(numbered, keyword, functools.partial(_how_given, keyword=keyword))
    if given["features"] is _AS_VALUES:
        given["features"] = _joined({number: part.features for number, part in numbered.items()})
    if given["focus"] is _AS_VALUES:
        given["focus"] = np.concatenate([part.focus for part in parts])
    if given["strata"] is _AS_VALUES:
        given["strata"] = np.concatenate([part.strata for part in parts])
    keep = np.concatenate(list(map(_kept, parts))) if any(part.kept is not None for part in parts) else None
    return Options(**given, keep=keep, masses=np.concatenate(list(map(_masses, parts))), in_order=True)


def _kept(part: Summary) -> np.ndarray:
    """A row that a summary repeats, as padding or for its weight, is kept once."""
    kept, firsts = np.zeros(len(part.weights), bool), np.unique(np.asarray(part.indices), return_index=True)[1]
    if part.kept is not None:
        kept[firsts] = np.asarray(part.kept)[firsts]
    return kept


def _masses(part: Summary) -> np.ndarray:
    weights = np.asarray(part.weights, np.float64)
    return weights / weights.sum() * float(math.prod(part.row_shape) if part.total is None else part.total)


def _how_given(part: Summary, keyword: str) -> Any:
    if (name := getattr(part.names, keyword)) is not None:
        return tuple(sorted(name, key=str)) if keyword == "features" else name
    return None if keyword == "weights" or getattr(part, keyword) is None else _AS_VALUES


def _shared(parts: dict[int, Summary], keyword: str, choice: Callable[[Summary], Any]) -> Any:
    (first, wanted), *others = ((number, choice(part)) for number, part in parts.items())
    for number, found in others:
        if not eqx.tree_equal(found, wanted):
            shown = ["values" if each is _AS_VALUES else repr(each) for each in (found, wanted)]
            mend = f", or pass {keyword} to merge" if keyword in ("kernel", "weighting") else ""
            raise ValueError(
                f"Part {number} had {keyword}={shown[0]}, but part {first} had {keyword}={shown[1]}. "
                f"Compress them alike{mend}."
            )
    return wanted


def _joined(tables: dict[int, Any]) -> Any:
    schema = Schema("part")
    for number, table in tables.items():
        schema.check(container(table), number)
    return joined(list(tables.values()))
