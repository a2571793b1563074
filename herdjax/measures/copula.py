"""Correlated inputs with any marginal distributions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from herdjax.measures.parametric import ROUNDING, covariance_faults
from herdjax.numerics.checks import as_floats, require_finite
from herdjax.numerics.display import brief
from herdjax.tables.labels import square_matrix


class Copula:
    """Xᵢ = Fᵢ⁻¹(Φ(Zᵢ)) for Z ~ N(0, correlation): a Gaussian copula, as the inputs of a study.

    `marginals` is a list or a dict of one-dimensional SciPy distributions, and f gets an array or a dict to match.

    `correlation` is that of the normal scores Z, not of the inputs X. For Spearman's rank correlation r, pass
    2 sin(πr / 6). It is a matrix, which may be singular; one number for every pair; or a dict such as
    {("load", "span"): 0.5}, where pairs left out are independent. A table is read by its labels.
    """

    def __init__(self, marginals: Sequence[Any] | Mapping[Any, Any], correlation: Any) -> None:
        if not isinstance(marginals, Mapping | list | tuple) or not marginals:
            raise TypeError(f"Copula takes a list or dict of distributions and then a correlation, not {marginals!r}.")
        self.marginals: Any = dict(marginals) if isinstance(marginals, Mapping) else list(marginals)
        labels = list(marginals if isinstance(marginals, Mapping) else range(len(marginals)))
        names = labels if isinstance(marginals, Mapping) else None
        correlation = square_matrix(correlation, names, "correlation", "marginals")
        matrix = _from_pairs(correlation, labels) if isinstance(correlation, Mapping) else correlation
        self.correlation = _as_correlation(np.array(as_floats(matrix, "correlation"), float), len(labels))

    def __repr__(self) -> str:
        inputs = list(self.marginals) if isinstance(self.marginals, dict) else f"{len(self.marginals)} marginals"
        return f"Copula({inputs}, correlation={brief(self.correlation)})"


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
