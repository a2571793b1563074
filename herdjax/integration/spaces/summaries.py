"""What can be read off a measure on the host: its support, its moments, draws, and a smaller set of its rows."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.embeddings.moments import is_built_in, moments
from herdjax.integration.spaces.base import SAMPLE_SIZE, Sample, combinations
from herdjax.measures import Dirac, Empirical, Gaussian, GaussianMixture, Independent, Measure, Mixture, Uniform
from herdjax.measures.samples import with_padded_rows
from herdjax.numerics.chunks import compiled, in_chunks


def masses_of(measure: Any) -> np.ndarray:
    """Of its rows or its components."""
    weights = np.ones(len(measure.points)) if measure.weights is None else np.asarray(measure.weights)
    return weights / weights.sum()


def is_large(node: Any) -> bool:
    return isinstance(node, Empirical) and len(node.points) > SAMPLE_SIZE


def is_separable(part: Measure) -> bool:
    """Whether a product Matérn kernel has an embedding for it."""
    if isinstance(part, Gaussian | GaussianMixture):
        return part.cov.ndim == 1 if isinstance(part, Gaussian) else part.covs.ndim == 2
    return isinstance(part, Uniform | Empirical | Independent | Mixture)


def thinned(measure: Any, count: int = SAMPLE_SIZE) -> Empirical | GaussianMixture:
    """Fewer rows or components, with unbiased weights. Half are picked by mass, and half by their variance."""
    is_mixture = isinstance(measure, GaussianMixture)
    rows, masses = np.asarray(measure.means if is_mixture else measure.points), masses_of(measure)
    squares = (rows - masses @ rows) ** 2
    radii = (squares / np.maximum(masses @ squares, 1e-300)).mean(1)
    order = np.argsort(radii, kind="stable")
    chances = masses * (1 + radii) / (masses @ (1 + radii))
    strata = (np.arange(count) + np.random.default_rng(0).uniform(size=count)) / count
    picks = order[np.searchsorted(chances[order].cumsum(), strata)]
    weights = 1 / (1 + radii[picks])
    return GaussianMixture(weights, rows[picks], measure.covs[picks]) if is_mixture else Empirical(rows[picks], weights)


def support_of(measure: Measure) -> Sample | None:
    """Its distinct points, if it has only so many."""
    if isinstance(measure, Dirac):
        return Sample(np.asarray(measure.point)[None], np.ones(1))
    if isinstance(measure, Empirical):
        rows, masses = np.asarray(measure.points), masses_of(measure)
    elif isinstance(measure, Independent | Mixture):
        found = list(map(support_of, measure.factors if isinstance(measure, Independent) else measure.components))
        parts = [part for part in found if part is not None]
        if len(parts) < len(found) or isinstance(measure, Independent):
            return combinations(parts) if len(parts) == len(found) else None
        rows = np.vstack([part.coordinates for part in parts])
        masses = np.concatenate([share * part.masses for share, part in zip(masses_of(measure), parts, strict=True)])
    else:
        return None
    rows, copies = np.unique(rows[masses > 0], axis=0, return_inverse=True)
    return Sample(rows, np.bincount(copies, masses[masses > 0]))


def moments_of(measure: Measure) -> tuple[np.ndarray, np.ndarray] | None:
    """Its mean and covariance matrix, if it is of a built-in kind."""
    return moments(measure, full=True, xp=np) if is_built_in(measure) else None


def on_host(measure: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, float) if eqx.is_inexact_array(x) else x, measure)


def draws_at(measure: Measure, u: np.ndarray) -> np.ndarray:
    """`from_uniform` at each row. Needs x64 on."""
    return in_chunks(partial(_from_uniform, with_padded_rows(measure)), u)


@compiled
def _from_uniform(measure: Measure, u: Array) -> Array:
    return jax.vmap(measure.from_uniform)(u)


def log_densities(measure: Measure, points: np.ndarray) -> np.ndarray:
    return in_chunks(partial(_log_densities, measure), points)


@compiled
def _log_densities(measure: Measure, points: Array) -> Array:
    return jax.vmap(partial(_log_density, measure))(points)


def _log_density(measure: Measure, x: Array) -> Array:
    """The measure's own, less the faint tail that a `Uniform` gives itself."""
    if isinstance(measure, Independent):
        parts = jnp.split(x, np.cumsum([factor.dim for factor in measure.factors[:-1]], dtype=int))
        return jnp.stack(list(map(_log_density, measure.factors, parts))).sum()
    if isinstance(measure, Mixture):
        each = measure.over_components(lambda component: _log_density(component, x))
        return jax.nn.logsumexp(each + jnp.log(measure.weights / measure.weights.sum()))
    is_outside = isinstance(measure, Uniform) and (measure.project(x) != x).any()
    return jnp.where(is_outside, -jnp.inf, measure.log_density(x))
