"""Kernels that depend on r = |(x − y) / lengthscale| alone."""

import abc
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike

from herdjax.kernels import matern
from herdjax.kernels.base import Formula, Kernel, as_lengthscale
from herdjax.numerics.checks import as_scalar
from herdjax.numerics.gamma import gamma_rule
from herdjax.numerics.pairs import (
    MAX_SQUARED_RADIUS,
    Differences,
    by_subtraction,
    for_columns,
    squared_radius,
    with_fastest_differences,
)
from herdjax.numerics.tiles import floats_per_entry, in_tiles
from herdjax.numerics.transforms import all_in_batch, with_derivatives_of


class Radial(Kernel):
    """variance · profile(r²). A subclass writes `profile`, and gets fast sums over many rows.

    Args:
        lengthscale: One positive number, or one per dimension.
        variance: k(x, x).

    Examples:
        >>> class Cauchy(hj.Radial):
        ...     def profile(self, squared):
        ...         return 1 / (1 + squared)
        >>> print(Cauchy(lengthscale=2.0)(0.0, 2.0))
        0.5
    """

    must_be_positive: ClassVar[tuple[str, ...]] = ("lengthscale", "variance")
    ranks = {"variance": 0}
    lengthscale: Array
    variance: Array

    def __init__(self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        self.lengthscale = as_lengthscale(lengthscale)
        self.variance = as_scalar(variance, "variance")

    @abc.abstractmethod
    def profile(self, squared: Array) -> Array:
        """The correlation at squared distance `squared`, elementwise. It is 1 at zero."""

    @property
    def supports_float32(self) -> bool:
        """Whether `profile` is smooth at zero and accurate in float32, so that float32 rows may be summed in it."""
        return False

    def profile_derivatives(self, squared: Array) -> tuple[Array, Array, Array]:
        """The profile with its first and second derivatives, from which a Stein kernel is made."""
        ones = jnp.ones_like(squared)
        (value, slope), (_, curvature) = jax.jvp(lambda s: jax.jvp(self.profile, (s,), (ones,)), (squared,), (ones,))
        return value, slope, curvature

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.variance * self.profile((((x - y) / self.lengthscale) ** 2).sum())

    def squared_distances(self, xs: Array, ys: Array, differences: Differences = by_subtraction) -> Array:
        squared = differences(xs, ys, xs, ys, self.lengthscale**-2)
        if differences is by_subtraction or self.smoothness > 1:
            return squared
        # A kink at zero would turn the product's rounding error into its square root.
        spread = jnp.minimum(squared_radius(ys, self.lengthscale), MAX_SQUARED_RADIUS)
        return jnp.where(squared > 8 * jnp.finfo(squared.dtype).eps * spread, squared, 0)

    def _values(self, xs: Array, ys: Array, differences: Differences) -> Array:
        return self.variance * self.profile(self.squared_distances(xs, ys, differences))

    @in_tiles
    def pairwise(self, xs: Array, ys: Array) -> Array:
        return self._values(xs, ys, by_subtraction)

    def pair_floats(self, dim: int) -> float:
        return 2 + floats_per_entry(self.profile, (1,))  # the distances keep nothing per coordinate

    def column(self, x: Array, ys: Array) -> Array:
        return self._values(x[None], ys, for_columns(ys, self.lengthscale))[0]

    def diagonal(self, xs: Array) -> Array:
        return jnp.broadcast_to(self.variance, xs.shape[:1])

    def by_fastest_formula(self, compute: Callable[[Formula], Any], xs: Array, ys: Array) -> Any:
        def by_route(differences: Differences) -> Any:
            return compute(lambda kernel, xs, ys: kernel._values(xs, ys, differences))

        return with_fastest_differences(by_route, xs, ys, self.lengthscale)

    def fuses_sums(self, dim: int) -> bool:
        return True


class RBF(Radial):
    """variance · exp(−r²/2): the kernel for smooth functions.

    Args:
        lengthscale: One positive number, or one per dimension.
        variance: k(x, x).

    Examples:
        >>> print(f"{hj.RBF(2.0)(0.0, 2.0):.3f}")
        0.607
    """

    supports_float32 = True

    def __init__(self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        super().__init__(lengthscale, variance)

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-0.5 * squared)

    def factor(self, start: int, stop: int) -> "RBF":
        lengthscale = self.lengthscale[start:stop] if self.lengthscale.ndim else self.lengthscale
        return RBF(lengthscale, self.variance if start == 0 else 1.0)


class Matern(Radial):
    """variance · 2¹⁻ᵛ zᵛ Kᵥ(z) / Γ(ν), with z = √(2ν) r: the kernel for rougher functions.

    Args:
        nu: The smoothness, which cannot be traced. Any ν > 0 works, but one that is not a half-integer is a sum of
            about a hundred RBFs, and that much slower.
        lengthscale: One positive number, or one per dimension.
        variance: k(x, x).

    Examples:
        >>> print(f"{hj.Matern(0.5)(0.0, 1.0):.3f}")  # exp(−r)
        0.368
    """

    nu: float = eqx.field(static=True)

    def __init__(self, nu: float, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        super().__init__(lengthscale, variance)
        self.nu = as_smoothness(nu)

    def profile(self, squared: Array) -> Array:
        return matern.correlation(self.nu, 2 * self.nu * squared)

    @property
    def smoothness(self) -> float:
        return self.nu

    @property
    def supports_float32(self) -> bool:
        # A kink at zero would turn the rounding of a squared distance into its square root.
        return self.nu > 1 and matern.has_closed_form(self.nu)

    def scale_mixture(self) -> tuple[Array, Array]:
        nodes, weights = gamma_rule(self.nu)
        return jnp.sqrt(nodes), self.variance * weights


def as_smoothness(nu: Any) -> float:
    if not isinstance(nu, numbers.Real):
        raise TypeError(f"nu selects a formula, so it must be a plain number and cannot be traced; not {nu!r}.")
    if not 0 < float(nu) < float("inf"):
        raise ValueError(f"nu must be positive and finite, not {nu}. The limit of large nu is hj.RBF.")
    return float(nu)


class RationalQuadratic(Radial):
    """variance · (1 + r²/2α)^−α: a mixture of RBFs of many lengthscales.

    Args:
        alpha: A positive number. The larger it is, the nearer the kernel is to one RBF.
        lengthscale: One positive number, or one per dimension.
        variance: k(x, x).

    Examples:
        >>> print(f"{hj.RationalQuadratic(1.0)(0.0, 2.0):.3f}")
        0.333
    """

    supports_float32 = True
    must_be_positive = ("alpha", "lengthscale", "variance")
    alpha: Array

    def __init__(self, alpha: ArrayLike, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        super().__init__(lengthscale, variance)
        self.alpha = as_scalar(alpha, "alpha")

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(squared * (0.5 / self.alpha)))

    def scale_mixture(self) -> tuple[Array, Array]:
        nodes, weights = gamma_rule(self.alpha)
        return nodes**-0.5, self.variance * weights


class IMQ(Radial):
    """variance · (1 + r²)^−exponent: the inverse multiquadric, and the usual base of a Stein kernel.

    Args:
        lengthscale: One positive number, or one per dimension.
        variance: k(x, x).
        exponent: A positive number.

    Examples:
        >>> print(f"{hj.IMQ()(0.0, 1.0):.3f}")
        0.707

    References:
        Gorham and Mackey, "Measuring sample quality with kernels" (2017).
    """

    supports_float32 = True
    must_be_positive = ("exponent", "lengthscale", "variance")
    exponent: Array

    def __init__(self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, exponent: ArrayLike = 0.5) -> None:
        super().__init__(lengthscale, variance)
        self.exponent = as_scalar(exponent, "exponent")

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-self.exponent * jnp.log(1 + squared))

    def profile_derivatives(self, squared: Array) -> tuple[Array, Array, Array]:
        # For the usual exponent a square root is three times faster than the general power.
        usual = all_in_batch(self.exponent == 0.5)
        value = lax.cond(
            usual,
            lambda s: 1 / jnp.sqrt(1 + s),
            lambda s: lax.stop_gradient(self).profile(s),
            lax.stop_gradient(squared),
        )
        value, inverse = with_derivatives_of(value, self.profile(squared)), 1 / (1 + squared)
        slope = -self.exponent * inverse * value
        return value, slope, -(self.exponent + 1) * inverse * slope

    def scale_mixture(self) -> tuple[Array, Array]:
        nodes, weights = gamma_rule(self.exponent)
        return (2 * self.exponent * nodes) ** -0.5, self.variance * weights
