"""Rules that need no kernel."""

from herdjax.rules.cubature import cubature

__all__ = ["cubature"]
