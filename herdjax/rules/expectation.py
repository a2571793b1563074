"""The mean of a JAX function, with an error bar from independent random rules."""

import functools
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from scipy import special

from herdjax.measures import as_measure
from herdjax.numerics.checks import as_count, as_key, split_key, typed_key
from herdjax.numerics.programs import jitted_for
from herdjax.quadrature.estimate import Estimate
from herdjax.quadrature.rule import in_precision_of
from herdjax.rules.unbiased import random_rules
from herdjax.tables.points import Input

_LEVEL = 0.975  # the upper end of the 95% interval, at which the normal factor is made to match Student's


def expect(f: Callable[..., Any], measure: Any, n: int, *, key: Array | int, with_key: bool = False) -> Estimate:
    """An unbiased estimate of E f(X) for X ~ measure, from at most n calls. It works under any JAX transformation.

    The calls are shared among up to four independent `cubature` rules. The mean is their average, and
    `errors["sampling"]` its standard error times Student's factor, so that mean ± 1.96 std is the 95% interval.
    Scrambled nets can agree exactly about a jump of f, so with them `errors["resolution"]` adds a point's worth.

    The mean's gradient is unbiased too, wherever f and the measure's map are continuous.

    Args:
        f: A JAX function of one point, which is a dict if the measure has names and otherwise a vector. It returns any
            pytree of arrays.
        measure: Any measure that can be drawn from. Its parameters may be traced.
        n: The most calls of f, at least 4.
        key: A JAX key, which may be traced, or an integer seed. Use a new one at each step of an optimiser.
        with_key: Whether to call `f(x, key)`, with an independent key for each point, as a simulator or an inner
            `expect` needs. Noise that all the calls share is not seen by `std`.

    Returns:
        An `Estimate`, whose `mean` and `std` have the structure of one value of f.

    Examples:
        >>> estimate = hj.expect(lambda x: jnp.exp(x[0]), hj.Gaussian(0.0, 1.0), 256, key=0)
        >>> print(f"{estimate.mean:.1f}")
        1.6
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
        values = jax.vmap(lambda x, *key: f(Input.nested(measure.names, x, Input.traced), *key))(points, *keys)
        leaves, structure = jax.tree.flatten(values)
        if not leaves:
            raise ValueError("f returned nothing to average. Does it lack a return statement?")
        arrays = jnp.asarray(weights), *leaves
        return jitted_for(_estimate, (structure, rules.has_net), arrays)(*arrays)

    try:
        return in_precision_of(points, estimate)(points, rules.weights, calls_key)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            "expect maps f with jax.vmap, and JAX cannot trace this f. For any other, use hj.integrate."
        ) from error


def _estimate(structure: Any, has_net: bool, weights: Array, *leaves: Array) -> Estimate:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        means, errors = zip(*map(functools.partial(_averaged, weights, has_net), leaves), strict=True)
    parts = {name: structure.unflatten([each[name] for each in errors]) for name in errors[0]}
    return Estimate.from_errors(structure.unflatten(means), parts)


def _averaged(weights: Array, has_net: bool, leaf: Array) -> tuple[Array, dict[str, Array]]:
    """The mean and the errors of one array of values."""
    count, size = weights.shape
    values = leaf.astype(jnp.result_type(weights, leaf)).reshape(count, size, *leaf.shape[1:])
    weights = weights.reshape(count, size, *(1,) * (leaf.ndim - 1))
    if count == 1:
        mean = (weights * values).sum((0, 1))
        return mean, {"sampling": jnp.zeros(mean.shape, weights.dtype)}
    # Each rule's values are measured from the next rule's mean, which is independent of it. That spares the digits of
    # values far from zero, and keeps their offset out of the noise of a gradient in probabilities.
    baselines = jax.lax.stop_gradient(jnp.roll((weights * values).sum(1), 1, axis=0))
    baselines = jnp.where(jnp.isfinite(baselines), baselines, 0)
    means = baselines + (weights * (values - baselines[:, None])).sum(1)
    mean = means.mean(0)
    student = special.stdtrit(count - 1, _LEVEL) / NormalDist().inv_cdf(_LEVEL)
    errors = {"sampling": float(student / (count * (count - 1)) ** 0.5) * _norm(means - mean, 2)}
    if has_net:
        offsets = (values - mean).reshape(-1, *mean.shape)
        spread, peak = _norm(offsets, 2), _norm(offsets, 4)
        errors["resolution"] = peak * (peak / jnp.where(spread > 0, spread, 1)) / (count * size)
    return mean, errors


def _norm(rows: Array, order: int) -> Array:
    """Over the first axis, without overflow, and with a derivative of zero at zero."""
    unit = jax.lax.stop_gradient(jnp.abs(rows).max(0))
    scaled = jnp.where(unit == 0, 1, rows / jnp.where(unit == 0, 1, unit))
    return unit * (jnp.abs(scaled) ** order).sum(0) ** (1 / order)
