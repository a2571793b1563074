"""E k(X, Y) for a kernel and two measures."""

from herdjax.embeddings import boxes, matern, rbf  # noqa: F401  (these register the built-in formulas)
from herdjax.embeddings.dispatch import expect, register_embedding
from herdjax.embeddings.target import Target, check_problem

__all__ = ["Target", "check_problem", "expect", "register_embedding"]
