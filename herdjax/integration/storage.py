"""The saved form of an `Integrator`: a NumPy .npz archive with a JSON header. docs/integration.md specifies it."""

import dataclasses
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from herdjax.integration.ledger import Entry, Ledger, Status
from herdjax.measures import Empirical, Gaussian, GaussianMixture, Independent, Mixture, Scored, Uniform

FORMAT, VERSION = "herdjax.Integrator", 1
Arrays = dict[str, np.ndarray]

_MEASURES = {
    kind.__name__: kind for kind in (Empirical, Gaussian, GaussianMixture, Independent, Mixture, Scored, Uniform)
}


def write(path: str | os.PathLike[str], header: dict[str, Any], arrays: Arrays) -> None:
    """Replace the file in one step, so that a crash leaves either the old one or the new one."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    text = json.dumps({"format": FORMAT, "version": VERSION, **header})
    try:
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, header=np.array(text), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Arrays]:
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(str(arrays.pop("header")))
            kind, version = header["format"], header["version"]
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or was not written by Integrator.save: {error}") from None
    if kind != FORMAT:
        raise ValueError(f"{path} holds a {kind}, not a {FORMAT}.")
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}, and this herdjax reads {VERSION}: upgrade herdjax.")
    return header, arrays


def ledger_arrays(ledger: Ledger) -> Arrays:
    everything = range(len(ledger.entries))
    return {
        "points": ledger.points(everything),
        "coordinates": ledger.coordinates(everything),
        "status": np.array([entry.status for entry in ledger.entries], np.int8),
        "is_own": np.array([entry.is_own for entry in ledger.entries], bool),
        "arrival": np.array([entry.arrival for entry in ledger.entries], np.int64),
        "values": ledger.values(ledger.by_arrival()),
    }


def ledger_from(arrays: Arrays) -> Ledger:
    rows = zip(*(arrays[name] for name in ("points", "coordinates", "status", "is_own", "arrival")), strict=True)
    entries = [
        Entry(point, place, Status(status), bool(own), arrays["values"][order] if order >= 0 else None, int(order))
        for point, place, status, own, order in rows
    ]
    return Ledger(arrays["points"].shape[1], entries)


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
    if "scipy" in description:
        family = getattr(stats, description["scipy"], None)
        if not isinstance(family, stats.rv_continuous | stats.rv_discrete):
            raise ValueError(f"scipy.stats has no distribution {description['scipy']!r}. Pass the measure to load.")
        return family(*description["args"], **description["keywords"])
    fields = {name: rebuild_measure(each, arrays) for name, each in description["fields"].items()}
    kind = _MEASURES[description["herdjax"]]
    return Independent(*fields["factors"]) if kind is Independent else kind(**fields)
