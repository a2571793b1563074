"""How well a summary stands in for its data, next to as many random rows."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.compression.default_kernel import stein_problem
from herdjax.compression.sampling import SORTED_ROWS, Sample, sample_distinct, sample_quantiles
from herdjax.compression.scaling import standardize
from herdjax.compression.table import Table
from herdjax.kernels import RBF
from herdjax.measures import Scored
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.sharding import take_rows
from herdjax.numerics.tiles import weighted_sums

BUMPS = 256


class Errors(NamedTuple):
    summary: float
    random: float  # the root mean square for as many independent draws from the data

    @property
    def gain(self) -> float:
        """How many times smaller the summary's error is. Random rows would have to be gain² times as many."""
        return self.random / self.summary if self.summary else float("inf")


class Quality(Mapping[str, Errors]):
    """Root-mean-square errors by kind of average, with the columns in standard units. Prints as a table."""

    def __init__(self, errors: dict[str, Errors]) -> None:
        self._errors = errors

    def __getitem__(self, kind: str) -> Errors:
        return self._errors[kind]

    def __iter__(self) -> Iterator[str]:
        return iter(self._errors)

    def __len__(self) -> int:
        return len(self._errors)

    def __repr__(self) -> str:
        lines = [f"{kind:<18}{e.summary:>10.2e}{e.random:>13.2e}{e.gain:>10.3g}×" for kind, e in self.items()]
        return "\n".join([f"{'error in':<18}{'summary':>10}{'random rows':>13}{'gain':>11}", *lines])


def measure_quality(table: Table, indices: Any, weights: Any) -> Quality:
    squares = _squared_errors(table, indices, weights)
    return Quality(
        {
            kind: Errors(float(error) ** 0.5, float(random) ** 0.5)
            for kind, (error, random) in zip(_KINDS, np.maximum(squares, 0), strict=False)
            if random > 0  # one column has no cross moments
        }
    )


_KINDS = ["means", "second moments", "cross moments", "quartile shares", "local densities", "Stein discrepancy"]


@in_float64
def _squared_errors(table: Table, indices: Array, weights: Array) -> Array:
    """A row for each of `_KINDS`: the summary's mean squared error, and that of random rows."""
    measure = table.measure()
    rows, masses, n = measure.points, measure.masses(), len(indices)
    z, spread = standardize(rows, masses)
    sample = sample_distinct(rows, masses, masses, SORTED_ROWS, jnp.uint64(1))
    varying = spread > 0

    def errors(estimates: Array, means: Array, mean_squares: Array, counted: Array) -> Array:
        terms = jnp.stack([(estimates - means) ** 2, (mean_squares - means**2) / n])
        counted = jnp.broadcast_to(counted, means.shape)
        return jnp.where(counted[None], terms, 0).reshape(2, -1).sum(1) / jnp.maximum(counted.sum(), 1)

    def products(x: Array, weights: Array) -> Array:
        return (x * weights[:, None]).T @ x

    chosen = take_rows(z, indices)
    moments = products(chosen, weights), products(z, masses), products(z**2, masses)
    quartiles = sample_quantiles(rows, sample, np.array([0.25, 0.5, 0.75]))
    shares, estimated_shares = (
        jnp.stack([w @ (x <= quartile[None]).astype(float) for quartile in quartiles])
        for x, w in [(rows, masses), (take_rows(rows, indices), weights)]
    )
    centres, width = take_rows(z, sample.indices[:BUMPS]), jnp.sqrt(jnp.maximum(varying.sum(), 1) / 2)
    bumps = (
        weighted_sums(RBF(width), centres, chosen, weights),
        weighted_sums(RBF(width), centres, z, masses),
        weighted_sums(RBF(width / 2**0.5), centres, z, masses),
    )
    found = [
        errors(weights @ chosen, masses @ z, jnp.diag(moments[1]), varying),
        errors(jnp.diag(moments[0]), jnp.diag(moments[1]), jnp.diag(moments[2]), varying),
        errors(*moments, jnp.triu(jnp.outer(varying, varying), 1)),
        errors(estimated_shares, shares, shares, varying),
        errors(*bumps, sample.mass[:BUMPS] > 0),
    ]
    if isinstance(measure, Scored):
        found.append(_stein_squares(measure, sample, spread, indices, weights))
    return jnp.stack(found)


def _stein_squares(measure: Scored, sample: Sample, spread: Array, indices: Array, weights: Array) -> Array:
    kernel, sites = stein_problem(measure, sample, spread)
    chosen, sampled = sites(indices), sites(sample.indices)
    diagonal = kernel.diagonal(sampled)
    # Among all the rows a pair is the same row with probability Σ mass², which the sample's own pairs overstate.
    overstated = sample.weights * (sample.weights - sample.mass) @ diagonal
    pairs = sample.weights @ weighted_sums(kernel, sampled, sampled, sample.weights) - overstated
    random = pairs + (sample.weights @ diagonal - pairs) / len(indices)
    return jnp.stack([weights @ weighted_sums(kernel, chosen, chosen, weights), random])
