"""Integrate an expensive function: the design, the model and the error bar are chosen for the user."""

from herdjax.integration.integrator import Integrator, Step, integrate
from herdjax.measures.copula import Copula
from herdjax.runs import EvaluationError

__all__ = ["Copula", "EvaluationError", "Integrator", "Step", "integrate"]
