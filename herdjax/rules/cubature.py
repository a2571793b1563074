"""The public call, which picks the kind of rule that a measure allows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.compression import compress
from herdjax.embeddings.moments import moments
from herdjax.integration.spaces import NativeSpace, space_for
from herdjax.integration.spaces.dependent import Native, on_host
from herdjax.integration.spaces.summaries import support_of
from herdjax.kernels import Kernel
from herdjax.measures import Density, Empirical, GaussianMixture, Measure, Mixture, Scored
from herdjax.numerics.checks import as_count, as_key, is_traced, require_valid
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.rule import Rule
from herdjax.rules.affine import affine_rule, is_affine
from herdjax.rules.mapped import mapped_rule, space_rule
from herdjax.rules.matching import Chart, matched
from herdjax.rules.mixtures import allocation, gaussian_mixture_rule, mixture_rule
from herdjax.selection import sbq


def cubature(measure: Any, n: int, *, key: Array | None = None) -> Rule:
    """n points inside the support, with non-negative weights, and the exact mean and covariance where n allows.

    For a Gaussian or a box that is from d + 1 points on, and from 2d on every odd function about the centre is exact
    too. Their parameters may be traced: the standard rule is built once, and each call then costs one affine map.
    A measure with no more than n distinct points gives just those.

    Args:
        measure: A herdjax measure, or anything else that `integrate` takes: SciPy distributions alone or in a list or
            dict, with constants and herdjax measures among them, or a `Copula`. The points are in the user's units,
            and for a dict their columns are in its order.
        n: How many points.
        key: Shuffles and reflects the rule's axes, which gives another rule as good. Without one, every call gives
            the same rule.
    """
    if isinstance(measure, Kernel):
        raise TypeError("cubature takes no kernel: call hj.cubature(measure, n), or hj.sbq(kernel, measure, n).")
    n, key = as_count(n), None if key is None else as_key(key)
    if isinstance(measure, Measure):
        require_valid(measure)
        return _rule(measure.simplified(), n, key)
    if is_traced((measure, key)):
        raise TypeError(
            "A list or dict of inputs, or a SciPy distribution, is read on the host, so neither it nor the key can be "
            "traced. Join traced herdjax measures with hj.Independent."
        )
    with eager_float64():
        space = space_for(measure)
        if isinstance(space, NativeSpace) and [type(block) for block in space.inputs.blocks] == [Native]:
            rule = _rule(space.given, n, key)
            rows, weights = np.array(rule.points), np.array(rule.weights)
        elif (support := space.support) is not None and len(support.masses) <= n:
            rows, weights = space.to_user(support.coordinates), support.masses
        else:
            rows, weights = space_rule(space, n, key)
    return Rule(space.layout.filled(rows), weights, "simplex")


def _rule(measure: Measure, n: int, key: Any) -> Rule:
    if is_affine(measure):
        return affine_rule(measure, n, key)
    if isinstance(measure, Empirical | Scored):
        return _rows(measure, n, key)
    if isinstance(measure, Density):
        return sbq(None, measure, n, key=key, weighting="simplex")
    if isinstance(measure, GaussianMixture | Mixture) and (sizes := allocation(measure, n)) is not None:
        if isinstance(measure, GaussianMixture):
            return gaussian_mixture_rule(measure, sizes, key)
        return mixture_rule(measure, sizes, lambda component, size: _rule(component, size, key))
    if not is_traced((measure, key)) and (support := support_of(on_host(measure))) and len(support.masses) <= n:
        return Rule(*support, "simplex")
    return mapped_rule(measure, n, key)


def _rows(measure: Empirical | Scored, n: int, key: Any) -> Rule:
    summary = compress(measure, n, key=key)
    if is_traced((measure, key)):
        return Rule(jnp.asarray(measure.points)[summary.indices], summary.weights, "simplex", summary.indices)
    indices, weights = jax.tree.map(np.array, (summary.indices, summary.weights))
    indices, weights = indices[weights > 0], weights[weights > 0].astype(float)
    points, weights = np.asarray(measure.points, float)[indices], weights / weights.sum()
    if isinstance(measure, Empirical) and len(points) > measure.dim:
        fixed = Chart(lambda rows: rows, np.empty(0), [])
        weights = matched(fixed, points, weights, *moments(measure, full=True, xp=np))[1]
    return Rule(points, weights, "simplex", indices)
