"""The compiled part of `compress`: sample the rows, find their kernel means, run the greedy loop, and sweep."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.compression.default_kernel import joint_kernel, stein_problem, table_problem
from herdjax.compression.hashing import exponentials, scramble
from herdjax.compression.plan import Plan
from herdjax.compression.pool_means import pool_means
from herdjax.compression.sampling import Sample, covering_rates, sample_distinct
from herdjax.compression.scaling import Standardized, standardize
from herdjax.compression.table import Table
from herdjax.embeddings import Target
from herdjax.kernels import Kernel
from herdjax.measures import Rows, Scored
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.transforms import choose
from herdjax.quadrature.weights import Weighting
from herdjax.selection.criteria import Candidates, Criterion, Herding, criterion_for
from herdjax.selection.greedy import select
from herdjax.selection.methods import is_isolated
from herdjax.selection.search import pool_finder
from herdjax.selection.sweeps import NOISE_OFFSETS, anneal


class Chosen(NamedTuple):
    indices: Array  # ascending over the first `count`; the rest are padding, of weight zero
    weights: Array
    count: Array
    isolated: Array


@in_float64
def choose_rows(
    table: Table, kernel: Kernel | None, n: int, weighting: Weighting, key: Array, plan: Plan, progress: bool
) -> Chosen:
    measure = table.measure()
    rows, masses, stein = measure.points, measure.masses(), isinstance(measure, Scored)
    seed = scramble(key[0].astype(jnp.uint64) << 32 | key[1].astype(jnp.uint64), 0)
    standardized = standardize(rows, masses)
    # With scores, far rows are more likely burn-in than a cluster worth keeping.
    by_weight = stein or plan.pool == len(rows)
    rates = masses if by_weight else covering_rates(standardized.rows, masses, scramble(seed, 1))
    sample = sample_distinct(rows, masses, rates, plan.sample, scramble(seed, 2))
    distinct, equal = jnp.sum(sample.mass > 0), weighting == "equal"

    def search() -> tuple[Array, Array, Array]:
        loop_kernel, sites, means = _problem(kernel, measure, standardized, table.importance, sample, plan)
        # An order that comes from the rows' values gives the same noise and ties to the same rows, however shuffled.
        mass, radii = sample.mass[: plan.pool], jnp.sum(standardized.rows[sample.indices[: plan.pool]] ** 2, axis=1)
        order = jnp.argsort(jnp.where(mass > 0, radii, jnp.inf))
        criterion = criterion_for(loop_kernel, Candidates(sites[order], means[order], mass[order] > 0), weighting, 0.0, n)
        limit = jnp.ceil(n * jnp.where(stein & (distinct <= n), 1, mass[order]) * (1 - 1e-9)) if equal else 1
        positions, weights = _select(criterion, n, limit, plan.sweeps, scramble(seed, 3), progress)
        isolated = jnp.array(False) if kernel is None else is_isolated(criterion, criterion.pool.sites[positions])
        return order[positions], weights, isolated

    keeps_all = distinct <= n
    if equal:
        keeps_all &= (sample.mass.max() * distinct < 1 + 1e-9) & (not stein)
    all_slots = jnp.minimum(jnp.arange(n), distinct - 1)
    if stein:  # the draws' own weights would keep their bias
        slots, weights, isolated = search()
        all_weights = jax.ops.segment_sum(weights, slots, n)
    else:
        all_weights = jnp.where(jnp.arange(n) < distinct, sample.mass[all_slots], 0.0)
        unsearched = all_slots, all_weights, jnp.array(False)
        slots, weights, isolated = (
            unsearched if n >= len(rows) and not equal else lax.cond(keeps_all, lambda: unsearched, search)
        )
    slots, weights, count = choose(keeps_all, (all_slots, all_weights, distinct), (slots, weights, n))
    order = jnp.argsort(jnp.where(jnp.arange(n) < count, sample.indices[slots], len(rows)))
    return Chosen(sample.indices[slots[order]], weights[order], count, isolated)


def _select(
    criterion: Criterion, n: int, limit: int | Array, sweeps: int, seed: Array, progress: bool
) -> tuple[Array, Array]:
    """Positions in the pool, and their weights."""
    equal = isinstance(criterion, Herding)

    def outcome(state: Any) -> tuple[Array, Array]:
        weights = jnp.full(n, 1 / n) if equal else state.active.by_slot(state.active.weights)
        return state.picks.chosen.position, weights

    state = select(criterion, pool_finder(criterion, True, limit), n, staged=not equal, progress=progress)
    if not sweeps:
        return outcome(state)
    noise = -jnp.log(exponentials(seed, len(criterion.pool.means) + NOISE_OFFSETS))
    return anneal(criterion, state, sweeps, limit, noise, outcome, progress)


def _problem(
    kernel: Kernel | None, measure: Rows, standardized: Standardized, importance: Array, sample: Sample, plan: Plan
) -> tuple[Kernel, Array, Array]:
    """The kernel that the loop sees, and the pool's sites and means."""
    rows, masses, pool = measure.points, measure.masses(), sample.indices[: plan.pool]
    if isinstance(measure, Scored):
        if kernel is None:
            kernel, sites = stein_problem(measure, sample, standardized.spread)
            return kernel, sites(pool), jnp.zeros(plan.pool)
        target = Target(kernel, measure)
        return target.kernel, target.sites(rows[pool], pool), jnp.zeros(plan.pool)
    if kernel is not None:
        return kernel, rows[pool], pool_means(kernel, rows, masses, sample, plan.pool, plan.landmarks)
    kernel, scaled, pool_sites, means = table_problem(rows, standardized.rows, masses, importance, sample, plan.pool)
    return kernel, pool_sites, means + pool_means(joint_kernel(), scaled, masses, sample, plan.pool, plan.landmarks)
