"""The user's measure as the model sees it: its coordinates, the kernels that suit it, and draws from it."""

from collections.abc import Mapping
from typing import Any

from herdjax.integration.spaces.base import Space
from herdjax.integration.spaces.coordinates import Marginal, blocks_of
from herdjax.integration.spaces.independent import IndependentSpace
from herdjax.integration.spaces.native import DensitySpace, NativeSpace, RowSpace, ScoredSpace
from herdjax.measures import Density, Empirical, Measure, Scored

__all__ = ["IndependentSpace", "NativeSpace", "Space", "space_for"]


def space_for(measure: Any) -> Space:
    if isinstance(measure, Measure):
        if blocks := blocks_of(measure):
            return IndependentSpace(blocks)
        measure = measure.simplified()
        kinds = {Empirical: RowSpace, Scored: ScoredSpace, Density: DensitySpace, Measure: NativeSpace}
        return next(space for kind, space in kinds.items() if isinstance(measure, kind))(measure)
    if isinstance(measure, Mapping | list | tuple):
        if not measure:
            raise ValueError("measure is empty: give one distribution for each input.")
        labelled = measure.items() if isinstance(measure, Mapping) else enumerate(measure)
        return IndependentSpace([Marginal(each, f"measure[{label!r}]") for label, each in labelled])
    if hasattr(measure, "cdf"):
        return IndependentSpace([Marginal(measure, "measure")])
    raise TypeError(
        "measure must be a herdjax measure, or a list or dict of one-dimensional SciPy distributions, not "
        f"{type(measure)}. Wrap an array of draws as hj.Empirical(draws)."
    )
