"""The mean of a JAX function, with an error bar from independent random rules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from herdjax.measures import as_measure
from herdjax.numerics.checks import as_count, as_key, split_key, typed_key
from herdjax.numerics.programs import jitted_for
from herdjax.quadrature.estimate import Estimate
from herdjax.quadrature.rule import in_precision_of
from herdjax.rules.replicates import estimate_from
from herdjax.rules.unbiased import random_rules


def expect(f: Callable[..., Any], measure: Any, n: int, *, key: Array | int, with_key: bool = False) -> Estimate:
    """An unbiased estimate of E f(X) for X ~ measure, from at most n calls. It works under any JAX transformation.

    The calls are shared among four independent `cubature` rules, whose spread gives the error bar. The mean's gradient
    is unbiased too, wherever f and the measure's map are continuous.

    Args:
        f: A JAX function of one point, which is a dict if the measure has names and otherwise a vector of shape (d,).
            Draws with two or more axes, as NumPyro's may have, keep their shape. It returns any pytree of arrays.
        measure: Any measure that can be drawn from. Its parameters may be traced. For a `Scored` or `Density`, use
            `bq`.
        n: The most calls of f, at least 4.
        key: A JAX key, which may be traced, or an integer seed. Use a new one at each step of an optimiser.
        with_key: Whether to call `f(x, key)`, with an independent key for each point, as a simulator or an inner
            `expect` needs. Noise that all the calls share is not seen by `std`.

    Returns:
        An `Estimate`, whose `mean` and `std` have the structure of one value of f. Mean ± 1.96 `std` is the 95%
        interval. `errors["sampling"]` is the standard error over the rules, times Student's factor.
        `errors["resolution"]` allows for a jump of f between the points, about which all the rules can agree and be
        wrong. No values can rule one out, so it is not zero even for an f that the rules get exactly.

    Examples:
        >>> estimate = hj.expect(lambda x: jnp.cos(x[0]), hj.Gaussian(0.0, 1.0), 256, key=0)
        >>> print(f"{estimate.mean:.2f}")  # exp(−1/2)
        0.61

    Notes:
        - Give a probability p at least 10 / p points, and return the event as a boolean: its interval then reaches
          3 / n if no point hit it. A number that never changes is allowed a jump of its array's size. If the whole
          array has only been zero, its `std` is infinite.
        - Each rule for a Gaussian needs 2d + 2 points to keep the exact covariance, so there are four or three if n
          allows. Two would say too little of the error, so below 6d + 6 points there is one. Its pairs are then taken
          as independent, which mostly overstates the error. With under ten pairs and a skewed f, about 85% of
          intervals hold.
        - A concrete measure with at most n distinct points is summed exactly, with a `std` of zero.
    """
    if not callable(f):
        raise TypeError(f"expect takes the function first and the measure second, but f is {type(f)}.")
    if key is None:
        raise TypeError("expect needs a key, such as jax.random.key(0). For a fixed rule, use hj.cubature(measure, n).")
    measure, n, key = as_measure(measure), as_count(n, least=4), as_key(key)
    key, calls_key = split_key(key, 2) if with_key else (key, None)
    rules = random_rules(measure, n, key, replicated=True)
    points = rules.points.reshape(-1, measure.dim)

    def estimate(points: Any, weights: Any, calls_key: Any) -> Estimate:
        keys = [jax.random.split(typed_key(calls_key), len(points))] if with_key else []
        values = jax.vmap(lambda x, *key: f(measure.as_argument(x), *key))(points, *keys)
        leaves, structure = jax.tree.flatten(values)
        if not leaves:
            raise ValueError("f returned nothing to average. Does it lack a return statement?")
        arrays = jnp.asarray(weights), *leaves
        return jitted_for(estimate_from, (structure, rules.has_net), arrays)(*arrays)

    try:
        return in_precision_of(points, estimate)(points, rules.weights, calls_key)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            "expect maps f with jax.vmap, and JAX cannot trace this f. For any other, use hj.integrate."
        ) from error
