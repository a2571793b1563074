"""Probability measures."""

from herdjax.measures.base import Dirac, Measure
from herdjax.measures.independent import Independent
from herdjax.measures.mixtures import Blend, GaussianMixture, Mixture
from herdjax.measures.parametric import Gaussian, Uniform
from herdjax.measures.samples import Density, Empirical, Rows, Scored

__all__ = [
    "Blend",
    "Density",
    "Dirac",
    "Empirical",
    "Gaussian",
    "GaussianMixture",
    "Independent",
    "Measure",
    "Mixture",
    "Rows",
    "Scored",
    "Uniform",
]
