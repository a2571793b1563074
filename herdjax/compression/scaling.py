"""Columns brought to a common scale, and their principal axes."""

from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float

from herdjax.numerics.arrays import namespace, sum_over_rows, take_rows
from herdjax.numerics.whitening import PrincipalAxes

MOST_ROTATED = 1024  # columns. With more, finding the principal axes would cost more than all the rest.
_FLAT = 1e-9  # a direction with less variance is taken for an exact relation between columns


class Scaling(NamedTuple):
    """What gives each column mean 0 and variance 1. It is applied a tile at a time, so the table is never copied.

    Measuring from one of the rows makes a constant column exactly zero, and a rough unit keeps the squares in range.
    """

    origin: Float[Array, "1 dim"]
    unit: Float[Array, "1 dim"]
    mean: Float[Array, "1 dim"]  # from that origin and in that unit, as is the deviation
    deviation: Float[Array, "1 dim"]

    @classmethod
    def of(cls, rows: Float[Array, "rows dim"], masses: Float[Array, " rows"]) -> Self:
        xp, dim = namespace(rows), rows.shape[1]
        # The heaviest row is within √rows deviations of the mean, so the variance below loses few digits.
        origin = take_rows(rows, xp.argmax(masses, keepdims=True)).astype(np.float64)

        def sizes(origin: Array, rows: Array, masses: Array) -> Array:
            return xp.sqrt(masses) @ abs(_offsets(rows, origin, masses))

        def moments(frame: tuple[Array, Array], rows: Array, masses: Array) -> tuple[Array, Array]:
            roots = xp.sqrt(masses)
            terms = _offsets(rows, frame[0], masses) * roots[:, None] * _inverse(frame[1])
            return roots @ terms, xp.ones_like(roots) @ terms**2

        unit = sum_over_rows(sizes, origin, (rows,), masses, dim)[None]
        mean, square = sum_over_rows(moments, (origin, unit), (rows,), masses, dim)
        return cls(origin, unit, mean[None], xp.sqrt(xp.maximum(square - mean**2, 0))[None])

    @property
    def spreads(self) -> Float[Array, " dim"]:
        """The standard deviations; zero for constant columns."""
        return (self.unit * self.deviation)[0]

    def apply(self, rows: Float[Array, "rows dim"], masses: Any = None) -> Float[Array, "rows dim"]:
        """In float64. Rows of no mass, which may be of any size, are moved to the origin first."""
        return (_offsets(rows, self.origin, masses) * _inverse(self.unit) - self.mean) * _inverse(self.deviation)

    def correlations(self, rows: Float[Array, "rows dim"], masses: Float[Array, " rows"]) -> Float[Array, "dim dim"]:
        """In float64 too, which alone resolves thin directions."""

        def products(scaling: Scaling, rows: Array, masses: Array) -> Array:
            weighted = scaling.apply(rows, masses) * namespace(rows).sqrt(masses)[:, None]
            return weighted.T @ weighted

        return sum_over_rows(products, self, (rows,), masses, rows.shape[1])


def _offsets(rows: Array, origin: Array, masses: Any) -> Array:
    offsets = rows - origin
    return offsets if masses is None else namespace(rows).where(masses[:, None] > 0, offsets, 0.0)


def _inverse(values: Array) -> Array:
    return 1 / namespace(values).where(values >= np.finfo(float).tiny, values, np.inf)


def principal_axes(correlations: Float[Array, "dim dim"]) -> PrincipalAxes:
    """From the widest to the thinnest."""
    xp = namespace(correlations)
    variances, directions = PrincipalAxes.of(correlations)
    # The solver's signs may differ between devices. Any fixed vector with no symmetry settles them.
    signs = xp.where(np.sqrt(np.arange(2.0, len(variances) + 2)) @ directions < 0, -1.0, 1.0)
    return PrincipalAxes(xp.maximum(variances, 0)[::-1], (directions * signs[None])[:, ::-1])


def outer_axes(axes: PrincipalAxes, widest: int, count: int) -> Float[Array, "dim count"]:
    """The `widest` directions and then the thinnest, each over its standard deviation. Those left over are zero."""
    xp = namespace(axes)
    rank, places = xp.sum(axes.variances > _FLAT), xp.arange(min(count, len(axes.variances)))
    places = xp.where(places < widest, places, xp.maximum(places, rank - len(places) + places))
    return axes.directions[:, places] * xp.where(places < rank, axes.variances[places], xp.inf)[None] ** -0.5
