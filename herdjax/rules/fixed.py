"""The rule that needs no key: which kind a measure allows."""

import numpy as np

from herdjax.measures import Density, Empirical, GaussianMixture, Measure, Mixture, Scored
from herdjax.measures.base import mapped
from herdjax.measures.charts import Affine
from herdjax.measures.coordinates import Coordinates
from herdjax.measures.samples import as_rows
from herdjax.numerics.checks import is_traced
from herdjax.numerics.float64 import returns_float32
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.rule import Rule
from herdjax.rules.affine import affine_rule, with_traced_parts_mapped
from herdjax.rules.allocation import allocation, distributed, heavy_and_light
from herdjax.rules.mapped import matched_rule, traced_rule
from herdjax.rules.mixtures import gaussian_mixture_rule, joined
from herdjax.rules.selected import chosen_rows, or_selected, selected_points

_MOST_SELECTED = 512  # points, since selecting them costs O(n³)
# With more components than this, in few dimensions and with few points each, selection may be tens of times better.
_FEW_COMPONENTS, _FEW_DIMENSIONS, _FEW_PER_DIMENSION = 4, 10, 8


def _is_crowded(mixture: GaussianMixture, sizes: np.ndarray) -> bool:
    used, dim = sizes[sizes > 0], mixture.dim
    is_affordable = used.sum() <= _MOST_SELECTED and dim <= _FEW_DIMENSIONS and not is_traced(mixture)
    return bool(is_affordable and len(used) > _FEW_COMPONENTS and np.median(used) < _FEW_PER_DIMENSION * dim)


def fixed_rule(measure: Measure, n: int) -> Rule:
    if measure.is_foreign and is_traced(measure) and not measure.simplified().is_affine:
        measure = with_traced_parts_mapped(measure)  # so that the other inputs' moments can be matched on the host
    (base, transform), traced = measure.split() if measure.is_foreign else (measure, None), is_traced(measure)
    if transform and (traced or not measure.has_exact_moments):
        rule = fixed_rule(base, n)
        return Rule(mapped(measure, transform, rule.points), rule.weights, "simplex")
    if measure.is_foreign and not traced:
        return _on_host(measure, n)
    measure = as_rows(measure.simplified()) if measure.is_foreign else measure.simplified()
    if measure.is_affine:
        return affine_rule(measure, n)
    if isinstance(measure, Empirical | Scored | Density):
        return chosen_rows(measure, n)
    mixture = distributed(measure)
    if isinstance(mixture, GaussianMixture | Mixture):
        sizes = allocation(mixture, n)
        mixture, sizes = heavy_and_light(mixture, sizes, n) or (mixture, sizes)
        if sizes is not None:
            if isinstance(mixture, GaussianMixture):
                rule = Rule(*gaussian_mixture_rule(mixture, sizes), "simplex")
                return or_selected(rule, mixture) if _is_crowded(mixture, sizes) else rule
            used = np.flatnonzero(sizes)
            rules = [fixed_rule(mixture.components[k], int(sizes[k])) for k in used]
            parts = [(each.points, each.weights) for each in rules]
            return Rule(*joined(mixture, used, parts, traced and returns_float32()), "simplex")
    if isinstance(measure, GaussianMixture) and n <= _MOST_SELECTED:
        return selected_points(measure, n)
    return traced_rule(as_rows(measure), n) if traced else _on_host(measure, n)


def _on_host(measure: Measure, n: int) -> Rule:
    with eager_float64():
        space = Coordinates(measure)
        chart, *others = space.charts
        if measure.is_foreign and not others and isinstance(chart, Affine) and chart.measure:
            rule = fixed_rule(chart.measure, n)  # a density estimate, or a mixture or rows beside constants
            rows, weights = chart.to_user(np.array(rule.points)), np.array(rule.weights)
        elif (support := space.support) is not None and len(support.masses) <= n:
            rows, weights = space.to_user(support.points), support.masses
        else:
            rows, weights = matched_rule(space, n)
    return Rule(space.layout.filled(rows), weights, "simplex")
