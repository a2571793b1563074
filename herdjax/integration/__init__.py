"""Integrate an expensive function: the design, the model and the error bar are chosen for the user."""

from herdjax.integration.integrator import EvaluationError, Integrator, Step, integrate

__all__ = ["EvaluationError", "Integrator", "Step", "integrate"]
