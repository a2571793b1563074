"""How wide a measure is where its mass lies. Its standard deviation may be set by a light component or a tail."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.measures import Empirical, GaussianMixture, Independent, Mixture

_LEVELS = np.array([0.02, 0.3, 0.7])  # the shares of the mass that lie in narrower components
_STANDS_FOR = np.array([0.1, 0.4, 0.5])  # the share that each of those widths speaks for, in an outer mixture
_CORE, _NORMAL_CORE = 1 / 3, 0.343  # the share of the rows in the core, and a standard normal's half-width for it
_STEPS = 16  # each can narrow the core by the root of the share that is far outside it
_ATOM = 1e-4  # the squared distance, in half-widths, within which half of the core is one repeated value


def widths(measure: Any) -> Array:
    """Rows of standard deviations, from the narrowest: three if it has a mixture, or else one. An atom's is zero."""
    kind = type(measure)
    if kind is Empirical:
        return _core_width(measure)[None]
    if kind is Independent:
        each = [widths(factor) for factor in measure.factors]
        return jnp.hstack([jnp.broadcast_to(rows, (max(map(len, each)), rows.shape[1])) for rows in each])
    if kind not in (GaussianMixture, Mixture):
        return measure.moments().deviations()[None]
    inner = measure.over_components(lambda part: jnp.broadcast_to(widths(part), (len(_LEVELS), measure.dim)))
    inner, masses = inner.reshape(-1, measure.dim), jnp.outer(measure.weights, jnp.asarray(_STANDS_FOR)).ravel()
    order = jnp.argsort(inner, axis=0)
    ranks = (masses[order].cumsum(0)[None] < masses.sum() * _LEVELS[:, None, None]).sum(1)
    return jnp.take_along_axis(jnp.take_along_axis(inner, order, 0), ranks, 0)


def _core_width(rows: Empirical) -> Array:
    """An M-estimate of scale, under a Student's t. It takes only sums, so the rows may be in any order or sharded."""
    masses, first = rows.masses(), rows.moments()
    deviations = first.deviations()
    z = (rows.points - first.mean[None]) / jnp.where(deviations > 0, deviations, 1)[None]

    def narrow(_: Array, core: tuple[Array, Array]) -> tuple[Array, Array]:
        offsets = z - core[0][None]
        inside = 1 / (1 + offsets**2 / core[1][None])
        shift, square = (masses @ (inside * values) / (masses @ inside) for values in (offsets, offsets**2))
        return core[0] + shift, jnp.maximum(square * _CORE / (1 - _CORE), 1e-100)

    centre, square = jax.lax.fori_loop(0, _STEPS, narrow, (0 * deviations, 0 * deviations + _NORMAL_CORE**2))
    is_atom = masses @ ((z - centre[None]) ** 2 < _ATOM * square[None]).astype(float) > _CORE / 2
    return jnp.where(is_atom, 0, deviations * jnp.sqrt(square) / _NORMAL_CORE)
