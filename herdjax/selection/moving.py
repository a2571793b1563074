"""Move all the points together, with the weights solved out.

This is variable projection (Golub and Pereyra, 1973): the objective is F(x) = min over w of z − 2wᵀμ(x) + wᵀK(x)w, for
points x with kernel means μ and Gram matrix K. Small problems with a smooth kernel take Levenberg–Marquardt steps,
since MMD² is a squared norm. The others take L-BFGS steps on log F.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.embeddings import Target
from herdjax.gp.system import GramSystem
from herdjax.gp.weights import ActiveSet, Weighting, ridge_for, solve
from herdjax.numerics import linalg
from herdjax.numerics.cholesky import EPSILON, factor_cost
from herdjax.numerics.descent import minimise, unblocked
from herdjax.numerics.interrupt import polled_while
from herdjax.numerics.transforms import tree_where
from herdjax.numerics.unstable import hoist
from herdjax.selection.region import Region

# Two points can imitate a derivative by merging, with huge opposite weights. A ridge of this share of MMD² stops that.
_RIDGE_SHARE = 0.05
_MAX_NEWTON_DIMENSIONS, _MAX_NEWTON_UNKNOWNS = 6, 2400  # a Newton step costs (nd)³, against n³ for L-BFGS
_NEWTON_STEPS, _LBFGS_STEPS = 100, 600  # at most; either ends sooner once it stalls
_PATIENCE = 8  # Newton steps in a row without a gain: by then the damping has grown 65,000-fold
_NEWTON_GAIN, _LBFGS_GAIN = 1e-4, 1e-5  # shares of MMD²: a step that gains less has stalled
_FIRST_DAMPING = 1e-2  # of the curvature: light, since a greedy rule starts near a minimum


def uses_newton(target: Target, n: int, weighting: Weighting) -> bool:
    dim = target.measure.dim
    smooth = target.kernel.smoothness > 1 and target.sites_are_points
    return smooth and weighting != "equal" and dim <= _MAX_NEWTON_DIMENSIONS and n * dim <= _MAX_NEWTON_UNKNOWNS


def move_points(
    target: Target,
    points: Array,
    units: Array,
    weighting: Weighting,
    noise: Array,
    norm: Array,
    steps: int | None,
    *,
    newton: bool = True,
    region: Region | None = None,
) -> Array:
    """Points inside the support with a lower MMD. `norm` is z, and `units` the length scale of each dimension."""

    def allowed(point: Array) -> Array:
        return target.project(point if region is None else region.confine(point))

    means, project = hoist(target.means, target.sites(points)), hoist(lambda some: target.each(allowed, some), points)

    def place(offsets: Array) -> Array:
        return points + offsets * units[None]

    def confine(offsets: Array) -> Array:
        inside = project(place(offsets))
        return jnp.where(inside == place(offsets), offsets, (inside - points) / units[None])

    def variance(offsets: Array, extra_ridge: Array) -> tuple[Array, tuple[ActiveSet | None, Array]]:
        """The regularised MMD². The weights are optimal, so holding them fixed still gives its exact gradient."""
        sites = target.sites(place(offsets))
        system = GramSystem(target.kernel.pairwise(sites, sites), means(sites))
        ridge = lax.stop_gradient(ridge_for(target.kernel.diagonal(sites), noise + extra_ridge))
        if weighting == "equal":
            active, weights = None, jnp.full(len(sites), 1 / len(sites))
        else:
            active = solve(*lax.stop_gradient(system), ridge, weighting)
            weights = active.by_slot(active.weights)
        return jnp.maximum(norm + system.excess(weights, ridge), EPSILON * norm), (active, weights)

    start = jnp.zeros_like(points)
    if newton and uses_newton(target, len(points), weighting):

        def curvature(offsets: Array, active: ActiveSet) -> tuple[Array, Array]:
            return _gauss_newton(target, place(offsets), units, active, weighting)

        offsets = _levenberg_marquardt(variance, curvature, start, confine, steps or _NEWTON_STEPS)
    else:
        ridge = jnp.zeros(()) if weighting == "equal" else _RIDGE_SHARE * variance(start, jnp.zeros(()))[0]
        cost = len(points) * points.size + (weighting != "equal") * factor_cost(len(points))
        offsets, _ = minimise(
            lambda x: jnp.log(variance(x, ridge)[0]), start, confine, steps or _LBFGS_STEPS, _LBFGS_GAIN, cost
        )
    return project(place(offsets))


def _gauss_newton(
    target: Target, points: Array, units: Array, active: ActiveSet, weighting: Weighting
) -> tuple[Array, Array]:
    """Inner products, in the RKHS, of the moves of each coordinate, less what a change of weights can make up for.

    Also their diagonal before that. Both are ordered by coordinate and then by point, and leave out the weights.
    """
    n, dim = points.shape
    directions = jnp.broadcast_to(jnp.diag(units)[:, None], (dim, n, dim))

    def slopes(others: Array) -> Array:
        def along(direction: Array) -> Array:
            return jax.jvp(lambda xs: target.kernel.pairwise(xs, others), (points,), (direction,))[1]

        return jax.vmap(along)(directions).reshape(dim * n, n)

    mixed = jax.vmap(lambda direction: jax.jvp(slopes, (points,), (direction,))[1], out_axes=1)(directions)
    mixed = mixed.reshape(dim * n, dim * n)
    absorbed = active.factor.forward(slopes(active.in_order(points)))
    if weighting != "free":
        ones = active.factor.whitened[1]
        absorbed -= jnp.outer(absorbed @ ones, ones / (ones @ ones))
    return mixed - absorbed @ absorbed.T, jnp.diagonal(mixed)


class _Marquardt(NamedTuple):
    position: Array
    value: Array
    extra_ridge: Array
    gradient: Array
    active: ActiveSet
    weights: Array


def _levenberg_marquardt(
    variance: Callable[..., Any],
    curvature: Callable[..., Any],
    start: Array,
    confine: Callable[[Array], Array],
    steps: int,
) -> Array:
    n, dim = start.shape

    def evaluate(position: Array, extra_ridge: Array) -> _Marquardt:
        (value, (active, weights)), gradient = jax.value_and_grad(variance, has_aux=True)(position, extra_ridge)
        return _Marquardt(position, value, extra_ridge, gradient, active, weights)

    def advance(_: Array, loop: tuple[_Marquardt, Array, Array]) -> tuple[_Marquardt, Array, Array]:
        best, damping, stalls = loop
        matrix, diagonal = curvature(best.position, best.active)
        free = unblocked(best.position, best.gradient, confine).T.ravel()
        weights, gradient = jnp.tile(best.weights, dim) * free, best.gradient.T.ravel() * free
        brake = damping * diagonal * (weights**2 + (best.weights**2).mean())
        root = linalg.cholesky((jnp.outer(weights, weights) * matrix + jnp.diag(brake)).T, symmetrize_input=False)
        move = linalg.cho_solve(root, -gradient / 2)
        extra_ridge = jnp.minimum(best.extra_ridge, _RIDGE_SHARE * best.value)
        trial = evaluate(confine(best.position + move.reshape(dim, n).T), extra_ridge)
        gain = best.value + (extra_ridge - best.extra_ridge) * (best.weights**2).sum() - trial.value
        # Nielsen's rule: damp less the better the quadratic model foretold the gain.
        quality = gain / (move @ (brake * move - gradient / 2))
        damping *= jnp.where(gain > 0, jnp.maximum(1 / 4, 1 - (2 * quality - 1) ** 3), 4)
        stalls = jnp.where(gain > _NEWTON_GAIN * best.value, 0, stalls + 1)
        return tree_where(gain > 0, trial, best), damping, stalls

    first = evaluate(start, jnp.zeros(()))
    first = first._replace(
        extra_ridge=_RIDGE_SHARE * first.value, value=first.value * (1 + _RIDGE_SHARE * (first.weights**2).sum())
    )

    def is_unfinished(step: Array, loop: tuple[_Marquardt, Array, Array]) -> Array:
        return (loop[2] < _PATIENCE) & (step < steps)

    loop = first, jnp.array(_FIRST_DAMPING), jnp.int32(0)
    return polled_while(is_unfinished, advance, loop, steps * 4 * factor_cost(n * dim), steps)[0].position
