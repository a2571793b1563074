"""The one embedding primitive, `embedding(k, p, q)` = E k(X, Y), and how it finds a formula."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from herdjax.kernels import RBF, Kernel
from herdjax.kernels.base import Combination
from herdjax.measures import Blend, Dirac, Empirical, Measure
from herdjax.measures.base import normalised
from herdjax.numerics.gamma import MOST_NODES
from herdjax.numerics.memory import scratch_floats, tile_floats
from herdjax.numerics.tiles import map_tiles, map_within, tile_side, weighted_sums
from herdjax.numerics.totals import Side, own_total

Formula = Callable[[Any, Any, Any], Any]
_formulas: dict[tuple[type, type, type], Formula] = {}


def register_embedding(kernel: type[Kernel], p: type[Measure], q: type[Measure]) -> Callable[[Formula], Formula]:
    """Register a formula for E k(X, Y), with X ~ p and Y ~ q of exactly these types.

    A kernel needs two for a measure: one against a point, which arrives as a `Dirac`, and one against a second measure.
    Register them before the kernel's first use, since compiled programs are kept. The measure's class then counts as
    exact for every kernel, so `bq` no longer adds the error of its fixed rule.

    Args:
        kernel: The kernel's class.
        p: The class of one measure.
        q: The class of the other. One order of p and q serves both.

    Returns:
        A decorator for `formula(kernel, p, q)`. The formula may return `NotImplemented` to leave a case to the general
        rules.

    Examples:
        >>> class Linear(hj.Kernel):
        ...     def evaluate(self, x, y):
        ...         return x @ y
        >>> @hj.register_embedding(Linear, hj.Gaussian, hj.Dirac)
        ... def _(kernel, p, q):
        ...     return p.mean @ q.point
        >>> print(hj.kernel_mean(Linear(), hj.Gaussian(2.0, 1.0), [1.0, 3.0]))
        [2. 6.]
    """

    def register(formula: Formula) -> Formula:
        _formulas[kernel, q, p] = lambda k, second, first: formula(k, first, second)
        _formulas[kernel, p, q] = formula
        p.has_formulas = q.has_formulas = True
        return formula

    return register


def embedding(kernel: Kernel, p: Measure, q: Measure) -> Array:
    """E k(X, Y) for independent X ~ p and Y ~ q. If q is a `Dirac` of n points, there are n results.

    Where no formula applies, a measure's fixed `rule` stands in for it.
    """
    for rule in (_registered, _points, _combination, _samples, _mixture, _scale_mixture, _factorised):
        result = rule(kernel, p, q)
        if result is not NotImplemented:
            return result
    fixed, other = (q, p) if isinstance(p, Dirac) else (p, q)
    rows = Empirical(*fixed.rule())
    return embedding(kernel, rows, rows if other is fixed else other)


def _is_batch(measure: Measure) -> bool:
    return isinstance(measure, Dirac) and measure.point.ndim == 2


def _registered(kernel: Kernel, p: Measure, q: Any) -> Any:
    """A formula for exactly these types. It takes one point, so a batch is mapped, with None for `NotImplemented`."""
    formula = _formulas.get((type(kernel), type(p), type(q)))
    if formula is None:
        return NotImplemented
    if not _is_batch(q):
        return formula(kernel, p, q)

    def at(point: Array) -> Array | None:
        result = formula(kernel, p, Dirac(point))
        return None if result is NotImplemented else result

    results = map_within(tile_floats(), at, q.point)
    return NotImplemented if results is None else results


def _points(kernel: Kernel, p: Measure, q: Measure) -> Any:
    if not (isinstance(p, Dirac) and isinstance(q, Dirac)):
        return NotImplemented
    return kernel.pairwise(jnp.atleast_2d(q.point), p.point[None]).reshape(q.point.shape[:-1])


def _combination(kernel: Kernel, p: Measure, q: Measure) -> Any:
    return kernel.combine(lambda term: embedding(term, p, q)) if isinstance(kernel, Combination) else NotImplemented


def _samples(kernel: Kernel, p: Measure, q: Measure) -> Any:
    if not isinstance(p, Empirical):
        return _samples(kernel, q, p) if isinstance(q, Empirical) else NotImplemented
    if isinstance(q, Dirac):
        return weighted_sums(kernel, jnp.atleast_2d(q.point), p.points, p.masses()).reshape(q.point.shape[:-1])
    return own_total(kernel, Side(p.points, p.masses())) if p is q else p.masses() @ means(kernel, q, p.points)


def means(kernel: Kernel, measure: Measure, points: Array) -> Array:
    """E k(x, Y) at each point x, in bounded memory."""
    components = sum(part.component_count() for part in measure.parts()) or 1
    # Floats for each point. Any kernel but an RBF may be a mixture of up to MOST_NODES of them.
    formulas = components * measure.dim * (1 if isinstance(kernel, RBF) else MOST_NODES)
    size = 4 * tile_side() if isinstance(measure, Empirical) else max(8, tile_floats() // 4 // formulas)
    return map_tiles(lambda some: embedding(kernel, measure, Dirac(some)), points, size)


def _mixture(kernel: Kernel, p: Measure, q: Measure) -> Any:
    if not isinstance(p, Blend):
        return _mixture(kernel, q, p) if isinstance(q, Blend) else NotImplemented
    return normalised(p.weights) @ p.over_components(lambda component: embedding(kernel, component, q), floats=_room(q))


def _room(q: Measure) -> int:
    """How many floats a map over components may use before it becomes a loop.

    Against points it gets all the scratch, since `hoist` cannot lift work that ignores the point out of a loop.
    """
    return scratch_floats() if isinstance(q, Dirac) else tile_floats()


def _scale_mixture(kernel: Kernel, p: Measure, q: Measure) -> Any:
    """For k = Σ varianceⱼ RBF(multiplierⱼ ℓ), the same sum of the RBFs' embeddings."""
    mixture = kernel.scale_mixture()
    if mixture is None:
        return NotImplemented
    multipliers, variances = mixture
    return variances @ map_within(_room(q), lambda times: embedding(RBF(times * kernel.reach()), p, q), multipliers)


def _factorised(kernel: Kernel, p: Measure, q: Measure) -> Any:
    """The product over blocks of coordinates, if both measures are independent across them and the kernel factors."""
    blocks = list(itertools.pairwise([0, *sorted(p.cuts() & q.cuts()), p.dim]))
    product = jnp.ones(())
    for block in blocks:
        factor = kernel.factor(*block)
        if factor is None or len(blocks) == 1:
            return NotImplemented
        product *= embedding(factor, p.marginal(*block), q.marginal(*block))
    return product


def coordinate_factors(kernel_of: Callable[[Array], Kernel], lengthscales: Array, p: Measure, q: Measure) -> Any:
    """E kᵢ(Xᵢ, Yᵢ) for each coordinate of boxes, points and Gaussians, or `NotImplemented` for a correlated one."""
    if any(leaf.ndim > 1 for leaf in jax.tree.leaves((p, q))):
        return NotImplemented
    coordinates = jax.tree.map(lambda leaf: leaf[:, None], (jnp.broadcast_to(lengthscales, (p.dim,)), p, q))
    return jax.vmap(lambda lengthscale, p, q: embedding(kernel_of(lengthscale), p, q))(*coordinates)
