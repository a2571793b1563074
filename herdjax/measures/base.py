"""What every measure is, and the point mass."""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from herdjax.numerics.checks import Checked, Key, as_count, as_floats, as_key, require_valid, typed_key
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.memory import draw_floats, require_memory, tile_floats
from herdjax.numerics.tiles import map_tiles
from herdjax.numerics.transforms import refuse_gradient, tied_to

OPEN_CUBE = 1e-16, 1 - 2e-16  # the ends of a uniform draw whose normal score is still finite


class Measure(Checked):
    """A probability measure on ℝᵈ. Subclass it, write `dim` and `from_uniform`, and register its embeddings.

    Except for `sample`, the methods run inside compiled code, on float64 arrays and on one point at a time.
    """

    has_scores: ClassVar[bool] = False  # whether it is known only by ∇log p, and so observed through a Stein kernel
    rows_only: ClassVar[bool] = False  # whether nothing is known of it away from its rows

    @property
    @abc.abstractmethod
    def dim(self) -> int: ...

    @abc.abstractmethod
    def from_uniform(self, u: Float[Array, " d"]) -> Float[Array, " d"]:
        """Turn a uniform draw from the open unit cube into a draw from the measure."""

    def sample(self, n: int, key: Key = None) -> Float[Array, "n d"]:
        """n independent draws."""
        require_valid(self)
        n = as_count(n)
        require_memory(draw_floats(n, self.dim), f"Drawing {n} points", "Draw them in batches")
        return _sample(self, as_key(key), n)

    def draw(self, key: Array, n: int) -> Float[Array, "n d"]:
        u = jax.random.uniform(typed_key(key), (n, self.dim), minval=OPEN_CUBE[0])
        size = tile_floats() // (8 * (self.dim**2 + sum(part.component_count() for part in self.parts())))
        # Always two tiles or more: without a loop round it, XLA would compile the transform into each of its users.
        return map_tiles(jax.vmap(self.from_uniform), u, max(1, min((n + 1) // 2, size)))

    def project(self, x: Array) -> Array:
        """The nearest point of the support."""
        return x

    def log_density(self, x: Array) -> Array:
        """Used only to share a point among a mixture's components, for `carry`."""
        raise NotImplementedError

    def carry(self, anchor: Any, x: Array) -> tuple[Array, Array]:
        """How a point that stood for `anchor` stands for this measure, which has the same values but is traced.

        Returns the point, moved with the location and scale, and the log of the factor on its weight. These equal
        `x` and zero: only their derivatives matter.
        """
        return tied_to(x, refuse_gradient(self, self.no_gradient_message())), jnp.zeros(())

    def no_gradient_message(self) -> str:
        return (
            f"Points chosen for this {type(self).__name__} cannot follow its parameters, so the gradient would be "
            "wrong. Choose the points with jax.lax.stop_gradient on them, then differentiate hj.bq on them."
        )

    def cuts(self) -> set[int]:
        """Each i such that the first i coordinates are independent of the rest."""
        return set()

    def marginal(self, start: int, stop: int) -> "Measure":
        """The measure of the coordinates between two cuts."""
        return self

    def component_count(self) -> int:
        """How many components it mixes, not counting those of its parts."""
        return 0

    def parts(self) -> Iterator["Measure"]:
        """The measure, and all that it is built from."""
        yield self

    def simplified(self) -> "Measure":
        """The same measure, with concrete diagonal covariance matrices as variances. Runs outside compiled code."""
        return self


@in_float64
def _sample(measure: Measure, key: Array, n: int) -> Array:
    return measure.draw(key, n)


class Dirac(Measure):
    """All the mass at `point`. This is how a point reaches an embedding."""

    point: Array  # (d,); inside the dispatch also (n, d), for n separate point masses

    def __init__(self, point: ArrayLike) -> None:
        place = as_floats(point, "point")
        self.point = place if place.ndim else place[None]

    @property
    def dim(self) -> int:
        return self.point.shape[-1]

    def from_uniform(self, u: Array) -> Array:
        return self.point

    def project(self, x: Array) -> Array:
        return self.point

    def cuts(self) -> set[int]:
        return set(range(1, self.dim))

    def marginal(self, start: int, stop: int) -> "Dirac":
        return Dirac(self.point[..., start:stop])

    def simplified(self) -> "Dirac":
        if self.point.ndim > 1:
            raise ValueError(f"A Dirac is one point, not an array of shape {self.point.shape}. Use hj.Empirical.")
        return self


def normalised(weights: Array) -> Array:
    return weights / weights.sum()


def log_ratio(weights: Array, anchor: Array) -> Array:
    """log(weights / anchor) where the two are equal: zero, with its derivative, also where the weight is zero."""
    return jnp.log1p((weights - anchor) / jnp.where(anchor > 0, anchor, 1))
