"""A posterior's means, standard deviations and intervals, as a table to print."""

from typing import Any, NamedTuple, Self

import numpy as np

_DIGITS = 2  # of a standard deviation. The rest of its row is rounded to the same place.
_MOST_PLACES = 8  # before or after the point: with more, an exponent is easier to read


class Table(NamedTuple):
    """Each array has an entry for each of `names`."""

    names: list[Any]
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray
    level: float  # the share of the posterior between `low` and `high`
    doubts: tuple[str, ...]  # why the posterior may be wrong

    @classmethod
    def of(
        cls, names: list[Any], draws: np.ndarray, weights: np.ndarray, level: float, doubts: tuple[str, ...]
    ) -> Self:
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
        mean = draws[0] + weights @ (draws - draws[0])  # exact for a constant
        ends = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0, weights=weights, method="inverted_cdf")
        return cls(names, mean, np.sqrt(weights @ (draws - mean) ** 2), ends[0], ends[1], level, doubts)

    def __repr__(self) -> str:
        lines = [["", "mean", "std", f"{(1 - self.level) / 2 * 100:g}%", f"{(1 + self.level) / 2 * 100:g}%"]]
        for name, *row in zip(self.names, self.mean, self.std, self.low, self.high, strict=True):
            cells = [_rounded(each, row[1]) for each in row]
            lines.append([f"x[{name}]" if isinstance(name, int) else str(name), *cells])
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        rows = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines]
        return "\n".join(rows + [f"Not converged: {'; '.join(self.doubts)}."] * bool(self.doubts))


def _rounded(number: float, std: float) -> str:
    if not 0 < std < np.inf:
        return f"{number:g}"
    places = _DIGITS - 1 - int(np.floor(np.log10(std)))
    return f"{number:z.{max(places, 0)}f}" if abs(places) < _MOST_PLACES else f"{round(float(number), places):z.12g}"


def unwrapped(draws: np.ndarray, weights: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """With each column that has a period moved by whole periods to within half of one of its circular mean."""
    draws = draws.copy()
    for column, period in zip(draws.T, periods, strict=True):
        if period:
            turns = (column - column[weights.argmax()]) / period
            column -= period * np.round(turns - np.angle(weights @ np.exp(2j * np.pi * turns)) / (2 * np.pi))
    return draws
