"""SBQ's criterion, for weights of any sign."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from herdjax.gp.active_set import ActiveSet, Weighting, level, objective
from herdjax.kernels import Kernel
from herdjax.numerics import linalg
from herdjax.numerics.cholesky import nugget
from herdjax.numerics.padding import write_block
from herdjax.numerics.transforms import tangent_only
from herdjax.selection.criterion import Block, Candidates, Criterion, Picks, Size, among, first_true, is_live, put_rows

_WEIGHT_CAP = 5.0  # an ascent discounts points whose weight would be over this many times the average
_SHORTLIST_CAP = 3.0  # a shortlist's is tighter, since the rest of the block may yet raise a weight
_VAGUE_LEVEL = 1e4  # before any point, the constant mean's variance over the kernel's: flat, yet it costs few digits
_LARGEST_REFACTORED = 256  # up to here, factorising afresh is quicker than rotating one row out, and quicker to compile
_FLOPS_PER_VALUE = 30  # between those of a matrix product and of a solve for one vector, in the time of an RBF value


class VarianceState(NamedTuple):
    picks: Picks
    active: ActiveSet
    inverse: Array | None  # L⁻¹, while no point may leave
    columns: Array  # k(chosen, pool), by slot
    unexplained: Array  # (3, pool): what the active points leave unexplained of μ, of the constant 1, and of k(x, x)
    kept: Array  # for simplex weights: slots that stay held even at weight zero
    tries: Array  # for simplex weights: how many points have been offered

    # A product is several times faster than a triangular solve on a GPU. Each row of L⁻¹ comes from a solve, and the
    # factor never grows from L⁻¹, so errors do not build up.
    def forward(self, rows: Array) -> Array:
        """L⁻¹ times each row of kernel values with the slots."""
        if self.inverse is None:
            return self.active.factor.forward(self.active.in_order(rows, 1))
        return rows @ self.inverse.T

    def backward(self, rows: Array) -> Array:
        """L⁻ᵀ times each row, by slot."""
        return self.active.by_slot(self.active.factor.backward(rows)) if self.inverse is None else rows @ self.inverse


class VarianceShortlist(NamedTuple):
    """A pivoted Cholesky factorisation of the posterior covariance."""

    rows: Array
    moments: Array  # (3, shortlist): the residual mean, the variance and the ridge
    cap: Array  # a point's gain is discounted if its weight would be over this

    def gains(self, step: Array) -> Array:
        residual, variance, ridge = self.moments
        variance = jnp.maximum(variance, 0) + ridge
        return jnp.minimum(self._signed(residual) * residual / variance, variance * self.cap**2)

    def _signed(self, residual: Array) -> Array:
        return residual

    def add(self, pairs: Array, member: Array, step: Array) -> Self:
        residual, variance, ridge = self.moments[:, member]
        inverse_pivot = lax.rsqrt(jnp.maximum(variance, 0) + ridge)
        row = (pairs[member] - self.rows[:, member] @ self.rows) * inverse_pivot
        explained = jnp.stack([residual * inverse_pivot * row, row**2, jnp.zeros_like(row)])
        return type(self)(lax.dynamic_update_index_in_dim(self.rows, row, step, 0), self.moments - explained, self.cap)


class VarianceReduction(Criterion):
    """Optimal weights: the next point gives the largest drop in BQ's posterior variance."""

    block_steps = 8  # six already match the exact order's MMD in four dimensions, but not in two
    shortlist_type = VarianceShortlist

    def __init__(self, kernel: Kernel, pool: Candidates, weighting: Weighting, noise: Array | float, n: int) -> None:
        super().__init__(kernel, pool)
        self.weighting, self.noise, self.n = weighting, noise, n

    def init(self, capacity: int) -> VarianceState:
        means = self.pool.means
        return VarianceState(
            Picks.empty(self.pool, capacity),
            ActiveSet.empty(capacity),
            jnp.zeros((capacity, capacity)),
            jnp.zeros((capacity, len(means))),
            jnp.stack([means, jnp.ones_like(means), self.diagonal]),
            jnp.zeros(capacity, bool),
            jnp.int32(0),
        )

    def cost(self, points: int, capacity: int) -> float:
        return super().cost(points, capacity) + points * capacity * (capacity + len(self.diagonal)) / _FLOPS_PER_VALUE

    def droppable(self, state: VarianceState) -> VarianceState:
        return state._replace(active=state.active.reorderable(), inverse=None)

    def weights(self, state: VarianceState) -> Array:
        return state.active.by_slot(state.active.weights)

    def _ridge(self, diagonal: Array) -> Array:
        return nugget(diagonal, self.n) + self.noise

    def _constant(self, active: ActiveSet) -> tuple[Array | float, Array | float]:
        """λ, and the variance of the unknown constant mean that makes the weights sum to 1."""
        if self.weighting == "free":
            return 0.0, 0.0
        products = active.factor.products
        variance = jnp.where(active.factor.count == 0, _VAGUE_LEVEL * self.scale, 1 / products[1, 1])
        return (1 - products[0, 1]) * variance, variance

    def _gains(
        self, active: ActiveSet, mean: Array, one: Array, variance: Array, diagonal: Array
    ) -> tuple[Array, Array]:
        """The fall in variance, and the weight that the new point would get."""
        level, level_variance = self._constant(active)
        residual = mean + level * one
        weights = residual / (jnp.maximum(variance, 0) + self._ridge(diagonal) + level_variance * one**2)
        gains = residual * (jnp.abs(weights) if self.weighting == "simplex" else weights)
        # The first point has weight 1, as in herding.
        first = False if self.weighting == "free" else active.factor.count == 0
        return jnp.where(first, 2 * mean - diagonal, gains), weights

    def pool_gains(self, state: VarianceState) -> Array:
        mean, one, variance = state.unexplained
        return self._gains(state.active, mean, one, variance, self.diagonal)[0]

    def _posterior(self, state: VarianceState, cross: Array, own: Array, means: Array) -> tuple[Array, ...]:
        """L⁻¹ times `cross`, and for its points what is unexplained of 1, their residuals and their covariance."""
        active, rows = state.active, state.forward(cross)
        mean, one = jnp.stack([means, jnp.ones_like(means)]) - active.factor.whitened @ rows.T
        level, level_variance = self._constant(active)
        return rows, one, mean + level * one, own - rows @ rows.T + level_variance * jnp.outer(one, one)

    def shortlist(self, state: VarianceState, positions: Array, block: int) -> tuple[VarianceShortlist, Array]:
        sites, means, _ = self.pool.at(positions)
        both = self.kernel.pairwise(sites, jnp.vstack([sites, state.picks.chosen.sites]))
        own, cross = jnp.split(both, [len(sites)], axis=1)
        *_, residuals, covariance = self._posterior(state, cross, own, means)
        moments = jnp.stack([residuals, jnp.diagonal(covariance), self._ridge(self.kernel.diagonal(sites))])
        cap = _SHORTLIST_CAP / state.active.factor.count
        return self.shortlist_type(jnp.zeros((block, len(sites))), moments, cap), covariance

    def heights(self, state: VarianceState, sites: Array, means: Array) -> Array:
        factor, diagonal = state.active.factor, self.kernel.diagonal(sites)
        rows = state.forward(self.kernel.pairwise(sites, state.picks.chosen.sites))
        mean, one = jnp.unstack(rows @ factor.whitened.T, axis=1)
        variance = (rows * rows).sum(1)
        gains, weights = self._gains(state.active, means - mean, 1 - one, diagonal - variance, diagonal)
        gains *= 1 / self.scale
        # Beside an old point, a new one imitates a derivative with huge opposite weights, which magnify any error in f.
        excess = jnp.maximum(weights**2 * (factor.count.astype(float) / _WEIGHT_CAP) ** 2, 1)
        logs = jnp.log(jnp.maximum(gains / (1 if self.weighting == "simplex" else excess), 1e-150))
        return logs if self.weighting == "free" else jnp.where(factor.count == 0, gains, logs)

    def block_height(self, state: VarianceState, sites: Array, means: Array, size: Size, typical: Array) -> Array:
        active, live = state.active, is_live(sites, size)
        cross, own = self.kernel.pairwise(sites, state.picks.chosen.sites), self.kernel.pairwise(sites, sites)
        rows, one, residuals, covariance = self._posterior(state, *lax.stop_gradient((cross, own, means)))
        # What a typical point gains is also the price of a weight at the cap, so that points do not pair up.
        price = typical * (active.factor.count.astype(float) / _WEIGHT_CAP) ** 2
        covariance += jnp.diag(lax.stop_gradient(self._ridge(self.kernel.diagonal(sites))) + price)
        root = linalg.cholesky(jnp.where(live[:, None] & live[None], covariance, jnp.eye(len(live))))
        new = linalg.cho_solve(root, jnp.where(live, residuals, 0))
        level, level_variance = self._constant(active)
        means_then, ones_then = active.factor.whitened
        coordinates = means_then + (level - level_variance * (one @ new)) * ones_then - new @ rows
        old = state.backward(coordinates[None])[0]
        # The weights are optimal, so holding them fixed gives the exact gradient, with no solve to differentiate.
        moving = new @ (2 * means - 2 * (cross * old[None]).sum(1) - (own * new[None]).sum(1))
        return jnp.log(jnp.maximum((new @ residuals + tangent_only(moving)) / self.scale, 1e-150))

    def _extended(self, state: VarianceState, block: Block, size: Size) -> VarianceState:
        """With the block in the factor, at weight zero."""
        count, width = state.active.factor.count, len(block.means)
        positions = count + jnp.arange(width, dtype=jnp.int32)
        slots = positions if state.active.slots is None else state.picks.free_slots(width)
        picks = state.picks.put(slots, block, size)
        cross = self.kernel.pairwise(block.sites, picks.chosen.sites)
        own = jnp.take(cross, slots, axis=1, mode="clip")
        active = state.active.add(slots, cross, own, self._ridge(jnp.diagonal(own)), block.means, size)
        columns = put_rows(state.columns, slots, self.columns(block.sites), size)
        directions = jnp.where(is_live(positions, size)[:, None], active.factor.unit_rows(positions), 0)
        combinations = active.factor.backward(directions)
        unexplained = state.unexplained - _explained(active, columns, directions, combinations)
        inverse = None if state.inverse is None else put_rows(state.inverse, positions, combinations, size)
        return state._replace(picks=picks, active=active, inverse=inverse, columns=columns, unexplained=unexplained)

    def add(self, state: VarianceState, block: Block, size: Size, *, keep: bool = False) -> VarianceState:
        grown = self._extended(state, block, size)
        factor, steps = grown.active.factor, jnp.arange(len(block.means))
        # The leading rows of a factor are a factor too, so one product gives the weights after each point of the block.
        counts = jnp.minimum(state.active.factor.count + steps + 1, factor.count)
        whitened = jnp.where((jnp.arange(len(factor.upper))[None] < counts[:, None])[None], factor.whitened[:, None], 0)
        products = jnp.einsum("ibn,jn->ijb", whitened, factor.whitened)
        coordinates = whitened[0] + jnp.reshape(level(products, self.weighting), (-1, 1)) * whitened[1]
        weights = factor.backward(coordinates) if grown.inverse is None else coordinates @ grown.inverse
        records = self._records(grown, products, weights)
        history = write_block(state.picks.history, records, state.picks.count, size, axis=1)
        return grown._replace(
            picks=grown.picks._replace(history=history), active=grown.active._replace(weights=weights[-1])
        )

    def _records(self, state: VarianceState, products: Array, weights: Array) -> Array:
        """Columns of `Picks.history`, for rows of weights."""
        diagonal = state.active.in_order(self.kernel.diagonal(state.picks.chosen.sites))[None]
        penalty, size = jnp.stack([self._ridge(diagonal) * weights**2, jnp.abs(weights) * jnp.sqrt(diagonal)]).sum(2)
        return jnp.stack([objective(products, self.weighting) - penalty, size**2])

    def _without(self, state: VarianceState, positions: Array, size: Size) -> VarianceState:
        """With these positions out of the factor. Their slots are still held."""
        active, chosen = state.active, state.picks.chosen
        directions = active.factor.duals(positions, size)
        unexplained = state.unexplained + _explained(
            active, state.columns, directions, active.factor.backward(directions)
        )
        if len(positions) == 1 and len(chosen.means) > _LARGEST_REFACTORED:
            smaller = lax.cond(size > 0, lambda: active.remove(positions[0]), lambda: active)
            return state._replace(active=smaller, unexplained=unexplained)

        def matrix_of(slots: Array) -> Array:
            sites = chosen.sites[slots]
            return self.kernel.pairwise(sites, sites) + jnp.diag(self._ridge(self.kernel.diagonal(sites)))

        kept = active.factor.live & ~among(positions, size, len(chosen.means))
        return state._replace(active=active.keeping(kept, matrix_of, chosen.means), unexplained=unexplained)

    def drop(self, state: VarianceState, slots: Array, size: Size) -> VarianceState:
        freed = among(slots, size, len(state.kept))
        leaving = state.active.factor.live & state.active.in_order(freed)
        # The next `add` finds the weights, and needs them only to be non-negative.
        smaller = self._without(state, first_true(leaving, len(slots)), leaving.sum(dtype=jnp.int32))
        return smaller._replace(picks=state.picks.release(freed), kept=state.kept & ~freed)


def _explained(active: ActiveSet, columns: Array, directions: Array, combinations: Array) -> Array:
    """What orthonormal directions in the active points' span explain, on the pool, of μ, 1 and k(x, x).

    `combinations` are the same directions as sums of the points: L⁻ᵀ times each.
    """
    combinations, coordinates = active.by_slot(combinations), active.factor.whitened @ directions.T
    if len(directions) > 1:
        along = combinations @ columns
        return jnp.vstack([coordinates @ along, (along**2).sum(0)])
    along, row = (combinations[0] @ columns)[None], jnp.arange(3)[:, None]
    return jnp.where(row == 2, along, jnp.where(row == 0, coordinates[0, 0], coordinates[1, 0])) * along
