"""Reading whatever the user gives as inputs into independent blocks."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy.sparse.csgraph import connected_components

from herdjax.integration.spaces.coordinates import Box, Normal
from herdjax.integration.spaces.dependent import Correlated, CorrelatedLevels, Native, Smoothed
from herdjax.integration.spaces.marginal import Marginal
from herdjax.integration.spaces.scipy_inputs import constant_of
from herdjax.measures import Dirac, Gaussian, Independent, Measure, Uniform
from herdjax.measures.copula import Copula
from herdjax.tables.points import Input


class Constant(NamedTuple):
    """An input that is held fixed."""

    value: float
    kind: type = float
    is_normal: bool = False  # what its coordinate would have been, which the fingerprints in saved files depend on


class Part(NamedTuple):
    """Some of the user's columns, which are independent of the rest."""

    columns: np.ndarray
    block: Any  # a `Block` or a `Constant`


class Reading(NamedTuple):
    parts: list[Part]
    inputs: tuple[Input, ...] = ()  # if the inputs have names

    @property
    def width(self) -> int:
        return sum(len(part.columns) for part in self.parts)


def read_inputs(measure: Any) -> Reading:
    if not isinstance(measure, Mapping | list | tuple):
        if _is_number(measure):
            raise TypeError(f"measure must be one or more distributions, not {measure!r}. The order is f, measure, n.")
        return _read(measure, "measure")
    if not measure:
        raise ValueError("measure is empty: give one distribution for each input.")
    if not isinstance(measure, Mapping) and all(map(_is_number, measure)):
        raise TypeError("measure holds only numbers, so no input varies. Wrap draws as hj.Empirical(draws).")
    readings, inputs = [], []
    for name, entry in measure.items() if isinstance(measure, Mapping) else enumerate(measure):
        readings.append(reading := _read(entry, label := f"measure[{name!r}]"))
        if isinstance(measure, Mapping):
            is_vector = isinstance(entry, Measure | Copula) or _is_kde(entry) or _is_multinormal(entry)
            whole = Input((), (reading.width,)) if is_vector else Input((), (), _kind(reading.parts[0].block))
            inputs += [each._replace(path=(name, *each.path)) for each in reading.inputs or [whole]]
        elif reading.inputs:
            raise TypeError(f"{label} has named marginals, and a list has no names. Put it in a dict, or list them.")
    return Reading(_joined(readings), tuple(inputs))


def _read(entry: Any, label: str) -> Reading:
    if isinstance(entry, Copula):
        return _copula(entry, label)
    if isinstance(entry, Independent):
        return Reading(_joined([_read(factor, label) for factor in entry.factors]))
    if type(entry) is Gaussian or _is_multinormal(entry):
        return Reading(list(_gaussian(np.asarray(entry.mean, float), np.asarray(entry.cov, float))))
    blocks: list[Any]
    if type(entry) is Uniform:
        ends = np.array([entry.low, entry.high], float).T
        blocks = [Constant(low) if low == high else Box(low[None], high[None]) for low, high in ends]
    elif type(entry) is Dirac:
        blocks = list(map(Constant, np.asarray(entry.simplified().point, float)))
    elif isinstance(entry, Measure) or _is_kde(entry):
        block = Native(entry) if isinstance(entry, Measure) else Smoothed(entry)
        return Reading([Part(np.arange(block.dim), block)])
    else:
        blocks = [_scalar(entry, label)]
    return Reading([Part(np.array([column]), block) for column, block in enumerate(blocks)])


def _scalar(entry: Any, label: str) -> Marginal | Constant:
    if _is_number(entry):
        value = np.asarray(entry).item()
        if not (np.isfinite(float(value)) and float(value) == value):
            raise ValueError(f"{label} is a constant, so it must be finite and fit in a float, not {value}.")
        return Constant(float(value), type(value) if isinstance(value, int) else float)
    if (value := constant_of(entry)) is not None and np.isfinite(value):
        return Constant(value)
    marginal = Marginal(entry, label)
    if marginal.levels is not None and len(marginal.levels) == 1 and marginal.is_listed_whole:
        return Constant(marginal.levels[0], _kind(marginal), marginal.is_normal)
    return marginal


def _gaussian(mean: np.ndarray, cov: np.ndarray) -> Iterator[Part]:
    cov = np.diag(cov) if cov.ndim == 1 else cov
    for columns in _connected(cov, cov.diagonal() > 0):
        own = cov[np.ix_(columns, columns)]
        is_fixed = not own.any()
        yield Part(columns, Constant(mean[columns[0]], is_normal=True) if is_fixed else Normal(mean[columns], own))


def _copula(copula: Copula, label: str) -> Reading:
    given = copula.marginals if isinstance(copula.marginals, dict) else dict(enumerate(copula.marginals))
    blocks: list[Any] = [_scalar(each, f"{label}.marginals[{name!r}]") for name, each in given.items()]
    parts = []
    for columns in _connected(copula.correlation, np.array([isinstance(block, Marginal) for block in blocks])):
        members, correlation = [blocks[column] for column in columns], copula.correlation[np.ix_(columns, columns)]
        if len(members) > 1:
            members = [(CorrelatedLevels if any(m.is_lumpy for m in members) else Correlated)(members, correlation)]
        parts.append(Part(columns, members[0]))
    inputs = tuple(Input((name,), (), _kind(block)) for name, block in zip(given, blocks, strict=True))
    return Reading(parts, inputs if isinstance(copula.marginals, dict) else ())


def _connected(matrix: np.ndarray, varies: np.ndarray) -> list[np.ndarray]:
    """The columns of each block of a covariance, in order of their first. A constant depends on nothing."""
    count, labels = connected_components((matrix != 0) & np.outer(varies, varies), directed=False)
    return [np.flatnonzero(labels == label) for label in range(count)]


def _joined(readings: list[Reading]) -> list[Part]:
    starts = np.cumsum([0, *(reading.width for reading in readings[:-1])])
    pairs = zip(starts, readings, strict=True)
    return [Part(start + columns, block) for start, reading in pairs for columns, block in reading.parts]


def _kind(block: Marginal | Constant) -> type:
    return block.kind if isinstance(block, Constant) else int if block.is_integer else float


def _is_number(entry: Any) -> bool:
    is_scalar_array = (
        isinstance(entry, np.ndarray | np.generic | Array) and not entry.ndim and entry.dtype.kind in "biuf"
    )
    return isinstance(entry, numbers.Real) or is_scalar_array


def _is_kde(entry: Any) -> bool:
    from scipy import stats  # slow to import

    return isinstance(entry, stats.gaussian_kde)


def _is_multinormal(entry: Any) -> bool:
    from scipy import stats

    return isinstance(entry, type(stats.multivariate_normal()))
