"""Correlated inputs with any marginal distributions."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from herdjax.measures.base import FINE_RULE_SIZE, Save
from herdjax.measures.charted import Charted
from herdjax.measures.charts import KNOTS, Chart, Constant, Curve, Normal, Part, connected
from herdjax.measures.independent import Entries
from herdjax.measures.marginal import Marginal
from herdjax.measures.parametric import ROUNDING, covariance_faults
from herdjax.measures.samples import Empirical
from herdjax.numerics.checks import as_floats, is_traced, require_finite
from herdjax.numerics.display import brief
from herdjax.numerics.moments import Moments
from herdjax.numerics.sampling import normal_net
from herdjax.numerics.whitening import PrincipalAxes
from herdjax.tables.labels import square_matrix
from herdjax.tables.points import Input


class Copula(Charted):
    """Xᵢ = Fᵢ⁻¹(Φ(Zᵢ)) for Z ~ N(0, correlation): a Gaussian copula.

    Args:
        marginals: A list or a dict of one-dimensional SciPy distributions, common scalar ones of NumPyro's or
            distrax's, and numbers. f gets the same form. They cannot be traced.
        correlation: That of the normal scores Z, not of the inputs X. For Spearman's rank correlation r, pass 2 sin(πr
            / 6). It is a positive semidefinite matrix, which may be singular; one number for every pair; or a dict such
            as {("load", "span"): 0.5}, where pairs left out are independent.

    Examples:
        >>> draws = hj.Copula([stats.expon(), stats.uniform()], 0.8).sample(2000, key=0)
        >>> print(f"{stats.spearmanr(draws).statistic:.1f}")
        0.8

    Notes:
        - A table of correlations is read by its labels, and may cover more inputs than a dict of marginals names. Its
          rows are labelled by its index or by a column of text, and otherwise are in the order of its columns.
          Marginals in a list follow the order of named columns; columns numbered from 0 are their positions.
        - An input that is correlated with no other is treated as if it stood outside the copula.
        - Ties weaken a discrete input's rank correlations. `integrate` averages a correlated group that holds one over
          65,536 Sobol' draws, so its `std` is at least 1e-3 of f's standard deviation.
    """

    columns: Entries
    entries: tuple[float, ...] = eqx.field(static=True)  # of the correlation, which NumPy reads even under a trace

    def __init__(self, marginals: Sequence[Any] | Mapping[Any, Any], correlation: Any) -> None:
        if not isinstance(marginals, Mapping | list | tuple) or not marginals:
            raise TypeError(f"Copula takes a list or dict of distributions and then a correlation, not {marginals!r}.")
        self.columns = Entries(marginals, "marginals")
        if is_traced((self.columns, list(correlation.values()) if isinstance(correlation, Mapping) else correlation)):
            raise TypeError("A Copula's parameters cannot be traced. Use hj.Transformed of an hj.Gaussian.")
        labels = list(marginals if isinstance(marginals, Mapping) else range(len(marginals)))
        for label, factor in zip(labels, self.columns.factors, strict=True):
            if factor.dim > 1 or not isinstance(factor.charts()[0].chart, Marginal | Constant):
                raise TypeError(
                    f"marginals[{label!r}] must be a one-dimensional SciPy distribution, such as "
                    "scipy.stats.norm(0, 1), a number, or a common NumPyro or distrax one, such as Gamma."
                )
        correlation = square_matrix(correlation, self.columns.keys, "correlation", "marginals")
        matrix = _from_pairs(correlation, labels) if isinstance(correlation, Mapping) else correlation
        self.entries = tuple(
            _as_correlation(np.array(as_floats(matrix, "correlation"), float), len(labels)).ravel().tolist()
        )

    @property
    def dim(self) -> int:
        return self.columns.dim

    @property
    def marginals(self) -> Any:
        """A list or a dict, as they were given."""
        given = [getattr(factor, "distribution", factor) for factor in self.columns.factors]
        return given if self.columns.keys is None else dict(zip(self.columns.keys, given, strict=True))

    @property
    def correlation(self) -> np.ndarray:
        return np.reshape(self.entries, (self.dim, self.dim))

    @property
    def has_exact_moments(self) -> bool:  # type: ignore[override]
        return self.columns.has_exact_moments

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        """The covariances of inputs that depend on each other have no formula, and are NaN."""
        mean, variances = self.columns.moments(xp=np)
        cov = np.zeros((self.dim, self.dim))
        for group in connected(self.correlation, variances != 0):
            cov[np.ix_(group, group)] = np.nan
        np.fill_diagonal(cov, variances)
        return Moments.of(mean, cov, full, xp)

    def charts(self) -> list[Part]:
        charts, parts = self.marginal_charts(), []
        for group in connected(self.correlation, np.array([isinstance(chart, Marginal) for chart in charts])):
            members, correlation = [charts[column] for column in group], self.correlation[np.ix_(group, group)]
            if len(members) > 1:
                members = [(CorrelatedLevels if any(m.levels for m in members) else Correlated)(members, correlation)]
            parts.append(Part(group, members[0]))
        return parts

    def at_deviates(self, normals: np.ndarray) -> np.ndarray:
        # A triangular root leans on the first coordinates, where a net is most even. This one may be singular.
        deviates = normals @ np.linalg.qr(PrincipalAxes.of(self.correlation).root(), mode="r")
        return np.column_stack([c.quantiles(z) for c, z in zip(self.marginal_charts(), deviates.T, strict=True)])

    def marginal_charts(self) -> list[Any]:
        return [part.chart for part in self.columns.charts()]

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.columns.inputs

    def description(self, save: Save) -> Any:
        return {"copula": save(self.columns), "correlation": save(self.correlation)}

    def __repr__(self) -> str:
        inputs = list(self.columns.keys) if self.columns.keys else f"{self.dim} marginals"
        return f"Copula({inputs}, correlation={brief(self.correlation)})"


class Correlated(Chart):
    """Marginals whose deviates are correlated. The coordinates are those deviates, whitened."""

    is_normal, is_product = True, False

    def __init__(self, marginals: list[Marginal], correlation: np.ndarray) -> None:
        self.marginals, self.dim = marginals, len(marginals)
        self.deviates = Normal(np.zeros(self.dim), correlation)
        self.levels, self.whiten = self.deviates.levels, self.deviates.whiten

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self._by_column("at_deviates", self.deviates.to_user(coordinates))

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return self._by_column("to_deviates", points) @ self.whiten

    def to_normal(self, points: np.ndarray) -> np.ndarray:
        return self._by_column("to_normal", points) @ self.whiten

    def is_at_end(self, coordinates: np.ndarray) -> np.ndarray:
        return self._by_column("is_past_reach", self.deviates.to_user(coordinates)).max(1)

    def curves(self) -> list[Curve]:
        return [Curve(x := each.at_deviates(KNOTS), each.to_deviates(x)) for each in self.marginals]

    def at_probes(self, probes: np.ndarray) -> np.ndarray:
        return self._by_column("at_normal_probes", self.deviates.at_probes(probes))

    def _by_column(self, method: str, rows: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [getattr(each, method)(column) for each, column in zip(self.marginals, rows.T, strict=True)]
        )


class CorrelatedLevels(Correlated):
    """The same, where some are discrete. A level stands for a whole range of deviates, so a point cannot be whitened.

    The coordinates are the deviates themselves, a level's being that of the middle of its step.
    """

    precision = 1e-3  # that of Sobol' points in a few dimensions

    def __init__(self, marginals: list[Marginal], correlation: np.ndarray) -> None:
        super().__init__(marginals, correlation)
        self.levels, self.whiten = {}, np.eye(self.dim)
        deviates = self.deviates.to_user(normal_net(FINE_RULE_SIZE, self.dim, 0))
        self.measure = Empirical(*np.unique(self._by_column("snapped", deviates), axis=0, return_counts=True))

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self._by_column("at_deviates", coordinates)

    def is_at_end(self, coordinates: np.ndarray) -> np.ndarray:
        return np.zeros(len(coordinates), bool)


def _from_pairs(pairs: Mapping[Any, Any], labels: list[Any]) -> np.ndarray:
    matrix = np.eye(len(labels))
    for pair, value in pairs.items():
        if not (isinstance(pair, tuple) and len(pair) == len(set(pair) & set(labels)) == 2):
            raise ValueError(f"Each key of correlation must be a pair of two of {labels}, not {pair!r}.")
        if pairs.get(pair[::-1], value) != value:
            raise ValueError(f"correlation has two values for {pair}.")
        first, second = map(labels.index, pair)
        matrix[first, second] = matrix[second, first] = value
    return matrix


def _as_correlation(matrix: np.ndarray, size: int) -> np.ndarray:
    require_finite(matrix, "correlation")
    if not matrix.ndim:
        matrix = np.where(np.eye(size), 1, matrix)
    if matrix.shape != (size, size):
        raise ValueError(f"With {size} marginals, correlation must have shape {(size, size)}, not {matrix.shape}.")
    if np.abs(matrix.diagonal() - 1).max() > ROUNDING:
        raise ValueError("correlation must have ones on its diagonal. Divide a covariance by the standard deviations.")
    if np.abs(matrix).max() > 1 + ROUNDING:
        raise ValueError(f"A correlation lies between -1 and 1, not at {matrix.flat[np.abs(matrix).argmax()]}.")
    _, (is_asymmetric, _), (is_indefinite, _) = covariance_faults(matrix, is_matrix=True)
    if is_asymmetric.any():
        raise ValueError("correlation must be symmetric.")
    if is_indefinite:
        raise ValueError(
            "No inputs have all these correlations at once: the matrix must be positive semidefinite, but has the "
            f"eigenvalue {np.linalg.eigvalsh(matrix)[0]:.3g}."
        )
    return np.where(np.eye(size), 1, (matrix + matrix.T) / 2)
