"""Running a function until there are enough results: in turn, a batch at a time, or on an executor."""

import abc
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any, Self

from tqdm import tqdm

from herdjax.numerics.checks import Key, as_count, is_traced
from herdjax.runs.calls import Caller
from herdjax.runs.parallel import Planner
from herdjax.runs.storage import FilePath
from herdjax.runs.workers import Feeder

_RECOVERY = (
    "The {count} results so far are in this exception's `integrator` (at a prompt: sys.last_value.integrator). "
    "Its run(f, n) continues, and its save(path) keeps them."
)


class Study(Caller):
    @abc.abstractmethod
    def _summary(self) -> str:
        """What the results so far come to, for a progress bar. It fits the models that the answer needs."""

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
        path = self._start(n, checkpoint)
        try:
            with tqdm(total=n, initial=self.n, desc=label, unit="call", disable=not progress) as bar:

                def should_stop(study: Self = self) -> bool:
                    if progress:
                        bar.set_postfix_str(study._summary())
                    return is_enough(study)

                def show() -> None:
                    bar.update(self.n - bar.n)

                if executor is None:
                    while self._step(f, n, path, should_stop, vectorized=vectorized):
                        show()
                else:
                    Planner(Feeder(self, f, n, path, executor, workers), should_stop, show).run()
                show()
                bar.set_postfix_str(self._summary())
        except BaseException as error:
            error.integrator = self  # type: ignore[attr-defined]
            error.add_note(_RECOVERY.format(count=self.n))
            raise


def require_untraced(measure: Any, key: Key, names: str, advice: str) -> None:
    if is_traced((key, list(measure.values()) if isinstance(measure, Mapping) else measure)):  # names need not sort
        raise TypeError(f"{names} cannot be traced. {advice}")


def _require_one_way(executor: Any, workers: int | None, vectorized: bool) -> None:
    if executor is None and workers is not None:
        raise ValueError("workers says how many an executor has. Pass one too, such as ThreadPoolExecutor(workers).")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not {executor!r}. For Dask, pass client.get_executor()."
        )
    if executor is not None and vectorized:
        raise ValueError("An executor runs one point at a time, so it cannot be used with vectorized=True. Choose one.")
