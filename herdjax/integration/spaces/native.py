"""A measure that keeps the user's own coordinates, as a mixture does."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy import special

from herdjax.embeddings import target_for
from herdjax.integration.models.families import SMOOTHNESS, ProductFamily, RadialFamily
from herdjax.integration.models.model import Candidate
from herdjax.integration.spaces.base import EDGE, SAMPLE_SIZE, Sample, Space
from herdjax.integration.spaces.inputs import Inputs
from herdjax.integration.spaces.summaries import (
    draws_at,
    is_large,
    is_separable,
    moments_of,
    support_of,
    thinned,
)
from herdjax.kernels import RBF
from herdjax.measures.base import OPEN_CUBE
from herdjax.measures.samples import with_padded_rows
from herdjax.numerics.sampling import normal_net, widening


class NativeSpace(Space):
    """A mixture, or any measure with an RBF embedding."""

    def __init__(self, inputs: Inputs, measure: Any) -> None:
        self.inputs, self.given = inputs, measure
        padded = with_padded_rows(measure)
        # A measure with no embedding must fail now, not after the first evaluations.
        jax.eval_shape(lambda: target_for(RBF(), padded).squared_norm())
        rows, masses = self._spread_sample()
        deviations = np.sqrt(masses @ (rows - masses @ rows) ** 2)
        self.spread = np.where(np.ptp(rows[masses > 0], axis=0) > 0, deviations, 1)

    @property
    def dim(self) -> int:
        return self.given.dim

    @cached_property
    def measure(self) -> Any:
        """What the model integrates against."""
        return self.given

    @cached_property
    def sketch(self) -> Any:
        """The same, or with fewer rows where a pass over all their pairs would be slow."""
        if not any(map(is_large, self.measure.parts())):
            return self.measure
        return jax.tree.map(lambda x: thinned(x) if is_large(x) else x, self.measure, is_leaf=is_large)

    @property
    def family(self) -> Any:
        return ProductFamily if all(map(is_separable, self.measure.parts())) else RadialFamily

    @cached_property
    def model_sequences(self) -> list[list[Candidate]]:
        measure, sketch = with_padded_rows((self.measure, None if self.sketch is self.measure else self.sketch))
        return [[Candidate(self.family(self.spread, nu), self.sites, measure, sketch) for nu in SMOOTHNESS]]

    @cached_property
    def support(self) -> Sample | None:
        return support_of(self.measure)

    @cached_property
    def tail_points(self) -> np.ndarray:
        """Coordinates that reach into the tails of every component, however light."""

        def levelled(path: Any, leaf: Any) -> Any:
            return 1.0 * (leaf > EDGE * leaf.sum() / len(leaf)) if getattr(path[-1], "name", "") == "weights" else leaf

        farthest = -special.ndtri(EDGE)
        normals = (widening(self.dim) * normal_net(SAMPLE_SIZE, self.dim, 0)).clip(-farthest, farthest)
        return draws_at(jax.tree.map_with_path(levelled, self.sketch), special.ndtr(normals))

    def from_normal(self, normals: np.ndarray) -> np.ndarray:
        return draws_at(self.given, special.ndtr(normals).clip(*OPEN_CUBE))

    def moments(self) -> tuple[np.ndarray, np.ndarray] | None:
        return moments_of(self.measure)

    def beyond(self, coordinates: np.ndarray) -> np.ndarray:
        rows, masses = self.support or self.sample
        return np.array([masses @ (rows < coordinates.min(0)), masses @ (rows > coordinates.max(0))])

    def usable(self, points: np.ndarray) -> np.ndarray:
        """The coordinates of those points, as the first sequence's kernels see them, that a design may use."""
        return points

    def _spread_sample(self) -> Sample:
        return self.sample
