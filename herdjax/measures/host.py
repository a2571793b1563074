"""A measure's compiled methods, for NumPy code. They need x64 on."""

from functools import partial

import jax
import numpy as np
from jax import Array

from herdjax.measures.base import Measure
from herdjax.measures.samples import with_padded_rows
from herdjax.numerics.chunks import compiled, in_chunks


def at_each(measure: Measure, method: str, rows: np.ndarray) -> np.ndarray:
    """Its method of that name, which takes one point, at each row."""
    return in_chunks(partial(_at_each, with_padded_rows(measure), method), rows)


@compiled
def _at_each(measure: Measure, method: str, rows: Array) -> Array:
    return jax.vmap(getattr(measure, method))(rows)
