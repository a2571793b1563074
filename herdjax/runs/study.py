"""What `Integrator` and `EvidenceIntegrator` share: ask and tell, files, and running a function."""

import abc
import copy
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal, Self

import numpy as np
from tqdm import tqdm

from herdjax.measures import Measure, as_measure
from herdjax.measures.coordinates import Coordinates
from herdjax.measures.saving import rebuild_measure
from herdjax.numerics.checks import Key, as_count, as_key, is_traced
from herdjax.runs import storage
from herdjax.runs.calls import Job, Request
from herdjax.runs.checkpoint import Checkpoint, restore, save
from herdjax.runs.formats import ValueFormat
from herdjax.runs.ledger import Entry, Status
from herdjax.runs.parallel import run_on_executor
from herdjax.runs.record import Record
from herdjax.runs.serial import run_in_turn
from herdjax.runs.storage import FilePath

_RECOVERY = (
    "The {count} results so far are in this exception's `integrator` (at a prompt: sys.last_value.integrator). "
    "Its run(f, n) continues, and its save(path) keeps them."
)


class Study(abc.ABC):
    """A subclass chooses the points, and makes something of the values. Public methods take the record's lock."""

    _format = storage.INTEGRATOR
    _value_kind = ValueFormat  # a subclass of it can take other values

    def __init__(self, space: Coordinates, key: Key, noise: float | Literal["fit"], budget: int | None) -> None:
        high, low = np.asarray(as_key(key)).tolist()
        budget = None if budget is None else as_count(budget, "budget")
        self._record = Record(space, high << 32 | low, noise, budget, self._value_kind)
        self._require_room(budget or 1)

    @abc.abstractmethod
    def _plan(self, count: int) -> list[Entry]:
        """At least `count` more points."""

    @abc.abstractmethod
    def _require_room(self, n: int) -> None:
        """Raise if n results would pass the memory limit."""

    @abc.abstractmethod
    def _summary(self) -> str:
        """What the results so far come to, for a progress bar. It fits the models that the answer needs."""

    def _require_usable(self, row: np.ndarray) -> None:  # noqa: B027
        """Raise for a told point that the models cannot take."""

    @property
    def n(self) -> int:
        """The number of results."""
        with self._record.lock:
            return self._record.n

    @property
    def points(self) -> Any:
        """The points that have results, in the order those arrived."""
        with self._record.lock:
            return self._record.points_of(self._record.ledger.results)

    @property
    def values(self) -> Any:
        """The results, with a row for each of `points`."""
        with (record := self._record).lock:
            rows, layout = record.ledger.values(record.ledger.results), record.value_format
            return rows if layout is None else layout.unflatten(rows.astype(layout.dtype))

    @property
    def pending(self) -> Any:
        """The points that were handed out and have neither a result nor a failure yet."""
        return self._points_that_are(Status.PENDING)

    @property
    def failed(self) -> Any:
        """The points that were given up."""
        return self._points_that_are(Status.FAILED)

    def ask(self, q: int = 1) -> Any:
        """q new points: an array of shape (q, d), or a dict of arrays of shape (q,). They become `pending`."""
        q = as_count(q, "q")
        with (record := self._record).lock:
            self._require_room(max(record.budget or 0, record.ledger.count(Status.PENDING, Status.DONE) + q))
            entries = record.planned(q, self._plan)
            for entry in entries:
                entry.status = Status.PENDING
            return record.points_of(entries)

    def tell(self, points: Any, values: Any, *, allow_outside: bool = False) -> None:
        """Record results, in any order. If anything is wrong, the error names the row and nothing is recorded.

        Args:
            points: Points that were asked for, or your own. Named ones come as a dict of arrays, a list of dicts or a
                table, in which an array's columns are `wind[0]`, `wind[1]` and a copula's `soil.angle`. A constant may
                be left out. One point may come on its own, with its value.
            values: A list with one value per point, a pytree of arrays with one row per point, or a table. Rows that
                have an index are matched to the points by it.
            allow_outside: Keep points outside the support, as evidence about the function. Otherwise they are refused.
        """
        with self._record.lock:
            self._record.tell(points, values, self._require_usable, allow_outside=allow_outside)
            self._record.lock.notify_all()

    def fail(self, points: Any) -> None:
        """Give up on pending points. They do not count as results, and the design does not return to them."""
        with self._record.lock:
            self._record.fail(points)
            self._record.lock.notify_all()

    def save(self, path: FilePath) -> None:
        """Write the whole state to one file, atomically."""
        with self._record.lock:
            save(self._record, storage.resolved(path), self._format)

    @classmethod
    def load(cls, path: FilePath, measure: Any = None) -> Self:
        """Read what `save` wrote. A `measure` is checked to be the file's, and is needed if that holds code."""
        header, arrays = storage.read(path := storage.resolved(path), cls._format)
        if measure is None and header["measure"] is None:
            raise ValueError(
                f"The measure of {path} holds code, which is not saved. Use {cls.__name__}.load(path, measure)."
            )
        if measure is None:
            measure = rebuild_measure(header["measure"], arrays)
        self = cls(measure, noise=header["noise"])  # type: ignore[call-arg]
        restore(self._record, path, header, arrays)
        return self

    def __repr__(self) -> str:
        with (record := self._record).lock:
            pending, failed = record.ledger.count(Status.PENDING), record.ledger.count(Status.FAILED)
            return f"{type(self).__name__}(dim={record.space.dim}, n={record.n}, pending={pending}, failed={failed})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_record": copy.copy(self._record)}  # so that even a shallow copy is independent

    def _points_that_are(self, status: Status) -> Any:
        with self._record.lock:
            return self._record.points_of(self._record.ledger.where(status))

    def _run(
        self,
        f: Callable[[Any], Any],
        n: int,
        is_enough: Callable[[Self], bool],
        *,
        label: str,
        progress: bool,
        checkpoint: FilePath | None,
        executor: Executor | None,
        workers: int | None,
        vectorized: bool,
    ) -> None:
        """Until there are n results, or `is_enough` holds of this study, or of a copy, at the end of a stage."""
        if not callable(f):
            raise TypeError(f"f must be a function of one point, not {type(f)}. The order is f, measure, n.")
        n, workers = as_count(n), None if workers is None else as_count(workers, "workers")
        _require_one_way(executor, workers, vectorized)
        request = self._start(f, n, checkpoint)
        try:
            with tqdm(total=n, initial=self.n, desc=label, unit="call", disable=not progress) as bar:

                def job_of(study: Self) -> Job:
                    def should_stop() -> bool:
                        if progress:
                            bar.set_postfix_str(study._summary())
                        return is_enough(study)

                    return Job(study._record, study._plan, should_stop, study._summary)

                def show() -> None:
                    bar.update(self.n - bar.n)

                if executor is None:
                    run_in_turn(request, job_of(self), show, vectorized=vectorized)
                else:
                    run_on_executor(request, lambda: job_of(copy.copy(self)), show, executor, workers)
                show()
                self._record.require_one_function()
                bar.set_postfix_str(self._summary())
        except BaseException as error:
            error.integrator = self  # type: ignore[attr-defined]
            error.add_note(_RECOVERY.format(count=self.n))
            raise

    def _start(self, f: Callable[[Any], Any], n: int, path: FilePath | None) -> Request:
        """Aim for n results. Whatever is wrong with n or the checkpoint must show before the first evaluation."""
        record = self._record
        checkpoint = Checkpoint(record, None if path is None else storage.resolved(path), self._format)
        with record.lock:
            self._require_room(n)
            checkpoint.claim()
            if n != record.budget:
                record.ledger.drop_planned()
                record.budget = n
        return Request(f, n, record, checkpoint, self._require_room)


def untraced_measure(given: Any, key: Key, names: str, advice: str) -> Measure:
    if is_traced((key, measure := as_measure(given))):
        raise TypeError(f"{names} cannot be traced. {advice}")
    return measure


def _require_one_way(executor: Any, workers: int | None, vectorized: bool) -> None:
    if executor is None and workers is not None:
        raise ValueError("workers says how many an executor has. Pass one too, such as ThreadPoolExecutor(workers).")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not {executor!r}. For Dask, pass client.get_executor()."
        )
    if executor is not None and vectorized:
        raise ValueError("An executor runs one point at a time, so it cannot be used with vectorized=True. Choose one.")
