"""Gaussian processes: weights, conditioning and fitting."""
