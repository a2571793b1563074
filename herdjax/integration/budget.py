"""The error budget that every answer of a study has. Its parts are standard deviations that add in quadrature.

| model    | The posterior's own spread, counted twice |
| misfit   | What the leave-one-out residuals add: `misfit_error`, `lone_run_error`, and for events `Smearing` |
| unseen   | From mass that has no result: levels never tried, gaps, and regions where runs fail |
| sampling | From taking the answer over a finite sample, and from rounding |
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from herdjax.measures.charts import EDGE
from herdjax.quadrature import Estimate
from herdjax.runs.complex import Parts

PARTS = "model", "misfit", "unseen", "sampling"
Z = NormalDist().inv_cdf(0.975)  # standard deviations in half of a 95% interval
ROUNDING = 1e-9  # of an output's standard deviation: the least error that rounding in a Gram matrix leaves
UNIFORM_DEVIATION = 12**-0.5  # of a number that may lie anywhere between 0 and 1
_JACKKNIFE_WEIGHT = 2  # at 1, twice as many runs on rough integrands are over five standard deviations off


class Answer(NamedTuple):
    """Some numbers and the parts of their errors, as arrays of NumPy or, under a trace, of JAX."""

    mean: Any
    errors: Any  # with a first axis for the `PARTS`

    @classmethod
    def of(cls, mean: Any, model: Any = 0.0, misfit: Any = 0.0, unseen: Any = 0.0, sampling: Any = 0.0) -> Self:
        table = np.array(np.broadcast_arrays(mean, model, misfit, unseen, sampling), float)
        return cls(table[0], np.abs(table[1:]))

    @property
    def std(self) -> np.ndarray:
        return np.hypot.reduce(self.errors)

    def widened(self, **parts: Any) -> Self:
        return self._replace(errors=np.hypot(self.errors, self.of(self.mean, **parts).errors))

    def where(self, condition: Any, other: Self) -> Self:
        """This answer where the condition holds, and elsewhere the other."""
        return type(self)(np.where(condition, self.mean, other.mean), np.where(condition, self.errors, other.errors))


def misfit_error(model: Any, jackknife: Any) -> np.ndarray:
    """What leave-one-out residuals add to the error s that a `model` claims, once that has been counted twice.

    s is too small, since the model's parameters and its points were chosen to suit it. The jackknife's error,
    j = √Σ (wᵢeᵢ)² for weights w and residuals e, needs no model to be right. But it takes the runs for random draws,
    and so is too large. The whole variance is s² + s · max(s, 2j), whose second term is their geometric mean squared.
    """
    return np.sqrt(model) * np.sqrt(np.maximum(_JACKKNIFE_WEIGHT * jackknife - model, 0))


def lone_run_error(cells: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """The error in a mean from regions that only one run has touched, given its terms' leave-one-out residuals.

    A model gives a point in a tail little weight. But a value that the others did not predict may hold over any mass
    up to a run's share 1/n, whose standard deviation is 1/(√12 n), unless that is several times its own cell.
    """
    terms = np.abs(residuals) * np.minimum(UNIFORM_DEVIATION / len(cells), 3 * (cells + EDGE))
    # Where one stands alone the model gives it next to no weight, so the mean of that mass is missing too.
    second, first = np.sort(terms)[:, -2:].T
    return np.hypot(np.hypot.reduce(terms, axis=1), np.sqrt(2 * (first - second)) * np.sqrt(first + second))


def estimate_of(answer: Answer, shaped: Callable[[Any], Any], parts: Parts | None = None) -> Estimate:
    """In the user's containers. `parts` joins the columns of complex outputs."""
    mean, errors = answer if parts is None else (parts.mean(answer.mean), parts.std(answer.errors))
    return Estimate.from_errors(shaped(mean), dict(zip(PARTS, map(shaped, errors), strict=True)))
