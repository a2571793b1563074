"""The statistical check that `make check` runs. docs/architecture.md describes it."""
