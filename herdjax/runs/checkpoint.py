"""A record that can be saved, and shared between processes through its file."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from herdjax.runs import storage
from herdjax.runs.ledger import Ledger
from herdjax.runs.measures import describe_measure, rebuild_measure
from herdjax.runs.record import Record
from herdjax.runs.storage import Arrays, FilePath


class SavedRecord(Record):
    _format = storage.INTEGRATOR
    _home: Path | None = None  # the file that it was loaded from, or last ran with

    def save(self, path: FilePath) -> None:
        """Write the whole state to one file, atomically."""
        with self._lock:
            self._write(storage.resolved(path))

    @classmethod
    def load(cls, path: FilePath, measure: Any = None) -> Self:
        """Read what `save` wrote. Pass the measure again if it holds code, as a `Density` does."""
        header, arrays = storage.read(storage.resolved(path), cls._format)
        if measure is None and header["measure"] is None:
            raise ValueError(
                f"The measure of {path} holds code, which is not saved. Use {cls.__name__}.load(path, measure)."
            )
        if measure is None:
            measure = rebuild_measure(header["measure"], arrays)
        self = cls(measure, noise=header["noise"])  # type: ignore[call-arg]
        if not self._has_measure_of(header, arrays):
            raise ValueError(f"{path} was saved for another measure. Pass the same inputs, in the same order.")
        self._seed, self._budget, self._ledger = header["seed"], header["budget"], self._ledger_from(arrays)
        self._values = None if header["value"] is None else cls._value_format.rebuild(header["value"])
        self._home = storage.resolved(path)
        return self

    @contextlib.contextmanager
    def _synced(self, path: Path | None) -> Iterator[None]:
        """Lock the checkpoint and take in what other processes wrote there. Afterwards, write the whole."""
        if path is None:
            yield
            return
        with storage.locked(path):
            try:
                if path.exists():
                    self._merge(path)
            except ValueError as error:
                spare = path.with_name(f"{path.stem}.{uuid.uuid4().hex[:8]}{path.suffix}")
                self._write(spare)
                raise FileExistsError(
                    f"The checkpoint was replaced, so this run is saved in {spare}. {error}"
                ) from None
            try:
                yield
            finally:
                self._write(path)

    def _merge(self, path: Path) -> None:
        header, arrays = storage.read(path, self._format)
        if not self._has_measure_of(header, arrays):
            raise ValueError(f"{path} is for another measure.")
        if header["value"] is not None:
            theirs = self._value_format.rebuild(header["value"])
            self._values = self._values or theirs
            if json.dumps(theirs.describe(as_real=True)) != json.dumps(self._values.describe(as_real=True)):
                raise ValueError(f"{path} holds values of another structure.")
            self._values = self._values.widened(1j * np.abs(arrays["values"].imag).max(0))
        self._ledger.merge(self._ledger_from(arrays))

    def _ledger_from(self, arrays: Arrays) -> Ledger:
        return storage.ledger_from(arrays | {"points": arrays["points"][:, self._points.columns]})

    def _require_continues(self, path: Path) -> None:
        header, arrays = storage.read(path, self._format)
        # Another process may have gone on with this very study since it was loaded.
        is_same_study = path == self._home and header["seed"] == self._seed
        is_ours = self._has_measure_of(header, arrays)
        saved = self._ledger_from(arrays) if is_ours else storage.ledger_from(arrays)
        if not is_same_study and (missing := saved.results_not_in(self._ledger)):
            raise FileExistsError(
                f"{path} holds {len(missing)} results that this run would overwrite. Continue them with "
                f"{type(self).__name__}.load(path).run(f, n, checkpoint=path), or choose another path."
            )
        if not is_ours:
            raise ValueError(f"{path} was saved for another measure. Choose another path.")

    def _write(self, path: Path) -> None:
        measure, arrays = describe_measure(self._measure)
        header = {
            "seed": self._seed,
            "noise": self._noise,
            "budget": self._budget,
            "names": self._points.labels,
            "measure": measure,
            "value": None if self._values is None else self._values.describe(),
        }
        arrays |= storage.ledger_arrays(self._ledger) | {"fingerprint": self._fingerprint}
        storage.write(path, header, arrays | {"points": self._points.filled(arrays["points"])}, self._format)

    @cached_property
    def _fingerprint(self) -> np.ndarray:
        with jax.enable_x64(True):
            return self._space.fingerprint()

    def _has_measure_of(self, header: dict[str, Any], arrays: Arrays) -> bool:
        saved, ours = arrays["fingerprint"], self._fingerprint
        is_same = saved.shape == ours.shape and np.allclose(saved, ours, rtol=1e-9, atol=0, equal_nan=True)
        return is_same and header["names"] == self._points.labels
