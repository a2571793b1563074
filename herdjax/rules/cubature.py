"""The public call for a rule that needs no kernel."""

from typing import Any

from herdjax.kernels import Kernel
from herdjax.measures import as_measure
from herdjax.numerics.checks import Key, as_count, as_key
from herdjax.quadrature.rule import Rule
from herdjax.rules.fixed import fixed_rule
from herdjax.rules.selected import chosen_rows
from herdjax.rules.unbiased import random_rules


def cubature(measure: Any, n: int, *, key: Key = None) -> Rule:
    """n points inside the support, and weights that sum to 1, to use on any function.

    With a key the rule is random, and unbiased for every integrable function. For a Gaussian it also has the mean and
    covariance on every draw, from 2d + 2 points on, and a few of its weights may be negative. Train on this one, with a
    new key at each step.

    Without a key the rule is fixed, so an optimiser will overfit it. Its weights are non-negative, and it has the
    measure's mean and covariance where n allows: for a Gaussian or a box from d + 1 points on, and from 2d on every odd
    function about the centre is exact too. For other traced measures and a `Transformed` they are only approximate.

    Args:
        measure: Any measure. Its parameters may be traced. The points are in the user's units, and for a dict their
            columns are in its order.
        n: How many points. A discrete measure may give fewer, if all its points can be listed.
        key: A JAX key, which may be traced, or an integer seed. A `Scored` or `Density` cannot be drawn from, so for
            those it only seeds the choice of rows.
    """
    if isinstance(measure, Kernel):
        raise TypeError("cubature takes no kernel: call hj.cubature(measure, n), or hj.sbq(kernel, measure, n).")
    measure, n, key = as_measure(measure), as_count(n), None if key is None else as_key(key)
    if measure.has_scores:
        return chosen_rows(measure.simplified(), n, key)
    if key is None or any(part.has_scores for part in measure.parts()):
        return fixed_rule(measure, n)
    rules = random_rules(measure, n, key)
    return Rule(rules.points[0], rules.weights[0], "sum_to_one", rules.indices)
