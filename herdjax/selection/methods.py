"""Kernel herding and sequential Bayesian quadrature."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from herdjax.embeddings import Target, checked_target
from herdjax.embeddings.lengthscale_check import warn_if_misscaled
from herdjax.gp.weights import Weighting, check_weighting
from herdjax.kernels import Kernel
from herdjax.kernels.float32 import suits_float32
from herdjax.measures import Empirical, Measure, Scored
from herdjax.measures.samples import with_padded_rows
from herdjax.numerics.checks import Key, as_count, as_key, is_traced
from herdjax.numerics.chunks import padded
from herdjax.numerics.memory import require_memory
from herdjax.numerics.padding import LONGEST_PAIRED, padded_size
from herdjax.numerics.unstable import is_eager
from herdjax.quadrature.bq import as_noise
from herdjax.quadrature.rule import Rule, points_for
from herdjax.selection.ascent import Ascent
from herdjax.selection.finishing import search_and_finish
from herdjax.selection.schedule import Stage, loop_floats, schedule
from herdjax.selection.search import Pool, Search, default_pool
from herdjax.selection.selecting import Settings, herd_in_float32, select_anywhere, select_from_rows

_SHORT_TABLE = 1024  # rows: all their pairs take a few milliseconds in float64, so float32 would save nothing
_MOST_IN_FLOAT32 = 2048  # points: herding's MMD² is about 1/n² at best, which beyond this nears float32's rounding


def herd(
    kernel: Kernel | None,
    measure: Any,
    n: int,
    *,
    key: Key = None,
    search: Search | None = None,
    start: ArrayLike | Rule | None = None,
    block: int | None = None,
    progress: bool = False,
) -> Rule:
    """n points of weight 1/n, by kernel herding. It costs O(n²).

    Point r maximises μ(x) − (Σⱼ k(x, xⱼ) + ½ k(x, x)) / r, and so lowers the MMD most. On a `Scored` this is Stein
    thinning, and on a `Density` it gives Stein points.

    Args:
        kernel: Any kernel, or None for one scaled to the measure. Outside `jit`, a lengthscale that spoils the rule's
            spread gets a warning, which names a better one.
        measure: The target.
        n: How many points.
        key: A JAX key or an integer, which draws the search's pool. Without one, every call gives the same rule.
        search: How each point is found. The default is `Ascent()`, or a `Pool` for an `Empirical` or `Scored`.
        start: Points or a `Rule` to continue from. They count towards n.
        block: How many points are added at a time. 1 is the exact greedy order, and the default on a pool and up to 128
            points. Beyond that the default is blocks of up to 32, after the first 64 points.
        progress: Show a progress bar.

    Returns:
        A `Rule`, with its points in the order chosen, and their `indices` if they are rows of the measure.

    Examples:
        >>> rule = hj.herd(hj.RBF(), hj.Empirical([0.0, 0.1, 0.2, 5.0, 5.1, 5.2]), 2)
        >>> print(np.sort(rule.indices), rule.weights)
        [1 4] [0.5 0.5]

    References:
        - Chen, Welling and Smola, "Super-samples from kernel herding" (2010).
        - Riabiz et al., "Optimal thinning of MCMC output" (2022).
    """
    return greedy_rule(kernel, measure, n, key, search, start, block, "equal", 0.0, progress)


def sbq(
    kernel: Kernel | None,
    measure: Any,
    n: int,
    *,
    key: Key = None,
    search: Search | None = None,
    start: ArrayLike | Rule | None = None,
    block: int | None = None,
    weighting: Weighting = "sum_to_one",
    noise: ArrayLike = 0.0,
    progress: bool = False,
) -> Rule:
    """n optimally weighted points, by sequential Bayesian quadrature. It costs O(n³).

    Each point is the one that lowers the posterior variance of E f most.

    Args:
        kernel: Any kernel, or None for one scaled to the measure. Outside `jit`, a lengthscale that spoils the rule's
            spread gets a warning, which names a better one.
        measure: The target.
        n: How many points.
        key: A JAX key or an integer, which draws the search's pool. Without one, every call gives the same rule.
        search: How each point is found. The default is `Ascent()`, or a `Pool` for an `Empirical` or `Scored`.
        start: Points or a `Rule` to continue from. They count towards n.
        block: How many points are added at a time. 1 is the exact greedy order, and the default up to 128 points.
            Beyond that the default is blocks of up to 128, after the first 64 points.
        weighting: The constraint on the weights: "sum_to_one", "simplex", "free" or "equal".
        noise: The variance of the error that the function's values will have.
        progress: Show a progress bar.

    Returns:
        A `Rule`, with its points in the order chosen, and their `indices` if they are rows of the measure.

    Examples:
        >>> rule = hj.sbq(hj.RBF(), hj.Gaussian(0.0, 1.0), 12)
        >>> print(f"{rule.integrate(lambda x: jnp.cos(x[0])):.2f}")
        0.61

    Notes:
        Blocks are several times faster, at an MMD from 7% lower to about 20% higher. Their points are chosen together,
        so a rule is not the start of a longer one: continue it with `start`. `mmd_history` is the true MMD of every
        prefix, except that with simplex weights the sizes inside a block repeat the MMD from before it.

    References:
        Huszár and Duvenaud, "Optimally-weighted herding is Bayesian quadrature" (2012).
    """
    return greedy_rule(kernel, measure, n, key, search, start, block, weighting, noise, progress)


def greedy_rule(
    kernel: Any,
    measure: Any,
    n: Any,
    key: Any,
    search: Any,
    start: Any,
    block: Any = None,
    weighting: Any = "sum_to_one",
    noise: Any = 0.0,
    progress: Any = False,
    warns: bool = True,
) -> Rule:
    """`sbq`, or `herd` if the weighting is equal. `warns` is whether to warn of a lengthscale that spoils the rule."""
    target = checked_target(kernel, measure)
    measure = target.measure
    n = as_count(n)
    check_weighting(weighting, measure)
    search = _checked_search(search, measure, n)
    given = None if start is None else points_for(target, start, "start's points")
    count: Any = 0 if given is None else len(given[0])
    if count > n:
        raise ValueError(f"n counts the {count} points of start too, so it cannot be {n}.")
    compiled = select_from_rows if isinstance(measure, Empirical | Scored) else select_anywhere
    stays_on_rows = isinstance(search, Pool) and (given is None or given[1] is not None)
    if weighting == "equal" and stays_on_rows and _may_herd_in_float32(target, n):
        compiled = herd_in_float32
    if block is None and weighting == "equal" and isinstance(search, Pool):
        block = 1  # the order that other packages give
    block = None if block is None else as_count(block, "block")
    stages = schedule(padded_size(n) if is_eager() else n, block, search.pace, weighting, exact_lead=True, given=count)
    require_loop_memory(stages, n, search.pool_size(measure, padded_size(n)), measure, weighting)
    if is_eager():  # nearby counts of rows, of points and of given points share a program
        if stages[-1].block == 1:  # a longer block's shortlist is spread over all the rows, so padding would change it
            target = dataclasses.replace(target, measure=with_padded_rows(measure, LONGEST_PAIRED))
        if isinstance(search, Pool) and search.takes_every_row(measure):
            search = Pool(unique=search.unique)  # its size may be less than the padded length
        given = jax.tree.map(lambda rows: padded(np.asarray(rows), size=padded_size(count))[0], given)
        n, count = np.int32(n), np.int32(count) if count else 0
    settings = Settings(n, stages, as_key(key), search, given, count, bool(progress))
    rule, repeats = search_and_finish(compiled, target, weighting, as_noise(noise), settings)
    if not is_traced(repeats) and repeats:
        raise ValueError(f"The pool has fewer than {n} members to choose from: enlarge it, or drop unique=True.")
    if warns:
        warn_if_misscaled(kernel, measure, rule.points, rule.weights, stacklevel=4)
    return rule


def _may_herd_in_float32(target: Target, n: int) -> bool:
    measure = target.measure
    if type(measure) is not Empirical or len(measure.points) <= _SHORT_TABLE or n > _MOST_IN_FLOAT32:
        return False
    return suits_float32(target.kernel, measure.points)


def _checked_search(search: Any, measure: Measure, n: int) -> Search:
    if search is None:
        return default_pool(measure, padded_size(n)) if isinstance(measure, Empirical | Scored) else Ascent()
    if not isinstance(search, Search):
        raise TypeError(f"search must be hj.Ascent(...) or hj.Pool(...), not {search!r}.")
    if isinstance(search, Ascent) and measure.rows_only:
        raise ValueError("Scores are known only at a Scored measure's rows. Use hj.Pool, or hj.Density to leave them.")
    if isinstance(search, Pool) and search.unique and n > search.pool_size(measure, n):
        raise ValueError(f"A pool of {search.pool_size(measure, n)} cannot give {n} unique points.")
    return search


def require_loop_memory(stages: list[Stage], n: int, pool_size: int, measure: Measure, weighting: Weighting) -> None:
    """Refuse a greedy run whose buffers would pass the memory limit."""
    floats = loop_floats(stages, pool_size, measure.dim * (1 + measure.has_scores), weighting)
    way_out = "Ask for fewer points, search a smaller pool with hj.Pool(size), use hj.compress"
    require_memory(floats, f"Choosing {n} points from a pool of {pool_size}", way_out)
