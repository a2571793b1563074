"""What the greedy loop asks of a criterion, and the state that all criteria share.

A criterion keeps its value on a pool of candidates up to date as points come and go, and works at any other point.
Points come and go in blocks, of which only the first `size` count: the block's length is static and `size` need not be.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array

from herdjax.kernels import Kernel
from herdjax.numerics.pairs import UNROLL_LIMIT
from herdjax.numerics.sharding import like_rows, take_rows
from herdjax.numerics.unstable import hoist

NOT_IN_POOL = -1
Size = Array | int
_ASCENT_VALUES = 100  # for each point that is held, an ascent takes about this many kernel values


class Block(NamedTuple):
    sites: Array
    means: Array
    positions: Array  # in the pool, or NOT_IN_POOL


class Candidates(NamedTuple):
    sites: Array
    means: Array
    eligible: Array
    rows: Array | None = None  # which of the measure's rows each one is, if it is one

    def at(self, positions: Array) -> Block:
        return Block(take_rows(self.sites, positions), take_rows(self.means, positions), positions.astype(jnp.int32))


class Picks(NamedTuple):
    """The points chosen so far, in slots of which `held` are filled."""

    chosen: Block
    held: Array
    count: Array  # type: ignore[assignment]
    uses: Array  # how many slots hold each candidate
    history: Array  # (2, capacity): MMD² − z, and its rounding scale, when the rule last had each size

    @classmethod
    def empty(cls, pool: Candidates, capacity: int) -> Self:
        # Empty slots are masked, but still evaluated, so they hold a real site.
        sites = jnp.tile(take_rows(pool.sites, jnp.int32(0)), (capacity, 1))
        chosen = Block(sites, jnp.zeros(capacity), jnp.full(capacity, NOT_IN_POOL, jnp.int32))
        uses = like_rows(jnp.zeros_like(pool.means, jnp.int32), pool.sites)
        return cls(chosen, jnp.zeros(capacity, bool), jnp.int32(0), uses, jnp.zeros((2, capacity)))

    def excess_at(self, size: Size) -> Array:
        """MMD² − z when the rule last had this size."""
        return self.history[0, size - 1]

    def free_slots(self, block: int) -> Array:
        return first_true(~self.held, block)

    def put(self, slots: Array, block: Block, size: Size) -> Self:
        return self._replace(
            chosen=Block(*(put_rows(old, slots, new, size) for old, new in zip(self.chosen, block, strict=True))),
            held=self.held | among(slots, size, len(self.held)),
            count=self.count + size,
            uses=self._uses_with(block.positions, is_live(slots, size), 1),
        )

    def release(self, leaving: Array) -> Self:
        """Free the slots where a mask holds."""
        uses = self._uses_with(self.chosen.positions, leaving, -1)
        return self._replace(held=self.held & ~leaving, count=self.count - leaving.sum(dtype=jnp.int32), uses=uses)

    def _uses_with(self, positions: Array, counted: Array, change: int) -> Array:
        return self.uses.at[positions].add(change * (counted & (positions != NOT_IN_POOL)).astype(jnp.int32))


def among(places: Array, size: Size, length: int) -> Array:
    """A mask that holds at the first `size` places."""
    return ((jnp.arange(length)[None] == places[:, None]) & is_live(places, size)[:, None]).any(0)


def is_live(block: Array, size: Size) -> Array:
    return jnp.arange(len(block)) < size


def put_rows(buffer: Array, slots: Array, rows: Array, size: Size) -> Array:
    return buffer.at[jnp.where(is_live(slots, size), slots, len(buffer))].set(rows, mode="drop")


def first_true(mask: Array, count: int) -> Array:
    """The first `count` places where the mask holds. If there are fewer, the rest are valid but meaningless."""
    return (jnp.argmax(mask)[None] if count == 1 else jnp.flatnonzero(mask, size=count)).astype(jnp.int32)


class Shortlist(Protocol):
    """A criterion's state on a few candidates, with all their pairs at hand, so that an exact greedy step is cheap."""

    def gains(self, step: Array) -> Array: ...

    def add(self, pairs: Array, member: Array, step: Array) -> Self: ...


class Criterion(abc.ABC):
    """Pure functions of a state whose `picks` field is a `Picks`. Lives inside compiled code."""

    block_steps: int  # of the ascent that moves a block
    may_shrink = False  # whether adding points can free the slots of others

    def __init__(self, kernel: Kernel, pool: Candidates, n: int) -> None:
        self.kernel, self.pool, self.n = kernel, pool, n  # n is the most points there will be
        self.diagonal = kernel.diagonal(pool.sites)
        self.scale = take_rows(self.diagonal, jnp.int32(0)) + 1e-150
        self._hoisted: dict[int, Callable[[Array], Array]] = {}
        self.prepare(1)

    def prepare(self, block: int) -> None:
        """Do the kernel's work on the pool now, outside the loop that will add blocks of this length."""
        example = jnp.zeros((block, self.pool.sites.shape[1]), self.pool.sites.dtype)
        self._hoisted[block] = hoist(self._columns, example)

    def columns(self, sites: Array) -> Array:
        """k(sites, pool)."""
        return self._hoisted.get(len(sites), self._columns)(sites)

    def _columns(self, sites: Array) -> Array:
        if len(sites) == 1:
            return self.kernel.column(sites[0], self.pool.sites)[None]
        if sites.shape[1] <= UNROLL_LIMIT:
            return self.kernel.pairwise(sites, self.pool.sites)
        return self.kernel.reduce_tile(sites, self.pool.sites, lambda values: values)

    def cost(self, points: int, capacity: int) -> float:
        """About how many RBF values take as long as adding this many points does."""
        return points * (len(self.diagonal) * (1 + self.pool.sites.shape[1] / UNROLL_LIMIT) + _ASCENT_VALUES * capacity)

    @abc.abstractmethod
    def init(self, capacity: int) -> Any: ...

    @abc.abstractmethod
    def pool_gains(self, state: Any) -> Array:
        """How far MMD² falls if each candidate is added, up to a constant that is the same for all."""

    @abc.abstractmethod
    def shortlist(self, state: Any, positions: Array, block: int) -> tuple[Shortlist, Array]:
        """The state on these candidates alone, with room for a block of them, and the matrix of their pairs."""

    @abc.abstractmethod
    def heights(self, state: Any, sites: Array, means: Array) -> Array:
        """What an ascent climbs, at each site alone: its gain without units, which SBQ discounts for huge weights."""

    @abc.abstractmethod
    def block_height(self, state: Any, sites: Array, means: Array, size: Size) -> Array:
        """The same for the sites added together. Its second derivatives are not right."""

    @abc.abstractmethod
    def add(self, state: Any, block: Block, size: Size, *, keep: bool = False) -> Any:
        """Put points in the first free slots. With `keep`, neither they nor earlier points may be replaced."""

    @abc.abstractmethod
    def weights(self, state: Any) -> Array:
        """The weight of each slot."""
