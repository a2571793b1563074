"""A measure as JSON and arrays, so that a file needs no pickle."""

from typing import Any

import equinox as eqx
import numpy as np

from herdjax.measures.base import Dirac, Measure
from herdjax.measures.charted import Smoothed
from herdjax.measures.copula import Copula
from herdjax.measures.families import Dirichlet
from herdjax.measures.independent import Independent
from herdjax.measures.mixtures import GaussianMixture, Mixture
from herdjax.measures.parametric import Gaussian, Periodic, Uniform
from herdjax.measures.samples import Empirical, Scored
from herdjax.measures.scipy_functions import rebuild_distribution

Arrays = dict[str, np.ndarray]

_KINDS = Dirac, Dirichlet, Empirical, Gaussian, GaussianMixture, Independent, Mixture, Periodic, Scored, Uniform
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in _KINDS}


class _HoldsCode(Exception):
    pass


def describe_measure(measure: Measure) -> tuple[Any, Arrays]:
    """JSON that names some arrays. None if the measure cannot be rebuilt without the user's code."""
    arrays: Arrays = {}

    def save(value: Any) -> Any:
        if value is None or isinstance(value, tuple):
            return value and list(map(save, value))
        if eqx.is_array_like(value):
            arrays[name := f"measure_{len(arrays)}"] = np.asarray(value)
            return {"array": name}
        description = value.description(save) if isinstance(value, Measure) else None
        if description is None or ("herdjax" in description and type(value) not in _KINDS):
            raise _HoldsCode
        return description

    try:
        return save(measure), arrays
    except _HoldsCode:
        return None, {}


def rebuild_measure(description: Any, arrays: Arrays) -> Any:
    """What `as_measure` turns into the same measure."""

    def fields(described: dict[str, Any]) -> dict[str, Any]:
        return {name: rebuild_measure(each, arrays) for name, each in described.items()}

    match description:
        case list():
            return [rebuild_measure(each, arrays) for each in description]
        case {"array": name}:
            return arrays[name]
        case {"named": pairs}:
            return fields(dict(pairs))
        case {"constant": value}:
            return value
        case {"copula": _}:
            return Copula(*fields(description).values())
        case {"kde": saved}:
            return Smoothed(**fields(saved))
        case {"scipy": _}:
            return rebuild_distribution(description)
        case {"herdjax": "Independent", "fields": saved}:
            return Independent(*fields(saved)["factors"])
        case {"herdjax": name, "fields": saved}:
            return _BY_NAME[name](**fields(saved))
    return None
