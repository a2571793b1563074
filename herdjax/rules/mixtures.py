"""Rules for mixtures: one for each component, so that every share and every derivative by a share is exact."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.measures import Empirical, GaussianMixture, Mixture
from herdjax.numerics.checks import is_traced
from herdjax.numerics.float64 import in_float64, nan_if_rounded, on_host_unless_traced, returns_float32
from herdjax.rules.standard import standard_columns

Rules = tuple[Any, Any]  # points and weights, which may have a leading axis of independent rules


def joined(mixture: Mixture, components: np.ndarray, rules: list[Rules], float32_out: bool = False) -> Rules:
    """The mixture's rule, from those of these components."""
    owners = np.repeat(components, [weights.shape[-1] for _, weights in rules])
    choice = Empirical(np.arange(len(mixture.weights)), mixture.weights)  # compiled code may not take the components
    return on_host_unless_traced(_joined, choice, rules, owners, float32_out)


def gaussian_mixture_rule(mixture: GaussianMixture, sizes: np.ndarray) -> Rules:
    is_normal, rng = np.full(mixture.dim, True), np.random.default_rng(0)
    rules = [standard_columns(is_normal, int(size)) for size in sizes[sizes > 0]]
    # Turned differently, the components' errors do not add up.
    x = np.vstack([rng.permutation(points, axis=1) * rng.choice([-1, 1], mixture.dim) for points, _ in rules])
    weights, owners = np.concatenate([weights for _, weights in rules]), np.repeat(np.arange(len(sizes)), sizes)
    return in_components(mixture, owners, x, weights, is_traced(mixture) and returns_float32())


def in_components(
    mixture: GaussianMixture, owners: np.ndarray, x: Any, weights: Any, float32_out: bool = False
) -> Rules:
    """The mixture's rule, from standard rules side by side, and the component that owns each point."""
    return on_host_unless_traced(_in_components, mixture, owners, x, weights, float32_out)


@in_float64
def _joined(choice: Empirical, rules: list[Rules], owners: Array, float32_out: bool) -> Rules:
    points, weights = jnp.concatenate([each[0] for each in rules], -2), jnp.concatenate([each[1] for each in rules], -1)
    flat = nan_if_rounded(points.reshape(-1, points.shape[-1]), float32_out)
    return flat.reshape(points.shape), weights * choice.masses()[jnp.broadcast_to(owners, weights.shape)]


@in_float64
def _in_components(mixture: GaussianMixture, owners: Array, x: Array, weights: Array, float32_out: bool) -> Rules:
    owners = jnp.broadcast_to(owners, weights.shape)
    points = nan_if_rounded(mixture.placed(owners.ravel(), x.reshape(-1, mixture.dim)), float32_out)
    return points.reshape(x.shape), weights * mixture.weights[owners] / mixture.weights.sum()
