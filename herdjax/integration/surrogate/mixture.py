"""Each output as an average of its likeliest models, plain or warped, in the user's units. Needs x64 on.

Arrays here have a row for each output and a column for each point.
"""

import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from herdjax.integration.models.expansion import Expansion, posterior_mean, posterior_variance
from herdjax.integration.models.model import Model
from herdjax.integration.models.warps import shrunk_to_range
from herdjax.integration.posterior import Posterior
from herdjax.integration.warped import WarpedModel
from herdjax.numerics.sampling import normal_net

_MOST_MODELS = 2  # for one output: each costs as much as the first
_LEAST_SHARE = 0.1  # of the likeliest model's
_CACHED_VALUES = 2**15  # so many stay in the processor's cache through the passes of a warp
_FAR, _FAR_POINTS = 2.0, 512  # draws this many times as wide as the measure show how far a warped model may be believed


class Scale(NamedTuple):
    """From a model's standardised levels to the user's values. Its arrays are columns, of NumPy or of JAX."""

    centre: Any
    spread: Any
    warp: Any = None  # its class. A value is then origin + unit · warp.inverse(centre + spread · level).
    origin: Any = None
    unit: Any = None

    def values(self, levels: Any) -> Any:
        levels = self.centre + self.spread * levels
        return levels if self.warp is None else self.origin + self.unit * self.warp.inverse(levels)

    def slopes(self, levels: Any) -> Any:
        if self.warp is None:
            return self.spread
        log_slopes = self.warp.log_slope(self.centre + self.spread * levels)
        return abs(self.unit) * self.spread * levels.__array_namespace__().exp(log_slopes)

    def believed(self, levels: Any, variances: Any, low: Any, high: Any) -> Any:
        """A warp would blow up an unsure prediction beyond the values, which run from `low` to `high`."""
        return levels if self.warp is None else shrunk_to_range(levels, self.spread**2 * variances, low, high)


class Member:
    """One model, with its `shares` in some `outputs`, which are its `columns` at the `usable` runs."""

    def __init__(self, model: Model, usable: np.ndarray, outputs: Any, columns: Any, shares: Any, scale: Scale) -> None:
        self.model, self.usable, self.outputs, self.shares, self.scale = model, usable, outputs, shares[:, None], scale
        self.levels, self.mean = model.values[:, columns].T, posterior_mean(model, columns)
        self.residuals = model.conditioned.loo_residuals(self.levels.T).T
        count = len(model.values)  # integrating the amplitude out widens the posterior
        self.amplitude = model.amplitude[columns, None] * (count - 1) / (count - 3)
        self.range = self.bounds = self.levels.min(1, keepdims=True), self.levels.max(1, keepdims=True)

    def widen_bounds(self, far: np.ndarray) -> None:
        """Widen the `bounds` of a warped model's levels to what can be believed of it at some far points."""
        levels = self.scale.believed(self.mean(far), self.amplitude * posterior_variance(self.model, far), *self.range)
        levels = np.hstack([levels, self.levels])
        self.bounds = levels.min(1, keepdims=True), levels.max(1, keepdims=True)

    def values(self, levels: np.ndarray, slack: float = 0.0) -> np.ndarray:
        """`slack` is how far past its bounds a warped value may go, on the warp's scale."""
        if self.scale.warp is not None:
            levels = levels.clip(self.bounds[0] - slack / self.scale.spread, self.bounds[1] + slack / self.scale.spread)
        return self.scale.values(levels)


class _Option(NamedTuple):
    model: Model
    log_evidence: np.ndarray  # for each output that varies
    warped: dict[int, WarpedModel]  # by output, and empty for a plain model


class Mixture:
    def __init__(self, posterior: Posterior) -> None:
        self.posterior, self.space, self.runs = posterior, posterior.space, posterior.values.T
        self.seed = zlib.crc32(posterior.coordinates.tobytes())  # a fixed one would give every design the same error
        self.members = list(self._chosen()) if posterior.has_models else []
        # What an output without a model is taken to be. An output that has had one value keeps it exactly.
        centres = np.where(posterior.varies, self.runs.mean(1), self.runs[:, 0])
        self.base = np.where(posterior.varies & posterior.has_models, 0, centres)[:, None]
        self.sizes = np.where(self.runs[:, 0] == 0, 1, np.abs(self.runs[:, 0]))
        self.sizes[posterior.varies] = posterior.standard.scale
        for member in self.members:
            if member.scale.warp is not None:
                member.widen_bounds(self.space.from_normal(_FAR * normal_net(_FAR_POINTS, self.space.dim, self.seed)))

    def averaged(self, parts: Any, count: int) -> np.ndarray:
        """From each member's values at `count` points."""
        values = np.repeat(self.base, count, axis=1)
        for member, part in zip(self.members, parts, strict=True):
            values[member.outputs if len(part) < len(values) else ...] += member.shares * part
        return values

    def mean(self, evaluate: Callable[[Expansion], np.ndarray], count: int) -> np.ndarray:
        levels, values = [evaluate(member.mean) for member in self.members], np.empty((len(self.runs), count))
        for start in range(0, count, step := max(_CACHED_VALUES // len(values), 1024)):
            some = values[:, start : start + step]
            parts = (each.values(own[:, start : start + step]) for each, own in zip(self.members, levels, strict=True))
            some[:] = self.averaged(parts, some.shape[1])
        return values

    @cached_property
    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """The prediction of each run from all the others, and its standard deviation."""
        means, variances = [], []
        for member in self.members:
            mean, levels = self.runs[member.outputs], member.levels - member.residuals
            variance, own = np.zeros_like(mean), member.amplitude * member.model.conditioned.loo_variances
            levels = member.scale.believed(levels, own, *member.range)
            mean[:, member.usable] = member.scale.values(levels)
            variance[:, member.usable] = own * (member.scale.slopes(levels) / self.sizes[member.outputs, None]) ** 2
            means.append(mean)
            variances.append(variance)
        mean, variance = self.averaged(means, self.runs.shape[1]), np.zeros_like(self.runs)
        for member, own_mean, own in zip(self.members, means, variances, strict=True):
            apart = (own_mean - mean[member.outputs]) / self.sizes[member.outputs, None]
            variance[member.outputs] += member.shares * (own + apart**2)
        return mean, self.sizes[:, None] * np.sqrt(variance)

    @cached_property
    def loo_errors(self) -> np.ndarray:
        """The root mean square of the leave-one-out residuals, over each output's size."""
        return np.sqrt((((self.runs - self.left_out[0]) / self.sizes[:, None]) ** 2).mean(1))

    @cached_property
    def overconfidence(self) -> np.ndarray:
        """For each output, at least 1: the mean square of the leave-one-out residuals over what its models expect.

        That is near 1 for a model of the right kind. Away from the runs a wrong one errs by about this many times more.
        """
        ratios = np.zeros(len(self.runs))
        for member in self.members:
            squares = member.residuals**2 / (member.amplitude * member.model.conditioned.loo_variances)
            ratios[member.outputs] += (member.shares * squares).mean(1)
        return ratios.clip(1)

    @cached_property
    def noise_shares(self) -> np.ndarray:
        """Of the variance of each output's values."""
        shares = np.zeros(len(self.runs))
        for member in self.members:
            shares[member.outputs] += (member.shares * member.amplitude)[:, 0] * member.model.noise
        return shares.clip(max=1)

    def _chosen(self) -> Iterator[Member]:
        posterior, options = self.posterior, self._options()
        evidence = np.nan_to_num([option.log_evidence for option in options], nan=-np.inf, neginf=-1e300)
        shares = special.softmax(evidence, axis=0)
        ranks = np.argsort(np.argsort(-evidence, axis=0, kind="stable"), axis=0)
        shares *= (ranks < _MOST_MODELS) & (shares >= _LEAST_SHARE * shares.max(0))
        shares /= shares.sum(0)
        for (model, _, warped), own in zip(options, shares, strict=True):
            if not len(chosen := np.flatnonzero(own)):
                continue
            outputs, models = np.flatnonzero(posterior.varies)[chosen], [warped[k] for k in chosen.tolist() if warped]
            if models:
                table = np.array([[each.centre, each.scale, each.warp.origin, each.warp.unit] for each in models])
                centre, spread, origin, unit = table.T[..., None]
                scale, columns = Scale(centre, spread, type(models[0].warp), origin, unit), [m.column for m in models]
                yield Member(model, models[0].usable, outputs, columns, own[chosen], scale)
            else:
                scale = Scale(posterior.standard.centre[chosen, None], posterior.standard.scale[chosen, None])
                yield Member(model, np.ones(len(model.values), bool), outputs, chosen, own[chosen], scale)

    def _options(self) -> list[_Option]:
        plain = self.posterior.plain
        evidence = plain.log_evidence(plain.models)
        options = {model: _Option(model, own, {}) for model, own in zip(plain.models, evidence, strict=True)}
        for log_evidence, output, warped in self.posterior.warped_models.each(first_only=False):
            option = options.setdefault(warped.model, _Option(warped.model, np.full(evidence.shape[1], -np.inf), {}))
            option.log_evidence[output], option.warped[output] = log_evidence, warped
        return list(options.values())
