"""The public call, which picks the kind of rule that a measure allows."""

from typing import Any

import numpy as np

from herdjax.integration.spaces import space_for
from herdjax.integration.spaces.dependent import Native
from herdjax.integration.spaces.summaries import on_host, support_of
from herdjax.kernels import Kernel
from herdjax.measures import Density, Empirical, GaussianMixture, Measure, Mixture, Scored
from herdjax.numerics.checks import Key, as_count, as_key, is_traced, require_valid
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.rule import Rule
from herdjax.rules.affine import affine_rule, is_affine
from herdjax.rules.allocation import allocation, distributed, heavy_and_light
from herdjax.rules.mapped import mapped_rule, space_rule
from herdjax.rules.mixtures import gaussian_mixture_rule, mixture_rule
from herdjax.rules.selected import chosen_rows, or_selected, scored_draws, selected_points

_MOST_SELECTED = 512  # points, since selecting them costs O(n³)
# With more components than this, in few dimensions and with few points each, selection may be tens of times better.
_FEW_COMPONENTS, _FEW_DIMENSIONS, _FEW_PER_DIMENSION = 4, 10, 8


def cubature(measure: Any, n: int, *, key: Key = None) -> Rule:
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
        block, *others = space.inputs.blocks
        if isinstance(block, Native) and not others:
            rule = _rule(block.measure.simplified(), n, key)
            rows, weights = block.to_user(np.array(rule.points)), np.array(rule.weights)
        elif (support := space.support) is not None and len(support.masses) <= n:
            rows, weights = space.to_user(support.coordinates), support.masses
        else:
            rows, weights = space_rule(space, n, key)
    return Rule(space.layout.filled(rows), weights, "simplex")


def _is_crowded(mixture: GaussianMixture, sizes: np.ndarray, key: Any) -> bool:
    used, dim = sizes[sizes > 0], mixture.dim
    is_affordable = used.sum() <= _MOST_SELECTED and dim <= _FEW_DIMENSIONS and not is_traced((mixture, key))
    return bool(is_affordable and len(used) > _FEW_COMPONENTS and np.median(used) < _FEW_PER_DIMENSION * dim)


def _rule(measure: Measure, n: int, key: Any) -> Rule:
    if is_affine(measure):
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
    if not is_traced((measure, key)) and (support := support_of(on_host(measure))) and len(support.masses) <= n:
        return Rule(*support, "simplex")
    return mapped_rule(measure, n, key)
