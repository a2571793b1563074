"""A few weighted rows that stand in for a table or a set of draws, in memory or beyond it."""

from herdjax.compression.compressing import compress
from herdjax.compression.merging import merge
from herdjax.compression.summary import Summary

__all__ = ["Summary", "compress", "merge"]
