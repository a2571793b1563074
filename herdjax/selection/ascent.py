"""Multi-start gradient ascent on the criterion."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.measures import Density, Measure
from herdjax.numerics.checks import as_count
from herdjax.numerics.transforms import choose, hoist
from herdjax.selection.criteria import NOT_IN_POOL, Candidates, Choice, Criterion
from herdjax.selection.greedy import Finder
from herdjax.selection.search import Search, candidates_at, first_largest, length_units

_FIRST_STEP = 0.2  # in lengthscales
_LONGEST_STEP = 1.5


class _Secant(NamedTuple):
    position: Array  # the best so far
    value: Array
    gradient: Array


def _secant_init(position: Any) -> _Secant:
    return _Secant(position, jnp.array(jnp.inf), jnp.zeros_like(position))


def _secant_update(gradient: Any, best: Any, position: Any = None, *, value: Array, **_: Any) -> tuple[Any, _Secant]:
    """Step down from the best point so far, as far as the curvature along the last move suggests."""
    moved = position - best.position
    squared_move, curvature = (moved**2).sum(), (moved * (gradient - best.gradient)).sum()
    accepted = value < best.value
    best = choose(accepted, _Secant(position, value, gradient), best)
    slope, last = jnp.sqrt((best.gradient**2).sum()) + 1e-300, jnp.sqrt(squared_move)
    length = jnp.where(curvature > 0, slope * squared_move / curvature, jnp.inf)
    length = jnp.minimum(length, jnp.where(accepted, jnp.minimum(4 * last, _LONGEST_STEP), last / 2))
    length = jnp.where(last > 0, length, _FIRST_STEP)
    return best.position - best.gradient * (length / slope) - position, best


# One object for all calls: an optimiser is a static argument, so a new one would compile again.
_SECANT = optax.GradientTransformationExtraArgs(_secant_init, _secant_update)  # type: ignore[arg-type]


class Ascent(Search):
    """Climb the criterion from the best member of each of `starts` parts of a pool, and take the highest point seen.

    `optimizer` is any optax optimiser; it minimises, in units of the lengthscale. The default takes secant steps of
    fixed cost. `starts` is 8 on a CPU and 64 elsewhere, and `pool` grows with the number of points, unless given.
    """

    optimizer: Any = eqx.field(static=True)
    starts: int | None = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    pool: int | None = eqx.field(static=True)

    def __init__(
        self,
        optimizer: optax.GradientTransformation | None = None,
        starts: int | None = None,
        steps: int = 10,
        pool: int | None = None,
    ) -> None:
        if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(0.1), not {optimizer!r}.")
        self.optimizer = optimizer
        self.starts = None if starts is None else as_count(starts, "starts")
        self.steps = as_count(steps, "steps", least=0)
        self.pool = None if pool is None else as_count(pool, "pool")

    def _start_count(self) -> int:
        return self.starts or (8 if jax.default_backend() == "cpu" else 64)

    def pool_size(self, measure: Measure, n: int) -> int:
        size = self.pool or min(max(2048, 8 * n), 16_384)
        return size + -size % self._start_count()

    def candidates(self, target: Target, n: int, key: Array) -> Candidates:
        points = target.measure.draw(key, self.pool_size(target.measure, n))
        if isinstance(target.measure, Density):
            # The seeds may be few, so the pool scatters around them, from not at all to two lengthscales.
            offsets = jax.random.normal(jax.random.wrap_key_data(key + 1, impl="threefry2x32"), points.shape)
            reach = length_units(target, jnp.zeros_like(points)) / points.shape[1] ** 0.5
            points += offsets * jnp.outer(jnp.linspace(0, 2, len(points)), reach)
        return candidates_at(target, points)

    def finder(self, target: Target, criterion: Criterion) -> Finder:
        pool, starts = criterion.pool, self._start_count()
        points = target.points(pool.sites)
        units = length_units(target, points)[None]
        optimizer = optax.with_extra_args_support(self.optimizer or _SECANT)
        project = hoist(jax.vmap(target.project), points[:starts])
        means = hoist(target.means, pool.sites[:starts])

        def find(state: Any) -> Choice:
            gains = jnp.where(pool.eligible, criterion.pool_gains(state), -jnp.inf).reshape(starts, -1)
            origins = points[first_largest(gains) + gains.shape[1] * jnp.arange(starts)]

            def losses(points: Array) -> tuple[Array, tuple[Array, Array, Array]]:
                sites = target.sites(points)
                mean = means(sites)
                values = -criterion.heights(state, sites, mean)
                return values.sum(), (values, sites, mean)

            def update(origin: Array, gradient: Array, memory: Any, offset: Array, value: Array) -> Any:
                def value_fn(offset: Array) -> Array:  # only optimisers with a line search call this
                    sites = target.sites(target.project(origin + offset * units[0])[None])
                    return -criterion.heights(state, sites, target.means(sites))[0]

                return optimizer.update(gradient, memory, offset, value=value, grad=gradient, value_fn=value_fn)

            def climb(loop: tuple[Array, Any, Any], _: None) -> tuple[tuple[Array, Any, Any], None]:
                here, memory, best = loop
                gradients, seen = jax.grad(losses, has_aux=True)(here)
                best = jax.vmap(choose)(seen[0] < best[0], seen, best)
                gradients = jnp.where(jnp.isfinite(gradients), gradients * units, 0)
                moves, memory = jax.vmap(update)(origins, gradients, memory, (here - origins) / units, seen[0])
                return (project(here + moves * units), memory, best), None

            nothing = jnp.full(starts, jnp.inf), pool.sites[:starts], pool.means[:starts]
            first = origins, jax.vmap(optimizer.init)(jnp.zeros_like(origins)), nothing
            (_, _, (values, sites, mean)), _ = lax.scan(climb, first, length=self.steps + 1)
            winner = jnp.argmin(values)
            return Choice(sites[winner], mean[winner], jnp.int32(NOT_IN_POOL))

        return find
