"""Users' containers in and out: the one reader of arrays, pytrees, DataFrames, records and xarray."""

from herdjax.tables.containers import Tabular, Tree, container, named_columns
from herdjax.tables.field import Container, Field
from herdjax.tables.labelled import Labelled

__all__ = ["Container", "Field", "Tabular", "Labelled", "Tree", "container", "named_columns"]
