"""The evidence and the posterior of a model whose likelihood is expensive."""

from herdjax.inference.integrator import EvidenceIntegrator, evidence
from herdjax.inference.result import Evidence

__all__ = ["Evidence", "EvidenceIntegrator", "evidence"]
