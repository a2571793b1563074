"""The random check: real calls at random points, which correct the model's integral and measure its error.

For a model M of the likelihood L, a prior π, and one draw xᵢ from each of the densities q₁, ..., qₘ,

    Z = ∫ M π + E (1/m) Σᵢ (L(xᵢ) − M(xᵢ)) π(xᵢ) / qᵢ(xᵢ),

whatever M is. This is importance sampling with M as a control variate (Owen and Zhou, "Safe and effective importance
sampling", 2000). The variance is least if qᵢ follows |L − M| π, so most draws follow the model's own idea of that. The
rest have Cauchy's tails, for mass that it does not expect. The note of each draw keeps qᵢ / π there. The draws also
train the model, so M(xᵢ) is the prediction with xᵢ left out.

A draw from an early and poor qᵢ could have a huge weight. So draws are weighted to stand for the latest density q, by
q / qᵢ, up to a limit. The sum of those weights takes the place of m, which also allows for draws that failed.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from herdjax.inference.geometry import are_among, whitening
from herdjax.inference.mode import RULED_OUT, Mode, Prediction
from herdjax.inference.runs import Noted, Purpose, Runs
from herdjax.numerics.importance import log_sum, moments, resampled_counts

_HEAVY_SCALE = 1.2  # in median absolute deviations of the posterior
_NARROWEST = 0.1  # of the standard deviation: the median deviation of a discrete parameter can be nothing
# Mass that a model does not expect, such as an outlier term's, shows only in heavy draws. So a rough model has more of
# them, and a standard deviation of at least `_HIDDEN` over their number.
_HEAVY_SHARES, _HIDDEN = (0.2, 0.5), 2.5
_ROUGH = 0.1  # nats of `Mode.uncertainty`. Below it, the extra draws and that floor fall as its square.
_HEAVY_POOL = 512
_RAREST = 30.0  # nats of the prior below a mode's centre: a likelihood need not be defined at such wild values
_MOST_WEIGHT = 3.0  # on q / qᵢ
_MOST_LOG_TERM = 100.0  # so that squares do not overflow
_LEAST_CHECKS = 8  # effective ones
# Until a larger one is seen, no term is expected to exceed the mass that this many average checks stand for.
_UNSEEN = 2
_TOLERANCE, _NOISE_TOLERANCE = 0.06, 0.25  # on the standard deviation of log Z: in nats, and in those of the noise


class Cauchy(NamedTuple):
    """centre + z root, where the entries of the row z are independent and follow Cauchy's distribution."""

    centre: np.ndarray
    root: np.ndarray

    @classmethod
    def spanning(cls, mode: Mode) -> Self:
        """Centred on the mode, and a little wider than its median deviation along each whitened axis."""
        centre, covariance = moments(*mode.seed.cloud)
        offsets = np.abs((mode.draws - centre) @ (whiten := whitening(covariance)))
        spreads = np.quantile(offsets, 0.5, 0, weights=mode.weights, method="inverted_cdf")
        return cls(centre, _HEAVY_SCALE * spreads.clip(_NARROWEST)[:, None] * np.linalg.inv(whiten))

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        points = self.centre + rng.standard_cauchy((count, len(self.centre))) @ self.root
        return points, self.log_density(points)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        z = (points - self.centre) @ np.linalg.inv(self.root)
        return -np.log(np.pi * (1 + z**2)).sum(1) - np.linalg.slogdet(self.root)[1]


class Checker:
    """A mode's density q for checks. It is drawn from by resampling a pool: the mode's draws, and some heavy ones."""

    def __init__(self, mode: Mode, rng: np.random.Generator) -> None:
        """Finds each pool point's chance and log (q / π), and the `variance` and `sparseness` of one draw from q."""
        self.mode, self._heavy, prior = mode, Cauchy.spanning(mode), mode.prior
        far, far_logs = mode.draw(self._heavy, _HEAVY_POOL, rng)
        pool, logs = np.vstack([mode.draws, far]), np.append(mode.log_weights, far_logs)
        # Wild draws get no weight, and are moved in, since the prior's quantiles may be NaN out there.
        is_tame = prior.log_density(pool) > prior.log_density(mode.centre[None]) - _RAREST
        pool, is_own = np.where(is_tame[:, None], pool, mode.centre), np.arange(len(pool)) < len(mode.draws)
        self._points, far = prior.nearest(pool), pool[~is_own]
        # A point that has been run, as in a discrete prior, needs no check.
        logs += RULED_OUT * (~is_tame | are_among(self._points, mode.runs.points))

        raised, errors = self._errors(mode.prediction)
        self._usual_error = mode.weights @ errors + 1e-9
        parts = np.hstack([self._parts(mode.draws, mode.prediction), self._parts(far, mode.predict(far))])
        # Row 0 is the part that follows the model, drawn from the mode's draws. Row 1 is the heavy part, from `far`.
        odds = logs + parts + RULED_OUT * np.array([~is_own, is_own])
        totals = special.logsumexp(odds, 1, keepdims=True).clip(RULED_OUT / 2)
        self.roughness = np.clip(mode.uncertainty / _ROUGH, 0, 1) ** 2
        heavy_share = np.interp(self.roughness, [0, 1], _HEAVY_SHARES)
        self._factors = np.log([[1 - heavy_share], [heavy_share]]) - totals
        self._chances = np.exp(self._factors + odds).sum(0)
        self._logs = np.logaddexp(*self._factors + parts)

        # For one draw, with M scaled to a mass of 1: ∫ (L − M)² π² / q as the model expects it, and ∫ M² π² / q.
        # The inverse of the second is how many draws from the posterior one check is worth.
        loads = (logs - self._logs)[is_own] + 2 * (mode.top - mode.log_mass)
        self.variance = np.exp(loads + 2 * raised) @ errors**2
        self.sparseness = np.exp(loads + 2 * mode.heights(mode.prediction)).sum()

    def log_densities(self, points: np.ndarray, prediction: Prediction) -> np.ndarray:
        """log (q / π) as two rows for `logaddexp`: the part that follows the model, and the heavy one."""
        return self._factors + self._parts(points, prediction)

    def draw(self, taken: np.ndarray, count: int, rng: np.random.Generator) -> list[Noted]:
        """Up to `count` points that are not `taken`. After its purpose, the note of each has log (q / π)."""
        chances = self._chances * ~are_among(self._points, taken)
        if not (count and chances.any()):
            return []
        rows = resampled_counts(chances, count, rng)[0]
        rows = rng.permutation(rows[np.unique(self._points[rows], axis=0, return_index=True)[1]])
        return [(self._points[row], np.array([Purpose.CHECK, self._logs[row]])) for row in rows]

    def _errors(self, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """log M raised by a standard deviation, and the expected |L − M| as a share of that raised M.

        q follows the raised model, since checks would seldom go where M is too low.
        """
        raised = self.mode.raised_heights(prediction)
        return raised, np.hypot(np.expm1(np.minimum(self.mode.heights(prediction) - raised, 0)), self.mode.noise)

    def _parts(self, points: np.ndarray, prediction: Prediction) -> np.ndarray:
        """The log of each part of q over π, up to a constant: the one that follows the model, and the heavy one."""
        (raised, errors), prior = self._errors(prediction), self.mode.prior
        heavy = self._heavy.log_density(prior.unwrapped(points, self._heavy.centre)) - prior.log_density(points)
        return np.array([raised + np.log(errors + self._usual_error), heavy])


class Check(NamedTuple):
    """What the random draws say of the modes' models. Masses are in units of the models' own integral."""

    checkers: list[Checker]
    points: np.ndarray
    terms: np.ndarray  # each draw's part of the correction
    expected_variance: float  # of their sum, if the models' own standard deviations are right
    effective_count: float  # as many draws from the posterior itself would check it as well
    edge_error: float  # the mass that may be on the wrong side of an edge of zero likelihood
    noise: float  # the standard deviation of a value

    @classmethod
    def of(cls, modes: list[Mode], runs: Runs, owners: np.ndarray, rng: np.random.Generator) -> Self:
        """Each check's term (L − M) π / (m qᵢ), and the errors, over all modes. `owners` has each run's mode."""
        masses, checkers = np.array([mode.log_mass for mode in modes]), [Checker(mode, rng) for mode in modes]
        is_check, terms, shares = runs.purposes == Purpose.CHECK, np.zeros(len(owners)), special.softmax(masses)
        variance, sparseness, edge_error = 0.0, 1e-300, 0.0
        for index, (mode, checker, share) in enumerate(zip(modes, checkers, shares, strict=True)):
            rows = np.flatnonzero(is_check & (owners == index))
            prediction = mode.predict_held_out(runs, rows)
            # The logs of q / π and qᵢ / π, and how many draws from q the checks are worth.
            now = np.logaddexp(*(parts := checker.log_densities(runs.points[rows], prediction)))
            then = np.maximum(runs.notes[rows, 1], now - np.log(_MOST_WEIGHT))
            count = np.clip(np.exp(now - then).sum(), 1, max(len(rows), 1))
            # The exponential of a noisy value is too high by a factor of exp(variance / 2), on average.
            logs = [runs.values[rows] - mode.noise**2 / 2, mode.top + mode.heights(prediction)] - then - log_sum(masses)
            terms[rows] = [1, -1] @ np.exp(np.minimum(logs, _MOST_LOG_TERM)) / count
            # The share of the mass that could have escaped this many heavy draws.
            hidden = checker.roughness * _HIDDEN / max(np.exp(parts[1] - then).sum(), _HIDDEN)
            variance += share**2 * max(checker.variance / count, hidden**2)
            # A mode with no check counts in full, so that many such modes do not average each other out.
            sparseness += (share**2 if len(rows) else share) * checker.sparseness / count
            # An edge may be wrong within its margin. It may also bend between runs, by about the mass of one check.
            bend = min(checker.sparseness / count, 1) * mode.cut_share**0.5
            edge_error += share * np.hypot(mode.edge_risks.sum(), bend) / 2
        noise = modes[shares.argmax()].noise
        return cls(checkers, runs.points[is_check], terms[is_check], variance, 1 / sparseness, edge_error, noise)

    @property
    def variance(self) -> float:
        """Of the sum of the terms. A few draws can miss the largest errors, so the models' own view is a floor."""
        return max(float(self.terms @ self.terms), self.expected_variance)

    @property
    def shrinkage(self) -> float:
        """The factor on the terms: 0 if their sum is small and chance explains it, and near 1 otherwise.

        It is the garrote of Breiman (1995). Without it, the check would add its own noise to a model that is right.
        """
        threshold = min(2 * self.variance**0.5, _UNSEEN / self.effective_count + self.noise)
        return max(1 - threshold**2 / (self.terms.sum() ** 2 + 1e-300), 0)

    @property
    def tolerance(self) -> float:
        """The largest standard deviation of log Z that counts as converged. Past a nat, noise earns it no more."""
        return float(np.hypot(_TOLERANCE, _NOISE_TOLERANCE * min(self.noise, 1)))

    @property
    def is_thin(self) -> bool:
        """Whether there are too few checks to trust their variance."""
        return self.effective_count < _LEAST_CHECKS

    @property
    def is_passed(self) -> bool:
        return not self.is_thin and self.variance + self.edge_error**2 < self.tolerance**2
