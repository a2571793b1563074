"""E k(X, Y) for a kernel and two measures."""

from herdjax.embeddings import boxes, matern, rbf  # noqa: F401  (these register the built-in formulas)
from herdjax.embeddings.dispatch import embedding, register_embedding
from herdjax.embeddings.target import Target, checked_target, target_for

__all__ = ["Target", "checked_target", "embedding", "register_embedding", "target_for"]
