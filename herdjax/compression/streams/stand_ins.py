"""Some of the rows of a larger whole, and their summary as one of that whole."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from herdjax.compression.options import Options
from herdjax.compression.summary import Summary
from herdjax.tables.joining import moved_to_devices


class StandIns(NamedTuple):
    """Rows in memory that stand for all the rows, if `options.masses` are their weights."""

    data: Any
    options: Options
    positions: np.ndarray
    row_shape: tuple[int, ...]
    from_weights: bool
    devices: np.ndarray  # whether each leaf goes back as a JAX array

    def placed(self, summary: Summary) -> Summary:
        """A summary of these rows, as one of all the rows."""
        data, weights, indices = summary.data, summary.weights, self.positions[np.asarray(summary.indices)]
        if any(self.devices):
            data, weights = moved_to_devices(data, self.devices), jax.device_put(weights)
            if indices.max() <= np.iinfo(jax.dtypes.canonicalize_dtype(np.int64)).max:
                indices = jax.device_put(indices)
        return dataclasses.replace(
            summary,
            data=data,
            weights=weights,
            indices=indices,
            row_shape=self.row_shape,
            from_weights=self.from_weights,
            total=summary.total if self.from_weights else np.round(summary.total),
        )
