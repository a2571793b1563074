"""The Gaussian, and the uniform measures on a box and on a circle."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import erfinv
from jaxtyping import ArrayLike

from herdjax.measures.base import Measure, Save
from herdjax.measures.charts import Circle, Constant, Interval, Normal, Part, connected, in_turn
from herdjax.measures.independent import Independent
from herdjax.numerics import linalg
from herdjax.numerics.checks import Fault, as_floats, broadcast, broadcast_vectors, is_traced
from herdjax.numerics.moments import Moments
from herdjax.numerics.transforms import tangent_only, tied_to, without_derivative
from herdjax.numerics.whitening import SINGULAR
from herdjax.tables.labels import aligned_axes, is_default, row_labels, square_matrix
from herdjax.tables.points import Input

ROUNDING = 1e-5  # how far a correlation matrix computed in float32 may be from a true one
HALF_WIDTH = 3**0.5  # of the uniform distribution of variance 1
_CANCELLED = 1e-6  # of the largest variance: what a subtraction in float32 may leave of one that should be zero
_FIXED_PRECISION = 1e15  # in a density, a fixed coordinate counts as one with the inverse of this for its deviation


class Gaussian(Measure):
    """The normal distribution N(mean, cov).

    Args:
        mean: A number or a vector.
        cov: One variance, a variance per dimension, or a matrix; not a standard deviation. It may be singular. A
            variance that only rounding has made impossible, within a millionth of the largest, counts as zero: always
            if it is concrete, and in `cubature` if it is traced.

    Examples:
        >>> rule = hj.cubature(hj.Gaussian([0.0, 0.0], [[1.0, 0.5], [0.5, 2.0]]), 8)
        >>> print(f"{rule.integrate(lambda x: x[0] * x[1]):.3f}")
        0.500
    """

    has_formulas = has_exact_moments = True
    ranks = {"mean": 1}
    mean: Array
    cov: Array

    def __init__(self, mean: ArrayLike = 0.0, cov: ArrayLike = 1.0) -> None:
        if not isinstance(cov, np.ndarray | Array | float):  # which have no labels, and are made in hot loops
            names = None if (index := row_labels(mean)) is None or is_default(index) else list(index)
            cov = aligned_axes(square_matrix(cov, names, "cov", "mean"), mean, "cov", "mean")
        centre, spread = as_floats(mean, "mean"), as_floats(cov, "cov")
        if spread.ndim < 2:
            self.mean, spread = broadcast_vectors(mean=centre, cov=spread)
            self.cov = _cleaned(spread)
            return
        dim = len(spread)
        if spread.shape != (dim, dim) or centre.shape not in ((), (dim,)) or dim == 0:
            raise ValueError(f"mean of shape {centre.shape} and cov of shape {spread.shape} must be (d,) and (d, d).")
        self.mean, self.cov = broadcast(centre, (dim,)), _cleaned(spread)

    @property
    def dim(self) -> int:
        return self.mean.shape[-1]

    def faults(self) -> Iterator[Fault]:
        return covariance_faults(self.cov, is_matrix=self.cov.ndim == 2)

    def standardised(self) -> tuple[Array, Array | None]:
        """Standard deviations, and a Cholesky factor of the correlations if there are any."""
        variances = self.cov if self.cov.ndim == 1 else jnp.diagonal(self.cov)
        deviations = jnp.where(variances > 0, jnp.sqrt(jnp.where(variances > 0, variances, 1)), 0)
        if self.cov.ndim == 1:
            return deviations, None
        correlations = _correlations(self.cov, jnp)
        # Rounding can leave a singular matrix slightly indefinite.
        lowest = linalg.eigvalsh(stop_gradient(correlations))[0]
        return deviations, linalg.cholesky(correlations + jnp.maximum(SINGULAR - lowest, 0) * jnp.eye(self.dim))

    def colouring(self) -> tuple[Array, Array | None]:
        """The same, for placing points. They move as a variance's root, which has no derivative at zero."""
        is_fixed = (self.cov if self.cov.ndim == 1 else jnp.diagonal(self.cov)) <= 0
        is_stuck = is_fixed if self.cov.ndim == 1 else is_fixed[:, None] | is_fixed[None]
        cov = without_derivative(self.cov, is_stuck)
        deviations, root = Gaussian(self.mean, cov).standardised()
        return tied_to(deviations, cov), root

    def _colour(self, standard: Array) -> Array:
        deviations, root = self.colouring()
        return self.mean + deviations * (standard if root is None else root @ standard)

    def _whiten(self, x: Array) -> Array:
        deviations, root = self.standardised()
        scaled = (x - self.mean) / jnp.where(deviations > 0, deviations, 1)
        return scaled if root is None else linalg.triangular_solve(root, scaled)

    def from_uniform(self, u: Array) -> Array:
        return self._colour(standard_normal(u))

    def is_regular(self) -> Array:
        return (self.cov if self.cov.ndim == 1 else linalg.eigvalsh(_correlations(self.cov, jnp)) - SINGULAR).min() > 0

    def project(self, x: Array) -> Array:
        deviations, root = self.standardised()
        if root is not None:
            values, vectors = linalg.eigh(_correlations(self.cov, jnp))
            units = jnp.where(deviations > 0, deviations, 1)
            off_support = (units[:, None] * vectors * (values < SINGULAR)[None]) @ (vectors / units[:, None]).T
            x = x - off_support @ (x - self.mean)
        return jnp.where(deviations > 0, x, self.mean)

    def log_density(self, x: Array) -> Array:
        deviations, root = self.standardised()
        narrow = jnp.where(deviations > 0, 0, (x - self.mean) * _FIXED_PRECISION)
        log_volume = jnp.log(jnp.where(deviations > 0, deviations, 1 / _FIXED_PRECISION) * (2 * jnp.pi) ** 0.5).sum()
        log_volume += 0 if root is None else jnp.log(jnp.diagonal(root)).sum()
        return -0.5 * (self._whiten(x) ** 2 + narrow**2).sum() - log_volume

    def carry(self, anchor: "Gaussian", x: Array) -> tuple[Array, Array]:
        standard = anchor._whiten(x)
        return x + tangent_only(self._colour(standard)), jnp.zeros(())

    def has_density(self) -> bool:
        return bool(self.is_regular())

    def is_separable(self) -> bool:
        return self.cov.ndim == 1

    @property
    def is_affine(self) -> bool:
        return True

    def affine_map(self) -> tuple[Array, Array, Array | None]:
        return self.mean, *self.colouring()

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        return Moments.of(self.mean, self.cov, full, xp)

    def charts(self) -> list[Part]:
        (mean, cov), parts = self.moments(full=True, xp=np), []
        for columns in connected(cov, cov.diagonal() > 0):
            own = cov[np.ix_(columns, columns)]
            parts.append(Part(columns, Normal(mean[columns], own) if own.any() else Constant(mean[columns[0]], True)))
        return parts

    def cuts(self) -> set[int]:
        return set(range(1, self.dim)) if self.cov.ndim == 1 else set()

    def marginal(self, start: int, stop: int) -> "Gaussian":
        return Gaussian(self.mean[start:stop], self.cov[start:stop]) if self.cov.ndim == 1 else self

    def simplified(self) -> "Gaussian":
        variances = as_variances(self.cov) if self.cov.ndim == 2 else None
        return self if variances is None else Gaussian(self.mean, variances)


def standard_normal(u: Array) -> Array:
    return 2**0.5 * erfinv(2 * u - 1)


def as_variances(matrices: Any) -> Any:
    """The diagonals of matrices that are known to be diagonal; otherwise None."""
    if is_traced(matrices) and matrices.shape[-1] > 1:
        return None
    if matrices.shape[-1] == 1:
        return matrices[..., 0]
    matrices = np.asarray(matrices)
    diagonals = matrices.diagonal(axis1=-2, axis2=-1)
    return diagonals if np.count_nonzero(matrices) == np.count_nonzero(diagonals) else None


def _cleaned(cov: Any) -> Any:
    """Only on the host: in compiled code this would slow every Gaussian, for the sake of a few."""
    if is_traced(cov) or np.array_equal(cleaned := without_rounding(given := np.asarray(cov), np), given):
        return cov
    return cleaned.astype(float)


def without_rounding(cov: Any, xp: Any) -> Any:
    """With zeros for each coordinate whose variance is both tiny and impossible, as after an exact Kalman update."""
    variances = xp.diagonal(cov) if cov.ndim == 2 else cov
    tiny = _CANCELLED * variances.max()
    if xp is np and variances.min() > tiny:
        return cov
    if cov.ndim == 1:
        return xp.where((cov < 0) & (cov >= -tiny), 0, cov)
    is_off = xp.maximum(cov**2 / (1 + ROUNDING), ((cov - cov.T) / ROUNDING) ** 2) > xp.outer(variances, variances)
    is_noise = (abs(variances) <= tiny) & is_off.any(1)
    return xp.where((is_noise[:, None] | is_noise[None]) & (abs(cov) <= tiny), 0, cov)


def _correlations(matrices: Any, xp: Any) -> Any:
    variances = xp.diagonal(matrices, axis1=-2, axis2=-1)
    deviations = xp.sqrt(xp.where(variances > 0, variances, 1))
    return matrices / (deviations[..., :, None] * deviations[..., None, :])


def covariance_faults(cov: Any, *, is_matrix: bool) -> Iterator[Fault]:
    xp: Any = jnp if is_traced(cov) else np
    cov = xp.asarray(cov)
    yield (xp.diagonal(cov, axis1=-2, axis2=-1) if is_matrix else cov) < 0, "variances must not be negative"
    if is_matrix:
        correlations = _correlations(cov, xp)
        yield abs(correlations - correlations.swapaxes(-1, -2)) > ROUNDING, "the covariance must be symmetric"
        lowest = (linalg if is_traced(cov) else np.linalg).eigvalsh(correlations)[..., 0]
        yield lowest < -ROUNDING, "the covariance must be positive semidefinite"


class Uniform(Measure):
    """The uniform measure on a box.

    Args:
        low: The lower corner: a number or a vector.
        high: The upper corner. Where it equals `low`, that coordinate is fixed.

    Examples:
        >>> rule = hj.cubature(hj.Uniform(0.0, [1.0, 4.0]), 8)
        >>> print((rule.weights @ rule.points).round(3))
        [0.5 2. ]
    """

    has_formulas = has_exact_moments = True
    ranks = {"low": 1}
    low: Array
    high: Array

    def __init__(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> None:
        high = aligned_axes(high, low, "high", "low")
        self.low, self.high = broadcast_vectors(low=as_floats(low, "low"), high=as_floats(high, "high"))

    @property
    def dim(self) -> int:
        return self.low.shape[-1]

    def faults(self) -> Iterator[Fault]:
        yield self.low > self.high, "low must not be above high"

    def from_uniform(self, u: Array) -> Array:
        return self.low + u * (self.high - self.low)

    def project(self, x: Array) -> Array:
        return jnp.clip(x, self.low, self.high)

    def log_density(self, x: Array) -> Array:
        # A faint tail: in a mixture, a point just outside the box stands for it, not for some far Gaussian.
        outside = (x - self.project(x)) / (self.high - self.low)
        return (jnp.where(outside == 0, 0, -4 - 8 * outside**2) - jnp.log(self.high - self.low)).sum()

    def exact_log_density(self, x: Array) -> Array:
        return jnp.where((self.project(x) != x).any(), -jnp.inf, self.log_density(x))

    def has_density(self) -> bool:
        return bool((np.asarray(self.high) > self.low).all())

    def is_separable(self) -> bool:
        return True

    @property
    def is_affine(self) -> bool:
        return True

    def affine_map(self) -> tuple[Array, Array, None]:
        return (self.low + self.high) / 2, (self.high - self.low) / (2 * HALF_WIDTH), None

    def normal_columns(self) -> np.ndarray:
        return np.full(self.dim, False)

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        low, high = xp.asarray(self.low, float), xp.asarray(self.high, float)
        return Moments.of((low + high) / 2, (high - low) ** 2 / 12, full, xp)

    def charts(self) -> list[Part]:
        ends = np.array([self.low, self.high], float).T
        return in_turn([Constant(low) if low == high else Interval(low, high) for low, high in ends])

    def carry(self, anchor: "Uniform", x: Array) -> tuple[Array, Array]:
        return x + tangent_only(self.from_uniform((x - anchor.low) / (anchor.high - anchor.low))), jnp.zeros(())

    def cuts(self) -> set[int]:
        return set(range(1, self.dim))

    def marginal(self, start: int, stop: int) -> "Uniform":
        return Uniform(self.low[start:stop], self.high[start:stop])

    def simplified(self) -> Measure:
        if is_traced(self) or not (np.asarray(self.low) == np.asarray(self.high)).any():
            return self
        # A box's formulas divide by its width, and a Gaussian's take a variance of zero.
        ends = zip(np.asarray(self.low), np.asarray(self.high), strict=True)
        return Independent(
            *(Gaussian(low, 0.0) if low == high else Uniform(low, high) for low, high in ends)
        ).simplified()


class Periodic(Uniform):
    """The uniform measure on a circle, such as that of an angle. Models of it have no seam.

    With vectors it is a torus. In a dict of inputs, one circle that is given by numbers is a number.

    Args:
        low: Where the circle starts.
        high: Where it ends, which is the same place.

    Examples:
        >>> rule = hj.cubature(hj.Periodic(0.0, 2 * np.pi), 16, key=0)
        >>> print(f"{rule.integrate(lambda x: jnp.sin(x[0]) ** 2):.1f}")
        0.5
    """

    is_scalar: bool = eqx.field(static=True)

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(low, high)
        self.is_scalar = not (np.ndim(low) or np.ndim(high))

    def faults(self) -> Iterator[Fault]:
        yield self.low >= self.high, "low must be below high"

    def charts(self) -> list[Part]:
        return in_turn(list(map(Circle, np.asarray(self.low, float), np.asarray(self.high, float))))

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (Input(()),) if self.is_scalar else super().inputs

    def simplified(self) -> Measure:
        return Uniform(self.low, self.high)

    def description(self, save: Save) -> Any:
        ends = {name: save(getattr(self, name)[0 if self.is_scalar else ...]) for name in ("low", "high")}
        return {"herdjax": "Periodic", "fields": ends}

    def __repr__(self) -> str:
        return repr(self.simplified()).replace("Uniform", "Periodic")
