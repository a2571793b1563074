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
    """The first of these that applies. They go from the most exact and cheap to the most general.

    1. A transformed measure gets its base's rule, mapped, unless its own moments are known and can be matched.
    2. A concrete measure that compiled code cannot take (`is_foreign`), such as SciPy's or a dict, is done in NumPy.
    3. Gaussians and boxes get the standard rule, moved and scaled.
    4. Rows, with or without scores, get some of their rows.
    5. A mixture gets a rule for each component, if n allows that.
    6. A Gaussian mixture with too few points for it gets points selected by SBQ.
    7. The rest, such as a user's own measure or a product with rows, get the standard rule through their quantiles.
    """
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
            # Under a trace there is no float64 to fall back on, so points that float32 would blur become NaN.
            return Rule(*joined(mixture, used, parts, traced and returns_float32()), "simplex")
    if isinstance(measure, GaussianMixture) and n <= _MOST_SELECTED:
        return selected_points(measure, n)
    return traced_rule(as_rows(measure), n) if traced else _on_host(measure, n)


def _on_host(measure: Measure, n: int) -> Rule:
    """In NumPy: the whole support if n points can list it, and otherwise a rule with matched moments.

    A measure that only shifts and scales a plain one, its chart's `measure`, gets that one's rule. The plain one is not
    foreign, so the recursion does not take this branch again.
    """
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
