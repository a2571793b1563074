"""Draws tested against their scores, and reweighted to agree with them, in NumPy; control variates, in JAX."""

from herdjax.stein.identities import stein_identities
from herdjax.stein.weights import stein_tilt

__all__ = ["stein_identities", "stein_tilt"]
