"""Gaussian processes: weights and conditioning, and the models that are built on them."""

from herdjax.gp import marginals  # noqa: F401  (it registers formulas)
