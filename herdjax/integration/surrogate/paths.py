"""Functions that f may be, given the runs, at some nodes. An answer's error bar is its spread over them."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.integration.models.expansion import PATHS, posterior_errors
from herdjax.integration.surrogate.mixture import Mixture
from herdjax.numerics.sampling import normal_net, widening

_ANCHORS, _CHECKS = 256, 512  # with more runs than anchors, there are as many as there are runs
_PAIRS, _FEWER_PAIRS, _MANY_OUTPUTS = 32, 12, 64
_SLACK = 1.0  # a warped path may pass what can be believed of its mean by this much, on the warp's scale

# Chosen so that 95% intervals hold on the tuning simulators: docs/study.md, "Error bars".
_WIDENING = 1.75
_OVERFIT = 2.0  # times the inputs per run, more again: lengthscales fitted to few runs flatter the model
_RESIDUAL_PAIRS, _RESIDUAL_WIDENING = 12, 1.5  # neighbouring runs miss a jump alike, and not each by chance
_DOUBTED_SHIFT = 0.5  # the shift rests on the model's errors being Gaussian, which at a jump they are not


class Effect(NamedTuple):
    """What the model's uncertainty does to a statistic of its mean."""

    shift: np.ndarray
    std: np.ndarray


class Errors:
    """Draws of each member's error, and how they are mixed so that outputs err together as their residuals do."""

    def __init__(self, mixture: Mixture) -> None:
        self.mixture, space, (outputs, count) = mixture, mixture.space, mixture.runs.shape
        normals = normal_net(max(_ANCHORS, 1 << (count - 1).bit_length()), space.dim, mixture.seed + 1)
        normals[1::2] *= widening(space.dim)  # a model errs most in the tails
        anchors, checks = space.from_normal(normals), space.draws(_CHECKS, mixture.seed + 2)
        self.expansions = [
            posterior_errors(each.model, anchors, checks).followed_by(each.mean) for each in mixture.members
        ]
        self.widening = _WIDENING * (1 + _OVERFIT * min(space.dim / count, 1))
        rng, pairs = np.random.default_rng(0), _PAIRS if outputs <= _MANY_OUTPUTS else _FEWER_PAIRS
        normals = rng.normal(size=(count, pairs * PATHS))
        self.loads = []  # for each member, in shape (pairs, its outputs, PATHS)
        for member in mixture.members:
            scores = member.residuals / np.sqrt(member.model.conditioned.loo_variances)
            loads = (scores @ normals[member.usable]).reshape(-1, pairs, PATHS).swapaxes(0, 1)
            self.loads.append(loads * np.sqrt(member.amplitude) / np.linalg.norm(loads, axis=2, keepdims=True))
        self.leanings = rng.choice([-1, 1], (pairs, len(mixture.members)))  # towards each member, or away from it


class Paths:
    def __init__(self, errors: Errors, nodes: np.ndarray) -> None:
        self.errors, self.mixture, members = errors, errors.mixture, errors.mixture.members
        self.nodes = nodes
        sums = [each(nodes) for each in errors.expansions]
        self.draws, self.levels = [each[:PATHS] for each in sums], [each[PATHS:] for each in sums]
        self.parts = [member.values(levels) for member, levels in zip(members, self.levels, strict=True)]
        self.mean = self.mixture.averaged(self.parts, len(nodes))

    @cached_property
    def relative_errors(self) -> np.ndarray:
        """For each output, the root mean square distance of a path from the mean, over the mean's spread."""
        sizes = self.mixture.sizes[:, None]
        distances = [(((path - self.mean) / sizes) ** 2).mean(1) for path, _ in self._pairs(np.ones_like(sizes), 4)]
        return np.sqrt(np.mean(distances, axis=0) / (((self.mean - self.mean[:, :1]) / sizes).var(1) + 1e-300))

    def effect(
        self, statistic: Callable[[np.ndarray], np.ndarray], magnification: Any = 1.0, *, is_joint: bool = False
    ) -> Effect:
        """The statistic's last axis is that of the outputs, unless it `is_joint`.

        A small error moves no node across a threshold, so it can be magnified, and its effect scaled back.
        """
        by_output = np.broadcast_to(magnification, len(self.mean))[:, None]
        ups, downs = np.swapaxes([list(map(statistic, pair)) for pair in self._pairs(by_output)], 0, 1)
        shift = np.median((ups + downs) / 2 - statistic(self.mean), axis=0) / magnification**2
        # About the shift, so that a statistic with no first-order error, such as an index of zero, still has a spread.
        second = np.std((ups + downs) / 2, axis=0) / magnification**2
        first = np.sqrt(np.mean(((ups - downs) / 2) ** 2, axis=0)) / magnification
        widening = self.errors.widening * (
            self.mixture.overconfidence.max() if is_joint else self.mixture.overconfidence
        )
        return Effect(shift, np.hypot(widening * np.hypot(first, second), _DOUBTED_SHIFT * shift))

    def jackknife(self, statistic: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Its spread if the mean is off near each run by that run's leave-one-out residual, up or down.

        The paths err alike everywhere. This does so where the model was seen to, as at a jump or a kink.
        """
        mixture = self.mixture
        residuals, changes = mixture.runs - mixture.left_out[0], []
        for signs in np.random.default_rng(0).choice([-1, 1], (_RESIDUAL_PAIRS, residuals.shape[1])):
            error = (signs * residuals)[:, self._nearest_runs]
            changes.append((statistic(self.mean + error) - statistic(self.mean - error)) / 2)
        return _RESIDUAL_WIDENING * np.hypot.reduce(changes) / _RESIDUAL_PAIRS**0.5

    @cached_property
    def _nearest_runs(self) -> np.ndarray:
        spread = self.mixture.space.spread
        return cdist(self.nodes / spread, self.mixture.posterior.coordinates / spread, "sqeuclidean").argmin(1)

    def _pairs(self, magnification: np.ndarray, most: int | None = None) -> Iterator[list[np.ndarray]]:
        """Paths with opposite errors."""
        for index, leanings in enumerate(self.errors.leanings[:most]):
            pair = [self.mean.copy(), self.mean.copy()]
            for place, member in enumerate(self.mixture.members):
                outputs, part, factor = member.outputs, self.parts[place], magnification[member.outputs]
                error = (factor * self.errors.loads[place][index]) @ self.draws[place]
                apart = leanings[place] * factor * np.sqrt(member.shares) * (part - self.mean[outputs])
                if member.scale.warp is None:
                    changes = [change := member.shares * member.scale.spread * error + apart, -change]
                else:
                    moved = [member.values(self.levels[place] + sign * error, _SLACK) for sign in (1, -1)]
                    changes = [member.shares * (moved[0] - part) + apart, member.shares * (moved[1] - part) - apart]
                for path, change in zip(pair, changes, strict=True):
                    path[outputs] += change
            yield pair
