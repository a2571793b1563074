"""Random rules that are unbiased for every function, for any measure that can be drawn from.

A Gaussian gets a spherical–radial rule, and a mixture one rule for each component if there are points enough. Anything
else gets a scrambled net, through `Measure.from_noise`. A transformed measure gets its base's rule, transformed.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from herdjax.measures import Empirical, GaussianMixture, Measure, Mixture
from herdjax.measures.base import mapped
from herdjax.numerics.arrays import namespace
from herdjax.numerics.checks import is_traced, split_key
from herdjax.numerics.float64 import COARSEST_ROUNDING, on_host_unless_traced, returns_float32
from herdjax.numerics.memory import require_memory
from herdjax.rules.affine import from_standard, varying_columns
from herdjax.rules.allocation import distributed, whole_allocation
from herdjax.rules.mixtures import in_components, joined
from herdjax.rules.nets import scrambled_nets
from herdjax.rules.spherical import least_exact_size, spherical_rules

_REPLICATES = 4  # each one more makes the mean worse
_FEWEST_REPLICATES = 3  # with two, Student's factor would widen the interval 6.5 times
_ROUNDED_CONSTANT = 1e-12  # of its value: the spread that rounding can give a constant column


@dataclasses.dataclass(frozen=True)
class RandomRules:
    """Rules of one size, whose average is unbiased and whose spread measures its error."""

    points: Any  # (rules, size, d)
    weights: Any  # (rules, size)
    has_net: bool = False
    indices: Any = None  # the rows that the points are, for a measure of rows


def random_rules(measure: Measure, n: int, key: Any, *, replicated: bool = False) -> RandomRules:
    """One rule of n points, or if `replicated` several with at most n between them, unless one is exact."""
    if any(part.has_scores for part in measure.parts()):
        raise TypeError(
            "A Scored or Density measure cannot be drawn from. For a mean over its draws that uses their scores, call "
            "hj.bq(None, hj.Scored(draws, scores), draws, values); for a plain one, pass hj.Empirical(draws)."
        )
    base = measure.split()[0].simplified()
    require_memory(12 * n * max(measure.dim, base.dim), f"A rule of {n} points", "Ask for fewer points")
    if is_traced(key) and returns_float32() and not is_traced(base) and base.has_exact_moments:
        _require_float32_holds(base)
    if not replicated or _listed(base, n):
        return _rules(measure, n, 1, key)
    if not _is_gaussian(base):
        return _rules(measure, n // _REPLICATES, _REPLICATES, key)
    count = min(n // least_exact_size(int(varying_columns(base).sum())), _REPLICATES)
    if count >= _FEWEST_REPLICATES:
        return _rules(measure, n // (2 * count) * 2, count, key)
    # Smaller rules would lose the exact covariance. Taken as independent, one's pairs mostly overstate its error.
    rule, pairs = _rules(measure, n // 2 * 2, 1, key), n // 2
    return RandomRules(rule.points.reshape(2, pairs, -1).swapaxes(0, 1), pairs * rule.weights.reshape(2, pairs).T)


def _rules(measure: Measure, n: int, count: int, key: Any) -> RandomRules:
    base, transform = measure.split()
    rules = _plain_rules(base.simplified(), n, count, key)
    if transform is None:
        return rules
    points = mapped(measure, transform, rules.points.reshape(-1, base.dim))
    return RandomRules(points.reshape(count, -1, measure.dim), rules.weights, rules.has_net)


def _plain_rules(measure: Measure, n: int, count: int, key: Any) -> RandomRules:
    if listed := _listed(measure, n):
        points, weights = (namespace(each).stack([each[0]] * count) for each in (listed.points, listed.weights))
        return RandomRules(points, weights, indices=listed.indices)
    if _is_gaussian(measure) and n > 1:
        used = varying_columns(measure)
        x, weights = on_host_unless_traced(spherical_rules, key, count, n, int(used.sum()))
        return RandomRules(from_standard(measure, x.reshape(count * n, -1), used).reshape(count, n, -1), weights)
    mixture = distributed(measure)
    if isinstance(mixture, GaussianMixture | Mixture):
        sizes = whole_allocation(mixture, n, least_exact_size(mixture.dim))
        if sizes is not None:
            return _by_component(mixture, sizes, count, key)
    noise = on_host_unless_traced(scrambled_nets, key, count, n, measure.noise_dim)
    if isinstance(measure, Empirical):
        indices, factors = measure.rows_from_noise(noise[:, 0])
        points = measure.take(indices)
    else:
        indices, (points, factors) = None, measure.from_noise(noise)
    return RandomRules(points.reshape(count, n, -1), factors.reshape(count, n) / n, True, indices)


def _by_component(mixture: GaussianMixture | Mixture, sizes: np.ndarray, count: int, key: Any) -> RandomRules:
    components = np.flatnonzero(sizes)
    if isinstance(mixture, Mixture):
        keys = split_key(key, len(sizes))
        rules = [_rules(mixture.components[k], int(sizes[k]), count, keys[k]) for k in components]
        points, weights = joined(mixture, components, [(each.points, each.weights) for each in rules])
        return RandomRules(points, weights, any(each.has_net for each in rules))
    # Components of one size are drawn together, so that hundreds of them compile as a few.
    distinct, members = np.unique(sizes[components], return_counts=True)
    xs, weights = [], []
    for size, many, own in zip(distinct.tolist(), members.tolist(), split_key(key, len(distinct)), strict=True):
        x, w = on_host_unless_traced(spherical_rules, own, count * many, size, mixture.dim)
        xs.append(x.reshape(count, many * size, -1))
        weights.append(w.reshape(count, -1))
    order, xp = np.argsort(sizes, kind="stable"), namespace(xs)
    return RandomRules(*in_components(mixture, np.repeat(order, sizes[order]), xp.hstack(xs), xp.hstack(weights)))


def _is_gaussian(measure: Measure) -> bool:
    return measure.is_affine and bool(measure.normal_columns().all())


def _listed(measure: Measure, n: int) -> RandomRules | None:
    """All its points as one rule, if there are at most n."""
    if isinstance(measure, Empirical):
        if len(measure.points) > n:
            return None
        # f may be undefined at a weightless row. If those cannot be left out, the heaviest row stands in for them.
        rows: Any = np.arange(len(measure.points))
        masses = measure.rule().masses
        if is_traced(masses):
            is_idle = (masses if measure.importance else _ones_if_differentiated(masses)) == 0
            rows = jnp.where(is_idle, masses.argmax(), rows)
        else:
            rows, masses = rows[masses > 0], masses[masses > 0]
        return RandomRules(measure.take(rows)[None], masses[None], indices=rows)
    if not measure.noise_dim or (_is_gaussian(measure) and not varying_columns(measure).any()):
        point = from_standard(measure, np.zeros((1, 0)), np.full(measure.dim, False))
        return RandomRules(point[None], np.ones((1, 1)))
    support = None if is_traced(measure) else measure.support()
    return RandomRules(support.points[None], support.masses[None]) if support and len(support.masses) <= n else None


@jax.custom_jvp
def _ones_if_differentiated(masses: Any) -> Any:
    """The derivative in a row's weight needs f at that row, even if the value does not."""
    return masses


_ones_if_differentiated.defjvp(lambda masses, _: (jnp.ones_like(masses[0]), jnp.zeros_like(masses[0])))


def _require_float32_holds(measure: Measure) -> None:
    """Only for concrete parameters: traced ones are in the caller's precision already, and may collapse harmlessly."""
    mean, variances = measure.moments(xp=np)
    varies = variances > (_ROUNDED_CONSTANT * mean) ** 2
    if (is_lost := varies & (COARSEST_ROUNDING**2 * variances < (2.0**-24 * mean) ** 2)).any():
        raise ValueError(
            "With a traced key the points are float32, which cannot hold a spread of "
            f"{variances[is_lost][0] ** 0.5:.3g} around {mean[is_lost][0]:.9g}. "
            "Centre that input, hold it fixed, or turn on jax_enable_x64."
        )
