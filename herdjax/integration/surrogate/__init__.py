"""A whole uncertainty study from the models that gave the mean."""

from herdjax.integration.surrogate.surrogate import Indices, Surrogate

__all__ = ["Indices", "Surrogate"]
