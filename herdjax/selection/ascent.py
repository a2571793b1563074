"""Multi-start gradient ascent on the criterion."""

import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from herdjax.embeddings import Target
from herdjax.measures import Density, Measure, Rows
from herdjax.numerics.checks import as_count, typed_key
from herdjax.selection.climbing import climber
from herdjax.selection.criterion import Block, Candidates, Criterion, Size
from herdjax.selection.greedy import Finder
from herdjax.selection.region import scouting_draws
from herdjax.selection.schedule import MOVED, Pace
from herdjax.selection.search import Search, candidates_at, length_units
from herdjax.selection.secant import SECANT
from herdjax.selection.shortlist import GOLDEN, best_block

_STARTS = 8  # on a GPU 64 cost no more, but find nothing better
_STEPS = 5  # from the best of a pool, twenty gain only another 1%
_SLOW_STEPS = 25  # for an optimiser that must learn its step, or a Density, whose pool may be far from its mass
_LEAST_POOL, _POOL_PER_POINT, _MOST_POOL = 1024, 4, 16_384  # keeping the pool up to date is the largest cost
_FEW_DIMENSIONS = 3  # here the error soon lies in small gaps in the tails, and twice the pool lowers the MMD by 10%
_PUSH = 3.0  # how many standard deviations further out a draw may go: at the MMD's floor, points lie five or six out


class Ascent(Search):
    """A search that climbs the criterion from the best members of a pool, and takes the highest point seen.

    It is the default for distributions. On an `Empirical` it gives points between the rows. Points stay in the support,
    and within about six standard deviations of the mean, or one beyond the farthest of some hundreds of draws where the
    tails are longer. A `Density` has no bound.

    Args:
        optimizer: Any optax optimiser. It minimises, in units of the lengthscale. The default takes secant steps of
            fixed cost.
        starts: How many climbs, each from its own part of the pool. The default is 8. A block has one for each of its
            points, and they climb together.
        steps: The length of a climb. The default is 5; 7 for a block, or 16 with equal weights; and 25 with another
            optimiser or on a `Density`.
        pool: How many draws the starts are picked from. The default is 4n, or 8n up to three dimensions, kept between
            1,024 and 16,384.

    Examples:
        >>> rule = hj.herd(hj.RBF(), hj.Empirical([0.0, 1.0]), 1, search=hj.Ascent(steps=20))
        >>> print(rule.points.round(2))
        [[0.5]]
    """

    pace: ClassVar[Pace] = MOVED
    optimizer: Any = eqx.field(static=True)
    starts: int = eqx.field(static=True)
    steps: int | None = eqx.field(static=True)
    pool: int | None = eqx.field(static=True)

    def __init__(
        self,
        optimizer: optax.GradientTransformation | None = None,
        starts: int | None = None,
        steps: int | None = None,
        pool: int | None = None,
    ) -> None:
        if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(0.1), not {optimizer!r}.")
        self.optimizer = optimizer
        self.starts = _STARTS if starts is None else as_count(starts, "starts")
        self.steps = None if steps is None else as_count(steps, "steps")
        self.pool = None if pool is None else as_count(pool, "pool")

    def pool_size(self, measure: Measure, n: int) -> int:
        per_point = _POOL_PER_POINT * (2 if measure.dim <= _FEW_DIMENSIONS else 1)
        size = self.pool or min(max(_LEAST_POOL, per_point * n), _MOST_POOL)
        return size + -size % self.starts

    def candidates(self, target: Target, n: int, key: Array) -> Candidates:
        points = scouting_draws(target.measure, key, self.pool_size(target.measure, n))
        dim = points.shape[1]
        if isinstance(target.measure, Density):
            # The seeds may be few, so the pool scatters around them, from not at all to two lengthscales.
            offsets = jax.random.normal(typed_key(key + 1), points.shape)
            points += offsets * jnp.outer(jnp.linspace(0, 2, len(points)), length_units(target, points) / dim**0.5)
        elif not isinstance(target.measure, Rows) and len(points) > 1:
            # Accurate rules reach further into the tails than draws do, so half are pushed out.
            (pushed, plain), centre = jnp.split(points, [len(points) // 2]), points.mean(0, keepdims=True)
            factors = 1 + jnp.arange(1, len(pushed) + 1) * GOLDEN % 1 * (_PUSH / dim**0.5)
            points = jnp.vstack([target.each(target.project, centre + (pushed - centre) * factors[:, None]), plain])
        return candidates_at(target, points)

    def finder(self, target: Target, criterion: Criterion, block: int, float32_out: bool) -> Finder:
        pool, points, starts = criterion.pool, target.points(criterion.pool.sites), self.starts
        is_slow = self.optimizer or isinstance(target.measure, Density)
        steps = self.steps or (_SLOW_STEPS if is_slow else _STEPS if block == 1 else criterion.block_steps)
        draws = points if isinstance(target.measure, Rows) else points[len(points) // 2 :]  # those not pushed out
        shape = (starts, 1) if block == 1 else (1, block)
        climb = climber(target, draws, shape, self.optimizer or SECANT, steps, float32_out)

        def find_one(state: Any, size: Size) -> Block:
            gains = jnp.where(pool.eligible, criterion.pool_gains(state), -jnp.inf).reshape(starts, -1)
            origins = points[jnp.argmax(gains, 1) + gains.shape[1] * jnp.arange(starts)]
            return climb(origins, functools.partial(criterion.heights, state))

        def find_block(state: Any, size: Size) -> Block:
            origins = points[best_block(criterion, state, block, MOVED)]
            return climb(origins, lambda sites, means: criterion.block_height(state, sites, means, size)[None])

        return find_one if block == 1 else find_block
