"""The inputs of a study as JSON and arrays, so that a file needs no pickle."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from herdjax.measures import Dirac, Empirical, Gaussian, GaussianMixture, Independent, Mixture, Scored, Uniform
from herdjax.measures.copula import Copula
from herdjax.runs.storage import Arrays

_MEASURES = {
    kind.__name__: kind for kind in (Dirac, Empirical, Gaussian, GaussianMixture, Independent, Mixture, Scored, Uniform)
}


class _HoldsCode(Exception):
    pass


def describe_measure(measure: Any) -> tuple[Any, Arrays]:
    """The measure as JSON that names some arrays. None if it cannot be rebuilt without the user's code."""
    from scipy import stats  # slow to import

    arrays: Arrays = {}

    def parameter(value: Any) -> Any:
        if value is None or isinstance(value, tuple):
            return None if value is None else describe(value)
        arrays[name := f"measure_{len(arrays)}"] = np.asarray(value)
        return {"array": name}

    def describe(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return [describe(each) for each in node]
        if isinstance(node, Mapping) and all(isinstance(name, str | int) for name in node):
            return {"named": [[name, describe(each)] for name, each in node.items()]}
        if type(node) in _MEASURES.values():
            fields = {field.name: parameter(getattr(node, field.name)) for field in dataclasses.fields(node)}
            return {"herdjax": type(node).__name__, "fields": fields}
        if isinstance(node, Copula):
            return {"copula": describe(node.marginals), "correlation": parameter(node.correlation)}
        if isinstance(node, type(stats.multivariate_normal())):
            return describe(Gaussian(node.mean, node.cov))
        if isinstance(node, stats.gaussian_kde):
            return {"kde": {name: parameter(getattr(node, name)) for name in ("dataset", "weights", "covariance")}}
        if isinstance(node, numbers.Real | np.ndarray | np.generic | Array):
            value = np.asarray(node).item()
            return {"constant": value if isinstance(value, int) else float(value)}
        name = getattr(getattr(node, "dist", None), "name", "")
        if hasattr(stats, name) and type(node.dist) is type(getattr(stats, name)):
            keywords = {key: np.asarray(value, float).tolist() for key, value in node.kwds.items()}
            args = [np.asarray(value, float).tolist() for value in node.args]
            return {"scipy": name, "args": args, "keywords": keywords}
        raise _HoldsCode

    try:
        return describe(measure), arrays
    except _HoldsCode:
        return None, {}


def rebuild_measure(description: Any, arrays: Arrays) -> Any:
    from scipy import stats

    if description is None or isinstance(description, list):
        return None if description is None else [rebuild_measure(each, arrays) for each in description]
    if "array" in description:
        return arrays[description["array"]]
    if "named" in description:
        return {name: rebuild_measure(each, arrays) for name, each in description["named"]}
    if "constant" in description:
        return description["constant"]
    if "copula" in description:
        return Copula(*(rebuild_measure(description[name], arrays) for name in ("copula", "correlation")))
    if "kde" in description:
        saved = {name: rebuild_measure(each, arrays) for name, each in description["kde"].items()}
        kde = stats.gaussian_kde(saved["dataset"], weights=saved["weights"])
        # As they were to the last bit, whatever rule gave the bandwidth.
        kde.covariance, kde.weights[:] = saved["covariance"], saved["weights"]
        return kde
    if "scipy" in description:
        family = getattr(stats, description["scipy"], None)
        if not isinstance(family, stats.rv_continuous | stats.rv_discrete):
            raise ValueError(f"scipy.stats has no distribution {description['scipy']!r}. Pass the measure to load.")
        return family(*description["args"], **description["keywords"])
    fields = {name: rebuild_measure(each, arrays) for name, each in description["fields"].items()}
    kind = _MEASURES[description["herdjax"]]
    return Independent(*fields["factors"]) if kind is Independent else kind(**fields)
