"""What every kernel is, and sums and multiples of kernels."""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from herdjax.numerics.checks import Checked, Fault, as_floats, as_points, as_scalar, require_finite, require_valid
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.memory import gram_floats, require_memory
from herdjax.numerics.tiles import floats_per_entry, in_tiles
from herdjax.tables.labels import aligned_axes

_PROBE = 64  # points on a side: enough that the work on each point alone hardly counts

Formula = Callable[[Any, Array, Array], Array]  # the matrix of a kernel's values, from the kernel and two sets of rows


class Kernel(Checked):
    """A positive semidefinite function of two points. Subclass it and write `evaluate`; the rest has defaults.

    Kernels are pytrees, whose fields are declared as in Equinox. `k1 + k2` and `2.0 * k` are kernels too.

    Examples:
        >>> class Linear(hj.Kernel):
        ...     offset: float
        ...     def evaluate(self, x, y):
        ...         return self.offset + x @ y
        >>> print((Linear(1.0) + 2.0 * hj.RBF())([3.0], [3.0]))
        12.0
    """

    __array_priority__ = 1000  # so that `array * kernel` reaches __rmul__
    __array_ufunc__ = None
    must_be_positive: ClassVar[tuple[str, ...]] = ()  # names of fields

    @abc.abstractmethod
    def evaluate(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        """k(x, y), on float64 vectors."""

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Array:
        """k(x, y) on two points."""
        first, second = as_floats(x, "x"), as_floats(y, "y")
        if first.ndim > 1 or second.ndim > 1:
            raise ValueError("A kernel is called on two single points. For arrays of points, use kernel.gram(X, Y).")
        return self.gram(first.reshape(1, -1), second.reshape(1, -1))[0, 0]

    def gram(self, xs: ArrayLike, ys: ArrayLike | None = None) -> Float[Array, "n m"]:
        """The matrix of the kernel's values.

        Args:
            xs: n points, of shape (n, d), or (n,) in one dimension.
            ys: m points. By default they are `xs`.

        Returns:
            k(xsᵢ, ysⱼ), of shape (n, m).
        """
        first = as_points(xs)
        second = first if ys is None else as_points(aligned_axes(ys, xs, "ys", "xs", rows=False))
        if first.shape[1] != second.shape[1]:
            raise ValueError(f"The points have different dimensions: {first.shape[1]} and {second.shape[1]}.")
        require_valid(self)
        self.check_dimension(first.shape[1])
        require_finite(first, "points")
        require_finite(second, "points")
        require_memory(
            gram_floats(len(first), len(second)), "This Gram matrix", "Sum over it with hj.kernel_mean or hj.mmd"
        )
        return _gram(self, first, second)

    def __add__(self, other: "Kernel") -> "Sum":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, factor: ArrayLike) -> "Scaled":
        if isinstance(factor, Kernel):
            raise TypeError("Kernels can be added, and multiplied by a number, but not by each other.")
        return Scaled(factor, self)

    __rmul__ = __mul__

    def faults(self) -> Iterator[Fault]:
        return ((getattr(self, name) <= 0, f"{name} must be positive") for name in self.must_be_positive)

    def check_dimension(self, dim: int) -> None:
        """Raise if the kernel cannot take points of this dimension."""
        shape = jnp.shape(getattr(self, "lengthscale", 1.0))
        if shape not in ((), (dim,)):
            raise ValueError(
                f"{type(self).__name__} has lengthscales of shape {shape} but the points have dimension {dim}: "
                "give one lengthscale, or one per dimension."
            )

    @in_tiles
    def pairwise(self, xs: Float[Array, "n d"], ys: Float[Array, "m d"]) -> Float[Array, "n m"]:
        """`gram` for use inside compiled code."""
        return jax.vmap(lambda x: jax.vmap(lambda y: self.evaluate(x, y))(ys))(xs)

    def pair_floats(self, dim: int) -> float:
        """How many numbers one value and its gradient may take to compute. It sets the size of a tile."""
        return floats_per_entry(self.pairwise, (_PROBE, dim), (_PROBE, dim))

    def column(self, x: Array, ys: Array) -> Array:
        """k(x, ysⱼ), for a loop that tries many x against the same ys. It may trade the last digits for speed."""
        return self.pairwise(x[None], ys)[0]

    def diagonal(self, xs: Float[Array, "n d"]) -> Float[Array, " n"]:
        return jax.vmap(lambda x: self.evaluate(x, x))(xs)

    def by_fastest_formula(self, compute: Callable[[Formula], Any], xs: Array, ys: Array) -> Any:
        """`compute(formula)`, for the fastest formula for `pairwise` that is accurate on these rows."""
        return compute(lambda kernel, xs, ys: kernel.pairwise(xs, ys))

    def by_terms(self, apply: Callable[["Kernel"], Any]) -> Any:
        """`apply(self)`, for an `apply` that is linear in the kernel. A sum goes term by term."""
        return apply(self)

    def reduce_tile(self, xs: Array, ys: Array, reduce: Callable[[Array], Any]) -> Any:
        """`reduce(pairwise(xs, ys))` for a linear `reduce`, by whatever route is fastest."""
        return self.by_fastest_formula(lambda formula: reduce(formula(self, xs, ys)), xs, ys)

    def row_sums(self, xs: Array, ys: Array, weights: Array) -> Array:
        """Σⱼ weightsⱼ k(xsᵢ, ysⱼ), for one tile."""
        if self.fuses_sums(xs.shape[1]):
            return self.reduce_tile(xs, ys, lambda values: (values * weights.astype(values.dtype)[None]).sum(1))
        return self.reduce_tile(xs, ys, lambda values: jnp.matmul(values, weights, precision="highest"))

    def fuses_sums(self, dim: int) -> bool:
        """Whether the formula is short enough for XLA to run it and a sum in one pass. If not, a product is faster."""
        return dim <= 3

    def reach(self) -> Array:
        """The distance over which the kernel changes, as a scalar or per dimension; infinite if it has none."""
        return jnp.asarray(getattr(self, "lengthscale", jnp.inf))

    @property
    def smoothness(self) -> float:
        """Matérn's ν, or its equivalent: above 1, the kernel has a mixed derivative at x = y."""
        return math.inf

    def factor(self, start: int, stop: int) -> "Kernel | None":
        """The factor on these coordinates, if the kernel is a product over coordinates. The first has the variance."""
        return None

    def scale_mixture(self) -> tuple[Array, Array] | None:
        """Lengthscale multipliers and variances of RBFs that sum to this kernel, if there are such."""
        return None


@in_float64
def _gram(kernel: Kernel, xs: Array, ys: Array) -> Array:
    return kernel.pairwise(xs, ys)


def as_lengthscale(value: ArrayLike) -> Any:
    lengthscale = as_floats(value, "lengthscale")
    if lengthscale.ndim > 1 or lengthscale.size == 0:
        raise ValueError(f"lengthscale must be a scalar or one value per dimension, not of shape {lengthscale.shape}.")
    return lengthscale


class Combination(Kernel):
    """Σ cᵢ kᵢ."""

    @abc.abstractmethod
    def terms(self) -> list[tuple[Any, Kernel]]:
        """Each coefficient with its kernel."""

    def combine(self, apply: Callable[[Kernel], Any]) -> Any:
        """`apply(self)`, for an `apply` that is linear in the kernel."""
        coefficients, kernels = zip(*self.terms(), strict=True)
        results = [apply(kernel) for kernel in kernels]
        return jax.tree.map(lambda *parts: sum(c * part for c, part in zip(coefficients, parts, strict=True)), *results)

    def by_terms(self, apply: Callable[[Kernel], Any]) -> Any:
        return self.combine(lambda kernel: kernel.by_terms(apply))

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.combine(lambda kernel: kernel.evaluate(x, y))

    @in_tiles
    def pairwise(self, xs: Array, ys: Array) -> Array:
        return self.combine(lambda kernel: kernel.pairwise(xs, ys))

    def pair_floats(self, dim: int) -> float:
        return sum(kernel.pair_floats(dim) for _, kernel in self.terms())

    def diagonal(self, xs: Array) -> Array:
        return self.combine(lambda kernel: kernel.diagonal(xs))

    def reduce_tile(self, xs: Array, ys: Array, reduce: Callable[[Array], Any]) -> Any:
        return self.combine(lambda kernel: kernel.reduce_tile(xs, ys, reduce))

    def row_sums(self, xs: Array, ys: Array, weights: Array) -> Array:
        return self.combine(lambda kernel: kernel.row_sums(xs, ys, weights))

    def check_dimension(self, dim: int) -> None:
        for _, kernel in self.terms():
            kernel.check_dimension(dim)

    def reach(self) -> Array:
        return jnp.stack(jnp.broadcast_arrays(*(kernel.reach() for _, kernel in self.terms()))).min(0)

    @property
    def smoothness(self) -> float:
        return min(kernel.smoothness for _, kernel in self.terms())


class Sum(Combination):
    """`left + right`."""

    left: Kernel
    right: Kernel

    def terms(self) -> list[tuple[Any, Kernel]]:
        return [(1.0, self.left), (1.0, self.right)]


class Scaled(Combination):
    """`multiple * kernel`."""

    must_be_positive = ("multiple",)
    ranks = {"multiple": 0}
    multiple: Array
    kernel: Kernel

    def __init__(self, multiple: ArrayLike, kernel: Kernel) -> None:
        self.multiple = as_scalar(multiple, "A kernel's multiple")
        self.kernel = kernel

    def terms(self) -> list[tuple[Any, Kernel]]:
        return [(self.multiple, self.kernel)]
