"""Benchmarks of `cubature`, and of the kernel that scales itself to the measure."""
