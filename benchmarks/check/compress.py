"""`compress` on synthetic tables. A gain is the error of as many random rows over ours, for one kind of function."""

from functools import partial

import jax

import herdjax as hj
from benchmarks.check.cases import Case
from benchmarks.compress.synthetic import FAMILIES, make_table, squared_ratios

# Columns, rows kept, weighting, and the runs of the quick tier.
_SETTINGS = [(2, 128, "simplex", 0), (10, 64, "simplex", 6), (10, 64, "equal", 6), (100, 32, "simplex", 0)]


def run(family, dim, n, weighting, seed):
    x, values = make_table(family, dim, n, seed)
    summary = hj.compress(x, n, weighting=weighting, key=jax.random.key(seed))
    ratios = squared_ratios(values, n, summary.indices, summary.weights)
    return {f"{kind} gain": float(ratio**-0.5) for kind, ratio in ratios.items()}


CASES = [
    Case(
        family=f"d = {dim}, {weighting}",
        name=f"{family.__name__.replace('_', ' ')}, d = {dim}, {weighting}",
        run=partial(run, family, dim, n, weighting),
        runs=10,
        quick_runs=quick_runs,
        batch=dim,
    )
    for dim, n, weighting, quick_runs in _SETTINGS
    for family in FAMILIES
]
