"""Gaussian processes: the one solve for weights, and all that is built on it."""
