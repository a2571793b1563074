"""Rules for mixtures: one for each component, so that every share and every derivative by a share is exact."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.measures import Dirac, Empirical, Gaussian, GaussianMixture, Independent, Measure, Mixture
from herdjax.numerics.checks import is_traced
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.memory import require_memory
from herdjax.numerics.padding import padded_size
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature.rule import Rule
from herdjax.rules.affine import frame_of, shuffle, turned
from herdjax.rules.standard import standard_columns

_MOST_DISTRIBUTED = 32  # components, since each is placed by a call of its own
_GATHERED_FLOATS = 2**22  # each point gathers its component's Cholesky factor, so they are placed in batches


def distributed(measure: Measure) -> Measure:
    """A product with a small mixture among its factors, as a mixture of products. Any other measure is unchanged."""
    factors = measure.factors if isinstance(measure, Independent) else ()
    mixtures = {index: each for index, each in enumerate(factors) if isinstance(each, GaussianMixture | Mixture)}
    if not mixtures or math.prod(len(each.weights) for each in mixtures.values()) > _MOST_DISTRIBUTED:
        return measure
    index, mixture = next(iter(mixtures.items()))
    parts = mixture.components if isinstance(mixture, Mixture) else map(Gaussian, mixture.means, mixture.covs)
    return Mixture(mixture.weights, [Independent(*factors[:index], part, *factors[index + 1 :]) for part in parts])


def allocation(mixture: GaussianMixture | Mixture, n: int) -> np.ndarray | None:
    """How many points each component gets, or None if n is too few. Traced weights count as equal."""
    dim, shares = mixture.dim, _shares(mixture)
    require_memory(4 * n * dim, f"A rule of {n} points", "Ask for fewer points")
    caps = np.array([_capacity(each, n) for each in mixture.components] if isinstance(mixture, Mixture) else n)
    caps = np.where(shares > 0, caps, 0)
    # Pairs, or else a simplex, give each its covariance. One that is itself a mixture needs them for all its parts.
    for parts, least in itertools.product((_part_counts(mixture), np.ones(1, int)), (2 * dim, dim + 1)):
        if (sizes := np.minimum(least * parts, caps)).sum() <= n:
            return _grown(sizes, shares / shares.max(), caps, n)
    return None


def _shares(mixture: GaussianMixture | Mixture) -> np.ndarray:
    return np.ones(len(mixture.weights)) if is_traced(mixture.weights) else np.asarray(mixture.weights, float)


def _part_counts(measure: Measure) -> np.ndarray:
    """For each component, how many rules it takes once every mixture inside it is taken apart."""
    mixture = distributed(measure)
    if not isinstance(mixture, GaussianMixture | Mixture):
        return np.ones(1, int)
    counts = [_part_counts(each).sum() for each in mixture.components] if isinstance(mixture, Mixture) else 1
    return np.where(_shares(mixture) > 0, counts, 0)


def _capacity(component: Measure, n: int) -> int:
    return 1 if type(component) is Dirac else len(component.points) if type(component) is Empirical else n


def _grown(sizes: np.ndarray, shares: np.ndarray, caps: np.ndarray, n: int) -> np.ndarray:
    """Spend the rest where an error of share / size falls most. Few sizes are used, since each is built apart."""
    spare = n - sizes.sum()
    queue = [(-(shares[k] ** 2) / sizes[k] ** 3, k) for k in np.flatnonzero(sizes)]
    heapq.heapify(queue)
    while queue:
        k = heapq.heappop(queue)[1]
        more = min(padded_size(int(sizes[k]) + 1, step=2), caps[k]) - sizes[k]
        if 0 < more <= spare:
            sizes[k], spare = sizes[k] + more, spare - more
            heapq.heappush(queue, (-(shares[k] ** 2) / float(sizes[k]) ** 3, k))
    for k in np.argsort(-shares, kind="stable"):
        more = min(spare, caps[k] - sizes[k])
        sizes[k], spare = sizes[k] + more, spare - more
    return sizes


def mixture_rule(mixture: Mixture, sizes: np.ndarray, rule_for: Callable[[Measure, int], Rule]) -> Rule:
    used = np.flatnonzero(sizes)
    rules = [rule_for(mixture.components[k], int(sizes[k])) for k in used]
    owners = np.repeat(used, [len(rule.weights) for rule in rules])
    return Rule(*_run(_joined, mixture, [(rule.points, rule.weights) for rule in rules], owners), "simplex")


def gaussian_mixture_rule(mixture: GaussianMixture, sizes: np.ndarray, key: Any) -> Rule:
    """The same, for all the components at once."""
    is_normal, rng = np.full(mixture.dim, True), np.random.default_rng(0)
    rules = [standard_columns(is_normal, int(size)) for size in sizes[sizes > 0]]
    # Turned differently, the components' errors do not add up.
    x = np.vstack([rng.permutation(points, axis=1) * rng.choice([-1, 1], mixture.dim) for points, _ in rules])
    weights, owners = np.concatenate([weights for _, weights in rules]), np.repeat(np.arange(len(sizes)), sizes)
    return Rule(*_run(_placed, mixture, x, weights, owners, key), "simplex")


def _run(function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """Concrete arguments give NumPy float64, as they do for every other measure."""
    if is_traced(args):
        return function(*args)
    with eager_float64():
        return jax.tree.map(np.array, function(*args))


@in_float64
def _joined(mixture: Mixture, rules: list[tuple[Array, Array]], owners: Array) -> tuple[Array, Array]:
    points, weights = map(jnp.concatenate, zip(*rules, strict=True))
    return points, weights * mixture.weights[owners] / mixture.weights.sum()


@in_float64
def _placed(mixture: GaussianMixture, x: Array, weights: Array, owners: Array, key: Any) -> tuple[Array, Array]:
    x = turned(x, None if key is None else shuffle(np.full(mixture.dim, True), key))
    frames = mixture.over_components(frame_of)

    def place(each: tuple[Array, Array]) -> Array:
        return jax.tree.map(lambda leaf: leaf[each[1]], frames).place(each[0][None])[0]

    points = jax.lax.map(place, (x, owners), batch_size=max(1, _GATHERED_FLOATS // mixture.dim**2))
    return points, weights * mixture.weights[owners] / mixture.weights.sum()
