"""Gradient ascent from several starts at once, inside the support."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.numerics.unstable import hoist
from herdjax.selection.criterion import NOT_IN_POOL, Block
from herdjax.selection.region import Region
from herdjax.selection.search import length_units


def climber(
    target: Target, draws: Array, shape: tuple[int, int], optimizer: Any, steps: int, float32_out: bool
) -> Callable[..., Block]:
    """`climb(origins, heights)`: the highest block seen. `shape` is the number of climbs, and the points in each."""
    (climbs, block), dim = shape, draws.shape[1]
    units, region = length_units(target, draws)[None], Region.around(target, draws)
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

        def move(origin: Array, gradient: Array, offset: Array, memory: Any, value: Array) -> Any:
            def value_fn(offset: Array) -> Array:  # only optimisers with a line search call this
                sites = target.sites(target.each(allowed, origin.reshape(-1, dim) + offset.reshape(-1, dim) * units))
                return -heights(sites, target.means(sites))[0]

            return optimizer.update(gradient, memory, offset, value=value, grad=gradient, value_fn=value_fn)

        def step(loop: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], Array]:
            here, memory = loop
            gradients, seen = jax.grad(losses, has_aux=True)(here)
            origin, gradient, offset = map(by_climb, (origins, gradients * units, (here - origins) * (1 / units)))
            moves, memory = jax.vmap(move)(origin, gradient, offset, memory, seen[:, 0])
            return (project(here + moves.reshape(-1, dim) * units), memory), seen

        first = origins, jax.vmap(optimizer.init)(by_climb(jnp.zeros_like(origins)))
        seen = lax.scan(step, first, length=steps + 1)[1].reshape(climbs * (steps + 1), -1)
        winner = seen[jnp.argmin(jnp.where(jnp.isnan(seen[:, 0]), jnp.inf, seen[:, 0]))]
        _, mean, sites = jnp.split(winner, [1, 1 + block])
        return Block(sites.reshape(block, -1), mean, jnp.full(block, NOT_IN_POOL, jnp.int32))

    return climb
