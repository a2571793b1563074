"""A word for the user whose kernel has given a bad rule because its lengthscale does not suit the measure."""

import warnings
from typing import Any

import jax
import numpy as np
from scipy.spatial.distance import cdist

from herdjax.kernels import Kernel
from herdjax.kernels.base import Combination
from herdjax.measures import Empirical, Measure, Rows
from herdjax.measures.base import normalised
from herdjax.numerics.checks import is_traced
from herdjax.numerics.moments import Moments

_WRONG_SPREAD = 1.4  # the factor by which a rule's variance must be off, besides being worse than random points'
_STANDARD_ERRORS = 1.0  # of a variance from n random points, which is √(2/n) of its size
_SHORT, _LONG = 0.5, 4.0  # of the advised lengthscale: between them, a bad rule has some other cause
_UNSEEN = 6.0  # lengthscales, at which an RBF has fallen to 1e-8
_TINY = 0.02  # of the advised lengthscale: below it, `_sees_nothing` is tried
_PROBES, _FEWEST_POINTS = 8, 16  # points whose neighbours are sought, and the smallest rule worth testing


def warn_if_misscaled(kernel: Kernel | None, measure: Measure, points: Any, weights: Any, stacklevel: int = 3) -> None:
    """Warn if the lengthscale is far from the measure's spread, and this rule has suffered for it.

    It runs in NumPy, and is silent under a trace, for None, and for kernels that have no lengthscale.
    """
    if kernel is None or is_traced((kernel, measure, points, weights)) or not _is_on_host(measure):
        return
    scales, truth = _lengthscales(kernel, measure.dim), _moments(measure)
    varies, points = truth.deviations(np) > 0, np.asarray(points, float)
    if not (scales and varies.any()):
        return
    # The advice is σ√d for each coordinate that varies.
    advised = np.where(varies, truth.deviations(np) * varies.sum() ** 0.5, 1)
    shortest, longest = np.min(scales, 0), np.max(scales, 0)
    is_short, is_long = varies & (longest < _SHORT * advised), varies & (shortest > _LONG * advised)
    harm = None
    if (varies & (longest < _TINY * advised)).any() and _sees_nothing(measure, points, longest):
        harm = (
            "too short for this measure: no two candidates see each other, so the points may be much worse than "
            "random ones"
        )
    elif (is_short | is_long).any() and not measure.has_scores:  # with scores, the rows need not follow the density
        # Each coordinate's variance under the rule, over that under the measure.
        shares = np.asarray(weights, float) @ (points - truth.mean) ** 2 / np.where(varies, truth.spread, 1)
        worst = np.where(varies, np.abs(shares - 1), 0).argmax()
        # The greatest of many errors is larger, by chance alone.
        by_chance = (_STANDARD_ERRORS + np.log(varies.sum()) ** 0.5) * (2 / len(points)) ** 0.5
        if abs(shares[worst] - 1) > by_chance and not 1 / _WRONG_SPREAD < shares[worst] < _WRONG_SPREAD:
            fault = "long" if is_long[worst] or not is_short.any() else "short"
            harm = (
                f"too {fault} for this measure: the rule has {shares[worst]:.1%} of the variance of coordinate {worst}"
            )
    if harm:
        each = np.array2string(advised, separator=", ", threshold=12, formatter={"all": "{:.3g}".format})
        shown = f"{advised[0]:.3g}" if np.allclose(advised, advised[0], rtol=0.2, atol=0) else each
        message = f"The lengthscale is {harm}. Use lengthscale={shown}, or None for a kernel scaled to the measure."
        warnings.warn(message, stacklevel=stacklevel)


def _is_on_host(measure: Measure) -> bool:
    """Whether its moments can be had without compiling or gathering."""
    is_here = all(getattr(leaf, "is_fully_replicated", True) for leaf in jax.tree.leaves(measure))
    return is_here and (isinstance(measure, Rows) or measure.has_exact_moments)


def _moments(measure: Measure) -> Moments:
    """Those of float32 rows are found to float32's precision, which needs no float64 copy of them."""
    if not isinstance(measure, Empirical) or measure.points.dtype != np.float32:
        return measure.moments(xp=np)
    rows, masses = np.asarray(measure.points), np.asarray(1.0 if measure.weights is None else measure.weights, float)
    masses = normalised(np.broadcast_to(masses, len(rows)))
    mean = np.einsum("i,ij->j", masses, rows)
    offsets = rows - mean.astype(np.float32)
    return Moments(mean, np.einsum("i,ij,ij->j", masses, offsets, offsets))


def _lengthscales(kernel: Kernel, dim: int) -> list[np.ndarray]:
    """That of each term, or none unless all have one."""
    if not isinstance(kernel, Combination):
        return [np.full(dim, np.asarray(kernel.lengthscale, float))] if hasattr(kernel, "lengthscale") else []
    each = [_lengthscales(term, dim) for _, term in kernel.terms()]
    return [scale for scales in each for scale in scales] if all(each) else []


def _sees_nothing(measure: Measure, points: np.ndarray, lengthscale: np.ndarray) -> bool:
    """Whether the first few points are out of reach of every other row, or of every other point."""
    others = np.asarray(measure.points, float) if isinstance(measure, Rows) else points
    distances = cdist(points[:_PROBES] / lengthscale, others / lengthscale)
    if isinstance(measure, Rows):  # each point is a row, to rounding, and may have copies
        distances = distances[distances > distances.min(1, keepdims=True)]
    elif len(points) < _FEWEST_POINTS:
        return False
    return bool(np.isfinite(nearest := distances.min(where=distances > 0, initial=np.inf)) and nearest > _UNSEEN)
