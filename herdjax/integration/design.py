"""Where to evaluate next, and how many points to plan at a time."""

import math
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.embeddings.target import Target
from herdjax.integration.compiling import compiled
from herdjax.integration.spaces import SKETCH_ROWS, Family, NativeSpace, Space, StandardSpace
from herdjax.integration.surrogate import Surrogate, padded, typical_lengthscales
from herdjax.kernels import Kernel
from herdjax.measures import Density, Measure, Rows, Scored
from herdjax.quadrature import Rule
from herdjax.selection import Pool, sbq
from herdjax.selection.moving import move_points

# A model may place points once it predicts this well, or beats the roughest kernel by this much log evidence.
# Before that, a scrambled Sobol' sequence is the better bet.
_TRUSTED_ERROR = 0.1
_TRUSTED_LEAD = 3.0
_MOVE_STEPS = 100
_EDGE = 2.5e-5  # no point moves into a tail, or to within a distance of a bound, that has less probability than this


class Guide(NamedTuple):
    """The kernel that a stage is designed for."""

    family: Family
    lengthscales: np.ndarray
    noise: np.ndarray


def stage_end(count: int, dim: int, budget: int | None) -> int:
    """How many points there will be after the stage that follows `count`. Stages double, to end at the budget."""
    shortest = max(8, 3 * dim)
    beyond = math.floor(1.2 * count) + 1
    if budget is None or budget <= count:
        return 1 << (max(shortest, beyond) - 1).bit_length()
    # A small budget still gets a second stage.
    end, least = budget, max(beyond, min(shortest, max(8, budget // 2)))
    while (end + 1) // 2 >= least:
        end = (end + 1) // 2
    return end


def guide_from(surrogate: Surrogate | None) -> Guide | None:
    """The best model of the output that is hardest to predict, if that model has earned the right to place points."""
    if surrogate is None or surrogate.count < max(8, 1.5 * surrogate.space.dim):
        return None
    models = [surrogate.models[index] for index in surrogate.probabilities.argmax(0)]
    errors = np.array([np.mean(model.misses[:, output] ** 2) for output, model in enumerate(models)])
    evidence = np.array([model.log_evidence for model in surrogate.models])
    is_roughest = [model.family is surrogate.space.families[0] for model in surrogate.models]
    leads = evidence.max(0) - evidence[is_roughest].max(0)
    if not ((errors < _TRUSTED_ERROR) | ((leads > _TRUSTED_LEAD) & ~surrogate.has_plateau)).all():
        return None
    hardest = models[errors.argmax()]
    # An input that matters to any output matters to the design.
    shortest = np.min([surrogate.unpack(model.logs)[0] for model in models if model.family is hardest.family], axis=0)
    return Guide(hardest.family, shortest, surrogate.unpack(hardest.logs)[1])


def next_points(space: Space, guide: Guide | None, taken: np.ndarray, drawn: int, count: int, seed: int) -> np.ndarray:
    """Coordinates for `count` points to join those `taken`, of which `drawn` came from here. Needs x64 on."""
    draws = space.draws(drawn + count + (0 if isinstance(space, StandardSpace) else len(taken)), seed)[drawn:]
    if isinstance(space, StandardSpace):
        # For jumps in more than one dimension, moved points were measured to be no better than the net they came from.
        if guide is None or (guide.family is space.families[0] and space.dim > 1):
            return draws
        return _moved(space, guide, taken, draws)
    assert isinstance(space, NativeSpace)
    if guide is None and isinstance(space.measure, Rows):  # rows have no Sobol' sequence
        guide = Guide(space.families[0], typical_lengthscales(space), np.zeros(()))
    if guide is not None:
        draws = np.vstack([_chosen(space, guide, taken, count, seed + drawn), draws, space.draws(len(draws), seed)])
    firsts = np.unique(np.vstack([taken, draws]), axis=0, return_index=True)[1]
    is_repeat = ~np.isin(np.arange(len(draws)), firsts - len(taken))
    return draws[np.argsort(is_repeat, kind="stable")[:count]]


def _chosen(space: NativeSpace, guide: Guide, taken: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Sequential Bayesian quadrature among draws, or by ascent for a `Density`, which may give fewer than `count`."""
    indices = space.rows_of(taken) if isinstance(space.measure, Scored) else None
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # its advice is to change the kernel
        rule = sbq(
            guide.family(guide.lengthscales),
            space.sketch,
            len(taken) + count,
            key=np.array(divmod(seed % 2**64, 2**32), np.uint32),  # type: ignore[arg-type]
            search=None if isinstance(space.measure, Density) else Pool(SKETCH_ROWS),
            start=Rule(taken, indices=indices) if len(taken) else None,
            noise=guide.noise,
        )
    return space.with_mass(np.asarray(rule.points)[len(taken) :], _EDGE)


def _moved(space: StandardSpace, guide: Guide, taken: np.ndarray, draws: np.ndarray) -> np.ndarray:
    (fixed, fixed_padding), (free, free_padding) = padded(taken, least=32), padded(draws, least=32)
    bounds = space.from_cube(np.array([[_EDGE], [1 - _EDGE]]))
    noise = guide.noise + np.concatenate([fixed_padding, free_padding])
    moved = _move(guide.family, guide.lengthscales, space.measure, fixed, free, noise, space.spread, bounds)
    return np.asarray(moved)[: len(draws)]


class _Extension(Target):
    """A target whose points join some fixed ones, and stay within bounds."""

    def __init__(self, kernel: Kernel, measure: Measure, fixed: Array, bounds: Array) -> None:
        super().__init__(kernel, measure)
        self.fixed, self.bounds = fixed, bounds

    def sites(self, points: Array, indices: Array | None = None) -> Array:
        return jnp.vstack([self.fixed, points])

    def project(self, point: Array) -> Array:
        return jnp.clip(point, *self.bounds)


@compiled
def _move(
    family: Family,
    lengthscales: Array,
    measure: Measure,
    fixed: Array,
    free: Array,
    noise: Array,
    units: Array,
    bounds: Array,
) -> Array:
    target = _Extension(family(lengthscales), measure, fixed, bounds)
    start = jax.vmap(target.project)(free)
    return move_points(target, start, units, "sum_to_one", noise, target.squared_norm(), _MOVE_STEPS, newton=False)
