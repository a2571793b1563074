"""The functions of a one-dimensional SciPy distribution, mended where SciPy's own are slow or wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from herdjax.numerics.quantile_table import QuantileTable

_LARGEST_STEP = 2.0**53  # floats hold every integer up to here
_NEWER_PARAMETERS = {"Normal": "mu sigma", "StandardNormal": "", "Uniform": "a b", "Logistic": "", "Binomial": "n p"}


class Functions(NamedTuple):
    below: Callable[[Any], Any]
    above: Callable[[Any], Any]
    quantile: Callable[[Any], Any]
    upper_quantile: Callable[[Any], Any]
    mass: Callable[[Any], Any] = np.zeros_like
    table: QuantileTable | None = None  # for quantiles that SciPy would search for one at a time
    has_moments: bool = True  # False if SciPy would integrate those quantiles for them

    def at_deviates(self, deviates: np.ndarray) -> np.ndarray:
        """Quantiles, each from the nearer tail so as to keep its digits."""
        if self.table:
            return self.table(deviates)
        points, is_low, tails = np.empty(deviates.shape), deviates < 0, special.ndtr(-np.abs(deviates))
        for side, quantile in (is_low, self.quantile), (~is_low, self.upper_quantile):
            if side.any():
                points[side] = quantile(tails[side])
        return points


def functions_of(distribution: Any, name: str, *, mended: bool = True) -> Functions:
    """Of a frozen distribution or one of the newer kind, with its parameters checked. Fingerprints mend nothing."""
    from scipy import stats  # slow to import

    is_newer, family = hasattr(distribution, "icdf"), getattr(distribution, "dist", distribution)
    names = ("cdf", "ccdf", "icdf", "iccdf") if is_newer else ("cdf", "sf", "ppf", "isf")
    functions = Functions(*(getattr(distribution, each) for each in names))
    if isinstance(family, stats.rv_discrete) and family is not distribution:
        functions = _Levels(family, mended, **parameters_of(distribution)).functions()
    try:
        median = functions.quantile(0.5)
    except TypeError:
        raise TypeError(f"{name} lacks its parameters. Give them, as in scipy.stats.gamma(2.0).") from None
    if np.ndim(median):
        raise ValueError(f"{name} has array parameters. Give one distribution for each input.")
    if not np.isfinite(median):
        raise ValueError(f"{name} has invalid parameters: its median is {median}. For a constant, give a number.")
    # All the newer distributions have a pmf, but a continuous one's may never return.
    if hasattr(distribution, "pmf") and not (is_newer and np.isfinite(distribution.pdf(median))):
        return functions._replace(mass=distribution.pmf) if functions.mass is np.zeros_like else functions

    def lacks(*methods: str) -> bool:
        return all(getattr(type(family), each, None) is getattr(stats.rv_continuous, each) for each in methods)

    if not (mended and (lacks("_ppf") or isinstance(distribution, stats.Mixture))):
        return functions
    table = QuantileTable(*functions[:2], functions.quantile(np.array([0.25, 0.5, 0.75])), distribution.support())
    return functions._replace(table=table, has_moments=not lacks("_stats", "_munp"))


class _Levels:
    """A frozen discrete distribution. SciPy misses a level where subtracting `loc` rounds, and its search for a
    quantile of an unbounded one can fall between two integers, and raise.
    """

    def __init__(self, family: Any, snaps: bool, /, loc: Any, scale: Any, **shapes: Any) -> None:
        self.family, self.snaps, self.loc, self.shapes = family, snaps, loc, shapes

    def functions(self) -> Functions:
        is_unbounded = np.array_equal(self.family.support(**self.shapes)[1], np.inf) and not np.ndim(self.loc)
        if is_unbounded and not any(map(np.ndim, self.shapes.values())):
            return Functions(self.below, self.above, self.quantile, self.upper_quantile, self.mass)
        quantiles = (partial(each, **self.shapes, loc=self.loc) for each in (self.family.ppf, self.family.isf))
        return Functions(self.below, self.above, next(quantiles), next(quantiles), self.mass)

    def mass(self, x: Any) -> Any:
        return self.family.pmf(self._unshifted(x), **self.shapes)

    def below(self, x: Any) -> Any:
        return 1 - self.above(x) if self.family.name == "zipf" else self.family.cdf(self._unshifted(x), **self.shapes)

    def above(self, x: Any) -> Any:
        if self.family.name != "zipf":
            return self.family.sf(self._unshifted(x), **self.shapes)
        # SciPy would add up every level, and there can be 10²⁰.
        return special.zeta(self.shapes["a"], np.floor(self._unshifted(x)).clip(0) + 1) / special.zeta(self.shapes["a"])

    def quantile(self, q: Any) -> Any:
        inner = np.where(q % 1 == 0, 0.5, q)  # 0 and 1 need no search
        found = _first_level(lambda x: self.below(x) >= inner, self.loc, np.shape(q))
        lowest = self.family.support(**self.shapes)[0] + self.loc
        return np.where(q == 0, lowest - 1, np.where(q == 1, np.inf, found))[()]

    def upper_quantile(self, q: Any) -> Any:
        return _first_level(lambda x: self.above(x) <= q, self.loc, np.shape(q))

    def _unshifted(self, x: Any) -> Any:
        k, listed = np.subtract(x, self.loc), getattr(self.family, "xk", None)
        nearest = k.round() if listed is None else listed[np.searchsorted((listed[1:] + listed[:-1]) / 2, k)]
        return np.where(self.snaps & (nearest + self.loc == x), nearest, k)


def constant_of(distribution: Any) -> float | None:
    """The one value of a continuous distribution of zero width, which SciPy takes for invalid."""
    given = parameters_of(distribution)
    if not given or hasattr(distribution, "pmf") or any(map(np.ndim, given.values())):
        return None
    if given["scale"] == 0:
        return given["loc"]
    if given["scale"] > 0 and distribution.dist.name == "lognorm" and given["s"] == 0:
        return given["loc"] + given["scale"]
    if given["scale"] > 0 and distribution.dist.name in ("loguniform", "reciprocal") and given["a"] == given["b"] > 0:
        return given["loc"] + given["scale"] * given["a"]
    return None


def parameters_of(distribution: Any) -> dict[str, Any]:
    """Those of a frozen distribution by name, as floats or lists of them."""
    if not hasattr(getattr(distribution, "dist", None), "shapes"):
        return {}
    names = [*(distribution.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    given = {"loc": 0, "scale": 1} | dict(zip(names, distribution.args, strict=False)) | distribution.kwds
    return {name: np.asarray(value, float).tolist() for name, value in given.items()}


def describe_distribution(distribution: Any) -> Any:
    """As JSON, or None unless it is one of SciPy's own."""
    from scipy import stats

    name = getattr(getattr(distribution, "dist", None), "name", type(distribution).__name__)
    if name in _NEWER_PARAMETERS and type(distribution).__module__.startswith("scipy."):
        keywords = {each: float(getattr(distribution, each)) for each in _NEWER_PARAMETERS[name].split()}
        return {"scipy": name.removeprefix("Standard"), "args": [], "keywords": keywords}
    if not (given := parameters_of(distribution)) or type(distribution.dist) is not type(getattr(stats, name, None)):
        return None
    is_discrete = hasattr(distribution, "pmf")
    return {"scipy": name, "args": [], "keywords": {k: v for k, v in given.items() if k != "scale" or not is_discrete}}


def rebuild_distribution(description: Any) -> Any:
    from scipy import stats

    family = getattr(stats, name := description["scipy"], None)
    if not (isinstance(family, stats.rv_continuous | stats.rv_discrete) or (family and name in _NEWER_PARAMETERS)):
        raise ValueError(f"scipy.stats has no distribution {name!r}. Pass the measure to load.")
    return family(*description["args"], **description["keywords"])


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
