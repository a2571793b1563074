"""A kernel and a measure taken together: all that quadrature and selection need to know of either."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.embeddings.default_kernel import default_kernel
from herdjax.embeddings.dispatch import embedding, means
from herdjax.embeddings.stein import Stein
from herdjax.kernels import Kernel
from herdjax.measures import Density, Empirical, GaussianMixture, Measure, Mixture, Rows, Scored, as_measure
from herdjax.measures.base import log_ratio
from herdjax.measures.samples import as_rows
from herdjax.numerics.checks import require_valid
from herdjax.numerics.float64 import round_to_float32
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.tiles import map_tiles, weighted_self_sums
from herdjax.numerics.transforms import frozen, refuse_gradient, tangent_only, tied_to
from herdjax.tables.points import Input

_COMPONENT_RADIUS = 5.0  # standard deviations, in each coordinate
_TRAPEZOID_ERROR, _SOBOL_ERROR = 1e-6, 1e-3  # of the fixed rules, for a function of unit norm under a smooth kernel
_PROJECTED_AT_ONCE = 8  # points, since projecting on to rows takes a distance to each
_FLOAT32_STEP = 0.6 * 2.0**-23  # a relative move that rounds to the next float32, and never to the one after


def same_rows(points: Any, rows: Any, rounded: Callable[[Any], Any]) -> Any:
    """Whether they are equal, once either has been `rounded` to float32 or neither."""
    return ((points == rows) | (points == rounded(rows)) | (rounded(points) == rows)).all()


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Target:
    """Plain observations: the kernel acts on *sites*, which here are the points themselves. See `target_for`.

    It is a pytree, and its methods run inside compiled code.
    """

    kernel: Kernel
    measure: Measure
    # Of the user's measure: the names of its columns, and the error of any rules that stand in for it, over √k(x, x).
    names: tuple[Input, ...] = field(default=(), kw_only=True, metadata={"static": True})
    error: float = field(default=0.0, kw_only=True, metadata={"static": True})
    sites_are_points: ClassVar[bool] = True

    def sites(self, points: Array, indices: Array | None = None) -> Array:
        """Sites for points, which may be the measure's rows `indices`."""
        return points

    def poison(self, points: Array, indices: Array) -> Array:
        """1 if the points are these rows of the measure, or else NaN. A traced rule may have come from other rows."""
        assert isinstance(self.measure, Rows)
        return jnp.where(same_rows(points, take_rows(self.measure.points, indices), round_to_float32), 1, jnp.nan)

    def points(self, sites: Array) -> Array:
        return sites[..., : self.measure.dim]

    def means(self, sites: Array) -> Array:
        """μ(x) = E k(x, Y)."""
        return means(self.kernel, self.measure, sites)

    def every_row(self) -> tuple[Array, Array]:
        """Sites and kernel means for all the measure's rows."""
        assert isinstance(self.measure, Rows)
        return self.measure.points, weighted_self_sums(self.kernel, self.measure.points, self.measure.masses())

    def squared_norm(self) -> Array:
        """z = E k(Y, Y′)."""
        return embedding(self.kernel, self.measure, self.measure)

    def norm_is_cheap(self) -> bool:
        """False if z costs a pass over all pairs of rows."""
        return not any(isinstance(part, Rows) for part in self.measure.parts())

    def carry(self, points: Array, indices: Array | None) -> tuple[Array, Array | None]:
        """`Measure.carry` for chosen points: the points, and the logs of any factors on their weights."""
        measure, held = self.measure, frozen(self.measure)
        if not isinstance(measure, Empirical) or indices is None:
            return jax.vmap(lambda point: measure.carry(held, point))(points)
        masses = take_rows(measure.masses(), indices)
        return points + tangent_only(take_rows(measure.points, indices)), log_ratio(masses, lax.stop_gradient(masses))

    def project(self, point: Array) -> Array:
        """The nearest place that a search may use. Around bare rows that is anywhere, not only on them."""
        return point if isinstance(self.measure, Rows) else self.measure.project(point)

    def each(self, function: Callable[[Array], Array], points: Array) -> Array:
        """Map a function that projects."""
        has_rows = any(isinstance(part, Rows) for part in self.measure.parts() if part is not self.measure)
        return map_tiles(jax.vmap(function), points, _PROJECTED_AT_ONCE if has_rows else len(points))

    def as_returned(self, point: Array, float32_out: bool) -> Array:
        """Round a point of the support to the caller's precision, towards the inside where it lies on a bound."""
        if not float32_out:
            return point
        rounded = round_to_float32(point)
        inside = self.project(rounded)
        stepped = round_to_float32(rounded + jnp.sign(inside - rounded) * jnp.abs(rounded) * _FLOAT32_STEP)
        return jnp.where(self.project(stepped) == stepped, stepped, rounded)


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class MixtureTarget(Target):
    """A mixture under the default kernel, whose longest scale would draw light points into the gaps between parts."""

    measure: GaussianMixture | Mixture

    def project(self, point: Array) -> Array:
        parts = self.measure.over_components(lambda component: component.moments())
        radii, live = _COMPONENT_RADIUS * jnp.sqrt(parts.spread), self.measure.weights > 0
        nearest = jnp.clip(point[None], parts.mean - radii, parts.mean + radii)
        units = jnp.where(radii.any(0), radii.max(0), 1)
        distances = jnp.where(live, (((nearest - point[None]) / units[None]) ** 2).sum(1), jnp.inf)
        return self.measure.project(nearest[jnp.argmin(distances)])


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class RuleTarget(Target):
    """The rows of a fixed rule, which are all that is known of the support of the measure that they stand for."""

    def project(self, point: Array) -> Array:
        return self.measure.project(point)

    def each(self, function: Callable[[Array], Array], points: Array) -> Array:
        return map_tiles(jax.vmap(function), points, _PROJECTED_AT_ONCE)


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class SteinTarget(Target):
    """Stein observations: a site is a point followed by its score, and the `Stein` kernel's means are all zero."""

    measure: Density | Scored
    sites_are_points = False

    def sites(self, points: Array, indices: Array | None = None) -> Array:
        if isinstance(self.measure, Density):
            return jnp.hstack([points, jax.vmap(self.measure.score)(points)])
        assert indices is not None
        rows = lax.stop_gradient(take_rows(self.measure.points, indices)) + tangent_only(points)
        return jnp.hstack([rows, take_rows(self.measure.scores, indices)]) * self.poison(points, indices)

    def means(self, sites: Array) -> Array:
        return jnp.zeros_like(sites[:, 0])

    def every_row(self) -> tuple[Array, Array]:
        rows = self.measure.points
        sites = self.sites(rows) if isinstance(self.measure, Density) else jnp.hstack([rows, self.measure.scores])
        return sites, self.means(sites)

    def squared_norm(self) -> Array:
        return jnp.zeros(())

    def norm_is_cheap(self) -> bool:
        return True

    def carry(self, points: Array, indices: Array | None) -> tuple[Array, None]:
        # The sites bring in whatever a log_prob closes over.
        parameters = self.sites(points, indices), self.measure
        return tied_to(points, refuse_gradient(parameters, self.measure.no_gradient_message())), None


def target_for(kernel: Kernel, measure: Measure) -> Target:
    """The target of the type that the measure calls for. With scores, the kernel is the base of a Stein kernel."""
    if not measure.has_scores:
        return Target(kernel, measure)
    if kernel.smoothness <= 1:
        raise ValueError(
            f"{type(measure).__name__} needs a differentiable base kernel, and this {type(kernel).__name__} is not. "
            "Use hj.IMQ, hj.RBF or a Matérn kernel with nu above 1."
        )
    return SteinTarget(Stein(kernel), measure)  # type: ignore[arg-type]


def checked_target(kernel: Any, measure: Any) -> Target:
    """`target_for` a user's arguments, with the measure in its simplest form. Raises unless the two go together.

    A kernel of None is the one scaled to the measure.
    """
    if isinstance(kernel, Measure) and isinstance(measure, Kernel | None):
        raise TypeError("The kernel and the measure are swapped: pass the kernel first.")
    if not isinstance(kernel, Kernel | None):
        raise TypeError(
            "The first argument must be a kernel, such as hj.RBF(1.0), or None for one scaled to the measure; not "
            f"{type(kernel)}."
        )
    given = as_measure(measure)
    simplified = given.simplified()
    measure = as_rows(simplified, for_kernels=True)
    if kernel is not None:
        require_valid(kernel)
        kernel.check_dimension(measure.dim)
    if measure is not simplified and isinstance(measure, Rows):
        target: Target = RuleTarget(kernel or default_kernel(measure), measure)
    else:
        target = _default_target(measure) if kernel is None else target_for(kernel, measure)
    return dataclasses.replace(target, names=given.names, error=0.0 if measure is simplified else _error(simplified))


def _default_target(measure: Measure) -> Target:
    # Rows may lie any number of deviations out, and a user's own type does not say how far it reaches.
    has_gaps = measure.has_exact_moments and not any(isinstance(part, Rows) for part in measure.parts())
    kind: Any = MixtureTarget if has_gaps and measure.component_count() else Target
    kind = SteinTarget if measure.has_scores else kind
    return kind(default_kernel(measure), measure)


def _error(measure: Measure) -> float:
    bases = [part.split()[0] for part in measure.parts() if part.split()[1] or not part.has_formulas]
    return _TRAPEZOID_ERROR if all(base.dim == 1 for base in bases) else _SOBOL_ERROR
