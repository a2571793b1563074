"""The public call, which picks the kind of rule that a measure allows."""

from typing import Any

import numpy as np

from herdjax.kernels import Kernel
from herdjax.measures import Density, Empirical, GaussianMixture, Measure, Mixture, Scored, as_measure
from herdjax.measures.base import mapped
from herdjax.measures.charts import Affine
from herdjax.measures.coordinates import Coordinates
from herdjax.measures.samples import as_rows
from herdjax.numerics.checks import Key, as_count, as_key, is_traced
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.rule import Rule
from herdjax.rules.affine import affine_rule, with_traced_parts_mapped
from herdjax.rules.allocation import allocation, distributed, heavy_and_light
from herdjax.rules.mapped import matched_rule, traced_rule
from herdjax.rules.mixtures import gaussian_mixture_rule, mixture_rule
from herdjax.rules.selected import chosen_rows, or_selected, scored_draws, selected_points

_MOST_SELECTED = 512  # points, since selecting them costs O(n³)
# With more components than this, in few dimensions and with few points each, selection may be tens of times better.
_FEW_COMPONENTS, _FEW_DIMENSIONS, _FEW_PER_DIMENSION = 4, 10, 8


def cubature(measure: Any, n: int, *, key: Key = None) -> Rule:
    """n points inside the support, with non-negative weights, and the exact mean and covariance where n allows.

    For a Gaussian or a box that is from d + 1 points on, and from 2d on every odd function about the centre is exact
    too. Their parameters may be traced: the standard rule is built once, and each call then costs one affine map.
    For other traced measures and for a `Transformed`, the moments are only approximate.
    A measure with no more than n distinct points gives just those.

    Args:
        measure: Any measure. The points are in the user's units, and for a dict their columns are in its order.
        n: How many points.
        key: Shuffles and reflects the rule's axes, which gives another rule as good. Without one, every call gives
            the same rule.
    """
    if isinstance(measure, Kernel):
        raise TypeError("cubature takes no kernel: call hj.cubature(measure, n), or hj.sbq(kernel, measure, n).")
    n, key = as_count(n), None if key is None else as_key(key)
    return _rule(as_measure(measure), n, key)


def _is_crowded(mixture: GaussianMixture, sizes: np.ndarray, key: Any) -> bool:
    used, dim = sizes[sizes > 0], mixture.dim
    is_affordable = used.sum() <= _MOST_SELECTED and dim <= _FEW_DIMENSIONS and not is_traced((mixture, key))
    return bool(is_affordable and len(used) > _FEW_COMPONENTS and np.median(used) < _FEW_PER_DIMENSION * dim)


def _rule(measure: Measure, n: int, key: Any) -> Rule:
    if measure.is_foreign and is_traced(measure) and not measure.simplified().is_affine:
        measure = with_traced_parts_mapped(measure)  # so that the other inputs' moments can be matched on the host
    (base, transform), traced = measure.split() if measure.is_foreign else (measure, None), is_traced((measure, key))
    if transform and (traced or not measure.has_exact_moments):
        rule = _rule(base, n, key)
        return Rule(mapped(measure, transform, rule.points), rule.weights, "simplex")
    if measure.is_foreign and not traced:
        return _on_host(measure, n, key)
    measure = as_rows(measure.simplified()) if measure.is_foreign else measure.simplified()
    if measure.is_affine:
        return affine_rule(measure, n, key)
    if isinstance(measure, Empirical | Scored):
        return chosen_rows(measure, n, key)
    if isinstance(measure, Density):
        return chosen_rows(scored_draws(measure, n), n, key)
    mixture = distributed(measure)
    if isinstance(mixture, GaussianMixture | Mixture):
        sizes = allocation(mixture, n)
        mixture, sizes = heavy_and_light(mixture, sizes, n) or (mixture, sizes)
        if sizes is not None:
            if isinstance(mixture, GaussianMixture):
                rule = gaussian_mixture_rule(mixture, sizes, key)
                return or_selected(rule, mixture, key) if _is_crowded(mixture, sizes, key) else rule
            return mixture_rule(mixture, sizes, lambda component, size: _rule(component, size, key))
    if isinstance(measure, GaussianMixture) and n <= _MOST_SELECTED:
        return selected_points(measure, n, key)
    return traced_rule(as_rows(measure), n, key) if traced else _on_host(measure, n, key)


def _on_host(measure: Measure, n: int, key: Any) -> Rule:
    with eager_float64():
        space = Coordinates(measure)
        chart, *others = space.charts
        if measure.is_foreign and not others and isinstance(chart, Affine) and chart.measure:
            rule = _rule(chart.measure, n, key)  # a density estimate, or a mixture or rows beside constants
            rows, weights = chart.to_user(np.array(rule.points)), np.array(rule.weights)
        elif (support := space.support) is not None and len(support.masses) <= n:
            rows, weights = space.to_user(support.points), support.masses
        else:
            rows, weights = matched_rule(space, n, key)
    return Rule(space.layout.filled(rows), weights, "simplex")
