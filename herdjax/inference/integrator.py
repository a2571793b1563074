"""`evidence`, and the ask/tell engine behind it."""

import itertools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Self

import jax
import numpy as np

from herdjax.inference.assessment import Assessment, assess
from herdjax.inference.design import next_points
from herdjax.inference.model import NoiseSetting
from herdjax.inference.priors import Prior, prior_for
from herdjax.inference.result import Evidence
from herdjax.inference.runs import NOTE_SIZE, Purpose, Runs, first_size
from herdjax.inference.setting import Setting
from herdjax.inference.stage import Stage
from herdjax.inference.start import clusters_of, seed_from, stray
from herdjax.measures.coordinates import Coordinates
from herdjax.numerics.checks import Key
from herdjax.numerics.memory import require_memory
from herdjax.numerics.threads import one_blas_thread, user_code_keeps_blas_threads
from herdjax.quadrature.bq import as_noise_setting
from herdjax.quadrature.estimate import Estimate, Step
from herdjax.runs import Study
from herdjax.runs.formats import ValueFormat
from herdjax.runs.ledger import Entry, Status, key_of
from herdjax.runs.storage import FilePath, Format
from herdjax.runs.study import untraced_measure

_MOST_PARAMETERS = 20  # a quadratic alone then takes 231 runs
_MOST_CALLS = 150  # times d + 2, for a run with no n
_MOST_DRAWS = 1000  # of a start: more would only enlarge the checkpoint
_MATRICES = 24  # of n by n: the fitter's, and one for each stage so far, which shrink geometrically
_PREDICTIONS = 2**15  # the floats for each run in integrating the model


def evidence(
    log_likelihood: Callable[[Any], Any],
    prior: Any,
    n: int | None = None,
    *,
    start: Any = None,
    key: Key = None,
    noise: NoiseSetting = 0.0,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    vectorized: bool = False,
) -> Evidence:
    """log Z = log E exp(log_likelihood(X)) for X ~ prior, and the posterior.

    A Gaussian process models the log-likelihood, and calls at random points correct its integral and measure the error.
    This is `EvidenceIntegrator(prior, key, noise=noise, start=start).run(log_likelihood, n, ...)`.

    Args:
        log_likelihood: Any Python function of one point. It returns a number or -inf, without the log prior.
        prior: Anything that `integrate` takes, with up to about 12 parameters. More than 20 are refused.
        n: The number of calls. Without it, they go on until the result has converged, or up to 150(d + 2).
        start: Posterior draws, as `Evidence.sample` gives them, or one good point. With draws, there is no search for
            other modes.
        key: A JAX key or an integer that seeds the design. Without one, every run is the same.
        noise: The variance of the error in each value, or "fit" to learn it.
        progress: Whether to show a bar, with the reasons for going on. By default there is one if there is no n.
        checkpoint: A path where the state is saved after every call.
        executor: As for `integrate`.
        workers: As for `integrate`.
        vectorized: As for `integrate`.

    Returns:
        An `Evidence`, with `log_evidence`, `converged` and `posterior`.

    Raises:
        EvaluationError: If the function raises, or returns NaN or +inf. It holds the results so far.

    Examples:
        >>> result = hj.evidence(lambda x: stats.norm.logpdf(0.5, x[0], 0.1), stats.norm(), progress=False)
        >>> print(f"{result.log_evidence.mean:.2f}", result.converged)
        -1.05 True
    """
    return EvidenceIntegrator(prior, key, noise=noise, start=start).run(
        log_likelihood,
        n,
        progress=progress,
        checkpoint=checkpoint,
        executor=executor,
        workers=workers,
        vectorized=vectorized,
    )


class _LogLikelihood(ValueFormat):
    """One real number, which may be -inf."""

    @classmethod
    def of(cls, value: Any) -> Self:
        return cls(np.zeros(()))

    def read(self, value: Any) -> tuple[Self, np.ndarray]:
        number = np.asarray(np.ma.filled(value, np.nan))
        if number.size != 1 or number.dtype.kind not in "fiu":
            raise ValueError(f"A log-likelihood must be one real number, summed over the data, not {value!r:.80}.")
        if not number < np.inf:
            raise ValueError(f"A log-likelihood must be finite or -inf, not {number.item()}.")
        return self, number.astype(float).ravel()


class _Fits:
    """The latest fits, which copies of an integrator share. They are not pickled."""

    def __init__(self) -> None:
        self.stage: Stage | None = None
        self.final: tuple[Stage, Assessment, np.ndarray] | None = None  # with the failed points
        self.places: dict[bytes, np.ndarray] = {}  # each point's standard coordinates, and then its log prior

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class EvidenceIntegrator(Study):
    """The evidence of a log-likelihood that is evaluated elsewhere: `ask` for points, and `tell` their values.

    `ask`, `tell`, `fail`, `save`, `load` and the lists of points are as an `Integrator`'s. A point given up with `fail`
    is unknown, which is not the same as -inf. Threads may share one.

    Args:
        prior: As for `evidence`.
        key: A JAX key or an integer that seeds the design.
        noise: The variance of the error in each value, or "fit" to learn it.
        start: Posterior draws, or one good point.

    Examples:
        >>> integrator = hj.EvidenceIntegrator(stats.norm())
        >>> for _ in range(6):
        ...     points = integrator.ask(10)
        ...     integrator.tell(points, stats.norm.logpdf(0.5, points[:, 0], 0.1))
        >>> print(f"{integrator.result().log_evidence.mean:.2f}")
        -1.05
    """

    _format = Format("herdjax.EvidenceIntegrator", 3)
    _value_kind = _LogLikelihood

    def __init__(self, prior: Any, key: Key = None, *, noise: NoiseSetting = 0.0, start: Any = None) -> None:
        prior = untraced_measure(prior, key, "evidence and EvidenceIntegrator", "Call them outside jit, grad and vmap.")
        with jax.enable_x64(True):
            space = Coordinates(prior)
            if space.dim > _MOST_PARAMETERS:
                raise ValueError(
                    f"The prior has {space.dim} parameters that vary. evidence is for up to about 12, and takes "
                    f"{_MOST_PARAMETERS} at most: use nested sampling, or NUTS with bridge sampling."
                )
            self._prior: Prior = prior_for(space)
        super().__init__(space, key, as_noise_setting(noise), None)
        self._fits = _Fits()
        if start is not None:
            self._record.start = self._read_start(start)

    def result(self) -> Evidence:
        """The evidence and the posterior, from the results so far."""
        with self._record.lock, jax.enable_x64(True), one_blas_thread():
            stage, assessment = self._final()
            return Evidence.of(assessment, stage, self, self._record.ledger.points(self._record.ledger.results))

    @property
    def history(self) -> list[Step]:
        """log Z and its 95% interval each time that the models were fitted."""
        with self._record.lock, jax.enable_x64(True), one_blas_thread():
            if not len(self._runs().values):
                return []
            stage, assessment = self._final()
            assessments = {stage.count: assessment} if stage.modes else {}
            while (stage := stage.earlier) and stage.modes:  # type: ignore[assignment]
                if stage.is_refitted and stage.count not in assessments:
                    assessments[stage.count] = assess(stage, self._failed(), is_quick=True)
        return [
            Step(n, each.mean, Estimate(each.mean, each.std).interval()) for n, each in reversed(assessments.items())
        ]

    def run(
        self,
        log_likelihood: Callable[[Any], Any],
        n: int | None = None,
        *,
        progress: bool | None = None,
        checkpoint: FilePath | None = None,
        executor: Executor | None = None,
        workers: int | None = None,
        vectorized: bool = False,
    ) -> Evidence:
        """Call it, at pending points first, until there are n results in all, or with no n until it has converged.

        The arguments are those of `evidence`. The cap of 150(d + 2) calls does not count results that were told.
        """
        with self._record.lock:
            cap = _MOST_CALLS * (self._prior.dim + 2) + sum(not len(each.note) for each in self._record.ledger.results)
        with user_code_keeps_blas_threads(executor):
            self._run(
                log_likelihood,
                cap if n is None else n,
                lambda study: n is None and study._has_converged(),
                label="evidence",
                progress=n is None if progress is None else progress,
                checkpoint=checkpoint,
                executor=executor,
                workers=workers,
                vectorized=vectorized,
            )
        return self.result()

    def _read_start(self, start: Any) -> np.ndarray:
        """Its distinct rows, in an order that does not follow a chain's."""
        layout = self._record.point_format
        try:
            rows = np.random.default_rng(0).permutation(np.unique(layout.rows(start)[0], axis=0))[:_MOST_DRAWS]
            if not len(rows):
                raise ValueError("it is empty.")
            if (is_outside := self._record.placing.nearest_inside(rows)[1]).any():
                raise ValueError(f"{layout.describe(rows[is_outside.argmax()])} is outside the prior's support.")
        except (TypeError, ValueError) as error:
            advice = "start must be posterior draws, as `sample` gives them, or one good point"
            raise type(error)(f"{advice}: {error}") from None
        return rows

    def _require_room(self, n: int) -> None:
        require_memory(_MATRICES * n**2 + _PREDICTIONS * n, f"A model of {n} values", "Use fewer")

    def _plan(self, count: int) -> list[Entry]:
        record, ledger, prior = self._record, self._record.ledger, self._prior
        with jax.enable_x64(True), one_blas_thread():
            stage = self._scheduled(runs := self._runs())
            waiting = ledger.count(Status.PLANNED, Status.PENDING)
            count = max(count, (stage.next_count if stage else first_size(prior.dim)) - len(runs.values) - waiting)
            self._require_room(self.n + waiting + count)
            unanswered = self._as_runs(ledger.where(Status.PLANNED, Status.PENDING, Status.FAILED))
            later = Runs(
                *map(np.concatenate, zip(runs.where(slice(stage and stage.count, None)), unanswered, strict=True))
            )
            notes: dict[bytes, np.ndarray] = {}
            starts = self._due_starts(stage)

            def propose(taken: np.ndarray, drawn: int, count: int) -> np.ndarray:
                # The start's points come first, and the prior's make up for any shortfall or repeats.
                rng = np.random.default_rng([record.seed, drawn])
                chosen = next_points(stage, later, count - len(starts), rng) if stage and len(starts) < count else []
                covering = [prior.sequence(drawn + count, record.seed)[drawn:], prior.spares(len(taken) + count, rng)]
                points = prior.to_user(np.vstack([*(point for point, _ in chosen), *covering]))
                for point, (_, note) in zip(points, chosen, strict=False):
                    notes.setdefault(key_of(point), note)
                return np.vstack([*starts, points])

            points = record.placing.new_points(ledger, propose, count)
        return [Entry(point, note=notes.pop(key_of(point), np.array([Purpose.COVER], float))) for point in points]

    def _due_starts(self, stage: Stage | None) -> np.ndarray:
        """The rows of the start to run next: the first few, from each cluster in turn, and later any stray."""
        start, taken = self._record.start, {key_of(entry.point) for entry in self._record.ledger.entries}
        turns = itertools.zip_longest(*self._clusters() or [np.arange(len(start))])
        rows = [row for turn in turns for row in turn if row is not None]
        first, rest = (
            start[[row for row in part if key_of(start[row]) not in taken]]
            for part in np.split(rows, [first_size(self._prior.dim)])
        )
        if not (stage and stage.modes):
            return np.vstack([first, rest])
        return first if len(first) or not len(rest) else rest[stray(self._places(rest)[:, :-1], stage.modes)]

    def _clusters(self) -> list[np.ndarray]:
        """Of the start. A few points are only good points, which say nothing of the posterior's shape."""
        start = self._record.start
        return (
            clusters_of(self._prior.from_user(start), self._prior) if len(start) > first_size(self._prior.dim) else []
        )

    def _summary(self) -> str:
        with self._record.lock, jax.enable_x64(True), one_blas_thread():
            if not (stage := self._scheduled(self._runs())):
                return ""
            assessment = assess(stage, self._failed(), is_quick=True)
            if not assessment.doubts or self.n == self._record.budget:
                assessment = self._final()[1]
        figure = [f"log Z = {assessment.mean:.3f} ± {assessment.std:.2g}"] * bool(assessment.mean > -np.inf)
        return "; ".join([*figure, *(assessment.doubts or ["converged"])])

    def _has_converged(self) -> bool:
        with self._record.lock, jax.enable_x64(True), one_blas_thread():
            stage, failed = self._scheduled(self._runs()), self._failed()
            return bool(stage and not assess(stage, failed, is_quick=True).doubts and not self._final()[1].doubts)

    def _places(self, points: np.ndarray) -> np.ndarray:
        """Rows of `_Fits.places`, with -inf outside the support. Every stage needs them all, and SciPy is slow."""
        prior, known, keys = self._prior, self._fits.places, list(map(key_of, points))
        if len(new := points[[key not in known for key in keys]]):
            standard, coordinates = prior.from_user(new), self._record.placing.coordinates(new)
            is_inside = (np.abs(prior.space.project(coordinates) - coordinates) <= 1e-4 * prior.space.spread).all(1)
            places = np.column_stack([standard, np.where(is_inside, prior.log_density(standard), -np.inf)])
            known.update(zip(map(key_of, new), places, strict=True))
        return np.reshape([known[key] for key in keys], (-1, prior.dim + 1))

    def _runs(self) -> Runs:
        """The results inside the prior's support, in order of arrival."""
        self._record.require_one_function()
        return self._as_runs(self._record.usable())

    def _failed(self) -> np.ndarray:
        return self._as_runs(self._record.ledger.where(Status.FAILED)).points

    def _as_runs(self, entries: list[Entry]) -> Runs:
        """Those inside the prior's support. The value is NaN where there is none yet."""
        places = self._places(self._record.ledger.points(entries))
        values, notes = np.full(len(entries), np.nan), np.zeros((len(entries), NOTE_SIZE))
        for row, entry in enumerate(entries):
            values[row : row + len(entry.value)], notes[row, : len(entry.note)] = entry.value, entry.note[:NOTE_SIZE]
        return Runs(places[:, :-1], values, places[:, -1], notes).where(places[:, -1] > -np.inf)

    def _setting(self) -> Setting:
        record, prior, rng = self._record, self._prior, np.random.default_rng(self._record.seed)
        seeds = [seed_from(prior.from_user(record.start[rows]), prior, rng) for rows in self._clusters()]
        return Setting(prior, record.noise, record.seed, seeds)

    def _scheduled(self, runs: Runs) -> Stage | None:
        """The last stage that these runs complete. After a load, the same chain of stages is fitted again."""
        stage = self._fits.stage
        while stage and not stage.is_of(runs.where(slice(stage.count))):  # a copy of this integrator may have gone on
            stage = stage.earlier
        while (count := stage.next_count if stage else first_size(self._prior.dim)) <= len(runs.values):
            stage = Stage(stage, stage.setting if stage else self._setting(), runs.where(slice(count)))
            self._fits.stage = stage
        return stage

    def _final(self) -> tuple[Stage, Assessment]:
        """With all the runs."""
        if not len((runs := self._runs()).values):
            raise ValueError("There are no results yet in the prior's support: ask for points, and tell their values.")
        final, failed = self._fits.final, self._failed()
        if not (final and final[0].is_of(runs) and np.array_equal(final[2], failed)):
            earlier = self._scheduled(runs)
            stage = Stage(earlier, earlier.setting if earlier else self._setting(), runs, is_final=True)
            self._fits.final = final = stage, assess(stage, failed), failed
        return final[:2]
