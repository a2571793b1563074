"""Functions that f may be, given the runs: draws from the ensemble's posterior. Needs x64 on.

The "model" part of an answer's error is its spread over these *paths*. They come in pairs with opposite errors, which
separates what the errors do to first order from the shift that they cause.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from herdjax.gp.conditioning import TINY
from herdjax.integration.ensemble import Ensemble
from herdjax.integration.models.expansion import PATHS, Expansion, posterior_errors
from herdjax.numerics.sampling import normal_net, widening

_ANCHORS = 256  # with more runs than this, there are as many as there are runs
_PAIRS = PATHS // 2
_CACHED_VALUES = 2**15  # so many stay in the processor's cache through the passes of a warp


class Effect(NamedTuple):
    """What the ensemble's uncertainty does to a statistic of its mean."""

    shift: np.ndarray
    std: np.ndarray


class Functions:
    """The ensemble's mean and its errors, ready to be evaluated at many points."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble, space, count = ensemble, ensemble.space, len(ensemble.coordinates)
        normals = normal_net(max(_ANCHORS, 1 << (count - 1).bit_length()), space.dim, ensemble.seed + 1)
        far, checks = space.from_normal(2 * normals), space.draws(_ANCHORS, ensemble.seed + 2)
        normals[1::2] *= widening(space.dim)  # a model errs most in the tails
        mixing = np.random.default_rng(0).normal(size=(_PAIRS, count, PATHS))
        self.bounds, self.errors, self.loads = [], [], []
        for member in ensemble.members:
            # A warped model is followed only as far as it can be believed at points twice as wide as the measure.
            levels = np.hstack([member.predict(far)[0], member.levels])
            self.bounds.append((levels.min(1, keepdims=True), levels.max(1, keepdims=True)))
            self.errors.append(posterior_errors(member.model, space.from_normal(normals), checks))
            # Outputs err together as their residuals do.
            loads = member.residuals / np.sqrt(member.model.conditioned.loo_variances) @ mixing[:, member.usable]
            self.loads.append(loads * np.sqrt(member.amplitude) / (np.linalg.norm(loads, axis=2, keepdims=True) + TINY))

    def values(self, index: int, levels: np.ndarray, slack: float = 0.0) -> np.ndarray:
        """Of one member. `slack` is how far past its bounds a warped one may go, on the warp's scale."""
        scale, (low, high) = self.ensemble.members[index].scale, self.bounds[index]
        if scale.is_warped:
            levels = levels.clip(low - slack / scale.spread, high + slack / scale.spread)
        return scale.values(levels)

    def mean(self, evaluate: Callable[[Expansion], np.ndarray], count: int) -> np.ndarray:
        levels = [evaluate(member.mean) for member in self.ensemble.members]
        values = np.empty((len(self.ensemble.runs), count))
        for start in range(0, count, step := max(_CACHED_VALUES // len(values), _ANCHORS)):
            some = values[:, start : start + step]
            parts = (self.values(index, own[:, start : start + step]) for index, own in enumerate(levels))
            some[:] = self.ensemble.joined(parts, some.shape[1])
        return values


class Paths:
    """The ensemble's mean, and draws from it, at some nodes."""

    def __init__(self, functions: Functions, nodes: np.ndarray) -> None:
        self.functions, self.ensemble = functions, functions.ensemble
        self.errors = [each(nodes) for each in functions.errors]
        self.levels = [member.mean(nodes) for member in self.ensemble.members]
        self.mean = self.ensemble.joined((functions.values(*each) for each in enumerate(self.levels)), len(nodes))

    @cached_property
    def relative_errors(self) -> np.ndarray:
        """For each output, the root mean square distance of a path from the mean, over the mean's spread."""
        mean = self.ensemble.standard(self.mean)
        distances = [((self.ensemble.standard(self._path(pair, 1)) - mean) ** 2).mean(1) for pair in (0, -1)]
        return np.sqrt(np.mean(distances, axis=0) / (mean.var(1) + TINY))

    def effect(self, statistic: Callable[[np.ndarray], np.ndarray], magnification: Any = 1.0) -> Effect:
        """A small error moves no node across a threshold, so it can be magnified, and its effect scaled back.

        With a magnification for each output, the statistic's last axis must be that of the outputs.
        """
        ups, downs = (
            np.array([statistic(self._path(pair, sign * magnification)) for pair in range(_PAIRS)]) for sign in (1, -1)
        )
        even, odd = ((ups + downs) / 2 - statistic(self.mean)) / magnification**2, (ups - downs) / 2 / magnification
        return Effect(np.median(even, axis=0), np.hypot.reduce(np.hypot(even, odd)) / _PAIRS**0.5)

    def _path(self, pair: int, factor: Any) -> np.ndarray:
        factors, parts = np.broadcast_to(factor, len(self.mean))[:, None], []
        for index, member in enumerate(self.ensemble.members):
            error = factors[member.outputs] * self.functions.loads[index][pair] @ self.errors[index]
            parts.append(self.functions.values(index, self.levels[index] + error, slack=1))
        return self.ensemble.joined(parts, self.mean.shape[1])
