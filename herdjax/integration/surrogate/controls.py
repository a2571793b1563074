"""Control variates: functions close to an output's ensemble whose variances have formulas. Needs x64 on."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from herdjax.integration.ensemble import Ensemble
from herdjax.integration.models.anova import Variances, variances
from herdjax.integration.spaces import IndependentSpace
from herdjax.integration.spaces.axes import DEVIATES
from herdjax.integration.surrogate.nodes import factors_of


class Control(NamedTuple):
    """In multiples of each output's size."""

    outputs: np.ndarray
    values: Callable[[np.ndarray], np.ndarray]  # of coordinates, in shape (outputs, points)
    variances: Variances


def controls_for(ensemble: Ensemble, groups: Sequence[Sequence[int]]) -> Iterator[Control]:
    """Each output's best plain model."""
    space, own = ensemble.space, [member.model for member in ensemble.members]
    if not isinstance(space, IndependentSpace) or not own:
        return
    nodes, masses = _rules(space)
    # A polynomial in a heavy-tailed input has mass beyond any sample, so it may only stand for itself. One in
    # correlated inputs has no formula.
    for member in ensemble.best_plain(lambda model: model.candidate.is_tame or (model in own and space.is_product)):
        factors = factors_of(space, member.model)
        exact = variances(member.mean, nodes, masses, [factors[list(group)].tolist() for group in groups])
        yield Control(member.outputs, member.mean.__call__, exact)


def _rules(space: IndependentSpace) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and their masses, with a column for each coordinate. The trapezoid rule is exact for smooth functions."""
    deviates = np.outer(DEVIATES[1:], np.ones(space.dim))
    nodes, masses = space.from_normal(deviates), special.softmax(-(deviates**2) / 2, axis=0)
    for index, (levels, own) in space.levels.items():
        spare = 0, len(nodes) - len(own)
        nodes[:, index], masses[:, index] = np.pad(levels[:, 0], spare, "edge"), np.pad(own, spare)
    return nodes, masses
