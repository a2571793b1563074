"""Measures known through rows of draws."""

import hashlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import ArrayLike

from herdjax.measures.base import RULE_SIZE, Draws, Measure, mapped, normalised
from herdjax.numerics.checks import Fault, as_points, as_vector, is_traced, typed_key, weight_faults
from herdjax.numerics.device import on_cpu
from herdjax.numerics.display import brief
from herdjax.numerics.float64 import in_float64, on_host_unless_traced
from herdjax.numerics.moments import Moments, Sample, pooled
from herdjax.numerics.noise import to_unit
from herdjax.numerics.padding import padded_size
from herdjax.numerics.sharding import row_mesh, rows_at_quantiles, spread_rows, take_rows
from herdjax.numerics.transforms import without_derivative
from herdjax.tables.labels import aligned_axes, beside


class Rows(Measure):
    """A measure that comes with rows. A row of weight zero is never chosen."""

    has_formulas = True
    ranks = {"points": 2}
    points: Array
    weights: Array | None

    def __init__(self, points: ArrayLike, weights: ArrayLike | None = None) -> None:
        self.points = as_points(points, keeps_float32=not self.has_scores)
        if weights is None and isinstance(points, eqx.Module):  # a Rule brings its own
            weights = getattr(points, "weights", None)
        weights = beside(weights, points, "weights")
        self.weights = None if weights is None else as_vector(weights, "weights", len(self.points))

    @property
    def dim(self) -> int:
        return self.points.shape[-1]

    def faults(self) -> Iterator[Fault]:
        if self.weights is not None:
            yield from weight_faults(self.weights)

    def masses(self) -> Array:
        """The weights, summing to 1."""
        return normalised(jnp.ones_like(self.points[:, 0], float) if self.weights is None else self.weights)

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        return pooled(self.points, self.weights, full=full, xp=xp)

    def rule(self, size: int = RULE_SIZE) -> Sample:
        """Its own rows, however many."""
        points = self.points.astype(float, copy=False) if isinstance(self.points, np.ndarray) else self.points
        if is_traced(self.weights):
            return Sample(points, normalised(self.weights))
        weights = np.ones(len(self.points)) if self.weights is None else np.asarray(self.weights, float)
        return Sample(points, normalised(weights))

    def from_uniform(self, u: Array) -> Array:
        return take_rows(self.points, rows_at_quantiles(self.masses(), u[0]))

    def draw(self, key: Array, n: int) -> Array:
        return take_rows(self.points, self.draw_rows(key, n))

    def draw_rows(self, key: Array, n: int, *, evenly: bool = False) -> Array:
        """Indices drawn by weight: independently, or one from each of n equal shares of the weight, in order."""
        u = jax.random.uniform(typed_key(key), (n,))
        return rows_at_quantiles(self.masses(), (jnp.arange(n) + u) / n if evenly else u)

    @property
    def noise_dim(self) -> int:
        return 1

    def from_noise(self, noise: Any) -> Draws:
        rows, factors = self.rows_from_noise(noise[:, 0])
        return Draws(self.take(rows), factors)

    def take(self, rows: Any) -> Any:
        """The points with these indices. Only sharded ones go through the float64 boundary, which reads every row."""
        if _is_on_host(self.points) and not is_traced(rows):
            return np.asarray(self.points)[rows].astype(float)
        return _take_rows(self.points, rows) if row_mesh(self.points) else jnp.asarray(self.points)[rows]

    def rows_from_noise(self, noise: Any) -> tuple[Any, Any]:
        """Indices drawn by weight, and their `Draws.factors`.

        Rows that NumPy can read are taken in the order of a k-d tree, so that even noise gives well-spread rows.
        """
        order = _neighbours_together(self.points) if _is_on_host(self.points) else None
        importance = isinstance(self, Empirical) and self.importance
        return on_host_unless_traced(_rows_from_noise, len(self.points), self.weights, order, noise, importance)

    def project(self, x: Array) -> Array:
        distances = jnp.where(self.masses() > 0, ((self.points - x[None]) ** 2).sum(1), jnp.inf)
        return take_rows(self.points, jnp.argmin(distances))

    def shard(self, mesh: Mesh) -> Self:
        """Spread the rows over all the mesh's devices, padding with weightless ones. Rows keep their indices."""
        weights = np.ones(len(self.points)) if self.weights is None else self.weights
        spread = jax.tree.map(lambda rows: spread_rows(rows, mesh), self)
        padded = spread_rows(weights, mesh, weightless=True)
        return eqx.tree_at(lambda measure: measure.weights, spread, padded, is_leaf=lambda leaf: leaf is None)


class Empirical(Rows):
    """Σ weightsᵢ δ(pointsᵢ): a sample as a distribution.

    Args:
        points: Of shape (n, d), or (n,) in one dimension.
        weights: Non-negative, on any scale, and equal by default. A row of weight zero is never chosen.
        importance: Whether each weight changes in proportion to its size, as for a `GaussianMixture`. Rows that `herd`
            did not choose then get some of the gradient too.

    Examples:
        >>> print(hj.expect(lambda x: x[0], hj.Empirical([0.0, 4.0], [3, 1]), 4, key=0).mean)
        1.0
    """

    has_exact_moments = True
    importance: bool = eqx.field(default=False, static=True, repr=False, kw_only=True)

    def __init__(self, points: ArrayLike, weights: ArrayLike | None = None, *, importance: bool = False) -> None:
        super().__init__(points, weights)
        self.importance = bool(importance)

    def is_separable(self) -> bool:
        return True

    def support(self) -> Sample:
        return distinct(*self.rule())


class Scored(Rows):
    """The density p, known by its scores ∇log p at some draws. The kernel passed with it is a Stein base kernel.

    p must be smooth and positive on all of ℝᵈ, so transform bounded parameters first. Scores are known only at the
    rows, so `mmd` and the rest take its points as a `Rule` with `indices`. `bq` also takes all the draws.

    Args:
        points: The draws, of shape (n, d). They need not follow p.
        scores: ∇log p at each, of the same shape.
        weights: They say which rows a search may use and how often a pool draws them.

    Examples:
        >>> draws = np.random.default_rng(0).normal(1.0, 1.5, size=500)  # not from p, which is N(0, 1)
        >>> rule = hj.herd(hj.IMQ(), hj.Scored(draws, scores=-draws), 20)
        >>> print(f"{draws.mean():.0f}, {abs(rule.points.mean()):.0f}")
        1, 0
    """

    has_scores = True
    rows_only = True
    scores: Array

    def __init__(self, points: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None) -> None:
        _require_one_array(points, "points")
        _require_one_array(scores, "scores")
        # A Rule's own weights do not carry over.
        super().__init__(as_points(points) if isinstance(points, eqx.Module) else points, weights)
        scores = aligned_axes(beside(scores, points, "scores"), points, "scores", "points", rows=False)
        self.scores = as_points(scores, "scores")
        if self.scores.shape != self.points.shape:
            raise ValueError(f"scores must have the points' shape {self.points.shape}, not {self.scores.shape}.")


def _require_one_array(draws: Any, name: str) -> None:
    """Samplers return pytrees, and an axis of chains."""
    if isinstance(draws, Mapping):
        raise TypeError(
            f"{name} must be one array of shape (draws, d), not a dict. Give each parameter its columns, in the same "
            "order for points and scores, as np.column_stack does, and lay several chains end to end."
        )
    shape: Sequence[int] = getattr(draws, "shape", ())
    if len(shape) > 2:
        raise ValueError(
            f"{name} must have shape (n, d), not {shape}. If that is (chains, draws, d), lay the chains end to end: "
            f"{name}.reshape(-1, {shape[-1]})."
        )


class Density(Rows):
    """The density proportional to exp(log_prob(x)) on ℝᵈ. The kernel passed with it is a Stein base kernel.

    Args:
        log_prob: A function of one point of shape (d,), which JAX can differentiate. It runs in float64, unless it
            mixes in float32 in a way that JAX refuses. Each new function, or new value that it closes over, compiles
            again: bind changing arrays with `jax.tree_util.Partial`.
        points: They seed the search, and should reach every mode.

    Examples:
        >>> density = hj.Density(lambda x: -((x - 3) ** 2).sum() / 2, np.linspace(0, 5, 50))
        >>> print(f"{hj.herd(hj.IMQ(), density, 20).points.mean():.0f}")
        3
    """

    has_scores = True
    log_prob: Callable[[Array], Array]
    needs_float32: bool = eqx.field(static=True)
    program: str = eqx.field(static=True)  # a digest of what log_prob computed when it was last looked at

    def __init__(self, log_prob: Callable[[Array], Array], points: ArrayLike) -> None:
        if not callable(log_prob):
            raise TypeError(f"Density takes the function log_prob first and the points second, not {type(log_prob)}.")
        super().__init__(as_points(points))
        self.log_prob = as_node(log_prob)
        try:
            self.needs_float32, self.program = False, _digest(self.log_prob, self.dim, needs_float32=False)
        except TypeError:  # as when a loop in it carries a float32 constant
            self.needs_float32, self.program = True, _digest(self.log_prob, self.dim, needs_float32=True)

    def log_density(self, x: Array) -> Array:
        """Up to a constant."""
        return _evaluate(self.log_prob, x, self.needs_float32)

    def score(self, x: Array) -> Array:
        """∇log p, or NaN where p is zero."""
        value, gradient = jax.value_and_grad(_evaluate, argnums=1)(self.log_prob, x, self.needs_float32)
        return gradient * jnp.where(jnp.isfinite(value), 1, jnp.nan)

    def simplified(self) -> "Density":
        # Programs are kept by function, so one that reads a changed global variable needs a new digest.
        return Density(self.log_prob, self.points)

    def __repr__(self) -> str:
        return f"Density(log_prob={getattr(self.log_prob, 'func', self.log_prob)!r}, points={brief(self.points)})"


_take_rows = in_float64(take_rows)
_orders: dict[int, np.ndarray] = {}


def _neighbours_together(points: Any) -> np.ndarray:
    from scipy.spatial import KDTree  # slow to import

    if id(points) not in _orders:  # any order is unbiased, so it does no harm if the rows have changed since
        spread = (rows := np.asarray(points, float)).std(0)
        _orders[id(points)] = KDTree(rows / np.where(spread > 0, spread, 1), leafsize=1).indices.astype(np.int32)
        weakref.finalize(points, _orders.pop, id(points), None)
    return _orders[id(points)]


@in_float64
def _rows_from_noise(
    count: int, weights: Array | None, order: Array | None, noise: Array, importance: bool
) -> tuple[Array, Array]:
    if weights is None:  # a minibatch then costs nothing for the rows that it leaves out
        places = (to_unit(noise) * count).astype(jnp.int32)
        return places if order is None else order[places], jnp.ones(len(noise))
    places = rows_at_quantiles(weights if order is None else weights[order], to_unit(noise))
    rows = places if order is None else order[places]
    if not importance:  # a row that is never drawn cannot show what it would add
        weights = without_derivative(weights, weights == 0)
    chances = take_rows(weights, rows) / weights.sum()
    return rows, jnp.where((weights >= 0).all(), chances / jax.lax.stop_gradient(chances), jnp.nan)


def as_node(function: Any) -> Any:
    """As a pytree node rather than a leaf, a plain function can pass through jit and grad."""
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


def in_its_precision(call: Callable[[Any, Array], Any], function: Any, x: Array, needs_float32: bool) -> Any:
    """`call(function, x)`, all in float32 if the user's function works in nothing else."""
    if not needs_float32:
        return call(function, x)
    narrowed = jax.tree.map(lambda a: a.astype("float32") if eqx.is_inexact_array(a) else a, (function, x))
    with jax.enable_x64(False):
        return call(*narrowed)


def _evaluate(log_prob: Any, x: Array, needs_float32: bool) -> Array:
    with jax.enable_x64(True):
        value = in_its_precision(lambda function, x: jnp.asarray(function(x)), log_prob, x, needs_float32)
    if value.size != 1:
        raise ValueError(f"log_prob must return one number for a point, not shape {value.shape}: sum it.")
    return value.reshape(())


def _digest(log_prob: Any, dim: int, *, needs_float32: bool) -> str:
    arrays, rest = eqx.partition(log_prob, lambda leaf: eqx.is_array(leaf) or isinstance(leaf, float))
    with jax.enable_x64(True):
        trace = jax.make_jaxpr(lambda arrays, x: _evaluate(eqx.combine(arrays, rest), x, needs_float32))
        try:
            traced = trace(arrays, np.zeros(dim))
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                "JAX must be able to trace log_prob. Otherwise pass its gradients to hj.Scored."
            ) from error
    digest = hashlib.sha256(str(traced).encode())
    for constant in traced.consts:
        is_plain = eqx.is_array(constant) and not is_traced(constant) and jnp.issubdtype(constant.dtype, jnp.number)
        digest.update(np.asarray(constant).tobytes() if is_plain else str(id(constant)).encode())
    return digest.hexdigest()


def distinct(points: Any, masses: np.ndarray) -> Sample:
    """Without copies or weightless rows."""
    rows, copies = np.unique(np.asarray(points)[masses > 0], axis=0, return_inverse=True)
    return Sample(rows, np.bincount(copies, masses[masses > 0]))


def as_rows(measure: Measure, *, for_kernels: bool = False, size: int = RULE_SIZE) -> Any:
    """With the rows of its `rule` in place of each part that is foreign or, for kernels, has no formulas."""

    def is_replaced(part: Any) -> bool:
        if not isinstance(part, Measure) or part.has_formulas:
            return isinstance(part, Measure) and part.is_foreign and part.split()[1] is not None
        return for_kernels or part.is_foreign

    def rows(part: Any) -> Any:
        if not is_replaced(part):
            return part
        if not is_traced(part) and (support := part.support()) and len(support.masses) <= size:
            return Empirical(*support)
        base, transform = part.split()
        points, masses = (as_rows(base.simplified(), size=size) if transform else base).rule(size)
        return Empirical(mapped(part, transform, points) if transform else points, masses)

    return jax.tree.map(rows, measure, is_leaf=is_replaced) if any(map(is_replaced, measure.parts())) else measure


def with_padded_rows(measure: Any, longest: float = math.inf) -> Any:
    """The same measure, with weightless rows after each table's own, so that nearby lengths share programs.

    Rows keep their indices. A table stays as it is if it is traced, was put on a device, or has over `longest` rows.
    """

    def is_table(node: Any) -> bool:
        return type(node) in (Empirical, Scored)

    def padded(table: Any) -> Any:
        if not is_table(table) or len(table.points) > longest or not all(map(_is_on_host, jax.tree.leaves(table))):
            return table
        count = len(table.points)
        places = np.arange(padded_size(count))
        longer = jax.tree.map(lambda rows: np.asarray(rows).take(places, 0, mode="clip"), table)
        weights = np.where(places < count, 1.0 if table.weights is None else longer.weights, 0)
        # The copy is ours, and building it afresh would check every value again at each call.
        object.__setattr__(longer, "weights", weights)
        return longer

    return jax.tree.map(padded, measure, is_leaf=is_table)


def _is_on_host(rows: Any) -> bool:
    return isinstance(rows, np.ndarray) or (not is_traced(rows) and not rows.committed and on_cpu())


def require_plain(measures: Sequence[Measure], owner: str) -> tuple[Measure, ...]:
    """The parts of a composite measure. Those known only by their scores have no embedding to combine."""
    if not measures:
        raise ValueError(f"{owner} needs one or more measures.")
    for measure in measures:
        if any(part.has_scores for part in measure.parts()):
            raise TypeError(f"{owner} is built from measures other than Scored and Density, not {type(measure)}.")
    return tuple(measures)
