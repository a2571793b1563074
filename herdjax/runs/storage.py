"""The saved form of a study: a NumPy .npz archive with a JSON header. docs/running.md specifies it."""

import json
import os
import re
import shutil
import uuid
import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from herdjax.runs.ledger import Entry, Ledger, Status

Arrays = dict[str, np.ndarray]
FilePath = str | os.PathLike[str]

_REQUIRED = "points", "status", "is_own", "arrival", "values", "fingerprint"


class Format(NamedTuple):
    """The class that a file is for, and the newest version of it."""

    name: str
    version: int


INTEGRATOR = Format("herdjax.Integrator", 3)


def resolved(path: FilePath) -> Path:
    """The one name of a file, whatever happens to the working directory. Its folder must exist."""
    target = Path(path).expanduser().resolve()
    return target.parent.resolve(strict=True) / target.name


def locked(path: Path) -> FileLock:
    """A lock between processes, which ends with its holder. Writing replaces `path`, so the lock is a file apart."""
    return FileLock(path.with_name(f".{path.name}.lock"))


def write(path: Path, header: dict[str, Any], arrays: Arrays, kind: Format = INTEGRATOR) -> None:
    """Replace the file in one step, so that a crash leaves either the old one or the new one."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    text = json.dumps({"format": kind.name, "version": kind.version, **header})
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


def read(path: Path, kind: Format = INTEGRATOR) -> tuple[dict[str, Any], Arrays]:
    damaged = f"{path} is damaged, or was not written by {kind.name.removeprefix('herdjax.')}.save"
    with path.open("rb") as file:
        try:
            # np.load alone stops where an array's header says to, which can be before the checksum is tested.
            with zipfile.ZipFile(file) as archive:
                arrays = {
                    name.removesuffix(".npy"): np.load(BytesIO(archive.read(name))) for name in archive.namelist()
                }
            header = json.loads(text := str(arrays.pop("header")))
            name, version = header["format"], header["version"]
        except Exception as error:  # zipfile has a different one for almost every field
            raise ValueError(f"{damaged}: {error!r}") from None
    if name != kind.name:
        raise ValueError(f"{path} holds a {name}, not a {kind.name}.")
    # Version 1 has one more array, which follows from the points. Version 3 only adds kinds of input and of value.
    if version not in range(1, kind.version + 1):
        raise ValueError(
            f"{path} has format version {version}, and this herdjax reads up to {kind.version}: upgrade it."
        )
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
