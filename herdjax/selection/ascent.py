"""Multi-start gradient ascent on the criterion."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.measures import Density, Measure, Rows
from herdjax.numerics.checks import as_count
from herdjax.numerics.unstable import hoist
from herdjax.selection.criterion import NOT_IN_POOL, Candidates, Choice, Criterion
from herdjax.selection.greedy import Finder
from herdjax.selection.search import Search, candidates_at, length_units

_FIRST_STEP = 0.15  # in lengthscales, per coordinate
_LONGEST_STEP = 0.8


def _secant_init(position: Any) -> Array:
    # The state is one vector, [best value, its position, its gradient], since XLA compiles a kernel for each array.
    return jnp.hstack([jnp.inf, position, jnp.zeros_like(position)])


def _secant_update(gradient: Any, best: Any, position: Any = None, *, value: Array, **_: Any) -> tuple[Any, Array]:
    """Step down from the best point so far, as far as the curvature along the last move suggests."""
    trial = jnp.hstack([value, position, gradient])
    moved, turned = jnp.split(trial[1:] - best[1:], 2)
    accepted = value < best[0]
    best = jnp.where(accepted, trial, best)
    origin, downhill = jnp.split(best[1:], 2)
    squared_move, curvature, squared_slope = jnp.stack([moved**2, moved * turned, downhill**2]).sum(1)
    squared_limit = jnp.where(
        accepted, jnp.minimum(16 * squared_move, _LONGEST_STEP**2 * len(position)), squared_move / 4
    )
    limit = jnp.sqrt(
        jnp.where(squared_move > 0, squared_limit, _FIRST_STEP**2 * len(position)) / (squared_slope + 1e-300)
    )
    rate = jnp.where(squared_move < limit * curvature, squared_move / curvature, limit)
    return origin - rate * downhill - position, best


# One object for all calls: an optimiser is a static argument, so a new one would compile again.
_SECANT = optax.GradientTransformationExtraArgs(_secant_init, _secant_update)  # type: ignore[arg-type]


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
        return self.starts or (8 if jax.default_backend() == "cpu" else 64)

    def pool_size(self, measure: Measure, n: int) -> int:
        size = self.pool or min(max(1024, 8 * n), 16_384)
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
            pushed = target.each(target.project, 2 * points[::8] - points.mean(0, keepdims=True))
            points = points.at[::8].set(pushed)
        return candidates_at(target, points)

    def finder(self, target: Target, criterion: Criterion, float32_out: bool) -> Finder:
        pool, starts = criterion.pool, self.start_count()
        steps = self.steps or (25 if self.optimizer or isinstance(target.measure, Density) else 5)
        points = target.points(pool.sites)
        units = length_units(target, points)[None]
        optimizer = optax.with_extra_args_support(self.optimizer or _SECANT)
        project = hoist(jax.vmap(lambda point: target.as_returned(target.project(point), float32_out)), points[:starts])
        means = hoist(target.means, pool.sites[:starts])

        def find(state: Any) -> Choice:
            gains = jnp.where(pool.eligible, criterion.pool_gains(state), -jnp.inf).reshape(starts, -1)
            origins = project(points[jnp.argmax(gains, 1) + gains.shape[1] * jnp.arange(starts)])

            def losses(points: Array) -> tuple[Array, Array]:
                sites = target.sites(points)
                mean = means(sites)
                values = -criterion.heights(state, sites, mean)
                return values.sum(), jnp.column_stack([values, mean, sites])

            def update(origin: Array, gradient: Array, memory: Any, offset: Array, value: Array) -> Any:
                def value_fn(offset: Array) -> Array:  # only optimisers with a line search call this
                    sites = target.sites(target.project(origin + offset * units[0])[None])
                    return -criterion.heights(state, sites, target.means(sites))[0]

                return optimizer.update(gradient, memory, offset, value=value, grad=gradient, value_fn=value_fn)

            def climb(loop: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], Array]:
                here, memory = loop
                gradients, seen = jax.grad(losses, has_aux=True)(here)
                offsets = (here - origins) * (1 / units)
                moves, memory = jax.vmap(update)(origins, gradients * units, memory, offsets, seen[:, 0])
                return (project(here + moves * units), memory), seen

            first = origins, jax.vmap(optimizer.init)(jnp.zeros_like(origins))
            seen = lax.scan(climb, first, length=steps + 1)[1].reshape(starts * (steps + 1), -1)
            winner = seen[jnp.argmin(jnp.where(jnp.isnan(seen[:, 0]), jnp.inf, seen[:, 0]))]
            return Choice(winner[2:], winner[1], jnp.int32(NOT_IN_POOL))

        return find
