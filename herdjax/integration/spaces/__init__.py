"""The user's measure as the model sees it: its coordinates, the kernels that suit it, and draws from it."""

from typing import Any

from herdjax.integration.spaces.base import Group, Space
from herdjax.integration.spaces.dependent import Native
from herdjax.integration.spaces.independent import IndependentSpace
from herdjax.integration.spaces.inputs import Inputs
from herdjax.integration.spaces.joined import JoinedSpace
from herdjax.integration.spaces.native import NativeSpace
from herdjax.integration.spaces.rows import RowSpace
from herdjax.integration.spaces.scored import DensitySpace, ScoredSpace
from herdjax.measures import Density, Empirical, Measure, Scored

__all__ = ["Group", "IndependentSpace", "JoinedSpace", "NativeSpace", "Space", "space_for"]


def space_for(measure: Any) -> Space:
    inputs = Inputs(measure)
    measures = [block.measure for block in inputs.blocks if hasattr(block, "measure")]
    if not measures:
        return IndependentSpace(inputs)
    if [type(block) for block in inputs.blocks] == [Native]:
        kinds = {Empirical: RowSpace, Scored: ScoredSpace, Density: DensitySpace, Measure: NativeSpace}
        return next(space for kind, space in kinds.items() if isinstance(measures[0], kind))(inputs, measures[0])
    if any(each.has_scores for each in measures):
        raise TypeError(
            "A Scored or Density measure must be the only input that varies. Add the others to it, or pass its draws "
            "as hj.Empirical(draws)."
        )
    return JoinedSpace(inputs)
