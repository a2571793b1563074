"""Benchmarks of `integrate` and what is built on it."""
