"""Columns brought to a common scale, and their principal axes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from herdjax.numerics.arrays import namespace, take_rows
from herdjax.numerics.whitening import PrincipalAxes

MOST_ROTATED = 1024  # columns. With more, finding the principal axes would cost more than all the rest.
_FLAT = 1e-9  # a direction with less variance is taken for an exact relation between columns


class Standardized(NamedTuple):
    rows: Float[Array, "rows dim"]  # mean 0 and variance 1; zero in constant columns and in rows of no weight
    spread: Float[Array, " dim"]  # the standard deviations; zero for constant columns


def standardize(rows: Float[Array, "rows dim"], weights: Float[Array, " rows"]) -> Standardized:
    xp, counted = namespace(rows), weights[:, None] > 0
    # Measuring from a row makes a constant column exactly zero, and dividing by the extent keeps squares in range.
    offsets = xp.where(counted, rows - take_rows(rows, xp.argmax(weights, keepdims=True)), 0.0)
    extent = xp.max(xp.abs(offsets), axis=0, keepdims=True)
    offsets = offsets / xp.where(extent > 0, extent, 1.0)
    centred = xp.where(counted, offsets - (weights @ offsets)[None], 0.0)
    spread = xp.sqrt(weights @ centred**2)[None]
    return Standardized(centred / xp.where(spread > 0, spread, 1.0), (spread * extent)[0])


def principal_axes(standardized: Float[Array, "rows dim"], weights: Float[Array, " rows"]) -> PrincipalAxes:
    """From the widest to the thinnest."""
    xp = namespace(standardized)
    variances, directions = PrincipalAxes.of((standardized * weights[:, None]).T @ standardized)
    # The solver's signs may differ between devices. Any fixed vector with no symmetry settles them.
    signs = xp.where(np.sqrt(np.arange(2.0, len(variances) + 2)) @ directions < 0, -1.0, 1.0)
    return PrincipalAxes(xp.maximum(variances, 0)[::-1], (directions * signs[None])[:, ::-1])


def outer_axes(axes: PrincipalAxes, widest: int, count: int) -> Float[Array, "dim count"]:
    """The `widest` directions and then the thinnest, each over its standard deviation. Those left over are zero."""
    xp = namespace(axes)
    rank, places = xp.sum(axes.variances > _FLAT), xp.arange(min(count, len(axes.variances)))
    places = xp.where(places < widest, places, xp.maximum(places, rank - len(places) + places))
    return axes.directions[:, places] * xp.where(places < rank, axes.variances[places], xp.inf)[None] ** -0.5
