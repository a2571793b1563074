"""A measure's coordinates as `integrate` sees them: the kernels that suit them, and what a design leaves out."""

from herdjax.integration.spaces.base import Space
from herdjax.integration.spaces.independent import IndependentSpace
from herdjax.integration.spaces.joined import JoinedSpace
from herdjax.integration.spaces.native import NativeSpace
from herdjax.integration.spaces.rows import RowSpace
from herdjax.integration.spaces.scored import DensitySpace, ScoredSpace
from herdjax.measures import Measure, Rows
from herdjax.measures.charts import Chart, Identity
from herdjax.measures.coordinates import parts_of

__all__ = ["IndependentSpace", "NativeSpace", "Space", "space_for"]


def space_for(measure: Measure) -> Space:
    parts = parts_of(measure, for_kernels=True)
    charts = [part.chart for part in parts if isinstance(part.chart, Chart)]
    if not any(chart.measure for chart in charts):
        return IndependentSpace(measure, parts)
    if len(charts) > 1 or not isinstance(charts[0], Identity):
        return JoinedSpace(measure, parts)
    if (own := charts[0].measure).has_scores:
        return (ScoredSpace if own.rows_only else DensitySpace)(measure, parts)
    return (RowSpace if isinstance(own, Rows) else NativeSpace)(measure, parts)
