"""The random check: real calls at random points, which correct the model's integral and measure its error.

For a model M of the likelihood L, a prior π, and one draw xᵢ from each of the densities q₁, ..., qₘ,

    Z = ∫ M π + E Σᵢ (L(xᵢ) − M(xᵢ)) π(xᵢ) / Q(xᵢ),    where Q = q₁ + ... + qₘ,

whatever M is. This is importance sampling with M as a control variate (Owen and Zhou, "Safe and effective importance
sampling", 2000), under the balance heuristic (Veach and Guibas, 1995), by which early draws from a poor qᵢ do no harm.
Each qᵢ is a fit to the posterior at the time, and is kept in the note of its draw. A *heavy* one has Cauchy's tails and
spans a whole mode, and a *light* one follows one of its bends. The draws also train the model, so M(xᵢ) is the
prediction with xᵢ left out.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from herdjax.inference.geometry import are_among, whitening
from herdjax.inference.mode import RULED_OUT, Mode
from herdjax.inference.priors import Prior
from herdjax.inference.runs import Noted, Purpose, Runs
from herdjax.numerics.importance import log_sum, moments, resampled_counts

_HEAVY_FREEDOM, _LIGHT_FREEDOM = 1, 8
_HEAVY_SCALE = 1.2  # in median absolute deviations of the posterior
_LIGHT_SCALE = 1.1  # in the standard deviations of one component of a mode's mixture
_NARROWEST = 0.1  # of the standard deviation: the median deviation of a discrete parameter can be nothing
HEAVY_SHARES = 0.25, 0.8  # of the draws: the least and the most
_RAREST = 30.0  # nats of the prior below a mode's centre: a likelihood need not be defined at such wild values
_TRIES = 128  # for each draw, which measure how much of its distribution can be run
_PROBES = 256  # of a mode's draws, at which the reach of the checks is measured
_MOST_LOG_TERM = 100.0  # so that squares do not overflow
_LEAST_CHECKS = 8  # effective ones
# Until a larger one is seen, no term is expected to exceed the mass that this many average checks stand for.
_UNSEEN = 2
_TOLERANCE, _NOISE_TOLERANCE = 0.06, 0.25  # on the standard deviation of log Z: in nats, and in those of the noise


class Student(NamedTuple):
    """centre + z root, where the entries of the row z are independent and follow Student's t."""

    freedom: float
    centre: np.ndarray
    root: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        points = self.centre + rng.standard_t(self.freedom, (count, len(self.centre))) @ self.root
        return points, self.log_density(points)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        z, freedom = (points - self.centre) @ np.linalg.inv(self.root), self.freedom
        logs = -(freedom + 1) / 2 * np.log1p(z**2 / freedom) - special.betaln(0.5, freedom / 2) - np.log(freedom) / 2
        return logs.sum(1) - np.linalg.slogdet(self.root)[1]


def note_size(dim: int) -> int:
    """Of a check's note, which is the longest kind."""
    return 3 + 2 * dim + dim**2


def draw_checks(mode: Mode, taken: np.ndarray, count: int, heavy_share: float, rng: np.random.Generator) -> list[Noted]:
    """Up to `count` random points near a mode that the prior allows, and that are not `taken`.

    After its purpose, a note holds the freedom, the log of the share of the `Student` that could have been drawn, the
    draw before any rounding to a discrete level, the centre and the root.
    """
    prior, mixture, checks = mode.prior, mode.mixture, []
    centre, covariance = moments(*mode.seed.cloud)
    whiten = whitening(covariance)
    spreads = np.quantile(np.abs((mode.draws - centre) @ whiten), 0.5, 0, weights=mode.weights, method="inverted_cdf")
    heavy = Student(_HEAVY_FREEDOM, centre, _HEAVY_SCALE * spreads.clip(_NARROWEST)[:, None] * np.linalg.inv(whiten))
    for _ in range(count):
        part = rng.choice(len(mixture.shares), p=mixture.shares)
        light = Student(_LIGHT_FREEDOM, mixture.means[part], _LIGHT_SCALE * mixture.roots[part].T)
        source = heavy if rng.random() < heavy_share else light
        tries, logs = prior.draw(source, _TRIES, rng)
        points, log_prior = prior.nearest(tries), prior.log_density(tries)
        is_allowed = (prior.unwrapped(tries, source.centre) == tries).all(1) & ~are_among(points, taken)
        is_allowed &= log_prior > prior.log_density(mode.centre[None]) - _RAREST
        odds = is_allowed * np.exp(logs + source.log_density(tries) - log_prior)
        if odds.any():
            row = rng.choice(len(odds), p=odds / odds.sum())
            head = [Purpose.CHECK, source.freedom, np.log(odds.sum())]
            checks.append((points[row], np.concatenate([head, tries[row], source.centre, source.root.ravel()])))
            taken = np.vstack([taken, points[row]])
    return checks


class Check(NamedTuple):
    """What the random draws say of the modes' models. Masses are in units of the models' own integral."""

    points: np.ndarray
    terms: np.ndarray  # each draw's part of the correction
    expected_variance: float  # of their sum, if the models' own standard deviations are right
    effective_count: float  # as many draws from the posterior itself would check it as well
    heavy_share: float  # of the next draws: what the heavy ones have of Q where that variance lies
    edge_error: float  # the mass that may be on the wrong side of an edge of zero likelihood
    noise: float  # the standard deviation of a value

    @classmethod
    def of(cls, modes: list[Mode], runs: Runs, owners: np.ndarray, rng: np.random.Generator) -> Self:
        """`owners` has the index of each run's mode."""
        prior, masses = modes[0].prior, np.array([mode.log_mass for mode in modes])
        log_mass, shares = log_sum(masses), special.softmax(masses)
        rows = np.flatnonzero(runs.purposes == Purpose.CHECK)
        notes, terms = runs.notes[rows], np.zeros(len(rows))
        draws = notes[:, 3 : 3 + prior.dim]
        log_weights = prior.log_density(draws) - _log_density(notes, draws, prior) - log_mass
        for index, mode in enumerate(modes):
            is_own = owners[rows] == index
            # The exponential of a noisy value is too high by a factor of exp(variance / 2), on average.
            real = runs.values[rows[is_own]] - mode.noise**2 / 2
            modelled = mode.top + mode.heights(mode.predict_held_out(runs, rows[is_own]))
            terms[is_own] = [1, -1] @ np.exp(np.minimum(log_weights[is_own] + [real, modelled], _MOST_LOG_TERM))
        variance, heavy, sparseness = np.sum([_reach(mode, notes, log_mass, rng) for mode in modes], 0) + 1e-300
        # An edge may be wrong within its margin. It may also bend between runs, by about the mass of one check.
        edges = [np.hypot(mode.edge_risks.sum(), sparseness * mode.cut_share**0.5) / 2 for mode in modes]
        heavy_share, noise = np.clip(heavy / variance, *HEAVY_SHARES), modes[shares.argmax()].noise
        return cls(runs.points[rows], terms, variance, 1 / sparseness, heavy_share, shares @ edges, noise)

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
        return self.effective_count < _LEAST_CHECKS

    @property
    def is_passed(self) -> bool:
        return not self.is_thin and self.variance + self.edge_error**2 < self.tolerance**2


def _reach(mode: Mode, notes: np.ndarray, log_mass: float, rng: np.random.Generator) -> np.ndarray:
    """A mode's part of the expected variance, of that times the heavy draws' share, and of 1 / `effective_count`.

    The probes follow a raised version of the model, since a model that is too low far out loses mass unseen.
    """
    prior, heights, raised = mode.prior, mode.heights(mode.prediction), mode.raised_heights()
    masses = np.exp(np.minimum(mode.top - log_mass + raised + mode.log_weights, 0)) + 1e-300
    probes, copies = resampled_counts(masses, _PROBES, rng)
    points, ratios, is_heavy = mode.draws[probes], np.exp(heights - raised)[probes], notes[:, 1] == _HEAVY_FREEDOM
    # A probe that has been run, as in a discrete prior, needs no check.
    shares = masses.sum() * copies / _PROBES * ~are_among(prior.nearest(points), mode.runs.points)
    heavy, light = (_log_density(notes[rows], points, prior) for rows in (is_heavy, ~is_heavy))
    # The mass that a check at each probe would stand for.
    logs = mode.top - log_mass + raised[probes] + prior.log_density(points) - np.logaddexp(heavy, light)
    loads = np.exp(np.minimum(logs, 0))
    sparseness = shares @ (loads * ratios**2)
    # Uncapped, one far probe that no check has come near would set the variance.
    loads = np.minimum(loads, _UNSEEN * sparseness / (shares @ ratios + 1e-300))
    variances = shares * loads * ((1 - ratios) ** 2 + mode.noise**2)
    return np.array([variances.sum(), variances @ special.expit(heavy - light), sparseness])


def _log_density(notes: np.ndarray, points: np.ndarray, prior: Prior) -> np.ndarray:
    """log Q, for the checks with these notes."""
    total, dim = np.full(len(points), RULED_OUT), prior.dim
    # The draws of one stage share a few distributions.
    sources, places = np.unique(np.delete(notes, np.r_[0, 2 : 3 + dim], axis=1), axis=0, return_inverse=True)
    for row, weight in zip(sources, np.bincount(places.ravel(), np.exp(-notes[:, 2])), strict=True):
        source = Student(row[0], row[1 : 1 + dim], row[1 + dim :].reshape(dim, dim))
        total = np.logaddexp(total, source.log_density(prior.unwrapped(points, source.centre)) + np.log(weight))
    return total
