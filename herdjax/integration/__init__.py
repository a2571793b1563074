"""Integrate an expensive function: the design, the model and the error bar are chosen for the user."""

from herdjax.integration.integrator import Integrator, Step, integrate
from herdjax.runs import EvaluationError

__all__ = ["EvaluationError", "Integrator", "Step", "integrate"]
