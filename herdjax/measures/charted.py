"""Measures that only NumPy code can evaluate, such as SciPy's distributions and density estimates."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from herdjax.measures.base import RULE_SIZE, Draws, Measure, Save, normal_rule, reads
from herdjax.measures.charts import Constant, Normal, Part, in_turn
from herdjax.measures.coordinates import Coordinates
from herdjax.measures.marginal import Marginal
from herdjax.measures.mixtures import GaussianMixture
from herdjax.measures.parametric import Gaussian, Uniform, standard_normal
from herdjax.measures.samples import Empirical, as_rows, with_padded_rows
from herdjax.measures.scipy_functions import constant_of, describe_distribution, parameters_of
from herdjax.numerics.checks import as_floats, is_traced
from herdjax.numerics.float64 import VISIBLE_ROUNDING, in_float64, returns_float32, strictly_inside
from herdjax.numerics.moments import Moments, Sample, pooled
from herdjax.numerics.noise import mapped_on_host, to_unit
from herdjax.numerics.quantile_spline import QuantileSpline
from herdjax.numerics.unstable import eager_float64
from herdjax.tables.points import Input

_LAST_DRAWN = 6.0  # normal deviate: beyond it lies 1e-9 of the mass, and some of SciPy's quantiles give out


class Charted(Measure):
    """A measure that is given by its `charts`. Compiled code sees the rows of its `rule`."""

    @abc.abstractmethod
    def charts(self) -> list[Part]: ...

    @property
    def is_foreign(self) -> bool:
        return True

    def support(self) -> Sample | None:
        with eager_float64():
            space = Coordinates(self)
            return space.support and Sample(space.layout.filled(space.to_user(space.support[0])), space.support[1])

    def rule(self, size: int = RULE_SIZE) -> Sample:
        normals, masses = normal_rule(self.dim, size)
        return Sample(self._from_normal(normals), masses)

    def from_uniform(self, u: Array) -> Array:
        return jax.tree.map(jnp.asarray, as_rows(self)).from_uniform(u)

    def from_noise(self, noise: Any) -> Draws:
        return self._draws(mapped_on_host(lambda u: self.at_deviates(special.ndtri(u)), noise))

    def marginal_charts(self) -> list[Any]:
        """The chart of each column by itself, if it has those."""
        return []

    def _draws(self, points: Any) -> Draws:
        """The points, moved off the ends of their support by one step of the caller's precision, if that is small."""
        if charts := self.marginal_charts():
            is_open = [isinstance(chart, Marginal) and not chart.is_discrete for chart in charts]
            low, high = np.transpose(
                [(c.low, c.high) if own else (-np.inf, np.inf) for c, own in zip(charts, is_open, strict=True)]
            )
            inside = strictly_inside(points, low, high, np.float32 if returns_float32() else None)
            if is_traced(points) or (np.abs(inside - points) <= VISIBLE_ROUNDING * np.ptp(points, axis=0)).all():
                points = inside
        return Draws(points, np.ones(len(points)))

    def at_deviates(self, normals: np.ndarray) -> np.ndarray:
        """A draw for each row of independent normal ones. Charts may lump values together, which a subclass avoids."""
        return self._from_normal(normals)

    def _from_normal(self, normals: np.ndarray) -> np.ndarray:
        with eager_float64():
            space = Coordinates(self)
            return space.layout.filled(space.to_user(space.from_normal(normals[:, : space.dim])))


class Univariate(Charted):
    """A one-dimensional SciPy distribution, frozen or of the newer kind."""

    distribution: Any = eqx.field(static=True)
    chart: Any = eqx.field(static=True)
    kind: type = eqx.field(static=True)

    def __init__(self, distribution: Any, name: str = "measure") -> None:
        self.distribution, value = distribution, constant_of(distribution)
        if value is not None and np.isfinite(value):
            self.chart, self.kind = Constant(value), float
            return
        marginal = Marginal(distribution, name)
        is_fixed = marginal.is_listed_whole and marginal.values is not None and len(marginal.values) == 1
        self.chart = Constant(float(marginal.values[0]), bool(marginal.has_normal_probes)) if is_fixed else marginal  # type: ignore[index]
        self.kind = int if marginal.is_integer else float

    @property
    def dim(self) -> int:
        return 1

    @property
    def has_exact_moments(self) -> bool:  # type: ignore[override]
        return isinstance(self.chart, Constant) or self.chart.functions.has_moments

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        mean, variance = (self.chart.value, 0.0) if isinstance(self.chart, Constant) else self.chart.moments()
        return Moments.of([mean], [variance], full, xp)

    def charts(self) -> list[Part]:
        return in_turn([self.chart])

    def at_deviates(self, normals: np.ndarray) -> np.ndarray:
        return self.chart.quantiles(normals)

    def marginal_charts(self) -> list[Any]:
        return [self.chart]

    def from_noise(self, noise: Any) -> Draws:
        """Calling SciPy back is slow, so under a trace a list of levels or a spline stands in if one can."""
        if is_traced(noise) and isinstance(chart := self.chart, Marginal):
            if chart.values is not None:
                return Empirical(chart.values, chart.levels[0].masses).from_noise(noise)
            spline = None if chart.is_discrete else QuantileSpline.of(chart.at_deviates, _LAST_DRAWN)
            if spline and spline.is_accurate(chart.at_deviates):
                return self._draws(_from_spline(spline, noise))
        return super().from_noise(noise)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (Input((), (), self.kind),)

    def simplified(self) -> Measure:
        from scipy import stats  # slow to import

        given, family = parameters_of(self.distribution), type(getattr(self.distribution, "dist", None))
        if family is type(stats.uniform):
            return Uniform(given["loc"], given["loc"] + given["scale"]).simplified()
        return Gaussian(given["loc"], given["scale"] ** 2) if family is type(stats.norm) else self

    def description(self, save: Save) -> Any:
        return describe_distribution(self.distribution)

    def __repr__(self) -> str:
        return repr(self.distribution)


@in_float64
def _from_spline(spline: QuantileSpline, noise: Array) -> Array:
    return spline(standard_normal(to_unit(noise)))


class Smoothed(Charted):
    """A kernel density estimate: Σ weightsᵢ N(datasetᵢ, covariance), with a column of `dataset` for each point."""

    has_exact_moments = True
    dataset: Any
    weights: Any
    covariance: Any

    @property
    def dim(self) -> int:
        return len(self.dataset)

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        mean, between = pooled(self.dataset.T, self.weights, full=True, xp=xp)
        return Moments.of(mean, between + self.covariance, full, xp)

    def charts(self) -> list[Part]:
        """In coordinates that make its kernel N(0, I), every product kernel has a formula."""
        table = Empirical(self.dataset.T, self.weights)
        chart, padded = Normal(self.moments(xp=np).mean, self.covariance), with_padded_rows(table)
        kernels = GaussianMixture(padded.weights, chart.from_user(padded.points), 1.0)
        chart.measure, chart.fingerprinted, chart.is_normal = kernels, table, False
        return [Part(np.arange(self.dim), chart)]

    def simplified(self) -> Measure:
        covs = np.broadcast_to(self.covariance, (len(self.weights), self.dim, self.dim))
        return GaussianMixture(self.weights, self.dataset.T, covs).simplified()

    def description(self, save: Save) -> Any:
        return {"kde": {name: save(getattr(self, name)) for name in ("dataset", "weights", "covariance")}}


@reads
def _from_scipy(given: Any, name: str) -> Measure | None:
    from scipy import stats  # slow to import

    if isinstance(given, stats.gaussian_kde):
        return Smoothed(*(as_floats(each, name) for each in (given.dataset, given.weights, given.covariance)))
    if isinstance(given, type(stats.multivariate_normal())):
        return Gaussian(given.mean, given.cov)
    return Univariate(given, name) if hasattr(given, "isf") or hasattr(given, "iccdf") else None
