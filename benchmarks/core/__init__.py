"""Benchmarks of herding, SBQ and the sums beneath them."""
