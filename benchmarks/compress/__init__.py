"""Benchmarks of `compress`."""
