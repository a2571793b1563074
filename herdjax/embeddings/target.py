"""A kernel and a measure taken together: all that quadrature and selection need to know of either."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from herdjax.embeddings.dispatch import expect, means
from herdjax.embeddings.stein import Stein
from herdjax.kernels import Kernel
from herdjax.measures import Density, Measure, Rows, Scored
from herdjax.numerics.checks import require_valid
from herdjax.numerics.float64 import round_to_float32
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.tiles import map_tiles, weighted_self_sums
from herdjax.numerics.transforms import tangent_only


def is_stein(measure: Measure) -> bool:
    return isinstance(measure, Scored | Density)


def same_rows(points: Any, rows: Any, rounded: Callable[[Any], Any]) -> Any:
    """Whether they are equal, once either has been `rounded` to float32 or neither."""
    return ((points == rows) | (points == rounded(rows)) | (rounded(points) == rows)).all()


def check_problem(kernel: Any, measure: Any) -> Measure:
    """Raise unless the two go together. Returns the measure in its simplest form."""
    if isinstance(kernel, Measure) and isinstance(measure, Kernel):
        raise TypeError("The kernel and the measure are swapped: pass the kernel first.")
    if not isinstance(kernel, Kernel):
        raise TypeError(f"The first argument must be a kernel, such as hj.RBF(1.0), not {type(kernel)}.")
    if not isinstance(measure, Measure):
        raise TypeError(
            f"The second argument must be a measure, such as hj.Gaussian(0.0, 1.0), not {type(measure)}. "
            "Wrap an array of draws as hj.Empirical(draws)."
        )
    require_valid(kernel)
    require_valid(measure)
    kernel.check_dimension(measure.dim)
    if is_stein(measure) and kernel.smoothness <= 1:
        raise ValueError(
            f"{type(measure).__name__} needs a differentiable base kernel, and this {type(kernel).__name__} is not. "
            "Use hj.IMQ, hj.RBF or a Matérn kernel with nu above 1."
        )
    return measure.simplified()


class Target:
    """Lives inside compiled code. Its kernel acts on *sites*: points, followed by their scores if it is a Stein one."""

    def __init__(self, kernel: Kernel, measure: Measure) -> None:
        self.measure = measure
        self.kernel = Stein(kernel) if is_stein(measure) else kernel

    def sites(self, points: Array, indices: Array | None = None) -> Array:
        """Sites for points, which are the measure's rows `indices` if it is `Scored`."""
        if isinstance(self.measure, Scored):
            assert indices is not None
            rows = lax.stop_gradient(take_rows(self.measure.points, indices)) + tangent_only(points)
            return jnp.hstack([rows, take_rows(self.measure.scores, indices)]) * self.poison(points, indices)
        if isinstance(self.measure, Density):
            return jnp.hstack([points, jax.vmap(self.measure.score)(points)])
        return points

    def poison(self, points: Array, indices: Array) -> Array:
        """1 if the points are these rows of the measure, or else NaN. A traced rule may have come from other rows."""
        assert isinstance(self.measure, Rows)
        return jnp.where(same_rows(points, take_rows(self.measure.points, indices), round_to_float32), 1, jnp.nan)

    def points(self, sites: Array) -> Array:
        return sites[..., : self.measure.dim]

    def means(self, sites: Array) -> Array:
        """μ(x) = E k(x, Y)."""
        return jnp.zeros_like(sites[:, 0]) if is_stein(self.measure) else means(self.kernel, self.measure, sites)

    def every_row(self) -> tuple[Array, Array]:
        """Sites and kernel means for all the measure's rows."""
        measure = self.measure
        assert isinstance(measure, Rows)
        if not is_stein(measure):
            return measure.points, weighted_self_sums(self.kernel, measure.points, measure.masses())
        sites = (
            jnp.hstack([measure.points, measure.scores]) if isinstance(measure, Scored) else self.sites(measure.points)
        )
        return sites, self.means(sites)

    def squared_norm(self) -> Array:
        """z = E k(Y, Y′)."""
        return jnp.zeros(()) if is_stein(self.measure) else expect(self.kernel, self.measure, self.measure)

    def norm_is_cheap(self) -> bool:
        """False if z costs a pass over all pairs of rows."""
        return is_stein(self.measure) or not any(isinstance(part, Rows) for part in self.measure.parts())

    def project(self, point: Array) -> Array:
        """The nearest place that a search may use. Around bare rows that is anywhere, not only on them."""
        return point if isinstance(self.measure, Rows) else self.measure.project(point)

    def each(self, function: Callable[[Array], Array], points: Array) -> Array:
        """Map a function that projects. Projecting on to rows takes a distance to each, so few points go at once."""
        has_rows = any(isinstance(part, Rows) for part in self.measure.parts() if part is not self.measure)
        return map_tiles(jax.vmap(function), points, 8 if has_rows else len(points))

    def as_returned(self, point: Array, float32_out: bool) -> Array:
        """Round a point of the support to the caller's precision, towards the inside where it lies on a bound."""
        if not float32_out:
            return point
        rounded = round_to_float32(point)
        inside = self.project(rounded)
        stepped = round_to_float32(rounded + jnp.sign(inside - rounded) * jnp.abs(rounded) * (0.6 * 2.0**-23))
        return jnp.where(self.project(stepped) == stepped, stepped, rounded)
