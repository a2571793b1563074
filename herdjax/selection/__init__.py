"""Choosing points: one greedy loop, its criteria and its searches, and refinement."""

from herdjax.selection.ascent import Ascent
from herdjax.selection.methods import herd, sbq
from herdjax.selection.refinement import refine
from herdjax.selection.search import Pool

__all__ = ["Ascent", "Pool", "herd", "refine", "sbq"]
