"""NumPyro's and distrax's distributions, read by their names and attributes so that neither library is needed."""

import copy
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from herdjax.measures.base import Measure, as_measure, reads
from herdjax.measures.families import FAMILIES, Dirichlet
from herdjax.measures.independent import Shaped
from herdjax.measures.parametric import Gaussian, Uniform
from herdjax.measures.samples import Empirical
from herdjax.measures.transformed import Transformed
from herdjax.numerics.checks import as_floats, broadcast, is_traced

_LIBRARIES = "numpyro.", "distrax."
_WRAPPERS = "ExpandedDistribution", "Independent", "MaskedDistribution"
_SAME_AS = {"Chi2": "Gamma", "LogStddevNormal": "Normal", "Softmax": "Categorical"}
# The attributes that hold each family's parameters, if those are not `loc` and `scale`. Beta's differ in distrax.
_PARAMETERS = {
    "Bernoulli": "probs",
    "Beta": "concentration1 concentration0 alpha beta",
    "Binomial": "total_count probs",
    "Exponential": "rate",
    "Gamma": "concentration rate",
    "HalfCauchy": "scale",
    "HalfNormal": "scale",
    "Poisson": "rate",
    "StudentT": "df loc scale",
    "Uniform": "low high",
}


@reads
def _from_library(given: Any, name: str) -> Measure | None:
    is_distribution = hasattr(given, "event_shape") and not isinstance(given, type)
    if is_distribution and any(kind.__module__.startswith(_LIBRARIES) for kind in type(given).__mro__):
        measure = _read(given, f"{name}, a {type(given).__name__},", shape := _shape(given))
        return measure if measure.inputs[0].shape == shape else Shaped(measure, shape)
    return None


def _shape(given: Any) -> tuple[int, ...]:
    return (*given.batch_shape, *given.event_shape)


def _read(given: Any, name: str, shape: tuple[int, ...]) -> Measure:
    """Draws of this shape, flattened. A batch is as many independent variables."""
    from scipy import stats  # slow to import

    # A user's subclass may draw in its own way, whatever it is named.
    kind = type(given).__name__.removesuffix("Probs").removesuffix("Logits")
    kind = _SAME_AS.get(kind, kind) if type(given).__module__.startswith(_LIBRARIES) else ""
    inner = getattr(given, "base_dist", getattr(given, "distribution", None))
    is_single = shape == tuple(given.event_shape)
    if kind in _WRAPPERS:
        return _read(inner, name, shape)
    if kind in ("Bernoulli", "Categorical") and is_traced(masses := given.probs):
        masses = jnp.stack([1 - masses, masses], -1) if kind == "Bernoulli" else masses
        table = jnp.broadcast_to(masses, (*shape, masses.shape[-1])).reshape(math.prod(shape), -1)
        from_logits = type(given).__name__.endswith("Logits") or getattr(given, "_logits", None) is not None
        choices = [Empirical(np.arange(len(row)), row, importance=from_logits) for row in table]
        return as_measure(choices, name) if shape else Shaped(choices[0], (), int)
    if kind in FAMILIES:
        parameters = [
            getattr(given, each) for each in _PARAMETERS.get(kind, "loc scale").split() if hasattr(given, each)
        ]
        if kind not in ("Normal", "Uniform") or not (shape or is_traced(parameters)):
            return FAMILIES[kind].measure(name, shape, *parameters)
        first, second = (broadcast(_floats(each), shape).ravel() for each in parameters)
        return Gaussian(first, second**2) if kind == "Normal" else Uniform(first, second)
    if "MultivariateNormal" in kind and is_single and hasattr(given, "loc"):
        diagonal = given.scale_diag**2 if kind.endswith("Diag") else None
        matrix = given.covariance if hasattr(given, "covariance") else lambda: given.covariance_matrix
        return Gaussian(_floats(given.loc), matrix() if diagonal is None else diagonal)
    if kind == "Dirichlet" and is_single:
        return Dirichlet(_floats(given.concentration))
    if kind == "Categorical":
        rows = np.broadcast_to(masses := _floats(given.probs), (*shape, masses.shape[-1])).reshape(-1, masses.shape[-1])
        levels = [stats.rv_discrete(values=(np.arange(len(row)), row / row.sum())) for row in rows]
        return as_measure(levels if shape else levels[0], name)
    if inner is not None and (hasattr(given, "transforms") or hasattr(given, "bijector")):
        own = (*shape[: len(shape) - len(given.event_shape)], *_shape(inner)[len(given.batch_shape) :])
        steps = given.transforms if hasattr(given, "transforms") else [given.bijector.forward]
        return Transformed(_read(inner, name, own), lambda x: _through(steps, x.reshape(own)))
    if _has_quantiles(given, shape):
        return Transformed(Gaussian(np.zeros(math.prod(shape))), lambda z: _quantiles(given, z.reshape(shape)))
    if given.event_shape and not is_single:
        raise TypeError(f"{name} is a batch of vectors. Pass a list of its members.")
    raise TypeError(
        f"{name} has no quantile function or transform that herdjax can use. Write it as "
        "hj.Transformed(base, function) or an hj.Mixture, or pass its draws as hj.Empirical(draws)."
    )


def _floats(value: Any) -> Any:
    return as_floats(value, "A parameter") if is_traced(value) else np.asarray(value, float)


def _through(steps: list[Any], x: Array) -> Array:
    for step in steps:
        x = step(x)
    return x


def _quantiles(given: Any, deviates: Array) -> Array:
    limits = jnp.finfo(deviates.dtype)
    # NumPyro caches what it computes on the object, which would leave this call's tracers and precision on the user's.
    return copy.copy(given).icdf(ndtr(deviates).clip(limits.tiny, 1 - limits.eps))


def _has_quantiles(given: Any, shape: tuple[int, ...]) -> bool:
    """Those of a discrete distribution would give a gradient of zero, which is wrong."""
    try:
        jax.eval_shape(lambda z: _quantiles(given, z), np.zeros(shape, np.float32))
    except (AttributeError, ImportError, NotImplementedError):
        return False
    return not (given.event_shape or given.is_discrete)
