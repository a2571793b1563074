"""How a step's argmax is solved, and the simplest way: the best of a fixed pool."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from herdjax.embeddings import Target
from herdjax.measures import Density, Empirical, Measure, Rows
from herdjax.numerics.checks import as_count
from herdjax.numerics.sharding import take_rows
from herdjax.selection.criterion import Block, Candidates, Criterion, Size
from herdjax.selection.greedy import Finder
from herdjax.selection.schedule import PICKED, Pace
from herdjax.selection.shortlist import Limit, best_block

_DEFAULT_DRAWS = 10_000  # as in the paper
_MOST_PAIRED_ROWS = 100_000  # all their pairs take about as long as a million rows against the default pool
_CHOICE = 4  # candidates for each point, at least


class Search(eqx.Module):
    pace: ClassVar[Pace] = PICKED

    @abc.abstractmethod
    def pool_size(self, measure: Measure, n: int) -> int: ...

    @abc.abstractmethod
    def candidates(self, target: Target, n: int, key: Array) -> Candidates: ...

    @abc.abstractmethod
    def finder(self, target: Target, criterion: Criterion, block: int, float32_out: bool) -> Finder: ...


class Pool(Search):
    """A search that takes the best of a fixed pool at each step.

    It is the default for a `Scored` or an `Empirical`: all the rows, or for an `Empirical` of over 100,000, the larger
    of 10,000 and 4n of them. All N rows cost N²/2 kernel values before the search starts. Fewer cost N × size, and give
    no `mmd_history`. `compress` is far quicker than either.

    Args:
        size: How many draws or rows. The default is 10,000 draws, or every row of a measure that has rows.
        unique: Whether no member may be chosen twice.

    Examples:
        >>> rule = hj.herd(hj.RBF(), hj.Empirical([0.0, 0.5, 1.0]), 3, search=hj.Pool(unique=True))
        >>> print(np.sort(rule.indices))
        [0 1 2]
    """

    size: int | None = eqx.field(static=True)
    unique: bool = eqx.field(static=True)

    def __init__(self, size: int | None = None, unique: bool = False) -> None:
        self.size = None if size is None else as_count(size, "size")
        self.unique = bool(unique)

    def pool_size(self, measure: Measure, n: int) -> int:
        if isinstance(measure, Rows):
            return min(self.size or len(measure.points), len(measure.points))
        return self.size or _DEFAULT_DRAWS

    def takes_every_row(self, measure: Measure) -> bool:
        return isinstance(measure, Rows) and (self.size is None or self.size >= len(measure.points))

    def candidates(self, target: Target, n: int, key: Array) -> Candidates:
        measure, size = target.measure, self.pool_size(target.measure, n)
        if not isinstance(measure, Rows):
            return candidates_at(target, measure.draw(key, size))
        if self.takes_every_row(measure):
            return Candidates(*target.every_row(), measure.masses() > 0, jnp.arange(size, dtype=jnp.int32))
        rows = measure.draw_rows(key, size, evenly=True)
        sites = target.sites(take_rows(measure.points, rows), rows)
        return Candidates(sites, target.means(sites), jnp.diff(rows, prepend=-1) > 0, rows)

    def finder(self, target: Target, criterion: Criterion, block: int, float32_out: bool) -> Finder:
        return pool_finder(criterion, block, 1 if self.unique else None)


def default_pool(measure: Rows, n: int) -> Pool:
    """Every row, unless their kernel means would take a long pass over all pairs."""
    is_long = isinstance(measure, Empirical) and len(measure.points) > _MOST_PAIRED_ROWS
    return Pool(max(_DEFAULT_DRAWS, _CHOICE * n)) if is_long else Pool()


def candidates_at(target: Target, points: Array) -> Candidates:
    sites = target.sites(points)
    if not isinstance(target.measure, Density):
        return Candidates(sites, target.means(sites), jnp.ones(len(sites), bool))
    eligible = jnp.isfinite(sites).all(1)  # a log_prob may have no gradient in places
    sites = jnp.where(eligible[:, None], sites, sites[jnp.argmax(eligible)][None])
    return Candidates(sites, target.means(sites), eligible)


def pool_finder(
    criterion: Criterion, block: int, limit: Limit | None, bonus: Array | None = None, also: Array | None = None
) -> Finder:
    """The best candidates by gain plus bonus. One that is held `limit` times already is a last resort."""

    def find(state: Any, size: Size) -> Block:
        return criterion.pool.at(best_block(criterion, state, block, PICKED, limit, bonus, also))

    return find


def length_units(target: Target, points: Array) -> Array:
    """Per dimension, the distance over which a criterion changes: the lengthscale, unless the points span less."""
    reach = jnp.broadcast_to(target.kernel.reach(), points.shape[1:])
    # A constant's standard deviation may round to more than zero, and a Density's seeds need not show its spread.
    varies = (points != points[:1]).any(0) & (not isinstance(target.measure, Density))
    spread = jnp.where(varies, points.std(0), jnp.inf)
    return jnp.where(jnp.isfinite(reach), jnp.minimum(reach, 2 * spread), jnp.where(varies, spread / 2, 1))
