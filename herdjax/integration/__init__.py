"""Integrate an expensive function: the design, the model and the error bar are chosen for the user."""

from herdjax.integration.integrator import Integrator, integrate

__all__ = ["Integrator", "integrate"]
