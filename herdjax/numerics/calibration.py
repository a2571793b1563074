"""Calibration: the least change to some weights that gives functions of the rows their known means.

The method is that of Deville and Särndal, "Calibration estimators in survey sampling" (1992). Row i has the weight dᵢ
and the values vᵢ, whose means should be m. The new weights w sum to 1, and minimise

    distance(w, d) + Σⱼ (Σᵢ wᵢ vᵢⱼ − mⱼ)² / (2 ridgeⱼ).

So a ridge near 0 makes a mean exact, and a larger one gives it up where it would cost too much. The solution has one
multiplier λⱼ for each mean, and its form depends on the distance:

- For ½ Σ (wᵢ − dᵢ)² / dᵢ, it is wᵢ = dᵢ (1 + (vᵢ − v̄)·λ), where v̄ is the mean under d. This is the regression
  estimator. It takes one linear solve, and may give negative weights.
- For the relative entropy Σ wᵢ log(wᵢ / dᵢ), it is wᵢ ∝ dᵢ exp(vᵢ·λ). This is exponential tilting, or raking. Here λ
  minimises the convex dual, log Σ dᵢ exp((vᵢ − m)·λ) + ½ Σ ridgeⱼ λⱼ², and each Newton step is that same solve.
"""

from typing import Any, Literal

import numpy as np
from scipy import special

from herdjax.numerics.arrays import linear_algebra, namespace, sum_over_rows

_NEWTON_STEPS, _HALVINGS = 40, 60  # bounds for means that no weights can meet; so many halvings reach rounding
_CONVERGED = 1e-8  # a Newton step that gains less than this leaves the means off by about as many standard deviations
_ROUNDING = 1e-13  # relative, of a variance; and absolute, of the dual


def calibrate(weights: Any, values: Any, means: Any, ridge: Any, distance: Literal["chi2", "entropy"]) -> Any:
    """Weights near the given ones, that sum to 1, and under which the columns of `values` have these `means`.

    Args:
        weights: Positive, of shape (n,). They need not sum to 1.
        values: Of shape (n, m).
        means: One for each column, or one for all.
        ridge: Positive, in the units of a variance: one for each column, or one for all. With "chi2" in NumPy, several
            rows of ridges give a row of weights each, for little more than the cost of one.
        distance: "chi2" works in NumPy and JAX. "entropy" keeps the weights positive, and needs NumPy.
    """
    weights = weights / weights.sum()
    if distance == "entropy":
        return _tilted(weights, values, means, ridge)
    centre = weights @ values
    multipliers = _solve(weights, values, centre, ridge, means - centre)
    return weights * (1 + multipliers @ values.T - (multipliers @ centre)[..., None])


def _tilted(given: np.ndarray, values: np.ndarray, means: Any, ridge: Any) -> np.ndarray:
    """Newton's method on the dual, with each step halved until it gains a tenth of what its slope predicts."""
    logs, multipliers = np.log(given), np.zeros(values.shape[1])
    for _ in range(_NEWTON_STEPS):
        weights = np.exp(logs)
        centre, pull = weights @ values, means - ridge * multipliers
        step = _solve(weights, values, centre, ridge, pull - centre)
        moves, gain = values @ step, (pull - centre) @ step
        for length in 0.5 ** np.arange(_HALVINGS):
            log_total = special.logsumexp(logs + length * moves)
            dual_change = log_total - length * step @ (pull - length * ridge * step / 2)
            if dual_change <= _ROUNDING - 0.1 * length * gain:
                break
        logs, multipliers = logs + length * moves - log_total, multipliers + length * step
        if gain < _CONVERGED:
            break
    return special.softmax(logs)


def _solve(weights: Any, values: Any, centre: Any, ridge: Any, misfit: Any) -> Any:
    """(C + diag(ridge))⁻¹ misfit, where C is the covariance of the values about their mean, the `centre`."""
    xp = namespace(weights, values)

    def scatter(centre: Any, rows: Any, weights: Any) -> Any:
        offsets = rows - centre[None]
        offsets *= xp.sqrt(weights)[:, None]  # in place in NumPy, where fresh memory is slow
        return offsets.T @ offsets

    covariance = sum_over_rows(scatter, centre, (values,), weights, len(centre))
    diagonal = ridge + _ROUNDING * covariance.diagonal()
    return linear_algebra(covariance).solve(covariance + diagonal[..., None] * xp.eye(len(centre)), misfit)
