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

    With a key the rule is random, and unbiased for every integrable function. For a Gaussian it also has the exact mean
    and covariance on every draw, from 2d + 2 points on. Train on this one, with a new key at each step.

    Without a key the rule is fixed, so an optimiser will overfit it. Its weights are non-negative, and it has the
    measure's mean and covariance where n allows: for a Gaussian or a box from d + 1 points on. From 2d on, every odd
    function about the centre is exact too.

    Args:
        measure: Any measure. Its parameters may be traced.
        n: How many points. A discrete measure may give fewer, since a point that would come twice comes once.
        key: A JAX key, which may be traced, or an integer seed. A `Scored` or `Density` cannot be drawn from, so for
            those it only seeds the choice of rows.

    Returns:
        A `Rule`. Its points are one array of floats in the measure's own units. For a dict the columns are in its
        order; a constant has a column, and a vector has several. The fixed rule of a concrete measure is NumPy float64.

    Examples:
        >>> rule = hj.cubature(hj.Gaussian([1.0, 2.0], 4.0), 8)
        >>> print(rule.points.shape, (rule.weights @ rule.points**2).round(4))
        (8, 2) [5. 8.]

    Notes:
        - With a key, a Gaussian's two innermost pairs can have negative weights, though the sum of all their sizes
          stays below 3. Filters, and learners that take sample weights, should use the fixed rule.
        - A covariance may be singular, but points cannot follow a variance of zero: the derivative by it is NaN.

    References:
        Genz and Monahan, "Stochastic integration rules for infinite regions" (1998).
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
