"""The compiled part of `herd` and `sbq`: draw a pool, run the greedy loop, and read off the points."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from herdjax.embeddings import Target
from herdjax.gp.system import floored
from herdjax.gp.weights import Weighting
from herdjax.kernels.float32 import with_float32_tiles
from herdjax.measures import Density
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.padding import padded_size
from herdjax.selection.ascent import Ascent
from herdjax.selection.criterion import NOT_IN_POOL, Block, Candidates
from herdjax.selection.finishing import Selected, selected
from herdjax.selection.greedy import criterion_for, select
from herdjax.selection.schedule import Stage
from herdjax.selection.search import Pool, Search, length_units


class Settings(NamedTuple):
    n: Any  # an array in an eager call, so that nearby values share a program
    stages: list[Stage]
    key: Array
    search: Search
    given: tuple[Array, Array | None] | None  # the first points, and their indices if they are rows
    count: Any  # how many of those are not padding: an array in an eager call, as n is
    progress: bool


def _select_points(
    target: Target, weighting: Weighting, noise: Array, settings: Settings, float32_out: bool
) -> Selected:
    """Its `notes` say whether a pool of unique members ran out."""
    measure, (n, stages, key, search, given, count, progress) = target.measure, settings
    capacity = stages[-1].capacity
    pool = search.candidates(target, padded_size(capacity), key)
    every_row = isinstance(search, Pool) and search.takes_every_row(measure)
    criterion = criterion_for(target.kernel, pool, weighting, noise, padded_size(capacity))
    start = None if given is None else _as_block(target, pool, *given, every_row)
    finder = functools.partial(search.finder, target, criterion, float32_out=float32_out)
    state = select(criterion, finder, n, stages, start, progress, count)
    # Slots past n repeat the first, so that nothing that follows need know of them.
    slots = jnp.where(state.picks.held, jnp.arange(capacity), 0)
    sites, positions = state.picks.chosen.sites[slots], state.picks.chosen.positions[slots]

    indices = None
    if pool.rows is not None and (given is None or given[1] is not None):
        indices = positions if every_row else pool.rows[positions]
        if given is not None:
            first = jnp.resize(given[1].astype(jnp.int32), (capacity,))  # type: ignore[union-attr]
            indices = jnp.where(jnp.arange(capacity) < count, first, indices)[slots]
    history = None
    if target.norm_is_cheap() or every_row:
        norm = target.squared_norm() if target.norm_is_cheap() else measure.masses() @ pool.means  # type: ignore[attr-defined]
        history = jnp.sqrt(floored(norm, *state.picks.history))
    repeats = (state.picks.uses > 1).any() & (isinstance(search, Pool) and search.unique)
    sound = ~repeats
    if isinstance(measure, Density):
        sound &= jnp.isfinite(target.sites(measure.points)).all()
    sites = sites.astype(float) * jnp.where(sound, 1, jnp.nan)
    if given is not None and given[1] is not None and indices is not None:
        sites *= target.poison(given[0], given[1])
    found = selected(target, sites, length_units(target, target.points(pool.sites)), float32_out, indices, history)
    # The loop's own weights are final unless rounding may yet move a point.
    final = weighting == "equal" or (isinstance(search, Ascent) and given is None)
    weights = criterion.weights(state) if final else None
    return found._replace(weights=weights, size=None if isinstance(n, int) else n, notes=repeats)


def _herd_in_float32(
    target: Target, weighting: Weighting, noise: Array, settings: Settings, float32_out: bool
) -> Selected:
    """Herding of float32 rows. The kernel's values are float32, and their running sums float64."""
    narrowed = dataclasses.replace(target, kernel=with_float32_tiles(target.kernel))
    found = _select_points(narrowed, weighting, noise, settings, float32_out)
    if found.history is None:
        return found
    rounding = jnp.finfo(jnp.float32).eps * target.kernel.diagonal(found.points[:1])
    return found._replace(history=jnp.maximum(found.history, jnp.sqrt(rounding)))


herd_in_float32 = in_float64(_herd_in_float32, keeps_tables=True)
select_from_rows = in_float64(_select_points)
select_anywhere = in_float64(_select_points, fast_compile=True)


def _as_block(target: Target, pool: Candidates, points: Array, indices: Array | None, every_row: bool) -> Block:
    """Given points, as the loop holds them."""
    if indices is not None and every_row:
        return pool.at(indices)
    sites = target.sites(points, indices)
    positions = jnp.full(len(sites), NOT_IN_POOL, jnp.int32)
    if indices is not None and pool.rows is not None:
        nearest = jnp.minimum(jnp.searchsorted(pool.rows, indices), len(pool.rows) - 1).astype(jnp.int32)
        positions = jnp.where(pool.rows[nearest] == indices, nearest, positions)
    return Block(sites.astype(pool.sites.dtype), target.means(sites), positions)
