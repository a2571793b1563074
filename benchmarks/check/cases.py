"""What a job is made of: cases, each of which turns a seed into a few named measurements."""

import zlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from scipy import stats

Z = stats.norm.ppf(0.975)


class Case(NamedTuple):
    family: str  # a family's cases are pooled into its figures
    name: str
    run: Callable[[int], dict[str, float]]  # each name ends in one of `figures.KINDS`
    runs: int  # at least 10, or no change in this case alone could be rare enough to fail
    quick_runs: int  # the first so many; with 0, the quick tier leaves the case out
    batch: Hashable  # cases with the same one share a process, and so their compiled programs

    def seeds(self, is_quick):
        """No two cases share seeds, since the test takes their runs to be independent."""
        first = zlib.crc32(self.name.encode()) // 4
        return range(first, first + (self.quick_runs if is_quick else self.runs))


def judged(estimate, truth, unit, truth_error):
    """An estimate's error and width in `unit`s, and whether its 95% interval holds the truth. Entries are averaged.

    The truth's own error widens the interval, and no error or width counts as less than it.
    """
    mean, std, low, high = (np.asarray(each, float) for each in (estimate.mean, estimate.std, *estimate.interval(0.95)))
    below, above = np.hypot(mean - low, Z * truth_error), np.hypot(high - mean, Z * truth_error)

    def size(values):
        return float(np.sqrt(np.mean(np.maximum(np.abs(values), truth_error) ** 2)) / unit)

    return {
        "coverage": float(np.mean((mean - below <= truth) & (truth <= mean + above))),
        "error": size(mean - truth),
        "width": size(np.maximum(std, (high - low) / (2 * Z))),
    }
