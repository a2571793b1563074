"""A record in a file, which the processes that continue one study may share.

A file names its owner, a random text that is drawn when the file is first written. A record may run with a file only
if it knows that text, from having written the file or been loaded from it.
"""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from herdjax.measures.saving import describe_measure
from herdjax.runs import storage
from herdjax.runs.ledger import Ledger
from herdjax.runs.record import Record
from herdjax.runs.storage import Arrays, Format

Header = dict[str, Any]


class Checkpoint:
    """Keeps a record and its file in step, if there is a `path`. Its methods expect the record's lock to be held."""

    def __init__(self, record: Record, path: Path | None, kind: Format) -> None:
        self._record, self._path, self._kind = record, path, kind
        self._stamp = b""  # of the file as this last wrote it

    def claim(self) -> None:
        """Make the file this study's, unless it is another's."""
        if (path := self._path) is None:
            return
        with storage.locked(path):
            if path.exists():
                header, arrays = storage.read(path, self._kind)
                _require_owned(self._record, path, header, arrays)
                _merge(self._record, header, arrays)
            storage.remove_partials(path)
            self._stamp = _write(self._record, path, self._kind)

    @contextlib.contextmanager
    def synced(self) -> Iterator[None]:
        """Lock the file and take in what other processes wrote there. Afterwards, write the whole."""
        if (path := self._path) is None:
            yield
            return
        with storage.locked(path):
            if path.exists() and storage.stamp(path) != self._stamp:
                self._take_in(path)
            try:
                yield
            finally:
                self._stamp = _write(self._record, path, self._kind)

    def _take_in(self, path: Path) -> None:
        try:
            header, arrays = storage.read(path, self._kind)
            if not _is_owned(self._record, path, header, arrays):
                raise ValueError("It belongs to another study.")
            _merge(self._record, header, arrays)
        except ValueError as error:
            # Results that are still to come go there too.
            self._path = spare = path.with_name(f"{path.stem}.{uuid.uuid4().hex[:8]}{path.suffix}")
            self._stamp = _write(self._record, spare, self._kind)
            raise FileExistsError(f"The checkpoint was replaced, so this run is saved in {spare}. {error}") from None


def save(record: Record, path: Path, kind: Format) -> None:
    """Replace whatever is at the path, but lose nothing that another process has added to this study there."""
    if path in record.files:
        with contextlib.suppress(FileNotFoundError, ValueError):
            header, arrays = storage.read(path, kind)
            if _is_owned(record, path, header, arrays):
                _merge(record, header, arrays)
    _write(record, path, kind)


def _write(record: Record, path: Path, kind: Format) -> bytes:
    """Write the whole record, and return the file's stamp."""
    measure, arrays = describe_measure(record.space.inputs)
    header = {
        "owner": record.files.setdefault(path, uuid.uuid4().hex),
        "seed": record.seed,
        "noise": record.noise,
        "budget": record.budget,
        "conflict": record.conflict,
        "names": record.point_format.labels,
        "measure": measure,
        "value": None if record.value_format is None else record.value_format.describe(),
    }
    arrays |= storage.ledger_arrays(record.ledger) | {"fingerprint": record.fingerprint}
    if len(record.start):
        arrays["start"] = record.point_format.filled(record.start)
    if optional := sorted(arrays.keys() & {"notes", "note_sizes", "start"}):
        header["arrays"] = optional  # so that the loss of one is noticed
    return storage.write(path, header, arrays | {"points": record.point_format.filled(arrays["points"])}, kind)


def restore(record: Record, path: Path, header: Header, arrays: Arrays) -> None:
    """Fill a new record with what a file holds."""
    if not _has_measure_of(record, header, arrays):
        raise ValueError(f"{path} was saved for another measure. Pass the same inputs, in the same order.")
    record.seed, record.budget, record.ledger = header["seed"], header["budget"], _ledger(record, arrays)
    record.value_format = None if header["value"] is None else record.value_kind.rebuild(header["value"])
    record.conflict, record.files[path] = header.get("conflict", ""), _owner(header)
    if "start" in arrays:
        record.start = arrays["start"][:, record.point_format.columns]


def _is_owned(record: Record, path: Path, header: Header, arrays: Arrays) -> bool:
    return _owner(header) == record.files.get(path) and _has_measure_of(record, header, arrays)


def _require_owned(record: Record, path: Path, header: Header, arrays: Arrays) -> None:
    if _is_owned(record, path, header, arrays):
        return
    if not len(arrays["values"]) and not _has_measure_of(record, header, arrays):
        raise ValueError(f"{path} was saved for another measure. Choose another path.")
    raise FileExistsError(
        f"{path} belongs to another study, which has {len(arrays['values'])} results and may still be running. "
        f"Continue it with {header['format'].removeprefix('herdjax.')}.load(path, measure).run(f, n, checkpoint=path), "
        "or choose another path."
    )


def _merge(record: Record, header: Header, arrays: Arrays) -> None:
    if header["value"] is not None:
        theirs = record.value_kind.rebuild(header["value"])
        record.value_format = (record.value_format or theirs).joined(theirs)
    record.conflict = record.conflict or header.get("conflict", "")
    for pair in record.ledger.merge(_ledger(record, arrays)):
        record.compare(*pair)


def _owner(header: Header) -> str:
    return header.get("owner", f"seed {header['seed']}")  # files before version 4 name none


def _ledger(record: Record, arrays: Arrays) -> Ledger:
    return storage.ledger_from(arrays | {"points": arrays["points"][:, record.point_format.columns]})


def _has_measure_of(record: Record, header: Header, arrays: Arrays) -> bool:
    saved, ours = arrays["fingerprint"], record.fingerprint
    is_same = saved.shape == ours.shape and np.allclose(saved, ours, rtol=1e-9, atol=0, equal_nan=True)
    return is_same and header["names"] == record.point_format.labels
