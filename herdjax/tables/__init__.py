"""Users' containers in and out: the one reader of arrays, pytrees and DataFrames."""

from herdjax.tables.containers import Field, Frame, Tree, container, named_columns

__all__ = ["Field", "Frame", "Tree", "container", "named_columns"]
