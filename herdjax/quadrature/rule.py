"""Points with weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float, Int

from herdjax.embeddings.target import Target, same_rows
from herdjax.gp.weights import Weighting, check_weighting
from herdjax.measures import Rows
from herdjax.numerics.checks import as_points, as_vector, is_traced, require_finite
from herdjax.numerics.display import brief
from herdjax.numerics.export import register_for_export
from herdjax.numerics.float64 import VISIBLE_ROUNDING, in_float64, returns_float32
from herdjax.numerics.transforms import refuse_gradient
from herdjax.numerics.unstable import eager_float64
from herdjax.tables.labels import beside, column_labels
from herdjax.tables.points import PointFormat


class Rule(eqx.Module):
    """Points and weights that stand in for a measure: E f ≈ Σ weightsᵢ f(pointsᵢ).

    It is a pytree, and every call that takes points takes a `Rule`. The arguments are also its attributes.

    Args:
        points: Of shape (n, d), or (n,) in one dimension.
        weights: One for each point, used as given. By default they are 1/n.
        weighting: The constraint that `refine` keeps: "equal", "simplex", "sum_to_one" or "free". By default it is
            "equal" without weights, and "free" with them.
        indices: The rows that were chosen, if the points are rows of the measure.
        mmd_history: The MMD after each point was added, if that is known.

    Examples:
        >>> rule = hj.Rule([-1.0, 1.0], [0.25, 0.75])
        >>> print(rule.integrate(lambda x: x[0]))
        0.5
    """

    points: Float[Array, "n d"]
    weights: Float[Array, " n"]
    weighting: Weighting = eqx.field(static=True)
    indices: Int[Array, " n"] | None
    _history: Float[Array, " n"] | None

    def __init__(
        self,
        points: ArrayLike,
        weights: ArrayLike | None = None,
        weighting: Weighting | None = None,
        indices: Any = None,
        mmd_history: Array | None = None,
    ) -> None:
        self.points = as_points(points)
        count = len(self.points)
        weights, indices = beside(weights, points, "weights"), beside(indices, points, "indices")
        self.weights = np.full(count, 1 / count) if weights is None else as_vector(weights, "weights", count)  # type: ignore[assignment]
        self.weighting = check_weighting(weighting or ("equal" if weights is None else "free"))
        self.indices = indices if indices is None or isinstance(indices, Array) else np.asarray(indices)  # type: ignore[assignment]
        if self.indices is not None and (self.indices.shape != (count,) or self.indices.dtype.kind not in "iu"):
            raise ValueError(f"indices must be {count} integers, one per point.")
        self._history = mmd_history
        for name, array in (("points", self.points), ("weights", self.weights)):
            if isinstance(array, np.ndarray):  # checking a JAX array would wait for it
                require_finite(array, name)

    @property
    def mmd_history(self) -> Float[Array, " n"] | None:
        """The MMD after each point was added. None after `refine`, and where it would cost a pass over all N² pairs."""
        return refuse_gradient(
            self._history,
            "mmd_history records the search, which is not differentiated. Differentiate hj.mmd(kernel, measure, rule), "
            "or read jax.lax.stop_gradient(rule).mmd_history.",
        )

    def integrate(self, f: Callable[[Array], Any]) -> Any:
        """Σ weightsᵢ f(pointsᵢ).

        Args:
            f: A JAX function of one point, which returns any pytree. The point is a vector of shape (d,), also if the
                measure was a dict. For any other function, use `rule.weights @ values`.

        Returns:
            The weighted mean, shaped like one value of f.
        """
        if self.weights.ndim > 1:
            raise ValueError("This Rule is a batch, as jax.vmap returns. Use jax.vmap(lambda rule: rule.integrate(f)).")
        average = functools.partial(_integrate, f)
        try:
            return in_precision_of(self.points, average)(self.points, self.weights)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                "Rule.integrate maps f over the points with jax.vmap, and JAX cannot trace this f. "
                "For any other function, use rule.weights @ np.array([f(x) for x in rule.points])."
            ) from error
        except TypeError as error:
            if "string indexing" in str(error):
                error.add_note(
                    "A Rule has no names: f gets a vector, with a dict's inputs in their order. "
                    "For an f that takes a dict, use hj.expect(f, measure, n, key=key)."
                )
            raise

    def __repr__(self) -> str:
        history = (
            "" if self._history is None or is_traced(self) else f", mmd={brief(np.asarray(self._history)[..., -1])}"
        )
        rows = "" if self.indices is None else f", indices={brief(self.indices)}"
        return f"Rule(points={brief(self.points)}, weighting={self.weighting!r}{rows}{history})"


register_for_export({weighting: Rule(np.zeros(1), weighting=weighting) for weighting in get_args(Weighting)})


def weighted_total(weights: Array, values: Any) -> Any:
    """Σ weightsᵢ valuesᵢ, for each leaf."""
    with jax.numpy_dtype_promotion("standard"):
        return jax.tree.map(lambda leaf: jnp.tensordot(weights, leaf, axes=1, precision="highest"), values)


def _integrate(f: Callable[[Array], Any], points: Array, weights: Array) -> Any:
    values = jax.vmap(f)(points)
    return weighted_total(weights, jax.tree.map(lambda x: x if eqx.is_inexact_array(x) else x.astype(float), values))


def in_precision_of(points: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, run in float64 if these points need it."""
    return in_float64(function) if _needs_float64(points) else function


def _needs_float64(points: Any) -> bool:
    """Whether these are host points so far from the origin that float32 would blur them."""
    if not (isinstance(points, np.ndarray) and returns_float32()):
        return False
    spread = np.ptp(points, axis=0)
    return bool(((spread > 0) & (np.abs(points - points.astype(np.float32)).max(0) > VISIBLE_ROUNDING * spread)).any())


def points_for(target: Target, points: Any, name: str = "points") -> tuple[Any, Any]:
    """Check points, or a rule, against a measure. Returns the points, and their indices if they are its rows."""
    measure = target.measure
    if target.names and (isinstance(points, Mapping) or column_labels(points)):
        points = PointFormat(np.arange(measure.dim), np.full(measure.dim, np.nan), target.names).rows(points)[0]
    array = as_points(points, name)
    if array.shape[1] != measure.dim:
        hint = f" For one point, pass shape (1, {measure.dim})." if array.shape == (measure.dim, 1) else ""
        raise ValueError(f"{name} have dimension {array.shape[1]} but the measure has dimension {measure.dim}.{hint}")
    require_finite(array, name)
    indices = points.indices if isinstance(points, Rule) and isinstance(measure, Rows) else None
    if indices is not None and not _may_be_rows(measure, array, indices):  # type: ignore[arg-type]
        indices = None
    if indices is None and measure.rows_only:
        raise ValueError(
            f"Scores are known only at a Scored measure's own rows, so {name} must be a Rule chosen from them, "
            "such as hj.Rule(measure.points[rows], indices=rows). hj.bq also takes all of them, in their order."
        )
    return array, indices


def _may_be_rows(measure: Rows, points: Any, indices: Any) -> bool:
    if is_traced((measure.points, points, indices)) or not getattr(measure.points, "is_fully_addressable", True):
        return True
    indices = np.asarray(indices)
    if indices.min() < 0 or indices.max() >= len(measure.points):
        return False
    with eager_float64():
        rows = measure.take(indices)
    return bool(same_rows(np.asarray(points), np.asarray(rows), np.float32))
