"""Rules that need no kernel."""

from herdjax.rules.cubature import cubature
from herdjax.rules.expectation import expect

__all__ = ["cubature", "expect"]
