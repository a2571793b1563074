"""The product of measures."""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from herdjax.measures.base import Measure
from herdjax.measures.samples import require_plain


class Independent(Measure):
    """Independent blocks of coordinates, each with its own measure, joined in order."""

    factors: tuple[Measure, ...]

    def __init__(self, *factors: Measure) -> None:
        self.factors = require_plain(factors, "Independent")

    @property
    def dim(self) -> int:
        return sum(factor.dim for factor in self.factors)

    def _blocks(self) -> list[tuple[Measure, slice]]:
        stops = itertools.accumulate(factor.dim for factor in self.factors)
        return [(factor, slice(stop - factor.dim, stop)) for factor, stop in zip(self.factors, stops, strict=True)]

    def from_uniform(self, u: Array) -> Array:
        return jnp.concatenate([factor.from_uniform(u[block]) for factor, block in self._blocks()])

    def project(self, x: Array) -> Array:
        return jnp.concatenate([factor.project(x[block]) for factor, block in self._blocks()])

    def log_density(self, x: Array) -> Array:
        return jnp.stack([factor.log_density(x[block]) for factor, block in self._blocks()]).sum()

    def carry(self, anchor: "Independent", x: Array) -> tuple[Array, Array]:
        pairs = zip(self._blocks(), anchor.factors, strict=True)
        moved, log_factors = zip(*(factor.carry(fixed, x[block]) for (factor, block), fixed in pairs), strict=True)
        return jnp.concatenate(moved), jnp.stack(log_factors).sum()

    def cuts(self) -> set[int]:
        return {block.start + cut for factor, block in self._blocks() for cut in {0, *factor.cuts()}} - {0}

    def marginal(self, start: int, stop: int) -> Measure:
        factors = [
            factor.marginal(max(start - block.start, 0), min(stop, block.stop) - block.start)
            for factor, block in self._blocks()
            if block.start < stop and start < block.stop
        ]
        return factors[0] if len(factors) == 1 else Independent(*factors)

    def parts(self) -> Iterator[Measure]:
        yield self
        for factor in self.factors:
            yield from factor.parts()

    def simplified(self) -> Measure:
        factors = [factor.simplified() for factor in self.factors]
        return factors[0] if len(factors) == 1 else Independent(*factors)
