"""Independent blocks of which some have no standard coordinates, such as a density estimate beside a SciPy input."""

import itertools
from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy import special

from herdjax.integration.models.families import DEGREES, InteractingFamily
from herdjax.integration.models.model import Candidate
from herdjax.integration.spaces.axes import bases_for
from herdjax.integration.spaces.base import Sample
from herdjax.integration.spaces.dependent import Smoothed
from herdjax.integration.spaces.independent import IndependentSpace
from herdjax.integration.spaces.inputs import Inputs
from herdjax.integration.spaces.native import NativeSpace
from herdjax.integration.spaces.summaries import is_large, is_separable, masses_of, support_of, thinned
from herdjax.measures import Empirical, Gaussian, GaussianMixture, Independent, Measure, Uniform

_MOST_KERNELS = 128  # of a density estimate, in a sketch: a pair costs far more than a pair of rows does


class JoinedSpace(NativeSpace):
    """Its `measure` is that of the coordinates: each block's own, or else its standard one."""

    def __init__(self, inputs: Inputs) -> None:
        self.blocks = inputs.blocks
        is_own = [hasattr(block, "measure") for block in self.blocks]
        self.is_standard = ~np.repeat(is_own, [block.dim for block in self.blocks])
        plain = [block for block, own in zip(self.blocks, is_own, strict=True) if not own]
        self.standard = IndependentSpace(inputs.only(plain)) if plain else None
        factors: list[Measure] = []
        standard = iter(() if self.standard is None else _standard_measures(self.standard))
        for block, own in zip(self.blocks, is_own, strict=True):
            factors += [block.measure] if own else itertools.islice(standard, block.dim)
        self.factors: list[Any] = _merged(factors)
        super().__init__(inputs, Independent(*self.factors).simplified())
        self.precision = max(getattr(each, "precision", 0.0) for each in [self.standard, *self.blocks])
        if self.standard is not None:
            self.spread[self.is_standard], self.is_listed_whole = self.standard.spread, self.standard.is_listed_whole

    @cached_property
    def sketch(self) -> Any:
        estimates = [block.measure for block in self.blocks if isinstance(block, Smoothed)]

        def is_long(node: Any) -> bool:
            return any(node is each and len(each.weights) > _MOST_KERNELS for each in estimates) or is_large(node)

        def shortened(node: Any) -> Any:
            return thinned(node) if is_large(node) else thinned(node, _MOST_KERNELS) if is_long(node) else node

        if not any(is_long(part) for factor in self.factors for part in factor.parts()):
            return self.measure
        return Independent(*jax.tree.map(shortened, self.factors, is_leaf=is_long)).simplified()

    @property
    def family(self) -> Any:
        kinds = Uniform, Gaussian, GaussianMixture, Empirical
        has_formulas = all(type(factor) in kinds and is_separable(factor) for factor in self.factors)
        return InteractingFamily if has_formulas else super().family

    @cached_property
    def model_sequences(self) -> list[list[Candidate]]:
        """With polynomials too, if every block that has a measure of its own is one input."""
        kernels, rules = super().model_sequences, {}
        if self.standard is not None:
            rules = {np.flatnonzero(self.is_standard)[index]: rule for index, rule in self.standard.levels.items()}
        owners = [block for block in self.blocks for _ in range(block.dim)]
        for index in np.flatnonzero(~self.is_standard):
            if (rule := _exact_rule(owners[index].measure)) is None:
                return kernels
            rules[index] = rule
        return [*kernels, *([basis.candidate()] for basis in bases_for(self.blocks, rules))]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.inputs.moments()

    def untried(self, coordinates: np.ndarray) -> float:
        return 0.0 if self.standard is None else self.standard.untried(coordinates[:, self.is_standard])


def _standard_measures(space: IndependentSpace) -> list[Measure]:
    """One for each coordinate."""
    continuous = [Gaussian(0.0, 1.0) if is_normal else Uniform(0.0, 1.0) for is_normal in space.is_normal]
    return [Empirical(*space.levels[index]) if index in space.levels else each for index, each in enumerate(continuous)]


def _exact_rule(measure: Measure) -> Sample | None:
    """For the product of any two polynomials, under rows or a mixture of Gaussians in one dimension."""
    if measure.dim > 1 or not isinstance(measure, GaussianMixture):
        return support_of(measure) if measure.dim == 1 else None
    scores, weights = special.roots_hermitenorm(DEGREES + 1)
    nodes = np.asarray(measure.means + np.sqrt(measure.covs) * scores)
    return Sample(nodes.reshape(-1, 1), np.outer(masses_of(measure), weights / weights.sum()).ravel())


def _merged(factors: list[Measure]) -> list[Measure]:
    """Neighbouring standard factors of one kind as one, since each factor is compiled apart."""
    merged: list[Measure] = []
    for kind, run in itertools.groupby(factors, type):
        members = list(run)
        merged += [jax.tree.map(lambda *x: np.concatenate(x), *members)] if kind in (Uniform, Gaussian) else members
    return merged
