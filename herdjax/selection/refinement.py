"""Improve a whole rule at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike

from herdjax.embeddings import Target, checked_target
from herdjax.gp.system import GramSystem
from herdjax.gp.weights import Weighting, check_weighting
from herdjax.kernels import Kernel
from herdjax.measures import Density
from herdjax.numerics.checks import as_count, as_key
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.transforms import tree_where
from herdjax.quadrature.bq import as_noise, require_gram_memory
from herdjax.quadrature.rule import Rule, points_for
from herdjax.selection.finishing import Selected, search_and_finish, selected
from herdjax.selection.greedy import criterion_for, fill, load
from herdjax.selection.methods import require_loop_memory
from herdjax.selection.moving import move_points
from herdjax.selection.region import Region, scouting_draws
from herdjax.selection.schedule import Stage
from herdjax.selection.search import Pool, length_units, pool_finder
from herdjax.selection.sweeps import anneal

_SWEEPS = 3  # each costs as much as choosing the rule did, and a cold sweep soon finds no swap that gains
_DRAWS = 512  # enough to tell the measure's spread to 3%


def refine(
    kernel: Kernel | None, measure: Any, rule: Rule, *, steps: int | None = None, noise: ArrayLike = 0.0
) -> Rule:
    """A rule of the same size and weighting whose MMD is no higher, and usually far lower.

    All the points move together inside the support, to a local optimum. A rule made of the measure's rows stays one:
    each point is swapped for the best row instead.

    Args:
        kernel: Any kernel, or None for one scaled to the measure.
        measure: The target.
        rule: The `Rule` to start from.
        steps: The most iterations. The default is 100 for small smooth problems with optimal weights, 600 for others,
            and 3 sweeps for rows.
        noise: The variance of the error that the function's values will have. It is then the posterior variance that
            falls, as in `sbq`.

    Returns:
        A `Rule`, with no `mmd_history`.

    Examples:
        >>> rule = hj.refine(hj.RBF(), hj.Gaussian(0.0, 1.0), hj.Rule([-0.1, 2.0]))
        >>> print(np.sort(rule.points[:, 0]).round(1))
        [-0.8  0.8]
    """
    target = checked_target(kernel, measure)
    measure = target.measure
    if not isinstance(rule, Rule):
        raise TypeError(f"refine takes a Rule, not {type(rule)}. Wrap plain points as hj.Rule(points).")
    check_weighting(rule.weighting, measure)
    points, indices = points_for(target, rule, "The rule's points")
    indices = None if isinstance(measure, Density) else indices
    if indices is None:
        require_gram_memory(len(points), rule.weighting, copies=6)
    else:
        n = len(points)
        require_loop_memory([Stage(n, 1, 1)], n, Pool().pool_size(measure, n), measure, rule.weighting)
    steps = None if steps is None else as_count(steps, "steps")
    return search_and_finish(_refine, target, rule.weighting, as_noise(noise), points, indices, steps)[0]


@functools.partial(in_float64, fast_compile=True)
def _refine(
    target: Target,
    weighting: Weighting,
    noise: Array,
    points: Array,
    indices: Array | None,
    steps: int | None,
    float32_out: bool,
) -> Selected:
    draws = scouting_draws(target.measure, jnp.asarray(as_key(None)), _DRAWS)
    units = length_units(target, draws)
    old = selected(target, target.sites(points, indices), units, float32_out, indices)
    if indices is None:
        moved = move_points(
            target,
            points,
            units,
            weighting,
            noise,
            target.squared_norm(),
            steps,
            region=Region.around(target, draws, also=points),
        )
        new = selected(target, moved, units, float32_out, None)
    else:
        sites, rows = _swapped(target, indices, weighting, noise, steps or _SWEEPS)
        new = selected(target, sites, units, float32_out, rows)

    def objective(found: tuple[Array, Array | None]) -> Array:
        system = GramSystem.at(target, target.sites(*found))
        return system.excess(system.weights(noise, weighting), noise)

    both = jax.tree.map(lambda *pair: jnp.stack(pair), (old.points, old.indices), (new.points, new.indices))
    before, after = lax.map(objective, both)
    best = tree_where((after < before) | new.too_coarse, new, old)
    return best if indices is None else best._replace(points=best.points * target.poison(points, indices))


def _swapped(target: Target, indices: Array, weighting: Weighting, noise: Array, sweeps: int) -> tuple[Array, Array]:
    n = len(indices)
    pool = Pool().candidates(target, n, key=jnp.asarray(as_key(None)))
    criterion = criterion_for(target.kernel, pool, weighting, noise, n)
    state, stage = load(criterion, criterion.init(n), pool.at(indices), 1, keep=False), Stage(n, 1, 1)
    limit = jnp.where((state.picks.uses <= 1).all(), 1, n)
    state = fill(criterion, pool_finder(criterion, 1, limit), state, n, stage) if criterion.may_shrink else state
    sites, _, positions = pool.at(anneal(criterion, state, n, stage, sweeps, limit)[0])
    return sites, positions
