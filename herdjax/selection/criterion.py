"""What the greedy loop asks of a criterion, and the state that all criteria share.

A criterion keeps its value on a pool of candidates up to date as points come and go, and works at any other point.
"""

import abc
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from herdjax.kernels import Kernel
from herdjax.numerics.sharding import like_rows, take_rows
from herdjax.numerics.unstable import hoist

NOT_IN_POOL = -1


class Choice(NamedTuple):
    """One point, or a stack of them."""

    site: Array
    mean: Array
    position: Array  # in the pool, or NOT_IN_POOL


class Candidates(NamedTuple):
    sites: Array
    means: Array
    eligible: Array
    rows: Array | None = None  # which of the measure's rows each one is, if it is one

    def at(self, position: Array) -> Choice:
        return Choice(take_rows(self.sites, position), take_rows(self.means, position), position.astype(jnp.int32))


class Picks(NamedTuple):
    """The points chosen so far, in slots of which `held` are filled."""

    chosen: Choice
    held: Array
    count: Array  # type: ignore[assignment]
    uses: Array  # how many slots hold each candidate
    history: Array  # (2, capacity): MMD² − z, and its rounding scale, when the rule last had each size

    @classmethod
    def empty(cls, pool: Candidates, capacity: int) -> Self:
        # Empty slots are masked, but still evaluated, so they hold a real site.
        sites = jnp.tile(pool.at(jnp.int32(0)).site, (capacity, 1))
        chosen = Choice(sites, jnp.zeros(capacity), jnp.full(capacity, NOT_IN_POOL, jnp.int32))
        uses = like_rows(jnp.zeros_like(pool.means, jnp.int32), pool.sites)
        return cls(chosen, jnp.zeros(capacity, bool), jnp.int32(0), uses, jnp.zeros((2, capacity)))

    @property
    def free_slot(self) -> Array:
        return jnp.argmin(self.held).astype(jnp.int32)

    def put(self, slot: Array, choice: Choice) -> Self:
        pairs = zip(self.chosen, choice, strict=True)
        chosen = Choice(*(lax.dynamic_update_index_in_dim(stack, one, slot, 0) for stack, one in pairs))
        return self._replace(chosen=chosen)._mark(slot, choice.position, 1)

    def release(self, slot: Array) -> Self:
        return self._mark(slot, self.chosen.position[slot], -1)

    def _mark(self, slot: Array, position: Array, change: int) -> Self:
        return self._replace(
            held=jnp.where(jnp.arange(len(self.held)) == slot, change > 0, self.held),
            count=self.count + change,
            uses=jnp.where(jnp.arange(len(self.uses)) == position, self.uses + change, self.uses),
        )

    def record(self, excess: Array, scale: Array) -> Self:
        return self._replace(
            history=lax.dynamic_update_index_in_dim(self.history, jnp.stack([excess, scale]), self.count - 1, 1)
        )


class Criterion(abc.ABC):
    """Pure functions of a state whose `picks` field is a `Picks`. Lives inside compiled code."""

    def __init__(self, kernel: Kernel, pool: Candidates) -> None:
        self.kernel, self.pool = kernel, pool
        self.diagonal = kernel.diagonal(pool.sites)
        self.scale = kernel.diagonal(pool.at(jnp.int32(0)).site[None])[0] + 1e-150
        self.column = hoist(lambda site: kernel.column(site, pool.sites), pool.at(jnp.int32(0)).site)

    @abc.abstractmethod
    def init(self, capacity: int) -> Any: ...

    @abc.abstractmethod
    def pool_gains(self, state: Any) -> Array:
        """How far MMD² falls if each candidate is added, up to a constant that is the same for all."""

    @abc.abstractmethod
    def heights(self, state: Any, sites: Array, means: Array) -> Array:
        """What an ascent climbs, at any sites: that gain without units, which SBQ discounts for huge weights."""

    @abc.abstractmethod
    def add(self, state: Any, choice: Choice, *, keep: bool = False) -> Any:
        """Put a point in the first free slot. With `keep`, neither it nor an earlier point may be replaced."""

    def droppable(self, state: Any) -> Any:
        """The state in the form that `drop` needs, which is a little slower to work with."""
        return state

    @abc.abstractmethod
    def drop(self, state: Any, slot: Array) -> Any:
        """Free a slot that is held."""

    @abc.abstractmethod
    def weights(self, state: Any) -> Array:
        """The weight of each slot."""
