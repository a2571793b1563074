"""What every way of calling the function shares: the request, and the errors that name a point."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from herdjax.runs.checkpoint import Checkpoint
from herdjax.runs.ledger import Entry
from herdjax.runs.record import Record


class EvaluationError(RuntimeError):
    """The function raised, or returned something that cannot be used.

    At a prompt, the last exception is `sys.last_value`.

    Attributes:
        integrator: The study, with all the results so far. Its `run` continues, and its `fail` gives a point up.
        point: Where it failed: all of a batch, if a vectorized function failed as a whole.
        value: What the function returned, if it did.
        others: Further runs that failed in the same batch, or on other workers.

    Examples:
        >>> try:
        ...     hj.integrate(lambda x: np.nan, stats.norm(), 8)
        ... except hj.EvaluationError as error:
        ...     print(error.value, error.integrator.n)
        nan 0
    """

    integrator: Any  # holds all the results so far
    point: Any  # all of a batch, if a vectorized function failed as a whole
    value: Any = None  # what the function returned, if it did
    others: Sequence["EvaluationError"] = ()  # further runs that failed in the same batch, or on other workers


class Job(NamedTuple):
    """A record, and what the job's models say of it."""

    record: Record
    plan: Callable[[int], list[Entry]]  # at least so many more points
    should_stop: Callable[[], bool]  # asked at the end of each stage
    summary: Callable[[], str]  # it fits the models that the answer needs


class Request(NamedTuple):
    """Call f until the record has n results."""

    f: Callable[[Any], Any]
    n: int
    record: Record
    checkpoint: Checkpoint
    require_room: Callable[[int], None]  # raises if so many results would pass the memory limit

    def require_fit_to_go_on(self) -> None:
        self.record.require_one_function()
        self.require_room(self.n)  # the size of a value is known only after the first

    def accept(self, entry: Entry, row: np.ndarray, value: Any) -> EvaluationError | None:
        """Record what f returned at `row`, or say why it cannot be used."""
        try:
            self.record.accept(entry, row, value)
        except Exception as cause:
            return self.failure(row, cause, value)
        return None

    def failure(self, where: np.ndarray, cause: BaseException, value: Any = None) -> EvaluationError:
        error = EvaluationError(f"f failed at {self.place(where)}. {type(cause).__name__}: {cause}")
        error.point, error.value, error.__cause__ = self.record.point_format.many(where), value, cause
        error.add_note("That point is tried again, unless you first call integrator.fail(error.point).")
        return error

    def place(self, where: np.ndarray) -> str:
        return self.record.point_format.describe(where) if where.ndim == 1 else f"a batch of {len(where)} points"


def first_of(errors: Sequence[BaseException]) -> BaseException:
    """The one to raise, carrying the other failed runs."""
    first, others = errors[0], [error for error in errors[1:] if isinstance(error, EvaluationError)]
    if others:
        first.others = others  # type: ignore[attr-defined]
        first.add_note(f"{len(others)} more runs failed. Their errors are in this one's `others`.")
    return first
