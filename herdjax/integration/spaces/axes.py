"""The variables in which each input's polynomials are tried: its standard coordinate, and the user's own units."""

import numpy as np
from scipy import linalg, special

from herdjax.integration.spaces.polynomials import Axis, Polynomials
from herdjax.measures.charts import LAST_DEVIATE, Chart
from herdjax.measures.copula import Correlated
from herdjax.measures.marginal import Marginal
from herdjax.numerics.moments import Sample

# The trapezoid rule on deviates is exact to rounding for smooth quantile functions. The coarse rule shows how far
# it is from that for others: it has every second node, and stops short in the tails.
DEVIATES = np.linspace(-8, 8, 513)
_CUBE = special.ndtr(DEVIATES)
_MASSES = special.softmax(-(DEVIATES**2) / 2)
_COARSE_MASSES = special.softmax(
    np.where((np.arange(len(DEVIATES)) % 2 == 0) & (abs(DEVIATES) < 7.5), np.log(_MASSES), -np.inf)
)


def bases_for(charts: list[Chart], levels: dict[int, Sample]) -> list[Polynomials]:
    """`levels` are the rules of the coordinates that are neither uniform nor normal."""
    owners = [chart for chart in charts for _ in range(chart.dim)]
    axes = [_standard_axis(chart, levels.get(index)) for index, chart in enumerate(owners)]
    bent = [_in_user_units(axis, chart) for axis, chart in zip(axes, owners, strict=True)]
    if not any(isinstance(chart, Correlated) for chart in charts):
        return _distinct(axes, bent)
    # f is far smoother in a copula's own marginals than in the whitened coordinates, but only those have exact means.
    whitened, start = Polynomials(list(axes)), 0
    for chart in charts:
        for index, marginal in enumerate(chart.marginals if isinstance(chart, Correlated) else (), start):
            own = _standard_axis(marginal, None)
            axes[index] = bent[index] = _on_deviates(own, marginal)
            if (in_units := _in_user_units(own, marginal)) is not own:
                bent[index] = _on_deviates(in_units, marginal)
        start += chart.dim
    colours = (chart.deviates.colour if isinstance(chart, Correlated) else np.eye(chart.dim) for chart in charts)
    return [whitened, *_distinct(axes, bent, linalg.block_diag(*colours))]


def _distinct(axes: list[Axis], bent: list[Axis], mixing: np.ndarray | None = None) -> list[Polynomials]:
    is_same = all(first is second for first, second in zip(axes, bent, strict=True))
    return [Polynomials(basis, mixing) for basis in ([axes] if is_same else [axes, bent])]


def _standard_axis(chart: Chart, levels: Sample | None) -> Axis:
    if levels is not None:
        return Axis(levels.points[:, 0], levels.masses, levels.masses)
    return Axis(DEVIATES if chart.is_normal else _CUBE, _MASSES, _COARSE_MASSES, is_periodic=chart.is_periodic)


def _on_deviates(axis: Axis, marginal: Marginal) -> Axis:
    """The same variable, as a function of the marginal's deviate."""
    from scipy.interpolate import CubicSpline  # slow to import

    if marginal.is_normal:
        return axis
    return axis._replace(nodes=DEVIATES, variable=CubicSpline(DEVIATES, axis.variable(_CUBE)))


def _in_user_units(axis: Axis, chart: Chart) -> Axis:
    """The axis with the user's input as its variable, unless that is only a change of scale."""
    from scipy.interpolate import CubicSpline  # slow to import

    if not isinstance(chart, Marginal) or len(axis.nodes) < 3:
        return axis
    # A spline is much faster than some quantile functions. Its knots stop where those grow unreliable.
    is_table = axis.masses is not _MASSES
    knots = axis.nodes if is_table else axis.nodes[::4][abs(DEVIATES[::4]) <= (LAST_DEVIATE if chart.is_normal else 4)]
    with np.errstate(all="ignore"):
        points = chart.to_user(knots)
    knots, points = knots[np.isfinite(points)], points[np.isfinite(points)]
    if not np.ptp(points):
        return axis
    scaled = (points - np.median(points)) / np.ptp(points)
    is_straight = np.abs(scaled - scaled[0] - (knots - knots[0]) / np.ptp(knots)).max() < 1e-6
    if is_straight:
        return axis
    coarse = axis.coarse_masses * (is_table or abs(DEVIATES) < LAST_DEVIATE)
    return Axis(axis.nodes, axis.masses, coarse / coarse.sum(), CubicSpline(knots, scaled))
