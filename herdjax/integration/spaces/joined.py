"""Independent inputs of which some have no standard coordinates, such as a density estimate beside a SciPy input."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy import special

from herdjax.integration.models.families import DEGREES, InteractingFamily
from herdjax.integration.models.model import Candidate
from herdjax.integration.spaces.axes import bases_for
from herdjax.integration.spaces.native import NativeSpace, is_large, thinned
from herdjax.measures import GaussianMixture, Measure
from herdjax.measures.base import normalised
from herdjax.measures.charts import Identity
from herdjax.numerics.moments import Sample

_MOST_KERNELS = 128  # of a density estimate, in a sketch: a pair costs far more than a pair of rows does


class JoinedSpace(NativeSpace):
    """Its `measure` is that of the coordinates: each chart's own, or else its standard one."""

    @cached_property
    def sketch(self) -> Any:
        estimates = [chart.measure for chart in self.charts if chart.measure and not isinstance(chart, Identity)]
        if not (long := [each for each in estimates if each.component_count() > _MOST_KERNELS]):
            return super().sketch

        def is_long(node: Any) -> bool:
            return any(node is each for each in long) or is_large(node)

        def shortened(node: Any) -> Any:
            return thinned(node) if is_large(node) else thinned(node, _MOST_KERNELS) if is_long(node) else node

        return jax.tree.map(shortened, self.measure, is_leaf=is_long)

    @property
    def family(self) -> Any:
        is_flat = all(len(list(chart.measure.parts())) == 1 for chart in self.charts if chart.measure)
        return InteractingFamily if is_flat and self.measure.is_separable() else super().family

    @cached_property
    def model_sequences(self) -> list[list[Candidate]]:
        """With polynomials too, if every chart that has a measure of its own is for one input."""
        kernels, rules = super().model_sequences, dict(self.levels)
        for index in np.flatnonzero(~self.is_standard):
            if (rule := _exact_rule(self.owners[index].measure)) is None:
                return kernels
            rules[index] = rule
        return [*kernels, *([basis.candidate()] for basis in bases_for(self.charts, rules))]


def _exact_rule(measure: Measure) -> Sample | None:
    """For the product of any two polynomials, under rows or a mixture of Gaussians in one dimension."""
    if measure.dim > 1 or not isinstance(measure, GaussianMixture):
        return measure.support() if measure.dim == 1 else None
    deviates, weights = special.roots_hermitenorm(DEGREES + 1)
    nodes = np.asarray(measure.means + np.sqrt(measure.covs) * deviates)
    return Sample(nodes.reshape(-1, 1), np.outer(normalised(measure.weights), weights / weights.sum()).ravel())
