"""The distribution of a function of another measure's draws."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.tree_util import Partial

from herdjax.measures.base import RULE_SIZE, Draws, Map, Measure, as_measure, mapped
from herdjax.measures.charts import LAST_UNIFORM_DEVIATE, Chart, Part, held_at_zero
from herdjax.measures.coordinates import SAMPLE_SIZE, Coordinates
from herdjax.measures.samples import Empirical, as_node, as_rows, in_its_precision, require_plain
from herdjax.measures.traced import ToCoordinates
from herdjax.numerics.checks import is_traced
from herdjax.numerics.chunks import in_chunks
from herdjax.numerics.inversion import preimage
from herdjax.numerics.moments import Sample
from herdjax.numerics.sampling import normal_net
from herdjax.numerics.unstable import jit_fast_compile
from herdjax.tables.points import Input

_TESTS, _TEST_WIDTH = 256, 1.5  # points at which the inverse is tried, and their spread beside the measure's
_INVERTED_AT_ONCE = 16  # a study asks for a few points at a time
_INVERTED_SHARE, _INVERSE_ERROR = 0.9, 1e-3  # of those: in the tails, a function such as tanh rounds many points to one


class Transformed(Measure):
    """The distribution of transform(X) for X ~ base: a flow, a hierarchical model, or a prior on the unit cube.

    Gradients are those of the transform at fixed points of the base, so they are right where it is continuous. When
    anything is traced, it runs in JAX's own precision.

    Args:
        base: Anything that can be a measure.
        transform: A JAX function of one of its points, as for `expect`. It returns a number, an array, or a dict of
            those. It may be a pytree, or close over traced values, and gradients reach both.

    Examples:
        >>> rule = hj.cubature(hj.Transformed(hj.Gaussian(0.0, 1.0), jnp.exp), 32)
        >>> print(f"{rule.integrate(lambda x: x[0]):.1f}")  # the mean of a log-normal
        1.6
    """

    base: Measure
    transform: Callable[[Any], Any]
    closed_over: tuple[Any, ...]  # the traced values in its closure, held only so that the measure counts as traced
    outputs: tuple[Input, ...] = eqx.field(static=True)
    needs_float32: bool = eqx.field(static=True)

    def __init__(self, base: Any, transform: Callable[[Any], Any]) -> None:
        if not callable(transform):
            raise TypeError(f"Transformed takes a measure first and a function second, not {type(transform)}.")
        (self.base,), self.transform = require_plain([as_measure(base, "base")], "Transformed"), as_node(transform)
        try:
            self.needs_float32, (self.outputs, self.closed_over) = False, _inspected(self.base, transform, False)
        except TypeError:  # as when a loop in it carries a float32 constant
            self.needs_float32, (self.outputs, self.closed_over) = True, _inspected(self.base, transform, True)

    @property
    def dim(self) -> int:
        return sum(math.prod(each.shape) for each in self.outputs)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.outputs

    @property
    def is_foreign(self) -> bool:
        return True

    def forward(self, point: Array) -> Array:
        """`transform`, from a vector to a vector."""
        values = _outputs(self.base, self.transform, self.needs_float32, point).values()
        return jnp.concatenate([value.ravel() for value in values]).astype(point.dtype)

    def split(self) -> tuple[Measure, Map]:
        base, inner = self.base.split()
        return base, self.forward if inner is None else lambda point: self.forward(inner(point))

    def from_uniform(self, u: Array) -> Array:
        return self.forward(self.base.from_uniform(u))

    @property
    def noise_dim(self) -> int:
        return self.split()[0].simplified().noise_dim

    def from_noise(self, noise: Any) -> Draws:
        base, transform = self.split()
        points, factors = base.simplified().from_noise(noise)
        return Draws(mapped(self, transform, points), factors)

    def support(self) -> Sample | None:
        found = self.base.support()
        return found and Empirical(mapped(self, self.forward, found.points), found.masses).support()

    def rule(self, size: int = RULE_SIZE) -> Sample:
        return as_rows(self, size=size).rule()

    def charts(self) -> list[Part]:
        """The base's own coordinates, if the transform can be inverted."""
        base = Coordinates(self.base)
        if base.is_standard.all() and not base.levels and base.dim <= self.dim:
            chart = TransformedChart(self, base)
            if chart.has_inverse():
                return [Part(np.arange(self.dim), chart)]
        return super().charts()

    def inverse(self, base: Coordinates) -> Map:
        """From a point to the base's row. Newton's method starts at the nearest of some draws."""
        starts = base.to_user(base.from_normal(_TEST_WIDTH * normal_net(SAMPLE_SIZE, base.dim, 1)))
        forward = partial(_from_row, self, base.layout.fixed, base.layout.columns)
        images = in_chunks(jax.jit(jax.vmap(forward)), starts)
        is_finite = np.isfinite(images).all(1)
        return partial(_inverted, forward, starts[is_finite], images[is_finite])


class TransformedChart(Chart):
    """The coordinates of a transformed measure's base, followed by zeros if the transform adds columns.

    They are uniform if the base's are and the transform is finite at the ends, and otherwise normal deviates.
    """

    is_product = False
    reach = np.array([-LAST_UNIFORM_DEVIATE, LAST_UNIFORM_DEVIATE])  # the transform may take a probability

    def __init__(self, measure: Transformed, base: Coordinates) -> None:
        self._transformed = measure
        self.base, self.dim, self.whiten = base, measure.dim, np.eye(measure.dim)
        self.levels = held_at_zero(base.dim, self.dim)
        self._forward = jax.jit(partial(_each, partial(_from_row, measure, base.layout.fixed, base.layout.columns)))
        self._of_point = measure.inverse(base)
        self._inverse = jit_fast_compile(partial(_each, self._of_point))
        corners = in_chunks(self._forward, base.to_user(np.outer([0.0, 1.0], np.ones(base.dim))))
        self.is_normal = bool(base.is_normal.any() or not np.isfinite(corners).all())

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        own = coordinates[:, : self.base.dim]
        own = self.base.from_normal(own.clip(*self.reach)) if self.is_normal else own
        return in_chunks(self._forward, self.base.to_user(own)) if len(own) else coordinates

    def from_user(self, points: np.ndarray) -> np.ndarray:
        if not len(points):
            return points
        rows = in_chunks(self._inverse, points, _INVERTED_AT_ONCE)
        own = self.base.to_normal(rows).clip(*self.reach) if self.is_normal else self.base.from_user(rows)
        return np.pad(own, ((0, 0), (0, len(self.levels))))

    @property
    def traced_from_user(self) -> Any:  # type: ignore[override]
        is_uniform = ~self.base.is_normal & self.is_normal
        return Partial(_traced_from_user, Partial(self._of_point), ToCoordinates.of(self.base), is_uniform)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._transformed,)  # compiled functions cannot be pickled

    def has_inverse(self) -> bool:
        """Whether every point comes back from its coordinates, and nearly all coordinates from their points."""
        normals = _TEST_WIDTH * normal_net(_TESTS, self.base.dim, 2)
        tests = normals if self.is_normal else self.base.from_normal(normals)
        found = self.from_user(points := self.to_user(tests))
        is_same = np.abs(found[:, : self.base.dim] - tests).max(1) < _INVERSE_ERROR
        slack = _INVERSE_ERROR * (np.abs(points - np.median(points, axis=0)) + np.abs(np.diff(points[:2], axis=0)))
        return bool(is_same.mean() >= _INVERTED_SHARE and (np.abs(self.to_user(found) - points) <= slack).all())


def _rebuilt(measure: Transformed) -> TransformedChart:
    with jax.enable_x64(True):
        return TransformedChart(measure, Coordinates(measure.base))


def _outputs(base: Measure, transform: Any, needs_float32: bool, point: Array) -> dict[tuple[Any, ...], Array]:
    """What the transform makes of a vector of the base's, under each name's path and in the transform's own order."""

    def leaves(value: Any, path: tuple[Any, ...]) -> dict[tuple[Any, ...], Array]:
        if not isinstance(value, Mapping):
            return {path: jnp.asarray(value)}
        return {own: leaf for name, each in value.items() for own, leaf in leaves(each, (*path, name)).items()}

    def called(function: Any, x: Array) -> dict[tuple[Any, ...], Array]:
        return leaves(function(base.as_argument(x)), ())

    return in_its_precision(called, transform, point, needs_float32)


def _inspected(base: Measure, transform: Any, needs_float32: bool) -> tuple[tuple[Input, ...], tuple[Any, ...]]:
    """The names and shapes of what it returns, and the traced values that it closes over."""
    outputs: list[Input] = []

    def traced(point: Array) -> list[Array]:
        values = _outputs(base, transform, needs_float32, point)
        outputs.extend(Input(path, value.shape) for path, value in values.items())
        return list(values.values())

    try:
        with jax.enable_x64(True):
            constants = jax.make_jaxpr(traced)(np.zeros(base.dim)).consts
    except jax.errors.JAXTypeError as error:
        raise ValueError("JAX must be able to trace transform: use jax.numpy, and jnp.where for if.") from error
    return tuple(outputs), tuple(filter(is_traced, constants))


def _each(function: Map, rows: Array) -> Array:
    return jax.vmap(function)(rows)


def _from_row(measure: Transformed, fixed: Any, columns: Any, row: Array) -> Array:
    return measure.forward(jnp.asarray(fixed).at[columns].set(row))


def _inverted(forward: Map, starts: Any, images: Any, point: Array) -> Array:
    def quartile_range(rows: np.ndarray) -> np.ndarray:
        return np.subtract(*np.quantile(rows, [0.75, 0.25], axis=0)) + 1e-300

    centre, units = np.median(images, axis=0), quartile_range(images)
    gaps = np.arcsinh((images - centre) / units) - jnp.arcsinh((point - centre) / units)[None]
    return preimage(forward, point, jnp.asarray(starts)[(gaps**2).sum(1).argmin()], jnp.asarray(quartile_range(starts)))


def _traced_from_user(inverse: Map, to_base: ToCoordinates, is_uniform: Array, points: Array) -> Array:
    own = to_base(jax.vmap(inverse)(points))
    own = jnp.where(is_uniform[None], ndtri(own.clip(1e-15, 1 - 1e-15)), own)
    return jnp.pad(own, ((0, 0), (0, points.shape[1] - own.shape[1])))
