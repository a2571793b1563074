"""How a mixture's points are shared among its components."""

import heapq
import math
from typing import Any

import jax
import numpy as np

from herdjax.measures import Dirac, Empirical, Gaussian, GaussianMixture, Independent, Measure, Mixture
from herdjax.numerics.checks import is_traced
from herdjax.numerics.padding import padded_size
from herdjax.rules.affine import require_room

_MOST_DISTRIBUTED = 32  # components, since each is placed by a call of its own
_STARVED = 1.5  # times the error of the ideal sizes: past it, the light components' least sizes cost too much
_POOLED_PER_DIMENSION = 4  # points, at least, for light components together: enough to match their moments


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
    dim, shares, caps = mixture.dim, _shares(mixture), _capacities(mixture, n)
    require_room(n, dim)
    # Pairs, or else a simplex, give each its covariance. One that is itself a mixture needs them for all its parts.
    for parts in (_part_counts(mixture), np.ones(1, int)):
        floors = [np.minimum(least * parts, caps) for least in (2 * dim, dim + 1)]
        found = [_grown(sizes, shares / shares.max(), caps, n) for sizes in floors if sizes.sum() <= n]
        if found:
            return next((sizes for sizes in found if not _is_starved(mixture, sizes, n)), found[-1])
    return None


def whole_allocation(mixture: GaussianMixture | Mixture, n: int, least: int) -> np.ndarray | None:
    """The same, but None unless every part can have `least` points and leave the heavy ones enough."""
    shares, caps = _shares(mixture), _capacities(mixture, n)
    floors = np.minimum(least * _part_counts(mixture), caps)
    if floors.sum() > n:
        return None
    sizes = _grown(floors, shares / shares.max(), caps, n)
    return None if _is_starved(mixture, sizes, n) else sizes


def heavy_and_light(mixture: GaussianMixture | Mixture, sizes: np.ndarray | None, n: int) -> tuple[Mixture, Any] | None:
    """The mixture in two parts, and their sizes, if a rule for each light component would starve the heavy ones."""
    if is_traced(mixture.weights):
        return None
    shares, caps, ideal = _shares(mixture), _capacities(mixture, n), _ideal_sizes(mixture, n)
    floors = np.minimum((mixture.dim + 1) * _part_counts(mixture), caps)
    is_light = (ideal > 0) & (ideal < floors)
    is_heavy = (shares > 0) & ~is_light
    pooled = max(int(ideal[is_light].sum()), _POOLED_PER_DIMENSION * mixture.dim)
    frees_pairs = pooled + 2 * mixture.dim <= floors @ is_light
    is_needed = 2 * shares @ is_heavy > shares.sum() if sizes is None else _is_starved(mixture, sizes, n)
    if not (is_needed and is_heavy.any() and frees_pairs and pooled + floors @ is_heavy <= n):
        return None
    halves = [_some(mixture, np.flatnonzero(kept)) for kept in (is_heavy, is_light)]
    return Mixture(np.array([shares @ is_heavy, shares @ is_light]), halves), np.array([n - pooled, pooled])


def _some(mixture: GaussianMixture | Mixture, kept: np.ndarray) -> Measure:
    if isinstance(mixture, Mixture):
        return Mixture(_shares(mixture)[kept], [mixture.components[k] for k in kept])
    return jax.tree.map(lambda leaf: (leaf if is_traced(leaf) else np.asarray(leaf, float))[kept], mixture)


def _ideal_sizes(mixture: GaussianMixture | Mixture, n: int) -> np.ndarray:
    """The fractional sizes that `_grown` tends to. They are zero for components of a few points, which are listed."""
    caps = _capacities(mixture, n)
    is_listed = caps <= mixture.dim + 1
    claims = np.where(is_listed, 0, _shares(mixture) ** (2 / 3))
    return claims / (claims.sum() or 1) * max(n - caps @ is_listed, 0)


def _is_starved(mixture: GaussianMixture | Mixture, sizes: np.ndarray, n: int) -> bool:
    shares, ideal = _shares(mixture), _ideal_sizes(mixture, n)
    counts = (ideal > 0) & (sizes < _capacities(mixture, n))
    error, least = (np.linalg.norm(shares[counts] / each[counts]) for each in (sizes, ideal))
    return bool(error > _STARVED * least) and not is_traced(mixture.weights)


def _shares(mixture: GaussianMixture | Mixture) -> np.ndarray:
    return np.ones(len(mixture.weights)) if is_traced(mixture.weights) else np.asarray(mixture.weights, float)


def _part_counts(measure: Measure) -> np.ndarray:
    """For each component, how many rules it takes once every mixture inside it is taken apart."""
    mixture = distributed(measure)
    if not isinstance(mixture, GaussianMixture | Mixture):
        return np.ones(1, int)
    counts = [_part_counts(each).sum() for each in mixture.components] if isinstance(mixture, Mixture) else 1
    return np.where(_shares(mixture) > 0, counts, 0)


def _capacities(mixture: GaussianMixture | Mixture, n: int) -> np.ndarray:
    def capacity(component: Measure) -> int:
        return 1 if type(component) is Dirac else len(component.points) if type(component) is Empirical else n

    caps = list(map(capacity, mixture.components)) if isinstance(mixture, Mixture) else n
    return np.where(_shares(mixture) > 0, caps, 0)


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
