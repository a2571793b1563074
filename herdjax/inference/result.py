"""What `evidence` returns."""

import dataclasses
import warnings
from typing import Any, NamedTuple, Self

import numpy as np

from herdjax.inference.assessment import Assessment
from herdjax.inference.stage import Stage
from herdjax.inference.table import Table, unwrapped
from herdjax.measures import Empirical
from herdjax.numerics.checks import Key, as_count, as_key
from herdjax.numerics.memory import draw_floats, require_memory
from herdjax.quadrature.estimate import Estimate
from herdjax.tables.points import PointFormat

_LEAST_SHARE = 1e-3  # of the posterior, for a mode to be listed
_LEAST_MASS = 1e-6  # of the posterior, in all the draws of a mode that are left out


class ModeShare(NamedTuple):
    """One mode of the posterior."""

    share: float
    mean: np.ndarray  # in the columns of `posterior`


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """What the calls of a log-likelihood say, as `evidence` returns it. Everything is NumPy float64.

    `a - b` is the log of the Bayes factor, as an `Estimate`. It warns if either result has not converged.

    Attributes:
        log_evidence: An `Estimate` of log Z.
        doubts: Why it has not converged, in words.
        modes: Each mode's `share` of the posterior and its `mean`, the largest first.
        runs: Where the `n` calls were, in the columns of `posterior`.
        searched: False if it started from posterior draws, and so left out the search for other modes.
        integrator: The `EvidenceIntegrator`, which holds the runs and can go on.

    Examples:
        >>> result = hj.evidence(lambda x: stats.norm.logpdf(0.5, x["a"], 0.1), {"a": stats.norm()}, 60)
        >>> draws = result.sample(10_000)["a"]
        >>> print(f"{draws.mean():.1f} ± {draws.std():.1f}")
        0.5 ± 0.1
    """

    log_evidence: Estimate
    doubts: tuple[str, ...]  # why it has not converged
    modes: tuple[ModeShare, ...]  # the largest first
    runs: np.ndarray  # where the calls were, in the columns of `posterior`
    searched: bool  # False if it started from posterior draws, and so left out the search for other modes
    integrator: Any  # the `EvidenceIntegrator`, with all the runs
    _rows: np.ndarray
    _weights: np.ndarray
    _format: PointFormat
    _periods: np.ndarray  # of each of the user's columns, or 0

    @classmethod
    def of(cls, assessment: Assessment, stage: Stage, integrator: Any, runs: np.ndarray) -> Self:
        prior, layout, modes = stage.prior, stage.prior.space.layout, []
        periods = np.zeros(layout.width)
        periods[layout.columns] = [chart.colour.item() if chart.is_periodic else 0 for chart in prior.space.owners]
        rows: list[np.ndarray] = [runs[:0]]
        weights: list[np.ndarray] = [np.empty(0)]
        for draws, masses in assessment.parts:
            if (is_kept := masses > _LEAST_MASS / len(masses)).any():
                # A discrete prior's draws repeat.
                points, places = np.unique(prior.to_user(draws[is_kept]), axis=0, return_inverse=True)
                rows.append(points)
                weights.append(np.bincount(places.ravel(), masses[is_kept]))
                if (share := float(weights[-1].sum())) > _LEAST_SHARE:
                    modes.append(
                        ModeShare(share, weights[-1] @ unwrapped(layout.filled(points), weights[-1], periods) / share)
                    )
        errors = {name: np.float64(error) for name, error in assessment.errors.items()}
        masses = np.concatenate(weights)
        return cls(
            log_evidence=Estimate.from_errors(np.float64(assessment.mean), errors),
            doubts=assessment.doubts,
            modes=tuple(sorted(modes, key=lambda mode: -mode.share)),
            runs=layout.filled(runs),
            searched=not stage.setting.clusters,
            integrator=integrator,
            _rows=np.vstack(rows),
            _weights=masses / masses.sum(),
            _format=layout,
            _periods=periods,
        )

    @property
    def n(self) -> int:
        return len(self.runs)

    @property
    def converged(self) -> bool:
        """Whether the random checks bear out a small error, and the search for other modes is over or was left out."""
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

    def sample(self, n: int, key: Key = None) -> Any:
        """n independent draws from `posterior`, as `ask` gives points: in shape (n, d), or a dict of arrays."""
        self._require_mass()
        require_memory(draw_floats(n := as_count(n), self._format.width), f"Drawing {n} points", "Draw them in batches")
        rng = np.random.default_rng(np.asarray(as_key(key)))
        return self._format.many(rng.choice(self._rows, n, p=self._weights))

    def summary(self, level: float = 0.95) -> "Table":
        """A table to print: each parameter's posterior mean, standard deviation and interval, and any doubts."""
        self._require_mass()
        draws = unwrapped(self._format.filled(self._rows), self._weights, self._periods)
        return Table.of(self.names, draws, self._weights, level, self.doubts)

    def __sub__(self, other: "Evidence") -> Estimate:
        """The log of the Bayes factor for this model over the other. It warns if either has not converged."""
        if not isinstance(other, Evidence):
            return NotImplemented
        if doubts := "; ".join(dict.fromkeys(self.doubts + other.doubts)):
            warnings.warn(f"This Bayes factor may be far outside its error bar, since {doubts}.", stacklevel=2)
        return self.log_evidence - other.log_evidence

    def __repr__(self) -> str:
        estimate, state = self.log_evidence, "not converged: " + "; ".join(self.doubts) if self.doubts else "converged"
        modes = f", {len(self.modes)} modes" if len(self.modes) > 1 else ""
        state += "" if self.searched else ", with no search for other modes"
        return f"Evidence(log Z = {estimate.mean:.3f} ± {estimate.std:.2g} from {self.n} calls{modes}, {state})"

    def _require_mass(self) -> None:
        if not len(self._rows):
            raise ValueError(
                f"All {self.n} values are -inf, so there is no posterior yet. Run more, or check the prior."
            )
