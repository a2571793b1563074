"""A whole measure in standard coordinates: its charts side by side. It works in NumPy, and needs x64 on."""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from scipy import special

from herdjax.measures.base import FINE_RULE_ERROR, FINE_RULE_SIZE, OPEN_CUBE, Measure
from herdjax.measures.charts import Chart, Constant, Part
from herdjax.measures.host import at_each
from herdjax.measures.independent import Independent
from herdjax.measures.marginal import Marginal
from herdjax.measures.parametric import Gaussian, Uniform
from herdjax.measures.samples import Empirical, Rows, as_rows
from herdjax.numerics.moments import Moments, Sample
from herdjax.numerics.sampling import normal_net
from herdjax.tables.points import PointFormat

SAMPLE_SIZE = 2048  # rows that stand in for a measure where all its pairs, or all distances to it, are needed
_SLACK = 1e-4  # of an input's range: what rounding to four or five digits may do


class Group(NamedTuple):
    """Inputs that are independent of the rest."""

    name: Any  # the name of a whole entry of a dict; otherwise its column's name or position, or a tuple of those
    columns: tuple[int, ...]  # the user's
    coordinates: tuple[int, ...]  # none for a constant


class Coordinates:
    """A *row* holds the columns that vary, chart by chart, and `layout` turns rows into the user's points."""

    def __init__(self, inputs: Measure, parts: list[Part] | None = None) -> None:
        self.inputs, self.parts = inputs, parts or parts_of(inputs)
        varying = [part for part in self.parts if isinstance(part.chart, Chart)] or [_stand_in(self.parts[0])]
        fixed = np.full(inputs.dim, np.nan)
        for columns, chart in self.parts:
            fixed[columns] = chart.value if isinstance(chart, Constant) else np.nan
        self.layout = PointFormat(np.concatenate([part.columns for part in varying]), fixed, inputs.names)
        self.charts: list[Any] = [part.chart for part in varying]
        self.owners = [chart for chart in self.charts for _ in range(chart.dim)]
        self.dim, stops = len(self.owners), itertools.accumulate(chart.dim for chart in self.charts)
        self.slices = [slice(stop - chart.dim, stop) for chart, stop in zip(self.charts, stops, strict=True)]
        self.is_normal = np.array([chart.is_normal for chart in self.owners])
        self.is_standard = np.array([chart.measure is None for chart in self.owners])
        self.levels = {own.start + index: each for chart, own in self.each() for index, each in chart.levels.items()}
        self.is_discrete = np.isin(np.arange(self.dim), list(self.levels))
        self.precision = max(chart.precision for chart in self.charts)
        self.is_listed_whole = all(chart.is_listed_whole for chart in self.charts)
        if self.dim > self.charts[0].dim and any(chart.measure and chart.measure.has_scores for chart in self.charts):
            raise TypeError(
                "A Scored or Density measure must be the only input that varies. Add the others to it, or pass its "
                "draws as hj.Empirical(draws)."
            )

    def each(self) -> list[tuple[Any, slice]]:
        """The charts, with their coordinates."""
        return list(zip(self.charts, self.slices, strict=True))

    @cached_property
    def standard(self) -> Any:
        """The measure of the coordinates."""
        factors: list[Measure] = []
        for chart, own in self.each():
            factors += [chart.measure] if chart.measure else map(self._marginal, range(own.start, own.stop))
        # Neighbours of one kind are joined, since each factor is compiled apart.
        joined: list[Measure] = []
        for kind, members in itertools.groupby(factors, type):
            run = list(members)
            joined += [jax.tree.map(lambda *x: np.concatenate(x), *run)] if kind in (Uniform, Gaussian) else run
        return joined[0] if len(joined) == 1 else Independent(*joined)

    @cached_property
    def groups(self) -> list[Group]:
        """In the user's order."""
        layout, groups = self.layout, []
        entries = {tuple(each.column_names): each.label for each in layout.inputs}
        for name in layout.names or ():
            entries[tuple(c for each in layout.inputs if each.path[0] == name for c in each.column_names)] = name
        for columns, chart in self.parts:
            own = tuple(layout.column_names[column] for column in columns)
            coordinates = np.flatnonzero(np.isin(layout.columns, columns) & isinstance(chart, Chart))
            name = entries.get(own, own[0] if len(own) == 1 else own)
            groups.append(Group(name, tuple(columns.tolist()), tuple(coordinates.tolist())))
        return groups

    @cached_property
    def spread(self) -> np.ndarray:
        """The scale of each coordinate."""
        spread = np.where(self.is_normal, 1, 12**-0.5)
        if not self.is_standard.all():
            rows, masses = self.standard.rule() if isinstance(self.standard, Rows) else self.sample
            spread = np.where(self.is_standard, spread, _deviations(rows, masses))
        for index, chart in enumerate(self.owners):
            if chart.levels and isinstance(chart, Marginal) and chart.values is not None:
                # A rare level is as far from its neighbour as a common one.
                spread[index] = max(0.5, _deviations(*chart.levels[0])[0])
        return spread

    @cached_property
    def support(self) -> Sample | None:
        """All the distinct coordinates, if they can be listed."""
        is_finite = all(
            chart.measure or (len(chart.levels) == chart.dim and not chart.precision) for chart in self.charts
        )
        return self.standard.support() if is_finite else None

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.draws(SAMPLE_SIZE, 0), np.full(SAMPLE_SIZE, 1 / SAMPLE_SIZE))

    @cached_property
    def slack(self) -> np.ndarray:
        """How far outside the support rounding may put each of the user's inputs."""
        points = self.to_user(self.draws(64, 0))
        return _SLACK * np.ptp(points, axis=0) + 1e-12 * np.abs(points).max(0)

    def moments(self) -> Moments:
        """Of a row. An entry may be NaN."""
        (mean, cov), columns = self.inputs.moments(full=True, xp=np), self.layout.columns
        return Moments(mean[columns], cov[np.ix_(columns, columns)])

    def draws(self, count: int, seed: int) -> np.ndarray:
        """The start of one sequence of coordinates that covers the measure."""
        if not isinstance(table := self.charts[0].measure, Rows) or len(self.charts) > 1:
            return self.from_normal(normal_net(count, self.dim, seed))
        # Every row once, the heavy ones sooner, and then again.
        points, masses = table.rule()
        rows = np.flatnonzero(masses)
        waits = np.random.default_rng(seed).exponential(size=len(rows)) / masses[rows]
        return points[np.resize(rows[np.argsort(waits)], count)]

    def from_normal(self, normals: np.ndarray) -> np.ndarray:
        """Turn standard normal draws into coordinates that follow the measure."""
        cube = special.ndtr(normals)
        coordinates = np.where(self.is_normal, normals, cube)
        for index, (places, masses) in self.levels.items():
            coordinates[:, index] = places[np.searchsorted(masses.cumsum()[:-1], cube[:, index]), 0]
        for chart, own in self.each():
            if chart.measure:
                coordinates[:, own] = at_each(chart.measure, "from_uniform", cube[:, own].clip(*OPEN_CUBE))
        return coordinates

    def to_normal(self, points: np.ndarray) -> np.ndarray:
        """The deviates of rows, if all the coordinates are standard. A level's is that of the middle of its step."""
        deviates = self._by_chart("to_normal", points)
        coordinates = self.from_user(points) if self.levels else deviates
        for index, (_, masses) in self.levels.items():
            deviates[:, index] = special.ndtri(masses.cumsum() - masses / 2)[self.levels_at(coordinates, index)]
        return deviates

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self._by_chart("to_user", coordinates)

    def from_user(self, points: np.ndarray) -> np.ndarray:
        """The coordinates of the nearest points that a model can use. They may lie outside the support."""
        return self._by_chart("from_user", points)

    def project(self, coordinates: np.ndarray) -> np.ndarray:
        """The nearest coordinates inside the support."""
        return self._by_chart("project", coordinates)

    def is_at_end(self, coordinates: np.ndarray) -> np.ndarray:
        """Whether each point is where a tail was cut off."""
        return np.any([chart.is_at_end(coordinates[:, own]) for chart, own in self.each()], axis=0)

    def levels_at(self, coordinates: np.ndarray, index: int) -> np.ndarray:
        """Which of one discrete coordinate's levels each point has."""
        return np.abs(self.levels[index].points - coordinates[:, index]).argmin(0)

    def fingerprint(self) -> np.ndarray:
        """A few numbers that tell this measure from another. Saved files hold them, so they must not change."""
        parts, table = list(self.inputs.parts()), self.charts[0].measure
        if all(part.has_formulas for part in parts) and {*map(type, parts)} - {Independent, Uniform, Gaussian}:
            numbers = [_digest(self.inputs.simplified())]
        else:
            numbers = [self._at_probes().ravel(), *(_digest(chart.fingerprinted) for _, chart in self.parts)]
        if table and table.has_scores and not table.rows_only:
            numbers.append(_digest(np.hstack([table.points[:8], at_each(table, "score", table.points[:8])])))
        return np.concatenate(numbers)

    def _at_probes(self) -> np.ndarray:
        is_normal = np.zeros(self.layout.width, bool)
        for columns, chart in self.parts:
            is_normal[columns] = chart.has_normal_probes
        u = 0.5 + 0.49 * np.cos(np.arange(5 * len(is_normal)) ** 2).reshape(5, -1)
        u = u[:, np.argsort(is_normal, kind="stable").argsort()]
        table = np.where(is_normal, special.ndtri(u), u)
        for columns, chart in self.parts:
            table[:, columns] = chart.at_probes(table[:, columns])
        return table

    def _by_chart(self, method: str, rows: np.ndarray) -> np.ndarray:
        return np.hstack([getattr(chart, method)(rows[:, own]) for chart, own in self.each()])

    def _marginal(self, index: int) -> Measure:
        return (
            Empirical(*self.levels[index])
            if index in self.levels
            else Gaussian()
            if self.is_normal[index]
            else Uniform()
        )


def parts_of(inputs: Measure, *, for_kernels: bool = False) -> list[Part]:
    """Its charts, with fine rules in place of any measures of theirs that compiled code, or kernels, cannot use."""
    parts = inputs.charts()
    for chart in (part.chart for part in parts if getattr(part.chart, "measure", None)):
        rows = as_rows(chart.measure, for_kernels=for_kernels, size=FINE_RULE_SIZE)
        if rows is not chart.measure:
            chart.precision = 0.0 if chart.measure.support() else FINE_RULE_ERROR
            chart.measure = chart.fingerprinted = rows
    return parts


def _digest(tree: Any) -> np.ndarray:
    """One number for each array of floats."""
    leaves = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    return np.array([np.asarray(leaf, float).ravel() @ np.cos(np.arange(leaf.size)) for leaf in leaves])


def _deviations(rows: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """1 for a column that does not vary."""
    return np.where(np.ptp(rows[masses > 0], axis=0) > 0, np.sqrt(masses @ (rows - masses @ rows) ** 2), 1)


def _stand_in(constant: Part) -> Part:
    """Where nothing varies, one constant keeps a coordinate, with one level."""
    from scipy import stats  # slow to import

    return Part(constant.columns, Marginal(stats.rv_discrete(values=([constant.chart.value], [1.0])), "measure"))
