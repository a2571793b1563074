"""Benchmarks of calls inside JAX pipelines."""
