"""`integrate`, and the ask/tell engine behind it."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np

from herdjax.integration.budget import Answer, Z, estimate_of
from herdjax.integration.design import Guide, guide_from, next_points, stage_size
from herdjax.integration.ensemble import Ensemble, Noise
from herdjax.integration.models.fits import LEADING_OUTPUTS
from herdjax.integration.models.model import FEWEST_VALUES
from herdjax.integration.posterior import Posterior
from herdjax.integration.probes import FEWEST_TO_PROBE
from herdjax.integration.spaces import space_for
from herdjax.integration.surrogate import Surrogate
from herdjax.numerics.checks import Key, as_scalar, require_finite
from herdjax.numerics.memory import memory_limit, require_memory
from herdjax.quadrature import Estimate
from herdjax.quadrature.bq import as_noise_setting
from herdjax.quadrature.estimate import Step
from herdjax.runs import Study
from herdjax.runs.complex import Parts
from herdjax.runs.ledger import Entry, Status
from herdjax.runs.storage import FilePath
from herdjax.runs.study import untraced_measure

_FEWEST_TO_TRUST_A_CONSTANT = 64  # so many equal values put what else f does under 5% of the mass, 19 times in 20
_FEWEST_IN_A_PART = 64  # results: smaller models are padded to this size, and so save no memory
_VALUE_COPIES = 6  # of the (n, outputs) array, in the ledger, the file and the model
_NO_RESULTS = "There are no results yet: ask for points, and tell their values."


def integrate(
    f: Callable[[Any], Any],
    measure: Any,
    n: int,
    *,
    key: Key = None,
    noise: Noise = 0.0,
    progress: bool = False,
    checkpoint: FilePath | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    vectorized: bool = False,
) -> Estimate:
    """E f(X) for X ~ measure, from exactly n calls of f, with an error bar for each output.

    This is `Integrator(measure, key, noise=noise).run(f, n, ...)`. It cannot be traced. Points, values and results are
    NumPy float64, whatever JAX's x64 setting.

    Args:
        f: Any Python function of one point, which is a dict if the measure has names and otherwise an array of shape
            (d,). It returns a number, an array or a pytree of them, real or complex.
        measure: The distribution of the inputs: any measure, or a list or dict of independent ones and constants.
        n: The number of calls.
        key: A JAX key or an integer that scrambles the design. Without one, every call gives the same result.
        noise: The variance of the error in each value, or "fit" to learn it for each output. Answers are then about f
            without its noise.
        progress: Show a progress bar with the latest estimate.
        checkpoint: A path where the state is saved after every call of f. One that exists is refused: resume with
            `Integrator.load(path, measure).run(f, n, checkpoint=path)`.
        executor: A `concurrent.futures.Executor` that makes the calls. It is yours to start and to shut down.
        workers: How many calls the executor makes at once. It is needed only if its futures never say that they are
            running, as Dask's do not.
        vectorized: Call f once for each stage, on points as `Integrator.ask` gives them. It returns a row for each.
            This cannot be combined with an executor.

    Returns:
        An `Estimate`, shaped like one value of f. Its `integrator` holds the runs.

    Raises:
        EvaluationError: If f raises, or returns NaN, infinity or another shape. It holds the results so far.

    Examples:
        >>> estimate = hj.integrate(lambda x: np.exp(x["a"]), {"a": stats.uniform(0, 1)}, 16)
        >>> print(f"{estimate.mean:.3f}")  # e − 1
        1.718

    Notes:
        - The points suit the output that is hardest to predict, so one rough output costs the smooth ones some
          accuracy.
        - A value that is a table, an xarray Dataset or a Series with a text index becomes a dict by those names. Other
          labels give an array, and must be the same and in the same order in every value.
        - The real and imaginary parts of a complex value are two outputs, and a known `noise` is the variance of each.

    References:
        O'Hagan, "Bayes–Hermite quadrature" (1991).
    """
    return Integrator(measure, key, noise=noise).run(
        f, n, progress=progress, checkpoint=checkpoint, executor=executor, workers=workers, vectorized=vectorized
    )


class Integrator(Study):
    """Bayesian quadrature of a function that is evaluated elsewhere: `ask` for points, and `tell` their values.

    Threads may share one. Several can be in `run` at once, and call f at different points, n times in all. `pickle` and
    `copy` give an independent copy, but a pickle is for one version of herdjax: to keep a study, `save` it.

    Args:
        measure: The distribution of the inputs, as for `integrate`.
        key: A JAX key or an integer that scrambles the design. Without one, every study is the same.
        noise: The variance of the error in each value, or "fit" to learn it for each output.
        budget: The number of results expected in all. Points are planned in stages, and the last one then ends there;
            otherwise they end at powers of two. Estimates are best at the end of a stage.

    Examples:
        >>> integrator = hj.Integrator({"a": stats.uniform(0, 1)}, budget=16)
        >>> points = integrator.ask(16)
        >>> integrator.tell(points, np.exp(points["a"]))
        >>> print(f"{integrator.estimate().mean:.3f}")
        1.718
    """

    def __init__(self, measure: Any, key: Key = None, *, noise: Noise = 0.0, budget: int | None = None) -> None:
        measure = untraced_measure(measure, key, "integrate and Integrator", "Under jit or grad, use hj.sbq and hj.bq.")
        with jax.enable_x64(True):
            self._space = space_for(measure)
        super().__init__(self._space, key, as_noise_setting(noise), budget)
        # Results are only ever added, so their number and the points without one identify what was computed from them.
        self._latest: tuple[int, Posterior] | None = None
        self._moments: dict[tuple[int, int], tuple[Answer, Parts]] = {}

    def estimate(self) -> Estimate:
        """The posterior of the integral. Its `std` is infinite until there are four results."""
        with self._record.lock:
            return self._estimate(self.n)

    def surrogate(self) -> Surrogate:
        """The models of the results so far, for predictions, variances, quantiles, probabilities and Sobol' indices."""
        with self._record.lock:
            if self._record.value_format is None or not self._record.usable():
                raise ValueError(_NO_RESULTS)
            return Surrogate(self._posterior(self.n), self._record.value_format, self._parts(self.n))

    def converged(self, *, atol: float = 0.0, rtol: float = 0.0) -> bool:
        """Whether each output's 95% interval lies within atol + rtol·|mean| of its mean.

        So must the mass beyond the outermost points, times the range of the values. This takes at least 16 results,
        and 64 while any output has had only one value. Values that have all been zero never converge.
        """
        atol, rtol = _as_tolerance(atol, "atol"), _as_tolerance(rtol, "rtol")
        with self._record.lock:
            count = len(self._record.usable())
            if count < FEWEST_TO_PROBE:
                return False
            (answer, parts), posterior = self._answer(self.n), self._posterior(self.n)
            mean, std, ranges = (
                parts.mean(answer.mean),
                parts.std(answer.std),
                parts.std(np.ptp(posterior.runs, axis=1)),
            )
            with jax.enable_x64(True):
                is_met = np.maximum(Z * std, posterior.unseen.unprobed_mass * ranges) <= atol + rtol * np.abs(mean)
            is_known = (ranges > 0) | (std == 0)
            if count < _FEWEST_TO_TRUST_A_CONSTANT and not is_known.all():
                return False
            return bool(is_met[is_known].all() if is_known.any() else is_met.all())

    @property
    def history(self) -> list[Step]:
        """The estimate and its 95% interval as the results arrived, at about two values of n per doubling."""
        with self._record.lock:
            counts = {round(self.n / 2 ** (step / 2)) for step in range(2 * self.n.bit_length())}
            usable = [count for count in sorted(counts) if len(self._record.usable(count)) >= FEWEST_VALUES]
            estimates = {count: self._estimate(count) for count in usable}
        return [Step(count, estimate.mean, estimate.interval()) for count, estimate in estimates.items()]

    def run(
        self,
        f: Callable[[Any], Any],
        n: int,
        *,
        atol: float = 0.0,
        rtol: float = 0.0,
        progress: bool = False,
        checkpoint: FilePath | None = None,
        executor: Executor | None = None,
        workers: int | None = None,
        vectorized: bool = False,
    ) -> Estimate:
        """Call f, at pending points first, until there are n results in all, or a stage ends within the tolerance.

        Any exception, an interrupt included, carries this integrator as `integrator`.

        Args:
            f: The function, as for `integrate`.
            n: The number of results to reach, counting those so far.
            atol: An absolute tolerance, as for `converged`.
            rtol: A relative one. With neither, it goes on to n.
            progress: Show a progress bar.
            checkpoint: A path where the state is saved after every call.
            executor: As for `integrate`.
            workers: As for `integrate`.
            vectorized: As for `integrate`.

        Returns:
            The `Estimate` from all the results.
        """
        has_tolerance = _as_tolerance(atol, "atol") + _as_tolerance(rtol, "rtol") > 0
        self._run(
            f,
            n,
            lambda study: has_tolerance and study.converged(atol=atol, rtol=rtol),
            label="integrate",
            progress=progress,
            checkpoint=checkpoint,
            executor=executor,
            workers=workers,
            vectorized=vectorized,
        )
        return self.estimate()

    def __getstate__(self) -> dict[str, Any]:
        # A fitted model is large, and can be fitted again.
        return super().__getstate__() | {"_latest": None, "_moments": {}}

    def _require_room(self, n: int) -> None:
        outputs = 1 if self._record.value_format is None else self._record.value_format.size
        request = f"A model of {n} values" + (f" of {outputs} outputs" if outputs > 1 else "")
        require_memory(self._floats(n), request, "Use fewer")

    def _floats(self, n: int) -> int:
        outputs = 1 if self._record.value_format is None else self._record.value_format.size
        # The fitter's reverse pass holds 8 for each input, and each model keeps one: about 12 for a leading output.
        matrices = 8 * (self._space.dim + 2) + 12 * min(outputs, LEADING_OUTPUTS)
        return matrices * (1 << (n - 1).bit_length()) ** 2 + _VALUE_COPIES * n * outputs

    def _require_usable(self, row: np.ndarray) -> None:
        with jax.enable_x64(True):
            require_finite(self._space.sites(self._record.placing.coordinates(row[None])), "The point, and its score,")

    def _plan(self, count: int) -> list[Entry]:
        ledger, space = self._record.ledger, self._space
        live = len(ledger.entries) - ledger.count(Status.FAILED)
        guide = self._guide()
        # While most results are still out, a whole stage would be planned blind.
        if 2 * self.n >= live:
            count = max(count, stage_size(guide, live, space.dim, self._record.budget))
        self._require_room(live + count)

        def propose(taken: np.ndarray, drawn: int, count: int) -> np.ndarray:
            with jax.enable_x64(True):
                return space.to_user(next_points(space, guide, space.from_user(taken), drawn, count, self._record.seed))

        return list(map(Entry, self._record.placing.new_points(ledger, propose, count)))

    def _guide(self) -> Guide:
        with jax.enable_x64(True):
            return guide_from(self._posterior(self.n).ensemble) if self._record.usable() else Guide()

    def _posterior(self, count: int) -> Posterior:
        """From the first `count` results to arrive."""
        unanswered = list(map(self._record.placing.coordinates, self._unanswered()))
        if self._latest is None or self._latest[0] != count:
            self._latest = count, self._fitted(count, unanswered)
        posterior = self._latest[1]
        if [each.tobytes() for each in unanswered] != [each.tobytes() for each in posterior.unseen.missing]:
            self._latest = count, Posterior(posterior.ensemble, unanswered, posterior.held_out)
        return self._latest[1]

    def _fitted(self, count: int, unanswered: list[np.ndarray]) -> Posterior:
        points, values = self._first_results(count)
        coordinates, parts = self._record.placing.coordinates(points), Parts.of(values)
        runs, peers = parts.split(values).T, self._largest_in_each_array(values)
        kept = np.arange(len(points))
        if self._record.noise == 0:  # a repeated point would predict itself, and make the model look better than it is
            kept = np.sort(np.unique(coordinates, axis=0, return_index=True)[1])
        size = len(kept)
        if self._floats(size) * np.dtype(float).itemsize > memory_limit():
            # A random part is modelled, and the rest, which is at least as large, corrects it as a plain sample.
            size, kept = 1 << (size // 2 | 1).bit_length() - 1, np.random.default_rng(0).permutation(kept)
            while size > _FEWEST_IN_A_PART and self._floats(size) * np.dtype(float).itemsize > memory_limit():
                size //= 2
            self._require_room(size)
        fitted, rest = ((coordinates[rows], runs[:, rows]) for rows in np.split(kept, [size]))
        return Posterior(
            Ensemble(self._space, *fitted, self._record.noise, np.append(peers, peers[parts.has_both])),
            unanswered,
            rest,
        )

    def _largest_in_each_array(self, values: np.ndarray) -> np.ndarray:
        """For each output. The entries of one array are taken to share a unit, as those of a curve do."""
        assert self._record.value_format is not None
        leaves = jax.tree.leaves(self._record.value_format.unflatten(np.abs(values).max(0)))
        return np.concatenate([np.full(leaf.size, leaf.max(initial=0)) for leaf in leaves])

    def _unanswered(self) -> list[np.ndarray]:
        """The failed points, with more and more of the pending ones, the oldest first.

        A run that has not come back says as little of f as one that failed. But healthy runs that are under way would
        hide where the others are stuck, so those that later runs have overtaken are also taken on their own.
        """
        ledger = self._record.ledger
        failed, pending = ledger.where(Status.FAILED), ledger.where(Status.PENDING)
        statuses = [entry.status for entry in ledger.entries]
        last = max((place for place, status in enumerate(statuses) if status == Status.DONE), default=0)
        overtaken = statuses[:last].count(Status.PENDING)
        counts = {0, *(2**power for power in range(1, overtaken.bit_length())), overtaken, len(pending)}
        return [ledger.points(failed + pending[:count]) for count in sorted(counts)]

    def _first_results(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The points and values of those that a model can use, in the order planned."""
        record = self._record
        record.require_one_function()
        usable = set(record.usable(count))
        if not usable or record.value_format is None:
            raise ValueError("There are no results yet in or near the support: ask for points, and tell their values.")
        entries = [entry for entry in record.ledger.entries if entry in usable]
        return record.ledger.points(entries), record.ledger.values(entries).astype(record.value_format.dtype)

    def _parts(self, count: int) -> Parts:
        """How the outputs are made of the columns of `_posterior(count)`."""
        return Parts.of(self._first_results(count)[1])

    def _answer(self, count: int) -> tuple[Answer, Parts]:
        state = count, hash(tuple(each.tobytes() for each in self._unanswered()))
        if state not in self._moments:
            with jax.enable_x64(True):
                self._moments[state] = self._posterior(count).integral, self._parts(count)
        return self._moments[state]

    def _estimate(self, count: int) -> Estimate:
        if self._record.value_format is None or not count:
            raise ValueError(_NO_RESULTS)
        answer, parts = self._answer(count)
        return estimate_of(answer, self._record.value_format.unflatten, parts).made_by(self)

    def _summary(self) -> str:
        with self._record.lock:
            if not self._record.usable():
                return ""
            answer, parts = self._answer(self.n)
        mean, std = parts.mean(answer.mean), parts.std(answer.std)
        return f"{mean[0]:.6g} ± {std[0]:.2g}" + (", ..." if len(mean) > 1 else "")


def _as_tolerance(value: float, name: str) -> float:
    if not float(as_scalar(value, name)) >= 0:
        raise ValueError(f"{name} must be zero or positive, not {value}.")
    return float(value)
