"""For each row of some data, the row of a summary that stands for it."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from herdjax.compression.balancing import rebalanced
from herdjax.compression.features import matched
from herdjax.compression.marks import Labels, read_labels
from herdjax.compression.nearest import Centres, nearest
from herdjax.compression.options import Names, Options
from herdjax.compression.plan import is_padded, padded_rows
from herdjax.kernels import Kernel
from herdjax.measures import Rows
from herdjax.numerics.arrays import namespace
from herdjax.numerics.checks import is_traced
from herdjax.numerics.transforms import frozen
from herdjax.numerics.unstable import eager_float64
from herdjax.tables import Container, Field
from herdjax.tables.encoding import all_missing, check_finite, column_names, encode, fill_missing, importances
from herdjax.tables.picking import Columns
from herdjax.tables.records import is_records

_TRACE = 1e-100  # a weight that makes a row's labels and gaps known to the encoding, and moves no mean
_EVERY_LABEL = 10**150  # an n at which no label or gap is too rare for an indicator


class Metric(eqx.Module):
    """The user's kernel, or else the columns' units."""

    kernel: Kernel | None
    units: Any
    columns: tuple[str, ...] = eqx.field(static=True)


class SummaryRows(NamedTuple):
    """What `assign` needs of a summary."""

    rows: Any
    weights: Any
    indices: Any
    row_shape: tuple[int, ...]
    strata: Any
    labels: tuple[Any, ...] | None


def assign(
    summary: SummaryRows, metric: Metric | None, data: Any, options: Options, strata: Any, balanced: bool
) -> Any:
    columns, source, names = matched(data.points if isinstance(data, Rows) else data, options)
    fields = _paired(_own_fields(summary.rows, options, names), columns.fields_of(source, names.strata))
    metric = metric or Metric(None, np.zeros(1), ())
    own, points, importance, encoded = _encoded(fields, source, summary.weights, metric.kernel is not None)
    if metric.kernel is not None and encoded != metric.columns:
        raise ValueError("The summary's kernel took other labels or gaps as its columns. Pass numeric features.")
    stored = {name: place for place, name in enumerate(metric.columns)}
    places, rows = np.array([stored.get(name, -1) for name in encoded]), math.prod(source.row_shape)
    own_labels, labels = _shared_labels(summary, read_labels(columns, strata), rows)
    indices = summary.indices if source.row_shape == summary.row_shape else np.full(len(own[0]), -1)
    centres = Centres(own, own_labels, summary.weights, indices, metric.units, places, importance, metric.kernel)
    if not rows:
        return np.zeros(source.row_shape, int)
    if is_traced((centres, points, labels)):
        if balanced:
            raise TypeError("balanced=True is solved on the host, so call it outside jit, vmap and grad.")
        return nearest(*frozen((centres, points, labels)))[0].reshape(source.row_shape)
    on_device = namespace(points) is jnp
    with eager_float64():
        if not on_device and is_padded(rows, len(places)):  # so that batches of about one length share a program
            padding = np.minimum(np.arange(padded_rows(rows, len(places))), rows - 1)
            points, labels = [block[padding] for block in points], labels[padding]
        found, is_own = map(np.asarray, nearest(centres, points, labels))
        found = found[:rows].astype(np.int64)
        found = rebalanced(centres, points, labels[:rows], found, is_own) if balanced else found
    return (jax.device_put if on_device else np.asarray)(found.reshape(source.row_shape))


def _own_fields(rows: Any, options: Options, names: Names) -> list[Field]:
    if options.features is not None and names.features is None:  # these are the features themselves
        return Columns(rows, False).source.fields()
    # The summary's few records may all lack a key, which then has no say.
    if names.features is not None and is_records(rows):
        options = options._replace(features=[name for name in names.features if Columns(rows, False).has(name)])
    columns, source, _ = matched(rows, options._replace(chains=False))
    return columns.fields_of(source, names.strata)


def _paired(own: list[Field], given: list[Field]) -> list[tuple[Field, Field]]:
    """By name, since new data may have its columns in another order."""
    by_name = {tuple(field.names): field for field in given}
    if lacking := [field.names for field in own if tuple(field.names) not in by_name]:
        shown = [name for field in given for name in field.names]
        raise ValueError(
            f"data must have the columns that were matched, but lacks {_span(lacking[0])}. It has {_span(shown)}."
        )
    return [(field, by_name[tuple(field.names)]) for field in own]


def _span(names: list[str]) -> str:
    return ", ".join(map(repr, names)) if len(names) <= 6 else f"{names[0]!r} to {names[-1]!r}"


def _encoded(
    pairs: list[tuple[Field, Field]], source: Container, weights: Any, has_kernel: bool
) -> tuple[Any, Any, Any, Any]:
    """The summary's rows and the data's as blocks of the same numeric columns, their importance and their names.

    The summary alone decides the columns, so that no row's result depends on the others. A label that it lacks is as
    far from one of its rows as from another. Only a user's kernel needs every column that it saw.
    """
    count, rows = len(weights), math.prod(source.row_shape)
    if not source.allows_missing and all(field.values.dtype.kind not in "OUSTmM" for pair in pairs for field in pair):
        own, blocks = (encode(list(side), 1, None) for side in zip(*pairs, strict=True))
        check_finite(blocks, "data")
        first, second = [block.values for block in own], [block.values for block in blocks]
    else:  # labels, times and gaps get their numbers from all the values at once
        fields = [own._replace(values=_joined(own.values, other.values)) for own, other in pairs]
        masses = np.r_[np.abs(weights) + _TRACE, np.full(rows, _TRACE * has_kernel)]
        blocks = encode(fields, _EVERY_LABEL, masses)
        blocks = fill_missing(blocks, _EVERY_LABEL, masses) if source.allows_missing else blocks
        blocks = blocks or all_missing(count + rows)
        check_finite([block._replace(values=block.values[count:]) for block in blocks], "data")
        joined = np.concatenate([block.values for block in blocks], axis=1, dtype=np.float64)
        first, second = [joined[:count]], [joined[count:]]
    return first, second, importances(blocks), column_names(blocks)


def _joined(first: Any, second: Any) -> np.ndarray:
    both = [np.asarray(first), np.asarray(second)]
    if both[0].dtype != both[1].dtype:  # as objects, nanoseconds would become plain integers
        both = [x.astype(f"{x.dtype.kind}8[us]") if x.dtype.kind in "mM" else x for x in both]
    kinds = {values.dtype.kind for values in both}
    return np.concatenate(both, dtype=None if len(kinds) == 1 or kinds <= set("biuf") else object)


def _shared_labels(summary: SummaryRows, labels: Labels | None, rows: int) -> tuple[Any, Any]:
    """Numbers that are equal where the labels are, for the summary's rows and the data's."""
    if labels is None:
        return np.zeros(len(summary.weights), np.int32), np.zeros(rows, np.int32)
    if summary.labels is None and is_traced((summary.strata, labels)):
        return summary.strata, jnp.asarray(labels.levels)[labels.codes]
    if is_traced(labels):
        raise TypeError("This summary's strata are not numbers, so they cannot be traced.")
    levels, codes = (
        (summary.labels, summary.strata) if summary.labels else np.unique(summary.strata, return_inverse=True)
    )
    known = {None if level != level else level: place for place, level in enumerate(levels)}
    places = [known.get(None if level != level else level, -1) for level in labels.levels]
    return codes, np.array(places, np.int32)[labels.codes]
