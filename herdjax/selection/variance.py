"""Sequential Bayesian quadrature (SBQ), for weights of any sign.

The source is Huszár and Duvenaud, "Optimally-weighted herding is Bayesian quadrature" (2012). For the chosen points'
Gram matrix K = LLᵀ and kernel means μ, the best weights K⁻¹μ leave MMD² = z − μᵀK⁻¹μ, where z = E k(X, X′).
A new point x, with kernel values c against the chosen ones, lowers that by

    (μ(x) − cᵀK⁻¹μ)² / (k(x, x) − cᵀK⁻¹c).

The two brackets are what the points leave unexplained of μ and of k(x, x). Both are kept up to date on the pool as L
grows. Weights that sum to 1 come from a process with an unknown constant mean. That adds a multiplier λ, the *level*,
times what is unexplained of the constant 1.
"""

import jax.numpy as jnp
from jax import Array, lax

from herdjax.gp.active_set import ActiveSet, Weighting, level, objective
from herdjax.kernels import Kernel
from herdjax.numerics import linalg
from herdjax.numerics.cholesky import nugget
from herdjax.numerics.padding import write_block
from herdjax.numerics.transforms import tangent_only
from herdjax.selection.criterion import Block, Candidates, Criterion, Picks, Size, among, first_true, is_live, put_rows
from herdjax.selection.variance_state import VarianceShortlist, VarianceState

_WEIGHT_CAP = 5.0  # an ascent discounts points whose weight would be over this many times the average
_SHORTLIST_CAP = 3.0  # a shortlist's is tighter, since the rest of the block may yet raise a weight
_VAGUE_LEVEL = 1e4  # before any point, the constant mean's variance over the kernel's: flat, yet it costs few digits
_LARGEST_REFACTORED = 256  # up to here, factorising afresh is quicker than rotating one row out, and quicker to compile
_FLOPS_PER_VALUE = 30  # between those of a matrix product and of a solve for one vector, in the time of an RBF value


class VarianceReduction(Criterion):
    """Optimal weights: the next point gives the largest drop in BQ's posterior variance."""

    block_steps = 7  # six match the exact order's MMD in four dimensions, and eight in two
    shortlist_type = VarianceShortlist

    def __init__(self, kernel: Kernel, pool: Candidates, weighting: Weighting, noise: Array | float, n: int) -> None:
        super().__init__(kernel, pool, n)
        self.weighting, self.noise = weighting, noise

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
        """The state in the form that `drop` needs, which is a little slower to work with."""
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

    def block_height(self, state: VarianceState, sites: Array, means: Array, size: Size) -> Array:
        active, live = state.active, is_live(sites, size)
        cross, own = self.kernel.pairwise(sites, state.picks.chosen.sites), self.kernel.pairwise(sites, sites)
        rows, one, residuals, covariance = self._posterior(state, *lax.stop_gradient((cross, own, means)))
        covariance += jnp.diag(lax.stop_gradient(self._ridge(self.kernel.diagonal(sites))))
        root = linalg.cholesky(jnp.where(live[:, None] & live[None], covariance, jnp.eye(len(live))))
        new = linalg.cho_solve(root, jnp.where(live, residuals, 0))
        adjoint = linalg.cho_solve(root, new)
        # How the old points' weights change in response to `new` and to `adjoint`.
        (level, level_variance), (means_then, ones_then) = self._constant(active), active.factor.whitened
        both = jnp.stack([new, adjoint])
        answers = -jnp.outer(level_variance * (both @ one), ones_then) - both @ rows
        old, old_adjoint = state.backward(answers.at[0].add(means_then + level * ones_then))
        # With these held fixed, the optimality conditions give exact gradients, and no solve is differentiated.
        fitted, with_adjoint = jnp.stack([old, old_adjoint]) @ cross.T
        gain = new @ residuals + tangent_only(new @ (2 * means - 2 * fitted - own @ new))
        squares = new @ new + tangent_only(2 * (adjoint @ (means - fitted - own @ new) - new @ with_adjoint))
        # Discount large weights as `heights` does, or points would pair up to imitate a derivative.
        excess = squares / size * (active.factor.count.astype(float) / _WEIGHT_CAP) ** 2
        return jnp.log(jnp.maximum(gain / self.scale, 1e-150)) - jnp.log1p(excess)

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
        """Free slots that are held."""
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
