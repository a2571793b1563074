"""Users' containers in and out: the one reader of arrays, pytrees, DataFrames, records and xarray."""

from herdjax.tables.containers import Frame, Tree, container, named_columns
from herdjax.tables.field import Container, Field
from herdjax.tables.labelled import Labelled

__all__ = ["Container", "Field", "Frame", "Labelled", "Tree", "container", "named_columns"]
