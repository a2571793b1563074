"""Rules for mixtures: one for each component, so that every share and every derivative by a share is exact."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.measures import Empirical, Gaussian, GaussianMixture, Measure, Mixture
from herdjax.numerics.checks import is_traced
from herdjax.numerics.float64 import in_float64, on_host_unless_traced, returns_float32
from herdjax.quadrature.rule import Rule
from herdjax.rules.affine import nan_if_rounded, placed, shuffle, turned
from herdjax.rules.standard import standard_columns

_GATHERED_FLOATS = 2**22  # each point gathers its component's Cholesky factor, so they are placed in batches


def mixture_rule(mixture: Mixture, sizes: np.ndarray, rule_for: Callable[[Measure, int], Rule]) -> Rule:
    used = np.flatnonzero(sizes)
    rules = [rule_for(mixture.components[k], int(sizes[k])) for k in used]
    owners = np.repeat(used, [len(rule.weights) for rule in rules])
    choice = Empirical(np.arange(len(sizes)), mixture.weights)  # the components may be foreign to compiled code
    return Rule(*_run(_joined, choice, [(rule.points, rule.weights) for rule in rules], owners), "simplex")


def gaussian_mixture_rule(mixture: GaussianMixture, sizes: np.ndarray, key: Any) -> Rule:
    """The same, for all the components at once."""
    is_normal, rng = np.full(mixture.dim, True), np.random.default_rng(0)
    rules = [standard_columns(is_normal, int(size)) for size in sizes[sizes > 0]]
    # Turned differently, the components' errors do not add up.
    x = np.vstack([rng.permutation(points, axis=1) * rng.choice([-1, 1], mixture.dim) for points, _ in rules])
    weights, owners = np.concatenate([weights for _, weights in rules]), np.repeat(np.arange(len(sizes)), sizes)
    return Rule(*_run(_placed, mixture, x, weights, owners, key), "simplex")


def _run(function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    return on_host_unless_traced(function, *args, is_traced(args) and returns_float32())


@in_float64
def _joined(
    choice: Empirical, rules: list[tuple[Array, Array]], owners: Array, float32_out: bool
) -> tuple[Array, Array]:
    points, weights = map(jnp.concatenate, zip(*rules, strict=True))
    return nan_if_rounded(points, float32_out), weights * choice.masses()[owners]


@in_float64
def _placed(
    mixture: GaussianMixture, x: Array, weights: Array, owners: Array, key: Any, float32_out: bool
) -> tuple[Array, Array]:
    x = turned(x, None if key is None else shuffle(np.full(mixture.dim, True), key))
    maps = mixture.over_components(Gaussian.affine_map)

    def place(each: tuple[Array, Array]) -> Array:
        return placed(jax.tree.map(lambda leaf: leaf[each[1]], maps), each[0][None])[0]

    points = jax.lax.map(place, (x, owners), batch_size=max(1, _GATHERED_FLOATS // mixture.dim**2))
    return nan_if_rounded(points, float32_out), weights * mixture.weights[owners] / mixture.weights.sum()
