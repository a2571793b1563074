"""The user's measure as the model sees it: its coordinates, the kernels that suit it, and draws from it."""

import abc
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from scipy import special

from herdjax.embeddings.target import target_for
from herdjax.integration.compiling import compiled
from herdjax.integration.coordinates import Block, Marginal, blocks_of
from herdjax.kernels import RBF, Kernel, Matern, ProductMatern
from herdjax.measures import (
    Density,
    Empirical,
    Gaussian,
    GaussianMixture,
    Independent,
    Measure,
    Mixture,
    Rows,
    Scored,
    Uniform,
)

Family = Callable[[Any], Kernel]  # from lengthscales to a kernel

# Roughest first: for jumps, for kinks, and for smooth functions. A Stein kernel is one order rougher than its base.
_PRODUCT_FAMILIES: tuple[Family, ...] = (partial(ProductMatern, 0.5), partial(ProductMatern, 1.5), RBF)
_RADIAL_FAMILIES: tuple[Family, ...] = (partial(Matern, 0.5), partial(Matern, 1.5), RBF)
_STEIN_FAMILIES: tuple[Family, ...] = (partial(Matern, 1.5), partial(Matern, 2.5), RBF)
SKETCH_ROWS = 2048


class Space(abc.ABC):
    """Its methods take and return NumPy float64 rows, and need x64 on."""

    measure: Measure  # of the coordinates
    sketch: Measure  # the same, or with fewer rows where a pass over all their pairs would be slow
    families: tuple[Family, ...]
    spread: np.ndarray  # the standard deviation of each coordinate

    @property
    def dim(self) -> int:
        return self.measure.dim

    @cached_property
    def slack(self) -> np.ndarray:
        """How far outside the support rounding may put each of the user's inputs."""
        points = self.to_user(self.draws(64, 0))
        return 1e-4 * np.ptp(points, axis=0) + 1e-12 * np.abs(points).max(0)

    @abc.abstractmethod
    def draws(self, count: int, seed: int) -> np.ndarray:
        """The start of one sequence of coordinates that covers the measure."""

    @abc.abstractmethod
    def fingerprint(self) -> np.ndarray:
        """A few numbers that tell this measure from another."""

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates

    def from_user(self, points: np.ndarray) -> np.ndarray:
        """The coordinates of the nearest points that the model can use."""
        return points

    def sites(self, coordinates: np.ndarray) -> np.ndarray:
        """What the kernel acts on: the coordinates, and their scores if it is a Stein kernel."""
        return coordinates


class StandardSpace(Space):
    """Independent blocks of inputs, each mapped from the unit box or from standard normals. The box comes first."""

    families = _PRODUCT_FAMILIES

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        is_normal = np.concatenate([[block.is_normal] * block.dim for block in blocks])
        self.order = np.argsort(is_normal, kind="stable")
        self.is_normal = is_normal[self.order]
        self.spread = np.where(self.is_normal, 1, 12**-0.5)
        kinds = (Uniform, (~is_normal).sum()), (Gaussian, is_normal.sum())
        factors = [kind(np.zeros(count), 1.0) for kind, count in kinds if count]
        self.measure = self.sketch = Independent(*factors).simplified()

    def from_cube(self, u: np.ndarray) -> np.ndarray:
        return np.where(self.is_normal, special.ndtri(u), u)

    def draws(self, count: int, seed: int) -> np.ndarray:
        return self.from_cube(_sobol(count, self.dim, seed)[:, self.order])

    def fingerprint(self) -> np.ndarray:
        return self.to_user(self.from_cube(0.5 + 0.49 * np.cos(np.arange(5 * self.dim) ** 2).reshape(5, -1))).ravel()

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return np.hstack([block.to_user(part) for block, part in self._split(coordinates[:, self.order.argsort()])])

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return np.hstack([block.from_user(part) for block, part in self._split(points)])[:, self.order]

    def _split(self, rows: np.ndarray) -> Any:
        cuts = np.cumsum([block.dim for block in self.blocks[:-1]], dtype=int)
        return zip(self.blocks, np.split(rows, cuts, axis=1), strict=True)


class NativeSpace(Space):
    """Any other measure, in the user's own coordinates."""

    def __init__(self, measure: Measure) -> None:
        self.measure = jax.tree.map(lambda x: np.asarray(x, float) if eqx.is_inexact_array(x) else x, measure)
        self.sketch = self.measure
        if any(map(_is_large, measure.parts())):
            self.sketch = jax.tree.map(lambda x: _thinned(x) if _is_large(x) else x, self.measure, is_leaf=_is_large)
        separable = all(map(_is_separable, measure.parts()))
        self.families = _STEIN_FAMILIES if measure.has_scores else _PRODUCT_FAMILIES if separable else _RADIAL_FAMILIES
        # A measure with no embedding must fail now, not after the first evaluations.
        jax.eval_shape(lambda: target_for(RBF(), self.sketch).squared_norm())
        if isinstance(self.measure, Rows):
            rows, masses = np.asarray(self.measure.points), _masses(self.measure)
            deviations = np.sqrt(masses @ (rows - masses @ rows) ** 2)
            rows = rows[masses > 0]
        else:
            rows = self.draws(SKETCH_ROWS, 0)
            deviations = rows.std(0)
        self.spread = np.where(np.ptp(rows, axis=0) > 0, deviations, 1)

    def draws(self, count: int, seed: int) -> np.ndarray:
        if not isinstance(self.measure, Rows):
            return _in_chunks(_from_uniform, self.measure, _sobol(count, self.dim, seed))
        # Every row once, the heavy ones sooner, and then again.
        masses = _masses(self.measure)
        rows = np.flatnonzero(masses)
        waits = np.random.default_rng(seed).exponential(size=len(rows)) / masses[rows]
        return np.asarray(self.measure.points)[np.resize(rows[np.argsort(waits)], count)]

    def fingerprint(self) -> np.ndarray:
        leaves = jax.tree.leaves(eqx.filter(self.measure, eqx.is_inexact_array))
        if isinstance(self.measure, Density):
            leaves.append(self.sites(np.asarray(self.measure.points[:8])))
        return np.array([leaf.ravel() @ np.cos(np.arange(leaf.size)) for leaf in leaves])

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self.measure.points)[self.rows_of(points)] if isinstance(self.measure, Scored) else points

    def with_mass(self, points: np.ndarray, tail: float) -> np.ndarray:
        """The points less those where a `Density` has fallen as far as a Gaussian does in its outer `tail`."""
        if not isinstance(self.measure, Density):
            return points
        heights = _in_chunks(_log_densities, self.measure, np.vstack([points, self.measure.points[:256]]))[:, 0]
        return points[heights[: len(points)] >= np.nanmax(heights) - special.chdtri(self.dim, tail) / 2]

    def rows_of(self, points: np.ndarray) -> np.ndarray:
        """The index of the measure's nearest row to each point."""
        rows = self.measure.points  # type: ignore[attr-defined]
        return np.array([np.abs((rows - point) / self.spread).max(1).argmin() for point in points], int)

    def sites(self, coordinates: np.ndarray) -> np.ndarray:
        if isinstance(self.measure, Scored):
            return np.hstack([coordinates, self.measure.scores[self.rows_of(coordinates)]])
        if isinstance(self.measure, Density):
            return np.hstack([coordinates, _in_chunks(_scores, self.measure, coordinates)])
        return coordinates


def space_for(measure: Any) -> Space:
    if isinstance(measure, Measure):
        blocks = blocks_of(measure)
        return StandardSpace(blocks) if blocks else NativeSpace(measure.simplified())
    if isinstance(measure, Mapping | list | tuple):
        if not measure:
            raise ValueError("measure is empty: give one distribution for each input.")
        labelled = measure.items() if isinstance(measure, Mapping) else enumerate(measure)
        return StandardSpace([Marginal(each, f"measure[{label!r}]") for label, each in labelled])
    if hasattr(measure, "cdf"):
        return StandardSpace([Marginal(measure, "measure")])
    raise TypeError(
        "measure must be a herdjax measure, or a list or dict of one-dimensional SciPy distributions, not "
        f"{type(measure)}. Wrap an array of draws as hj.Empirical(draws)."
    )


def _sobol(count: int, dim: int, seed: int) -> np.ndarray:
    from scipy.stats import qmc  # slow to import, and only this needs it

    # Half of the generator's step keeps every point inside the open cube.
    return qmc.Sobol(dim, rng=seed).random_base2((count - 1).bit_length())[:count] + 2.0**-31


def _is_large(node: Any) -> bool:
    return isinstance(node, Empirical) and len(node.points) > SKETCH_ROWS


def _is_separable(part: Measure) -> bool:
    """Whether a product Matérn kernel has an embedding for it."""
    if isinstance(part, Gaussian | GaussianMixture):
        return part.cov.ndim == 1 if isinstance(part, Gaussian) else part.covs.ndim == 2
    return isinstance(part, Uniform | Empirical | Independent | Mixture)


def _masses(measure: Rows) -> np.ndarray:
    weights = np.ones(len(measure.points)) if measure.weights is None else np.asarray(measure.weights)
    return weights / weights.sum()


def _thinned(measure: Empirical) -> Empirical:
    shares = (np.arange(SKETCH_ROWS) + np.random.default_rng(0).uniform(size=SKETCH_ROWS)) / SKETCH_ROWS
    return Empirical(measure.points[np.searchsorted(_masses(measure).cumsum(), shares)])


def _in_chunks(function: Callable[[Any, Any], Array], measure: Measure, rows: np.ndarray) -> np.ndarray:
    """`function` of the rows, 256 at a time, so that their number causes no compilation."""
    chunks = np.resize(rows, (-(-len(rows) // 256), 256, rows.shape[1]))
    return np.vstack([function(measure, chunk) for chunk in chunks])[: len(rows)]


@compiled
def _from_uniform(measure: Measure, u: Array) -> Array:
    return jax.vmap(measure.from_uniform)(u)


@compiled
def _scores(measure: Density, points: Array) -> Array:
    return jax.vmap(measure.score)(points)


@compiled
def _log_densities(measure: Density, points: Array) -> Array:
    return jax.vmap(measure.log_prob)(points).reshape(-1, 1)
