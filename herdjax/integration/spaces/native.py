"""A measure that keeps the user's own coordinates, as a mixture does."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy import special

from herdjax.gp.conditioning import TINY
from herdjax.integration.models.families import SMOOTHNESS, ProductFamily, RadialFamily
from herdjax.integration.models.model import Candidate
from herdjax.integration.spaces.base import Space
from herdjax.measures import Empirical, GaussianMixture, Independent, Mixture, Uniform
from herdjax.measures.base import normalised
from herdjax.measures.charts import EDGE
from herdjax.measures.coordinates import SAMPLE_SIZE
from herdjax.measures.host import at_each
from herdjax.measures.samples import with_padded_rows
from herdjax.numerics.sampling import normal_net, widening


class NativeSpace(Space):
    """A mixture, or any measure with an RBF embedding."""

    @cached_property
    def measure(self) -> Any:
        """What the model integrates against."""
        return self.standard

    @cached_property
    def sketch(self) -> Any:
        """The same, or with fewer rows where a pass over all their pairs would be slow."""
        if any(map(_has_no_pair_formula, self.measure.parts())):  # a variance needs one rule throughout
            return Empirical(*self.measure.rule(SAMPLE_SIZE))
        if not any(map(is_large, self.measure.parts())):
            return self.measure
        return jax.tree.map(lambda x: thinned(x) if is_large(x) else x, self.measure, is_leaf=is_large)

    @property
    def family(self) -> Any:
        return ProductFamily if self.measure.is_separable() else RadialFamily

    @cached_property
    def model_sequences(self) -> list[list[Candidate]]:
        measure, sketch = with_padded_rows((self.measure, None if self.sketch is self.measure else self.sketch))
        return [[Candidate(self.family(self.spread, nu), self.sites, measure, sketch) for nu in SMOOTHNESS]]

    @cached_property
    def tail_points(self) -> np.ndarray:
        """Coordinates that reach into the tails of every component, however light."""

        def levelled(path: Any, leaf: Any) -> Any:
            return 1.0 * (leaf > EDGE * leaf.sum() / len(leaf)) if getattr(path[-1], "name", "") == "weights" else leaf

        farthest = -special.ndtri(EDGE)
        normals = (widening(self.dim) * normal_net(SAMPLE_SIZE, self.dim, 0)).clip(-farthest, farthest)
        return at_each(jax.tree.map_with_path(levelled, self.sketch), "from_uniform", special.ndtr(normals))

    def beyond(self, coordinates: np.ndarray) -> np.ndarray:
        rows, masses = self.support or self.sample
        return np.array([masses @ (rows < coordinates.min(0)), masses @ (rows > coordinates.max(0))])

    def usable(self, points: np.ndarray) -> np.ndarray:
        """The coordinates of those points, as the first sequence's kernels see them, that a design may use."""
        return points


def _has_no_pair_formula(part: Any) -> bool:
    """Whether it mixes a correlated Gaussian with a box or a product, for whose pairs there is no formula."""
    has_product = any(isinstance(each, Uniform | Independent) for each in part.parts())
    return isinstance(part, Mixture) and has_product and not part.is_separable()


def is_large(node: Any) -> bool:
    return isinstance(node, Empirical) and len(node.points) > SAMPLE_SIZE


def thinned(measure: Any, count: int = SAMPLE_SIZE) -> Empirical | GaussianMixture:
    """Fewer rows or components, with unbiased weights. Half are picked by mass, and half by their variance."""
    is_mixture = isinstance(measure, GaussianMixture)
    rows, masses = (measure.means, normalised(measure.weights)) if is_mixture else measure.rule()
    squares = (rows - masses @ rows) ** 2
    radii = (squares / np.maximum(masses @ squares, TINY)).mean(1)
    order = np.argsort(radii, kind="stable")
    chances = masses * (1 + radii) / (masses @ (1 + radii))
    strata = (np.arange(count) + np.random.default_rng(0).uniform(size=count)) / count
    picks = order[np.searchsorted(chances[order].cumsum(), strata)]
    weights = 1 / (1 + radii[picks])
    return GaussianMixture(weights, rows[picks], measure.covs[picks]) if is_mixture else Empirical(rows[picks], weights)
