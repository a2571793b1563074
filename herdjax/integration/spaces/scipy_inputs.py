"""What SciPy's frozen distributions do not say of themselves: that they have no width, and some discrete quantiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

_LARGEST_STEP = 2.0**53  # floats hold every integer up to here


class Functions(NamedTuple):
    below: Callable[[Any], Any]
    above: Callable[[Any], Any]
    quantile: Callable[[Any], Any]
    upper_quantile: Callable[[Any], Any]


def functions_of(distribution: Any) -> Functions | None:
    """Of a one-dimensional distribution, frozen or of the newer kind."""
    names = ("cdf", "ccdf", "icdf", "iccdf") if hasattr(distribution, "icdf") else ("cdf", "sf", "ppf", "isf")
    if not all(hasattr(distribution, name) for name in names):
        return None
    functions, given = Functions(*(getattr(distribution, name) for name in names)), _parameters(distribution)
    if not (given and hasattr(distribution, "pmf") and np.isposinf(distribution.support()[1])):
        return functions
    levels = _UnboundedLevels(distribution, given)
    return Functions(levels.below, levels.above, levels.quantile, levels.upper_quantile)


class _UnboundedLevels(NamedTuple):
    """SciPy's own search for a quantile of such a distribution can fall between two integers, and raise."""

    distribution: Any
    given: dict[str, float]

    def below(self, x: Any) -> Any:
        return 1 - self.above(x) if self.distribution.dist.name == "zipf" else self.distribution.cdf(x)

    def above(self, x: Any) -> Any:
        if self.distribution.dist.name != "zipf":
            return self.distribution.sf(x)
        # SciPy would add up every level, and there can be 10²⁰.
        power, first = self.given["a"], np.floor(x - self.given["loc"]).clip(0) + 1
        return special.zeta(power, first) / special.zeta(power)

    def quantile(self, q: Any) -> Any:
        inner = np.where(q % 1 == 0, 0.5, q)  # 0 and 1 need no search
        found = _first_level(lambda x: self.below(x) >= inner, self.given["loc"], np.shape(q))
        return np.where(q == 0, self.distribution.support()[0] - 1, np.where(q == 1, np.inf, found))[()]

    def upper_quantile(self, q: Any) -> Any:
        return _first_level(lambda x: self.above(x) <= q, self.given["loc"], np.shape(q))


def constant_of(distribution: Any) -> float | None:
    """The one value of a continuous distribution of zero width, which SciPy takes for invalid."""
    given = _parameters(distribution)
    if not given or hasattr(distribution, "pmf"):
        return None
    if given["scale"] == 0:
        return given["loc"]
    if given["scale"] > 0 and distribution.dist.name == "lognorm" and given["s"] == 0:
        return given["loc"] + given["scale"]
    if given["scale"] > 0 and distribution.dist.name in ("loguniform", "reciprocal") and given["a"] == given["b"] > 0:
        return given["loc"] + given["scale"] * given["a"]
    return None


def _parameters(distribution: Any) -> dict[str, float]:
    """Those of a frozen distribution by name, if each is one number."""
    if not hasattr(getattr(distribution, "dist", None), "shapes"):
        return {}
    names = [*(distribution.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    given = {"loc": 0, "scale": 1} | dict(zip(names, distribution.args, strict=False)) | distribution.kwds
    return {} if any(map(np.ndim, given.values())) else {name: float(value) for name, value in given.items()}


def _first_level(is_past: Callable[[np.ndarray], np.ndarray], origin: float, shape: tuple[int, ...]) -> np.ndarray:
    """By bisection, the least of origin + k, for integer k, from which on `is_past` holds."""
    low, high = np.full(shape, -1.0), np.full(shape, 1.0)
    while (is_short := ~is_past(origin + high) & (high < _LARGEST_STEP)).any():
        high = np.where(is_short, 2 * high, high)
    while (is_short := is_past(origin + low) & (-low < _LARGEST_STEP)).any():
        low = np.where(is_short, 2 * low, low)
    while (high - low > 1).any():
        middle = np.ceil((low + high) / 2)
        has_passed = is_past(origin + middle) | (middle == high)
        low, high = np.where(has_passed, low, middle), np.where(has_passed, middle, high)
    return origin + high
