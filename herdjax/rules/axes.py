"""Standard coordinates: independent, of mean 0 and variance 1, and each normal or uniform."""

from typing import NamedTuple

import numpy as np
from scipy import special

from herdjax.measures.parametric import HALF_WIDTH

FARTHEST = 5.5  # standard deviations; beyond them lies 4e-8 of a normal's mass
_INSIDE = 1 - 1e-5  # of the half-width, so that float32 does not round a point on to a box's face
_NODES, _MASSES = special.roots_legendre(48)


class Axes(NamedTuple):
    """How many coordinates there are of each kind. The normal ones come first."""

    normal: int
    uniform: int

    @classmethod
    def of(cls, is_normal: np.ndarray) -> "Axes":
        return cls(int(is_normal.sum()), int((~is_normal).sum()))

    @property
    def dim(self) -> int:
        return self.normal + self.uniform

    @property
    def is_normal(self) -> np.ndarray:
        return np.arange(self.dim) < self.normal

    @property
    def bounds(self) -> np.ndarray:
        return np.where(self.is_normal, FARTHEST, HALF_WIDTH * _INSIDE)

    def cdf(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each coordinate's distribution function, and its density."""
        density = np.where(self.is_normal, np.exp(-(x**2) / 2) / (2 * np.pi) ** 0.5, 1 / (2 * HALF_WIDTH))
        return to_cube(x, self.is_normal), density

    def quantiles(self, u: np.ndarray) -> np.ndarray:
        return np.where(self.is_normal, special.ndtri(u), (2 * u - 1) * HALF_WIDTH)

    def bump_means(self, rates: np.ndarray) -> np.ndarray:
        """E exp(−rate · x²), with a row for each rate and a column for each coordinate."""
        uniform = np.exp(-np.outer(rates, (HALF_WIDTH * _NODES) ** 2)) @ _MASSES / 2
        return np.where(self.is_normal, (1 + 2 * rates[:, None]) ** -0.5, uniform[:, None])

    def rbf_means(self, x: np.ndarray, precision: float) -> tuple[np.ndarray, np.ndarray]:
        """E exp(−precision · |x − Y|² / 2) at each row, and the gradient of its log."""
        normal, uniform = np.split(x, [self.normal], axis=1)
        shrunk = precision / (1 + precision)
        means = np.exp(-shrunk * (normal**2).sum(1) / 2 - self.normal * np.log1p(precision) / 2)
        ends = np.stack([HALF_WIDTH + uniform, HALF_WIDTH - uniform]) * (precision / 2) ** 0.5
        factors = np.maximum(special.erf(ends).sum(0), 1e-300) * (np.pi / 2 / precision) ** 0.5
        slopes = np.subtract(*np.exp(-(ends**2))) / factors
        return means * (factors / (2 * HALF_WIDTH)).prod(1), np.hstack([-shrunk * normal, slopes])

    def rbf_norm(self, precision: float) -> float:
        """E exp(−precision · |X − Y|² / 2)."""
        width = HALF_WIDTH * (2 * precision) ** 0.5
        uniform = (np.pi**0.5 * width * special.erf(width) + np.expm1(-(width**2))) / width**2
        return (1 + 2 * precision) ** (-self.normal / 2) * uniform**self.uniform


def to_cube(x: np.ndarray, is_normal: np.ndarray) -> np.ndarray:
    """Each coordinate's distribution function."""
    return np.where(is_normal, special.ndtr(x), 0.5 + x / (2 * HALF_WIDTH))
