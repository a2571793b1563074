"""Benchmarks of `hj.evidence`."""
