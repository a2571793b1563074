"""`evidence`, and the ask/tell engine behind it."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Self

import jax
import numpy as np

from herdjax.inference.assessment import assess
from herdjax.inference.design import next_points
from herdjax.inference.geometry import Runs
from herdjax.inference.model import NoiseSetting
from herdjax.inference.priors import Prior, prior_for
from herdjax.inference.result import Evidence
from herdjax.inference.stage import Stage, first_size
from herdjax.measures.coordinates import Coordinates
from herdjax.numerics.checks import Key
from herdjax.numerics.memory import require_memory
from herdjax.numerics.threads import one_blas_thread, user_code_keeps_blas_threads
from herdjax.quadrature.bq import as_noise_setting
from herdjax.quadrature.estimate import Estimate, Step
from herdjax.runs import Study
from herdjax.runs.formats import ValueFormat
from herdjax.runs.ledger import Status
from herdjax.runs.storage import FilePath, Format
from herdjax.runs.study import untraced_measure

_MOST_PARAMETERS = 20  # a quadratic alone then takes 231 runs
_FINE, _COARSE = 4096, 512  # draws in each replicate: for a result, and for a progress bar or the history
_MATRICES = 24  # of n by n: the fitter's, and one for each stage so far, which shrink geometrically


def evidence(
    log_likelihood: Callable[[Any], Any],
    prior: Any,
    n: int,
    *,
    key: Key = None,
    noise: NoiseSetting = 0.0,
    progress: bool = False,
    checkpoint: FilePath | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    vectorized: bool = False,
) -> Evidence:
    """log Z = log E exp(log_likelihood(X)) for X ~ prior, and the posterior, from exactly n calls.

    `log_likelihood` is any Python function of one point, and returns a number or -inf. `prior` is anything that
    `integrate` takes, with up to about 12 parameters; 25(d + 2) calls are usually enough for d of them. This is
    `EvidenceIntegrator(prior, key, noise=noise).run(log_likelihood, n, ...)`.
    """
    return EvidenceIntegrator(prior, key, noise=noise).run(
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


class _Stages(dict[bytes, Stage]):
    """By a digest of their runs, so that copies of an integrator can share them. They are not pickled."""

    extra: tuple[bytes, Stage] | None = None  # the last one that was off the schedule

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class EvidenceIntegrator(Study):
    """The evidence of a log-likelihood that is evaluated elsewhere: `ask` for points, and `tell` their values.

    `key` scrambles the design; without one, every run is the same. `noise` is the variance of the error in each
    value, or "fit" to learn it. Threads may share one.
    """

    _format = Format("herdjax.EvidenceIntegrator", 2)
    _value_kind = _LogLikelihood

    def __init__(self, prior: Any, key: Key = None, *, noise: NoiseSetting = 0.0) -> None:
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
        self._stages = _Stages()

    def result(self) -> Evidence:
        """The evidence and the posterior, from the results so far."""
        with self._record.lock, jax.enable_x64(True), one_blas_thread():
            assessment = assess(stage := self._latest(), _FINE, self._record.seed)
            return Evidence.of(assessment, stage.prior, self, self._record.ledger.points(self._record.ledger.results))

    @property
    def history(self) -> list[Step]:
        """log Z and its 95% interval after each stage in which it was finite."""
        with self._record.lock, jax.enable_x64(True), one_blas_thread():
            stage: Stage | None = self._latest() if len(self._runs().values) else None
            steps: list[Step] = []
            while stage and stage.modes:
                mean, std, *_ = assess(stage, _COARSE if steps else _FINE, self._record.seed)
                steps.append(Step(stage.count, mean, Estimate(mean, std).interval()))
                stage = stage.earlier
        return steps[::-1]

    def run(
        self,
        log_likelihood: Callable[[Any], Any],
        n: int,
        *,
        progress: bool = False,
        checkpoint: FilePath | None = None,
        executor: Executor | None = None,
        workers: int | None = None,
        vectorized: bool = False,
    ) -> Evidence:
        """Call it, at pending points first, until there are n results in all. The keywords are `Integrator.run`'s."""
        with user_code_keeps_blas_threads(executor):
            self._run(
                log_likelihood,
                n,
                lambda _: False,
                label="evidence",
                progress=progress,
                checkpoint=checkpoint,
                executor=executor,
                workers=workers,
                vectorized=vectorized,
            )
        return self.result()

    def _require_room(self, n: int) -> None:
        require_memory(_MATRICES * n**2 + 8 * _FINE * n, f"A model of {n} values", "Use fewer")

    def _plan(self, count: int) -> np.ndarray:
        ledger, prior = self._record.ledger, self._prior
        with jax.enable_x64(True), one_blas_thread():
            stage = self._scheduled(runs := self._runs())
            waiting = ledger.count(Status.PLANNED, Status.PENDING)
            count = max(count, (stage.next_count if stage else first_size(prior.dim)) - len(runs.values) - waiting)
            self._require_room(self.n + waiting + count)
            unanswered = ledger.points(ledger.where(Status.PLANNED, Status.PENDING, Status.FAILED))
            later = np.vstack([runs.points[stage.count if stage else 0 :], prior.from_user(unanswered)])

            def propose(taken: np.ndarray, drawn: int, count: int) -> np.ndarray:
                # The prior's own points come first of all, and later make up for any repeats on a discrete support.
                points, rng = (
                    prior.sequence(drawn + count, self._record.seed)[drawn:],
                    np.random.default_rng([self._record.seed, drawn]),
                )
                if stage and stage.modes:
                    points = np.vstack([next_points(stage, later, count, rng), points])
                return prior.to_user(np.vstack([points, prior.spares(len(taken) + count, rng)]))

            return self._record.placing.new_points(ledger, propose, count)

    def _summary(self) -> str:
        with self._record.lock, jax.enable_x64(True), one_blas_thread():
            if not len(self._runs().values):
                return ""
            mean, std, *_ = assess(self._latest(), _COARSE, self._record.seed)
        return f"log Z = {mean:.3f} ± {std:.2g}"

    def _runs(self) -> Runs:
        """The results inside the prior's support, in order of arrival."""
        ledger, space = self._record.ledger, self._prior.space
        self._record.require_one_function()
        entries = self._record.usable()
        if not entries:
            return Runs(np.empty((0, self._prior.dim)), np.empty(0), np.empty(0))
        coordinates = self._record.placing.coordinates(points := ledger.points(entries))
        standard = self._prior.from_user(points)
        runs = Runs(standard, ledger.values(entries)[:, 0], self._prior.log_density(standard))
        is_inside = (np.abs(space.project(coordinates) - coordinates) <= 1e-4 * space.spread).all(1)
        return runs.where(is_inside & (runs.log_prior > -np.inf))

    def _scheduled(self, runs: Runs) -> Stage | None:
        """The last stage that these runs complete. After a load, the same chain of stages is fitted again."""
        stage, count = None, first_size(self._prior.dim)
        while count <= len(runs.values):
            some = runs.where(slice(count))
            if (digest := _digest(some)) not in self._stages:
                self._stages[digest] = Stage(stage, self._prior, some, self._record.noise, self._record.seed)
            stage = self._stages[digest]
            count = stage.next_count
        return stage

    def _latest(self) -> Stage:
        """With all the runs. If it is not on the schedule, no later stage follows from it."""
        if not len((runs := self._runs()).values):
            raise ValueError("There are no results yet in the prior's support: ask for points, and tell their values.")
        stage, extra = self._scheduled(runs), self._stages.extra
        if stage and stage.count == len(runs.values):
            return stage
        if extra is None or extra[0] != _digest(runs):
            self._stages.extra = extra = (
                _digest(runs),
                Stage(stage, self._prior, runs, self._record.noise, self._record.seed),
            )
        return extra[1]


def _digest(runs: Runs) -> bytes:
    return hashlib.sha256(runs.points.tobytes() + runs.values.tobytes()).digest()
