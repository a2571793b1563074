"""Maps between the user's inputs and standard coordinates, which are uniform on [0, 1] or standard normal."""

from typing import Any, Protocol

import numpy as np
from scipy import special

from herdjax.measures import Gaussian, Independent, Measure, Uniform

_FARTHEST = 8.0  # normal coordinates beyond this have no probability left in float64
_STEEPEST_END = 20.0  # a quantile function steeper than this at an end is smoother in normal coordinates


class Block(Protocol):
    """Some inputs that are independent of the rest. Both maps take and return (n, dim) arrays."""

    dim: int
    is_normal: bool

    def to_user(self, coordinates: np.ndarray) -> np.ndarray: ...

    def from_user(self, points: np.ndarray) -> np.ndarray: ...


class Box:
    is_normal = False

    def __init__(self, measure: Uniform) -> None:
        self.dim = measure.dim
        self.low, self.high = np.asarray(measure.low, float), np.asarray(measure.high, float)

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.low + coordinates * (self.high - self.low)

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return ((points - self.low) / (self.high - self.low)).clip(0, 1)


class Normal:
    """A Gaussian, through the symmetric root of its correlations, which keeps each coordinate nearest to its input."""

    is_normal = True

    def __init__(self, measure: Gaussian) -> None:
        self.dim = measure.dim
        self.mean, cov = np.asarray(measure.mean, float), np.asarray(measure.cov, float)
        cov = np.diag(cov) if cov.ndim == 1 else cov
        deviations = np.sqrt(cov.diagonal())
        units = np.where(deviations > 0, deviations, 1)
        values, vectors = np.linalg.eigh(cov / np.outer(units, units))
        vectors, roots = vectors[:, values > 1e-12], np.sqrt(values[values > 1e-12])
        self.colour = (vectors * roots) @ vectors.T * deviations
        self.whiten = (vectors / roots) @ vectors.T / units[:, None]

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.mean + coordinates @ self.colour

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return (points - self.mean) @ self.whiten


class Marginal:
    """A one-dimensional SciPy distribution, through its quantile function."""

    dim = 1

    def __init__(self, distribution: Any, label: str) -> None:
        names = ("cdf", "ccdf", "icdf", "iccdf") if hasattr(distribution, "icdf") else ("cdf", "sf", "ppf", "isf")
        if not all(hasattr(distribution, name) for name in names):
            raise TypeError(
                f"{label} must be a one-dimensional SciPy distribution, such as scipy.stats.norm(0, 1), not "
                f"{distribution!r}. Join herdjax measures with hj.Independent, and wrap draws as hj.Empirical(draws)."
            )
        self.below, self.above, self.quantile, self.upper_quantile = (getattr(distribution, name) for name in names)
        self.mass = getattr(distribution, "pmf", np.zeros_like)
        try:
            median = self.quantile(0.5)
        except TypeError:
            raise TypeError(f"{label} lacks its parameters. Give them, as in scipy.stats.gamma(2.0).") from None
        if np.ndim(median):
            raise ValueError(f"{label} has array parameters. Give one distribution for each input.")
        if not np.isfinite(median):
            raise ValueError(f"{label} has invalid parameters: its median is {median}.")
        low, near_low, near_high, high = self.quantile(np.array([0, 1e-4, 1 - 1e-4, 1]))
        steepness = max(near_low - low - bool(self.mass(near_low)), high - near_high) / 1e-4
        self.is_normal = not (np.isfinite(high - low) and steepness <= _STEEPEST_END * (high - low))

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        if not self.is_normal:
            return self.quantile(coordinates)
        tail = special.ndtr(-np.abs(coordinates))
        return np.where(coordinates < 0, self.quantile(tail), self.upper_quantile(tail))

    def from_user(self, points: np.ndarray) -> np.ndarray:
        # A value of a discrete input stands for the middle of its step.
        half = self.mass(points) / 2
        below, above = self.below(points) - half, self.above(points) + half
        if not self.is_normal:
            return below
        return np.where(below < above, special.ndtri(below), -special.ndtri(above)).clip(-_FARTHEST, _FARTHEST)


def blocks_of(measure: Measure) -> list[Block] | None:
    """The measure's independent blocks, if all of them are boxes and Gaussians."""
    parts = [part for part in measure.parts() if type(part) is not Independent]
    if not all(type(part) in (Uniform, Gaussian) for part in parts):
        return None
    return [Box(part) if isinstance(part, Uniform) else Normal(part) for part in parts]  # type: ignore[arg-type]
