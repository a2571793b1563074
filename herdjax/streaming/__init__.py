"""`compress` of data in memory or beyond it, and `merge` of the summaries of parts."""

from herdjax.streaming.compress import compress
from herdjax.streaming.merge import merge

__all__ = ["compress", "merge"]
