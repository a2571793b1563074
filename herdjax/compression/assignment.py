"""For each row of some data, the row of a summary that stands for it."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.compression.arrays import namespace
from herdjax.compression.balancing import balanced_assignment
from herdjax.compression.columns import check_finite, encode, fill_missing
from herdjax.compression.marks import Labels, read_labels
from herdjax.compression.options import Options
from herdjax.compression.picking import matched
from herdjax.compression.plan import LONGEST_PADDED, padded_rows
from herdjax.compression.reading import column_names
from herdjax.kernels import Kernel
from herdjax.measures import Rows
from herdjax.numerics.checks import is_traced
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.sharding import on_each_device, row_mesh, take_rows
from herdjax.numerics.tiles import map_tiles, tile_side
from herdjax.numerics.transforms import frozen
from herdjax.numerics.unstable import eager_float64
from herdjax.tables import Container, Field

_OTHER_ROWS = 1e-100  # their weight in the encoding, which so comes from the summary and yet knows their labels
_EVERY_LABEL = 10**150  # an n at which no label or gap is too rare for an indicator


class Metric(eqx.Module):
    """The user's kernel, or else the columns' units."""

    kernel: Kernel | None
    spreads: Any
    columns: tuple[str, ...] = eqx.field(static=True)


class Sites(NamedTuple):
    """What `assign` needs of a summary."""

    rows: Any
    weights: Any
    indices: Any
    row_shape: tuple[int, ...]
    strata: Any
    labels: tuple[Any, ...] | None


def assign(sites: Sites, metric: Metric | None, data: Any, options: Options, strata: Any, balanced: bool) -> Any:
    columns, source, names = matched(data.points if isinstance(data, Rows) else data, options)
    by_values = options.features is not None and names.features is None
    own_options = options._replace(
        chains=False, **({"features": None, "weights": None, "focus": None} if by_values else {})
    )
    own_columns, own_source, _ = matched(sites.rows, own_options)
    fields = _paired(own_columns.fields_of(own_source, names), columns.fields_of(source, names))
    own, points, importance, encoded = _encoded(fields, source, sites.weights)
    kernel = metric and metric.kernel
    if metric is not None and kernel is not None and encoded != metric.columns:
        raise ValueError("The summary's kernel took other labels or gaps as its columns. Pass numeric features.")
    stored = dict(zip(metric.columns, range(len(metric.columns)), strict=True)) if metric else {}
    spreads = metric.spreads if metric else np.zeros(1)
    places = np.array([stored.get(name, -1) for name in encoded])
    own_labels, labels = _shared_labels(sites, read_labels(columns, strata), len(points[0]))
    indices = sites.indices if source.row_shape == sites.row_shape else np.full(len(own[0]), -1)
    problem = _Problem(own, own_labels, sites.weights, indices, spreads, places, importance, kernel)
    rows, on_device = math.prod(source.row_shape), namespace(points) is jnp
    if is_traced((problem, points, labels)):
        if balanced:
            raise TypeError("balanced=True is solved on the host, so call it outside jit, vmap and grad.")
        return _nearest(*frozen((problem, points, labels)))[0].reshape(source.row_shape)
    if not rows:
        return np.zeros(source.row_shape, int)
    with eager_float64():
        if not on_device and rows <= LONGEST_PADDED:  # so that batches of about one length share a program
            points, labels = jax.tree.map(
                lambda x: x[np.minimum(np.arange(padded_rows(rows)), rows - 1)], (points, labels)
            )
        found, is_own = _nearest(problem, points, labels)
        if balanced:
            found = _balanced(problem, points, np.asarray(labels)[:rows], np.asarray(found)[:rows], np.asarray(is_own))
        found = np.asarray(found, np.int64)[:rows].reshape(source.row_shape)
    return jax.device_put(found) if on_device else found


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


def _encoded(pairs: list[tuple[Field, Field]], source: Container, weights: Any) -> tuple[Any, Any, Any, Any]:
    """The summary's rows and the data's as blocks of the same numeric columns, their importance and their names."""
    count = len(weights)
    if not source.allows_missing and all(field.values.dtype.kind not in "OUSTmM" for pair in pairs for field in pair):
        own, blocks = (encode(list(side), 1, None) for side in zip(*pairs, strict=True))
        check_finite(blocks, "data")
        first, second = [block.values for block in own], [block.values for block in blocks]
    else:  # labels, times and gaps get their numbers from all the values at once
        fields = [own._replace(values=_joined(own.values, other.values)) for own, other in pairs]
        masses = np.r_[np.abs(weights) + _OTHER_ROWS, np.full(math.prod(source.row_shape), _OTHER_ROWS)]
        blocks = encode(fields, _EVERY_LABEL, masses)
        blocks = fill_missing(blocks, _EVERY_LABEL, masses) if source.allows_missing else blocks
        check_finite([block._replace(values=block.values[count:]) for block in blocks], "data")
        joined = np.concatenate([block.values for block in blocks], axis=1, dtype=np.float64)
        first, second = [joined[:count]], [joined[count:]]
    importance = np.concatenate([np.full(len(block.names), block.importance) for block in blocks])
    return first, second, importance, column_names(blocks)


def _joined(first: Any, second: Any) -> np.ndarray:
    kinds = {np.asarray(values).dtype.kind for values in (first, second)}
    return np.concatenate([first, second], dtype=None if len(kinds) == 1 or kinds <= set("biuf") else object)


def _shared_labels(sites: Sites, labels: Labels | None, rows: int) -> tuple[Any, Any]:
    """Numbers that are equal where the labels are, for the summary's rows and the data's."""
    if labels is None:
        return np.zeros(len(sites.weights), np.int32), np.zeros(rows, np.int32)
    if sites.labels is None and is_traced((sites.strata, labels)):
        return sites.strata, jnp.asarray(labels.levels)[labels.codes]
    if is_traced(labels):
        raise TypeError("This summary's strata are not numbers, so they cannot be traced.")
    levels, codes = (sites.labels, sites.strata) if sites.labels else np.unique(sites.strata, return_inverse=True)
    known = {None if level != level else level: place for place, level in enumerate(levels)}
    places = [known.get(None if level != level else level, -1) for level in labels.levels]
    return codes, np.array(places, np.int32)[labels.codes]


class _Problem(NamedTuple):
    own: list[Any]
    labels: Any
    weights: Any
    indices: Any  # of the summary's rows in the data, or −1
    spreads: Any
    places: Any  # of each column among the spreads, or −1
    importance: Any
    kernel: Kernel | None


def _join(blocks: list[Array]) -> Array:
    return jnp.hstack([block.astype(float) for block in blocks])


def _distances(problem: _Problem, points: Array) -> Array:
    """Squared, from each point to each of the summary's rows, less a term that is the same for all of those."""
    own = _join(problem.own)
    if problem.kernel is not None:
        return problem.kernel.diagonal(own)[None] - 2 * problem.kernel.pairwise(points, own)
    spreads = jnp.where(problem.places >= 0, problem.spreads[problem.places], own.std(0))
    # A column in which the summary's rows are all alike is equally far from each of them.
    units = jnp.where((own != own[:1]).any(0) & (spreads > 0), spreads / problem.importance, jnp.inf)[None]
    own, points = (own - own[:1]) / units, (points - own[:1]) / units
    return (own**2).sum(1)[None] - 2 * points @ own.T


@in_float64
def _nearest(problem: _Problem, blocks: list[Array], labels: Array) -> tuple[Array, Array]:
    """Positions in the summary, and which of its rows are in the data where they were."""

    def on_tile(problem: _Problem, points: Array, labels: Array) -> Array:
        theirs, ours = labels[:, None], problem.labels[None]
        alike = (theirs == ours) | ((theirs != theirs) & (ours != ours))
        # A label that the summary lacks may go to any row. A row of no weight stands for no other.
        allowed = (alike | ~alike.any(1, keepdims=True)) & (problem.weights != 0)[None]
        return jnp.argmin(jnp.where(allowed, _distances(problem, points), jnp.inf), axis=1)

    def own_rows(rows: tuple[Array, Array], problem: _Problem) -> Array:
        size = max(1, tile_side() ** 2 // len(problem.weights))
        return map_tiles(lambda tile: on_tile(problem, *tile), rows, size)

    points, count = _join(blocks), len(problem.weights)
    found = on_each_device(own_rows, row_mesh(points), (points, labels), problem, returns_rows=True)
    places = jnp.maximum(problem.indices, 0)
    there, ours = take_rows(labels.astype(float), places), problem.labels.astype(float)
    is_own = (problem.indices >= 0) & ((there == ours) | (there != there))
    # The summary may hold its rows in float32.
    is_own &= jnp.isclose(take_rows(points, places), _join(problem.own), rtol=1e-7, atol=0).all(1)
    is_own &= jnp.diff(problem.indices, prepend=-1) != 0
    return found.at[jnp.where(is_own, places, len(found))].set(jnp.arange(count), mode="drop"), is_own


_distances_alone = in_float64(_distances)


def _balanced(problem: _Problem, blocks: list[Any], labels: np.ndarray, nearest: np.ndarray, is_own: Any) -> np.ndarray:
    points = np.concatenate(blocks, axis=1, dtype=np.float64)
    weights, own_labels, indices = (np.asarray(x) for x in (problem.weights, problem.labels, problem.indices))
    if (weights < 0).any():
        raise ValueError("balanced=True needs weights that are not negative: use weighting='simplex' or 'equal'.")
    found = nearest.copy()
    others = np.ones(len(nearest), bool)
    others[indices[is_own]] = False
    for label in np.unique(own_labels):
        members, rows = np.flatnonzero(own_labels == label), np.flatnonzero((labels == label) & others)
        found[rows] = balanced_assignment(
            lambda some: np.asarray(_distances_alone(problem, points[some])),
            rows,
            nearest[rows],
            members,
            weights[members].astype(np.float64),
            is_own[members],
        )
    return found
