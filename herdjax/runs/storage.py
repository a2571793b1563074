"""The saved form of a study: a NumPy .npz archive with a JSON header. docs/reference/files.md specifies it."""

import contextlib
import json
import os
import re
import shutil
import time
import uuid
import zipfile
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from filelock import FileLock

from herdjax.runs.ledger import Entry, Ledger, Status

Arrays = dict[str, np.ndarray]
FilePath = str | os.PathLike[str]
Result = TypeVar("Result")

_BUSY_SECONDS = 10.0  # Windows refuses a file while another program, such as a virus scanner, has it open
_STAMP_BYTES = 2048  # of an archive's end, which lists its last 25 or so members with their checksums
_REQUIRED = "points", "status", "is_own", "arrival", "values", "fingerprint"


class Format(NamedTuple):
    """The class that a file is for, and the newest version of it."""

    name: str
    version: int


INTEGRATOR = Format("herdjax.Integrator", 4)


def resolved(path: FilePath) -> Path:
    """The one name of a file, whatever happens to the working directory. Its folder must exist."""
    target = Path(path).expanduser().resolve()
    return target.parent.resolve(strict=True) / target.name


def locked(path: Path) -> FileLock:
    """A lock between processes, which ends with its holder. Writing replaces `path`, so the lock is a file apart."""
    return FileLock(path.with_name(f".{path.name}.lock"))


def write(path: Path, header: dict[str, Any], arrays: Arrays, kind: Format) -> bytes:
    """Replace the file in one step, so that a crash leaves either the old one or the new one. Returns its stamp."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    text = json.dumps({"format": kind.name, "version": kind.version, **header})
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # there is no old file, or a network share has no permissions
                shutil.copymode(path, partial)
            np.savez(file, allow_pickle=False, **arrays, header=np.array(text))
            file.flush()
            os.fsync(file.fileno())
        written = stamp(partial)
        _patiently(lambda: partial.replace(path))
    finally:
        partial.unlink(missing_ok=True)
    # The new name is on disk only once its folder is. Windows and some shares cannot sync a folder.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        os.fsync(folder)
    return written


def stamp(path: Path) -> bytes:
    """What changes whenever the file's contents do. On a network share, its size and time can stay the same."""
    with _patiently(lambda: path.open("rb")) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _STAMP_BYTES, 0))
        return file.read()


def remove_partials(path: Path) -> None:
    """Those that were left by a process that was killed while it wrote `path`."""
    pattern = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{32}}\.partial")
    for name in filter(pattern.fullmatch, os.listdir(path.parent)):
        with contextlib.suppress(OSError):  # it may be another user's
            path.with_name(name).unlink()


def _patiently(action: Callable[[], Result]) -> Result:
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(0.05)
    return action()


def read(path: Path, kind: Format) -> tuple[dict[str, Any], Arrays]:
    damaged = f"{path} is damaged, or was not written by {kind.name.removeprefix('herdjax.')}.save"
    with _patiently(lambda: path.open("rb")) as file:
        if file.read(4) != b"PK\x03\x04":  # some other file, which may be huge
            raise ValueError(f"{damaged}: it is not an .npz archive.")
        file.seek(0)
        contents = BytesIO(file.read())  # first, so that an I/O error is not taken for damage
    try:
        # np.load alone stops where an array's header says to, which can be before the checksum is tested.
        with zipfile.ZipFile(contents) as archive:
            arrays = {name.removesuffix(".npy"): np.load(BytesIO(archive.read(name))) for name in archive.namelist()}
        header = json.loads(text := str(arrays.pop("header")))
        name, version = header["format"], header["version"]
    except Exception as error:  # zipfile has a different one for almost every field
        raise ValueError(f"{damaged}: {error!r}") from None
    if name != kind.name:
        raise ValueError(f"{path} holds a {name}, not a {kind.name}.")
    # Version 1 has one more array, which follows from the points. Later versions only add to version 2.
    if version not in range(1, kind.version + 1):
        raise ValueError(
            f"{path} has format version {version}, and this herdjax reads up to {kind.version}: upgrade it."
        )
    # No checksum covers the archive's list of its members.
    if missing := {*_REQUIRED, *header.get("arrays", ()), *re.findall(r'"array": "(measure_\d+)"', text)} - set(arrays):
        raise ValueError(f"{damaged}: it lacks {sorted(missing)}.")
    return header, arrays


def ledger_arrays(ledger: Ledger) -> Arrays:
    arrivals = {entry: arrival for arrival, entry in enumerate(ledger.results)}
    arrays = {
        "points": ledger.points(ledger.entries),
        "status": np.array([entry.status for entry in ledger.entries], np.int8),
        "is_own": np.array([entry.is_own for entry in ledger.entries], bool),
        "arrival": np.array([arrivals.get(entry, -1) for entry in ledger.entries], np.int64),
        "values": ledger.values(ledger.results),
    }
    if any(sizes := [len(entry.note) for entry in ledger.entries]):
        arrays |= {"notes": np.concatenate([entry.note for entry in ledger.entries]), "note_sizes": np.array(sizes)}
    return arrays


def ledger_from(arrays: Arrays) -> Ledger:
    ledger = Ledger(arrays["points"].shape[1])
    rows = zip(arrays["points"], arrays["status"].tolist(), arrays["is_own"].tolist(), strict=True)
    ledger.entries = [Entry(point, Status(status), is_own) for point, status, is_own in rows]
    ledger.results = [ledger.entries[index] for index in arrays["arrival"].argsort() if arrays["arrival"][index] >= 0]
    for entry, value in zip(ledger.results, arrays["values"], strict=True):
        entry.value = value
    if "notes" in arrays:
        for entry, note in zip(
            ledger.entries, np.split(arrays["notes"], arrays["note_sizes"].cumsum()[:-1]), strict=True
        ):
            entry.note = note
    return ledger
