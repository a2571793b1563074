"""Functions that f may be, given the runs. An answer's error bar is its spread over them. Needs x64 on.

There are two kinds. *Posterior* paths are draws from the ensemble, and err as its models expect to. *Jackknife* paths
move each run by its leave-one-out residual, up or down at random, and so err where the models were seen to: this is the
wild bootstrap of Wu, "Jackknife, bootstrap and other resampling methods in regression analysis" (1986).
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from herdjax.integration.budget import TINY
from herdjax.integration.ensemble import Ensemble
from herdjax.integration.models.expansion import PATHS, Expansion, interpolant, posterior_errors
from herdjax.numerics.sampling import normal_net, widening

_ANCHORS = 256  # with more runs than this, there are as many as there are runs
_PAIRS = 24  # of opposite paths, of each kind
_CACHED_VALUES = 2**15  # so many stay in the processor's cache through the passes of a warp


class Effect(NamedTuple):
    """What the ensemble's uncertainty does to a statistic of its mean."""

    shift: np.ndarray
    model: np.ndarray
    jackknife: np.ndarray


class Functions:
    """The ensemble's mean and its errors, ready to be evaluated at many points."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble, space, count = ensemble, ensemble.space, len(ensemble.coordinates)
        normals = normal_net(max(_ANCHORS, 1 << (count - 1).bit_length()), space.dim, ensemble.seed + 1)
        far, checks = space.from_normal(2 * normals), space.draws(_ANCHORS, ensemble.seed + 2)
        normals[1::2] *= widening(space.dim)  # a model errs most in the tails
        rng = np.random.default_rng(0)
        mixing, signs = rng.normal(size=(_PAIRS, count, PATHS)), rng.choice([-1, 1], (_PAIRS, 1, count))
        self.bounds, self.bases, self.loads, self.picks = [], [], [], []
        below, places = np.zeros((len(ensemble.runs), 1)), (np.arange(_PAIRS) + 0.5) / _PAIRS
        for member, shares in ensemble.members:
            # A warped model is followed only as far as it can be believed at points twice as wide as the measure.
            levels = np.hstack([member.predict(far)[0], member.levels])
            self.bounds.append((levels.min(1, keepdims=True), levels.max(1, keepdims=True)))
            model, residuals = member.model, member.residuals
            errors = posterior_errors(model, space.from_normal(normals), checks)
            self.bases.append((errors, interpolant(model, np.eye(len(model.values)))))
            # Outputs err together as their residuals do.
            loads = residuals / np.sqrt(model.conditioned.loo_variances) @ mixing[:, member.usable]
            loads *= np.sqrt(member.amplitude) / (np.linalg.norm(loads, axis=2, keepdims=True) + TINY)
            self.loads.append((loads, signs[..., member.usable] * residuals))
            # Each pair of posterior paths follows one member, and each member gets its share of the pairs.
            start = below[member.outputs]
            self.picks.append(((start <= places) & (places < start + shares)).T[..., None])
            below[member.outputs] += shares

    def values(self, index: int, levels: np.ndarray, slack: float = 0.0) -> np.ndarray:
        """Of one member. `slack` is how far past its bounds a warped one may go, on the warp's scale."""
        scale, (low, high) = self.ensemble.members[index][0].scale, self.bounds[index]
        if scale.warp is not None:
            levels = levels.clip(low - slack / scale.spread, high + slack / scale.spread)
        return scale.values(levels)

    def mean(self, evaluate: Callable[[Expansion], np.ndarray], count: int) -> np.ndarray:
        levels = [evaluate(member.mean) for member, _ in self.ensemble.members]
        values = np.empty((len(self.ensemble.runs), count))
        for start in range(0, count, step := max(_CACHED_VALUES // len(values), _ANCHORS)):
            some = values[:, start : start + step]
            parts = (self.values(index, own[:, start : start + step]) for index, own in enumerate(levels))
            some[:] = self.ensemble.averaged(parts, some.shape[1])
        return values


class Paths:
    """Both kinds of path at some nodes."""

    def __init__(self, functions: Functions, nodes: np.ndarray) -> None:
        self.functions, self.ensemble = functions, functions.ensemble
        self.bases = [[basis(nodes) for basis in own] for own in functions.bases]
        self.levels = [member.mean(nodes) for member, _ in self.ensemble.members]
        self.parts = [functions.values(*each) for each in enumerate(self.levels)]
        self.mean = self.ensemble.averaged(self.parts, len(nodes))

    @cached_property
    def relative_errors(self) -> np.ndarray:
        """For each output, the root mean square distance of a path from the mean, over the mean's spread."""
        mean = self.ensemble.standard(self.mean)
        distances = [((self.ensemble.standard(self._path(0, pair, 1)) - mean) ** 2).mean(1) for pair in (0, -1)]
        return np.sqrt(np.mean(distances, axis=0) / (mean.var(1) + TINY))

    def effect(self, statistic: Callable[[np.ndarray], np.ndarray], magnification: Any = 1.0) -> Effect:
        """A small error moves no node across a threshold, so it can be magnified, and its effect scaled back.

        With a magnification for each output, the statistic's last axis must be that of the outputs.
        """
        factor, centre = np.broadcast_to(magnification, len(self.mean))[:, None], statistic(self.mean)

        def changes(kind: int) -> Iterator[np.ndarray]:
            ups, downs = (
                np.array([statistic(self._path(kind, pair, sign * factor)) - centre for pair in range(_PAIRS)])
                for sign in (1, -1)
            )
            yield (ups + downs) / 2
            yield (ups - downs) / 2

        (even, odd), (even_j, odd_j) = changes(0), changes(1)
        self.debug = dict(even=even, odd=odd, even_j=even_j, odd_j=odd_j, mag=magnification)
        rms = lambda x: np.hypot.reduce(x) / _PAIRS**0.5 / magnification
        return Effect(np.median(even, axis=0) / magnification**2, rms(np.hypot(even, odd)), rms(odd_j))

    def _path(self, kind: int, pair: int, factor: Any) -> np.ndarray:
        path, functions = self.mean.copy(), self.functions
        for index, (member, shares) in enumerate(self.ensemble.members):
            share = shares if kind else functions.picks[index][pair]
            if share.any():
                outputs, own = member.outputs, np.broadcast_to(factor, (len(path), 1))[member.outputs]
                error = own * functions.loads[index][kind][pair] @ self.bases[index][kind]
                change = functions.values(index, self.levels[index] + error, slack=1) - self.parts[index]
                path[outputs] += share * (change if kind else change + abs(own) * (self.parts[index] - self.mean[outputs]))
        return path
