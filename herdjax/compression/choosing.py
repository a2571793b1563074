"""The compiled part of `compress`: sample the rows, find their kernel means, run the greedy loop, and sweep."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from herdjax.compression.default_kernel import table_problem
from herdjax.compression.hashing import exponentials, scramble
from herdjax.compression.plan import Plan
from herdjax.compression.pool import pool_problem
from herdjax.compression.sampling import Sample, covering_rates, sample_distinct
from herdjax.compression.scaling import standardize
from herdjax.compression.table import Table
from herdjax.gp.weights import Weighting
from herdjax.kernels import Kernel
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.transforms import tree_where
from herdjax.selection.criterion import Candidates
from herdjax.selection.greedy import criterion_for
from herdjax.selection.methods import is_isolated
from herdjax.selection.sweeps import NOISE_OFFSETS, choose_from_pool

_MANY_COPIES = 8  # of each row: one more at random then adds under a fifth of random rows' error


class Chosen(NamedTuple):
    indices: Array  # ascending over the first `filled`; the rest are padding, of weight zero
    weights: Array
    filled: Array
    isolated: Array


def _choose_rows(
    table: Table, kernel: Kernel | None, n: int, weighting: Weighting, key: Array, plan: Plan, progress: bool
) -> Chosen:
    measure = table.measure()
    rows, masses = measure.points, measure.masses()
    seed = scramble(key[0].astype(jnp.uint64) << 32 | key[1].astype(jnp.uint64), 0)
    standardized = standardize(rows, masses)
    rates = masses if plan.pool >= len(rows) else covering_rates(standardized.rows, masses, scramble(seed, 1))
    pool = sample_distinct(rows, masses, rates, plan.pool, scramble(seed, 2))
    # An order that comes from the rows' values gives the same noise and ties to the same rows, however shuffled.
    radii = jnp.where(pool.mass > 0, jnp.sum(take_rows(standardized.rows, pool.indices) ** 2, axis=1), jnp.inf)
    pool = Sample(*lax.sort((radii, *pool), num_keys=1)[1:])
    distinct, equal = jnp.sum(pool.mass > 0), weighting == "equal"

    def search() -> tuple[Array, Array, Array]:
        loop_kernel, sites, means = (
            table_problem(rows, standardized.rows, masses, table.importance, pool, plan, n, equal)
            if kernel is None
            else pool_problem(kernel, rows, masses, pool, plan)
        )
        limit = jnp.ceil(n * pool.mass * (1 - 1e-9)) if equal else 1
        noise = -jnp.log(exponentials(scramble(seed, 3), plan.pool + NOISE_OFFSETS))
        candidates = Candidates(sites, means, pool.mass > 0)
        slots, weights = choose_from_pool(loop_kernel, candidates, weighting, n, n, limit, plan.sweeps, noise, progress)
        return slots, weights, jnp.array(False) if kernel is None else is_isolated(criterion_for(loop_kernel, candidates, "equal", 0.0, n), sites[slots])

    keeps_all = distinct <= n
    if equal:
        # Where copies must make up the number, the search picks which rows get one more, unless each has many.
        extras_matter = (n % distinct > 0) & (n < _MANY_COPIES * distinct) & (jnp.sum(masses > 0) > n)
        keeps_all &= (pool.mass.max() * distinct < 1 + 1e-9) & ~extras_matter
    all_slots = jnp.minimum(jnp.arange(n), distinct - 1).astype(jnp.int32)
    all_weights = jnp.where(jnp.arange(n) < distinct, pool.mass[all_slots], 0.0)
    unsearched = all_slots, all_weights, jnp.array(False)
    searches = n < len(rows) or equal
    slots, weights, isolated = lax.cond(keeps_all, lambda: unsearched, search) if searches else unsearched
    slots, weights, count = tree_where(keeps_all, (all_slots, all_weights, distinct), (slots, weights, n))
    indices = pool.indices[slots]
    _, indices, weights = lax.sort((jnp.where(jnp.arange(n) < count, indices, len(rows)), indices, weights), num_keys=1)
    return Chosen(indices, weights, count, isolated)


choose_rows = in_float64(_choose_rows)
choose_rows_fast_compile = in_float64(_choose_rows, fast_compile=True)
