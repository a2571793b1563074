"""What every measure is, how users' distributions become one, and the point mass."""

import abc
import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float
from scipy import special

from herdjax.measures.charts import Constant, Identity, Part, in_turn
from herdjax.numerics.checks import (
    Checked,
    Key,
    as_count,
    as_floats,
    as_key,
    broadcast,
    is_traced,
    require_valid,
    typed_key,
)
from herdjax.numerics.float64 import in_float64, on_host_unless_traced, returns_float32
from herdjax.numerics.memory import draw_floats, require_memory, tile_floats
from herdjax.numerics.moments import Moments, Sample, pooled
from herdjax.numerics.noise import random_noise, to_unit
from herdjax.numerics.sampling import normal_net
from herdjax.numerics.tiles import map_tiles
from herdjax.numerics.transforms import frozen, refuse_gradient, tied_to
from herdjax.numerics.unstable import eager_float64
from herdjax.tables.points import Input

Map = Callable[[Array], Array]  # a JAX function of one point
Save = Callable[[Any], Any]  # from an array, a measure or a tuple of measures to JSON
Reader = Callable[[Any, str], "Measure | None"]

RULE_SIZE = 2**13  # points: all their pairs take a fraction of a second
FINE_RULE_SIZE = 2**16  # for where only single points are summed over
FINE_RULE_ERROR = FINE_RULE_SIZE**-0.5  # in standard deviations of f: in many dimensions it is that of random draws
_DEVIATES = np.linspace(-5.5, 5.5, 1024)  # of the rule in one dimension; beyond them lies 4e-8 of the mass
OPEN_CUBE = 1e-16, 1 - 2e-16  # the ends of a uniform draw whose normal deviate is still finite
# Of two weights or densities. A derivative that divides by one beyond this would overflow float32.
LARGEST_LOG_RATIO = 60.0
_FLOAT32_STEP = 2.0**-24  # the gap below 1


class Draws(NamedTuple):
    """Points, and a factor on the weight of each.

    The factors are all 1. Their derivatives are those of the log probability of any discrete choice that led to the
    point, so the mean of factor · f(point) has an unbiased derivative of every order.
    """

    points: Any
    factors: Any


class Measure(Checked):
    """A probability measure on ℝᵈ. A subclass needs `dim` and `from_uniform`; the rest make it more exact.

    Measures are pytrees. The methods that take one point run inside compiled code, on float64 arrays.

    Examples:
        >>> class Triangle(hj.Measure):  # the density 2x on [0, 1]
        ...     dim = 1
        ...     def from_uniform(self, u):
        ...         return jnp.sqrt(u)
        >>> print(f"{Triangle().sample(10_000, key=0).mean():.1f}")
        0.7
    """

    has_formulas: ClassVar[bool] = False  # whether kernels can use it as it is; registering an embedding sets this
    has_exact_moments: ClassVar[bool] = False
    has_scores: ClassVar[bool] = False  # whether it is known only by ∇log p, and so observed through a Stein kernel
    rows_only: ClassVar[bool] = False  # whether nothing is known of it away from its rows

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An older pickle lacks the fields added since, and would have another tree structure without them.
        fields = dataclasses.fields(self)
        vars(self).update(
            {each.name: each.default for each in fields if each.default is not dataclasses.MISSING} | state
        )

    @property
    @abc.abstractmethod
    def dim(self) -> int: ...

    @abc.abstractmethod
    def from_uniform(self, u: Float[Array, " d"]) -> Float[Array, " d"]:
        """Turn a uniform draw from the open unit cube into a draw from the measure."""

    def sample(self, n: int, key: Key = None) -> Float[Array, "n d"]:
        """Independent draws. A `Scored` or `Density` draws from its rows.

        Args:
            n: How many.
            key: A JAX key or an integer. Without one, every call gives the same draws.

        Returns:
            An array of shape (n, d).
        """
        require_valid(self)
        n = as_count(n)
        require_memory(draw_floats(n, self.dim), f"Drawing {n} points", "Draw them in batches")
        if not any(part.is_foreign for part in self.parts()):
            return _sample(self, as_key(key), n)
        simple = self.simplified()
        return simple.from_noise(on_host_unless_traced(random_noise, as_key(key), (n, simple.noise_dim))).points

    @property
    def noise_dim(self) -> int:
        """How many uniform numbers `from_noise` takes for a draw."""
        return self.dim

    def from_noise(self, noise: Any) -> Draws:
        """An exact draw for each row of noise. It runs outside compiled code, on a `simplified` measure."""
        # Of another measure's `from_uniform` it is not known whether it jumps as a parameter moves.
        measure = self if self.is_affine else refuse_gradient(self, self.no_gradient_message())
        return Draws(on_host_unless_traced(_from_noise, measure, noise, returns_float32()), np.ones(len(noise)))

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

    def exact_log_density(self, x: Array) -> Array:
        """The same, but −inf outside the support, where `log_density` may have a faint tail."""
        return self.log_density(x)

    def has_density(self) -> bool:
        """Whether `exact_log_density` is that of a distribution that fills its dimensions."""
        return False

    def is_separable(self) -> bool:
        """Whether it is a sum of products of one-dimensional measures that a product Matérn kernel has formulas for."""
        return False

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        """In NumPy or JAX, with the whole covariance matrix if `full`. With scores, those of the rows."""
        return pooled(*self.rule(FINE_RULE_SIZE if xp is np else RULE_SIZE), full=full, xp=xp)

    def support(self) -> Sample | None:
        """Its distinct points, in NumPy, if it has only so many."""
        return None

    def rule(self, size: int = RULE_SIZE) -> Sample:
        """Fixed points and masses that stand in for it wherever there is no formula."""
        normals, masses = normal_rule(self.dim, size)
        return Sample(*on_host_unless_traced(_at_uniform, self, special.ndtr(normals), masses))

    def at_uniform(self, u: Array, masses: Array) -> tuple[Array, Array]:
        """A rule on the unit cube as one for this measure.

        A draw may jump with the parameters, as between a mixture's components, so the derivatives come from `carry`.
        """
        held = frozen(self)
        points, log_factors = jax.vmap(lambda each: self.carry(held, held.from_uniform(each)))(u)
        return points, normalised(masses * jnp.exp(log_factors))

    def affine_map(self) -> tuple[Array, Array, Array | None]:
        """The shift, scale and root that make it from standard coordinates, if it `is_affine`. None is the identity."""
        raise NotImplementedError

    @property
    def is_affine(self) -> bool:
        """Whether it is an affine image of independent normal and uniform coordinates."""
        return False

    def normal_columns(self) -> np.ndarray:
        """Which of `from_uniform`'s coordinates are better thought of as normal than as an interval."""
        return np.full(self.dim, True)

    def split(self) -> tuple["Measure", Map | None]:
        """A measure that holds no user's function, and the map, if any, that takes it to this one."""
        return self, None

    @property
    def is_foreign(self) -> bool:
        """Whether compiled code cannot take it as it is: a list or dict, another library's, or a user's function."""
        return False

    def charts(self) -> list[Part]:
        """Its independent groups of columns, each with its map to standard coordinates. Needs x64 on."""
        return [Part(np.arange(self.dim), Identity(on_host(self.simplified())))]

    @property
    def inputs(self) -> tuple[Input, ...]:
        """The numbers and arrays that a point is made of, for a function that takes a dict."""
        return (Input((), (self.dim,)),)

    @property
    def names(self) -> tuple[Input, ...]:
        """The same, if they have names."""
        return inputs if (inputs := self.inputs)[0].path else ()

    def as_argument(self, x: Array) -> Any:
        """A point as a JAX function takes it: a dict if there are names, and otherwise a vector or array."""
        return Input.nested(self.names, x, Input.traced) if self.names else x.reshape(self.inputs[0].shape or -1)

    def description(self, save: Save) -> Any:
        """JSON from which `rebuild_measure` makes it again, or None."""
        fields = {field.name: save(getattr(self, field.name)) for field in dataclasses.fields(self) if field.repr}
        return {"herdjax": type(self).__name__, "fields": fields}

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


@in_float64
def _from_noise(measure: Measure, noise: Array, float32_out: bool) -> Array:
    # A uniform point that rounded to 1 would make the user's quantile function infinite.
    u = jnp.minimum(to_unit(noise), 1 - _FLOAT32_STEP * float32_out * ~measure.normal_columns()[None])
    return jax.vmap(measure.from_uniform)(u)


_at_uniform = in_float64(Measure.at_uniform)
_readers: list[Reader] = []


def reads(reader: Reader) -> Reader:
    """Decorate `reader(given, name)`, which returns a measure for the kinds of object that it knows, or None."""
    _readers.append(reader)
    return reader


def as_measure(given: Any, name: str = "measure") -> Measure:
    """Whatever a user may give as a measure, checked. Every public call does this once."""
    if isinstance(given, Measure):
        require_valid(given)
        return given
    if is_number(given) and name == "measure":
        raise TypeError(f"measure must be one or more distributions, not {given!r}. Check the order of the arguments.")
    for reader in _readers:
        if (measure := reader(given, name)) is not None:
            return measure
    raise TypeError(
        f"{name} must be a measure, such as hj.Gaussian(0.0, 1.0), a SciPy, NumPyro or distrax distribution, or a list "
        f"or dict of those and of numbers; not {type(given)}. Wrap draws as hj.Empirical(draws), and a fixed vector as "
        "hj.Dirac(vector)."
    )


def normal_rule(dim: int, size: int) -> Sample:
    """The trapezoid rule in one dimension, which is exact to rounding for smooth functions. Otherwise Sobol' points."""
    if dim == 1:
        return Sample(_DEVIATES[:, None], special.softmax(-(_DEVIATES**2) / 2))
    return Sample(normal_net(size, dim, 0), np.full(size, 1 / size))


def mapped(measure: Measure, function: Map, rows: Any) -> Any:
    """A measure's function at each row: in the caller's precision if anything is traced, or else in NumPy float64."""
    if is_traced((measure, rows)):
        return jax.vmap(function)(jnp.asarray(rows))
    with eager_float64():
        return np.array(jax.vmap(function)(jnp.asarray(rows, float)))


def on_host(measure: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, float) if eqx.is_inexact_array(x) else x, measure)


class Dirac(Measure):
    """All the mass at one point. This is also how a point reaches an embedding.

    Args:
        point: A number or a vector.

    Examples:
        >>> print(hj.Dirac([1.0, 2.0]).sample(2))
        [[1. 2.]
         [1. 2.]]
    """

    has_formulas = has_exact_moments = True
    point: Array  # (d,); inside the dispatch also (n, d), for n separate point masses

    def __init__(self, point: ArrayLike) -> None:
        place = as_floats(point, "point")
        self.point = place if place.ndim else place[None]

    @property
    def dim(self) -> int:
        return self.point.shape[-1]

    def from_uniform(self, u: Array) -> Array:
        return self.point

    @property
    def noise_dim(self) -> int:
        return 0

    def from_noise(self, noise: Any) -> Draws:
        return Draws(broadcast(self.point, (len(noise), self.dim)), np.ones(len(noise)))

    def project(self, x: Array) -> Array:
        return self.point

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        return pooled(self.point[None], None, full=full, xp=xp)

    def support(self) -> Sample:
        return Sample(np.asarray(self.point)[None], np.ones(1))

    def affine_map(self) -> tuple[Array, Array, None]:
        return self.point, jnp.zeros_like(self.point), None

    @property
    def is_affine(self) -> bool:
        return True

    def charts(self) -> list[Part]:
        return in_turn(list(map(Constant, np.asarray(self.simplified().point, float))))

    def cuts(self) -> set[int]:
        return set(range(1, self.dim))

    def marginal(self, start: int, stop: int) -> "Dirac":
        return Dirac(self.point[..., start:stop])

    def simplified(self) -> "Dirac":
        if self.point.ndim > 1:
            raise ValueError(f"A Dirac is one point, not an array of shape {self.point.shape}. Use hj.Empirical.")
        return self


class Number(Dirac):
    """An input that is held fixed, and that a function gets in the type that it was given."""

    kind: type = eqx.field(static=True, default=float)

    def __init__(self, value: Any, name: str) -> None:
        if not is_traced(value):
            value = np.asarray(value).item()
            if not (np.isfinite(float(value)) and float(value) == value):
                raise ValueError(f"{name} is a constant, so it must be finite and fit in a float, not {value}.")
        self.point, self.kind = as_floats(value, name)[None], type(value) if isinstance(value, int) else float

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (Input((), (), self.kind),)

    def simplified(self) -> Dirac:
        return Dirac(self.point)

    def description(self, save: Save) -> Any:
        return {"constant": self.kind(self.point[0])}


@reads
def _from_number(given: Any, name: str) -> Measure | None:
    return Number(given, name) if is_number(given) else None


def is_number(given: Any) -> bool:
    is_scalar = isinstance(given, np.ndarray | np.generic | Array) and not given.ndim and given.dtype.kind in "biuf"
    return isinstance(given, numbers.Real) or is_scalar


def normalised(weights: Any) -> Any:
    return weights / weights.sum()


def log_ratio(weights: Array, anchor: Array) -> Array:
    """log(weights / anchor) where the two are equal: zero, with a derivative that is finite however light they are."""
    return jnp.log1p((weights - anchor) / jnp.where(anchor > np.exp(-LARGEST_LOG_RATIO), anchor, 1))
