"""Probability measures: the only description of a distribution. `as_measure` makes one of whatever a user gives."""

from herdjax.measures import charted, families, libraries  # noqa: F401  (these read other libraries' distributions)
from herdjax.measures.base import Dirac, Measure, as_measure
from herdjax.measures.copula import Copula
from herdjax.measures.independent import Independent
from herdjax.measures.mixtures import Blend, GaussianMixture, Mixture
from herdjax.measures.parametric import Gaussian, Periodic, Uniform
from herdjax.measures.samples import Density, Empirical, Rows, Scored
from herdjax.measures.transformed import Transformed

__all__ = [
    "Blend",
    "Copula",
    "Density",
    "Dirac",
    "Empirical",
    "Gaussian",
    "GaussianMixture",
    "Independent",
    "Measure",
    "Mixture",
    "Periodic",
    "Rows",
    "Scored",
    "Transformed",
    "Uniform",
    "as_measure",
]
