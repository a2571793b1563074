"""The work of `compress` on data in memory: a few weighted rows that stand in for a table or a set of draws."""

from herdjax.compression.summary import Summary

__all__ = ["Summary"]
