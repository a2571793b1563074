"""The product of measures."""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from herdjax.measures.base import Draws, Map, Measure, Save, as_measure, is_number, reads
from herdjax.measures.charts import Part
from herdjax.measures.samples import require_plain
from herdjax.numerics.arrays import namespace
from herdjax.numerics.moments import Moments, Sample
from herdjax.tables.points import Input

_MOST_COMBINATIONS = 2**16  # of levels, for a support to count as finite


class Independent(Measure):
    """Independent blocks of coordinates, each with its own measure, joined in order.

    Args:
        *factors: Measures, other than `Scored` and `Density`.

    Examples:
        >>> hj.Independent(hj.Gaussian([0.0, 0.0]), hj.Uniform(0.0, 1.0)).sample(5).shape
        (5, 3)
    """

    has_formulas = True
    factors: tuple[Measure, ...]

    def __init__(self, *factors: Any) -> None:
        self.factors = require_plain([as_measure(each, "Each factor") for each in factors], "Independent")

    @property
    def has_exact_moments(self) -> bool:  # type: ignore[override]
        return all(factor.has_exact_moments for factor in self.factors)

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

    def exact_log_density(self, x: Array) -> Array:
        return jnp.stack([factor.exact_log_density(x[block]) for factor, block in self._blocks()]).sum()

    def has_density(self) -> bool:
        return all(factor.has_density() for factor in self.factors)

    def is_separable(self) -> bool:
        return all(factor.is_separable() for factor in self.factors)

    @property
    def is_affine(self) -> bool:
        return all(factor.is_affine for factor in self.factors)

    @property
    def is_foreign(self) -> bool:
        return any(factor.is_foreign for factor in self.factors)

    @property
    def noise_dim(self) -> int:
        return sum(factor.noise_dim for factor in self.factors)

    def from_noise(self, noise: Any) -> Draws:
        ends = itertools.pairwise(np.cumsum([0, *(factor.noise_dim for factor in self.factors)]))
        draws = [factor.from_noise(noise[:, a:b]) for factor, (a, b) in zip(self.factors, ends, strict=True)]
        points, factors = zip(*draws, strict=True)
        return Draws(namespace(points).hstack(points), math.prod(factors))

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        means, spreads = zip(*(factor.moments(full=full, xp=xp) for factor in self.factors), strict=True)
        if full:
            pads = [((0, 0), (block.start, self.dim - block.stop)) for _, block in self._blocks()]
            spreads = tuple(map(xp.pad, spreads, pads))
        return Moments(xp.concatenate(means), xp.concatenate(spreads))

    def support(self) -> Sample | None:
        found: list[Any] = list(itertools.takewhile(bool, (factor.support() for factor in self.factors)))
        sizes = [len(each.masses) for each in found]
        if len(found) < len(self.factors) or np.prod(sizes, dtype=float) > _MOST_COMBINATIONS:
            return None
        picks = np.indices(sizes).reshape(len(sizes), -1)
        points, masses = zip(
            *((each[0][pick], each[1][pick]) for each, pick in zip(found, picks, strict=True)), strict=True
        )
        return Sample(np.hstack(points), np.prod(masses, axis=0))

    def affine_map(self) -> tuple[Array, Array, Array | None]:
        shifts, scales, roots = zip(*(factor.affine_map() for factor in self.factors), strict=True)
        blocks = (jnp.eye(len(shift)) if root is None else root for shift, root in zip(shifts, roots, strict=True))
        is_diagonal = all(root is None for root in roots)
        return jnp.concatenate(shifts), jnp.concatenate(scales), None if is_diagonal else block_diag(*blocks)

    def normal_columns(self) -> np.ndarray:
        return np.concatenate([factor.normal_columns() for factor in self.factors])

    def split(self) -> tuple[Measure, Map | None]:
        bases, maps = zip(*(factor.split() for factor in self.factors), strict=True)
        if not any(maps):
            return self, None
        base = Independent(*bases)
        return base, partial(_blockwise, [block for _, block in base._blocks()], maps)

    def charts(self) -> list[Part]:
        return [Part(block.start + own, chart) for factor, block in self._blocks() for own, chart in factor.charts()]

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


def _blockwise(blocks: list[slice], maps: tuple[Map | None, ...], x: Array) -> Array:
    return jnp.concatenate(
        [function(x[block]) if function else x[block] for block, function in zip(blocks, maps, strict=True)]
    )


class Shaped(Independent):
    """A measure whose columns reach the user's function as one number or array of this shape and kind."""

    shape: tuple[int, ...] = eqx.field(static=True)
    kind: type = eqx.field(static=True)

    def __init__(self, measure: Measure, shape: tuple[int, ...], kind: type = float) -> None:
        self.factors, self.shape, self.kind = (measure,), shape, kind

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (Input((), self.shape, self.kind),)


class Entries(Independent):
    """A list or dict of independent inputs. A `Scored` or `Density` may stand among constants."""

    has_formulas = False
    keys: tuple[Any, ...] | None = eqx.field(static=True)

    def __init__(self, entries: Mapping[Any, Any] | list[Any] | tuple[Any, ...], name: str) -> None:
        if not entries:
            raise ValueError(f"{name} is empty: give one distribution for each input.")
        pairs = list(entries.items() if isinstance(entries, Mapping) else enumerate(entries))
        self.keys = tuple(entries) if isinstance(entries, Mapping) else None
        self.factors = tuple(as_measure(entry, f"{name}[{key!r}]") for key, entry in pairs)
        for (key, _), factor in zip(pairs, self.factors, strict=True):
            if self.keys is None and factor.names:
                raise TypeError(
                    f"{name}[{key}] has named inputs, and a list has no names. Put it in a dict, or list them."
                )

    @property
    def is_foreign(self) -> bool:
        return True

    @property
    def inputs(self) -> tuple[Input, ...]:
        if self.keys is None:
            return super().inputs
        pairs = zip(self.keys, self.factors, strict=True)
        return tuple(each._replace(path=(key, *each.path)) for key, factor in pairs for each in factor.inputs)

    def description(self, save: Save) -> Any:
        if self.keys is None:
            return save(self.factors)
        is_json = all(isinstance(key, str | int) for key in self.keys)
        return {"named": list(map(list, zip(self.keys, save(self.factors), strict=True)))} if is_json else None


@reads
def _from_list(given: Any, name: str) -> Measure | None:
    if isinstance(given, list | tuple) and given and all(map(is_number, given)):
        raise TypeError(
            f"{name} holds only numbers, so no input varies. Wrap draws as hj.Empirical(draws), and a fixed vector as "
            "hj.Dirac(vector)."
        )
    return Entries(given, name) if isinstance(given, Mapping | list | tuple) else None
