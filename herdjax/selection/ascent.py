"""Multi-start gradient ascent on the criterion."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.measures import Density, Measure, Rows
from herdjax.numerics.checks import as_count
from herdjax.numerics.device import on_cpu
from herdjax.numerics.unstable import hoist
from herdjax.selection.criterion import NOT_IN_POOL, Block, Candidates, Criterion, Size
from herdjax.selection.herding import Herding
from herdjax.selection.greedy import Finder
from herdjax.selection.region import Region
from herdjax.selection.search import Search, candidates_at, length_units
from herdjax.selection.secant import SECANT
from herdjax.selection.shortlist import best_block

_STEPS, _BLOCK_STEPS, _SLOW_STEPS = 5, 8, 25
_SHORTLIST = 3, 3
_POOL=4
_EVERY=2
_REACH=3.


class Ascent(Search):
    """Climb the criterion from the best member of each of `starts` parts of a pool, and take the highest point seen.

    `optimizer` is any optax optimiser; it minimises, in units of the lengthscale. The default takes secant steps of
    fixed cost. Unless given, `starts` is 8 on a CPU and 64 elsewhere; `steps` is 5, or 25 for another optimiser or
    a `Density`; and `pool` grows with the number of points.
    """

    optimizer: Any = eqx.field(static=True)
    starts: int | None = eqx.field(static=True)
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
        self.starts = None if starts is None else as_count(starts, "starts")
        self.steps = None if steps is None else as_count(steps, "steps")
        self.pool = None if pool is None else as_count(pool, "pool")

    def start_count(self) -> int:
        return self.starts or (8 if on_cpu() else 64)

    def pool_size(self, measure: Measure, n: int) -> int:
        size = self.pool or min(max(1024, (8 if n<=128 else _POOL) * n), 16_384)
        return size + -size % self.start_count()

    def candidates(self, target: Target, n: int, key: Array) -> Candidates:
        points = target.measure.draw(key, self.pool_size(target.measure, n))
        if isinstance(target.measure, Density):
            # The seeds may be few, so the pool scatters around them, from not at all to two lengthscales.
            offsets = jax.random.normal(jax.random.wrap_key_data(key + 1, impl="threefry2x32"), points.shape)
            scatter = length_units(target, points) / points.shape[1] ** 0.5
            points += offsets * jnp.outer(jnp.linspace(0, 2, len(points)), scatter)
        elif not isinstance(target.measure, Rows):
            # Accurate rules reach further into the tails than draws do, so every eighth is pushed out.
            centre, some = points.mean(0, keepdims=True), points[len(points)//2:]
            factors = 1 + jnp.arange(1, len(some) + 1) * 0.6180339887 % 1 * _REACH / points.shape[1] ** 0.5
            points = points.at[len(points)//2:].set(target.each(target.project, centre + (some - centre) * factors[:, None]))
        return candidates_at(target, points)

    def finder(self, target: Target, criterion: Criterion, block: int, float32_out: bool) -> Finder:
        pool, points = criterion.pool, target.points(criterion.pool.sites)
        is_slow = self.optimizer or isinstance(target.measure, Density)
        steps = self.steps or (_SLOW_STEPS if is_slow else _STEPS if block == 1 else _BLOCK_STEPS*(1+isinstance(criterion,Herding)))
        climbs = self.start_count() + 1 if block == 1 else 1
        climb = _climber(target, points, (climbs, block), self.optimizer or SECANT, steps, float32_out)

        def find(state: Any, size: Size) -> Block:
            if block > 1:
                positions, gains = best_block(criterion, state, block, _SHORTLIST)
                origins = points[positions]
                return climb(origins, lambda sites, means: criterion.block_height(state, sites, means, size, jnp.abs(gains[size//2]))[None])
            gains = jnp.where(pool.eligible, criterion.pool_gains(state), -jnp.inf).reshape(climbs - 1, -1)
            origins = points[jnp.argmax(gains, 1) + gains.shape[1] * jnp.arange(climbs - 1)]
            first, last = target.points(state.picks.chosen.sites[jnp.array([0, 1]) * (state.picks.count - 1)])
            return climb(jnp.vstack([origins, 2 * first - last]), functools.partial(criterion.heights, state))

        return find


def _climber(
    target: Target, pool: Array, shape: tuple[int, int], optimizer: Any, steps: int, float32_out: bool
) -> Callable[..., Block]:
    """`climb(origins, heights)`: the highest block seen. `shape` is the number of climbs, and the points in each."""
    (climbs, block), dim = shape, pool.shape[1]
    units, region = length_units(target, pool)[None], Region.around(target, pool[:len(pool)//2])  # the draws not pushed out
    optimizer = optax.with_extra_args_support(optimizer)

    def allowed(point: Array) -> Array:
        return target.as_returned(target.project(region.confine(point)), float32_out)

    example = jnp.zeros((climbs * block, dim))
    project, means = hoist(lambda some: target.each(allowed, some), example), hoist(target.means, target.sites(example))

    def by_climb(values: Array) -> Array:
        return values.reshape(climbs, -1)

    def climb(origins: Array, heights: Callable[[Array, Array], Array]) -> Block:
        origins = project(origins)

        def losses(points: Array) -> tuple[Array, Array]:
            sites = target.sites(points)
            mean = means(sites)
            values = -heights(sites, mean)
            return values.sum(), jnp.column_stack([values, by_climb(mean), by_climb(sites)])

        def update(origin: Array, gradient: Array, offset: Array, memory: Any, value: Array) -> Any:
            def value_fn(offset: Array) -> Array:  # only optimisers with a line search call this
                sites = target.sites(target.each(allowed, origin.reshape(-1, dim) + offset.reshape(-1, dim) * units))
                return -heights(sites, target.means(sites))[0]

            return optimizer.update(gradient, memory, offset, value=value, grad=gradient, value_fn=value_fn)

        def step(loop: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], Array]:
            here, memory = loop
            gradients, seen = jax.grad(losses, has_aux=True)(here)
            parts = map(by_climb, (origins, gradients * units, (here - origins) * (1 / units)))
            moves, memory = jax.vmap(update)(*parts, memory, seen[:, 0])
            return (project(here + moves.reshape(-1, dim) * units), memory), seen

        first = origins, jax.vmap(optimizer.init)(by_climb(jnp.zeros_like(origins)))
        seen = lax.scan(step, first, length=steps + 1)[1].reshape(climbs * (steps + 1), -1)
        winner = seen[jnp.argmin(jnp.where(jnp.isnan(seen[:, 0]), jnp.inf, seen[:, 0]))]
        _, mean, sites = jnp.split(winner, [1, 1 + block])
        return Block(sites.reshape(block, -1), mean, jnp.full(block, NOT_IN_POOL, jnp.int32))

    return climb
