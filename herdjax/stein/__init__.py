"""Draws tested against their scores, and reweighted to agree with them. All of it is NumPy."""

from herdjax.stein.identities import stein_identities
from herdjax.stein.weights import stein_tilt

__all__ = ["stein_identities", "stein_tilt"]
