"""`compress` of data in memory: checks on the way in, and the caller's container on the way out."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.compression.assignment import Metric
from herdjax.compression.choosing import Chosen, Job, choose_on_host, choose_rows, is_small
from herdjax.compression.copies import has_repeats, spread_over_copies, with_gradients_of_copies
from herdjax.compression.default_kernel import site_width
from herdjax.compression.marks import checked_against
from herdjax.compression.options import Options, check_options
from herdjax.compression.plan import LEAST_CROWDED, ROW_STEP, plan_for
from herdjax.compression.reading import Read, read
from herdjax.compression.scores import without_scores
from herdjax.compression.steering import steered_width
from herdjax.compression.summary import Summary
from herdjax.compression.table import AXES_ADVICE, Marks, Table, looks_transposed, table_floats
from herdjax.embeddings import checked_target
from herdjax.embeddings.lengthscale_check import warn_if_misscaled
from herdjax.gp.weights import Weighting
from herdjax.kernels import Kernel
from herdjax.measures import Empirical
from herdjax.numerics.checks import as_key, is_traced
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.memory import require_memory
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.transforms import frozen, refuse_gradient
from herdjax.numerics.unstable import eager_float64
from herdjax.selection.schedule import loop_floats
from herdjax.selection.sweeps import pool_stages
from herdjax.tables import Container, Tree

_take = in_float64(take_rows)
LEAST_EFFORT = 1e-3  # here the plan is down to one landmark and no sweeps, so there is nothing more to save
_NO_GRADIENT = (
    "compress passes gradients to the rows it returns, but not to weights, scores or a kernel. Put those in "
    "jax.lax.stop_gradient, then differentiate hj.bq_weights on the summary's rows."
)


def summarize(data: Any, n: int, options: Options) -> Summary:
    check_options(options, n)
    n, kernel, weighting, given = int(n), options.kernel, options.weighting, read(data, int(n), options)
    source, table = given.source, given.table
    if kernel is not None:
        checked_target(kernel, Empirical(np.zeros((1, table.shape[1]))))
    refuse_gradient((table.weights, table.score_blocks, kernel), _NO_GRADIENT)
    if n >= table.shape[0] and looks_transposed(given.matched, *table.shape):
        message = f"data has only {table.shape[0]} rows, of {table.shape[1]} columns, so all are kept. {AXES_ADVICE}."
        warnings.warn(message, stacklevel=3)
    key, effort = as_key(options.key), max(options.effort, LEAST_EFFORT)

    table = checked_against(without_scores(table), n, table.score_blocks is not None)
    rows, dim = table.shape
    counted = table.importance * table.varies() if dim >= LEAST_CROWDED and kernel is None else table.importance
    plan = plan_for(rows, dim, float(counted @ counted), n, weighting, float(effort), kernel is None)
    traced = is_traced((table, kernel, key))
    if traced and plan.searches and plan.pool <= ROW_STEP:  # a trace has a program of its own, so needs no padding
        plan = dataclasses.replace(plan, pool=min(plan.pool, max(rows, plan.capacity)))
    small = not traced and is_small(table, plan)
    if small and kernel is None:  # a search on a matrix compiles in half the time, and serves tables of any width
        plan = dataclasses.replace(plan, tabulated=plan.searches)
    width = (site_width(dim) if kernel is None else dim) + steered_width(table.marks, dim)
    search_floats = loop_floats(pool_stages(plan.capacity, weighting), plan.pool, width, weighting) + plan.floats(width)
    require_memory(
        table_floats(table.blocks) + plan.searches * search_floats + traced * n * dim,
        f"A summary of {n} rows",
        "Ask for fewer rows, less effort or weighting='equal'",
    )

    size = np.int32(n if weighting == "equal" else min(n, rows))
    job = Job(int(size) if traced else size, weighting, plan, bool(options.progress))
    if traced:
        chosen = choose_rows(*frozen((table, kernel)), key, job)
        indices, row_weights = _padded(_spread(chosen, frozen(table), size, weighting, key), n)
        chosen_rows = _taken(source, indices)
        if weighting != "equal" and isinstance(source, Tree):
            # Copies are equal only in what is matched.
            matched = {id(leaf) for leaf in getattr(given.matched, "leaves", [])}
            leaves = [leaf if id(leaf) in matched else None for leaf in source.leaves]
            chosen_rows = with_gradients_of_copies(chosen_rows, leaves, source.axes, table, indices)
    else:
        # Concrete data is compressed now, in full precision, even if the call stands inside someone's jit.
        with eager_float64():
            padded = table.padded()
            on_host = small or (kernel is None and table.stays_on_host)
            chosen = (choose_on_host if on_host else choose_rows)(padded, kernel, key, job)
            _check_lengthscale(kernel, chosen)
            indices, row_weights = _trimmed(_spread(chosen, padded, size, weighting, key))
        chosen_rows = _taken(source, indices)
    spreads = chosen.spreads if traced else np.asarray(chosen.spreads, np.float64)
    return _summary(given, options, n, chosen_rows, row_weights, indices, spreads)


def _summary(given: Read, options: Options, n: int, rows: Any, weights: Any, indices: Any, spreads: Any) -> Summary:
    marks = jax.tree.map(lambda mark: _at(mark, indices), frozen(given.table.marks)) or Marks(None, None, None)
    levels, strata = given.labels and given.labels.levels, marks.strata
    if not isinstance(levels, tuple | None):
        levels, strata = None, _at(levels, strata)
    features = None if options.features is None or given.names.features else _taken(given.matched, indices)
    leaves = [*given.table.blocks, *getattr(given.source, "leaves", [])]
    if not is_traced(indices) and any(isinstance(leaf, Array) for leaf in leaves):
        indices, weights = jax.device_put((indices, weights))
    return Summary(
        *(rows, weights, indices, options.weighting, given.source.row_shape, given.weighted, n),
        total=given.table.total(),
        features=features,
        focus=marks.focus,
        kept=marks.kept,
        names=given.names,
        _strata=strata,
        _labels=levels,
        _metric=Metric(options.kernel, spreads / given.table.importance.astype(spreads.dtype), given.columns),
    )


def _taken(source: Container, indices: Any) -> Any:
    """Concrete rows are taken now, even inside someone's jit. With concrete features, the rows may yet be traced."""
    if not isinstance(source, Tree) or is_traced((source.leaves, indices)):
        return source.take(indices)
    precision = jnp.result_type(float)
    with eager_float64(), jax.numpy_dtype_promotion("standard"):
        return jax.tree.map(lambda leaf: _narrowed(leaf, precision), source.take(indices))


def _at(values: Any, places: Any) -> Any:
    if not is_traced((values, places)):
        return np.asarray(values)[places]
    return _take(values, places).astype(jax.dtypes.canonicalize_dtype(values.dtype))


def _spread(chosen: Chosen, table: Table, n: Any, weighting: Weighting, key: Any) -> Chosen:
    if weighting != "equal":
        return chosen
    if not is_traced(chosen) and not has_repeats(*jax.device_get((chosen.indices, chosen.filled, n))):
        return chosen  # most data has no copies, and so nothing more to compile
    indices, weights, filled = spread_over_copies(table, chosen.indices, chosen.weights, chosen.filled, n, key)
    return chosen._replace(indices=indices, weights=weights, filled=filled)


def _check_lengthscale(kernel: Kernel | None, chosen: Chosen) -> None:
    if chosen.seen is None:
        return
    (points, pool, shares), weights, filled = jax.device_get((chosen.seen, chosen.weights, chosen.filled))
    if filled < np.count_nonzero(shares):  # or else the kernel had no say
        sample = Empirical(pool[shares > 0], shares[shares > 0])
        warn_if_misscaled(kernel, sample, points[:filled], weights[:filled], stacklevel=5)


def _narrowed(leaf: Any, precision: Any) -> Any:
    """A sharded measure holds float64 rows even with x64 off, and the caller could not compute with those."""
    return leaf.astype(precision) if isinstance(leaf, Array) and leaf.dtype == np.float64 else leaf


def _padded(chosen: Chosen, n: int) -> tuple[Array, Array]:
    """The padding repeats the last row, so that the indices still ascend and a repeat is beside its first use."""
    weights = jnp.pad(chosen.weights[:n], (0, max(n - len(chosen.indices), 0)))
    return chosen.indices[jnp.minimum(jnp.arange(n, dtype=chosen.filled.dtype), chosen.filled - 1)], weights


def _trimmed(chosen: Chosen) -> tuple[Any, Any]:
    indices, weights, filled = jax.device_get((chosen.indices, chosen.weights, chosen.filled))
    return indices[:filled].copy(), weights[:filled].copy()
