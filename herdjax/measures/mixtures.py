"""Mixtures of measures."""

import abc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from herdjax.measures.base import LARGEST_LOG_RATIO, OPEN_CUBE, Draws, Measure, as_measure, normalised
from herdjax.measures.charts import Chart, Part, in_turn
from herdjax.measures.marginal import MixedMarginal
from herdjax.measures.parametric import Gaussian, as_variances, covariance_faults, standard_normal
from herdjax.measures.samples import Empirical, distinct, require_plain
from herdjax.numerics.arrays import namespace
from herdjax.numerics.checks import (
    Fault,
    as_floats,
    as_points,
    as_vector,
    broadcast,
    is_traced,
    weight_faults,
)
from herdjax.numerics.float64 import in_float64, on_host_unless_traced
from herdjax.numerics.moments import Moments, Sample, pooled
from herdjax.numerics.noise import to_unit
from herdjax.numerics.tiles import map_within
from herdjax.numerics.transforms import frozen, tangent_only
from herdjax.tables.labels import aligned_axes, beside
from herdjax.tables.points import Input

_GATHERED_FLOATS = 2**22  # each point gathers its component's Cholesky factor, so they are placed in batches
# Likelihood ratios need points that trace each component's shape. They give way to moving the points between this error
# in the components' standardised moments and twice it, and between this share of the kernel's reach and half of it.
_MISFIT, _NARROW = 0.3, 0.1


class Blend(Measure):
    """Σ weightsᵢ · componentᵢ, however the components are stored. The weights need not sum to 1."""

    has_formulas = True
    ranks = {"weights": 1}
    weights: Array
    importance: bool = eqx.field(default=False, static=True, repr=False, kw_only=True)

    @abc.abstractmethod
    def over_components(self, function: Callable[..., Any], *others: Any, floats: int | None = None) -> Any:
        """Stack `function(component, the same component of each of the others)`, within `floats` of scratch."""

    @abc.abstractmethod
    def component_moments(self, full: bool, xp: Any) -> tuple[Any, Any]:
        """The means of the components, and their variances or covariance matrices."""

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        (centres, spreads), shares = self.component_moments(full, xp), normalised(xp.asarray(self.weights, float))
        mean, between = pooled(centres, shares, full=full, xp=xp)
        return Moments(mean, between + Moments.of(mean, xp.tensordot(shares, spreads, 1), full, xp).spread)

    def component_count(self) -> int:
        return len(self.weights)

    def component_draw(self, index: Array, u: Array) -> Array:
        return self.over_components(lambda component: component.from_uniform(u))[index]

    def from_uniform(self, u: Array) -> Array:
        shares = normalised(self.weights)
        ends = jnp.cumsum(shares)
        index = (u[0] * ends[-1] > ends).sum()
        # What is left of the first coordinate, once it has chosen the component, is uniform again.
        within = jnp.clip(1 + (u[0] * ends[-1] - ends[index]) / shares[index], *OPEN_CUBE)
        return self.component_draw(index, u.at[0].set(within))

    def project(self, x: Array) -> Array:
        nearest = self.over_components(lambda component: component.project(x))
        return nearest[jnp.argmin(jnp.where(self.weights > 0, ((nearest - x[None]) ** 2).sum(1), jnp.inf))]

    def _log_densities(self, x: Array) -> tuple[Array, Array]:
        """Of each component, and of the mixture."""
        each = self.over_components(lambda component: component.log_density(x))
        return each, jax.nn.logsumexp(jnp.log(normalised(self.weights)) + each)

    def log_density(self, x: Array) -> Array:
        return self._log_densities(x)[1]

    def carry(self, anchor: "Blend", x: Array) -> tuple[Array, Array]:
        try:
            each, whole = anchor._log_densities(x)
        except NotImplementedError:  # a component without a density cannot claim its share of a point
            return super().carry(anchor, x)
        moved, log_factors = self.over_components(lambda component, fixed: component.carry(fixed, x), anchor)
        # A weightless component's ratio has no bound, and zero times it must stay zero.
        shares, ratios = normalised(anchor.weights), jnp.exp(jnp.minimum(each - whole, LARGEST_LOG_RATIO))
        gained = tangent_only(normalised(self.weights) * jnp.exp(log_factors))
        return x + (shares * ratios) @ (moved - x[None]), jnp.log1p(ratios @ gained)


class GaussianMixture(Blend):
    """Σ weightsᵢ N(meansᵢ, covsᵢ), for K components.

    Args:
        weights: K non-negative numbers, on any scale.
        means: Of shape (K, d).
        covs: Of shape (K, d, d), (K, d) or (K,), or one variance for all. Where K = d, a (K, d) array that could be one
            shared matrix is refused.
        importance: Whether each weight changes in proportion to its size, as a softmax or a likelihood does. Gradients
            through selection are then finite even where light components lie far from every point. They also leave the
            points still where they can, and go through the weights, which keeps a particle filter's gradient stable.

    Examples:
        >>> rule = hj.cubature(hj.GaussianMixture([3, 1], [[0.0], [4.0]], 1.0), 16)
        >>> print((rule.weights @ rule.points).round(3))
        [1.]
    """

    has_exact_moments = True
    means: Array
    covs: Array

    def __init__(self, weights: ArrayLike, means: ArrayLike, covs: ArrayLike, *, importance: bool = False) -> None:
        self.importance = bool(importance)
        self.means = as_points(means, "means")
        count, dim = self.means.shape
        self.weights = as_vector(beside(weights, means, "weights", "means"), "weights", count)
        covs = aligned_axes(beside(covs, means, "covs", "means"), means, "covs", "means", rows=False)
        spread = as_floats(covs, "covs")
        if spread.shape not in ((), (count,), (count, dim), (count, dim, dim)):
            raise ValueError(
                f"With means of shape {(count, dim)}, covs must have shape {(count, dim, dim)}, {(count, dim)}, "
                f"{(count,)} or (), not {spread.shape}."
            )
        if spread.shape == (dim, dim) and dim > 1 and not is_traced(spread) and _is_covariance(np.asarray(spread)):
            raise ValueError(
                "covs could be one matrix for all the components or a row of variances for each. "
                f"Give one matrix per component, in shape {(count, dim, dim)}."
            )
        self.covs = spread if spread.ndim > 1 else broadcast(spread.reshape(-1, 1), (count, dim))

    @property
    def dim(self) -> int:
        return self.means.shape[-1]

    def faults(self) -> Iterator[Fault]:
        yield from weight_faults(self.weights)
        yield from covariance_faults(self.covs, is_matrix=self.covs.ndim == 3)

    def over_components(self, function: Callable[..., Any], *others: Any, floats: int | None = None) -> Any:
        parameters = [(mixture.means, mixture.covs) for mixture in (self, *others)]

        def apply(pairs: list[tuple[Array, Array]]) -> Any:
            return function(*(Gaussian(*pair) for pair in pairs))

        return jax.vmap(apply)(parameters) if floats is None else map_within(floats, apply, parameters)

    def component_moments(self, full: bool, xp: Any) -> tuple[Any, Any]:
        return self.means, xp.asarray(self.covs, float)

    def has_density(self) -> bool:
        return bool(self.over_components(Gaussian.is_regular).all())

    def is_separable(self) -> bool:
        return self.covs.ndim == 2

    def carry_rule(self, points: Array, weights: Array, reach: Array) -> tuple[Array, Array]:
        """`carry` for a whole rule, whose points stay still where likelihood ratios can take the derivative.

        Moving them differentiates the integrand, and a filter compounds the error of a steep one from step to step.
        Both ways are exact in the limit, and so is any blend of the two for each component.
        """
        held = frozen(self)
        each, whole = jax.vmap(held._log_densities)(points)
        log_ratios = jnp.minimum(each - whole[:, None], LARGEST_LOG_RATIO)
        masses = jax.nn.softmax(log_ratios + jnp.log(jnp.maximum(weights, 0))[:, None], axis=0)
        still = held._stillness(points, masses, reach)

        def slowed(array: Array) -> Array:
            return frozen(array) + (1 - still).reshape(-1, *[1] * (array.ndim - 1)) * tangent_only(array)

        moving = eqx.tree_at(lambda mixture: (mixture.means, mixture.covs), self, replace_fn=slowed)
        moved, log_factors = jax.vmap(lambda x: moving.carry(held, x))(points)
        scores = tangent_only(jax.vmap(self._log_densities)(points)[0])
        scores -= (masses * scores).sum(0, keepdims=True)  # a component gains no mass by moving
        return moved, log_factors + (jnp.exp(log_ratios) * scores) @ (normalised(held.weights) * still)

    def _stillness(self, points: Array, masses: Array, reach: Array) -> Array:
        """From 0 to 1, how far each component is followed by ratios. Each column of `masses` is a rule for one."""
        units = jnp.where(jnp.isfinite(reach), reach, self.moments().deviations())

        def judged(mean: Array, cov: Array, masses: Array) -> tuple[Array, Array]:
            component = Gaussian(mean, cov)
            standard, (deviations, root) = jax.vmap(component._whiten)(points), component.standardised()
            misfit = jnp.sqrt(jnp.mean((masses @ standard) ** 2 + (masses @ standard**2 - 1) ** 2))
            widths = deviations if root is None else deviations * jnp.diagonal(root)
            return misfit, jnp.where(component.is_regular(), (widths / units).min(), 0)

        misfits, widths = jax.vmap(judged)(self.means, self.covs, masses.T)
        misfit = normalised(self.weights) @ jnp.fmin(misfits, 1)
        return jnp.clip(2 - misfit / _MISFIT, 0, 1) * jnp.clip(2 * widths / _NARROW - 1, 0, 1)

    def component_draw(self, index: Array, u: Array) -> Array:
        return self._coloured(self.over_components(Gaussian.colouring), index, standard_normal(u))

    def placed(self, owners: Array, x: Array) -> Array:
        """Each row of standard normal coordinates as a point of the component that owns it. Runs in compiled code."""
        colour = partial(self._coloured, self.over_components(Gaussian.colouring))
        size = max(1, _GATHERED_FLOATS // self.dim**2)
        return jax.lax.map(lambda row: colour(*row), (owners, x), batch_size=size)

    def _coloured(self, standardised: tuple[Array, Array | None], index: Array, x: Array) -> Array:
        deviations, roots = standardised
        return self.means[index] + deviations[index] * (x if roots is None else roots[index] @ x)

    @property
    def noise_dim(self) -> int:
        return 1 + self.dim

    def from_noise(self, noise: Any) -> Draws:
        owners, chances = Empirical(self.means, self.weights, importance=self.importance).rows_from_noise(noise[:, 0])
        return Draws(on_host_unless_traced(_placed_noise, self, owners, noise[:, 1:]), chances)

    def has_full_support(self) -> Array:
        """Whether some component has a density, as is usual."""
        return (self.over_components(Gaussian.is_regular) & (self.weights > 0)).any()

    def project(self, x: Array) -> Array:
        return jax.lax.cond(self.has_full_support(), lambda: x, lambda: Blend.project(self, x))

    def simplified(self) -> "GaussianMixture":
        variances = as_variances(self.covs) if self.covs.ndim == 3 else None
        return self if variances is None else eqx.tree_at(lambda mixture: mixture.covs, self, variances)


@in_float64
def _placed_noise(mixture: GaussianMixture, owners: Array, noise: Array) -> Array:
    return mixture.placed(owners, standard_normal(to_unit(noise)))


def _is_covariance(matrix: np.ndarray) -> bool:
    return bool((matrix == matrix.T).all() and np.linalg.eigvalsh(matrix)[0] > 1e-9 * matrix.max())


class Mixture(Blend):
    """Σ weightsᵢ · componentsᵢ, for components of any kind.

    Args:
        weights: One non-negative number for each component, on any scale.
        components: Measures of the same dimension, other than `Scored` and `Density`.

    Examples:
        >>> rule = hj.cubature(hj.Mixture([1, 1], [hj.Uniform(0.0, 2.0), hj.Gaussian(5.0, 1.0)]), 16)
        >>> print((rule.weights @ rule.points).round(3))
        [3.]
    """

    components: tuple[Measure, ...]

    def __init__(self, weights: ArrayLike, components: Sequence[Any]) -> None:
        if not isinstance(components, Sequence):
            raise ValueError("Mixture needs a list of one or more measures.")
        self.components = require_plain([as_measure(each, "Each component") for each in components], "Mixture")
        self.weights = as_vector(weights, "weights", len(self.components))
        if len({tuple(each.label for each in component.names) for component in self.components}) > 1:
            raise ValueError("A Mixture's components must have the same names, in the same order.")
        dims = [component.dim for component in self.components]
        if len(set(dims)) > 1:
            raise ValueError(f"A Mixture's components must have one dimension, but have {dims}.")

    @property
    def dim(self) -> int:
        return self.components[0].dim

    def faults(self) -> Iterator[Fault]:
        return weight_faults(self.weights)

    def over_components(self, function: Callable[..., Any], *others: Any, floats: int | None = None) -> Any:
        results = map(function, self.components, *(other.components for other in others))
        return jax.tree.map(lambda *each: jnp.stack(each), *results)

    @property
    def has_exact_moments(self) -> bool:  # type: ignore[override]
        return all(component.has_exact_moments for component in self.components)

    def component_moments(self, full: bool, xp: Any) -> tuple[Any, Any]:
        means, spreads = zip(*(component.moments(full=full, xp=xp) for component in self.components), strict=True)
        return xp.stack(means), xp.stack(spreads)

    def exact_log_density(self, x: Array) -> Array:
        each = self.over_components(lambda component: component.exact_log_density(x))
        return jax.nn.logsumexp(jnp.log(normalised(self.weights)) + each)

    def has_density(self) -> bool:
        return all(component.has_density() for component in self.components)

    def is_separable(self) -> bool:
        return all(component.is_separable() for component in self.components)

    @property
    def noise_dim(self) -> int:
        return 1 + max(component.noise_dim for component in self.components)

    def from_noise(self, noise: Any) -> Draws:
        picks, chances = Empirical(np.arange(len(self.components)), self.weights).rows_from_noise(noise[:, 0])
        draws = [component.from_noise(noise[:, 1 : 1 + component.noise_dim]) for component in self.components]
        xp, rows = namespace(picks, draws), np.arange(len(noise))
        points, factors = (xp.stack(each)[picks, rows] for each in zip(*draws, strict=True))
        return Draws(points, chances * factors)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(each._replace(kind=float) for each in self.components[0].names) or super().inputs

    def charts(self) -> list[Part]:
        """Continuous distributions on a line mix into one that has quantiles. Kernels may lack their formulas."""
        if self.dim == 1 and any(part.is_foreign for part in self.simplified().parts()):
            charts = [component.charts()[0].chart for component in self.components]
            if all(isinstance(chart, Chart) and not (chart.levels or chart.measure) for chart in charts):
                return in_turn([MixedMarginal(normalised(np.asarray(self.weights, float)), charts)])
        return super().charts()

    def support(self) -> Sample | None:
        found: list[Any] = [component.support() for component in self.components]
        if not all(found):
            return None
        shares = normalised(np.asarray(self.weights, float))
        masses = [share * each.masses for share, each in zip(shares, found, strict=True)]
        return distinct(np.vstack([each.points for each in found]), np.concatenate(masses))

    def parts(self) -> Iterator[Measure]:
        yield self
        for component in self.components:
            yield from component.parts()

    def simplified(self) -> "Mixture":
        return Mixture(self.weights, [component.simplified() for component in self.components])
