"""Control variates: functions close to an output's mixture whose variances have formulas. Needs x64 on."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from herdjax.integration.models.anova import Variances, variances
from herdjax.integration.models.expansion import posterior_mean
from herdjax.integration.models.warps import Log
from herdjax.integration.spaces import IndependentSpace
from herdjax.integration.surrogate.mixture import Member, Mixture
from herdjax.integration.surrogate.nodes import factors_of

_SCORES = np.linspace(-8, 8, 512)  # of a trapezoid rule, which is exact to rounding for smooth functions
_INTERPOLATION_ERROR = 1e-4  # of a variance, for a broken line through those scores


class Control(NamedTuple):
    """In multiples of each output's size."""

    outputs: np.ndarray
    values: Callable[[np.ndarray], np.ndarray]  # of coordinates, in shape (outputs, points)
    variances: Variances


def controls_for(mixture: Mixture, groups: list[tuple[int, ...]]) -> Iterator[Control]:
    """Each output's best plain model. For a model of log f, also the product of its cuts along the axes."""
    space, posterior = mixture.space, mixture.posterior
    if not isinstance(space, IndependentSpace) or not mixture.members:
        return
    nodes, masses = _rules(space)
    plain, own = posterior.plain, [member.model for member in mixture.members]
    # A polynomial in a heavy-tailed input has mass beyond any sample, so it may only stand for itself. One in
    # correlated inputs has no formula.
    best = plain.best([each for each in plain.models if each.candidate.is_tame or (each in own and space.is_product)])
    for model in dict.fromkeys(best):
        columns = np.flatnonzero([each is model for each in best])
        mean, factors = posterior_mean(model, columns), factors_of(space, model)
        exact = variances(mean, nodes, masses, [factors[list(group)].tolist() for group in groups])
        yield Control(np.flatnonzero(posterior.varies)[columns], mean.__call__, exact)
    for member in mixture.members:
        if member.scale.warp is Log and (member.shares >= 0.5).any():
            yield _product(member, mixture.sizes[member.outputs, None], nodes, masses, groups)


def _rules(space: IndependentSpace) -> tuple[np.ndarray, np.ndarray]:
    """Nodes in rising order and their masses, with a column for each coordinate."""
    nodes = space.from_normal(np.outer(_SCORES, np.ones(space.dim)))
    masses = np.outer(special.softmax(-(_SCORES**2) / 2), np.ones(space.dim))
    for index, (levels, own) in space.levels.items():
        spare = 0, len(_SCORES) - len(own)
        nodes[:, index], masses[:, index] = np.pad(levels[:, 0], spare, "edge"), np.pad(own, spare)
    return nodes, masses


def _product(
    member: Member, sizes: np.ndarray, nodes: np.ndarray, masses: np.ndarray, groups: list[tuple[int, ...]]
) -> Control:
    count, dim = nodes.shape
    middle = nodes[(masses.cumsum(0) < 0.5).sum(0), np.arange(dim)]
    cuts = np.where(np.eye(dim, dtype=bool)[:, None], nodes, middle).reshape(-1, dim)
    levels = member.mean(np.vstack([cuts, middle])).clip(*member.bounds)
    logs = (member.scale.spread * (levels[:, :-1] - levels[:, -1:])).reshape(-1, dim, count)
    height = member.scale.values(levels[:, -1:]) / sizes
    # For each group and output, the squared mean of its factor, and the mean square.
    with np.errstate(over="ignore", invalid="ignore"):  # a peak overflows, and is then no control
        moments = [(masses.T * np.exp(power * logs)).sum(2).T for power in (1, 2)]
        means, squares = (
            np.array([each[list(group)].prod(0) for group in groups]) for each in (moments[0] ** 2, moments[1])
        )
        first, total = (height[:, 0] ** 2 * each.prod(0) * (squares - means) / each for each in (means, squares))
        whole = height[:, 0] ** 2 * (squares.prod(0) - means.prod(0))
    exact = Variances(whole, first, total, _INTERPOLATION_ERROR * whole)
    return Control(member.outputs, partial(_along_cuts, height, nodes, logs), exact)


def _along_cuts(height: np.ndarray, nodes: np.ndarray, logs: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    return height * Log.inverse(np.array([sum(map(np.interp, coordinates.T, nodes.T, each)) for each in logs]))
