"""Kernel herding and sequential Bayesian quadrature."""

import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from herdjax.embeddings import Target, checked_target
from herdjax.gp.system import floored
from herdjax.gp.weights import Weighting, check_weighting
from herdjax.kernels import Kernel
from herdjax.measures import Density, Empirical, Measure, Scored
from herdjax.numerics.checks import as_count, as_key, is_traced
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.memory import require_memory
from herdjax.numerics.padding import padded_size
from herdjax.numerics.unstable import is_eager
from herdjax.quadrature.bq import as_noise
from herdjax.quadrature.rule import Rule, points_for
from herdjax.selection.ascent import Ascent
from herdjax.selection.criterion import NOT_IN_POOL, Block, Candidates, Criterion
from herdjax.selection.finishing import Selected, search_and_finish, selected
from herdjax.selection.greedy import criterion_for, select
from herdjax.selection.schedule import schedule
from herdjax.selection.search import Pool, Search, length_units


def herd(
    kernel: Kernel,
    measure: Measure,
    n: int,
    *,
    key: Array | None = None,
    search: Search | None = None,
    start: ArrayLike | Rule | None = None,
    block: int | None = None,
    progress: bool = False,
) -> Rule:
    """n points of weight 1/n. Point r maximises μ(x) − (Σⱼ k(x, xⱼ) + ½ k(x, x)) / r, and so lowers the MMD most.

    `key` draws the search's pool; without one, every call gives the same rule. `search` is `Ascent()` by default, or
    `Pool()` for `Empirical` and `Scored`. `start` gives the first of the n points. Costs O(n²).
    """
    return sbq(
        kernel, measure, n, key=key, search=search, start=start, block=block, weighting="equal", progress=progress
    )


def sbq(
    kernel: Kernel,
    measure: Measure,
    n: int,
    *,
    key: Array | None = None,
    search: Search | None = None,
    start: ArrayLike | Rule | None = None,
    block: int | None = None,
    weighting: Weighting = "sum_to_one",
    noise: ArrayLike = 0.0,
    progress: bool = False,
) -> Rule:
    """n optimally weighted points, each chosen to lower the posterior variance of Bayesian quadrature most.

    `noise` is the variance of the error that the function's values will have. The rest is as for `herd`. Costs O(n³).
    """
    target = checked_target(kernel, measure)
    measure = target.measure
    n = as_count(n)
    check_weighting(weighting, measure)
    search = _checked_search(search, measure, n)
    require_pool_memory(n, search.pool_size(measure, n), measure.dim, weighting)
    given = None if start is None else points_for(measure, start, "start's points")
    if given is not None and len(given[0]) > n:
        raise ValueError(f"n counts the {len(given[0])} points of start too, so it cannot be {n}.")
    if block is None and weighting == "equal" and isinstance(search, Pool):
        block = 1  # the order that other packages give
    block = None if block is None else as_count(block, "block")
    settings = _Settings(
        np.int32(n) if is_eager() else n,
        padded_size(n) if is_eager() else n,
        block,
        as_key(key),
        search,
        given,
        bool(progress),
    )
    compiled = _select_from_rows if isinstance(measure, Empirical | Scored) else _select_anywhere
    rule, (isolated, repeats) = search_and_finish(compiled, target, weighting, as_noise(noise), settings)
    if not is_traced(isolated):
        if repeats:
            raise ValueError(f"The pool has fewer than {n} members to choose from: enlarge it, or drop unique=True.")
        if isolated:
            warn_isolated()
    return rule


def _checked_search(search: Any, measure: Measure, n: int) -> Search:
    if search is None:
        return Pool() if isinstance(measure, Empirical | Scored) else Ascent()
    if not isinstance(search, Search):
        raise TypeError(f"search must be hj.Ascent(...) or hj.Pool(...), not {search!r}.")
    if isinstance(search, Ascent) and measure.rows_only:
        raise ValueError("Scores are known only at a Scored measure's rows. Use hj.Pool, or hj.Density to leave them.")
    if isinstance(search, Pool) and search.unique and n > search.pool_size(measure, n):
        raise ValueError(f"A pool of {search.pool_size(measure, n)} cannot give {n} unique points.")
    return search


def pool_floats(n: int, pool_size: int, dim: int, weighting: Weighting) -> float:
    """How many numbers the buffers of a greedy run hold."""
    return (n + pool_size) * (2 * dim + 8) + (weighting != "equal") * (1.7 * n * pool_size + 4 * n**2)


def require_pool_memory(n: int, pool_size: int, dim: int, weighting: Weighting) -> None:
    """Refuse a greedy run whose buffers would pass the memory limit."""
    floats = pool_floats(n, pool_size, dim, weighting)
    way_out = "Ask for fewer points, search a smaller pool with hj.Pool(size), use hj.compress"
    require_memory(floats, f"Choosing {n} points from a pool of {pool_size}", way_out)


def as_block(target: Target, pool: Candidates, points: Array, indices: Array | None, every_row: bool) -> Block:
    """Given points, as the loop holds them."""
    if indices is not None and every_row:
        return pool.at(indices)
    sites = target.sites(points, indices)
    positions = jnp.full(len(sites), NOT_IN_POOL, jnp.int32)
    if indices is not None and pool.rows is not None:
        nearest = jnp.minimum(jnp.searchsorted(pool.rows, indices), len(pool.rows) - 1).astype(jnp.int32)
        positions = jnp.where(pool.rows[nearest] == indices, nearest, positions)
    return Block(sites, target.means(sites), positions)


class _Settings(NamedTuple):
    n: Any  # traced in an eager call, so that nearby values share a program
    capacity: int
    block: int | None
    key: Array
    search: Search
    given: tuple[Array, Array | None] | None  # the first points, and their indices if they are rows
    progress: bool


def _select_points(
    target: Target, weighting: Weighting, noise: Array, settings: _Settings, float32_out: bool
) -> Selected:
    measure, (n, capacity, block, key, search, given, progress) = target.measure, settings
    pool = search.candidates(target, padded_size(capacity), key)
    every_row = isinstance(search, Pool) and search.takes_every_row(measure)
    criterion = criterion_for(target.kernel, pool, weighting, noise, padded_size(capacity))
    start = None if given is None else as_block(target, pool, *given, every_row)
    staged = weighting != "equal" or (isinstance(search, Ascent) and padded_size(capacity) >= 4096)
    stages = schedule(capacity, block, staged=staged, exact_lead=True, given=0 if given is None else len(given[0]))
    state = select(
        criterion, lambda block: search.finder(target, criterion, block, float32_out), n, stages, start, progress
    )
    picks = state.picks
    # Slots past n repeat the first, so that nothing that follows need know of them.
    picks = picks._replace(
        chosen=Block(*(part[jnp.where(picks.held, jnp.arange(capacity), 0)] for part in picks.chosen))
    )

    indices = None
    if pool.rows is not None and (given is None or given[1] is not None):
        indices = picks.chosen.positions if every_row else pool.rows[picks.chosen.positions]
        indices = indices if given is None else indices.at[: len(given[0])].set(given[1].astype(jnp.int32))  # type: ignore[union-attr]
    history = None
    if target.norm_is_cheap() or every_row:
        norm = target.squared_norm() if target.norm_is_cheap() else measure.masses() @ pool.means  # type: ignore[attr-defined]
        history = jnp.sqrt(floored(norm, *picks.history))
    repeats = (picks.uses > 1).any() & (isinstance(search, Pool) and search.unique)
    sound = ~repeats
    if isinstance(measure, Density):
        sound &= jnp.isfinite(target.sites(measure.points)).all()
    sites = picks.chosen.sites * jnp.where(sound, 1, jnp.nan)
    if given is not None and given[1] is not None and indices is not None:
        sites *= target.poison(given[0], given[1])
    found = selected(target, sites, length_units(target, target.points(pool.sites)), float32_out, indices, history)
    # The loop's own weights are final unless rounding may yet move a point.
    final = weighting == "equal" or (isinstance(search, Ascent) and given is None)
    weights = criterion.weights(state) if final else None
    return found._replace(
        weights=weights,
        count=None if isinstance(n, int) else n,
        notes=(is_isolated(criterion, pool.sites if pool.rows is None else picks.chosen.sites), repeats),
    )


_select_from_rows = in_float64(_select_points)
_select_anywhere = in_float64(_select_points, fast_compile=True)


def is_isolated(criterion: Criterion, sites: Array) -> Array:
    """Whether the first few of these candidates see no other."""
    pool = criterion.pool
    probes = sites[:4]
    shares = jnp.abs(criterion.kernel.pairwise(probes, pool.sites)) * (1 / criterion.diagonal)[None]
    # A share of exactly 1 is the site itself, or a copy of it.
    nearest = jnp.where(pool.eligible[None] & (jnp.abs(shares - 1) > 1e-9), shares, -1).max()
    return (nearest >= 0) & (nearest < 1e-8)


def warn_isolated(stacklevel: int = 3) -> None:
    warnings.warn(
        "The lengthscale is so short that no two candidates see each other, so the points are little better "
        "than random. Use one near the typical distance between points.",
        stacklevel=stacklevel,
    )
