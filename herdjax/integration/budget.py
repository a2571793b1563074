"""The error budget that every answer of a study has. Its parts are standard deviations that add in quadrature.

| model    | The posterior's own spread, within each model and between them |
| misfit   | What the leave-one-out residuals add: the jackknife, and what one run alone has found |
| unseen   | From mass that has no result: levels never tried, gaps, and regions where runs fail |
| sampling | From taking the answer over a finite sample, and from rounding |
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from herdjax.quadrature import Estimate
from herdjax.runs.complex import Parts

PARTS = "model", "misfit", "unseen", "sampling"
Z = NormalDist().inv_cdf(0.975)  # standard deviations in half of a 95% interval
TINY = 1e-300  # keeps a divisor off zero
ROUNDING = 1e-9  # of an output's standard deviation: the least error that rounding in a Gram matrix leaves


class Answer(NamedTuple):
    mean: np.ndarray
    errors: np.ndarray  # with a first axis for the `PARTS`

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
        return self._make(np.where(condition, own, rest) for own, rest in zip(self, other, strict=True))


def estimate_of(answer: Answer, shaped: Callable[[Any], Any], parts: Parts | None = None) -> Estimate:
    """In the user's containers. `parts` joins the columns of complex outputs."""
    mean, errors = answer if parts is None else (parts.mean(answer.mean), parts.std(answer.errors))
    return Estimate.from_errors(shaped(mean), dict(zip(PARTS, map(shaped, errors), strict=True)))
