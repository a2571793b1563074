"""The work of `compress`: sample the rows, find their kernel means, and search among them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from herdjax.compression.default_kernel import table_problem
from herdjax.compression.hashing import exponentials, scramble, seed_of
from herdjax.compression.plan import MAX_TABULATED, Plan, padded_rows
from herdjax.compression.pool import Problem, pool_problem
from herdjax.compression.sampling import Sample, covering_rates, sample_distinct
from herdjax.compression.scaling import Scaling
from herdjax.compression.steered_kernel import Targets, steered
from herdjax.compression.steering import Steering, tags_of
from herdjax.compression.table import SMALL_TABLE, Marks, Table
from herdjax.gp.weights import Weighting
from herdjax.kernels import Kernel
from herdjax.measures.base import normalised
from herdjax.numerics.arrays import cond, namespace, sort_by, take_rows
from herdjax.numerics.device import on_cpu
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.threads import one_blas_thread
from herdjax.selection.criterion import Candidates
from herdjax.selection.demands import Demands
from herdjax.selection.sweeps import NOISE_OFFSETS, choose_from_pool

_MANY_COPIES = 8  # of each row: one more at random then adds under a fifth of random rows' error
_MARGIN = 1e-9  # keeps rounding from deciding whether a row outweighs its share
_LARGE_POOL = 1024  # a CPU gains nothing from searching several at once, which would no longer fit in its cache
_SMALL_SEARCH = 256  # rows kept with optimal weights: too few to win back the time of the compiler's costlier passes


class Seen(NamedTuple):
    """Enough of the table to judge a kernel's lengthscale on the host, without gathering the rest."""

    chosen: Array
    pool: Array
    pool_weights: Array


class Chosen(NamedTuple):
    indices: Array  # ascending over the first `filled`; the rest are padding, of weight zero
    weights: Array
    filled: Array
    spreads: Array  # the columns' standard deviations
    seen: Seen | None  # with the user's kernel


class Job(NamedTuple):
    n: Any  # an array in an eager call, so that nearby sizes share a program
    weighting: Weighting
    plan: Plan
    progress: bool


class _SearchSettings(NamedTuple):
    """The search's arguments after the kernel and the pool. Nothing in them depends on the table's shape."""

    weighting: Weighting
    n: Any
    capacity: int
    limit: Any
    sweeps: int
    noise: Array
    progress: bool
    demands: Demands | None


def _search(
    problem: Problem | Callable[[], Problem], eligible: Array, targets: Targets | None, settings: _SearchSettings
) -> tuple[Array, Array]:
    """Slots in the pool, and their weights.

    The default kernel comes as a finished problem. The user's is JAX code, so its means are found here.
    """
    plain = problem if isinstance(problem, Problem) else problem()
    kernel, sites, means = plain if targets is None else steered(plain, targets, plain is problem)
    slots, weights = choose_from_pool(kernel, Candidates(sites, means, eligible), *settings)
    return jnp.where(jnp.arange(settings.capacity) < settings.n, slots, slots[0]), weights


def _choose(
    rows: Any,
    masses: Array,
    importance: Array,
    marks: Marks | None,
    kernel: Kernel | None,
    key: Any,
    job: Job,
    search: Callable[..., Any],
) -> Chosen:
    """In NumPy or in JAX, as the arrays are."""
    xp = namespace(rows)
    seed, plan, n, equal = seed_of(key, 0), job.plan, xp.asarray(job.n, np.int32), job.weighting == "equal"
    steering = marks and Steering.of(marks, masses, n, plan.capacity, equal)
    scaling = unfocused = Scaling.of(rows, masses)
    if steering and steering.marks.focus is not None:
        masses = masses * steering.density
        scaling = Scaling.of(rows, masses)
    rates = covering_rates(rows, scaling, masses, scramble(seed, 1)) if plan.landmarks else masses
    rates = steering.rates(rates, scramble(seed, 4)) if steering and plan.landmarks else rates
    pool = sample_distinct(rows, masses, rates, plan.pool, scramble(seed, 2), tags_of(marks))
    # An order that comes from the rows' values gives the same noise and ties to the same rows, however shuffled.
    radii = xp.where(pool.mass > 0, xp.sum(scaling.apply(take_rows(rows, pool.indices)) ** 2, axis=1), np.inf)
    pool = Sample(*sort_by(radii, *pool)[1:])
    distinct, places = xp.sum(pool.mass > 0).astype(np.int32), xp.arange(plan.capacity, dtype=np.int32)

    def searched() -> tuple[Array, Array, Array]:
        problem = (
            table_problem(rows, scaling, masses, importance, pool, plan, n.astype(float), equal)
            if kernel is None
            else Partial(pool_problem, kernel, rows, masses, pool, plan, equal)
        )
        limit = xp.ceil(n * pool.mass * (1 - _MARGIN)) if equal else 1
        noise = -xp.log(exponentials(scramble(seed, 3), plan.pool + NOISE_OFFSETS))
        demands = steering.demands(pool) if steering else None
        settings = _SearchSettings(
            job.weighting, job.n, plan.capacity, limit, plan.sweeps, noise, job.progress, demands
        )
        targets = steering.targets(rows, unfocused, importance, pool) if steering and not equal else None
        slots, weights = map(xp.asarray, search(problem, pool.mass > 0, targets, settings))
        if steering and not equal:
            weights = steering.weights(weights, slots, places < n, pool)
        return slots, weights, n

    def every_row() -> tuple[Array, Array, Array]:
        slots = xp.minimum(places, distinct - 1)
        own = steering.own_masses(pool) if steering else pool.mass
        return slots, xp.where(places < distinct, own[slots], 0.0), distinct

    keeps_all = distinct <= n
    if equal:
        # Where copies must make up the number, the search picks which rows get one more, unless each has many.
        extras_matter = (n % distinct > 0) & (n < _MANY_COPIES * distinct) & (xp.sum(masses > 0) > n)
        extras_matter |= steering is not None and xp.sum(masses > 0) > n
        keeps_all &= (pool.mass.max() * distinct < 1 + _MARGIN) & ~extras_matter
    slots, weights, filled = cond(keeps_all, every_row, searched) if plan.searches else every_row()
    indices = pool.indices[slots]
    if steering:
        weights = xp.where(steering.feasible & (steering.has_free_rows | (distinct <= n)), weights, np.nan)
    _, indices, weights = sort_by(xp.where(places < filled, indices, len(rows)), indices, weights)
    if kernel is None:
        return Chosen(indices, weights, filled, unfocused.spreads, None)
    pooled = take_rows(rows, pool.indices), xp.where(pool.mass > 0, pool.weights, 0.0)
    return Chosen(indices, weights, filled, unfocused.spreads, Seen(take_rows(rows, indices), *pooled))


@functools.partial(in_float64, keeps_tables=True)
def choose_rows(table: Table, kernel: Kernel | None, key: Array, job: Job) -> Chosen:
    """As one compiled program."""
    kernel = jax.tree.map(lambda leaf: leaf.astype(float) if eqx.is_inexact_array(leaf) else leaf, kernel)

    def choose(arrays: Any) -> Chosen:
        table, kernel, key = eqx.combine(arrays, rest)
        return _choose(table.rows(), table.masses(), table.importance, table.marks, kernel, key, job, _search)

    arrays, rest = eqx.partition((table, kernel, key), eqx.is_array)
    in_turn = on_cpu() and job.plan.pool >= _LARGE_POOL
    return (jax.custom_batching.sequential_vmap(choose) if in_turn else choose)(arrays)


_search_alone, _small_search_alone = in_float64(_search), in_float64(_search, fast_compile=True)


def is_small(table: Table, plan: Plan) -> bool:
    """Whether a concrete table is quickest to prepare in NumPy."""
    rows, dim = table.shape
    return table.is_short and padded_rows(rows, dim) * dim <= SMALL_TABLE and plan.pool <= MAX_TABULATED and on_cpu()


def choose_on_host(table: Table, kernel: Kernel | None, key: Any, job: Job) -> Chosen:
    """The same choice from one block in NumPy. Only the search is compiled."""
    search = _small_search_alone if job.weighting != "equal" and job.plan.capacity <= _SMALL_SEARCH else _search_alone
    rows, masses = table.blocks[0], normalised(np.ones(table.shape[0]) if table.weights is None else table.weights)
    with contextlib.ExitStack() as settings:
        settings.enter_context(np.errstate(all="ignore"))  # hashes overflow, and `where` works out both sides
        if rows.size <= SMALL_TABLE:
            rows = np.asfortranarray(rows)  # NumPy's inner loops then run along the long axis
            settings.enter_context(one_blas_thread())
        return _choose(rows, masses, table.importance, table.marks, kernel, np.asarray(key), job, search)
