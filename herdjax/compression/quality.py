"""How well a summary stands in for its data, next to as many random rows."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.compression.hashing import exponentials
from herdjax.compression.sampling import SORTED_ROWS, sample_distinct, sample_quantiles
from herdjax.compression.scaling import MOST_ROTATED, Scaling, outer_axes, principal_axes
from herdjax.compression.scores import effective_share, without_scores
from herdjax.compression.stein_discrepancy import squared_stein_discrepancies
from herdjax.compression.table import Table
from herdjax.kernels import RBF
from herdjax.numerics.arrays import sum_over_rows
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.sharding import rows_at_quantiles, take_rows
from herdjax.numerics.tiles import weighted_sums

BUMPS, THIN_AXES = 256, 4  # each is a pass over the rows
# An outlier that few random subsets hold can make their mean square huge, and flatter a summary that also lacks it.
# So it counts for no more than twice the median error of some subsets; normal errors reach only 1.5 times.
SUBSETS, MOST_OVER_MEDIAN = 63, 2.0
ROUNDING = 1e-7  # of float32 weights: smaller errors are not told apart
_NO_VARIANCE = 1e-12

KINDS = (
    "means",
    "second moments",
    "cross moments",
    "quartile shares",
    "tail shares",
    "spread",
    "thin directions",
    "local densities",
)
_IN_OWN_UNITS = ("tail shares", "spread")  # each function over its standard deviation, so that rare events count


class Errors(NamedTuple):
    summary: float
    random: float  # the root mean square for as many rows, drawn without replacement

    @property
    def gain(self) -> float:
        """How many times smaller the summary's error is. Random rows would have to be about gain² times as many."""
        return max(self.random, ROUNDING) / max(self.summary, ROUNDING)


class Quality(Mapping[str, Errors]):
    """A mapping from each kind of average to its root-mean-square errors. It prints as a table.

    Each entry has the `summary`'s error, that of as many `random` rows drawn without replacement, and their ratio, the
    `gain`. A kind with few functions is noisy, so a gain between ½ and 2 may be chance.

    | Kind | The error in |
    |---|---|
    | "means", "second moments", "cross moments" | E x, E x² and E xy, with the columns in standard units |
    | "quartile shares" | The shares of each column at or below its quartiles |
    | "tail shares" | The shares beyond three quantiles at each end, from 1/n to 0.1, in their own units |
    | "spread" | The mean Euclidean and city-block distances from the centre, in their own units |
    | "thin directions" | The means and second moments along up to four of the thinnest principal axes |
    | "local densities" | The means of 256 Gaussian bumps on rows, which the kernel does not aim at |

    One outlier could make the random rows' error huge, and flatter a summary that also lacks it. So that error counts
    for at most twice the median over 63 subsets. With scores, "Stein discrepancy" can be looked up too, but it is small
    for any rows with small scores.

    Attributes:
        effective_share: With scores, the share of the draws that they are worth once reweighted; 1 if they already
            agree.
    """

    def __init__(self, errors: dict[str, Errors], share: float | None = None, stein: Errors | None = None) -> None:
        self._errors, self.effective_share = errors, share
        # It can be looked up but is not listed, since it is least for rows with small scores, however unlike the draws.
        self._unlisted = {} if stein is None else {"Stein discrepancy": stein}

    @property
    def gain(self) -> float:
        """The least of the gains."""
        return min((errors.gain for errors in self.values()), default=1.0)

    def __getitem__(self, kind: str) -> Errors:
        return (self._errors | self._unlisted)[kind]

    def __iter__(self) -> Iterator[str]:
        return iter(self._errors)

    def __len__(self) -> int:
        return len(self._errors)

    def __repr__(self) -> str:
        lines = [f"{'error in':<18}{'summary':>10}{'random rows':>13}{'gain':>11}"]
        lines += [f"{kind:<18}{e.summary:>10.2e}{e.random:>13.2e}{e.gain:>10.3g}×" for kind, e in self.items()]
        lines.append(f"{'least gain':<41}{self.gain:>10.3g}×")
        if self.effective_share is not None:
            lines.append(f"{'effective share of the draws':<41}{self.effective_share:>11.3g}")
        return "\n".join(lines)


def measure_quality(table: Table, indices: Any, weights: Any) -> Quality:
    """With scores, the errors are measured against the reweighted draws."""
    tilted = without_scores(table)
    found = zip(KINDS, np.asarray(_squared_errors(tilted, indices, weights)), strict=True)
    # A kind with no function that varies is left out, such as the cross moments of one column.
    errors = {kind: _roots(squares) for kind, (*squares, count) in found if count}
    if table.score_blocks is None:
        return Quality(errors)
    return Quality(errors, effective_share(table, tilted), _roots(squared_stein_discrepancies(table, indices, weights)))


def _roots(squares: Any) -> Errors:
    return Errors(*(max(float(square), 0.0) ** 0.5 for square in squares))


@functools.partial(in_float64, keeps_tables=True)
def _squared_errors(table: Table, indices: Array, weights: Array) -> Array:
    """A row for each of `KINDS`: the summary's mean squared error, that of random rows, and how many functions vary."""
    rows, masses, n = table.rows(), table.masses(), len(indices)
    tests = _TestFunctions.of(rows, masses, n)
    varies = tests.scaling.spreads > 0

    def both_powers(tests: _TestFunctions, rows: Array, masses: Array) -> tuple[dict[str, Array], ...]:
        return tests.averages(rows, masses, 1), tests.averages(rows, masses, 2)

    truths, mean_squares = sum_over_rows(both_powers, tests, (rows,), masses, rows.shape[1])

    drawn = rows_at_quantiles(masses, jnp.exp(-exponentials(jnp.uint64(2), SUBSETS * n))).reshape(SUBSETS, n)
    subsets = jnp.vstack([indices[None].astype(drawn.dtype), drawn])
    subset_weights = jnp.vstack([weights[None].astype(float), jnp.full(drawn.shape, 1 / n)])
    # Without replacement a row adds variance only while it may be left out. For equal masses, (N − n) / (N − 1).
    finite = masses @ jnp.maximum(1 - n * masses, 0) / jnp.maximum(1 - masses @ masses, _NO_VARIANCE)

    variances = {kind: mean_squares[kind] - truths[kind] ** 2 for kind in KINDS}
    counted = {kind: variances[kind] > _NO_VARIANCE for kind in KINDS}
    counted["cross moments"] &= jnp.triu(jnp.outer(varies, varies), 1)

    def pooled(kind: str, squares: Array) -> Array:
        squares = squares / variances[kind] if kind in _IN_OWN_UNITS else squares
        return jnp.where(counted[kind], squares, 0).sum() / jnp.maximum(counted[kind].sum(), 1)

    def squared_errors(subset: tuple[Array, Array]) -> Array:
        places, weights = subset
        estimates = tests.averages(take_rows(rows, places), weights, 1)
        return jnp.stack([pooled(kind, (estimates[kind] - truths[kind]) ** 2) for kind in KINDS])

    found = lax.map(squared_errors, (subsets, subset_weights))
    expected = jnp.stack([pooled(kind, variances[kind] / n) for kind in KINDS])
    random = finite * jnp.minimum(expected, MOST_OVER_MEDIAN**2 * jnp.median(found[1:], axis=0))
    return jnp.stack([found[0], random, jnp.stack([counted[kind].sum().astype(float) for kind in KINDS])], axis=1)


class _TestFunctions(NamedTuple):
    """Every function that `quality` tries."""

    scaling: Scaling
    knots: Array  # the quartiles, then three low and three high quantiles
    thin: Array | None  # the directions of least variance
    centres: Array  # of the bumps
    present: Array  # which of those are rows of the data

    @classmethod
    def of(cls, rows: Array, masses: Array, n: int) -> Self:
        scaling, dim, thin = Scaling.of(rows, masses), rows.shape[1], None
        sample = sample_distinct(rows, masses, masses, SORTED_ROWS, jnp.uint64(1))
        tails = np.geomspace(min(1 / n, 0.025), 0.1, 3)
        knots = sample_quantiles(rows, sample, np.r_[0.25, 0.5, 0.75, tails, 1 - tails])
        if 1 < dim <= MOST_ROTATED:
            thin = outer_axes(principal_axes(scaling.correlations(rows, masses)), 0, min(THIN_AXES, dim // 2))
        present = sample.mass[:BUMPS] > 0
        return cls(scaling, knots, thin, scaling.apply(take_rows(rows, sample.indices[:BUMPS]), present), present)

    def averages(self, rows: Array, weights: Array, power: int) -> dict[str, Array]:
        """The weighted mean of each test function to this `power`, by kind. The squares give the variances."""
        z, (quartiles, lows, highs) = self.scaling.apply(rows, abs(weights)), jnp.split(self.knots, 3)

        def shares(is_beyond: Array) -> Array:
            return weights @ is_beyond.astype(float)

        def moments(values: Array) -> Array:
            return jnp.stack([weights @ values**power, weights @ values ** (2 * power)])

        # A bump's square is a bump √2 narrower. An indicator is its own square.
        width = jnp.sqrt(jnp.maximum(jnp.sum(self.scaling.spreads > 0), 1) / (2.0 * power))
        means, squares = moments(z)
        return {
            "means": means,
            "second moments": squares,
            "cross moments": (z**power * weights[:, None]).T @ z**power,
            "quartile shares": shares(rows[None] <= quartiles[:, None]),
            "tail shares": jnp.vstack([shares(rows[None] < lows[:, None]), shares(rows[None] > highs[:, None])]),
            "spread": moments(jnp.stack([jnp.linalg.norm(z, axis=1), jnp.abs(z).sum(1)], axis=1))[0],
            "thin directions": jnp.zeros(1) if self.thin is None else moments(z @ self.thin),
            "local densities": jnp.where(self.present, weighted_sums(RBF(width), self.centres, z, weights), 0),
        }
