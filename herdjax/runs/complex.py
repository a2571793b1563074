"""Complex outputs as the real columns that models take."""

from typing import Any, NamedTuple, Self

import numpy as np


class Parts(NamedTuple):
    """Each output's real part, or its imaginary part if it has no other. Then the imaginary parts that remain.

    A part that has always been zero gets no column, or it would bring the error bar of an output that never varied.
    """

    is_imaginary: np.ndarray  # for each output
    has_both: np.ndarray  # the indices of the outputs with two columns
    is_complex: bool

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        has_real, has_imaginary = np.array([values.real.any(0), values.imag.any(0)])
        return cls(has_imaginary & ~has_real, np.flatnonzero(has_real & has_imaginary), np.iscomplexobj(values))

    def split(self, values: np.ndarray) -> np.ndarray:
        if not self.is_complex:
            return values
        return np.hstack([np.where(self.is_imaginary, values.imag, values.real), values.imag[:, self.has_both]])

    def mean(self, columns: Any) -> Any:
        """The outputs from their columns, which lie along the last axis."""
        if not self.is_complex:
            return columns
        first, second = self._pairs(columns)
        return first * np.where(self.is_imaginary, 1j, 1) + 1j * second

    def std(self, columns: Any) -> Any:
        """The root mean square of the modulus of each output's error, from the same of its columns."""
        xp = columns.__array_namespace__()
        return xp.hypot(*self._pairs(columns)) if self.is_complex else columns

    def _pairs(self, columns: Any) -> tuple[Any, Any]:
        count = len(self.is_imaginary)
        second = np.zeros(count, int)
        second[self.has_both] = count + np.arange(len(self.has_both))
        return columns[..., :count], columns.__array_namespace__().where(second > 0, columns[..., second], 0)
