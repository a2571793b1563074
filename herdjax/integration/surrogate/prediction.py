"""The ensemble's mean and its errors at the user's points, under `jit`, `vmap` and `grad` or without."""

import functools
import math
import operator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.gp.conditioning import Conditioned
from herdjax.integration.models.families import Family
from herdjax.integration.models.members import Member
from herdjax.integration.models.warps import Scale
from herdjax.integration.posterior import Posterior
from herdjax.integration.spaces import Space
from herdjax.integration.spaces.polynomials import Polynomials
from herdjax.integration.surrogate.extrapolation import Extent
from herdjax.measures.traced import ToCoordinates
from herdjax.numerics.checks import as_floats
from herdjax.numerics.cholesky import EPSILON, nugget
from herdjax.numerics.float64 import in_float64
from herdjax.tables.points import PointFormat

_CONSTANT_ROUNDING = 1e-6  # a constant that has passed through float32 is no further than this from itself


class _Member(NamedTuple):
    """A `Member`'s arrays."""

    family: Family
    log_params: Any
    to_sites: Any
    sites: Any
    conditioned: Conditioned
    coefficients: Any
    constants: Any
    amplitude: Any
    range: Any
    scale: Scale
    outputs: Any
    excess: Any

    @classmethod
    def of(cls, member: Member, space: Space) -> Self:
        model, sites = member.model, member.model.candidate.sites
        coefficients, constants = (each[member.columns] for each in model.interpolant)
        return cls(
            model.family,
            model.log_params,
            sites.traced() if isinstance(sites, Polynomials) else space.traced(sites),
            model.sites[: len(model.values)],
            model.conditioned,
            coefficients,
            constants,
            member.amplitude,
            member.range,
            member.scale,
            member.outputs,
            member.excess,
        )

    def __call__(self, coordinates: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation, in shape (outputs, points)."""
        kernel, sites = self.family.kernel(self.log_params), self.to_sites(coordinates)
        cross, prior = kernel.pairwise(self.sites, sites), kernel.diagonal(sites)
        variance = (prior - self.conditioned.explained(cross)).clip(0) + nugget(prior, len(self.sites))
        variances = self.amplitude * variance[None]
        levels = self.scale.believed(self.coefficients @ cross + self.constants, variances, self.range)
        return self.scale.values(levels), self.scale.deviations(levels, jnp.sqrt(variances))


class Predictor(NamedTuple):
    to_coordinates: ToCoordinates
    extent: Extent
    members: list[_Member]
    centres: Any
    sizes: Any
    unseen: Any  # the least of each output's error, over its size

    @classmethod
    def of(cls, posterior: Posterior) -> Self:
        ensemble, space = posterior.ensemble, posterior.space
        # An output that has had one value may differ by its size on the mass that all the runs missed.
        missed = np.where(ensemble.has_size, posterior.unseen.missed_mass, np.inf)
        unseen = np.where(ensemble.varies | (posterior.covering is not None), 0, missed)
        columns = (each[:, None] for each in (ensemble.centres, ensemble.sizes, unseen))
        members = [_Member.of(each, space) for each in ensemble.members]
        return cls(ToCoordinates.of(space), Extent.of(posterior), members, *columns)


@in_float64
def predicted(predictor: Predictor, rows: Array) -> Array:
    """In shape (points, 5, outputs): the means, and then each part of their errors."""
    coordinates, sizes = predictor.to_coordinates(rows), predictor.sizes
    mean = jnp.repeat(predictor.centres, len(rows), axis=1)
    model = misfit = jnp.zeros_like(mean)
    for member in predictor.members:
        (own, std), outputs = member(coordinates), member.outputs
        mean, squares = mean.at[outputs].set(own), (std / sizes[outputs]) ** 2
        model, misfit = model.at[outputs].set(2 * squares), misfit.at[outputs].set(member.excess**2 * squares)
    # Beyond the runs, f may be off by its spread, and by all that the model has added to its usual value.
    unseen = predictor.extent.squared_doubt(coordinates)[None] * (1 + ((mean - predictor.centres) / sizes) ** 2)
    # The root of zero has no gradient.
    errors = (sizes * jnp.sqrt(each + EPSILON**2) for each in (model, misfit, unseen + predictor.unseen**2, 0 * mean))
    return jnp.stack([each.T for each in (mean, *errors)], axis=1)


def predicted_under_trace(predictor: Predictor, layout: PointFormat, points: Any) -> Array:
    """`predicted`, without its first axis for one point on its own."""
    if layout.inputs:
        parts = list(map(functools.partial(_named, layout, points), layout.inputs))
    else:
        table = as_floats(points, "points")
        is_alone = table.ndim < 2 and table.size == layout.width
        if not is_alone and not (table.shape[1:] == (layout.width,) or table.ndim == layout.width == 1):
            raise ValueError(
                f"points must have shape (n, {layout.width}), or ({layout.width},) for one, not {table.shape}."
            )
        parts = [table.reshape(-1) if is_alone else table.reshape(-1, layout.width)]
    if len(shapes := {part.shape[:-1] for part in parts} - {()}) > 1 or any(len(shape) > 1 for shape in shapes):
        raise ValueError(f"points must have one row for each point in every input, not {sorted(shapes)}.")
    return _at_parts(predictor, parts, layout.columns, np.nan_to_num(layout.fixed), ~np.isnan(layout.fixed))


def _named(layout: PointFormat, points: Any, wanted: Any) -> Any:
    """One input, in shape (..., its columns). A constant may be left out."""
    try:
        values = as_floats(functools.reduce(operator.getitem, wanted.path, points), "points")
    except (KeyError, IndexError, TypeError):
        start = layout.column_names.index(wanted.column_names[0])
        if np.isnan(fixed := layout.fixed[start : start + math.prod(wanted.shape)]).any():
            raise ValueError(f"The inputs have names, so points must be a dict with {layout.labels}.") from None
        return fixed
    return wanted.as_columns(values)


@in_float64
def _at_parts(predictor: Predictor, parts: list[Array], columns: Any, fixed: Any, is_fixed: Any) -> Array:
    shape = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
    table = jnp.concatenate([jnp.broadcast_to(part, shape + part.shape[-1:]) for part in parts], -1)
    table = table.reshape(-1, len(fixed))
    # The runs say nothing of f at another value of a constant.
    is_moved = (is_fixed[None] & (abs(table - fixed[None]) > _CONSTANT_ROUNDING * abs(fixed[None]))).any(1)
    moments = (
        predicted(predictor, table[:, columns]) * jnp.where(jax.lax.stop_gradient(is_moved), jnp.nan, 1)[:, None, None]
    )
    return moments.reshape(shape + moments.shape[1:])
