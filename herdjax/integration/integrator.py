"""`integrate`, and the ask/tell engine behind it."""

import copy
import os
from collections.abc import Callable, Mapping
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from herdjax.integration import storage
from herdjax.integration.design import guide_from, next_points, stage_end
from herdjax.integration.formats import PointFormat, ValueFormat, split_values
from herdjax.integration.ledger import Entry, Ledger, Status
from herdjax.integration.posterior import Posterior
from herdjax.integration.spaces import space_for
from herdjax.integration.surrogate import Noise
from herdjax.numerics.checks import as_count, as_key, as_scalar, is_traced, require_finite
from herdjax.numerics.memory import require_memory
from herdjax.quadrature import Estimate
from herdjax.quadrature.bq import as_noise

FilePath = str | os.PathLike[str]

_FEWEST_TO_STOP = 16
_FEWEST_TO_TRUST_A_CONSTANT = 64  # so many equal values put what else f does under 5% of the mass, 19 times in 20
_RECOVERY = (
    "The {count} results so far are in this exception's `integrator` (at a prompt: sys.last_value.integrator). "
    "Its run(f, n) continues, and its save(path) keeps them."
)


class EvaluationError(RuntimeError):
    """The function raised, or returned something that cannot be integrated, at `point`."""

    integrator: "Integrator"
    point: Any
    value: Any = None  # what the function returned, if it did


class Step(NamedTuple):
    """The estimate from the first n results."""

    n: int
    mean: Any
    interval: tuple[Any, Any]


def integrate(
    f: Callable[[Any], Any],
    measure: Any,
    n: int,
    *,
    key: Array | None = None,
    noise: Noise = 0.0,
    progress: bool = False,
    checkpoint: FilePath | None = None,
) -> Estimate:
    """E f(X) for X ~ measure, from exactly n calls of f, with a standard deviation for each output.

    f is any Python function of one point, and returns a number, an array or a pytree of them. `measure` is a herdjax
    measure, or a list or dict of one-dimensional SciPy distributions; with a dict, f gets a dict. This is
    `Integrator(measure, key, noise=noise).run(f, n, ...)`, which explains the keywords.
    """
    return Integrator(measure, key, noise=noise).run(f, n, progress=progress, checkpoint=checkpoint)


class Integrator:
    """Bayesian quadrature of a function that is evaluated elsewhere: `ask` for points, and `tell` their values.

    `key` scrambles the design; without one, every run is the same. `noise` is the variance of the error in each
    value, or "fit" to learn it for each output. `budget` is the number of results expected in all, if it is known:
    the last stage of the design then ends there. Everything is NumPy float64.
    """

    def __init__(
        self, measure: Any, key: Array | None = None, *, noise: Noise = 0.0, budget: int | None = None
    ) -> None:
        if is_traced((key, list(measure.values()) if isinstance(measure, Mapping) else measure)):
            raise TypeError("integrate and Integrator cannot be traced. Under jit or grad, use hj.sbq and hj.bq.")
        if isinstance(noise, str) and noise != "fit":
            raise ValueError(f"noise must be a variance or 'fit', not {noise!r}.")
        self._noise: Noise = noise if isinstance(noise, str) else float(as_noise(noise))
        high, low = np.asarray(as_key(key)).tolist()
        self._seed = high << 32 | low
        with jax.enable_x64(True):
            self._space = space_for(measure)
        self._measure = copy.copy(measure) if isinstance(measure, dict | list) else measure
        self._points = PointFormat(self._space.dim, tuple(measure) if isinstance(measure, Mapping) else None)
        self._values: ValueFormat | None = None
        self._ledger = Ledger(self._space.dim)
        self._budget = None if budget is None else self._checked_size(budget, "budget")
        # Results are only ever added, so their number identifies what was computed from them.
        self._latest: tuple[int, Posterior] | None = None
        self._moments: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def n(self) -> int:
        """The number of results."""
        return self._ledger.count(Status.DONE)

    @property
    def points(self) -> Any:
        """The points that have results, in the order those arrived."""
        return self._points.many(self._ledger.points(self._ledger.by_arrival()))

    @property
    def values(self) -> Any:
        """The results, with a row for each of `points`."""
        rows = self._ledger.values(self._ledger.by_arrival())
        return rows if self._values is None else self._values.unflatten(rows)

    @property
    def pending(self) -> Any:
        """The points that were asked for and have neither a result nor a failure yet."""
        return self._points.many(self._ledger.points(self._ledger.where(Status.PENDING)))

    @property
    def failed(self) -> Any:
        return self._points.many(self._ledger.points(self._ledger.where(Status.FAILED)))

    def ask(self, q: int = 1) -> Any:
        """q new points: an array of shape (q, d), or a dict of arrays of shape (q,). They become `pending`."""
        indices = self._planned(as_count(q, "q"))
        self._ledger.mark(indices, Status.PENDING)
        return self._points.many(self._ledger.points(indices))

    def tell(self, points: Any, values: Any) -> None:
        """Record results, in any order, for points that were asked for or are the user's own.

        `values` is a list with one value per point, or a pytree of arrays with one row per point. One point may come
        on its own, with its value. If anything is wrong, nothing is recorded.
        """
        rows, alone = self._points.rows(points)
        ledger, layout = Ledger(self._space.dim, self._ledger.entries), self._values
        for position, value in enumerate(split_values(values, len(rows), alone)):
            try:
                layout = layout or ValueFormat.of(value)
                self._enter(ledger, rows[position], layout.flatten(value))
            except (TypeError, ValueError) as error:
                raise type(error)(
                    f"Row {position}, at {self._points.describe(rows[position])}: {error} Nothing was recorded. "
                    "Pass runs that failed to fail(points), and tell the rest again."
                ) from None
        self._values, self._ledger = layout, ledger

    def fail(self, points: Any) -> None:
        """Give up on pending points. They do not count as results, and the design does not return to them."""
        ledger = Ledger(self._space.dim, self._ledger.entries)
        for row in self._points.rows(points)[0]:
            index = ledger.near(row, Status.PENDING)
            if index is not None:
                ledger.mark([index], Status.FAILED)
            elif ledger.near(row, Status.FAILED) is None:
                raise ValueError(f"{self._points.describe(row)} is not pending, so it cannot fail.")
        self._ledger = ledger

    def estimate(self) -> Estimate:
        """The posterior of the integral. Its `std` is infinite until there are four results."""
        return self._estimate(self.n)

    def converged(self, *, atol: float = 0.0, rtol: float = 0.0) -> bool:
        """Whether each output's 95% interval lies within atol + rtol·|mean| of its mean.

        This takes at least 16 results, and 64 while any output has had only one value.
        """
        atol, rtol = _as_tolerance(atol, "atol"), _as_tolerance(rtol, "rtol")
        if self.n < _FEWEST_TO_STOP:
            return False
        mean, std = self._moments_of(self.n)
        if self.n < _FEWEST_TO_TRUST_A_CONSTANT and not self._posterior(self.n).varies.all():
            return False
        return bool((NormalDist().inv_cdf(0.975) * std <= atol + rtol * np.abs(mean)).all())

    @property
    def history(self) -> list[Step]:
        """The estimate and its 95% interval as the results arrived, at about two values of n per doubling."""
        counts = {round(self.n / 2 ** (step / 2)) for step in range(2 * self.n.bit_length())}
        estimates = {count: self._estimate(count) for count in sorted(counts) if count >= 4}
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
    ) -> Estimate:
        """Call f, at pending points first, until there are n results in all, or a stage ends within the tolerance.

        With `checkpoint`, the state is saved to that path after every call. Any exception, an interrupt included,
        carries this integrator as `integrator`. If f caused it, it is an `EvaluationError` with the `point`.
        """
        if not callable(f):
            raise TypeError(f"f must be a function of one point, not {type(f)}. The order is f, measure, n.")
        n = self._checked_size(n, "n")
        has_tolerance = _as_tolerance(atol, "atol") + _as_tolerance(rtol, "rtol") > 0
        if checkpoint is not None and os.path.exists(checkpoint):
            self._require_continues(checkpoint)
        if n != self._budget:
            self._ledger.drop_planned()
            self._budget = n
        save = (lambda: None) if checkpoint is None else (lambda: self.save(checkpoint))
        save()  # a path that cannot be written must fail before the first evaluation
        try:
            with tqdm(total=n, initial=self.n, desc="integrate", unit="call", disable=not progress) as bar:
                while self.n < n:
                    if self.n and not self._ledger.count(Status.PENDING, Status.PLANNED):
                        if has_tolerance and self.converged(atol=atol, rtol=rtol):
                            break
                        if progress:
                            bar.set_postfix_str(self._summary())
                    self._evaluate(f, (self._ledger.where(Status.PENDING) or self._planned(1))[0])
                    save()
                    bar.update()
                bar.set_postfix_str(self._summary())
            return self.estimate()
        except BaseException as error:
            error.integrator = self  # type: ignore[attr-defined]
            error.add_note(_RECOVERY.format(count=self.n))
            raise

    def save(self, path: FilePath) -> None:
        """Write the whole state to one file, atomically."""
        measure, arrays = storage.describe_measure(self._measure)
        header = {
            "seed": self._seed,
            "noise": self._noise,
            "budget": self._budget,
            "names": [str(name) for name in self._points.names or ()],
            "measure": measure,
            "value": None if self._values is None else self._values.describe(),
        }
        storage.write(path, header, arrays | storage.ledger_arrays(self._ledger) | {"fingerprint": self._fingerprint()})

    @classmethod
    def load(cls, path: FilePath, measure: Any = None) -> Self:
        """Read what `save` wrote. Pass the measure again if it holds code, as a `Density` does."""
        header, arrays = storage.read(path)
        if measure is None and header["measure"] is None:
            raise ValueError(
                f"The measure of {path} holds code, which is not saved. Use Integrator.load(path, measure)."
            )
        if measure is None:
            measure = storage.rebuild_measure(header["measure"], arrays)
        self = cls(measure, noise=header["noise"])
        saved, given = arrays["fingerprint"], self._fingerprint()
        is_same = saved.shape == given.shape and np.allclose(saved, given, rtol=1e-9, atol=0, equal_nan=True)
        if not is_same or header["names"] != [str(name) for name in self._points.names or ()]:
            raise ValueError(f"{path} was saved for another measure. Pass the same inputs, in the same order.")
        self._seed, self._budget, self._ledger = header["seed"], header["budget"], storage.ledger_from(arrays)
        self._values = None if header["value"] is None else ValueFormat.rebuild(header["value"])
        return self

    def __repr__(self) -> str:
        pending, failed = self._ledger.count(Status.PENDING), self._ledger.count(Status.FAILED)
        return f"Integrator(dim={self._space.dim}, n={self.n}, pending={pending}, failed={failed})"

    def _checked_size(self, n: int, name: str) -> int:
        n = as_count(n, name)
        size = 1 << (n - 1).bit_length()
        require_memory((3 * self._space.dim + 8) * size**2, f"A model of {n} values", "Use fewer")
        return n

    def _fingerprint(self) -> np.ndarray:
        with jax.enable_x64(True):
            return self._space.fingerprint()

    def _require_continues(self, path: FilePath) -> None:
        """A checkpoint may be overwritten only by a state that has all its results."""
        saved = storage.ledger_from(storage.read(path)[1])
        theirs, ours = saved.by_arrival(), self._ledger.by_arrival()[: saved.count(Status.DONE)]
        if not np.array_equal(saved.values(theirs), self._ledger.values(ours)):
            raise FileExistsError(
                f"{path} holds {len(theirs)} results that this run would overwrite. Continue them with "
                "Integrator.load(path).run(f, n, checkpoint=path), or choose another path."
            )

    def _planned(self, count: int) -> list[int]:
        """The next entries to hand out. If too few are planned, this plans a stage."""
        ledger = self._ledger
        missing = count - ledger.count(Status.PLANNED)
        if missing > 0:
            live = len(ledger.entries) - ledger.count(Status.FAILED)
            # While most results are still out, a whole stage would be planned blind.
            if 2 * self.n >= live:
                missing = max(missing, stage_end(live, self._space.dim, self._budget) - live)
            self._checked_size(live + missing, "n")
            taken = ledger.coordinates(range(len(ledger.entries)))
            drawn = sum(not entry.is_own for entry in ledger.entries)
            guide = guide_from(self._posterior(self.n).surrogate) if self.n else None
            with jax.enable_x64(True):
                coordinates = next_points(self._space, guide, taken, drawn, missing, self._seed)
            pairs = zip(self._space.to_user(coordinates), coordinates, strict=True)
            ledger.entries += [Entry(*pair, Status.PLANNED) for pair in pairs]
        return ledger.where(Status.PLANNED)[:count]

    def _evaluate(self, f: Callable[[Any], Any], index: int) -> None:
        self._ledger.mark([index], Status.PENDING)
        row, value = self._ledger.entries[index].point, None
        try:
            value = f(self._points.one(row))
            layout = self._values or ValueFormat.of(value)
            flat = layout.flatten(value)
        except Exception as cause:
            error = EvaluationError(f"f failed at {self._points.describe(row)}. {type(cause).__name__}: {cause}")
            error.point, error.value = self._points.one(row), value
            error.add_note("That point is tried again, unless you first call integrator.fail(error.point).")
            raise error from cause
        except BaseException as interrupt:
            interrupt.point = self._points.one(row)  # type: ignore[attr-defined]
            interrupt.add_note(f"f was interrupted at {self._points.describe(row)}.")
            raise
        self._values = layout
        self._ledger.record(index, flat)

    def _enter(self, ledger: Ledger, row: np.ndarray, value: np.ndarray) -> None:
        index = ledger.equal_to(row, Status.PENDING, Status.FAILED, Status.PLANNED)
        if index is None and self._noise == 0 and (earlier := ledger.equal_to(row, Status.DONE)) is not None:
            if np.allclose(ledger.values([earlier])[0], value, rtol=1e-12, atol=0):
                return
            raise ValueError("This point already has another value. If f is random, use Integrator(..., noise='fit').")
        if index is None:
            index = ledger.near(row, Status.PENDING, Status.FAILED)
            entry = Entry(row, self._coordinates_of(row, is_own=index is None), Status.PENDING, is_own=index is None)
            index = len(ledger.entries) if index is None else index
            ledger.entries[index : index + 1] = [entry]
        ledger.record(index, value)

    def _coordinates_of(self, row: np.ndarray, *, is_own: bool) -> np.ndarray:
        with jax.enable_x64(True):
            coordinates = self._space.from_user(row[None])
            require_finite(self._space.sites(coordinates), "The point, and its score,")
            nearest = self._space.to_user(coordinates)[0]
            is_outside = not np.array_equal(nearest, row) and (np.abs(nearest - row) > self._space.slack).any()
        if is_own and is_outside:
            raise ValueError(f"It is outside the measure's support, which has {self._points.describe(nearest)}.")
        return coordinates[0]

    def _posterior(self, count: int) -> Posterior:
        if self._latest is None or self._latest[0] != count:
            self._checked_size(count, "n")
            indices = sorted(self._ledger.by_arrival()[:count])
            data = self._ledger.coordinates(indices), self._ledger.values(indices)
            with jax.enable_x64(True):
                self._latest = count, Posterior(self._space, *data, self._noise)
        return self._latest[1]

    def _moments_of(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        if count not in self._moments:
            with jax.enable_x64(True):
                self._moments[count] = self._posterior(count).moments()
        return self._moments[count]

    def _estimate(self, count: int) -> Estimate:
        if self._values is None or not count:
            raise ValueError("There are no results yet: ask for points, and tell their values.")
        return Estimate(*map(self._values.unflatten, self._moments_of(count)))

    def _summary(self) -> str:
        mean, std = self._moments_of(self.n)
        return f"{mean[0]:.6g} ± {std[0]:.2g}" + (", ..." if len(mean) > 1 else "")


def _as_tolerance(value: float, name: str) -> float:
    if not float(as_scalar(value, name)) >= 0:
        raise ValueError(f"{name} must be zero or positive, not {value}.")
    return float(value)
