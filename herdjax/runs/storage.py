"""The saved form of a study: a NumPy .npz archive with a JSON header. docs/integration.md specifies it."""

import dataclasses
import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from herdjax.measures import Empirical, Gaussian, GaussianMixture, Independent, Mixture, Scored, Uniform
from herdjax.runs.ledger import Entry, Ledger, Status

FORMAT, VERSION = "herdjax.Integrator", 2
Arrays = dict[str, np.ndarray]
FilePath = str | os.PathLike[str]

_REQUIRED = "points", "status", "is_own", "arrival", "values", "fingerprint"
_MEASURES = {
    kind.__name__: kind for kind in (Empirical, Gaussian, GaussianMixture, Independent, Mixture, Scored, Uniform)
}


def resolved(path: FilePath) -> Path:
    """The one name of a file, whatever happens to the working directory. Its folder must exist."""
    target = Path(path).expanduser().resolve()
    return target.parent.resolve(strict=True) / target.name


def locked(path: Path) -> FileLock:
    """A lock between processes, which ends with its holder. Writing replaces `path`, so the lock is a file apart."""
    return FileLock(path.with_name(f".{path.name}.lock"))


def write(path: Path, header: dict[str, Any], arrays: Arrays) -> None:
    """Replace the file in one step, so that a crash leaves either the old one or the new one."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    text = json.dumps({"format": FORMAT, "version": VERSION, **header})
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            np.savez(file, allow_pickle=False, header=np.array(text), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the new name is on disk only once its folder is
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(path: Path) -> tuple[dict[str, Any], Arrays]:
    damaged = f"{path} is damaged, or was not written by Integrator.save"
    with path.open("rb") as file:
        try:
            # np.load alone stops where an array's header says to, which can be before the checksum is tested.
            with zipfile.ZipFile(file) as archive:
                arrays = {
                    name.removesuffix(".npy"): np.load(BytesIO(archive.read(name))) for name in archive.namelist()
                }
            header = json.loads(text := str(arrays.pop("header")))
            kind, version = header["format"], header["version"]
        except Exception as error:  # zipfile has a different one for almost every field
            raise ValueError(f"{damaged}: {error!r}") from None
    if kind != FORMAT:
        raise ValueError(f"{path} holds a {kind}, not a {FORMAT}.")
    if version not in (1, VERSION):  # version 1 has one more array, which follows from the points
        raise ValueError(f"{path} has format version {version}, and this herdjax reads up to {VERSION}: upgrade it.")
    # No checksum covers the archive's list of its members.
    if missing := {*_REQUIRED, *re.findall(r'"array": "(measure_\d+)"', text)} - set(arrays):
        raise ValueError(f"{damaged}: it lacks {sorted(missing)}.")
    return header, arrays


def ledger_arrays(ledger: Ledger) -> Arrays:
    arrivals = {entry: arrival for arrival, entry in enumerate(ledger.results)}
    return {
        "points": ledger.points(ledger.entries),
        "status": np.array([entry.status for entry in ledger.entries], np.int8),
        "is_own": np.array([entry.is_own for entry in ledger.entries], bool),
        "arrival": np.array([arrivals.get(entry, -1) for entry in ledger.entries], np.int64),
        "values": ledger.values(ledger.results),
    }


def ledger_from(arrays: Arrays) -> Ledger:
    ledger = Ledger(arrays["points"].shape[1])
    rows = zip(arrays["points"], arrays["status"].tolist(), arrays["is_own"].tolist(), strict=True)
    ledger.entries = [Entry(point, Status(status), is_own) for point, status, is_own in rows]
    ledger.results = [ledger.entries[index] for index in arrays["arrival"].argsort() if arrays["arrival"][index] >= 0]
    for entry, value in zip(ledger.results, arrays["values"], strict=True):
        entry.value = value
    return ledger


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
