"""Kernel herding and Bayesian quadrature in JAX: a few weighted points that stand in for a distribution."""

from herdjax.compression import Summary, compress, merge
from herdjax.embeddings import register_embedding
from herdjax.inference import Evidence, EvidenceIntegrator, evidence
from herdjax.integration import Integrator, integrate
from herdjax.integration.surrogate import Surrogate
from herdjax.kernels import (
    IMQ,
    RBF,
    Brownian,
    Kernel,
    Matern,
    PeriodicSobolev,
    ProductMatern,
    Radial,
    RationalQuadratic,
)
from herdjax.measures import (
    Copula,
    Density,
    Dirac,
    Empirical,
    Gaussian,
    GaussianMixture,
    Independent,
    Measure,
    Mixture,
    Periodic,
    Scored,
    Transformed,
    Uniform,
)
from herdjax.numerics.memory import set_memory_limit
from herdjax.quadrature import Estimate, Rule, fit, kernel_mean, mmd, mmd_squared
from herdjax.quadrature.bq import bq, bq_weights
from herdjax.rules import expect
from herdjax.rules.cubature import cubature
from herdjax.runs import EvaluationError
from herdjax.selection import Ascent, Pool, herd, refine, sbq

__all__ = [
    "IMQ",
    "RBF",
    "Ascent",
    "Brownian",
    "Copula",
    "Density",
    "Dirac",
    "Empirical",
    "Estimate",
    "EvaluationError",
    "Evidence",
    "EvidenceIntegrator",
    "Gaussian",
    "GaussianMixture",
    "Independent",
    "Integrator",
    "Kernel",
    "Matern",
    "Measure",
    "Mixture",
    "Periodic",
    "PeriodicSobolev",
    "Pool",
    "ProductMatern",
    "Radial",
    "RationalQuadratic",
    "Rule",
    "Scored",
    "Summary",
    "Surrogate",
    "Transformed",
    "Uniform",
    "bq",
    "bq_weights",
    "compress",
    "cubature",
    "evidence",
    "expect",
    "fit",
    "herd",
    "integrate",
    "kernel_mean",
    "merge",
    "mmd",
    "mmd_squared",
    "refine",
    "register_embedding",
    "sbq",
    "set_memory_limit",
]
