"""The evidence, its error bar and the posterior, from a stage's models."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy import special

from herdjax.inference.mode import RULED_OUT, Mode, View
from herdjax.inference.sampling import effective_size, log_sum, resampled
from herdjax.inference.stage import Stage, first_size
from herdjax.measures import Empirical
from herdjax.numerics.checks import as_count, as_key
from herdjax.numerics.memory import draw_floats, require_memory
from herdjax.quadrature import Estimate
from herdjax.runs.points import PointFormat

_REPLICATES = 8  # sets of draws, whose spread gives the sampling error
_COVARIANCE_DRAWS = 400
_DRIFT_SINCE = 0.8  # of the runs
# The factors on the posterior's own deviation and on the pointwise one, which make 95% intervals hold.
_INTEGRATED, _POINTWISE = 2.0, 0.2
_MOST_DRIFT, _MOST_LOO_ERROR, _MOST_SHORTFALL, _MOST_STD = 0.15, 3.0, 0.1, 0.25
_NEGLIGIBLE = 1e-3  # a share of the posterior


class ModeShare(NamedTuple):
    """One mode of the posterior."""

    share: float
    mean: np.ndarray  # in the columns of `posterior`


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """What the runs of a log-likelihood say. Everything is NumPy float64."""

    log_evidence: Estimate
    doubts: tuple[str, ...]  # why it has not converged
    modes: tuple[ModeShare, ...]  # the largest first
    n: int
    integrator: Any  # the `EvidenceIntegrator`, with all the runs
    _rows: np.ndarray
    _weights: np.ndarray
    _format: PointFormat

    @property
    def converged(self) -> bool:
        """Whether the mass has been found, the estimate has settled, and the model passes its leave-one-out check."""
        return not self.doubts

    @property
    def names(self) -> list[Any]:
        """Of the columns of `posterior`: their positions, unless the prior is a dict."""
        return self._format.column_names

    @property
    def posterior(self) -> Empirical:
        """Weighted draws in the user's units, with columns in the prior's order."""
        self._require_mass()
        return Empirical(self._format.filled(self._rows), self._weights.copy())

    def sample(self, n: int, key: Array | None = None) -> Any:
        """n independent draws from `posterior`, as `ask` gives points: in shape (n, d), or a dict of arrays."""
        self._require_mass()
        require_memory(draw_floats(n := as_count(n), self._format.width), f"Drawing {n} points", "Draw them in batches")
        rng = np.random.default_rng(np.asarray(as_key(key)))
        return self._format.many(rng.choice(self._rows, n, p=self._weights))

    def __repr__(self) -> str:
        estimate, state = self.log_evidence, "not converged: " + "; ".join(self.doubts) if self.doubts else "converged"
        modes = f", {len(self.modes)} modes" if len(self.modes) > 1 else ""
        return f"Evidence(log Z = {estimate.mean:.3f} ± {estimate.std:.2g} from {self.n} calls{modes}, {state})"

    def _require_mass(self) -> None:
        if not len(self._rows):
            raise ValueError(f"All {self.n} values are -inf, so there is no posterior yet. Run more, or check the prior.")


class Assessment(NamedTuple):
    mean: float
    std: float
    doubts: tuple[str, ...]
    parts: list[tuple[np.ndarray, np.ndarray]]  # draws in standard coordinates, and their weights, for each mode


class _Integral(NamedTuple):
    """Of one mode's model over its cell."""

    draws: np.ndarray
    logs: np.ndarray  # of each draw's part of the evidence
    log_mass: float
    variance: float  # of that
    check: tuple[np.ndarray, np.ndarray]  # some of the draws with the prior's log weights, to compare stages on


def assess(stage: Stage, size: int, seed: int) -> Assessment:
    """From `size` draws for each replicate of each mode."""
    if not stage.modes:
        return Assessment(-np.inf, np.inf, ("every value so far is -inf",), [])
    rng = np.random.default_rng([seed, stage.count, size])
    integrals = [_integral(stage, index, size, rng) for index in range(len(stage.modes))]
    masses = np.array([each.log_mass for each in integrals])
    mean, shares = log_sum(masses), special.softmax(masses)
    shortfall = log_sum(masses - mean + [mode.shortfall for mode in stage.modes])
    drift = _drift(stage, *map(np.concatenate, zip(*(each.check for each in integrals), strict=True)))
    variance = shares**2 @ [each.variance for each in integrals] + stage.prior.variance
    std = float(np.sqrt(variance + drift**2 + shortfall**2))
    loo_error = sum(share * min(mode.model.loo_error, 1e6) for share, mode in zip(shares, stage.modes, strict=True))
    checks = {
        "the mass has not been found": shortfall < _MOST_SHORTFALL,
        "the estimate is drifting": drift < max(_MOST_DRIFT, variance**0.5) and stage.count > 2 * first_size(stage.prior.dim),
        "the model fails its leave-one-out check": loo_error < _MOST_LOO_ERROR,
        "the error bar is wide": std < _MOST_STD,
    }
    if doubts := tuple(doubt for doubt, passes in checks.items() if not passes):
        std = 2 * max(std, _MOST_STD)  # the terms above all trust the model in some measure
    parts = [(each.draws, share * special.softmax(each.logs)) for each, share in zip(integrals, shares, strict=True)]
    return Assessment(mean, std, doubts, parts)


def evidence_from(assessment: Assessment, stage: Stage, integrator: Any, n: int, estimate: Estimate) -> Evidence:
    layout, modes = stage.prior.space.layout, []
    rows, weights = [np.empty((0, stage.prior.dim))], [np.empty(0)]
    for draws, masses in assessment.parts:
        if (is_kept := masses > 1e-6 / len(masses)).any():
            rows.append(stage.prior.to_user(draws[is_kept]))
            weights.append(masses[is_kept])
            if (share := float(masses.sum())) > _NEGLIGIBLE:
                modes.append(ModeShare(share, layout.filled(weights[-1] @ rows[-1] / weights[-1].sum())))
    modes.sort(key=lambda mode: -mode.share)
    masses = np.concatenate(weights)
    return Evidence(
        estimate, assessment.doubts, tuple(modes), n, integrator, np.vstack(rows), masses / masses.sum(), layout
    )


def edge_doubts(mode: Mode, view: View, log_weights: np.ndarray) -> np.ndarray:
    """Each draw's share of the mass, times the chance that it is on the wrong side of the edge."""
    if mode.edge is None:
        return np.zeros(len(log_weights))
    weights = special.softmax(log_weights + mode.heights(view._replace(margin=np.abs(view.margin))))
    return weights * np.maximum(1 - np.abs(view.margin), 0) / 2 / max(weights @ (view.margin >= 0), 1e-3)


def _integral(stage: Stage, index: int, size: int, rng: np.random.Generator) -> _Integral:
    mode, prior = stage.modes[index], stage.prior
    sets = [prior.draw(mode.proposal, size, rng) for _ in range(_REPLICATES)]
    sets = [(draws, logs + RULED_OUT * (stage.owners(draws) != index)) for draws, logs in sets]
    views = [mode.look(draws) for draws, _ in sets]
    parts = [logs + mode.log_likelihoods(view) for (_, logs), view in zip(sets, views, strict=True)]
    draws, log_weights = map(np.concatenate, zip(*sets, strict=True))
    view, logs = View(*map(np.concatenate, zip(*views, strict=True))), np.concatenate(parts) - np.log(_REPLICATES)
    weights, slopes = special.softmax(logs), mode.slopes(view) / mode.beta

    sampling = _REPLICATES * special.softmax(list(map(log_sum, parts))).var(ddof=1)
    if not prior.is_exact:
        sampling += 1 / effective_size(special.softmax(parts[0]))
    rows, copies = resampled(weights, _COVARIANCE_DRAWS, rng)
    loads, deviations = copies / _COVARIANCE_DRAWS * slopes[rows], np.minimum(view.deviation * slopes, 3)
    integrated = max(loads @ mode.model.process.covariance(view.sites[rows]) @ loads, 0)
    variance = _INTEGRATED**2 * integrated + (_POINTWISE * weights @ deviations) ** 2 + sampling
    variance += (edge_doubts(mode, view, log_weights).sum() / 2) ** 2
    # The mean of a log-normal is above the exponential of its mean.
    log_mass = mode.top + log_sum(logs) + min(weights @ deviations**2, 1) / 2
    return _Integral(draws, logs, log_mass, variance, sets[0])


def _drift(stage: Stage, draws: np.ndarray, log_weights: np.ndarray) -> float:
    """How far the last fifth of the runs moved the estimate, on the same draws so that their error cancels."""
    earlier = stage.earlier
    while earlier and earlier.earlier and earlier.count > _DRIFT_SINCE * stage.count:
        earlier = earlier.earlier
    if not (earlier and earlier.modes):
        return np.inf
    masses = []
    for each in (stage, earlier):
        owners, logs = each.owners(draws), np.empty(len(draws))
        for index, mode in enumerate(each.modes):
            logs[owners == index] = mode.top + mode.log_likelihoods(mode.look(draws[owners == index]))
        masses.append(log_sum(logs + log_weights))
    return abs(masses[0] - masses[1])
