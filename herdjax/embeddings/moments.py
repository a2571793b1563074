"""A measure's mean and covariance, in NumPy on the host or in JAX inside compiled code."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from herdjax.measures import Dirac, Empirical, Gaussian, GaussianMixture, Independent, Measure, Mixture, Rows, Uniform
from herdjax.numerics.checks import as_key

BUILT_IN: tuple[Any, ...] = (Dirac, Empirical, Gaussian, GaussianMixture, Independent, Mixture, Uniform)
_DRAWS = 4096  # that stand in for a measure of a user's own type
_ROUNDING = 1e-14  # of a constant's size: the standard deviation that summing may give it


class Moments(NamedTuple):
    mean: Any
    spread: Any  # the variances, or the covariance matrix

    def deviations(self, xp: Any = jnp) -> Any:
        """Standard deviations, exactly zero for a constant coordinate."""
        deviations = xp.sqrt(self.spread if self.spread.ndim == 1 else xp.diagonal(self.spread))
        return xp.where(deviations > _ROUNDING * xp.abs(self.mean), deviations, 0)


def is_built_in(measure: Measure) -> bool:
    return all(type(part) in BUILT_IN for part in measure.parts())


def moments(measure: Any, *, full: bool = False, xp: Any = jnp) -> Moments:
    """With the whole covariance matrix if `full`. For `Scored` and `Density`, those of the rows."""

    def floats(values: Any) -> Any:
        return xp.asarray(values, float)

    kind = type(measure)
    if kind is Gaussian:
        return Moments(floats(measure.mean), _shaped(floats(measure.cov), full, xp))
    if kind is Uniform:
        low, high = floats(measure.low), floats(measure.high)
        return Moments((low + high) / 2, _shaped((high - low) ** 2 / 12, full, xp))
    if kind is Dirac:
        return pooled(floats(measure.point)[None], None, full=full, xp=xp)
    if isinstance(measure, Rows):
        return pooled(floats(measure.points), measure.weights, full=full, xp=xp)
    if kind is Independent:
        means, spreads = zip(*(moments(factor, full=full, xp=xp) for factor in measure.factors), strict=True)
        if not full:
            return Moments(xp.concatenate(means), xp.concatenate(spreads))
        stops = np.cumsum([len(mean) for mean in means])
        rows = [xp.pad(s, ((0, 0), (stop - len(s), stops[-1] - stop))) for s, stop in zip(spreads, stops, strict=True)]
        return Moments(xp.concatenate(means), xp.concatenate(rows))
    if kind in (GaussianMixture, Mixture):
        centres, within = components(measure, full=full, xp=xp)
        mean, between = pooled(centres, measure.weights, full=full, xp=xp)
        return Moments(mean, between + within)
    return pooled(floats(measure.draw(jnp.asarray(as_key(None)), _DRAWS)), None, full=full, xp=xp)


def components(mixture: Any, *, full: bool = False, xp: Any = jnp) -> tuple[Any, Any]:
    """The mean of each of a mixture's components, and their average spread."""
    if type(mixture) is GaussianMixture:
        means, spreads = xp.asarray(mixture.means, float), xp.asarray(mixture.covs, float)
    else:
        each = [moments(component, full=full, xp=xp) for component in mixture.components]
        means, spreads = (xp.stack(values) for values in zip(*each, strict=True))
    weights = xp.asarray(mixture.weights, float)
    return means, _shaped(xp.tensordot(weights / weights.sum(), spreads, 1), full, xp)


def pooled(rows: Any, weights: Any, *, full: bool = False, xp: Any = jnp) -> Moments:
    """Those of weighted rows."""
    masses = xp.ones_like(rows[:, 0]) if weights is None else xp.asarray(weights, float)
    masses = masses / masses.sum()
    mean = masses @ rows
    mean = mean + masses @ (rows - mean[None])  # a second pass makes a constant's mean exact
    offsets = rows - mean[None]
    return Moments(mean, (offsets * masses[:, None]).T @ offsets if full else masses @ offsets**2)


def _shaped(spread: Any, full: bool, xp: Any) -> Any:
    return spread if (spread.ndim == 2) == full else xp.diag(spread)
