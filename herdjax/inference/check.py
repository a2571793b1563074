"""The random check: real calls at random points, which correct the model's integral and measure its error.

For a model M of the likelihood L, a prior π, and one draw xᵢ from each of the densities q₁, ..., qₘ,

    Z = ∫ M π + E Σᵢ (L(xᵢ) − M(xᵢ)) π(xᵢ) / Q(xᵢ),    where Q = q₁ + ... + qₘ,

whatever M is. This is importance sampling with M as a control variate (Owen and Zhou, "Safe and effective importance
sampling", 2000), under the balance heuristic (Veach and Guibas, 1995), by which early draws from a poor qᵢ do no harm.
Each qᵢ is a heavy-tailed fit to the posterior at the time, and is kept in the note of its draw. The draws also train the
model, so M(xᵢ) is the prediction with xᵢ left out.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from herdjax.inference.geometry import are_among, whitening
from herdjax.inference.mode import RULED_OUT, Mode
from herdjax.inference.priors import Prior
from herdjax.inference.runs import Noted, Purpose, Runs
from herdjax.numerics.importance import log_sum, moments, resampled_counts

# Half of the draws follow the whole mode, with tails for a Cauchy likelihood. The others follow its bends.
import os
K=lambda n,d:float(os.environ.get(n,d))
_HEAVY_FREEDOM, _LIGHT_FREEDOM = K("HF",1), 8
_WIDENING = K("WI",1.2)  # a heavy draw's scale, in median absolute deviations of the posterior
_LIGHT_SCALE = 1.1
_HEAVY_SHARES = K("H0",0.25), K("H1",0.8)  # the least and the most
_LEAST_CHECKS = 8  # effective ones
_TOLERANCE, _NOISE_TOLERANCE = K("TOL",0.06), 0.25  # on the standard deviation of log Z: in nats, and in those of the noise
_TRIES = 128  # for each draw, which measure how much of its distribution can be run
_PROBES = 256  # of a mode's draws, at which the reach of the checks is measured
_MOST_LOG_TERM = 100.0  # so that squares do not overflow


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


def draw_checks(mode: Mode, taken: np.ndarray, count: int, heavy_share: float, rng: np.random.Generator) -> list[Noted]:
    """Up to `count` random points near a mode that the prior allows, and that are not `taken`.

    After its purpose, a note holds the freedom, the log of the share of the `Student` that could have been drawn, the
    draw before any rounding to a discrete level, the centre and the root.
    """
    prior, mixture, checks = mode.prior, mode.mixture, []
    centre, covariance = moments(*mode.seed.cloud)
    whiten = whitening(covariance)
    spreads = np.quantile(
        np.abs((mode.draws - centre) @ whiten), 0.5, axis=0, weights=mode.weights, method="inverted_cdf"
    )
    heavy = Student(_HEAVY_FREEDOM, centre, _WIDENING * spreads.clip(0.1)[:, None] * np.linalg.inv(whiten))
    for _ in range(count):
        part = rng.choice(len(mixture.shares), p=mixture.shares)
        light = Student(_LIGHT_FREEDOM, mixture.means[part], _LIGHT_SCALE * mixture.roots[part].T)
        source = heavy if rng.random() < heavy_share else light
        tries, logs = prior.draw(source, _TRIES, rng)
        points = prior.nearest(tries)
        is_allowed = (prior.unwrapped(tries, source.centre) == tries).all(1) & ~are_among(points, taken)
        odds = is_allowed * np.exp(logs + source.log_density(tries) - prior.log_density(tries))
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
    heavy_share: float  # of the next draws: about what the heavy ones have of the terms
    noise: float  # the standard deviation of a value

    @classmethod
    def of(cls, modes: list[Mode], runs: Runs, owners: np.ndarray, rng: np.random.Generator) -> Self:
        """`owners` has the index of each run's mode."""
        prior, log_mass = modes[0].prior, log_sum(np.array([mode.log_mass for mode in modes]))
        rows = np.flatnonzero(runs.purposes == Purpose.CHECK)
        notes, terms = runs.notes[rows], np.zeros(len(rows))
        draws = notes[:, 3 : 3 + prior.dim]
        log_weights = prior.log_density(draws) - _log_density(notes, draws, prior) - log_mass
        variance = sparseness = heavy = 0.0
        for index, mode in enumerate(modes):
            is_own = owners[rows] == index
            # The exponential of a noisy value is too high by a factor of exp(variance / 2), on average.
            real = runs.values[rows[is_own]] - mode.noise**2 / 2
            modelled = mode.top + mode.heights(mode.predict_held_out(runs, rows[is_own]))
            terms[is_own] = [1, -1] @ np.exp(np.minimum(log_weights[is_own] + [real, modelled], _MOST_LOG_TERM))

            variances, loads, heavy_shares = _reach(mode, notes, log_mass, rng)
            variance, sparseness = variance + variances.sum(), sparseness + loads.sum()
            heavy += variances @ heavy_shares
        heavy_share = np.clip(heavy / (variance + 1e-300), *_HEAVY_SHARES)
        noise = max(modes, key=lambda mode: mode.log_mass).noise
        return cls(runs.points[rows], terms, variance, 1 / max(sparseness, 1e-9), heavy_share, noise)

    @property
    def tolerance(self) -> float:
        """The largest standard deviation of log Z that counts as converged."""
        return float(np.hypot(_TOLERANCE, _NOISE_TOLERANCE * self.noise))

    @property
    def is_thin(self) -> bool:
        return self.effective_count < _LEAST_CHECKS

    @property
    def is_passed(self) -> bool:
        return not self.is_thin and self.variance < self.tolerance**2

    @property
    def variance(self) -> float:
        """Of the sum of the terms. A few draws can miss the largest errors, so the model's own view is a floor."""
        return max(float(self.terms @ self.terms), self.expected_variance)

    @property
    def shrinkage(self) -> float:
        """The factor on the terms: near 1 if they show an error, and 0 if chance explains their sum.

        It is James and Stein's. Without it, the check would add its own noise to a model that is right.
        """
        return max(1 - min(4 * self.variance, (K("SH",2) / self.effective_count + self.noise) ** 2) / (self.terms.sum() ** 2 + 1e-300), 0)


def _reach(mode: Mode, notes: np.ndarray, log_mass: float, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """For some probes of a mode: their parts of the expected variance and of 1 / `effective_count`, and of Q's share
    that is heavy.

    They follow a raised version of the model, since a model that is too low far out loses mass unseen.
    """
    prior, raised = mode.prior, mode.top + mode.raised_heights - log_mass
    masses = np.exp(np.minimum(raised + mode.log_weights, 0)) + 1e-300
    probes, copies = resampled_counts(masses, _PROBES, rng)
    points, ratios = mode.draws[probes], np.exp(mode.heights(mode.prediction) - mode.raised_heights)[probes]
    is_heavy = notes[:, 1] == _HEAVY_FREEDOM
    heavy, light = (_log_density(notes[rows], points, prior) for rows in (is_heavy, ~is_heavy))
    # The share of the mass that a check at each probe would stand for. A probe that has been run needs none.
    loads = np.exp(np.minimum(raised[probes] + prior.log_density(points) - np.logaddexp(heavy, light), 0))
    shares = masses.sum() * copies / _PROBES * ~are_among(prior.nearest(points), mode.runs.points)
    sparseness = shares * loads * ratios**2
    capped = np.minimum(loads, K("CAP",2) * sparseness.sum() / (shares @ ratios + 1e-300))
    return shares * capped * ((1 - ratios) ** 2 + mode.noise**2), sparseness, special.expit(heavy - light)


def _log_density(notes: np.ndarray, points: np.ndarray, prior: Prior) -> np.ndarray:
    """log Q, for the checks with these notes."""
    total, dim = np.full(len(points), RULED_OUT), prior.dim
    for note in notes:
        source = Student(note[1], note[3 + dim : 3 + 2 * dim], note[3 + 2 * dim :].reshape(dim, dim))
        total = np.logaddexp(total, source.log_density(prior.unwrapped(points, source.centre)) - note[2])
    return total
